"""Time quantizers, optimizer steps and training steps beside their limits and their peers.

`make bench` installs the packages in `peers.txt`, runs this with both allocators, and gives the
two files to `speed_page`. It measures on JAX's default device.
"""

import dataclasses
import enum
import itertools
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import quantizers, steps
from benchmarks.timing import Timing, environment

VERSION = 1
_KEPT_BY_MALLOC = 3_500_000_000
Part = enum.StrEnum("Part", "quantizers steps ragged codes leaves deep growth")


def main(
    out: Path = Path("build/speed.json"),
    only: Annotated[
        list[Part] | None,
        typer.Option(help="Measure this part again, and keep the file's others. May be repeated."),
    ] = None,
    side: Annotated[int, typer.Option(min=64, help="The side of the square array.")] = 4096,
    leaves: Annotated[int, typer.Option(min=10, help="The size of the larger tree.")] = 300,
) -> None:
    if side % 64:
        raise typer.BadParameter("The peers need whole blocks. Give a multiple of 64.")
    parts = {
        "quantizers": quantizers.beside_peers(side),
        "steps": steps.beside_peers(side),
        "ragged": quantizers.ragged(side),
        "codes": quantizers.codes(side),
        "leaves": steps.small_leaves(leaves),
        "deep": steps.deep_model(),
        "growth": itertools.chain(quantizers.growth(side), steps.growth(side)),
    }
    setting = environment("torch", "torchao", "qtorch", "qwix")
    run: dict[str, Any] = {"version": VERSION, "environment": setting, "side": side}
    if only and out.exists():
        earlier = json.loads(out.read_text())
        if any(earlier.get(name) != value for name, value in run.items()):
            raise typer.BadParameter(f"{out} is from another setting. Remove it, or change --out.")
        run = earlier
    out.parent.mkdir(parents=True, exist_ok=True)
    if setting["allocator"].get("MALLOC_MMAP_MAX_") == "0":
        # The heap still grows now and then. Touched once and freed, these pages are ready for it.
        bytes([1]) * min(50 * 4 * side**2, _KEPT_BY_MALLOC)
    for part in map(str, only or parts):
        run[part] = {}
        for work, results in parts[part]:
            run[part][work] = {name: _as_json(result) for name, result in results.items()}
            out.write_text(json.dumps(run, indent=1) + "\n")
            shown = "; ".join(f"{name} {_as_text(result)}" for name, result in results.items())
            print(f"{part}, {work}: {shown}", flush=True)


def _as_json(result: Timing | str) -> Any:
    return result if isinstance(result, str) else dataclasses.asdict(result)


def _as_text(result: Timing | str) -> str:
    if isinstance(result, str):
        return f"not run ({result})"
    return f"{result.least:.3g} ms (first call {result.first_call / 1e3:.1f} s)"


if __name__ == "__main__":
    typer.run(main)
