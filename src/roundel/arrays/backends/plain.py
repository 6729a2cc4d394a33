"""Plain XLA, which a GPU gets: one pass for the maxima, and one to round."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays.blocking import Blocking

# A GPU's compiler gives a longer reduction a kernel of its own.
_LONGEST_FUSED = 16
# Smaller tiles already take one kernel, and would be read once for each band.
_BANDED = range(32, 129)


def block_max(keys: Array, blocking: Blocking) -> Array:
    """Each block's largest non-negative integer. A tile's rows join the kernel of its scale."""
    sides = [dimension for dimension, size in enumerate(blocking.sizes) if size > 1]
    is_tile = len(sides) == 2 and all(blocking.sizes[side] in _BANDED for side in sides)
    if not is_tile or blocking.whole_axes is not None:
        return blocking.max(keys)
    across = [axis for axis in blocking.inner_axes if axis != blocking.inner_axes[sides[0]]]
    rows, axis = blocking.split(keys).max(across), sides[0] + 1
    height = rows.shape[axis]
    bands = (
        lax.slice_in_dim(rows, top, min(top + _LONGEST_FUSED, height), axis=axis).max(axis)
        for top in range(0, height, _LONGEST_FUSED)
    )
    return functools.reduce(jnp.maximum, bands)
