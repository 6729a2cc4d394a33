"""Choosing each block's scale, and moving values into and out of the element's units."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.arrays import elements, exact
from roundel.arrays.backends import cpu
from roundel.arrays.blocking import Blocking
from roundel.arrays.fusion import spread
from roundel.arrays.maxima import block_amax, block_extreme, block_range
from roundel.formats.base import Format
from roundel.formats.elements import NAMED_FLOATS, Element, FixedPoint
from roundel.formats.scaled import FloatScaling, PowerOfTwoScaling, ScaledFormat, TwoLevelScaling

_E4M3 = NAMED_FLOATS["fp8_e4m3"]
_E8M0_BIAS, _E8M0_NAN = 127, 255
_SMALLEST_NORMAL = 2.0**-126


class Scales(NamedTuple):
    """A scaled array's scales, as they are stored."""

    block: Array
    """One a block: E8M0 or E4M3 codes as uint8, or floats. NaN marks a block that is NaN."""
    zero_point: Array | None = None
    """One a block: the signed code that stands for zero."""
    tensor: Array | None = None
    """NVFP4's float32 scale, which multiplies every block's."""


def fit_scales(format: ScaledFormat, x: Array, blocking: Blocking) -> Scales:
    """The scales that the format's own rule gives a float32 array."""
    scaling, element = format.scaling, format.element
    # XLA would reduce a constant, such as an optimizer's first zeros, while compiling: very slowly.
    x = cpu.barrier(x)
    if isinstance(scaling, PowerOfTwoScaling):
        return Scales(_fit_exponent(scaling.rule, element, block_amax(x, blocking)))
    if not isinstance(scaling, FloatScaling):
        return _fit_two_levels(scaling, element, block_amax(x, blocking))
    if scaling.rule == "absmax":
        scale = exact.divide(block_amax(x, blocking), element.max)
        return Scales(round_scale(scale, scaling.dtype))
    if scaling.rule == "extreme":
        return Scales(round_scale(block_extreme(x, blocking) * (1 / element.min), scaling.dtype))
    above, below = block_range(x, blocking)
    # Halved, so that the span of two finite values is finite.
    scale = exact.divide(above * 0.5 + below * 0.5, (element.max - element.min) * 0.5)
    scale = round_scale(scale, scaling.dtype)
    zero_point = jnp.round(exact.divide(below, scale.astype(jnp.float32))) + element.min
    zero_point = jnp.clip(jnp.nan_to_num(zero_point), element.min, element.max)
    return Scales(scale, zero_point.astype(jnp.int8 if element.bits <= 8 else jnp.int16))


def round_scale(scale: Array, dtype: str) -> Array:
    """A float scale as it is stored: never zero, never infinite, NaN for what was not finite."""
    stored = NAMED_FLOATS[dtype]
    size = jnp.clip(jnp.abs(scale), max(stored.smallest, _SMALLEST_NORMAL), stored.max)
    if dtype != "float32":  # A cast would do, but XLA may drop one that is followed by an upcast.
        size = elements.round_unbounded(stored, size, jnp.round)
    return jnp.where(jnp.isfinite(scale), jnp.where(scale < 0, -size, size), jnp.nan).astype(dtype)


def largest_value(format: ScaledFormat) -> float:
    """A bound on the magnitude of anything that codes and scales stand for."""
    if not isinstance(format.scaling, FloatScaling) or not isinstance(format.element, FixedPoint):
        return math.inf
    return (format.element.max - format.element.min) * NAMED_FLOATS[format.scaling.dtype].max


def scale_values(format: ScaledFormat, scales: Scales) -> Array:
    """Each block's scale in float32. E8M0's lowest, 2^-127, is subnormal and reads as zero."""
    if isinstance(format.scaling, PowerOfTwoScaling):
        first, second = _factors(scales.block, 1)
        return first * second
    if isinstance(format.scaling, FloatScaling):
        return scales.block.astype(jnp.float32)
    assert scales.tensor is not None
    return elements.from_codes(_E4M3, scales.block) * scales.tensor


def has_outer_scale(format: Format) -> bool:
    """Whether values are bfloat16 numbers times one scale for the tensor or for each channel."""
    if not isinstance(format, ScaledFormat) or isinstance(format.scaling, PowerOfTwoScaling):
        return False
    element = format.element
    # Sums of the codes' products have to stay well inside float32's range.
    narrow = element.bits <= 8 and element.smallest >= 2.0**-32 and element.max <= 2.0**32
    return narrow and (
        isinstance(format.scaling, TwoLevelScaling) or format.block in (None, "channel")
    )


def split_outer_scale(
    format: Any, blocking: Blocking, on_grid: Array, scales: Any
) -> tuple[Array, Array]:
    """Those numbers, and that scale in a shape that broadcasts against them."""
    if scales.tensor is not None:
        inner = spread(elements.from_codes(_E4M3, scales.block), blocking, on_grid)
        return on_grid * inner, scales.tensor.reshape([1] * on_grid.ndim)
    steps = Units(format, blocking, scales).remove_zero_point(on_grid)
    return steps, blocking.aligned(scale_values(format, scales))


@dataclasses.dataclass(frozen=True)
class Units:
    """The map between an array's values and its elements."""

    format: ScaledFormat
    blocking: Blocking
    scales: Scales

    def into(self, x: Array) -> Array:
        """x / scale."""
        if isinstance(self.format.scaling, PowerOfTwoScaling):
            return self._times_power_of_two(x, -1)
        return exact.divide(x, self._spread(scale_values(self.format, self.scales), x))

    def add_zero_point(self, steps: Array) -> Array:
        """From a whole number of steps to the element that stands for it."""
        return steps if self.scales.zero_point is None else steps + self._zero_point(steps)

    def remove_zero_point(self, values: Array) -> Array:
        return values if self.scales.zero_point is None else values - self._zero_point(values)

    def out_of(self, values: Array) -> Array:
        """(element - zero point) * scale."""
        values = self.remove_zero_point(values)
        if isinstance(self.format.scaling, PowerOfTwoScaling):
            return self._times_power_of_two(values, 1)
        return values * self._spread(scale_values(self.format, self.scales), values)

    def _zero_point(self, like: Array) -> Array:
        assert self.scales.zero_point is not None
        return self._spread(self.scales.zero_point.astype(jnp.float32), like)

    def _times_power_of_two(self, x: Array, power: int) -> Array:
        first, second = _factors(self.scales.block, power)
        return x * self._spread(first, x) * self._spread(second, x)

    def _spread(self, per_block: Array, like: Array) -> Array:
        return spread(per_block, self.blocking, like)


def _factors(codes: Array, power: int) -> tuple[Array, Array]:
    codes = codes.astype(jnp.int32)
    first, second = exact.power_of_two_factors(power * (codes - _E8M0_BIAS))
    return jnp.where(codes == _E8M0_NAN, jnp.nan, first), second


def _fit_exponent(rule: str, element: Element, amax: Array) -> Array:
    if rule == "hbfp":
        code = (exact.to_bits(amax + np.float32(1e-8)) - 1) >> 23
    else:
        code = (exact.to_bits(amax) >> 23) - elements.top_exponent(element)
    if rule == "ceil":
        largest = int(np.float32(element.max).view(np.int32)) & exact.MANTISSA_MASK
        code += ((exact.to_bits(amax) & exact.MANTISSA_MASK) > largest).astype(jnp.int32)
    code = jnp.clip(code, 0, _E8M0_NAN - 1)
    return jnp.where(jnp.isfinite(amax), code, _E8M0_NAN).astype(jnp.uint8)


def _fit_two_levels(scaling: TwoLevelScaling, element: Element, amax: Array) -> Scales:
    finite = jnp.isfinite(amax)
    lowest = _E4M3.smallest if scaling.subnormals else 2.0**_E4M3.min_exponent
    tensor = exact.divide(jnp.max(jnp.where(finite, amax, 0), initial=0), element.max * _E4M3.max)
    tensor = jnp.maximum(tensor, _SMALLEST_NORMAL / lowest)
    block = exact.divide(amax, element.max * tensor)
    block = jnp.clip(block, 0 if scaling.subnormals else lowest, _E4M3.max)
    block = jnp.where(finite, elements.round_unbounded(_E4M3, block, jnp.round), jnp.nan)
    return Scales(elements.to_codes(_E4M3, block).astype(jnp.uint8), tensor=tensor)
