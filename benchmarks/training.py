"""`roundel train` over several seeds: each format's validation loss against float32's."""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

FORMATS = "hbfp8,hbfp6,hbfp4,hbfp8+no-shadow,float32+state8"


def main(
    text: Path,
    formats: str = FORMATS,
    seeds: Annotated[list[int] | None, typer.Option("--seed", show_default="0, 1, 2")] = None,
    out: Path = Path("build/training"),
) -> None:
    losses: dict[str, list[float | None]] = {}
    for seed in seeds or range(3):
        folder = out / f"seed{seed}"
        options = [text, "--format", formats, "--seed", str(seed), "--out", folder]
        options.append("--no-statistics")
        subprocess.run([sys.executable, "-m", "roundel", "train", *options], check=True)
        for run in json.loads((folder / "results.json").read_text())["runs"]:
            losses.setdefault(run["format"], []).append(run["validation_loss"])
    print("| format | mean loss | against float32, by seed |\n|---|---|---|")
    for name, values in losses.items():
        finished = [value for value in values if value is not None]
        mean = f"{statistics.mean(finished):.4f}" if finished == values else "diverged"
        gaps = [
            f"{value / base - 1:+.2%}" if value and base else "diverged"
            for value, base in zip(values, losses["float32"], strict=True)
        ]
        print(f"| {name} | {mean} | {', '.join(gaps)} |")


if __name__ == "__main__":
    typer.run(main)
