"""`roundel train`'s loss against the width of the running sum, with and without promotion.

It runs the command's own loop, on a model that is small enough for a dozen emulated runs.
Runs that the folder already has, with the same settings, are not made again.
"""

import json
import time
from pathlib import Path
from typing import Annotated

import typer
from matplotlib.figure import Figure

from roundel.train.arms import Arm
from roundel.train.experiment import Experiment, default_config
from roundel.train.loop import train_arm
from roundel.train.model import CONTEXT, Transformer
from roundel.train.text import Corpus, read_text

WIDTHS = (1, 2, 3, 6)
PROMOTIONS = {"no promotion": "", "promoted every 32 terms": "-promote32"}
BASELINE = "fp8"


def recipe_name(width: int, promotion: str) -> str:
    """An FP8 tensor core's step, over 8 terms, with `width` fraction bits in the running sum."""
    return f"{BASELINE}@e8m{width}-trunc-terms8-align13{promotion}"


def main(
    text: Path,
    widths: Annotated[list[int] | None, typer.Option("--width", show_default=str(WIDTHS))] = None,
    steps: int = 300,
    seed: int = 0,
    out: Path = Path("build/accumulator-widths"),
) -> None:
    corpus, model = Corpus.of(read_text(text), CONTEXT), Transformer(width=64, depth=1)
    experiment = Experiment(corpus, default_config(steps), seed, model=model)
    bits = sorted(widths or WIDTHS)
    names = [recipe_name(width, promotion) for width in bits for promotion in PROMOTIONS.values()]
    out.mkdir(parents=True, exist_ok=True)
    file, settings = out / "losses.json", experiment.describe()
    earlier = json.loads(file.read_text()) if file.exists() else {}
    losses = earlier["validation_losses"] if earlier.get("settings") == settings else {}
    for name in [name for name in (BASELINE, *names) if name not in losses]:
        began = time.process_time()
        losses[name] = train_arm(experiment, Arm.parse(name)).validation_loss
        print(f"{name}: {losses[name]} ({time.process_time() - began:.0f} CPU-seconds)", flush=True)
        results = {"settings": settings, "validation_losses": losses}
        file.write_text(json.dumps(results, indent=1) + "\n")
    plot(losses, bits, out / "accumulator-widths.png")


def plot(losses: dict[str, float | None], widths: list[int], path: Path) -> None:
    """A run that diverged leaves a gap."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, promotion in PROMOTIONS.items():
        points = [losses[recipe_name(width, promotion)] or float("nan") for width in widths]
        axes.plot(widths, points, marker="o", label=label)
    axes.axhline(losses[BASELINE] or float("nan"), color="gray", ls="--", label="float32 sums")
    axes.set(xlabel="fraction bits of the running sum", ylabel="validation loss, nats a byte")
    axes.set(xticks=widths, title="FP8 training with a narrow accumulator")
    axes.legend()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    typer.run(main)
