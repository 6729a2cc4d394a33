"""Rounding and encoding by a table of all of an element's values."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.formats import float32
from roundel.formats.elements.intervals import ToInteger, steps_up

MOST_BITS = 16
# Up to this length, a table is read by selects, which fill vector registers and suit a kernel.
_LONGEST_UNROLLED = 34
_LARGEST = float(np.finfo(np.float32).max)


class Table(NamedTuple):
    """An element's finite values in rising order, their codes, and the codes of the others."""

    values: np.ndarray
    codes: np.ndarray
    nan_code: int | None
    infinities: tuple[tuple[float, int], ...]

    @classmethod
    def of(cls, by_code: np.ndarray) -> "Table":
        """From the value of each code. Where several have one value, the lowest code is used."""
        finite = np.flatnonzero(np.isfinite(by_code))
        values, first = np.unique(by_code[finite] + np.float32(0), return_index=True)
        if len(values) < 2:
            raise ValueError("At least two different finite values are needed.")
        if float(values[-1]) - float(values[0]) > _LARGEST / 2:
            raise ValueError("The values span more than half of float32's range.")
        if np.diff(values).min() < float32.SMALLEST_NORMAL:
            raise ValueError("Two values are less than 2^-126 apart, which XLA takes for zero.")
        nans, infinite = np.flatnonzero(np.isnan(by_code)), np.flatnonzero(np.isinf(by_code))
        infinities = tuple((float(by_code[code]), int(code)) for code in infinite)
        nan_code = int(nans[0]) if len(nans) else None
        return cls(values, finite[first].astype(np.uint32), nan_code, infinities)

    def round(self, x: Array, to_integer: ToInteger) -> Array:
        """As `Element.round`. A tie goes to the value that is an even count of steps from zero."""
        values = self.values
        # One more step at each end, for values that saturate.
        grid = np.concatenate([2 * values[:1] - values[1], values, 2 * values[-1:] - values[-2]])
        inside = float32.saturate(x, float(grid[0]), float(grid[-1]))
        indices = np.arange(len(grid) - 1, dtype=np.int32)
        index, below, above = by_interval(inside, grid[:-1], indices, grid[:-1], grid[1:])
        is_odd = (index - int(np.searchsorted(grid, 0))) & 1 == 1
        steps = steps_up(inside, below, above, is_odd, to_integer)
        return jnp.where(jnp.isnan(x), x, jnp.where(steps > 0, above, below))

    def nearest(self, x: Array) -> Array:
        """`round` to nearest, within the range, by one comparison for each value."""
        values = self.values
        middles = values[:-1] / 2 + values[1:] / 2
        ties_down = (np.arange(len(middles)) - np.searchsorted(values, 0)) % 2 == 0
        # XLA takes the float just above zero for zero.
        above = np.where(middles == 0, float32.SMALLEST_NORMAL, np.nextafter(middles, values[1:]))
        starts = np.concatenate([values[:1], np.where(ties_down, above, middles)], dtype=np.float32)
        return jnp.where(jnp.isnan(x), x, by_interval(x, starts, values)[0])

    def spacing(self, x: Array) -> tuple[Array, Array]:
        """As `Element.spacing`. The highest value has the step that leads to it."""
        steps = np.diff(self.values, append=2 * self.values[-1:] - self.values[-2])
        below, step = by_interval(x, self.values, self.values, steps)
        return below, step

    def to_codes(self, values: Array) -> Array:
        (codes,) = by_interval(values, self.values, self.codes)
        for infinity, code in self.infinities:
            codes = jnp.where(values == infinity, jnp.uint32(code), codes)
        return jnp.where(jnp.isnan(values), jnp.uint32(self.nan_code or 0), codes)


def by_interval(x: Array, starts: np.ndarray, *columns: np.ndarray) -> list[Array]:
    """Each column's entry for the last of the rising `starts` that is at most x, or its first."""
    if len(starts) > _LONGEST_UNROLLED:
        index = _bisected(x, starts)
        return [looked_up(column, index) for column in columns]
    entries = [jnp.full_like(x, column[0], column.dtype) for column in columns]
    for row, start in enumerate(starts[1:], 1):
        reached = x >= start
        entries = [jnp.where(reached, c[row], e) for c, e in zip(columns, entries, strict=True)]
    return entries


def looked_up(column: np.ndarray, index: Array) -> Array:
    """`column[index]`, for indices that are in range."""
    if len(column) > _LONGEST_UNROLLED:
        return (
            jnp.asarray(column).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        )
    return by_interval(index, np.arange(len(column), dtype=index.dtype), column)[0]


def _bisected(x: Array, starts: np.ndarray) -> Array:
    depth = (len(starts) - 1).bit_length()
    padded = np.pad(starts, (0, 2**depth - len(starts)), constant_values=np.nan)
    index = jnp.zeros_like(x, jnp.int32)
    for level in reversed(range(depth)):
        # The middles of the parts that the earlier levels left.
        middle = looked_up(padded[2**level :: 2 ** (level + 1)], index)
        index = 2 * index + (x >= middle).astype(jnp.int32)
    return index
