"""Time quantizers, optimizer steps and training steps beside their limits and their peers.

It needs the packages in `peers.txt`; `make bench` installs them and runs it with both allocators.
"""

import dataclasses
import json
from pathlib import Path
from typing import Literal

import typer

from benchmarks import quantizers, steps
from benchmarks.timing import environment


def main(
    out: Path = Path("build/speed.json"), only: Literal["quantizers", "steps"] | None = None
) -> None:
    results = {}
    print("| work | by | ms | over the limit | first call, ms |\n|---|---|---|---|---|")
    for part, measure in {"quantizers": quantizers.measure, "steps": steps.measure}.items():
        for work, timings in measure() if only in (None, part) else ():
            results[work] = {name: dataclasses.asdict(timing) for name, timing in timings.items()}
            for name, timing in timings.items():
                ratio = timing.least / timings["limit"].least
                figures = f"{timing.least:.1f} | {ratio:.2f} | {timing.first_call:.0f}"
                print(f"| {work} | {name} | {figures} |", flush=True)
    setting = environment("torch", "torchao", "qtorch", "qwix")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps({"environment": setting, "milliseconds": results}, indent=1))


if __name__ == "__main__":
    typer.run(main)
