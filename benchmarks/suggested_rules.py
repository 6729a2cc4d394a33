"""Suggested rules against "first and last layer wider", at the same budget, in `roundel train`.

The ranking is made once, from one batch and the weights that a short float32 run ends with.
"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import jax
import optax
import typer

import roundel as rd
from roundel.ops.phases import RecipeOrRules
from roundel.train.arms import BASELINE, Arm
from roundel.train.experiment import DEFAULT_STEPS, Experiment, default_config
from roundel.train.loop import train_arm
from roundel.train.model import CONTEXT
from roundel.train.text import Corpus, read_text


def main(
    text: Path,
    narrow: str = "mxfp4",
    wide: str = "mxfp8",
    steps: int = DEFAULT_STEPS,
    pilot_steps: Annotated[int, typer.Option(help="Float32 steps before the ranking.")] = 200,
    seeds: Annotated[list[int] | None, typer.Option("--seed", show_default="0, 1, 2")] = None,
    baseline: Annotated[bool, typer.Option(help="Train in float32 too.")] = True,
) -> None:
    first = Experiment(Corpus.of(read_text(text), CONTEXT), default_config(steps))

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        return first.model.losses(params, batch).mean()

    params = _pilot(first, loss, pilot_steps)
    batch = first.corpus.batch(first.seed, pilot_steps, first.batch_size)
    ends = [("@first", wide), ("@last", wide), ("*", narrow)]
    rows = rd.report_matmuls(loss, ends)(
        params, jax.ShapeDtypeStruct(batch.shape, batch.dtype)
    ).rows
    budget = sum(row.share for row in rows if row.recipe == narrow)
    ranking = rd.rank_matmuls(loss, narrow, wide=wide, budget=budget)(params, batch)
    print(f"{ranking}\nWith the first and last layer wider: {budget:.1%}\n")

    arms: dict[str, RecipeOrRules] = {BASELINE: None} if baseline else {}
    arms |= {"first and last": ends, "suggested": ranking.rules}
    for name, rules in arms.items():
        arm = dataclasses.replace(Arm.parse(BASELINE), name=name, recipe=rules)
        for seed in seeds or range(3):
            found = train_arm(dataclasses.replace(first, seed=seed), arm).validation_loss
            print(f"{name}, seed {seed}: {f'{found:.4f}' if found else 'diverged'}", flush=True)


def _pilot(experiment: Experiment, loss: Any, steps: int) -> Any:
    """The weights after the first steps of the experiment's float32 run."""
    tx = experiment.config.optimizer()

    @jax.jit
    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    params, state = experiment.start, tx.init(experiment.start)
    for number in range(steps):
        batch = experiment.corpus.batch(experiment.seed, number, experiment.batch_size)
        params, state = step(params, state, batch)
    return params


if __name__ == "__main__":
    typer.run(main)
