"""What a budget may choose from, and how large each choice is. None of it needs data."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp

from roundel.arrays.qarray import QArray, encode
from roundel.budget.limits import Limit
from roundel.formats.base import Format
from roundel.learned.weights import Weight

Option: TypeAlias = Format | None
"""None leaves a weight in float."""


@dataclasses.dataclass(frozen=True)
class Menu:
    """The weights that count toward a budget.

    Attributes:
      nbytes: each weight's options, and its bytes in each.
      counts: each weight's number of elements.
      groups: all the weights. Those in one group have the same options, and get the same one.
      other_bytes: what the model takes beside these weights.
    """

    nbytes: Mapping[str, Mapping[Option, int]]
    counts: Mapping[str, int]
    groups: tuple[tuple[str, ...], ...]
    other_bytes: int = 0

    @classmethod
    def of(
        cls,
        options: Mapping[str, Sequence[Option]],
        counts: Mapping[str, int],
        bytes_in: Callable[[str, Option], int],
        alike: Iterable[Collection[str]] = (),
    ) -> Self:
        """Narrow the options of weights that are to be alike to those that they share.

        A weight with one option is pinned, and its partners follow it. Pins that differ are left
        as they are. A weight that can only stay in float does not count.
        """
        allowed, groups = dict(options), []
        for group in _merged(options, alike):
            pins = {options[name][0] for name in group if len(options[name]) == 1}
            free = tuple(name for name in group if len(options[name]) > 1)
            shared = list(pins) if len(pins) == 1 else _shared(options, free)
            allowed |= dict.fromkeys(free, shared)
            groups += [free, *((name,) for name in group if name not in free)]
        nbytes = {
            name: {option: bytes_in(name, option) for option in own}
            for name, own in allowed.items()
            if any(option is not None for option in own)
        }
        if not nbytes:
            raise ValueError("The rules skip every weight, so a budget has nothing to choose.")
        counted = tuple(group for group in groups if group and group[0] in nbytes)
        return cls(nbytes, {name: counts[name] for name in nbytes}, counted)

    @property
    def count(self) -> int:
        return sum(self.counts.values())

    @property
    def smallest(self) -> dict[str, Option]:
        """The choice with the fewest bytes."""
        chosen: dict[str, Option] = {}
        for group in self.groups:
            sizes = self.group_bytes(group)
            chosen |= dict.fromkeys(group, min(sizes, key=sizes.__getitem__))
        return chosen

    def group_bytes(self, group: Sequence[str]) -> dict[Option, int]:
        return {x: sum(self.nbytes[name][x] for name in group) for x in self.nbytes[group[0]]}

    def bytes_of(self, chosen: Mapping[str, Option]) -> int:
        return sum(sizes[chosen[name]] for name, sizes in self.nbytes.items())

    def room(self, limit: Limit) -> int:
        """The bytes that the weights may take. A limit that nothing meets is refused."""
        room, least = limit.room(self.count, self.other_bytes), self.bytes_of(self.smallest)
        if room < least:
            raise limit.refusal(least + self.other_bytes * (limit.bits is None), self.count)
        return room


def stored_bytes(weight: Weight) -> int:
    """The `nbytes` of the weight's `QArray`."""
    return _stored_bytes(dataclasses.replace(weight, name=""))


@functools.cache
def _stored_bytes(weight: Weight) -> int:
    def encoded(layer: Weight, leaf: jax.Array) -> QArray:
        return encode(leaf, layer.format, axis=layer.axis)

    leaf = jax.ShapeDtypeStruct(weight.shape, jnp.float32)
    return jax.eval_shape(functools.partial(weight.by_item, encoded), leaf).nbytes


def _merged(names: Collection[str], alike: Iterable[Collection[str]]) -> list[tuple[str, ...]]:
    """Each name in one group: sets that overlap are joined."""
    group_of = {name: frozenset([name]) for name in names}
    for together in alike:
        joined = frozenset().union(*(group_of[name] for name in together if name in group_of))
        group_of |= dict.fromkeys(joined, joined)
    return [tuple(sorted(group)) for group in dict.fromkeys(group_of.values())]


def _shared(options: Mapping[str, Sequence[Option]], names: Sequence[str]) -> list[Option]:
    shared = [x for name in names[:1] for x in options[name] if all(x in options[n] for n in names)]
    if names and not shared:
        raise ValueError(
            f"{', '.join(names)} are to have one format, but no format is allowed for them all. "
            "Give them one rule."
        )
    return shared
