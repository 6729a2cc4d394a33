"""`make device-check`: correctness and speed on JAX's default device, in one JSON file.

Each part runs in a process of its own, with a time limit. This one leaves JAX alone, since a
process that holds a TPU keeps all others from it.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

VERSION = 1
_SHARES = {
    "environment": 0.04,
    "parity": 0.25,
    "train": 0.22,
    "rounding": 0.11,
    "steps": 0.15,
    "quantizers": 0.23,
}
"""Each part's share of the time, in their order. A part also gets what those before it left."""
_KEPT_CHARACTERS = 4000
_LARGE_MEMORY = 40 * 2**30


class Part(NamedTuple):
    arguments: Sequence[str]
    """Python's."""
    result: Path
    """The JSON file that it writes."""


def main(
    out: Path = Path("build/device-check.json"),
    only: Annotated[
        list[str] | None, typer.Option(help=f"Of {', '.join(_SHARES)}. May be repeated.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=1, help="For all the parts together.")] = 460,
    side: Annotated[
        int | None, typer.Option(min=64, help="Of the timed array. By default it suits the device.")
    ] = None,
) -> None:
    if unknown := set(only or ()) - set(_SHARES):
        raise typer.BadParameter(f"There is no part {min(unknown)}. Choose from {list(_SHARES)}.")
    if side and side % 64:
        raise typer.BadParameter("The peers need whole blocks. Give a multiple of 64 for --side.")
    shares = {name: x for name, x in _SHARES.items() if name in ["environment", *(only or _SHARES)]}
    parts: dict[str, Any] = {}

    def save() -> bool:
        ok = [part["status"] for part in parts.values()] == ["ok"] * len(shares)
        out.write_text(json.dumps({"version": VERSION, "ok": ok, "parts": parts}, indent=1) + "\n")
        return ok

    out.parent.mkdir(parents=True, exist_ok=True)
    save()
    deadline = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        for name, share in shares.items():
            deadline += seconds * share / sum(shares.values())
            setting = parts.get("environment", {}).get("result") or {}
            part = _part(name, Path(folder), setting, side or _side_for(setting))
            parts[name] = run(part, deadline - time.monotonic())
            save()
            print(f"{name}: {parts[name]['status']}, {parts[name]['seconds']:.0f} s", flush=True)
            if parts[name]["status"] != "ok":
                print(parts[name]["output"], flush=True)
    print(f"Wrote {out}. For its table: python -m benchmarks.device_page {out}")
    raise typer.Exit(0 if save() else 1)


def run(part: Part, seconds: float) -> dict[str, Any]:
    """How the part ended, the end of its output, and whatever it had written by then."""
    start = time.monotonic()
    # Some parts run torch beside JAX, which would take most of a GPU's memory.
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1", **os.environ}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, *part.arguments]
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=variables, start_new_session=True
        )
        try:
            status = "failed" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            # With its children: torch.compile starts a pool of them.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()[-_KEPT_CHARACTERS:]
    try:
        result = json.loads(part.result.read_text())
    except (FileNotFoundError, json.JSONDecodeError):
        result = None
    if status == "ok" and (result is None or _has_diverged(result)):
        status = "failed"
    seconds = time.monotonic() - start
    return {"status": status, "seconds": seconds, "output": output, "result": result}


def _has_diverged(result: dict[str, Any]) -> bool:
    """To `roundel train`, a format that diverges is a finding and no failure."""
    return any(run["diverged"] for run in result.get("runs", ()))


def _part(name: str, folder: Path, setting: dict[str, Any], side: int) -> Part:
    result = folder / name / "results.json"
    result.parent.mkdir()
    if name == "parity":
        device = setting.get("platform", "").replace("gpu", "cuda")
        chosen = ["--device", device] if device else []
        arguments = ["roundel", "parity", *chosen, "--json", result]
    elif name == "train":
        steps = 20 if setting.get("platform") == "cpu" else 200
        arguments = ["roundel", "train", "--steps", steps, "--out", result.parent]
    elif name == "rounding":
        arguments = ["benchmarks.device_parts", name, result, "--width", max(side // 16, 64)]
    elif name == "environment":
        arguments = ["benchmarks.device_parts", name, result]
    else:
        arguments = ["benchmarks.speed", "--only", name, "--side", side, "--out", result]
    return Part(["-m", *map(str, arguments)], result)


def _side_for(setting: dict[str, Any]) -> int:
    """On an accelerator, a small array would time the launch of a kernel and not the kernel."""
    if setting.get("platform", "cpu") == "cpu":
        return 1024
    return 16384 if setting["memory_bytes"] >= _LARGE_MEMORY else 8192


if __name__ == "__main__":
    typer.run(main)
