"""Uniform noise from a hash of (key, element index).

JAX's generators cost many times more than the rounding that they would feed. A hash fuses into
the same loop, and its bits do not depend on layout, sharding or device.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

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
    words = key_words(key)
    step = np.uint32(number) if isinstance(number, int) else number.astype(jnp.uint32)
    low = _mix(words[1] + _mix(words[0] ^ _GOLDEN))
    high = _mix((words[0] + step) ^ low)
    return jnp.stack([high, _mix(low + high)])


def uniform(key: Any, shape: tuple[int, ...]) -> Array:
    """Multiples of 2^-24 in [0, 1). The pattern repeats after 2^32 elements."""
    offset, salt = lax.optimization_barrier(tuple(fold(key, 0)))
    index = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) * int(_GOLDEN) % 2**32)
        index += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    state = index + offset
    state = (state ^ (state >> 16)) * _FIRST
    # Without the salt, two keys would give shifted copies of one sequence.
    state = (state ^ (state >> 15) ^ salt) * _SECOND
    return (state >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def _mix(word: Array) -> Array:
    word = (word ^ (word >> 16)) * _FIRST
    word = (word ^ (word >> 15)) * _SECOND
    return word ^ (word >> 15)
