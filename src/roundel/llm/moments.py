"""Sums over tokens."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from roundel.arrays.backends import cpu
from roundel.ops.dot import Dot
from roundel.ops.product import FORWARD

_MATMUL = Dot((0, 1), (1, 2), (0, 2))
_BAND = 512


def cross(left: Array, right: Array, precision: str) -> Array:
    """Σ over tokens of the outer product of their two vectors."""
    left, right = (x.reshape(-1, x.shape[-1]).astype(precision) for x in (left, right))
    # On a CPU, a transpose that is fused with the arithmetic before it is slow.
    left, right = cpu.barrier(left), cpu.barrier(right)
    return _MATMUL.compute(FORWARD, left.T, right)


def gram(x: Array, precision: str) -> Array:
    """`cross(x, x)`. For wide vectors, the part below the diagonal is copied from that above."""
    width = x.shape[-1]
    if width < 2 * _BAND:
        return cross(x, x, precision)
    rows = width // min(width // _BAND, 4)
    bands = [
        jnp.pad(cross(x[..., at : at + rows], x[..., at:], precision), ((0, 0), (at, 0)))
        for at in range(0, width, rows)
    ]
    upper = jnp.concatenate(bands)
    return jnp.triu(upper) + jnp.triu(upper, 1).T


def token_power(x: Array) -> Array:
    """Each token's mean square, kept from zero so that it can divide."""
    return jnp.maximum(jnp.square(x).mean(-1, keepdims=True), 1e-30)


class Sums:
    """A running total of pytrees."""

    def __init__(self) -> None:
        self._totals: Any = None

    def add(self, terms: Any) -> None:
        totals = terms if self._totals is None else _add(self._totals, terms)
        self._totals = jax.block_until_ready(totals)  # Or batches would queue up on the device.

    def on_host(self) -> Any:
        return jax.device_get(self._totals)


@jax.jit
def _add(totals: Any, terms: Any) -> Any:
    return jax.tree.map(jnp.add, totals, terms)
