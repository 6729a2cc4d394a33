"""Getting tallies out of loops, shards and custom rules.

A watched product returns its forward pass's tallies as a note, which has the shape of its probe.
Those of its backward passes are the probe's cotangent.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

from roundel.ops.product import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from roundel.ops.slots import Slot
from roundel.rewrite.sites import Site
from roundel.rewrite.tallies import merged, pooled, tally

LEFT, RIGHT, RESULT = range(3)
"""The places in a pass's row of a probe."""
Notes: TypeAlias = dict[int, Array]
"""By the site's number, with the leading axes `site.loops`."""


def can_watch(site: Site) -> bool:
    return site.obstacle is None and not site.is_integer


def blank(site: Site, *shape: int) -> Array:
    """A site's probe. Inside a `shard_map` of the caller's, each shard has its own."""
    zeros = jnp.zeros((*site.loops, *shape), jnp.float32)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return jax.lax.pcast(zeros, manual, to="varying") if manual else zeros


def pooled_axes(site: Site) -> tuple[int, ...]:
    """The leading axes of a site's probe that are not layers, such as time or microbatches."""
    return tuple(axis for axis in range(len(site.loops)) if axis not in site.layer_loops)


def by_layer(site: Site, tallies: Array) -> Array:
    """A site's tallies, with the leading axes `site.layers`."""
    if site.is_mark:  # It has a value and a cotangent, and its weight is only a stand-in.
        own = (..., slice(WEIGHT_GRAD), LEFT, slice(None))
        tallies = jnp.zeros_like(tallies).at[own].set(tallies[own])
    return pooled(tallies, pooled_axes(site))


def blank_like(slot: Slot) -> Array:
    assert slot.probe is not None
    return jnp.zeros_like(slot.probe)


def blanks(slots: Mapping[int, Slot]) -> Notes:
    """The notes of watched products that have not run."""
    return {number: blank_like(slot) for number, slot in slots.items() if slot.watcher}


def mapped(function: Callable[[Array], Array], slots: Mapping[int, Slot]) -> dict[int, Slot]:
    """The slots, with `function` applied to each probe."""
    return {
        number: dataclasses.replace(slot, probe=jax.tree.map(function, slot.probe))
        for number, slot in slots.items()
    }


def without_state(slots: Mapping[int, Slot]) -> dict[int, Slot]:
    probed = {number: slot for number, slot in slots.items() if slot.probe is not None}
    return {number: Slot(probe=slot.probe, watcher=slot.watcher) for number, slot in probed.items()}


def in_float(site: Site, lhs: Array, rhs: Array, slot: Slot | None) -> Any:
    """The product as the function wrote it, with each array's range if anyone watches."""
    if slot is None or slot.watcher is None:
        return site.plain(lhs, rhs)
    bare = Slot(probe=slot.probe, watcher=slot.watcher)
    if site.stage == FORWARD:
        sides = zip((lhs, rhs), site.ordered((INPUT_GRAD, WEIGHT_GRAD)), strict=True)
        result = site.plain(*(_tapped(stage, RESULT, x, bare) for x, stage in sides))
        result = _tapped(INPUT_GRAD, LEFT, result, bare)
    else:
        result = site.plain(lhs, rhs)
    vectors = [tally(x) for x in (*site.ordered((lhs, rhs)), result)]
    return result, restaged(site, blank_like(slot).at[FORWARD].set(jnp.stack(vectors)))


def restaged(site: Site, note: Array) -> Array:
    """The note of a product that ran as a forward pass, under the pass that it stands for."""
    if site.stage == FORWARD:
        return note
    input, weight, result = note[FORWARD]
    operands = (weight, input) if site.cotangent_side == site.weight_side else (input, weight)
    return jnp.zeros_like(note).at[site.stage].set(jnp.stack([*operands, result]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tapped(stage: int, place: int, x: Array, slot: Slot) -> Array:
    """`x`, whose cotangent's range goes to that place of the probe."""
    return x


def _tally_cotangent(stage: int, place: int, slot: Slot, cotangent: Array) -> tuple[Array, Slot]:
    row: list[Array | None] = [None] * 3
    if cotangent.dtype != jax.dtypes.float0:
        row[place] = tally(cotangent)
    return cotangent, dataclasses.replace(slot, probe=slot.filled({stage: row}))


_tapped.defvjp(lambda stage, place, x, slot: (x, slot), _tally_cotangent)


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
