"""Orthogonal rotations that spread an outlier over its neighbours."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from roundel.arrays import noise
from roundel.arrays.backends import choice, cpu
from roundel.arrays.blocking import Blocking
from roundel.formats.scaled import BFP

_LONGEST_FUSED = 32


def hadamard_matrix(size: int) -> np.ndarray:
    """Sylvester's matrix for a power of two, made orthonormal, with a fixed random sign a row."""
    index = np.arange(size)
    matrix = (-1.0) ** np.bitwise_count(index[:, None] & index)
    return np.asarray(_signs(size)[:, None] * matrix / np.sqrt(size), np.float32)


def random_signs(key: Array, size: int) -> Array:
    return jnp.where(noise.uniform(key, (size,)) < 0.5, -1.0, 1.0)


def rotate(x: Array, axes: tuple[int, ...], size: int, signs: Array | None = None) -> Array:
    """Rotate each run of `size` along the last of `axes`, which is first padded to whole runs.

    `signs` multiply each run before the matrix does.
    """
    axis, x = axes[-1], x.astype(jnp.float32)
    if missing := -x.shape[axis] % size:
        x = jnp.pad(x, [(0, missing * (a == axis)) for a in range(x.ndim)])
    if choice.current() != "recording" or size == 1 or not x.size:
        matrix = hadamard_matrix(size)
        return _times(x, axis, matrix if signs is None else signs[:, None] * matrix)
    from roundel.arrays.backends.tpu import marks, running

    # A kernel cannot hold a table, so it gets the signs as an operand, and builds the rest.
    fixed = np.resize(_signs(size), x.shape[axis]).astype(np.float32)
    row = fixed if signs is None else fixed * jnp.tile(signs, x.shape[axis] // size)
    x = x * lax.broadcast_in_dim(row, x.shape, (axis,))
    runs = marks.Mark.of(Blocking.of(BFP(1, size), x.shape, axes))
    return running.marked(marks.Mix(x.shape, runs.grain, _times_sylvester, _sylvester), x)


def rotate_joined(x: Array, axes: tuple[int, ...], size: int, signs: Array | None = None) -> Array:
    """`rotate`, with `axes` read as one where that spares the padding, as for batch and length."""
    if x.shape[axes[-1]] % size == 0 or math.prod(x.shape[a] for a in axes) % size or not x.size:
        return rotate(x, axes, size, signs)
    last = range(x.ndim - len(axes), x.ndim)
    moved = jnp.moveaxis(x, axes, last)
    rotated = rotate(moved.reshape(*moved.shape[: last[0]], -1), (last[0],), size, signs)
    return jnp.moveaxis(rotated.reshape(moved.shape), last, axes)


def _signs(size: int) -> np.ndarray:
    # RandomState's stream is frozen, so the signs are the same with every NumPy.
    return np.random.RandomState(0).choice([-1.0, 1.0], size)


def _sylvester(row: Array, column: Array, size: int) -> Array:
    entry = np.float32(1 / np.sqrt(size))
    return jnp.where(lax.population_count(row & column) & 1 == 1, -entry, entry)


def _times_sylvester(x: Array, axis: int, size: int) -> Array:
    index = jnp.arange(size, dtype=jnp.int32)
    return _times(x, axis, _sylvester(index[:, None], index, size))


def _times(x: Array, axis: int, matrix: Array | np.ndarray) -> Array:
    size = len(matrix)
    if cpu.is_chosen():
        x = jnp.moveaxis(x, axis, -1)
        runs = x.reshape(*x.shape[:-1], x.shape[-1] // size, size)
        return jnp.moveaxis(
            jnp.matmul(runs, matrix, precision="highest").reshape(x.shape), -1, axis
        )
    runs = x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])
    if size <= _LONGEST_FUSED:
        # As products and a sum, it joins the kernels around it, and needs no transpose.
        table = jnp.reshape(matrix, (size, size, *[1] * (x.ndim - axis - 1)))
        return (jnp.expand_dims(runs, axis + 2) * table).sum(axis + 1).reshape(x.shape)
    rotated = jnp.tensordot(runs, matrix, (axis + 1, 0), precision="highest")
    return jnp.moveaxis(rotated, -1, axis + 1).reshape(x.shape)
