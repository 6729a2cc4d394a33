"""Which elements of an array share a scale."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from roundel.formats.base import Format, is_integer
from roundel.formats.scaled import HBFP, ScaledFormat

Axis: TypeAlias = int | tuple[int | tuple[int, ...], ...]
"""Where blocks lie. For runs: an axis, or a tuple of axes that are read as one. For tiles: the
later of two neighbouring axes, or a pair, each entry an axis or a tuple of axes."""


@dataclasses.dataclass(frozen=True)
class Blocking:
    """An array of `shape`, viewed with one dimension for each group of axes, and cut in blocks.

    Blocks at an edge are short. Arrays with one entry a block have the shape `counts`.
    """

    shape: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, format: Format, shape: Sequence[int], axis: Axis = -1) -> "Blocking":
        """The blocks of `format`. A format with no scale has one, the whole array."""
        shape = tuple(shape)
        sides = _sides(format, len(shape), axis)
        taken = [a for group, _ in sides for a in group]
        if len(set(taken)) < len(taken):
            raise ValueError(f"axis={axis} names an axis twice. Name each at most once.")
        sides += [((a,), 1) for a in range(len(shape)) if a not in taken]
        sides = sorted((side for side in sides if side[0]), key=lambda side: min(side[0]))
        lengths = [max(1, math.prod(shape[a] for a in group)) for group, _ in sides]
        sizes = [min(size or n, n) for (_, size), n in zip(sides, lengths, strict=True)]
        return cls(shape, tuple(group for group, _ in sides), tuple(sizes))

    @property
    def view(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[a] for a in group) for group in self.groups)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(-(-length // size) for length, size in zip(self.view, self.sizes, strict=True))

    @property
    def inner_axes(self) -> tuple[int, ...]:
        """The axes of `split`'s result that run inside a block."""
        return tuple(range(1, 2 * len(self.sizes), 2))

    @property
    def _order(self) -> list[int]:
        return [a for group in self.groups for a in group]

    @property
    def _split_shape(self) -> tuple[int, ...]:
        return tuple(n for pair in zip(self.counts, self.sizes, strict=True) for n in pair)

    @property
    def _padded(self) -> tuple[int, ...]:
        return tuple(count * size for count, size in zip(self.counts, self.sizes, strict=True))

    @property
    def whole_axes(self) -> tuple[int, ...] | None:
        """The axes that a block covers, if it is a channel or the tensor; otherwise None."""
        sides = zip(self.groups, self.sizes, self.view, strict=True)
        cut = [(g, size == length) for g, size, length in sides if size > 1 or len(g) > 1]
        if 0 in self.shape or not all(whole for _, whole in cut):
            return None
        return tuple(sorted(axis for group, _ in cut for axis in group))

    def aligned(self, per_block: Array) -> Array:
        """Entries for channels or the tensor, in a shape that broadcasts against the array."""
        assert self.whole_axes is not None
        axes = self.whole_axes
        return per_block.reshape([1 if a in axes else n for a, n in enumerate(self.shape)])

    def viewed(self, x: Array) -> Array:
        return x.transpose(self._order).reshape(self.view)

    def split(self, x: Array) -> Array:
        """Pad with zeros, and reshape each dimension of the view to (blocks, block size)."""
        x = self.viewed(x)
        if self._padded != self.view:
            x = jnp.pad(x, [(0, p - n) for p, n in zip(self._padded, self.view, strict=True)])
        return x.reshape(self._split_shape)

    def merge(self, blocks: Array) -> Array:
        """The inverse of `split`."""
        view = lax.slice(blocks.reshape(self._padded), [0] * len(self.view), self.view)
        return view.reshape([self.shape[a] for a in self._order]).transpose(np.argsort(self._order))

    def expand(self, per_block: Array) -> Array:
        """Give every element its block's entry."""
        if self.whole_axes is not None:
            return jnp.broadcast_to(self.aligned(per_block), self.shape)
        spread = jnp.expand_dims(per_block, self.inner_axes)
        return self.merge(jnp.broadcast_to(spread, self._split_shape))

    def max(self, keys: Array) -> Array:
        """Each block's largest non-negative integer. `block_max` is faster on large arrays."""
        if self.whole_axes is not None:
            return keys.max(self.whole_axes).reshape(self.counts)
        return self.split(keys).max(self.inner_axes)


def matrix_axis(format: Format, free: Sequence[int], contracted: Sequence[int]) -> Axis:
    """The `axis` for one operand of a product: runs along `contracted`, or tiles of both."""
    if isinstance(format, HBFP) or not isinstance(format, ScaledFormat):
        return -1
    if isinstance(format.block, tuple):
        return (tuple(free), tuple(contracted))
    return tuple(contracted)


def hashable_axis(axis: Any) -> Axis:
    """`axis` with lists as tuples, as a static argument needs."""
    if isinstance(axis, tuple | list):
        return tuple(hashable_axis(entry) for entry in axis)  # type: ignore[misc]
    if not is_integer(axis):
        raise TypeError(f"axis must be an integer or a tuple of them, not {axis!r}.")
    return int(axis)


def _sides(format: Format, ndim: int, axis: Axis) -> list[tuple[tuple[int, ...], int | None]]:
    """The axes and the length of each side of a block; None is the whole extent."""
    block = format.block if isinstance(format, ScaledFormat) else None
    axes = tuple(range(ndim))
    if block is None:
        for entry in axis if isinstance(axis, tuple) else (axis,):
            _axes(entry, ndim)
        return [((a,), None) for a in axes]
    if isinstance(format, HBFP):
        if axis not in (-1, ndim - 1):
            raise ValueError(
                f"HBFP always tiles (first axis, all the rest), so axis={axis} cannot be honoured. "
                "Transpose the array, or use BFP with tiles."
            )
        return [(axes[:1], format.tile), (axes[1:], format.tile)]
    if not isinstance(block, tuple):
        return [(_axes(axis, ndim), None if block == "channel" else block)]
    rows: tuple[int, ...]
    if isinstance(axis, int):
        columns = _axes(axis, ndim)
        rows = ((columns[0] - 1) % ndim,) if ndim > 1 else ()
    elif len(axis) == 2:
        rows, columns = _axes(axis[0], ndim), _axes(axis[1], ndim)
    else:
        raise ValueError(f"Tiles lie on two axes, but axis={axis}. Give one axis, or a pair.")
    return [(rows, block[0]), (columns, block[1])]


def _axes(entry: Axis, ndim: int) -> tuple[int, ...]:
    if ndim == 0 and entry in (-1, 0):
        return ()
    axes = []
    for axis in entry if isinstance(entry, tuple) else (entry,):
        if not isinstance(axis, int) or not -ndim <= axis < ndim:
            raise ValueError(
                f"axis {axis} is not an axis of an array of rank {ndim}. "
                f"Use one from {-ndim} to {ndim - 1}."
            )
        axes.append(axis % ndim)
    return tuple(axes)
