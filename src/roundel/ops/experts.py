"""A product of many experts, as one plain dot for each: no scale or block is shared by two."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
from jax import lax
from jaxtyping import Array, PyTree

from roundel.arrays import noise
from roundel.ops.dot import Dot, Labels
from roundel.ops.ragged import Groups, Share, over_groups

OneExpert: TypeAlias = Callable[[Array, Array, Array | None, PyTree], tuple[Array, PyTree]]
"""(lhs, rhs, key, state) -> (result, notes)."""
_GROUP = -1
"""The label of a ragged dot's groups."""


@dataclasses.dataclass(frozen=True)
class Experts:
    """A dot in einsum's terms, with a label for each axis, and the labels that count experts."""

    lhs: Labels
    rhs: Labels
    output: Labels
    contracted: Labels
    stacked: Labels
    """Each may be a batch axis, an axis of one operand alone, or a contracted one."""
    ragged: int | None = None
    """The axis that `group_sizes` cuts, in a ragged dot."""
    sizes: Labels = ()
    """The axes of `group_sizes`."""

    @classmethod
    def of_dot(
        cls, lhs_rank: int, rhs_rank: int, numbers: lax.DotDimensionNumbers, stacked: Labels = ()
    ) -> "Experts":
        dot = Dot.of(lhs_rank, rhs_rank, numbers)
        return cls(dot.input, dot.weight, dot.output, tuple(map(int, numbers[0][0])), stacked)

    @classmethod
    def of_ragged_dot(
        cls, lhs_rank: int, rhs_rank: int, sizes_rank: int, numbers: lax.RaggedDotDimensionNumbers
    ) -> "Experts":
        """Each index of a batch axis has its own experts, as each row of `group_sizes` has."""
        batch = tuple(map(int, numbers.dot_dimension_numbers[1][0]))
        dot = cls.of_dot(lhs_rank, rhs_rank, numbers.dot_dimension_numbers, batch)
        ragged = int(numbers.lhs_ragged_dimensions[0])
        if ragged in batch:  # Such groups do not change the result.
            return dot
        if ragged in dot.contracted:
            alike, rhs, output = dot.contracted, dot.rhs, (_GROUP, *dot.output)
        else:
            group = dot.rhs[numbers.rhs_group_dimensions[0]]
            alike = tuple(label for label in dot.lhs if label not in (*batch, *dot.contracted))
            rhs = tuple(_GROUP if label == group else label for label in dot.rhs)
            output = _less(dot.output, group)
        rows = (*batch, *alike[: alike.index(ragged)]) if sizes_rank > 1 else ()
        return cls(dot.lhs, rhs, output, dot.contracted, rows or batch, ragged, (*rows, _GROUP))

    def counts(self, *shapes: tuple[int, ...]) -> tuple[int, ...]:
        """How many experts lie along each axis, from the shapes of the operands."""
        lengths: dict[int, int] = {}
        for labels, shape in zip((self.lhs, self.rhs, self.sizes), shapes, strict=False):
            lengths.update(zip(labels, shape, strict=False))
        return tuple(lengths[label] for label in self._labels)

    def axes_of(self, side: int) -> list[int]:
        """The axes of lhs (0) or rhs (1) that count experts."""
        labels = (self.lhs, self.rhs)[side]
        return [axis for axis, label in enumerate(labels) if label in self._labels]

    @property
    def token_axes(self) -> list[int | None]:
        """The ragged axis in one expert's lhs, rhs and result, where they have it."""
        one = functools.reduce(Experts._without, self._labels, self)
        arrays = one.lhs, one.rhs, one.output
        return [own.index(self.ragged) if self.ragged in own else None for own in arrays]

    def shapes_of_one(self, *shapes: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Of one expert's lhs and rhs, if it had all the tokens."""
        return [
            tuple(n for label, n in zip(labels, shape, strict=True) if label not in self._labels)
            for labels, shape in zip((self.lhs, self.rhs), shapes, strict=False)
        ]

    @property
    def numbers_of_one(self) -> lax.DotDimensionNumbers:
        """The dimension numbers of one expert's dot."""
        one = functools.reduce(Experts._without, self._labels, self)
        batch = [label for label in one.output if label in one.lhs and label in one.rhs]

        def places(labels: Labels | list[int]) -> tuple[Labels, Labels]:
            return tuple(map(one.lhs.index, labels)), tuple(map(one.rhs.index, labels))

        return places(one.contracted), places(batch)

    @property
    def sums_experts(self) -> bool:
        return any(label in self.contracted for label in self.stacked)

    def run(
        self,
        one: OneExpert,
        lhs: Array,
        rhs: Array,
        key: Array | None,
        state: PyTree,
        group_sizes: Array | None = None,
    ) -> tuple[Array, PyTree]:
        """The whole product. `state` and the notes have the leading axes `counts`."""
        if not self._labels:
            return one(lhs, rhs, key, state)
        sizes_shape = () if group_sizes is None else group_sizes.shape
        count = self.counts(lhs.shape, rhs.shape, sizes_shape)[0]
        keys = None if key is None else noise.folds(key, count)
        if not self.stacked:
            assert group_sizes is not None
            return self._ragged(one, lhs, rhs, keys, state, group_sizes)
        label = self.stacked[0]
        of_lhs, of_rhs, of_sizes, of_output = (
            labels.index(label) if label in labels else None
            for labels in (self.lhs, self.rhs, self.sizes, self.output)
        )
        inner = functools.partial(self._without(label).run, one)
        each = jax.vmap(inner, (of_lhs, of_rhs, 0, 0, of_sizes), (of_output or 0, 0))
        results, notes = each(lhs, rhs, keys, state, group_sizes)
        return results.sum(0) if of_output is None else results, notes

    def _ragged(
        self,
        one: OneExpert,
        lhs: Array,
        rhs: Array,
        keys: Array | None,
        state: PyTree,
        sizes: Array,
    ) -> tuple[Array, PyTree]:
        def share(labels: Labels) -> Share:
            if self.ragged in labels:
                return Share(labels.index(self.ragged), ragged=True)
            return Share(labels.index(_GROUP))

        arguments = share(self.lhs), share(self.rhs), Share(0), Share(0)
        tokens = lhs.shape[arguments[0].axis]
        groups = Groups(one, arguments, (share(self.output), Share(0)), tokens)
        result, notes = over_groups(groups, sizes, lhs, rhs, keys, state)
        return result, notes

    @property
    def _labels(self) -> Labels:
        return self.stacked if self.ragged is None else (*self.stacked, _GROUP)

    def _without(self, label: int) -> "Experts":
        fields = self.lhs, self.rhs, self.output, self.contracted, self.stacked
        lhs, rhs, output, contracted, stacked = (_less(labels, label) for labels in fields)
        return Experts(lhs, rhs, output, contracted, stacked, self.ragged, _less(self.sizes, label))


def _less(labels: Labels, label: int) -> Labels:
    return tuple(each for each in labels if each != label)
