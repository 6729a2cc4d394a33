"""Each block's extremes.

They are found among integers, because XLA's float maximum on a CPU drops NaN from large arrays.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import exact
from roundel.arrays.blocking import Blocking
from roundel.arrays.fusion import block_max, suits_cpu_loops


def magnitudes(x: Array) -> Array:
    """A float32 array's magnitudes as integers, among which NaN is the largest."""
    return exact.to_bits(x) & exact.MAGNITUDE_MASK


def amax_over(x: Array, axes: tuple[int, ...]) -> Array:
    """The largest magnitude along `axes`, which keep a length of 1; NaN if there is one."""
    keys = magnitudes(lax.stop_gradient(x).astype(jnp.float32))
    return exact.from_bits(keys.max(axes, keepdims=True, initial=0))


def block_amax(x: Array, blocking: Blocking) -> Array:
    """Each block's largest magnitude; NaN if it holds one."""
    return exact.from_bits(block_max(magnitudes(x), blocking))


def block_range(x: Array, blocking: Blocking) -> tuple[Array, Array]:
    """How far each block goes above zero, and how far below."""
    if not suits_cpu_loops(x):
        above, below = jnp.where(x < 0, 0, x), jnp.where(x < 0, x, 0)
        return block_amax(above, blocking), block_amax(below, blocking)
    # Each row twice in turn, once for each sign, so that the second reading is from the cache.
    x = blocking.viewed(x)[..., None, :]
    halves = jnp.where((x < 0) == (lax.iota(jnp.int32, 2) == 1)[:, None], x, 0)
    *outer, width = blocking.sizes
    axes = tuple((axis,) for axis in range(halves.ndim))
    ranges = block_amax(halves, Blocking(halves.shape, axes, (*outer, 1, width)))
    return ranges[..., 0, :], ranges[..., 1, :]


def block_extreme(x: Array, blocking: Blocking) -> Array:
    """Each block's value of largest magnitude, the positive one in a tie."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    # With the inverted sign as the lowest bit, one maximum finds magnitude and sign.
    best = block_max((bits << 1) | (~bits >> 31), blocking)
    return exact.from_bits((best >> 1) | (~best << 31))
