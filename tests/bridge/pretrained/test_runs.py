"""Long runs: resuming, and what may happen to the output folder."""

import errno
import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from roundel.runs import pieces, workspace
from roundel.runs.files import files_in
from tests.bridge.pretrained import tiny
from torch_bridge import quantize_pretrained
from torch_bridge.pretrained import exports, quantize, writing
from torch_bridge.pretrained.source import Source

FULL_DISK = OSError(errno.ENOSPC, "No space left on device")
RELEASED = Path(__file__).parents[2] / "released/v0.1.0/quantizing.unfinished"
SETTINGS = {"model_steps": 2, "precision": "float32"}  # As other tests', to share their programs.


@pytest.fixture
def run(llama, text, tmp_path):
    def quantize(out="out", model=llama, **changes):
        options = {"format": "int3-g16", "calibration": text, "samples": 8, "quiet": True}
        options |= {"seq_len": tiny.LENGTH, "settings": SETTINGS} | changes
        return quantize_pretrained(model, out=tmp_path / out, **options)

    return quantize


@pytest.fixture
def nearest(run):
    return lambda **changes: run(preset="nearest", settings={}, calibration=None, **changes)


class Saves:
    """Counts what a run stores, and raises `error` in place of one write."""

    def __init__(self, monkeypatch, stop_at=None, error=KeyboardInterrupt):
        self.names, self.stop_at, self.error = [], stop_at, error
        monkeypatch.setattr(pieces, "save", self)

    def __call__(self, path, value, save=pieces.save):
        self.names.append(path.stem if path.parent.name != "written" else "written")
        if len(self.names) - 1 == self.stop_at:
            raise self.error
        save(path, value)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.optimized
def test_a_run_stopped_again_and_again_resumes_to_the_same_bits(run, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_BATCH_TOKENS", 8 * tiny.LENGTH)
    run = functools.partial(run, settings={"model_steps": 2})
    unbroken = Saves(monkeypatch)
    report = run("whole", calibration=None)
    assert report["calibration"] == "written by the model" and not report["resumed"]
    assert all(block["error"] != block["nearest_error"] for block in report["blocks"].values())
    assert unbroken.names[:2] == ["text-0", "text-1"]

    for attempt in range(2 * len(unbroken.names)):
        error = [KeyboardInterrupt(), FULL_DISK][attempt % 2]
        saves = Saves(monkeypatch, 1 + attempt // 2, error)
        try:
            report = run(calibration=None)
            break
        except type(error) as caught:
            assert error is not FULL_DISK or "the same command resumes" in str(caught)
            assert names(tmp_path) == ["out.unfinished", "whole"]
            assert attempt == 0 or "text-0" not in saves.names
    assert attempt > 2 and report["resumed"] and names(tmp_path) == ["out", "whole"]
    assert weights(tmp_path / "out") == weights(tmp_path / "whole")


def test_only_the_same_run_resumes_after_a_kill_during_the_export(
    run, llama, tmp_path, monkeypatch
):
    write = exports.Exports.write

    def write_and_copy(self, folder, *args):
        written = write(self, folder, *args)
        # A kill leaves the folder as it is at this moment, and runs no handler.
        shutil.copytree(tmp_path / "whole.unfinished", tmp_path / "out.unfinished")
        return written

    with monkeypatch.context() as patch:
        patch.setattr(exports.Exports, "write", write_and_copy)
        run("whole")
    other = shutil.copytree(llama, tmp_path / "other")
    (other / "model.safetensors").write_bytes(weights(llama)[:-2] + b"\0\0")
    changes = {
        "seed was 0, and is now 1": {"settings": SETTINGS | {"seed": 1}},
        "samples was 8": {"samples": 7},
        "the calibration is another": {"calibration": [tiny.TEXT[::-1]]},
        "the model is another": {"model": other},
        "down_proj.weight was int3-g16-bf16": {"format": {"down_proj": None, "*": "int3-g16"}},
    }
    for message, change in changes.items():
        with pytest.raises(ValueError, match=f"{message}.*--restart"):
            run(**change)

    saves = Saves(monkeypatch)
    assert run()["resumed"] and not [name for name in saves.names if name.startswith("block")]
    assert weights(tmp_path / "out") == weights(tmp_path / "whole")


def stopped(run, monkeypatch, out, before, **changes):
    """Leave an unfinished run that was about to store the piece `before`."""

    def save(path, value, save=pieces.save):
        if path.stem == before:
            raise KeyboardInterrupt
        save(path, value)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pieces, "save", save)
        run(out, **changes)


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))


def test_a_damaged_or_missing_piece_is_done_again(run, tmp_path, monkeypatch):
    run("whole", calibration=None)
    stopped(run, monkeypatch, "stopped", "block-1", calibration=None)
    damages = {
        "tuning/block-0": zero_the_end,
        "tuning/sensitivity-1": Path.unlink,
        "text/text-0": lambda path: shutil.copy(path.parents[1] / "roundel-run.json", path),
    }
    for number, (piece, damage) in enumerate(damages.items()):
        folder = shutil.copytree(tmp_path / "stopped.unfinished", tmp_path / f"{number}.unfinished")
        damage(folder / f"{piece}.safetensors")
        report = run(str(number), calibration=None)
        assert f"done again: {piece}.safetensors." in report["notes"][1] and report["resumed"]
        assert weights(tmp_path / str(number)) == weights(tmp_path / "whole")


def test_a_piece_that_changes_during_the_run_is_not_used(tmp_path):
    store = pieces.Store(tmp_path, "tuning", {}, lambda: None)
    store["block-0"] = {"x": np.ones(100, np.float32)}
    zero_the_end(tmp_path / "tuning/block-0.safetensors")
    with pytest.raises(ValueError, match="Repeat the command"):
        store["block-0"]


def test_restarting_and_finishing_leave_the_users_files(run, tmp_path, monkeypatch):
    stopped(run, monkeypatch, "out", "block-1")
    folder = tmp_path / "out.unfinished"
    mine = ["log.txt", "output/log.txt", "tuning/mine.safetensors"]
    for name in [*mine, "tuning/.block-1.safetensors.77.partial"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    for damaged in '{"version": 2}', "{":
        (folder / "roundel-run.json").write_text(damaged)
        with pytest.raises(ValueError, match=r"damaged.*--restart"):
            run()
    assert not run(restart=True)["resumed"]
    assert files_in(folder) == mine


def test_a_run_that_the_first_release_left_resumes(run, llama, tmp_path, monkeypatch):
    """It is `run()`, in float32, stopped before block-1."""
    record = shutil.copytree(RELEASED, tmp_path / "out.unfinished") / "roundel-run.json"
    stored = json.loads(record.read_text())
    # The model's config names the version of transformers that saved it.
    stored["recipe"]["model_sha256"] = Source(llama).files.digest()
    record.write_text(json.dumps(stored))
    with pytest.raises(ValueError, match=r"written was 0\.0, and is now 2\.0"):
        run(settings=SETTINGS | {"written": 2})
    saves = Saves(monkeypatch)
    report = run()
    assert report["resumed"] and "no checksums" in report["notes"][1]
    assert set(saves.names) == {"block-1", "scales"}
    assert all(block["error"] < block["nearest_error"] for block in report["blocks"].values())


def test_written_text_changes_the_result_and_a_model_too_large_to_write_says_so(
    run, tmp_path, monkeypatch
):
    run("with"), run("without", settings=SETTINGS | {"written": 0})
    assert weights(tmp_path / "with") != weights(tmp_path / "without")
    monkeypatch.setattr(writing, "usable_bytes", lambda: 1)
    assert any("adds no text" in note for note in run()["notes"])
    assert weights(tmp_path / "out") == weights(tmp_path / "without")


def test_a_disk_that_is_too_small_is_refused_before_converting(nearest, tmp_path, monkeypatch):
    report = nearest(out="first", export="compressed-tensors,dequantized")
    needed, written = report["needs"]["disk"], sum(x["bytes"] for x in report["exports"].values())
    assert 0.8 * written < needed < 1.3 * written
    usage = shutil.disk_usage(tmp_path)._replace(free=needed - 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    nearest(out="smaller")
    monkeypatch.delattr(quantize, "language_model")
    with pytest.raises(ValueError, match=r"needs about 1 MiB on the disk.*Make room"):
        nearest(export="compressed-tensors,dequantized")
    assert names(tmp_path) == ["first", "smaller"]


def test_a_second_run_on_one_folder_is_refused(nearest, tmp_path):
    with workspace.Workspace(tmp_path / "out", overwrite=False).claimed():
        with pytest.raises(FileExistsError, match="Another run"):
            nearest(restart=True)
        assert names(tmp_path) == ["out.unfinished"]
    assert names(tmp_path) == []


def test_only_an_earlier_output_is_overwritten_and_only_when_asked(nearest, tmp_path, monkeypatch):
    out = tmp_path / "out"
    out.mkdir()
    nearest(export="dequantized")
    first = weights(out)
    with pytest.raises(FileExistsError, match="--overwrite"):
        nearest()
    with pytest.raises(ValueError, match="would replace the input"):
        nearest(model=out, overwrite=True)
    (out / "mine.txt").write_text("notes")
    with pytest.raises(FileExistsError, match=r"would delete mine\.txt"):
        nearest(overwrite=True)
    (out / "mine.txt").unlink()
    (out / "link").symlink_to(tmp_path)
    with pytest.raises(FileExistsError, match="would delete link"):
        nearest(overwrite=True)
    (out / "link").unlink()

    def fail(*_):
        raise FULL_DISK

    with monkeypatch.context() as patch, pytest.raises(OSError, match="is full"):
        patch.setattr(
            workspace.os, "fsync", lambda _: any(tmp_path.glob("*/output/new/*")) and fail()
        )
        nearest(overwrite=True)
    assert weights(out) == first
    nearest(overwrite=True)
    assert weights(out) != first and names(tmp_path) == ["out"]


@pytest.mark.parametrize(
    "theirs", ["out", "out/notes.txt", "out/roundel.json", "out.unfinished/notes.txt"]
)
def test_other_peoples_files_are_never_replaced(nearest, tmp_path, theirs):
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_text('{"seed": 1}')
    with pytest.raises(FileExistsError, match="another --out"):
        nearest(overwrite=True, restart=True)
    assert (tmp_path / theirs).read_text() == '{"seed": 1}'
