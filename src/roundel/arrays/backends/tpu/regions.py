"""Choosing the steps of each kernel: a mark, and the elementwise work before and after it.

A kernel computes again whatever elementwise steps it needs, so XLA's part never waits for it.
What XLA then has no more use for, it drops.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax import lax
from jaxtyping import Array

from roundel.arrays.backends.tpu.graph import Value
from roundel.arrays.backends.tpu.kernel import Kernel, Slot, Step
from roundel.arrays.backends.tpu.pieces import Grain, Pieces

Place: TypeAlias = tuple[Value, Grain]
"""A value, as a kernel holds it. A scalar can serve elements and blocks alike."""


@dataclasses.dataclass
class Region:
    """What one kernel computes on an array of `shape`, and what it reads."""

    shape: tuple[int, ...]
    grains: set[Grain] = dataclasses.field(default_factory=set)
    computed: dict[Place, list[Place]] = dataclasses.field(default_factory=dict)
    """Each step, and its operands."""

    @classmethod
    def behind(cls, root: Value) -> "Region":
        """Go back from `root` for as long as a kernel can do the steps."""
        assert root.home is not None
        region, pending = cls(root.home[0]), [(root, root.home[1])]
        while pending:
            place = pending.pop()
            if place not in region.computed and (operands := region._operands(*place)) is not None:
                region.computed[place] = operands
                pending += operands
        return region

    def _operands(self, value: Value, grain: Grain) -> list[Place] | None:
        node = value.node
        if node is None or value.aval.shape != grain.counts(self.shape):
            return None
        if (mark := node.mark) is None:
            return [(x, grain) for x in node.operands] if node.is_elementwise else None
        fits = (mark.shape, mark.target) == (self.shape, grain)
        if not fits or Pieces.of(self.shape, self.grains | {mark.grain}) is None:
            return None
        self.grains.add(mark.grain)
        return [(node.operands[0], mark.source)]

    @property
    def inputs(self) -> list[Place]:
        places = dict.fromkeys(x for operands in self.computed.values() for x in operands)
        return [x for x in places if x not in self.computed and _constant(x[0]) is None]

    def absorb(self, other: "Region") -> bool:
        """Take `other`'s steps too, if the two share a whole array and can share their pieces."""
        if self.shape != other.shape or self._arrays().isdisjoint(other._arrays()):
            return False
        if Pieces.of(self.shape, self.grains | other.grains) is None:
            return False
        self.grains |= other.grains
        self.computed |= other.computed
        return True

    def _arrays(self) -> set[Value]:
        values = (value for value, _ in (*self.computed, *self.inputs))
        return {x for x in values if x.aval.shape == self.shape and not _is_broadcast(x)}

    def kernel(
        self, outputs: Sequence[Place], replaces: Mapping[Value, Value], interpret: bool
    ) -> Kernel:
        """`replaces` gives the input whose buffer an output may take."""
        inputs = self.inputs
        numbers = {place: number for number, place in enumerate(inputs)}
        steps: list[Step] = []

        def add(place: Place, operation: Any, params: Iterable[Any], operands: Any) -> None:
            numbers[place] = len(inputs) + len(steps)
            steps.append(Step(operation, tuple(params), tuple(operands), _slot(place)))

        for place in sorted(self.computed, key=lambda place: place[0].node.order):  # type: ignore[union-attr]
            node, operands = place[0].node, self.computed[place]
            assert node is not None
            for operand in operands:
                if operand not in numbers:
                    add(operand, _constant(operand[0]), (), ())
            params = () if node.mark else node.eqn.params.items()
            add(place, node.mark or node.eqn.primitive, params, map(numbers.get, operands))
        overwrites = tuple(
            (numbers[old], index)
            for index, (value, grain) in enumerate(outputs)
            if (old := (replaces.get(value), grain)) in inputs
        )
        slots, results = tuple(map(_slot, inputs)), tuple(numbers[place] for place in outputs)
        return Kernel(self.shape, slots, tuple(steps), results, overwrites, interpret)


def operand(place: Place) -> Array:
    """An input's array, with length 1 along the axes that it is broadcast over."""
    value, grain = place
    shape = value.aval.shape
    if not shape:
        return lax.expand_dims(value.array, range(len(grain.groups)))
    if not _is_broadcast(value):
        return value.array
    assert value.node is not None
    kept = value.node.eqn.params["broadcast_dimensions"]
    lengths = dict(zip(kept, value.node.operands[0].aval.shape, strict=True))
    return lax.slice(value.array, [0] * len(shape), [lengths.get(a, 1) for a in range(len(shape))])


def _is_broadcast(value: Value) -> bool:
    return value.node is not None and value.node.eqn.primitive is lax.broadcast_in_dim_p


def _constant(value: Value) -> bytes | None:
    """The bytes of a literal, through the casts and broadcasts that `jnp` puts around it."""
    dtypes = [value.aval.dtype]
    while (node := value.node) and node.eqn.primitive.name in _KEEP_CONSTANT:
        value = node.operands[0]
        dtypes.append(value.aval.dtype)
    if not value.is_literal or value.aval.shape:
        return None
    constant = np.asarray(value.array)
    for dtype in reversed(dtypes):
        constant = constant.astype(dtype)
    return constant.tobytes()


_KEEP_CONSTANT = ("broadcast_in_dim", "convert_element_type", "pvary")


def _slot(place: Place) -> Slot:
    return Slot(place[1], np.dtype(place[0].aval.dtype))
