"""Scales that can be tuned, and yet always have the value that is stored."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import elements, exact
from roundel.arrays.blocking import Blocking
from roundel.arrays.scales import Scales, fit_scales, round_scale, scale_values
from roundel.formats.elements import NAMED_FLOATS
from roundel.formats.scaled import FloatScaling, ScaledFormat, TwoLevelScaling
from roundel.learned.straight import straight_through

_E4M3 = NAMED_FLOATS["fp8_e4m3"]
_LEAST_FACTOR = 2.0**-6
BOUNDS = {"scales": (_LEAST_FACTOR, 2.0), "clipping": (_LEAST_FACTOR, 1.0)}


class Span(NamedTuple):
    """The range that each block's scale is to cover. The format's rule turns it into a scale."""

    below: Array
    """The size of the range's negative part."""
    above: Array
    largest: Array
    """The whole weight's largest magnitude, which fixes NVFP4's tensor scale."""

    def times(self, below: Any, above: Any) -> "Span":
        return Span(self.below * below, self.above * above, self.largest)

    def widened(self, format: ScaledFormat, change: Array) -> "Span":
        """With `change` added to the extent, in the weight's own units."""
        factor = 1 + change / _nonzero(self.extent(format))
        factor = straight_through(jnp.maximum(factor, _LEAST_FACTOR), factor)
        return self.times(factor, factor)

    def extent(self, format: ScaledFormat) -> Array:
        """What the scale is proportional to."""
        if getattr(format, "symmetric", True):
            return jnp.where(self.below > self.above, self.below, self.above)
        return self.below + self.above


def fitted(format: ScaledFormat, span: Span) -> Scales:
    """The scales of blocks that hold just the two ends of their span."""
    below, above, largest = lax.stop_gradient(span)
    pairs = jnp.stack([-below.ravel(), above.ravel()], -1)
    if isinstance(format.scaling, TwoLevelScaling):
        # Were the tensor's scale to move, it would round every block's scale anew.
        pairs = jnp.concatenate([jnp.clip(pairs, -largest, largest), jnp.full((1, 2), largest)])
    scales = fit_scales(format, pairs, Blocking(pairs.shape, ((0,), (1,)), (1, 2)))
    block, zero_point = (
        None if part is None else part[: below.size].reshape(below.shape) for part in scales[:2]
    )
    return Scales(block, zero_point, scales.tensor)  # type: ignore[arg-type]


def multiplied(format: ScaledFormat, scales: Scales, factor: Array) -> Scales:
    """Each block's scale times `factor`, rounded to its stored type."""
    if isinstance(format.scaling, FloatScaling):
        block = round_scale(scales.block.astype(jnp.float32) * factor, format.scaling.dtype)
    elif isinstance(format.scaling, TwoLevelScaling):
        value = elements.from_codes(_E4M3, scales.block) * factor
        lowest = 0 if format.scaling.subnormals else 2.0**_E4M3.min_exponent
        value = elements.saturate(value, lowest, _E4M3.max)
        block = elements.to_codes(_E4M3, elements.round_unbounded(_E4M3, value, jnp.round))
    else:
        shifted = jnp.clip(scales.block + exact.exponent_of(factor * 2**0.5), 0, 254)
        block = jnp.where(scales.block == 255, 255, shifted)  # 255 is NaN.
    return scales._replace(block=block.astype(scales.block.dtype))


def differentiable(
    format: ScaledFormat, span: Span, factor: Array | None
) -> tuple[Array, Array | None, Array]:
    """One over each block's scale, its zero point, and its scale times `factor`.

    Each has its stored value, and the derivative that it would have were it not rounded.
    """
    stored, extent = fitted(format, span), span.extent(format)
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
    return 1 / scale, zero, final


def _nonzero(x: Array) -> Array:
    return jnp.where(x == 0, 1, x)
