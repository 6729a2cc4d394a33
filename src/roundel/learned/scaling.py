"""Scales that can be tuned, and yet always have the value that is stored."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import fusion
from roundel.arrays.blocking import Blocking
from roundel.arrays.blocks import ArrayBlocks
from roundel.arrays.maxima import block_amax
from roundel.arrays.qarray import QArray
from roundel.arrays.scales import Scales, fit_scales, scale_values
from roundel.formats.scaled import ScaledFormat
from roundel.learned.straight import straight_through

_LEAST_FACTOR = 2.0**-6
BOUNDS = {"scales": (_LEAST_FACTOR, 2.0), "clipping": (_LEAST_FACTOR, 1.0)}


class Ranges(NamedTuple):
    """The range that each block's scale is to cover. The format's rule turns it into a scale."""

    below: Array
    """The size of the range's negative part."""
    above: Array
    largest: Array
    """The whole weight's largest magnitude, which fixes NVFP4's tensor scale."""
    weight: Array | None = None
    """The values that these were taken from, for a scaling that reads more than their range."""
    found: tuple[Scales, Array] | None = None
    """Scales that a search chose, and the extent at the time. They grow and shrink with it."""

    @classmethod
    def of(cls, format: ScaledFormat, values: Array, blocking: Blocking) -> "Ranges":
        below, above = _ends(values, blocking)
        largest = jnp.max(jnp.maximum(below, above), initial=0)
        if format.scaling.fit_searches:
            return cls(below, above, largest).at(format, fit_scales(format, values, blocking))
        return cls(below, above, largest, None if format.scaling.fits_range else values)

    def at(self, format: ScaledFormat, scales: Scales) -> "Ranges":
        """The ranges that stand for `scales`, in place of those of the format's rule."""
        return self._replace(found=(scales, self.extent(format)))

    def times(self, below: Any, above: Any) -> "Ranges":
        return self._replace(below=self.below * below, above=self.above * above)

    def widened(self, format: ScaledFormat, change: Array) -> "Ranges":
        """With `change` added to the extent, in the weight's own units."""
        factor = 1 + change / _nonzero(self.extent(format))
        factor = straight_through(jnp.maximum(factor, _LEAST_FACTOR), factor)
        return self.times(factor, factor)

    def extent(self, format: ScaledFormat) -> Array:
        """What the scale is proportional to."""
        if not (format.scaling.has_zero_point or format.scaling.has_offset):
            return jnp.where(self.below > self.above, self.below, self.above)
        return self.below + self.above


def fitted(format: ScaledFormat, ranges: Ranges, blocking: Blocking) -> Scales:
    """The scales of blocks whose values cover these ranges.

    The tensor's amax is held still: were its scale to move, it would round every block's anew.
    """
    below, above, largest, weight, found = ranges = lax.stop_gradient(ranges)
    if found is not None:
        return multiplied(format, found[0], _ratio(ranges.extent(format), found[1]))
    if weight is not None:
        ends = zip((below, above), _ends(weight, blocking), strict=True)
        down, up = (blocking.expand(_ratio(new, old)) for new, old in ends)
        return fit_scales(format, weight * jnp.where(weight < 0, down, up), blocking, largest)
    # Blocks that hold just the two ends of their range have the same scales.
    pairs = jnp.stack([-below.ravel(), above.ravel()], -1)
    scales = fit_scales(format, pairs, Blocking(pairs.shape, ((0,), (1,)), (1, 2)), largest)
    block = scales.block.reshape((*below.shape, *format.scaling.entry_shape))
    zero_point = None if scales.zero_point is None else scales.zero_point.reshape(below.shape)
    return Scales(block, zero_point, scales.tensor)


def multiplied(format: ScaledFormat, scales: Scales, factor: Array) -> Scales:
    """Each block's scale times `factor`, rounded to its stored type."""
    block = format.scaling.multiplied(scales.block, factor)
    return scales._replace(block=block.astype(scales.block.dtype))


def differentiable(
    format: ScaledFormat, ranges: Ranges, factor: Array | None, blocking: Blocking
) -> tuple[Array, Array | float, Array]:
    """For each element: one over its scale, its zero point, and its scale times `factor`.

    Each has its stored value, and the derivative that it would have were it not rounded. An
    offset counts as a zero point that is no whole number, and that a change of scale leaves still.
    """
    stored, extent = fitted(format, ranges, blocking), ranges.extent(format)
    # An all-zero block has a scale so small that its square, in a derivative, would be zero.
    value = scale_values(format, stored)
    value = jnp.where(jnp.abs(value) < 2.0**-60, 2.0**-60, value)
    scale = straight_through(value, extent * lax.stop_gradient(value / _nonzero(extent)))
    zero, final = None, scale
    if stored.zero_point is not None:
        zero = straight_through(stored.zero_point.astype(jnp.float32), ranges.below / scale)
    if factor is not None:
        rounded = multiplied(format, stored, lax.stop_gradient(factor))
        final = straight_through(scale_values(format, rounded), scale * factor)

    def spread(per_block: Array) -> Array:
        # The barrier keeps a block's arithmetic from being redone for each of its elements.
        return blocking.expand(lax.optimization_barrier(per_block))

    inverse, zero_point, final = (
        spread(1 / scale),
        0.0 if zero is None else spread(zero),
        spread(final),
    )
    blocks = ArrayBlocks(blocking, None)
    within = format.scaling.within(stored.block, blocks)
    if within is not None:
        within = jnp.where(within == 0, 2.0**-30, within)
        inverse, final = inverse / within, final * within
    offsets = format.scaling.offsets(stored.block, blocks)
    if offsets is not None:
        zero_point = lax.stop_gradient(-offsets * inverse)
    return inverse, zero_point, final


def factor_shape(array: QArray) -> tuple[int, ...]:
    """The shape of what has one number for each of a stored array's blocks."""
    assert array.scale is not None
    return array.scale.shape[: array.scale.ndim - len(_format_of(array).scaling.entry_shape)]


def rescaled(array: QArray, factor: Array) -> QArray:
    """The same codes, with each block's values times `factor`, as nearly as can be stored."""
    assert array.scales is not None
    return dataclasses.replace(
        array, scale=multiplied(_format_of(array), array.scales, factor).block
    )


def soft_values(array: QArray, elements: Array, factor: Array) -> Array:
    """The float32 values of `elements` under `rescaled`'s scales, differentiable in both."""
    if array.shape != array.item_shape:
        return jax.vmap(soft_values)(array, elements, factor)
    format, before = _format_of(array), array.scales
    after = rescaled(array, lax.stop_gradient(factor)).scales
    assert before is not None and after is not None
    blocking = Blocking.of(format, array.shape, array.axis)
    blocks = ArrayBlocks(blocking, None)

    if before.zero_point is not None:
        elements -= blocking.expand(before.zero_point.astype(jnp.float32))
    within = format.scaling.within(before.block, blocks)
    if within is not None:
        elements *= within
    stored = fusion.computed_once(scale_values(format, after), array.shape)
    scale = straight_through(stored, scale_values(format, before) * factor)
    values = elements * blocking.expand(scale)
    if not format.scaling.has_offset:
        return values
    offsets = functools.partial(format.scaling.offsets, blocks=blocks)
    unrounded = offsets(before.block) * blocking.expand(factor)
    return values + straight_through(offsets(after.block), unrounded)


def _format_of(array: QArray) -> ScaledFormat:
    assert isinstance(array.format, ScaledFormat)
    return array.format


def _ratio(new: Array, old: Array) -> Array:
    """Exactly 1 for what has not changed, which a quotient need not be under jit."""
    return jnp.where(new == old, 1, new / _nonzero(old))


def _ends(values: Array, blocking: Blocking) -> tuple[Array, Array]:
    """How far each block goes below zero, and how far above."""
    negative, positive = jnp.where(values < 0, values, 0), jnp.where(values < 0, 0, values)
    return block_amax(negative, blocking), block_amax(positive, blocking)


def _nonzero(x: Array) -> Array:
    return jnp.where(x == 0, 1, x)
