"""Sorting, searching, and order statistics with their positions.

Among ties, the gradient goes to the element whose position is returned.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_bridge.operators.casts import cast, common_dtype
from torch_bridge.operators.table import Rule, Table, lowest, on_scalars, widen

table = Table()


def _taken(x: Array, index: Array, dim: int, keepdim: bool = True) -> list[Array]:
    """The elements at `index` along `dim`, and `index`."""
    pair = [jnp.take_along_axis(x, index, dim), index]
    return pair if keepdim else [part.squeeze(dim) for part in pair]


def _extreme(find: Rule, x: Array, dim: int, keepdim: bool = False) -> list[Array]:
    return _taken(x, find(x, dim, keepdims=True), dim, keepdim)


table.rule("max.dim")(on_scalars(functools.partial(_extreme, jnp.argmax)))
table.rule("min.dim")(on_scalars(functools.partial(_extreme, jnp.argmin)))


def _running_extreme(accumulate: Rule, x: Array, dim: int) -> list[Array]:
    dim %= x.ndim
    seen = lax.stop_gradient(x.astype(jnp.int32) if x.dtype == bool else x)
    # The last element that equals the extreme so far holds it. A NaN beats every number.
    is_record = (seen == accumulate(seen, dim)) | jnp.isnan(seen)
    positions = lax.broadcasted_iota(jnp.int32, x.shape, dim)
    return _taken(x, lax.cummax(jnp.where(is_record, positions, 0), dim), dim)


table.rule("cummax")(on_scalars(functools.partial(_running_extreme, lax.cummax)))
table.rule("cummin")(on_scalars(functools.partial(_running_extreme, lax.cummin)))


@table.rule("sort")
@on_scalars
def _sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Array]:
    return _taken(x, jnp.argsort(x, dim, descending=descending), dim)


@table.rule("topk")
@on_scalars
def _top(x: Array, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    if not largest:
        return [lax.slice_in_dim(part, 0, k, axis=dim) for part in _sort(x, dim)]
    # XLA ranks a NaN by its sign bit, and torch above every number.
    keys = jnp.where(jnp.isnan(x), jnp.abs(widen(x)), widen(x))
    return _taken(x, lax.top_k(keys, k, axis=dim % x.ndim)[1], dim)


@table.rule("kthvalue")
@on_scalars
def _kth(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> list[Array]:
    return _taken(x, lax.slice_in_dim(jnp.argsort(x, dim), k - 1, k, axis=dim), dim, keepdim)


def _median(skips_nan: bool, x: Array, dim: int, keepdim: bool = False) -> list[Array]:
    """Of two middle elements, the lower. NaNs are sorted last."""
    count = (~jnp.isnan(x)).sum(dim, keepdims=True)
    rank = jnp.maximum(count - 1, 0) // 2
    if not skips_nan:
        rank = jnp.where(count < x.shape[dim], count, rank)
    return _taken(x, jnp.take_along_axis(jnp.argsort(x, dim), rank, dim), dim, keepdim)


def _median_of_all(skips_nan: bool, x: Array) -> Array:
    if x.size == 0:
        return cast(jnp.nan, x.dtype)
    middle = lax.stop_gradient(_median(skips_nan, x.reshape(-1), 0)[0])
    # With no position to return, ties share the gradient, as they do that of a maximum.
    is_tie = (x == middle) | (jnp.isnan(x) & jnp.isnan(middle))
    return jnp.where(is_tie, x, lowest(x.dtype)).max()


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    table.rule(f"{_name}.dim")(on_scalars(functools.partial(_median, _skips_nan)))
    table.rule(f"{_name}.default")(functools.partial(_median_of_all, _skips_nan))


@table.rule("searchsorted")
def _search(
    edges: Array,
    x: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    dtype = common_dtype(edges, x)
    edges = edges if sorter is None else jnp.take_along_axis(edges, sorter, -1)
    search: Rule = functools.partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    if edges.ndim > 1:  # Each row has its own edges.
        search = jnp.vectorize(search, signature="(n),(m)->(m)")
    return search(cast(edges, dtype), cast(x, dtype))


table.add(bucketize=lambda x, edges, **options: _search(edges, x, **options))
