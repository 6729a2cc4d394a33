"""A float16 scale that is searched for, with or without a float16 offset: Q4_1, Q5_1 and IQ4_NL."""

import abc
import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from roundel.formats.elements import NAMED_FLOATS, Element
from roundel.formats.scalings.protocol import Block, Blocks, RoundTo, Scales, Scaling
from roundel.formats.scalings.search import LONGEST_BLOCK, Grid, Search, recentred

FLOAT16 = NAMED_FLOATS["float16"]


def to_float16(x: Array) -> Array:
    """The nearest finite float16, as a float32. XLA may drop a cast that an upcast follows."""
    return FLOAT16.round(jnp.clip(x, -FLOAT16.max, FLOAT16.max), jnp.round)


class SearchedScaling(Scaling):
    """What llama.cpp's scalings share: plain rounding searches too, for the least squared error."""

    is_fine = fit_searches = has_nan = True

    @abc.abstractmethod
    def _fitted(
        self, x: Array, element: Element, blocks: Blocks, costs: tuple[Array | float, ...] | None
    ) -> Scales:
        """The best scales for a cost and a luck or, with None, those that cover each range."""

    def check(self, element: Element, block: Block) -> None:
        if (element.min == 0) != self.has_offset or element.min > 0:
            kind = "count up from zero" if self.has_offset else "have both signs"
            raise ValueError(f"{self} is for elements that {kind}, not {element}.")
        if block not in range(1, LONGEST_BLOCK + 1):
            raise ValueError(f"{self} is for runs of up to {LONGEST_BLOCK}, not {block!r}.")

    def fit(self, x: Array, element: Element, blocks: Blocks) -> Scales:
        return self.search(x, element, blocks, 1.0, 1.0)

    def search(
        self, x: Array, element: Element, blocks: Blocks, cost: Array | float, luck: Array | float
    ) -> Scales:
        return self._fitted(x, element, blocks, (cost, luck))

    def fit_state(
        self, x: Array, element: Element, blocks: Blocks, round_to: RoundTo
    ) -> tuple[Scales, Scales | None]:
        return self._fitted(x, element, blocks, None), None


@dataclasses.dataclass(frozen=True)
class HalfScaling(SearchedScaling):
    """A value is element * d, plus m if there is a `minimum`. A block stores d, or (d, m)."""

    minimum: bool = False

    @property
    def has_offset(self) -> bool:
        return self.minimum

    @property
    def entry_shape(self) -> tuple[int, ...]:
        return (2,) if self.minimum else ()

    def _fitted(
        self, x: Array, element: Element, blocks: Blocks, costs: tuple[Array | float, ...] | None
    ) -> Scales:
        def storable(grid: Grid) -> Grid:
            scale = to_float16(grid.scale)
            if not self.minimum:
                return grid._replace(scale=scale)
            return Grid(scale, to_float16(recentred(grid, scale, element)))

        cost, luck = costs or (1.0, 1.0)
        search = Search(x, element, blocks, cost, luck, has_offset=self.minimum)
        if self.minimum:
            is_real = blocks.stacked(jnp.ones_like(x, bool))
            lowest = search.values.min(0, where=is_real, initial=jnp.inf)
            plain = search.by_range(lowest, search.values.max(0, where=is_real, initial=-jnp.inf))
        else:
            plain = search.by_extreme(blocks.extreme(x))
        if costs is None:
            best = Grid(*(to_float16(part[0]) for part in plain))
        else:
            best = search.best(plain, search.ranges(plain)[0], storable)
        scale = jnp.where(jnp.isfinite(blocks.amax(x)), best.scale, jnp.nan)
        stored = jnp.stack([scale, best.offset], -1) if self.minimum else scale
        return Scales(stored.astype(jnp.float16))

    def values(self, stored: Array) -> Array:
        return (stored[..., 0] if self.minimum else stored).astype(jnp.float32)

    def offsets(self, stored: Array, blocks: Blocks) -> Array | None:
        return blocks.spread(stored[..., 1].astype(jnp.float32)) if self.minimum else None

    def multiplied(self, stored: Array, factor: Array) -> Array:
        return _times(stored, jnp.expand_dims(factor, -1) if self.minimum else factor)

    def offsets_multiplied(self, stored: Array, factor: Array) -> Array:
        return _times(stored, jnp.stack([jnp.ones_like(factor), factor], -1))


def _times(stored: Array, factor: Array) -> Array:
    return to_float16(stored.astype(jnp.float32) * factor).astype(jnp.float16)
