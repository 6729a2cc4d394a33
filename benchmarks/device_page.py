"""Write the tables of docs/devices.md from files of `make device-check`, one for each device."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import typer

from benchmarks.device_check import VERSION
from benchmarks.speed_page import filled, table

Result: TypeAlias = Mapping[str, Any]
Rows: TypeAlias = Iterator[tuple[str, str, str]]
"""The work, what was found, and the aim on an H100."""

_QUANTIZER_AIM, _STEP_AIM = 1.7, 1.3


def section(check: Result) -> str:
    """The setting and the table of one run. A part that did not end well says so."""
    rows: list[tuple[str, str, str]] = []
    for name, part in check["parts"].items():
        if part["status"] != "ok":
            rows.append((name, f"**{part['status']}** after {part['seconds']:.0f} s", ""))
        if part["result"] and name in _ROWS:
            rows += _ROWS[name](part["result"])
    return f"{_setting(check['parts'])}\n\n{table(('work', 'found', 'aim on an H100'), rows)}"


def _setting(parts: Result) -> str:
    facts = parts.get("environment", {}).get("result")
    if not facts:
        return "**An unknown device.**"
    device = facts["machine"] if facts["platform"] == "cpu" else facts["device"]
    versions = ", ".join(" ".join(pair) for pair in facts["versions"].items())
    seconds = sum(part["seconds"] for part in parts.values())
    return f"**{device}**, with {versions}. The check took {seconds:.0f} s."


def _parity(result: Result) -> Rows:
    wrong = [f"`{check['check']}`" for check in result["checks"] if not check["ok"]]
    found = f"{len(result['checks']) - len(wrong)} of {len(result['checks'])} checks agree"
    yield "`roundel parity`", found + (f"; not {', '.join(wrong)}" if wrong else ""), ""


def _train(result: Result) -> Rows:
    for run in result["runs"]:
        found = "diverged" if run["diverged"] else f"validation loss {run['validation_loss']:.3f}"
        yield f"`roundel train`, {run['steps']} steps in `{run['format']}`", found, ""


def _rounding(result: Result) -> Rows:
    for name, method in result["methods"].items():
        found = f"{method['error_over_nearest']:.2f} of nearest rounding's error"
        work = f"{name}, `{result['format']}` at width {result['width']}"
        yield work, f"{found}; {method['seconds']:.0f} s with compiling", ""


def _steps(result: Result) -> Rows:
    if adam := result["steps"].get("Adam step"):
        for name in "with_shadow", "bfp_shadow and narrow_params":
            yield name, f"{_over(adam, name, 'limit'):.2f} times plain Adam's step", ""
    if whole := result["steps"].get("whole step"):
        ratio = _over(whole, "HBFP8", "bfloat16")
        found = f"{whole['HBFP8']['least']:.3g} ms; {ratio:.2f} times the bfloat16 step"
        yield "whole HBFP8 step", found, _against(_STEP_AIM, ratio)


def _quantizers(result: Result) -> Rows:
    for format, rivals in result["quantizers"].items():
        nearest, stochastic = (_over(rivals, name, "limit") for name in ("nearest", "stochastic"))
        found = [f"{nearest:.2f} multiplies", f"stochastic {stochastic:.2f}"]
        found += [
            f"{name} {_over(rivals, name, 'limit'):.2f}"
            for name, timing in rivals.items()
            if "compiled" in name and not isinstance(timing, str)
        ]
        aim = _against(_QUANTIZER_AIM, max(nearest, stochastic))
        yield f"`{format}`, {result['side']} × {result['side']}", "; ".join(found), aim


def _over(rivals: Result, top: str, bottom: str) -> float:
    return rivals[top]["least"] / rivals[bottom]["least"]


def _against(aim: float, ratio: float) -> str:
    return f"{aim}: {'within' if ratio <= aim else '**above**'}"


_ROWS: dict[str, Callable[[Result], Rows]] = {
    "parity": _parity,
    "train": _train,
    "rounding": _rounding,
    "steps": _steps,
    "quantizers": _quantizers,
}


def main(files: list[Path], page: Path = Path("docs/devices.md")) -> None:
    checks = [json.loads(path.read_text()) for path in files]
    for path, check in zip(files, checks, strict=True):
        if check.get("version") != VERSION or "parts" not in check:
            raise typer.BadParameter(
                f"{path} is not version {VERSION} of make device-check's file."
            )
    text = "\n\n".join(map(section, checks))
    written = filled(page.read_text(encoding="utf-8"), {"device check": text})
    page.write_text(written, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    typer.run(main)
