"""The two levels of scales in llama.cpp's K-quants and in IQ4_XS."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float16, Int32, UInt16

from roundel.formats.elements import Element
from roundel.formats.scalings.protocol import Block, Blocks, Scales
from roundel.formats.scalings.search import Grid, Search, recentred
from roundel.formats.scalings.searched import FLOAT16, SearchedScaling, to_float16

SUPER_BLOCK = 256
_WORD = 16


class Fields(NamedTuple):
    """What a block stores, beside its codes."""

    units: Float16[Array, "*blocks kinds"]
    """d, and then dmin if there are minima."""
    counts: Int32[Array, "*blocks kinds runs"]
    """Each run's s, and then its m. They are signed if there are no minima."""


@dataclasses.dataclass(frozen=True)
class KQuantScaling(SearchedScaling):
    """A value is d * s * element, less dmin * m if there is a `minimum`.

    A block of 256 has the float16 numbers d and dmin. Each `run` of values in it has the integers
    s and m, of `scale_bits` bits. A block's entry is a row of uint16: d, dmin, and then all s and
    all m as one little-endian bit stream. That is as many bytes as GGUF takes for them.
    """

    run: int
    scale_bits: int
    minimum: bool = False

    @property
    def has_offset(self) -> bool:
        return self.minimum

    @property
    def entry_shape(self) -> tuple[int, ...]:
        return (self._kinds * (1 + self._runs * self.scale_bits // _WORD),)

    @property
    def _kinds(self) -> int:
        return 1 + self.minimum

    @property
    def _runs(self) -> int:
        return SUPER_BLOCK // self.run

    def check(self, element: Element, block: Block) -> None:
        if block != SUPER_BLOCK:
            raise ValueError(f"A K-quant's blocks are runs of {SUPER_BLOCK}, not {block!r}.")
        super().check(element, block)

    def _fitted(
        self, x: Array, element: Element, blocks: Blocks, costs: tuple[Array | float, ...] | None
    ) -> Scales:
        runs, over_runs = blocks.nested(self.run)
        cost, luck = costs or (1.0, 1.0)
        search = Search(x, element, runs, cost, luck, has_offset=self.minimum)
        if self.minimum:  # An offset is never positive, as dmin and m are not negative.
            above, below = runs.range(x)
            plain = search.by_range(-below, above)
        else:
            plain = search.by_extreme(runs.extreme(x))
        first = Grid(*(part[0] for part in plain))
        centre, wanted = (plain, first) if costs is None else search.ranges(plain)

        # The run that wants most takes the end of the integers' range.
        lowest, highest = self._count_range
        d = _unit(over_runs.extreme(wanted.scale) * (1 / (lowest or highest)))
        dmin = _unit(over_runs.amax(jnp.minimum(wanted.offset, 0)) * (1 / highest))
        scale_unit, offset_unit = over_runs.spread(d), over_runs.spread(-dmin)

        def count(value: Array, unit: Array) -> Array:
            return jnp.clip(jnp.round(value / unit), lowest, highest)

        def storable(grid: Grid) -> Grid:
            scale = count(grid.scale, scale_unit) * scale_unit
            if not self.minimum:
                return grid._replace(scale=scale)
            return Grid(scale, count(recentred(grid, scale, element), offset_unit) * offset_unit)

        best = first if costs is None else search.best(plain, centre, storable)
        counts = [count(best.scale, scale_unit), count(best.offset, offset_unit)][: self._kinds]
        units = [jnp.where(jnp.isfinite(blocks.amax(x)), d, jnp.nan), dmin][: self._kinds]
        rows = jnp.stack([self._rows(jnp.nan_to_num(each), over_runs) for each in counts], -2)
        fields = Fields(jnp.stack(units, -1).astype(jnp.float16), rows.astype(jnp.int32))
        return Scales(self.packed(fields))

    def values(self, stored: Array) -> Array:
        return self._units(stored)[..., 0].astype(jnp.float32)

    def within(self, stored: Array, blocks: Blocks) -> Array:
        return self._spread(self.unpacked(stored).counts[..., 0, :].astype(jnp.float32), blocks)

    def offsets(self, stored: Array, blocks: Blocks) -> Array | None:
        if not self.minimum:
            return None
        units, counts = self.unpacked(stored)
        minima = units[..., 1:].astype(jnp.float32) * counts[..., 1, :].astype(jnp.float32)
        return self._spread(-minima, blocks)

    def multiplied(self, stored: Array, factor: Array) -> Array:
        return self._with_units_times(stored, jnp.expand_dims(factor, -1))

    def offsets_multiplied(self, stored: Array, factor: Array) -> Array:
        return self._with_units_times(stored, jnp.stack([jnp.ones_like(factor), factor], -1))

    def packed(self, fields: Fields) -> UInt16[Array, "*blocks words"]:
        """Each block's entry."""
        *blocks, kinds, runs = fields.counts.shape
        counts = fields.counts.reshape(*blocks, kinds * runs, 1) & (2**self.scale_bits - 1)
        # Where each count begins, from the start of each word. Bits outside the word fall off.
        place = self._starts[:, None] - _WORD * np.arange(self.entry_shape[0] - kinds)
        left, right = (np.clip(way * place, 0, _WORD).astype(np.int32) for way in (1, -1))
        words = (counts << left >> right & 0xFFFF).sum(-2).astype(jnp.uint16)
        return jnp.concatenate([lax.bitcast_convert_type(fields.units, jnp.uint16), words], -1)

    def unpacked(self, stored: UInt16[Array, "*blocks words"]) -> Fields:
        """The inverse of `packed`."""
        words = stored[..., self._kinds :].astype(jnp.int32)
        first, place = np.divmod(self._starts, np.int32(_WORD))
        last = (self._starts + self.scale_bits - 1) // _WORD
        counts = (words[..., first] | words[..., last] << _WORD) >> place & (2**self.scale_bits - 1)
        if not self.minimum:  # Two's complement.
            counts -= counts >> (self.scale_bits - 1) << self.scale_bits
        shape = (*stored.shape[:-1], self._kinds, self._runs)
        return Fields(self._units(stored), counts.reshape(shape))

    @property
    def _count_range(self) -> tuple[int, int]:
        lowest = 0 if self.minimum else -(2 ** (self.scale_bits - 1))
        return lowest, lowest + 2**self.scale_bits - 1

    @property
    def _starts(self) -> np.ndarray:
        """The first bit of each count, in the stream."""
        return self.scale_bits * np.arange(self._kinds * self._runs, dtype=np.int32)

    def _units(self, stored: Array) -> Array:
        return lax.bitcast_convert_type(stored[..., : self._kinds], jnp.float16)

    def _with_units_times(self, stored: Array, factors: Array) -> Array:
        units = to_float16(self._units(stored).astype(jnp.float32) * factors).astype(jnp.float16)
        words = lax.bitcast_convert_type(units, jnp.uint16), stored[..., self._kinds :]
        return jnp.concatenate(words, -1)

    def _rows(self, per_run: Array, over_runs: Blocks) -> Array:
        """A row of entries for each block. An array that is shorter than a block fills it less."""
        rows = jnp.moveaxis(over_runs.stacked(per_run), 0, -1)
        return jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, self._runs - over_runs.size)])

    def _spread(self, rows: Array, blocks: Blocks) -> Array:
        """Give every element its run's entry."""
        runs, over_runs = blocks.nested(self.run)
        return runs.spread(over_runs.unstacked(jnp.moveaxis(rows, -1, 0)[: over_runs.size]))


def _unit(wanted: Array) -> Array:
    """As a float16 other than zero, which no count could make up for."""
    return jnp.copysign(to_float16(jnp.maximum(jnp.abs(wanted), FLOAT16.smallest)), wanted)
