"""Slices, gathers and scatters. Where torch would raise on an index, a gather of floats is NaN."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge.operators.casts import cast
from torch_bridge.operators.table import Result, Table, lowest, on_scalars, widen

table = Table()


def _along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (dim % x.ndim) + (index,)


def _span(x: Array, dim: int, start: int | None, end: int | None, step: int) -> tuple[Any, ...]:
    return _along(x, dim, slice(*slice(start, end, step).indices(x.shape[dim])))


@table.rule("slice")
def _slice(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    return x[_span(x, dim, start, end, step)]


@table.rule("slice_scatter")
def _set_slice(
    x: Array, source: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    return x.at[_span(x, dim, start, end, step)].set(source.astype(x.dtype))


@table.rule("select")
def _select(x: Array, dim: int, index: int) -> Array:
    return x[_along(x, dim, index)]


@table.rule("select_scatter")
def _set_selected(x: Array, source: Array, dim: int, index: int) -> Array:
    return x.at[_along(x, dim, index)].set(source.astype(x.dtype))


def _advanced(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@table.rule("index", "_unsafe_index")
def _index(x: Array, indices: Sequence[Array | None]) -> Array:
    return x.at[_advanced(indices)].get(mode="fill")


@table.rule("index_put", "_unsafe_index_put")
def _put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    values = values.astype(x.dtype)
    *skipped, last = indices
    if last is not None and last.dtype == bool and all(index is None for index in skipped):
        # `x[mask] = value` has a fixed shape, as long as the value is the same for each hit.
        rest = x.ndim - len(skipped) - last.ndim
        if values.ndim > rest and values.shape[-rest - 1] != 1:
            raise ValueError("x[mask] = values has a shape that depends on data. Use torch.where.")
        mask = last.reshape(last.shape + (1,) * rest)
        return jnp.where(mask, x + values if accumulate else values, x)
    place = x.at[_advanced(indices)]
    return place.add(values) if accumulate else place.set(values)


@table.rule("index_select")
@on_scalars
def _index_select(x: Array, dim: int, index: Array) -> Array:
    return jnp.take(x, index.reshape(-1), dim)


@table.rule("embedding")
def _embedding(
    weight: Array, ids: Array, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Array:
    rows = jnp.take(weight, ids, 0)
    fixed = lax.stop_gradient(rows)
    if by_frequency and jnp.issubdtype(rows.dtype, jnp.inexact):
        counts = jnp.bincount(ids.reshape(-1), length=len(weight))
        # Zero in value, with a share of the gradient. An infinity would make it NaN.
        change = jnp.where(jnp.isfinite(fixed), widen(rows) - widen(fixed), 0)
        rows = fixed + change / counts[ids][..., None]
    return rows if padding < 0 else jnp.where((ids == padding)[..., None], fixed, rows)


@table.rule("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    weight: Array,
    ids: Array,
    offsets: Array,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    factors: Array | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
    *,
    result: Sequence[Result],
) -> list[Any]:
    """The sum, mean or maximum of each bag's rows. Only torch's backward needs the rest."""
    if by_frequency:
        raise ValueError("embedding_bag has no rule for scale_grad_by_freq=True. Turn it off.")
    count = result[0].shape[0]
    bag = jnp.searchsorted(offsets, jnp.arange(len(ids)), "right") - 1
    if padding is not None and padding >= 0:
        bag = jnp.where(ids == padding, count, bag)  # A bag beyond the last is dropped.
    rows = widen(jnp.take(weight, ids, 0))
    rows = rows if factors is None else rows * factors[:, None]
    sizes = jax.ops.segment_sum(jnp.ones_like(bag), bag, count)[:, None]
    if mode == 2:
        bags = jnp.where(sizes > 0, jax.ops.segment_max(rows, bag, count), 0)
    else:
        bags = jax.ops.segment_sum(rows, bag, count) / (jnp.maximum(sizes, 1) if mode == 1 else 1)
    return [bags, None, None, None]


def _coordinates(index: Array, dim: int) -> tuple[Array, ...]:
    """Each element's own place, but `index` along `dim`. Its other axes may be short."""
    index = jnp.atleast_1d(index)
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)


@table.rule("gather")
def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    return jnp.atleast_1d(x).at[_coordinates(index, dim)].get(mode="fill").reshape(index.shape)


@table.rule("scatter")
@on_scalars
def _scatter(x: Array, dim: int, index: Array, source: Any, reduce: str = "set") -> Array:
    source = cast(source, x.dtype)
    if source.ndim:
        source = source[tuple(map(slice, index.shape))]
    if x.dtype == bool:
        reduce = {"add": "max", "multiply": "min"}.get(reduce, reduce)
    return getattr(x.at[_coordinates(index, dim)], reduce)(source)


@table.rule("scatter_add")
def _scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scatter(x, dim, index, source, "add")


@table.rule("scatter_reduce")
def _scatter_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True
) -> Array:
    method = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    if not include_self:
        low = lowest(x.dtype)
        high = -low if jnp.issubdtype(x.dtype, jnp.inexact) else ~low
        neutral = {"add": 0, "multiply": 1, "max": low, "min": high}[method]
        x = _scatter(x, dim, index, neutral)
    total = _scatter(x, dim, index, source, method)
    if reduce != "mean":
        return total
    count = jnp.maximum(_scatter(jnp.full_like(x, include_self), dim, index, 1, "add"), 1)
    return total / count if jnp.issubdtype(x.dtype, jnp.inexact) else total // count


@table.rule("masked_scatter")
def _masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    mask = jnp.broadcast_to(mask, jnp.broadcast_shapes(x.shape, mask.shape))
    if source.size == 0:
        return jnp.broadcast_to(x, mask.shape)
    turn = jnp.cumsum(mask.reshape(-1)).reshape(mask.shape) - 1
    return jnp.where(mask, jnp.take(source.reshape(-1), turn), x)


@table.rule("one_hot")
def _one_hot(ids: Array, classes: int = -1) -> Array:
    return jax.nn.one_hot(ids, classes, dtype=ids.dtype)


@table.rule("repeat_interleave.self_int")
def _repeat_each(x: Array, count: int, dim: int | None = None, output_size: Any = None) -> Array:
    return jnp.repeat(x, count, dim)
