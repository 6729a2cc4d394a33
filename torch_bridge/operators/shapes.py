"""Views, joins, splits and new tensors."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_bridge.operators.casts import cast
from torch_bridge.operators.table import Result, Table, on_scalars

table = Table()


@table.rule(
    *("view.default", "_unsafe_view", "reshape", "view_as", "reshape_as"),
    *("flatten", "unflatten", "squeeze", "unsqueeze"),
)
def _reshape(x: Array, *_: Any, result: Result) -> Array:
    return x.reshape(result.shape)


@table.rule("expand", "expand_as", "broadcast_to")
def _expand(x: Array, *_: Any, result: Result, implicit: bool = False) -> Array:
    return jnp.broadcast_to(x, result.shape)


@table.rule("as_strided")
def _strided(
    x: Array,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: Any = None,
    *,
    traced: torch.Tensor,
) -> Array:
    """Strides count places in torch's memory, so find which element of `x` lay at each."""
    wanted = _places(shape, strides, traced.storage_offset() if offset is None else offset)
    held = _places(traced.shape, traced.stride(), traced.storage_offset()).reshape(-1)
    element = np.full(max(wanted.max(initial=0), held.max(initial=0)) + 1, -1)
    element[held] = np.arange(len(held))
    if (element[wanted] < 0).any():
        raise ValueError(
            "as_strided reads beyond the view that it is given. Give it the whole tensor."
        )
    return x.reshape(-1)[element[wanted]]


def _places(shape: Sequence[int], strides: Sequence[int], offset: Any) -> np.ndarray:
    steps = (index * n for index, n in zip(np.indices(shape, sparse=True), strides, strict=True))
    return np.asarray(sum(steps, offset))


@table.rule("alias", "clone", "contiguous", "lift_fresh_copy", "resolve_conj")
def _same(x: Array, *_: Any, **__: Any) -> Array:
    return x


@table.rule("_assert_tensor_metadata", "_assert_async")
def _check(*_: Any, **__: Any) -> None:
    """Checks give no value, so they are never run."""


@table.rule("copy", "fill", "full_like", "full")
def _fill(_: Any, value: Any, *__: Any, result: Result, dtype: Any = None) -> Array:
    return jnp.broadcast_to(cast(value, result.dtype), result.shape)


@table.rule("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty")
@table.rule("empty_strided", "empty_permuted")
def _zeros(*_: Any, result: Result, dtype: Any = None) -> Array:
    return jnp.zeros(result.shape, result.dtype)


@table.rule("ones", "ones_like", "new_ones")
def _ones(*_: Any, result: Result, dtype: Any = None) -> Array:
    return jnp.ones(result.shape, result.dtype)


@table.rule("arange")
def _arange(*bounds: float, result: Result, dtype: Any = None) -> np.ndarray:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    return start + step * np.arange(result.shape[0])


@table.rule("cat", "concat", "concatenate")
def _concatenate(arrays: Sequence[Array], dim: int = 0) -> Array:
    # Torch lets an empty vector join tensors of any rank.
    return jnp.concatenate([x for x in arrays if x.shape != (0,)] or arrays, dim)


@table.rule("split", "split_with_sizes", "chunk")
def _split(x: Array, _: Any, dim: int = 0, *, result: Sequence[Result]) -> list[Array]:
    ends = list(itertools.accumulate(part.shape[dim] for part in result))
    return [lax.slice_in_dim(x, a, b, axis=dim) for a, b in itertools.pairwise([0, *ends])]


@table.rule("unfold")
def _unfold(x: Array, dim: int, size: int, step: int) -> Array:
    if x.ndim == 0:
        return x[None][:size]
    dim %= x.ndim
    starts = np.arange(0, x.shape[dim] - size + 1, step)
    return jnp.moveaxis(jnp.take(x, starts[:, None] + np.arange(size), dim), dim + 1, -1)


@table.rule("view_as_complex")
def _as_complex(x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


table.add(
    complex=lax.complex,
    detach=lax.stop_gradient,
    diagonal=lambda x, offset=0, first=0, second=1: jnp.diagonal(x, offset, first, second),
    diff=lambda x, n=1, dim=-1, before=None, after=None: jnp.diff(x, n, dim, before, after),
    flip=on_scalars(lambda x, dims: jnp.flip(x, tuple(dims))),
    new_full=lambda x, size, value, *, result, dtype=None: _fill(x, value, result=result),
    permute=lambda x, dims: jnp.transpose(x, dims),
    polar=lambda size, angle: lax.complex(size * jnp.cos(angle), size * jnp.sin(angle)),
    repeat=lambda x, counts: jnp.tile(x, tuple(counts)),
    roll=lambda x, shifts, dims=(): jnp.roll(x, tuple(shifts), tuple(dims) or None),
    scalar_tensor=lambda value, *, result, dtype=None: _fill(None, value, result=result),
    stack=lambda arrays, dim=0: jnp.stack(arrays, dim),
    t=jnp.transpose,
    transpose=lambda x, first, second: jnp.swapaxes(x, first, second) if x.ndim else x,
    tril=lambda x, diagonal=0: jnp.tril(x, diagonal),
    triu=lambda x, diagonal=0: jnp.triu(x, diagonal),
    unbind=lambda x, dim=0: jnp.unstack(x, axis=dim),
    view_as_real=lambda x: jnp.stack([x.real, x.imag], -1),
)
