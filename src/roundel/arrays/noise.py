"""Uniform noise from a hash of (key, row, column).

JAX's generators cost many times more than the rounding that they would feed. A hash fuses into
the same loop, and its bits do not depend on layout, sharding or device.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from roundel.arrays.backends import cpu

_GOLDEN = np.uint32(0x9E3779B9)
# The multipliers of a low-bias 32-bit xorshift-multiply hash.
_FIRST, _SECOND = np.uint32(0x21F0AAAD), np.uint32(0x735A2D97)


def key_words(key: Any) -> Array:
    """A typed or raw JAX key as two uint32 words, which any checkpoint can hold."""
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    words = jax.random.key_data(key) if typed else key
    if not (typed or dtype == jnp.uint32) or words.shape not in ((2,), (4,)):
        shown = repr(key) if dtype is None else f"an array of {dtype} with shape {key.shape}"
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), not {shown}.")
    words = jnp.asarray(words)
    return words if words.shape == (2,) else fold(fold(words[:2], words[2]), words[3])


def fold(key: Any, number: int | Array) -> Array:
    """A new raw key for each number; `jax.random.fold_in` at a fraction of its compile time."""
    step = cpu.unseen(number) if isinstance(number, int) else number.astype(jnp.uint32)
    # With jnp.stack, a few nested folds under vmap take XLA minutes to compile for a CPU.
    return jnp.where(np.array([True, False]), *_folded(key_words(key), step))


@functools.partial(jax.jit, static_argnums=1)
def folds(key: Any, count: int) -> Array:
    """A table of `fold` for each number below `count`."""
    return cpu.fence(jax.vmap(fold, (None, 0))(key, lax.iota(jnp.uint32, count)))


def uniform(key: Any, shape: tuple[int, ...]) -> Array:
    """Multiples of 2^-24 in [0, 1): the top bits of (a row's odd hash) * (a column's hash).

    An odd multiplier permutes the 32-bit words, so each row is as random as the columns' hashes,
    and any two rows are related by a multiplier that is itself random. It costs one multiply.
    """
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    row_key, column_key = _side_keys(key_words(key))
    row_hash = _hashes(row_key, rows).reshape(*shape[:-1], 1) | np.uint32(1)
    column_hash = cpu.computed_once(_hashes(column_key, columns), shape)
    words = (row_hash * jnp.broadcast_to(column_hash, (*shape[:-1], columns))).reshape(shape)
    return (words >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def _folded(words: Array, step: Array | np.uint32) -> tuple[Array, Array]:
    low = _mix(words[1] + _mix(words[0] ^ _GOLDEN))
    high = _mix((words[0] + step) ^ low)
    return high, _mix(low + high)


def _side_keys(words: Array) -> Sequence[Any]:
    """`fold` for 0 and for 1. On a CPU, apart from the loops that read them, which compile less."""
    if cpu.is_chosen():
        return list(folds(words, 2))
    return [_folded(words, np.uint32(side)) for side in (0, 1)]


def _hashes(words: Any, count: int) -> Array:
    # Two rounds, or else two keys would give shifted copies of one sequence.
    return _mix(_mix(lax.iota(jnp.uint32, count) + words[0]) ^ words[1])


def _mix(word: Array) -> Array:
    word = (word ^ (word >> 16)) * _FIRST
    word = (word ^ (word >> 15)) * _SECOND
    return word ^ (word >> 15)
