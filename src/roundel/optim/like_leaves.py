"""One function over many leaves, traced and compiled once for those that are alike."""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.arrays.backends import cpu
from roundel.optim.stacking import Axes, by_layer

# For fewer, the loop takes longer to compile than the copies.
_LEAST_IN_A_LOOP = 6


def map_leaves(
    function: Callable[..., Any],
    settings: Sequence[Hashable | None],
    leaves: Sequence[Any],
    *tables: Array,
    stacked: Sequence[Axes] | None = None,
) -> list[Any]:
    """`function(setting, leaf, *rows)` for each leaf, or None where the setting is None.

    A leaf is any pytree, and each table of keys has a row for each leaf. Where `stacked` gives a
    leaf axes, `function` is called for each layer along them.

    A CPU's compiler spends about as long on each copy of a function as on the first. So there,
    small leaves that are alike are stacked, and go through one loop.
    """
    groups = collections.defaultdict(list)
    for index, (setting, leaf) in enumerate(zip(settings, leaves, strict=True)):
        if setting is not None:
            arrays, structure = jax.tree.flatten(leaf)
            axes = stacked[index] if stacked else ()
            groups[setting, axes, structure, *map(jax.typeof, arrays)].append(index)
    results: list[Any] = [None] * len(leaves)
    for (setting, axes, *_), indices in groups.items():
        one = functools.partial(by_layer, functools.partial(function, setting), axes)
        members = [leaves[i] for i in indices]
        if _suits_a_loop(members):
            joined = jax.tree.map(lambda *xs: jnp.stack(xs), *members)
            rows = [table[np.array(indices)] for table in tables]
            joined = jax.lax.map(lambda arguments, one=one: one(*arguments), (joined, *rows))
            found = [cpu.row(joined, number) for number in range(len(members))]
        else:
            found = [one(leaves[i], *cpu.row(tables, i)) for i in indices]
        for index, result in zip(indices, found, strict=True):
            results[index] = result
    return results


def _suits_a_loop(members: Sequence[Any]) -> bool:
    """Stacking copies its arrays, which only small ones can afford."""

    def suits(x: Array) -> bool:
        return isinstance(x, jax.core.Tracer) and cpu.is_uncut(x) and x.size < cpu.WORTH_A_KERNEL

    enough = len(members) >= _LEAST_IN_A_LOOP
    return enough and cpu.is_chosen() and all(map(suits, jax.tree.leaves(members[0])))
