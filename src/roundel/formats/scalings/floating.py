"""Scales that are floats, of any width."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array

from roundel.formats import float32
from roundel.formats.base import check_choice
from roundel.formats.elements import NAMED_FLOATS, Element
from roundel.formats.scalings.protocol import Block, Blocks, RoundTo, Scales, Scaling, is_narrow
from roundel.formats.scalings.search import LONGEST_BLOCK, Grid, Search

SCALE_DTYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
"""The types that are stored as themselves, and their short names. Others are stored as codes."""


@dataclasses.dataclass(frozen=True)
class FloatScaling(Scaling):
    """A scale rounded to `dtype`, which may be any element type. Before that, the rules give

    absmax: max(amax, least) / `target`, which is the largest element by default;
    absmean: max(mean magnitude, least) / `target`, which is 1 by default;
    extreme: the signed extreme / lowest element;
    minmax: (max - min) / the elements' span, with a zero point.
    """

    rule: Literal["absmax", "absmean", "extreme", "minmax"]
    dtype: str | Element = "float32"
    least: float = 0.0
    target: float | None = None

    def __post_init__(self) -> None:
        check_choice(self, "rule", ("absmax", "absmean", "extreme", "minmax"))
        if not isinstance(self.dtype, Element):
            check_choice(self, "dtype", list(SCALE_DTYPES))
        if self._type.bits > 16 and isinstance(self.dtype, Element):
            raise ValueError(
                f"A scale's type is float32, or has at most 16 bits: not {self.dtype}."
            )
        if self._type.max <= 0 or (self.rule == "extreme" and self._type.min > -self._type.max):
            raise ValueError(f"{self.dtype} lacks the sign of some scales. Use a signed type.")

    @property
    def _type(self) -> Element:
        return NAMED_FLOATS[self.dtype] if isinstance(self.dtype, str) else self.dtype

    @property
    def is_fine(self) -> bool:  # type: ignore[override]
        return isinstance(self.dtype, str)

    @property
    def fits_range(self) -> bool:  # type: ignore[override]
        return self.rule != "absmean"

    @property
    def has_nan(self) -> bool:
        return self._type.has_nan

    @property
    def has_zero_point(self) -> bool:
        return self.rule == "minmax"

    def fit(self, x: Array, element: Element, blocks: Blocks) -> Scales:
        if self.rule == "absmax":
            amax = self._floored(blocks.amax(x))
            return Scales(self.store(blocks.divide(amax, self.target or element.max)))
        if self.rule == "absmean":
            mean = self._floored(blocks.mean(jnp.abs(x)))
            return Scales(self.store(blocks.divide(mean, self.target or 1.0)))
        if self.rule == "extreme":
            return Scales(self.store(blocks.extreme(x) * (1 / element.min)))
        above, below = blocks.range(x)
        # Halved, so that the span of two finite values is finite.
        scale = blocks.divide(above * 0.5 + below * 0.5, (element.max - element.min) * 0.5)
        stored = self.store(scale)
        zero_point = jnp.round(blocks.divide(below, self.values(stored))) + element.min
        zero_point = jnp.clip(jnp.nan_to_num(zero_point), element.min, element.max)
        return Scales(stored, zero_point.astype(jnp.int8 if element.bits <= 8 else jnp.int16))

    def search(
        self, x: Array, element: Element, blocks: Blocks, cost: Array | float, luck: Array | float
    ) -> Scales | None:
        """Only the rule "extreme" allows scales of either sign."""
        if self.rule != "extreme" or not self.is_fine or blocks.size > LONGEST_BLOCK:
            return None

        def storable(grid: Grid) -> Grid:
            return grid._replace(scale=self._rounded(grid.scale))

        search = Search(x, element, blocks, cost, luck)
        plain = search.by_extreme(blocks.extreme(x))
        return Scales(self._encoded(search.best(plain, search.ranges(plain)[0], storable).scale))

    def fit_state(
        self, x: Array, element: Element, blocks: Blocks, round_to: RoundTo
    ) -> tuple[Scales, Scales | None]:
        """A narrow scale is rounded apart from its elements, so that their product has no bias."""
        wide = dataclasses.replace(self, dtype="float32").fit(x, element, blocks)
        if self.dtype == "float32":
            return wide, None
        size = jnp.clip(jnp.abs(wide.block), self._type.smallest, self._type.max)
        scale = jnp.copysign(size, wide.block)
        stored = self._encoded(round_to(scale, self._type))
        return wide._replace(block=stored), wide._replace(block=scale)

    def values(self, stored: Array) -> Array:
        if isinstance(self.dtype, str):
            return stored.astype(jnp.float32)
        return self.dtype.from_codes(stored.astype(jnp.uint32))

    def store(self, scale: Array) -> Array:
        return self._encoded(self._rounded(scale))

    def _rounded(self, scale: Array) -> Array:
        """Never zero, never infinite, and NaN for what was not finite."""
        kind = self._type
        size = jnp.clip(jnp.abs(scale), max(kind.smallest, float32.SMALLEST_NORMAL), kind.max)
        if self.dtype != "float32":  # A cast would do, but XLA may drop one before an upcast.
            size = kind.round(size, jnp.round)
        return jnp.where(jnp.isfinite(scale), jnp.where(scale < 0, -size, size), jnp.nan)

    def factors_out(self, element: Element, block: Block) -> bool:
        return block in (None, "channel") and is_narrow(element)

    def largest(self, element: Element) -> float:
        return (element.max - min(element.min, 0)) * self._type.max

    def _floored(self, size: Array) -> Array:
        return jnp.where(size < self.least, self.least, size) if self.least else size

    def _encoded(self, scale: Array) -> Array:
        if isinstance(self.dtype, str):
            return scale.astype(self.dtype)
        return self.dtype.to_codes(scale).astype(jnp.uint8 if self.dtype.bits <= 8 else jnp.uint16)
