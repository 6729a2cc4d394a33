"""The one path from values to a format's elements and back; `quantize` and `encode` share it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import all_leaves
from jaxtyping import Array

from roundel.arrays import noise
from roundel.arrays.blocking import Axis, Blocking
from roundel.arrays.scales import Scales, Units, fit_scales
from roundel.formats.base import Format
from roundel.formats.elements.protocol import round_at_boundaries
from roundel.formats.float32 import saturate
from roundel.formats.scaled import ScaledFormat, element_of
from roundel.rounding import Rounding, needs_noise


class Snapped(NamedTuple):
    """An array on a format's grid. `elements` and `saturated` have the array's shape."""

    elements: Array
    scales: Scales | None
    saturated: Array
    """Where the rounded value lay outside the element's range."""


def snap(
    x: Array,
    format: Format,
    rounding: Rounding,
    key: Array | None,
    axis: Axis,
    scales: Scales | None = None,
) -> Snapped:
    """Scale, round and bound `x`. The format's rule chooses `scales`, unless they are given."""
    x = lax.stop_gradient(x).astype(jnp.float32)
    element, blocking = element_of(format), Blocking.of(format, x.shape, axis)
    random = needs_noise(rounding)

    def to_integer(position: Array) -> Array:
        if random:
            return rounding(position, noise=noise.uniform(key, x.shape))
        return rounding(position)

    def to_grid(x: Array) -> Array:
        if random:  # Its odds come from the values, wherever the boundary for nearest lies.
            return element.round(x, to_integer)
        return round_at_boundaries(element, x, to_integer)

    if isinstance(format, ScaledFormat):
        scales = fit_scales(format, x, blocking) if scales is None else scales
        units = Units(format, blocking, scales)
        rounded = units.add_zero_point(to_grid(units.into(x) if random else units.roughly_into(x)))
        if not format.scaling.has_nan:  # No scale tells of it, so the element must.
            rounded = jnp.where(jnp.isfinite(x), rounded, jnp.nan)
    else:
        rounded = to_grid(x)
    saturated = (rounded > element.max) | (rounded < element.min)
    bounded = saturate(rounded, element.min, element.max)
    if element.overflow != "saturate":
        # As in IEEE 754, a finite value does not overflow in a direction that is never rounded to.
        outward = random or (to_integer(jnp.copysign(0.75, x)) != 0) | jnp.isinf(x)
        if element.min >= 0:  # An unsigned type has no negative infinity.
            outward &= x > 0
        beyond = jnp.copysign(jnp.inf, x) if element.overflow == "inf" else jnp.nan
        bounded = jnp.where(saturated & outward, beyond, bounded)
    return Snapped(bounded, scales, saturated)


def values_of(
    on_grid: Array, scales: Scales | None, format: Format, axis: Axis, dtype: Any
) -> Array:
    """The numbers that elements and scales stand for, in `dtype`."""
    values, largest = on_grid, float(jnp.finfo(dtype).max)
    element = element_of(format)
    if isinstance(format, ScaledFormat):
        assert scales is not None
        values = Units(format, Blocking.of(format, values.shape, axis), scales).out_of(values)
        if format.scaling.largest(element) > largest:
            values = saturate(values, -largest, largest)
    elif dtype != jnp.float32 and element.overflow == "saturate":
        # The cast may round, but not to infinity nor out of the format's range.
        values = saturate(values, -_held(-element.min, dtype), _held(element.max, dtype))
    values = jnp.where(jnp.isnan(values), jnp.nan, values)  # One NaN, whatever its origin.
    # XLA may drop a narrowing cast that an upcast follows.
    return values if dtype == jnp.float32 else lax.optimization_barrier(values.astype(dtype))


def checked_array(x: Any) -> Array:
    """`x` as an array that float32 holds exactly."""
    if not isinstance(x, list | tuple) and not hasattr(x, "__jax_array__") and not all_leaves([x]):
        raise TypeError(
            f"One array is needed, not a {type(x).__name__}. Go over a pytree with jax.tree.map, "
            "and read a QArray with roundel.decode."
        )
    x = jnp.asarray(x)
    if x.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise TypeError(
            f"Only float32, bfloat16 and float16 arrays can be quantized, not {x.dtype}. "
            "Convert it with .astype('float32'), or leave it out."
        )
    return x


def checked_key(key: Any, random: bool) -> Array | None:
    """The key's words if noise is needed, else None, so that both cases compile once."""
    if random and key is None:
        raise ValueError(
            "Stochastic rounding needs a key. Pass key=jax.random.key(0), and a new one each "
            "step, or use rounding=roundel.nearest."
        )
    return noise.key_words(key) if random else None


def _held(limit: float, dtype: Any) -> float:
    """The largest value of `dtype` that is at most `limit`."""
    near = np.array(min(limit, float(jnp.finfo(dtype).max)), dtype)
    return float(near if float(near) <= limit else np.nextafter(near, np.zeros_like(near)))
