"""Running a site that has experts, as one site with a plain dot for each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from roundel.arrays.sharding import compiler_sharded
from roundel.ops import ragged
from roundel.ops.bilinear import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from roundel.ops.slots import Slot
from roundel.rewrite.tallies import Tally, pooled

if TYPE_CHECKING:
    from roundel.rewrite.sites import Site

Result: TypeAlias = Array | tuple[Array, Array]
"""A product's result; with its note, if it is watched."""
SiteProduct: TypeAlias = Callable[["Site", Array, Array, Array | None, Slot | None], Result]
"""(site, lhs, rhs, key, slot) -> result."""


def each_expert(
    product: SiteProduct, site: "Site", lhs: Array, rhs: Array, key: Array | None, slot: Slot | None
) -> Result:
    """`product` for each expert's dot. Experts have their own state, and share their tallies."""
    if (split := site.split) is None:
        return product(site, lhs, rhs, key, slot)
    like = site.result
    is_watched = slot is not None and slot.watcher is not None

    def one(lhs: Array, rhs: Array, key: Array | None, slot: Slot) -> tuple[Array, Array | None]:
        result = product(site_of_one(site, lhs, rhs), lhs, rhs, key, slot)
        return result if isinstance(result, tuple) else (result, None)

    def whole(lhs: Array, rhs: Array, key: Array, slot: Slot, sizes: Array | None) -> Result:
        if is_watched:
            weights = _count_weights(site, lhs, sizes)
            slot = dataclasses.replace(slot, probe=_for_each(site.experts, slot.probe, weights))
        result, notes = split.run(one, lhs, rhs, key, slot, sizes)
        result = result.astype(like.dtype)
        return (result, _pooled(notes, weights)) if is_watched else result

    shardings = (like.sharding, like.sharding.update(spec=jax.P())) if is_watched else like.sharding
    return compiler_sharded(whole, shardings)(lhs, rhs, key, slot, site.group_sizes)


def site_of_one(
    site: "Site", lhs: Array | jax.ShapeDtypeStruct, rhs: Array | jax.ShapeDtypeStruct
) -> "Site":
    """The site of one expert's dot on such operands."""
    assert site.split is not None
    dtype = site.result.dtype
    dot = functools.partial(
        lax.dot_general,
        dimension_numbers=site.split.numbers_of_one,
        precision=site.eqn.params["precision"],
        preferred_element_type=jnp.float32 if site.split.sums_experts else dtype,
    )
    eqn = jax.make_jaxpr(dot)(lhs, rhs).eqns[-1]
    return dataclasses.replace(site, eqn=eqn, split=None, group_sizes=None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _for_each(experts: tuple[int, ...], probe: Array, weights: Array) -> Array:
    """A probe for each expert. JAX would add up their cotangents, which is wrong for a maximum."""
    return jnp.broadcast_to(probe, (*experts, *probe.shape))


_for_each.defvjp(
    lambda experts, probe, weights: (_for_each(experts, probe, weights), weights),
    lambda experts, weights, cotangent: (_pooled(cotangent, weights), None),
)


def _pooled(tallies: Array, weights: Array) -> Array:
    total = Tally.of(pooled(tallies, tuple(range(tallies.ndim - 3))))
    counts = {name: getattr(total, name) * weights for name in ("size", "compared", "bounded")}
    return jnp.stack(total._replace(**counts), -1)


def _count_weights(site: "Site", lhs: Array, sizes: Array | None) -> Array:
    """For each array of each pass, the share of its values that are no window's padding."""
    assert site.split is not None
    if site.split.ragged is None or sizes is None:
        return jnp.ones((3, 3))
    filled = ragged.filled_share(sizes, lhs.shape[site.split.lhs.index(site.split.ragged)])
    input, weight, output = (axis is not None for axis in (site.origin or site).token_axes)
    has_tokens = np.zeros((3, 3), bool)
    has_tokens[FORWARD] = input, weight, output
    has_tokens[INPUT_GRAD] = output, weight, input
    has_tokens[WEIGHT_GRAD] = output, input, weight
    return jnp.where(has_tokens, filled, 1)
