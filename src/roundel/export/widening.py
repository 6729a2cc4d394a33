"""Integer weights in the GGUF type that holds exactly their values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.arrays import packing
from roundel.arrays.blocking import Blocking
from roundel.arrays.qarray import QArray
from roundel.arrays.scales import Scales, scale_values
from roundel.formats.scaled import Int

_BITS, _GROUP = (4, 5, 8), 32
"""Those of Q4_0, Q5_0 and Q8_0, each of which has a float16 scale a group and no zero point."""


def for_gguf(name: str, array: QArray) -> QArray:
    """The same values in Q4_0, Q5_0 or Q8_0. What is not a matrix of integers stays as it is.

    A longer group repeats its scale. A zero point is taken off the codes, at the cost of a bit:
    Q4_1 would round the group's minimum.
    """
    format = array.format
    is_along_rows = np.ravel(array.axis).tolist() in ([-1], [len(array.item_shape) - 1])
    if not isinstance(format, Int) or isinstance(format.group, tuple) or not is_along_rows:
        return array
    needed = format.bits + (not format.symmetric)
    if needed > max(_BITS):
        raise ValueError(f"No GGUF type has all values of {name}, which is {format}.")
    length = array.shape[-1]
    group = format.group if isinstance(format.group, int) else length
    if group % _GROUP or length % _GROUP:
        raise ValueError(
            f"GGUF has a scale for each {_GROUP} weights, but {name} is {format} in rows of "
            f"{length}."
        )
    widened, rounded = _widened(array, Int(min(bits for bits in _BITS if bits >= needed), _GROUP))
    if rounded:
        raise ValueError(
            f"GGUF's scales are float16, which would round {int(rounded)} of those of {name} "
            f"({format})."
        )
    return widened


@functools.partial(jax.jit, static_argnums=1)
def _widened(array: QArray, target: Int) -> tuple[QArray, Array]:
    """The array in `target`, and how many of its scales that has changed."""
    if array.shape != array.item_shape:
        layers, rounded = jax.vmap(lambda layer: _widened(layer, target))(array)
        return layers, rounded.sum()
    format, scales = array.format, array.scales
    assert isinstance(format, Int) and scales is not None
    old, new = Blocking.of(format, array.shape, array.axis), Blocking.of(target, array.shape)
    steps = format.element.from_codes(packing.unpack(array.codes, format.bits, array.shape))
    if scales.zero_point is not None:
        steps -= old.expand(scales.zero_point)
    scale = old.expand(scale_values(format, scales))[..., ::_GROUP]
    narrow = target.scaling.store(scale)
    # A group of zeros may have any scale, and has its dtype's least.
    matters = new.max(jnp.abs(steps).astype(jnp.int32)) > 0
    rounded = matters & (target.scaling.values(narrow) != scale) & (scale != 0)
    narrow = jnp.where(scale == 0, 0, narrow)
    return QArray.from_elements(steps, Scales(narrow), target, -1, array.dtype), rounded.sum()
