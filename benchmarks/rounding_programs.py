"""Learned rounding and the solver, as programs that a compiler can be given."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

import roundel as rd
from roundel.learned import solver
from roundel.learned.layers import Layer
from roundel.learned.weights import Weight

Program: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]
FORMAT = rd.Int(3, 64)


def programs(width: int = 128) -> dict[str, Program]:
    """Each function with its abstract arguments, for a block of this width.

    A TPU's compiler is slow on the factoring of a wide Hessian, so the default is narrow.
    """
    params = {name: _array(*shape) for name, shape in block_shapes(width).items()}
    samples, key = _array(16, width // 4, width), jax.ShapeDtypeStruct((2,), jnp.uint32)
    config = rd.RoundingConfig(start="gptq", precision="bfloat16")

    def learn(params: Any, inputs: jax.Array, targets: jax.Array, key: jax.Array) -> Any:
        return rd.learn_rounding(block, params, inputs, targets, FORMAT, key=key, config=config)

    shape = 4 * width, width
    leaf, hessian, fisher = _array(*shape), _array(4 * width, 4 * width), _array(width, width)
    weight = Weight("down", shape, leaf.dtype, FORMAT, axis=0, contracted=(0,))
    solve = functools.partial(solver.solve, Layer(weight, (0,)))
    closing = solver.Problem(hessian, fisher, fisher_damping=_array(), misses=leaf)
    plain = solver.Problem(hessian)
    return {
        "learn_rounding": (learn, (params, samples, samples, key)),
        "solver": (solve, (leaf, closing)),
        "solver, with ADMM": (functools.partial(solve, steps=40), (leaf, closing)),
        "solver, with no Fisher matrix": (solve, (leaf, plain)),
    }


def block(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """A transformer block with one head."""
    scores = (x @ params["query"]) @ x.mT / x.shape[-1] ** 0.5
    x = x + jax.nn.softmax(scores) @ x @ params["out"]
    return x + jax.nn.gelu(x @ params["up"]) @ params["down"]


def block_shapes(width: int) -> dict[str, tuple[int, int]]:
    square = width, width
    return {"query": square, "out": square, "up": (width, 4 * width), "down": (4 * width, width)}


def _array(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
