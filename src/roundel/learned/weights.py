"""One weight on its way to a format: its scales and codes as functions of what is tuned."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import exact, grid
from roundel.arrays.blocking import Axis, Blocking
from roundel.arrays.qarray import QArray
from roundel.arrays.scales import Scales, Units
from roundel.formats.elements.protocol import nearest_element, round_at_boundaries
from roundel.formats.float32 import saturate
from roundel.formats.scaled import ScaledFormat, element_of
from roundel.learned import scaling
from roundel.learned.relaxations import Relaxation
from roundel.learned.scaling import Ranges
from roundel.learned.straight import straight_through
from roundel.rounding import Rounding

Result = TypeVar("Result")


class Start(NamedTuple):
    """Values that are ready to be rounded. Without scales, the other fields are None."""

    values: Array
    ranges: Ranges | None = None
    factor: Array | None = None
    """What multiplies each block's scale once its codes are chosen."""


@dataclasses.dataclass(frozen=True)
class Weight:
    """What is static about a leaf that is to be quantized."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    format: Any
    axis: Axis
    contracted: tuple[int, ...] | None
    """The axes that its products sum over, if it has products and they agree."""
    stacked: int = 0
    """How many leading axes count layers or experts that `by_item` is to keep apart."""

    @property
    def item(self) -> "Weight":
        """One layer or expert of the stack, as a weight of its own."""
        if not self.stacked:
            return self
        axis, contracted = (
            jax.tree.map(lambda axis: axis if axis < 0 else axis - self.stacked, axes)
            for axes in (self.axis, self.contracted)
        )
        shape = self.shape[self.stacked :]
        return dataclasses.replace(self, shape=shape, axis=axis, contracted=contracted, stacked=0)

    def by_item(self, function: Callable[..., Result], *arguments: object) -> Result:
        """`function(self.item, *arguments)` for each item, with that item of every argument."""
        mapped: Callable[..., Result] = functools.partial(function, self.item)
        for _ in range(self.stacked):
            mapped = jax.vmap(mapped)
        return mapped(*arguments)

    @property
    def blocking(self) -> Blocking:
        return Blocking.of(self.format, self.shape, self.axis)

    @property
    def has_scales(self) -> bool:
        return isinstance(self.format, ScaledFormat)

    @property
    def has_offset(self) -> bool:
        return self.has_scales and bool(self.format.scaling.has_offset)

    def block_sums(self, x: Array) -> Array:
        """The sum of `x` over each block that shares a scale."""
        # A product with ones: on a CPU, a sum over each block takes several times as long.
        blocking, ones = self.blocking, jnp.ones(self.blocking.sizes, jnp.float32)
        axes = blocking.inner_axes, tuple(range(ones.ndim))
        return jnp.tensordot(blocking.split(x), ones, axes, precision="highest")

    def plain_start(self, leaf: Array) -> Start:
        """The start at which nothing differs from `encode`."""
        # Without the barrier, XLA takes minutes to fold the block maxima of a large constant.
        values = lax.optimization_barrier(leaf.astype(jnp.float32))
        if not self.has_scales:
            return Start(values)
        return Start(values, Ranges.of(self.format, values, self.blocking))

    def initial(self, kind: str, start: Start, relaxation: Relaxation) -> Array:
        """The first value of one kind of variable."""
        if kind == "offsets":
            x = self._in_units(start.values, self.fitted_scales(start))
            origin, step = element_of(self.format).spacing(x)
            return relaxation.start((x - origin) / step)
        counts = self.blocking.counts
        shape = (2, *counts) if kind == "clipping" else counts
        return jnp.full(shape, 0 if kind == "ranges" else 1, jnp.float32)

    def moved(self, start: Start, variables: Mapping[str, Array]) -> Start:
        """`start` with the variables that act on its scales."""
        ranges = start.ranges
        if ranges is not None and "ranges" in variables:
            ranges = ranges.widened(self.format, variables["ranges"])
        if ranges is not None and "clipping" in variables:
            ranges = ranges.times(*variables["clipping"])
        return Start(start.values, ranges, variables.get("scales"))

    def fitted_scales(self, start: Start) -> Scales | None:
        """The scales under which the codes are chosen."""
        ranges = start.ranges
        return None if ranges is None else scaling.fitted(self.format, ranges, self.blocking)

    def encode(self, start: Start, rounding: Rounding) -> QArray:
        """The weight as it is stored."""
        on_grid = self.on_grid(start.values, self.fitted_scales(start), rounding)
        scales = self._final_scales(start) if self.has_scales else None
        return QArray.from_elements(on_grid, scales, self.format, self.axis, self.dtype)

    def on_grid(self, values: Array, scales: Scales | None, rounding: Rounding) -> Array:
        """The elements for `values`, which never overflow."""
        format = self.format if self.has_scales else self.format._saturating()
        snapped = grid.snap(values, format, rounding, None, self.axis, scales).elements
        # A long offset can pass the end of a binade, beyond which the steps are longer.
        return element_of(format).round(snapped, jnp.round)

    def soft(self, start: Start, rounding: Rounding, masked: bool) -> Array:
        """What `encode` would store, but differentiable in `start` and through `rounding`."""
        element, (inverse, zero, final) = element_of(self.format), self.soft_scales(start)
        # A zero point is added after rounding, and an offset, which is no whole step, before.
        before, after = (zero, 0.0) if self.has_offset else (0.0, zero)
        x = start.values * inverse + before
        origin, step = element.spacing(lax.stop_gradient(x))
        free = origin + rounding((x - origin) / step) * step + after
        bounded = saturate(free, element.min, element.max)
        bounded = bounded if masked else straight_through(bounded, free)
        values = (bounded - zero) * final
        if self.has_offset:  # A scale and its offset are rounded apart when they are stored.
            units = Units(self.format, self.blocking, self._final_scales(start))
            values = straight_through(units.out_of(lax.stop_gradient(bounded)), values)
        return values.astype(self.dtype)

    def soft_scales(self, start: Start) -> tuple[Any, ...]:
        """For each element: what takes it to the grid's units, its zero point, and its scale."""
        if start.ranges is None:
            return 1.0, 0.0, 1.0
        return scaling.differentiable(self.format, start.ranges, start.factor, self.blocking)

    def rounded(self, values: Array, scale: Array, zero: Array) -> Array:
        """What nearest rounding makes of `values`, given each one's scale and zero point."""
        element, position = element_of(self.format), exact.divide(values, scale)
        if self.has_scales and self.format.scaling.has_zero_point:  # It must not decide a tie.
            steps = round_at_boundaries(element, position, jnp.round) + zero
            return (saturate(steps, element.min, element.max) - zero) * scale
        return (nearest_element(element, position + zero) - zero) * scale

    def _final_scales(self, start: Start) -> Scales:
        """The scales that are stored."""
        scales = self.fitted_scales(start)
        assert scales is not None
        if start.factor is None:
            return scales
        return scaling.multiplied(self.format, scales, lax.stop_gradient(start.factor))

    def _in_units(self, values: Array, scales: Scales | None) -> Array:
        return values if scales is None else Units(self.format, self.blocking, scales).into(values)
