"""The operations that go between elements, blocks and bytes, on a whole array and on a piece.

A TPU can cut rows into groups at no cost, but not columns. So work along columns is done on the
transpose, and a value with one entry for several columns stays transposed.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from roundel.arrays.backends.tpu.pieces import TILE, Grain, Pieces
from roundel.arrays.blocking import Blocking


@dataclasses.dataclass(frozen=True)
class Mark:
    """An operation on an array of `shape`, between its elements and entries of `grain`."""

    shape: tuple[int, ...]
    grain: Grain
    reads_elements: ClassVar[bool]

    @classmethod
    def of(cls, blocking: Blocking) -> "Mark":
        return cls(blocking.shape, Grain(blocking.groups, blocking.sizes))

    @property
    def source(self) -> Grain:
        return Grain.elements(len(self.shape)) if self.reads_elements else self.grain

    @property
    def target(self) -> Grain:
        return self.grain if self.reads_elements else Grain.elements(len(self.shape))

    @property
    def blocking(self) -> Blocking:
        return Blocking(self.shape, self.grain.groups, tuple(map(int, self.grain.sizes)))

    def plain(self, *operands: Array) -> Sequence[Array]:
        raise NotImplementedError

    def tuned(self, on_tpu: bool, *operands: Array) -> Sequence[Array]:
        """Inside control flow that was recorded, no kernel takes a mark up."""
        return self.plain(*operands)

    def on_piece(self, x: Array, pieces: Pieces) -> Array:
        raise NotImplementedError


class BlockMax(Mark):
    reads_elements = True

    def plain(self, *operands: Array) -> Sequence[Array]:
        return [self.blocking.max(*operands)]

    def on_piece(self, x: Array, pieces: Pieces) -> Array:
        rows, columns = map(int, pieces.entry(self.grain))
        x = _without_padding(x, pieces)
        # A TPU has only a signed maximum. Flipping the top bit keeps the order.
        top = jnp.int32(-(2**31) if x.dtype == jnp.uint32 else 0)
        keys = _max_of_rows(lax.bitcast_convert_type(x, jnp.int32) ^ top, rows)
        if columns > 1:
            keys = _max_of_rows(keys if pieces.is_flipped else keys.T, columns)
        return lax.bitcast_convert_type(keys ^ top, x.dtype)


class Spread(Mark):
    reads_elements = False

    def plain(self, *operands: Array) -> Sequence[Array]:
        return [self.blocking.expand(*operands)]

    def on_piece(self, x: Array, pieces: Pieces) -> Array:
        rows, columns = map(int, pieces.entry(self.grain))
        if columns > 1:
            x = _repeat_rows(x, columns)
            x = x if pieces.is_flipped else x.T
        return _repeat_rows(x, rows)


@dataclasses.dataclass(frozen=True)
class _Recut(Mark):
    """Between codes of `bits` bits and the bytes that each row of them fills."""

    bits: int
    whole: Callable[[Array, int, tuple[int, ...]], Array]
    """The same for a whole array, given the bits and the codes' shape."""

    @classmethod
    def of_codes(cls, shape: tuple[int, ...], bits: int, whole: Callable[..., Array]) -> Mark:
        return cls(shape, Grain.bytes(len(shape), bits), bits, whole)

    def plain(self, *operands: Array) -> Sequence[Array]:
        return [self.whole(operands[0], self.bits, self.shape)]

    def on_piece(self, x: Array, pieces: Pieces) -> Array:
        old, new = (self.bits, 8) if self.reads_elements else (8, self.bits)
        x = _recut_rows((x if pieces.is_flipped else x.T).astype(jnp.int32), old, new)
        return x if pieces.is_flipped else x.T


class Pack(_Recut):
    reads_elements = True


class Unpack(_Recut):
    reads_elements = False


@dataclasses.dataclass(frozen=True)
class Mix(Mark):
    """Each run of `grain` times a matrix."""

    whole: Callable[[Array, int, int], Array]
    """The same for a whole array, given the runs' last axis and their length."""
    entries: Callable[[Array, Array, int], Array]
    """The matrix, given rows, columns and its side, which is a power of two."""
    reads_elements = True

    @property
    def target(self) -> Grain:
        return self.source

    @property
    def _run(self) -> tuple[tuple[int, ...], int]:
        return next((g, int(size)) for g, size in zip(*self.grain, strict=True) if size > 1)

    def plain(self, *operands: Array) -> Sequence[Array]:
        axes, size = self._run
        return [self.whole(operands[0], axes[-1], size)]

    def on_piece(self, x: Array, pieces: Pieces) -> Array:
        """Runs fill the matrix unit together, under copies of the matrix along a diagonal."""
        axes, size = self._run
        along_rows = axes == pieces.groups[1] or pieces.is_flipped
        length = x.shape[not along_rows]
        side = max(size, math.gcd(length, TILE))
        row, column = (lax.broadcasted_iota(jnp.int32, (side, side), axis) for axis in (0, 1))
        matrix = self.entries(column & (size - 1), row & (size - 1), size)
        matrix = jnp.where((row ^ column) < size, matrix, 0)
        x = _without_padding(x, pieces)
        bands = jnp.split(x if along_rows else x.T, length // side)
        x = jnp.concatenate([jnp.dot(matrix, band, precision="highest") for band in bands])
        return x if along_rows else x.T


def _without_padding(x: Array, pieces: Pieces) -> Array:
    """What a piece reads past the array's edge is arbitrary. Zero changes no maximum."""
    places = (1, 0) if pieces.is_flipped else (0, 1)
    row, column = (
        pl.program_id(1 + side) * x.shape[place] + lax.broadcasted_iota(jnp.int32, x.shape, place)
        for side, place in enumerate(places)
    )
    if pieces.is_folded:
        return jnp.where(row * pieces.view[2] + column < math.prod(pieces.shape), x, 0)
    for index, place, length in zip((row, column), places, pieces.view[1:], strict=True):
        if length % x.shape[place]:
            x = jnp.where(index < length, x, 0)
    return x


def _max_of_rows(x: Array, run: int) -> Array:
    return x if run == 1 else x.reshape(-1, run, x.shape[1]).max(1)


def _repeat_rows(x: Array, times: int) -> Array:
    if times == 1:
        return x
    return jnp.broadcast_to(x[:, None], (len(x), times, x.shape[1])).reshape(-1, x.shape[1])


def _recut_rows(x: Array, old: int, new: int) -> Array:
    """Read each column as a little-endian stream of `old`-bit fields, and cut `new`-bit ones."""
    span = math.lcm(old, new)
    fields = x.reshape(-1, span // old, x.shape[1])
    parts = []
    for start in range(0, span, new):
        part = jnp.zeros_like(fields[:, 0])
        for index in range(start // old, -(-(start + new) // old)):
            offset = index * old - start
            part |= fields[:, index] << offset if offset >= 0 else fields[:, index] >> -offset
        parts.append(part & (2**new - 1))
    return jnp.stack(parts, 1).reshape(-1, x.shape[1])
