"""A format's scaling, applied to arrays."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from roundel.arrays.blocking import Blocking
from roundel.arrays.blocks import ArrayBlocks
from roundel.arrays.fusion import spread
from roundel.arrays.maxima import block_amax as block_amax  # Released here too.
from roundel.arrays.maxima import block_extreme as block_extreme
from roundel.formats.base import Format
from roundel.formats.scaled import ScaledFormat
from roundel.formats.scalings.floating import FloatScaling
from roundel.formats.scalings.protocol import Scales as Scales
from roundel.formats.scalings.protocol import block_scales


def fit_scales(
    format: ScaledFormat, x: Array, blocking: Blocking, largest: Array | None = None
) -> Scales:
    """The scales that the format's own rule gives a float32 array, whose amax may be given."""
    scales = format.scaling.fit(x, format.element, ArrayBlocks(blocking, x, largest))
    name = f"{type(format.scaling).__name__}.fit"
    if not isinstance(scales, Scales):
        raise TypeError(f"{name} must return roundel.Scales, not {type(scales).__name__}.")
    shapes = (*blocking.counts, *format.scaling.entry_shape), blocking.counts, ()
    for field, shape in zip(Scales._fields, shapes, strict=True):
        part = getattr(scales, field)
        if part is not None and jnp.shape(part) != shape:
            raise ValueError(
                f"{name} gave `{field}` the shape {jnp.shape(part)}, where {shape} is needed. "
                "Reduce with the methods of `blocks`."
            )
    if (scales.zero_point is not None) != format.scaling.has_zero_point:
        raise ValueError(f"{name} must give a zero point if, and only if, has_zero_point is true.")
    return scales


def round_scale(scale: Array, dtype: str) -> Array:
    """A float scale as it is stored."""
    return FloatScaling("absmax", dtype).store(scale)


def largest_value(format: ScaledFormat) -> float:
    """A bound on the magnitude of anything that codes and scales stand for."""
    return format.scaling.largest(format.element)


def scale_values(format: ScaledFormat, scales: Scales) -> Array:
    """Each block's scale in float32. E8M0's lowest, 2^-127, is subnormal and reads as zero."""
    return block_scales(format.scaling, scales)


def has_outer_scale(format: Format) -> bool:
    """Whether values are bfloat16 numbers times one scale for the tensor or for each channel."""
    if not isinstance(format, ScaledFormat):
        return False
    return bool(format.scaling.factors_out(format.element, format.block))


def split_outer_scale(
    format: ScaledFormat, blocking: Blocking, on_grid: Array, scales: Scales
) -> tuple[Array, Array]:
    """Those numbers, and that scale in a shape that broadcasts against them."""
    if scales.tensor is not None:
        inner = spread(format.scaling.values(scales.block), blocking, on_grid)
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
        """(x - offset) / scale."""
        return self.format.scaling.into(x, self.scales, ArrayBlocks(self.blocking, x))

    def roughly_into(self, x: Array) -> Array:
        return self.format.scaling.roughly_into(x, self.scales, ArrayBlocks(self.blocking, x))

    def add_zero_point(self, steps: Array) -> Array:
        """From a whole number of steps to the element that stands for it."""
        return steps if self.scales.zero_point is None else steps + self._zero_point(steps)

    def remove_zero_point(self, values: Array) -> Array:
        return values if self.scales.zero_point is None else values - self._zero_point(values)

    def out_of(self, values: Array) -> Array:
        """(element - zero point) * scale + offset."""
        values = self.remove_zero_point(values)
        return self.format.scaling.out_of(values, self.scales, ArrayBlocks(self.blocking, values))

    def _zero_point(self, like: Array) -> Array:
        assert self.scales.zero_point is not None
        return spread(self.scales.zero_point.astype(jnp.float32), self.blocking, like)
