"""Getting tallies out of loops, shards and custom rules.

A watched product returns its forward pass's tallies as a note, which has the shape of its probe.
Those of its backward passes are the probe's cotangent.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

from roundel.ops.slots import Slot
from roundel.rewrite.sites import Site
from roundel.rewrite.tallies import merged, pooled

Notes: TypeAlias = dict[int, Array]
"""By the site's number, with the leading axes `site.loops`."""


def blanks(slots: Mapping[int, Slot]) -> Notes:
    """The notes of watched products that have not run."""
    return {number: jnp.zeros_like(slot.probe) for number, slot in slots.items() if slot.watcher}


def mapped(function: Callable[[Array], Array], slots: Mapping[int, Slot]) -> dict[int, Slot]:
    """The slots, with `function` applied to each probe."""
    return {
        number: dataclasses.replace(slot, probe=jax.tree.map(function, slot.probe))
        for number, slot in slots.items()
    }


def without_state(slots: Mapping[int, Slot]) -> dict[int, Slot]:
    probed = {number: slot for number, slot in slots.items() if slot.probe is not None}
    return {number: Slot(probe=slot.probe, watcher=slot.watcher) for number, slot in probed.items()}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def for_each(shards: int, layout: jax.NamedSharding, probe: Array) -> Array:
    """A copy of the probe for each shard, whose cotangents are pooled."""
    copies = jnp.broadcast_to(probe, (shards, *probe.shape))
    explicit = tuple(
        axis for axis in jax.tree.leaves(tuple(layout.spec)) if axis in layout.mesh.explicit_axes
    )
    return jax.reshard(copies, layout.update(spec=jax.P(explicit))) if explicit else copies


for_each.defvjp(
    lambda shards, layout, probe: (for_each(shards, layout, probe), None),
    lambda shards, layout, _, cotangent: (pooled(cotangent, (0,)),),
)


class Loan:
    """The slots of a custom function's products, for those of its forward or backward rule.

    A rule may have other scans than its function. Its products then get the first step's slot,
    and their notes are pooled into that step's.
    """

    def __init__(
        self,
        slots: Mapping[int, Slot],
        owners: Mapping[int, Site],
        sites: Sequence[Site],
        depth: int,
    ) -> None:
        self._given, self._depth = slots, depth
        numbers = {site: (site.origin or site).number for site in sites}
        self._owners = {site: owners[n] for site, n in numbers.items() if n in owners}
        self.slots = {site.number: self._lent(site, owner) for site, owner in self._owners.items()}

    def returned(self, notes: Notes) -> Notes:
        """The notes of the rule's products, under their owners' numbers."""
        found = blanks(self._given)
        for site, owner in self._owners.items():
            if site.number not in notes:
                continue
            note = notes[site.number]
            if site.loops != owner.loops:
                note = pooled(note, tuple(range(len(site.loops) - self._depth)))
                note = jnp.zeros_like(found[owner.number]).at[self._first_step(owner)].set(note)
            found[owner.number] = merged(found[owner.number], note)
        return found

    def _lent(self, site: Site, owner: Site) -> Slot:
        def fitted(probe: Array) -> Array:
            first = probe[self._first_step(owner)]
            return jnp.broadcast_to(first, (*site.loops[self._depth :], *first.shape))

        slot = self._given[owner.number]
        return slot if site.loops == owner.loops else jax.tree.map(fitted, slot)

    def _first_step(self, owner: Site) -> tuple[int, ...]:
        return (0,) * (len(owner.loops) - self._depth)
