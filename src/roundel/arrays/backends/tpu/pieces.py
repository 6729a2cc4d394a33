"""How a kernel cuts an array in pieces of whole blocks, and how its operands reach them."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

Group: TypeAlias = tuple[int, ...]

TILE = 128
"""The lanes of a TPU's register."""
_BYTE_ROWS = 32
_LARGEST_PIECE = 2**17
# Half of the 16 MiB that a kernel may use: the compiler adds temporaries of its own.
_WORDS_OF_MEMORY = 2**21
_LONGEST_SIDE = 512


class Grain(NamedTuple):
    """What one entry of an operand stands for: an element, a block, or a byte of packed codes.

    The operand has a dimension for each group of the array's axes, and an entry covers `sizes`
    elements of each.
    """

    groups: tuple[Group, ...]
    sizes: tuple[int | Fraction, ...]

    @classmethod
    def elements(cls, rank: int) -> "Grain":
        return cls(tuple((axis,) for axis in range(rank)), (1,) * rank)

    @classmethod
    def bytes(cls, rank: int, bits: int) -> "Grain":
        return cls(cls.elements(rank).groups, (*[1] * (rank - 1), Fraction(8, bits)))

    @property
    def is_blocks(self) -> bool:
        return any(isinstance(size, int) and size > 1 for size in self.sizes)

    def counts(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(
            math.ceil(Fraction(_length(shape, group)) / size)
            for group, size in zip(self.groups, self.sizes, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class Pieces:
    """An array of `shape`, read as a stack of matrices whose rows and columns hold the blocks."""

    shape: tuple[int, ...]
    grains: frozenset[Grain]
    groups: tuple[Group, Group, Group]
    """The array's axes that make up the stack, the rows and the columns."""

    @classmethod
    def of(cls, shape: tuple[int, ...], grains: Collection[Grain]) -> "Pieces | None":
        """None if no piece that fits in fast memory holds whole blocks of every grain."""
        sides = {g for grain in grains for g, size in zip(*grain, strict=True) if size != 1}
        axes, taken = range(len(shape)), [axis for side in sides for axis in side]
        if not sides or len(sides) > 2 or len(set(taken)) < len(taken) or 0 in shape:
            return None
        if len(sides) == 1:
            others = tuple(axis for axis in axes if axis not in taken)
            sides.add(others if axes[-1] in taken else (axes[-1],))
        rows, columns = sorted(sides, key=lambda side: max(side, default=-1))
        packs = any(isinstance(size, Fraction) for grain in grains for size in grain.sizes)
        if len(shape) == 2 and rows and not packs and _tiled(*shape[::-1]) < _tiled(*shape):
            # XLA stores a matrix transposed if that takes less padding. Read it as it lies.
            rows, columns = columns, rows
        stack = tuple(axis for axis in axes if axis not in rows + columns)
        pieces = cls(shape, frozenset(grains), (stack, rows, columns))
        fits = math.prod(pieces._unit) <= _LARGEST_PIECE
        return pieces if fits and all(map(pieces._keeps_groups, grains)) else None

    def _keeps_groups(self, grain: Grain) -> bool:
        """Whether axes that the grain reads as one stay together, and in their order."""
        parts = (sum((grain.groups[d] for d in part), ()) for part in self._dimensions(grain))
        return tuple(parts) == self.groups

    @property
    def is_folded(self) -> bool:
        """Whether the array is one long row, which is cut into rows of one unit."""
        return not self.groups[1]

    @property
    def is_flipped(self) -> bool:
        """Whether the kernel works on transposed pieces, so that runs lie along a TPU's rows."""
        return all(self.entry(grain)[0] == 1 for grain in self.grains)

    @property
    def view(self) -> tuple[int, int, int]:
        stack, rows, columns = (_length(self.shape, group) for group in self.groups)
        if self.is_folded:
            return 1, -(-columns // self._unit[1]), self._unit[1]
        return stack, rows, columns

    @property
    def occupancy(self) -> float:
        """The share of the smallest pieces that holds values, and not padding."""
        padded = [_round_up(n, unit) for n, unit in zip(self.view[1:], self._unit, strict=True)]
        return math.prod(self.shape) / (self.view[0] * math.prod(padded))

    def entry(self, grain: Grain) -> tuple[int | Fraction, ...]:
        """The rows and the columns of one entry. A block of a whole axis takes in its padding."""
        sizes = dict(zip(*grain, strict=True))
        sides = [(sizes.get(group, 1), _length(self.shape, group)) for group in self.groups[1:]]
        return tuple(
            _round_up(length, TILE) if isinstance(size, int) and size == length > 1 else size
            for size, length in sides
        )

    @property
    def _unit(self) -> tuple[int, int]:
        """The smallest piece. Packed bytes have to fill whole tiles too."""
        entries = [self.entry(grain) for grain in self.grains]
        heights, widths = zip(*entries, strict=True)
        rows = math.lcm(TILE if self.is_flipped else _BYTE_ROWS, *map(int, heights))
        columns = math.lcm(TILE, *(n if isinstance(n, int) else TILE * n.numerator for n in widths))
        return rows, columns

    def piece(self, held: int) -> tuple[int, int] | None:
        """Its rows and columns, for a kernel that holds this many at once. None if none fits."""
        (rows, columns), room = self._unit, min(_WORDS_OF_MEMORY // held, _LARGEST_PIECE)
        if rows * columns > room:
            return None
        _, all_rows, all_columns = self.view
        while columns < min(all_columns, _LONGEST_SIDE) and 2 * rows * columns <= room:
            columns *= 2
        while rows < all_rows and 2 * rows * columns <= room:
            rows *= 2
        return rows, columns

    def gathered(self, x: Array, grain: Grain) -> Array:
        """An operand as (stack, rows, columns). One of those stays 1 if `x` is broadcast there."""
        counts, dimensions = grain.counts(self.shape), self._dimensions(grain)
        sizes = list(x.shape)
        for group in dimensions:
            if any(sizes[d] > 1 for d in group):
                sizes = [counts[d] if d in group else n for d, n in enumerate(sizes)]
        x = jnp.broadcast_to(x, sizes).transpose(sum(dimensions, ()))
        x = x.reshape([_length(sizes, group) for group in dimensions])
        if self.is_folded and x.size > 1:
            shape = self.counts(grain)
            x = jnp.pad(x.ravel(), (0, math.prod(shape) - x.size)).reshape(shape)
        return x

    def scattered(self, x: Array, grain: Grain) -> Array:
        """The inverse of `gathered`."""
        counts, order = grain.counts(self.shape), sum(self._dimensions(grain), ())
        if self.is_folded:
            x = x.ravel()[: math.prod(counts)]
        return x.reshape([counts[d] for d in order]).transpose(np.argsort(order))

    def counts(self, grain: Grain) -> tuple[int, ...]:
        """The shape of a gathered operand."""
        sizes = (1, *self.entry(grain))
        return tuple(math.ceil(Fraction(n) / s) for n, s in zip(self.view, sizes, strict=True))

    def _dimensions(self, grain: Grain) -> list[tuple[int, ...]]:
        """The operand's dimensions that lie in the stack, the rows and the columns."""
        starts = {group[0]: dimension for dimension, group in enumerate(grain.groups)}
        return [tuple(starts[a] for a in group if a in starts) for group in self.groups]


def _length(shape: Sequence[int], group: Group) -> int:
    return math.prod(shape[axis] for axis in group)


def _tiled(rows: int, columns: int) -> int:
    return _round_up(rows, 8) * _round_up(columns, TILE)


def _round_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit
