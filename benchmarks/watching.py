"""What statistics add to a training step: `watch_matmuls` beside `quantize_matmuls`."""

import dataclasses
import time
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer

import roundel as rd
from benchmarks.quantizers import gaussian
from benchmarks.steps import ResidualMlps
from benchmarks.timing import Program, stepper, time_in_turn
from roundel.train.arms import Arm
from roundel.train.experiment import default_config
from roundel.train.model import BYTE_VALUES, CONTEXT, Transformer

CASES = ["mlps:hbfp8", "mlps:mxfp4", "transformer:mxfp4"]


def main(
    cases: Annotated[
        list[str] | None, typer.Argument(help="MODEL:RECIPE", show_default=" ".join(CASES))
    ] = None,
    rounds: int = 7,
) -> None:
    """The models are the speed benchmark's residual MLPs, and the transformer of roundel train."""
    print("| model | recipe | ms | watched | more | more CPU time | first call, s | watched |")
    print("|---" * 8 + "|")
    for case in cases or CASES:
        model, _, recipe = case.partition(":")
        problem = {"mlps": _mlps, "transformer": _transformer}[model]()
        work = {
            name: _step(Arm.parse(recipe), name == "watched", *problem) for name in ("", "watched")
        }
        plain, watched = time_in_turn(work, rounds).values()
        in_turn = [[_cpu_seconds(each) for each in work.values()] for _ in range(rounds)]
        cpu = np.median(in_turn, axis=0)
        print(
            f"| {model} | {recipe} | {plain.least:.1f} | {watched.least:.1f} "
            f"| {watched.least / plain.least - 1:.0%} | {cpu[1] / cpu[0] - 1:.0%} "
            f"| {plain.first_call / 1e3:.1f} | {watched.first_call / 1e3:.1f} |",
            flush=True,
        )


def _mlps() -> tuple[Callable[..., jax.Array], Any, jax.Array]:
    model, batch = ResidualMlps(hidden=2048), gaussian(2, 2048, 512)
    params = jax.jit(model.init)(jax.random.key(0), batch[0, :1])
    return lambda p, batch: jnp.mean((model.apply(p, batch[0]) - batch[1]) ** 2), params, batch


def _transformer() -> tuple[Callable[..., jax.Array], Any, jax.Array]:
    model = Transformer()
    batch = jnp.asarray(np.random.default_rng(0).integers(BYTE_VALUES, size=(16, CONTEXT + 1)))
    params = jax.jit(model.init)(jax.random.key(0), batch[:, :-1])["params"]
    return lambda p, batch: model.losses(p, batch).mean(), params, batch


def _step(arm: Arm, watched: bool, loss: Any, params: Any, batch: jax.Array) -> Program:
    """With the optimizer of `roundel train`. The statistics are carried, so that all are made."""
    config = dataclasses.replace(default_config(10**6), no_wd_keys=("bias",))
    tx, key = arm.optimizer(config, seed=0), jax.random.key(0)

    def gradient(params: Any, batch: jax.Array, key: jax.Array) -> tuple[Any, Any]:
        if watched:
            return rd.watch_matmuls(loss, arm.recipe)(params, batch, rounding_key=key)[1:]
        quantized = rd.quantize_matmuls(loss, arm.recipe)
        return jax.grad(quantized)(params, batch, rounding_key=key), None

    def step(carry: Any, batch: jax.Array, key: jax.Array) -> Any:
        params, state, _ = carry
        grads, statistics = gradient(params, batch, key)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, jax.tree.leaves(statistics)

    shapes = jax.tree.leaves(jax.eval_shape(gradient, params, batch, key)[1])
    blank = [jnp.zeros(x.shape, x.dtype) for x in shapes]
    return stepper(step, (params, jax.jit(tx.init)(params), blank), batch, key)


def _cpu_seconds(program: Program) -> float:
    start = time.process_time()
    jax.block_until_ready(program())
    return time.process_time() - start


if __name__ == "__main__":
    typer.run(main)
