"""Sums, extremes and norms."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge.operators.casts import cast
from torch_bridge.operators.table import Result, Rule, Table, in_float32, on_scalars, widen

table = Table()


def _axes(x: Array, dims: Any) -> Any:
    """Torch spells "every axis" as None or as an empty list, and lets a scalar have an axis 0."""
    if dims is None or x.ndim == 0:
        return None
    return dims if isinstance(dims, int) else tuple(dims) or None


def _reduction(reduce: Callable[..., Array]) -> Rule:
    def rule(
        x: Array, dims: Any = None, keepdim: bool = False, *, result: Result, dtype: Any = None
    ) -> Array:
        x = x if dtype is None else cast(x, result.dtype)
        return reduce(widen(x), axis=_axes(x, dims)).reshape(result.shape)

    return rule


for _name in ("amax", "amin", "argmax", "argmin", "mean", "prod", "sum"):
    table.rule(_name)(_reduction(getattr(jnp, _name)))
table.rule("max.default")(_reduction(jnp.max))
table.rule("min.default")(_reduction(jnp.min))
table.rule("logsumexp")(_reduction(jax.nn.logsumexp))


def _logical(reduce: Callable[..., Array]) -> Rule:
    def rule(x: Array, dims: Any = None, keepdim: bool = False, *, result: Result) -> Array:
        axes = () if dims == [] else _axes(x, dims)  # For these two, an empty list is no axis.
        return reduce(cast(x, bool), axis=axes).reshape(result.shape)

    return rule


table.add(all=_logical(jnp.all), any=_logical(jnp.any))


@table.rule("var.correction")
@in_float32
def _variance(x: Array, dims: Any = None, correction: Any = None, keepdim: bool = False) -> Array:
    correction = 1 if correction is None else correction
    axes = _axes(x, dims)
    if correction >= jnp.size(x, axes):  # Torch divides by zero, where JAX gives NaN.
        return jnp.var(x, axes, keepdims=keepdim) * jnp.inf
    return jnp.var(x, axes, ddof=correction, keepdims=keepdim)


@table.rule("var_mean.correction")
def _variance_and_mean(
    x: Array, dims: Any = None, correction: Any = None, keepdim: bool = False
) -> list[Array]:
    mean = jnp.mean(widen(x), _axes(x, dims), keepdims=keepdim)
    return [_variance(x, dims, correction, keepdim), mean]


def _root(total: Array, order: float) -> Array:
    # Torch's gradient at zero is 0, where the root's own is infinite.
    safe = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, jnp.sqrt(safe) if order == 2 else safe ** (1 / order))


table.rule("std.correction")(lambda *args, **kwargs: _root(_variance(*args, **kwargs), 2))


@table.rule("linalg_vector_norm")
@in_float32
def _norm(
    x: Array, order: Any = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    if order <= 0 or order == float("inf"):
        return jnp.linalg.vector_norm(x, ord=order, axis=_axes(x, dims), keepdims=keepdim)
    size = jnp.where(x == 0, 0, jnp.abs(x))
    return _root(jnp.sum(size**order, _axes(x, dims), keepdims=keepdim), order)


@table.rule("cdist")
def _distances(x: Array, y: Array, order: float = 2, mode: Any = None) -> Array:
    return _norm(x[..., :, None, :] - y[..., None, :, :], order, -1)


@table.rule("_weight_norm")
@in_float32
def _weight_norm(direction: Array, size: Array, dim: int = 0) -> Array:
    kept = None if dim == -1 else dim % direction.ndim  # To torch, -1 means one norm for all.
    others = [axis for axis in range(direction.ndim) if axis != kept]
    return direction * (size / _norm(direction, 2, others, keepdim=True))


def _cumulative(accumulate: Callable[[Array, int], Array]) -> Rule:
    @on_scalars
    def rule(x: Array, dim: int, *, result: Result, dtype: Any = None) -> Array:
        return accumulate(widen(cast(x, result.dtype)), dim % x.ndim)

    return rule


table.add(
    cumsum=_cumulative(jnp.cumsum),
    cumprod=_cumulative(jnp.cumprod),
    logcumsumexp=_cumulative(lax.cumlogsumexp),
)
