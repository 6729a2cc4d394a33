"""One AdamW step with 8-bit state, against torchao's `AdamW8bit` and against float32 state.

Run as `python -m benchmarks.optimizer_state`, with torchao installed.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import torch
from torchao.optim import AdamW8bit

import roundel as rd
from benchmarks.timing import environment, stepper, time_in_turn


def jax_step(tx: optax.GradientTransformation, w: np.ndarray, g: np.ndarray) -> Callable[[], Any]:
    def step(carry: Any, grads: jax.Array) -> Any:
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return stepper(step, (w, tx.init(w)), jax.device_put(g))


def torchao_step(w: np.ndarray, g: np.ndarray) -> Callable[[], Any]:
    weight = torch.nn.Parameter(torch.tensor(w))
    weight.grad = torch.tensor(g)
    return AdamW8bit([weight], lr=1e-3).step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help="the side of the square array")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    w, g = np.random.default_rng(0).standard_normal((2, args.size, args.size), np.float32)
    optimizers = {"roundel, 8-bit": rd.quantize_state(rd.adamw()), "roundel, float32": rd.adamw()}
    work = {name: jax_step(tx, w, g) for name, tx in optimizers.items()}
    timings = time_in_turn({"torchao AdamW8bit": torchao_step(w, g), **work}, args.rounds)

    print(json.dumps(environment("torch", "torchao")))
    print(f"{'':20}{'step, ms':>10}{'speed-up':>10}{'first call, ms':>16}{'bytes a weight':>16}")
    for name, timing in timings.items():
        speed_up = timings["torchao AdamW8bit"].least / timing.least
        row = f"{name:20}{timing.least:10.1f}{speed_up:10.1f}{timing.first_call:16.0f}"
        if name in optimizers:
            leaves = jax.tree.leaves(jax.eval_shape(optimizers[name].init, w))
            row += f"{sum(x.size * x.dtype.itemsize for x in leaves) / w.size:16.3f}"
        print(row)


if __name__ == "__main__":
    main()
