"""The operations on blocks that a scaling is given, under the chosen schedule."""

import dataclasses
import functools
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.arrays import exact, fusion, maxima
from roundel.arrays.backends import cpu
from roundel.arrays.blocking import Blocking


@dataclasses.dataclass(frozen=True)
class ArrayBlocks:
    """`Blocks`, for arrays that are laid out as `like` is."""

    blocking: Blocking
    like: Array | None
    """None for an array of entries of other blocks, which is too small to need a schedule."""
    largest: Array | None = None
    """If given, it stands for the tensor's amax."""

    @property
    def size(self) -> int:
        return math.prod(self.blocking.sizes)

    # XLA would reduce a constant, such as an optimizer's first zeros, while compiling: very slowly.
    # Hence the barriers.
    def amax(self, x: Array) -> Array:
        return maxima.block_amax(cpu.barrier(x), self.blocking)

    def extreme(self, x: Array) -> Array:
        return maxima.block_extreme(cpu.barrier(x), self.blocking)

    def range(self, x: Array) -> tuple[Array, Array]:
        return maxima.block_range(cpu.barrier(x), self.blocking)

    def sum(self, x: Array) -> Array:
        blocking, x = self.blocking, cpu.barrier(x)
        if blocking.whole_axes is not None:
            return x.sum(blocking.whole_axes).reshape(blocking.counts)
        return blocking.split(x).sum(blocking.inner_axes)

    def mean(self, x: Array) -> Array:
        sides = zip(self.blocking.view, self.blocking.sizes, strict=True)
        lengths = [np.minimum(size, n - np.arange(0, n, size)) for n, size in sides]
        # Where all blocks are as long along a side, one entry serves them all.
        lengths = [each[:1] if len(set(each)) == 1 else each for each in lengths]
        counts = functools.reduce(np.multiply.outer, lengths, np.ones((), np.float32))
        count, total = jnp.asarray(counts, jnp.float32), self.sum(x)
        # Shrunk by a power of two, the terms cannot overflow their sum, but tiny ones are lost.
        shrink = 2.0 ** -self.size.bit_length()
        fits = jnp.isfinite(total)
        total = jnp.where(fits, total, self.sum(x * shrink))
        return self.divide(total, jnp.where(fits, count, count * shrink))

    def tensor_amax(self, amax: Array) -> Array:
        if self.largest is not None:
            return jnp.asarray(self.largest, jnp.float32)
        return jnp.max(jnp.where(jnp.isfinite(amax), amax, 0), initial=0)

    def spread(self, per_block: Array) -> Array:
        if self.like is None:
            return self.blocking.expand(per_block)
        return fusion.spread(per_block, self.blocking, self.like)

    def places(self) -> Array:
        shape, run = self.blocking.shape, self._run()
        if run is None:
            return jnp.zeros(shape, jnp.int32)
        axes = self.blocking.groups[run]
        places = jnp.arange(self.blocking.view[run], dtype=jnp.int32) % self.size
        places = places.reshape([shape[a] for a in axes]).transpose(np.argsort(axes))
        return jnp.broadcast_to(
            places.reshape([shape[a] if a in axes else 1 for a in range(len(shape))]), shape
        )

    def nested(self, length: int) -> tuple["ArrayBlocks", "ArrayBlocks"]:
        blocking, run = self.blocking, self._run()
        if run is not None and blocking.counts[run] > 1 and self.size % length:
            raise ValueError(f"Runs of {length} do not divide blocks of {self.size}.")
        inner = dataclasses.replace(blocking, sizes=tuple(min(n, length) for n in blocking.sizes))
        axes = tuple((axis,) for axis in range(len(inner.counts)))
        outer = Blocking(inner.counts, axes, tuple(-(-n // length) for n in blocking.sizes))
        return ArrayBlocks(inner, self.like), ArrayBlocks(outer, None)

    def stacked(self, x: Array) -> Array:
        inner = self.blocking.inner_axes
        split = jnp.moveaxis(self.blocking.split(x), inner, range(len(inner)))
        return split.reshape(self.size, *self.blocking.counts)

    def unstacked(self, stacked: Array) -> Array:
        inner = self.blocking.inner_axes
        split = stacked.reshape((*self.blocking.sizes, *self.blocking.counts))
        return self.blocking.merge(jnp.moveaxis(split, range(len(inner)), inner))

    def divide(self, numerator: Array, denominator: Array | float) -> Array:
        return exact.divide(numerator, denominator)

    def _run(self) -> int | None:
        """The dimension of the view that blocks lie along, unless each is one element."""
        long = [dimension for dimension, size in enumerate(self.blocking.sizes) if size > 1]
        if len(long) > 1:
            raise ValueError("This scaling needs blocks that are runs. Give a block's length.")
        return long[0] if long else None
