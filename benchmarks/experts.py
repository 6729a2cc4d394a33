"""A ragged dot and its two gradients under recipes, beside float32 and a plain dot of its size.

Run as `python -m benchmarks.experts`.
"""

import argparse
import json
from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

import roundel as rd
from benchmarks.timing import Program, environment, time_in_turn


def ragged(w: Array, x: Array, sizes: Array) -> Array:
    return lax.ragged_dot(x, w, sizes)


def one_matrix(w: Array, x: Array, sizes: Array) -> Array:
    return x @ w


def three_passes(product: Callable[..., Array], *operands: np.ndarray) -> Program:
    def run(w: Array, x: Array, sizes: Array, cotangent: Array) -> object:
        result, pull = jax.vjp(lambda w, x: product(w, x, sizes), w, x)
        return result, pull(cotangent)

    return Program(run, *jax.device_put(operands))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--experts", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    random = np.random.default_rng(0)
    x, cotangent = random.standard_normal((2, args.tokens, args.width), np.float32)
    w = random.standard_normal((args.experts, args.width, args.width), np.float32)
    # A router that is somewhat out of balance.
    sizes = random.multinomial(args.tokens, random.dirichlet([8] * args.experts)).astype(np.int32)

    work = {}
    for recipe in ("float32", "fp8", "mxfp4"):
        for name, product, weight in [("ragged", ragged, w), ("one matrix", one_matrix, w[0])]:
            product = product if recipe == "float32" else rd.quantize_matmuls(product, recipe)
            work[f"{recipe}, {name}"] = three_passes(product, weight, x, sizes, cotangent)

    print(json.dumps(environment()))
    print(f"tokens of each expert: {sizes.min()} to {sizes.max()}")
    print(f"{'':22}{'ms':>8}{'first call, ms':>16}{'peak MiB':>10}")
    for name, timing in time_in_turn(work, args.rounds).items():
        print(f"{name:22}{timing.least:8.1f}{timing.first_call:16.0f}{timing.peak_mib:10.0f}")


if __name__ == "__main__":
    main()
