"""Scales that can be tuned, and yet always have the value that is stored."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays.blocking import Blocking
from roundel.arrays.blocks import ArrayBlocks
from roundel.arrays.maxima import block_amax
from roundel.arrays.scales import Scales, fit_scales, scale_values
from roundel.formats.scaled import ScaledFormat
from roundel.learned.straight import straight_through

_LEAST_FACTOR = 2.0**-6
BOUNDS = {"scales": (_LEAST_FACTOR, 2.0), "clipping": (_LEAST_FACTOR, 1.0)}


class Span(NamedTuple):
    """The range that each block's scale is to cover. The format's rule turns it into a scale."""

    below: Array
    """The size of the range's negative part."""
    above: Array
    largest: Array
    """The whole weight's largest magnitude, which fixes NVFP4's tensor scale."""
    weight: Array | None = None
    """The values that the span began with, for a scaling that reads more than their range."""

    @classmethod
    def of(cls, format: ScaledFormat, values: Array, blocking: Blocking) -> "Span":
        below, above = _sides(values, blocking)
        largest = jnp.max(jnp.maximum(below, above), initial=0)
        return cls(below, above, largest, None if format.scaling.fits_range else values)

    def times(self, below: Any, above: Any) -> "Span":
        return self._replace(below=self.below * below, above=self.above * above)

    def widened(self, format: ScaledFormat, change: Array) -> "Span":
        """With `change` added to the extent, in the weight's own units."""
        factor = 1 + change / _nonzero(self.extent(format))
        factor = straight_through(jnp.maximum(factor, _LEAST_FACTOR), factor)
        return self.times(factor, factor)

    def extent(self, format: ScaledFormat) -> Array:
        """What the scale is proportional to."""
        if not format.scaling.has_zero_point:
            return jnp.where(self.below > self.above, self.below, self.above)
        return self.below + self.above


def fitted(format: ScaledFormat, span: Span, blocking: Blocking) -> Scales:
    """The scales of blocks whose values cover their span.

    The tensor's amax is held still: were its scale to move, it would round every block's anew.
    """
    below, above, largest, weight = lax.stop_gradient(span)
    if weight is not None:
        ends = zip((below, above), _sides(weight, blocking), strict=True)
        down, up = (
            blocking.expand(jnp.where(new == old, 1, new / _nonzero(old))) for new, old in ends
        )
        return fit_scales(format, weight * jnp.where(weight < 0, down, up), blocking, largest)
    # Blocks that hold just the two ends of their span have the same scales.
    pairs = jnp.stack([-below.ravel(), above.ravel()], -1)
    scales = fit_scales(format, pairs, Blocking(pairs.shape, ((0,), (1,)), (1, 2)), largest)
    block, zero_point = (None if part is None else part.reshape(below.shape) for part in scales[:2])
    return Scales(block, zero_point, scales.tensor)  # type: ignore[arg-type]


def multiplied(format: ScaledFormat, scales: Scales, factor: Array) -> Scales:
    """Each block's scale times `factor`, rounded to its stored type."""
    block = format.scaling.multiplied(scales.block, factor)
    return scales._replace(block=block.astype(scales.block.dtype))


def differentiable(
    format: ScaledFormat, span: Span, factor: Array | None, blocking: Blocking
) -> tuple[Array, Array | float, Array]:
    """For each element: one over its scale, its zero point, and its scale times `factor`.

    Each has its stored value, and the derivative that it would have were it not rounded.
    """
    stored, extent = fitted(format, span, blocking), span.extent(format)
    # An all-zero block has a scale so small that its square, in a derivative, would be zero.
    value = scale_values(format, stored)
    value = jnp.where(jnp.abs(value) < 2.0**-60, 2.0**-60, value)
    scale = straight_through(value, extent * lax.stop_gradient(value / _nonzero(extent)))
    zero, final = None, scale
    if stored.zero_point is not None:
        zero = straight_through(stored.zero_point.astype(jnp.float32), span.below / scale)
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
    within = format.scaling.within(stored.block, ArrayBlocks(blocking, None))
    if within is not None:
        inverse, final = inverse / within, final * within
    return inverse, zero_point, final


def _sides(values: Array, blocking: Blocking) -> tuple[Array, Array]:
    """How far each block goes below zero, and how far above."""
    negative, positive = jnp.where(values < 0, values, 0), jnp.where(values < 0, 0, values)
    return block_amax(negative, blocking), block_amax(positive, blocking)


def _nonzero(x: Array) -> Array:
    return jnp.where(x == 0, 1, x)
