"""Normalization, softmax and dropout."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge.operators.table import Result, Rule, Table, in_float32, on_scalars, widen

table = Table()


def _standardize(x: Array, axes: Any, eps: float) -> list[Array]:
    """The standardized values, their mean, and the reciprocal of their deviation."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    scale = lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)
    return [centred * scale, mean, scale]


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _per_channel(x: Array, *vectors: Array | None) -> list[Any]:
    return [None if v is None else v.reshape(-1, *(1,) * (x.ndim - 2)) for v in vectors]


@table.rule("native_layer_norm")
@in_float32
def _layer_norm(
    x: Array, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> list[Array]:
    y, *statistics = _standardize(x, tuple(range(-len(shape), 0)), eps)
    return [_affine(y, weight, bias), *map(lax.stop_gradient, statistics)]


table.add(layer_norm=lambda *args: _layer_norm(*args)[0])


@table.rule("rms_norm")
@in_float32
def _rms_norm(x: Array, shape: Sequence[int], weight: Any = None, eps: Any = None) -> Array:
    eps = jnp.finfo(x.dtype).eps if eps is None else eps
    power = jnp.square(x).mean(tuple(range(-len(shape), 0)), keepdims=True)
    return _affine(x * lax.rsqrt(power + eps), weight, None)


@in_float32
def _group_norm(
    x: Array, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> list[Array]:
    grouped = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    y, *statistics = _standardize(grouped, -1, eps)
    y = _affine(y.reshape(x.shape), *_per_channel(x, weight, bias))
    return [y, *(lax.stop_gradient(part[..., 0]) for part in statistics)]


@table.rule("native_group_norm")
def _native_group_norm(x: Array, weight: Any, bias: Any, *settings: Any) -> list[Array]:
    *_sizes, groups, eps = settings
    return _group_norm(x, groups, weight, bias, eps)


table.add(group_norm=lambda *args: _group_norm(*args)[0])


# Torch rewrites batch and instance norm as these three. Their second and third results serve only
# torch's own backward pass.
@table.rule("_native_batch_norm_legit_no_training")
@in_float32
def _frozen_batch_norm(
    x: Array, weight: Any, bias: Any, mean: Array, variance: Array, momentum: float, eps: float
) -> list[Any]:
    weight, bias, mean, variance = _per_channel(x, weight, bias, mean, variance)
    return [_affine((x - mean) * lax.rsqrt(variance + eps), weight, bias), None, None]


@table.rule("_native_batch_norm_legit.no_stats")
@in_float32
def _untracked_batch_norm(
    x: Array, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> list[Any]:
    y = _standardize(x, (0, *range(2, x.ndim)), eps)[0]
    return [_affine(y, *_per_channel(x, weight, bias)), None, None]


@table.rule("_native_batch_norm_legit_functional")
@in_float32
def _tracked_batch_norm(
    x: Array,
    weight: Any,
    bias: Any,
    mean: Array,
    variance: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Any]:
    if not training:
        return [*_frozen_batch_norm(x, weight, bias, mean, variance, momentum, eps), mean, variance]
    axes, seen = (0, *range(2, x.ndim)), lax.stop_gradient(x)
    return [
        *_untracked_batch_norm(x, weight, bias, training, momentum, eps),
        (1 - momentum) * mean + momentum * seen.mean(axes),
        (1 - momentum) * variance + momentum * seen.var(axes, ddof=1),
    ]


def _softmax(function: Rule) -> Rule:
    @on_scalars
    def rule(x: Array, dim: int, *_: Any, result: Result) -> Array:
        return function(widen(x.astype(result.dtype)), dim)

    return rule


table.rule("softmax", "_softmax")(_softmax(jax.nn.softmax))
table.rule("log_softmax", "_log_softmax")(_softmax(jax.nn.log_softmax))


def _required(key: Array | None) -> Array:
    if key is None:
        raise ValueError(
            "The module draws random numbers, as dropout does in training mode. Call module.eval() "
            "before converting it, or pass dropout_key=jax.random.key(seed) to the function."
        )
    return key


@table.rule("native_dropout")
def _dropout_and_mask(x: Array, rate: float, train: Any, *, key: Array | None) -> list[Array]:
    if train is False or rate == 0:
        return [x, jnp.ones(x.shape, bool)]
    kept = jax.random.bernoulli(_required(key), 1 - rate, x.shape)
    return [jnp.where(kept, x / ((1 - rate) or 1), 0), kept]


@table.rule("dropout")
def dropout(x: Array, rate: float, train: bool, *, key: Array | None) -> Array:
    return _dropout_and_mask(x, rate, train, key=key)[0] if train and rate else x


@table.rule("bernoulli")
def _bernoulli(x: Array, chance: Any = None, *, key: Array | None) -> Array:
    return jax.random.bernoulli(_required(key), widen(x if chance is None else chance), x.shape)


def _noise(draw: Rule) -> Rule:
    def rule(*_: Any, result: Result, key: Array | None, dtype: Any = None) -> Array:
        return draw(_required(key), result.shape, result.dtype)

    return rule


table.rule("rand", "rand_like")(_noise(jax.random.uniform))
table.rule("randn", "randn_like")(_noise(jax.random.normal))
