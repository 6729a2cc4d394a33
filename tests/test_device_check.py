"""`make device-check` outlives its parts, and its table says what became of each."""

import json

import pytest
import typer

from benchmarks import device_check, device_page

TIMES = {"limit": {"least": 2}, "nearest": {"least": 3}, "stochastic": {"least": 4}}
PEERS = {"torch, compiled": {"least": 5}, "Qwix, compiled": "No module named 'qwix'"}
# What each part writes, and what it does then.
PARTS = {
    "environment": (None, "raise SystemExit('no driver')"),
    "parity": ({"checks": [{"check": "a", "ok": True}, {"check": "b", "ok": False}]}, "exit(1)"),
    "train": ({"runs": [{"diverged": True, "steps": 3, "format": "hbfp8"}]}, ""),
    "rounding": (None, ""),
    "steps": ({"steps": {"whole step": {"HBFP8": {"least": 5}, "bfloat16": {"least": 4}}}}, ""),
    "quantizers": ({"side": 64, "quantizers": {"bfp8": TIMES | PEERS}}, ""),
}


def test_no_part_stops_the_others(monkeypatch, tmp_path):
    def part(name, folder, setting, side):
        result, code = PARTS[name]
        if result:
            (folder / name).write_text(json.dumps(result))
        return device_check.Part(["-c", code], folder / name)

    monkeypatch.setattr(device_check, "_part", part)
    out, page = tmp_path / "check.json", tmp_path / "page.md"
    with pytest.raises(typer.Exit) as ended:
        device_check.main(out)
    check = json.loads(out.read_text())
    assert (ended.value.exit_code, check["ok"]) == (1, False)
    assert [part["status"] for part in check["parts"].values()] == ["failed"] * 4 + ["ok"] * 2
    assert "no driver" in check["parts"]["environment"]["output"]

    page.write_text("<!-- device check -->\n<!-- end -->\n")
    device_page.main([out], page)
    for text in (
        "| rounding | **failed**",
        "1 of 2 checks agree; not `b`",
        "1.25 times the bfloat16 step | 1.3: within",
        "1.50 multiplies; stochastic 2.00; torch, compiled 2.50 | 1.7: **above**",
    ):
        assert text in page.read_text(encoding="utf-8")


def test_a_part_that_hangs_is_ended_and_its_work_is_kept(tmp_path):
    (tmp_path / "so far").write_text('{"done": 1}')
    part = device_check.Part(["-c", "import time; time.sleep(600)"], tmp_path / "so far")
    ended = device_check.run(part, 0.1)
    assert (ended["status"], ended["result"]) == ("timed out", {"done": 1})


def test_a_file_of_another_version_is_refused(tmp_path):
    (tmp_path / "check.json").write_text('{"version": 2, "parts": {}}')
    with pytest.raises(typer.BadParameter, match="version 1"):
        device_page.main([tmp_path / "check.json"])
