"""Activations of many samples, which are kept on the host and go through a block in batches."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from roundel.arrays.qarray import decode
from roundel.learned.block import BlockFunction, Flat
from roundel.learned.samples import Samples, in_order


@dataclasses.dataclass
class Stream:
    """Some samples' activations, on the host, as they move from block to block."""

    x: PyTree
    batch_size: int
    total: int
    """The number of all samples, which side inputs and the mask are given for."""
    index: np.ndarray
    """Which of them these are."""
    mask: PyTree = None
    is_own: bool = False
    """Whether `x` may be overwritten, so that no second array of its size is needed."""

    @classmethod
    def of(cls, samples: Samples, batch_size: int, is_own: bool = False) -> "Stream":
        index = np.arange(samples.size)
        return cls(samples.inputs, batch_size, samples.size, index, samples.mask, is_own)

    @property
    def size(self) -> int:
        return len(self.index)

    def take(self, index: np.ndarray | slice) -> "Stream":
        x = jax.tree.map(lambda leaf: leaf[index], self.x)
        return dataclasses.replace(self, x=x, index=self.index[index], is_own=False)

    def samples(self, side_inputs: Sequence[Any], targets: PyTree = None) -> Samples:
        """With their own part of a block's side inputs, and of the mask."""
        given = Samples.checked(np.arange(self.total), side_inputs, None, self.mask)
        own = given if np.array_equal(given.inputs, self.index) else given.take(self.index)
        return own._replace(inputs=self.x, targets=targets)

    def batches(
        self, side_inputs: Sequence[Any], targets: PyTree = None, is_masked: bool = True
    ) -> Iterator[Samples]:
        """Whole batches. What fills up the last counts as padding, unless no mask is wanted."""
        samples = self.samples(side_inputs, targets)
        samples = samples if is_masked else samples._replace(mask=None)
        *whole, rest = in_order(self.size, self.batch_size)
        last = samples.take(rest)  # Before the first samples, which fill it up, are overwritten.
        if is_masked and (count := self.size % self.batch_size):
            is_real = np.arange(self.batch_size) < count

            def with_filling(mask: Array | None) -> Array | np.ndarray:
                return is_real if mask is None else ((mask != 0).T & is_real).T

            last = last._replace(
                mask=jax.tree.map(with_filling, last.mask, is_leaf=lambda x: x is None)
            )
        yield from map(samples.take, whole)
        yield last

    def map(
        self,
        function: Callable[[Samples], PyTree],
        side_inputs: Sequence[Any],
        targets: PyTree = None,
        *,
        is_masked: bool = True,
        overwrites: bool = False,
    ) -> PyTree:
        """The results for all samples, as NumPy arrays, computed a batch at a time."""
        size, results = self.batch_size, None
        for number, batch in enumerate(self.batches(side_inputs, targets, is_masked)):
            leaves, tree = jax.tree.flatten(function(batch))
            if any(leaf.shape[:1] != (size,) for leaf in leaves):
                raise ValueError(
                    f"A batch of {size} gave outputs of the shapes {[x.shape for x in leaves]}. "
                    "Keep the samples on axis 0 of each output."
                )
            if results is None:
                types = [((self.size, *x.shape[1:]), x.dtype) for x in leaves]
                old = jax.tree.leaves(self.x)
                fits = overwrites and types == [(x.shape, x.dtype) for x in old]
                results = old if fits else [np.empty(*each) for each in types]
            first = number * size
            for result, leaf in zip(results, leaves, strict=True):
                result[first : first + size] = np.asarray(leaf)[: self.size - first]
        return jax.tree.unflatten(tree, results or [])

    def advance(
        self,
        block: BlockFunction,
        params: Flat,
        side_inputs: Sequence[Any],
        key: Array | None = None,
        precision: str | None = None,
    ) -> None:
        """Move past a block."""
        decoded = decode(jax.device_put(params))

        def output(batch: Samples) -> PyTree:
            return block.output(decoded, batch, key, precision)

        self.x = self.map(output, side_inputs, is_masked=False, overwrites=self.is_own)
        self.is_own = True
