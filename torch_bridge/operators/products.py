"""Matrix products, convolutions and attention.

A weight reaches `dot_general` or `conv_general_dilated` as it is, so that rules find it by name.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from torch_bridge.operators.layers import dropout
from torch_bridge.operators.table import Table, per_axis, widen

table = Table()
_CAUSAL_ROWS = 128


def _accumulator(x: Array) -> Any:
    return jnp.promote_types(x.dtype, "float32") if jnp.issubdtype(x.dtype, jnp.floating) else None


@table.rule("linear")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    contracted = ((x.ndim - 1,), (weight.ndim - 1,))
    y = lax.dot_general(x, weight, (contracted, ((), ())), preferred_element_type=_accumulator(x))
    return y if bias is None else y + bias


@table.rule("matmul", "mm.default", "bmm.default", "mv", "dot")
def _matmul(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, preferred_element_type=_accumulator(x))


@table.rule("addmm.default", "baddbmm.default", "addmv")
def _add_product(bias: Array, x: Array, y: Array, beta: float = 1, alpha: float = 1) -> Array:
    product = _matmul(x, y) if alpha == 1 else alpha * _matmul(x, y)
    # A term with a factor of 0 is not read, and may hold anything.
    product = jnp.zeros_like(product) if alpha == 0 else product
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


@table.rule("einsum")
def _einsum(equation: str, operands: Sequence[Array], path: Any = None) -> Array:
    return jnp.einsum(equation, *operands, preferred_element_type=_accumulator(operands[0]))


@table.rule("bilinear")
def _bilinear(x: Array, y: Array, weight: Array, bias: Array | None = None) -> Array:
    product = _einsum("...i,oij,...j->...o", [x, weight, y])
    return product if bias is None else product + bias


@table.rule("convolution")
def _convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Array:
    rank = weight.ndim - 2
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
    if padding == "same":
        pads = [(r // 2, r - r // 2) for r in reach]
    else:
        pads = [(p, p) for p in per_axis(0 if padding == "valid" else padding, rank)]
    batch = x if x.ndim == weight.ndim else x[None]
    if transposed:
        extras = per_axis(output_padding, rank)
        pads = [(r - p + e, r - p) for r, (p, _), e in zip(reach, pads, extras, strict=True)]
        y = _convolve_transposed(batch, weight, stride, pads, dilation, groups)
    else:
        y = lax.conv_general_dilated(
            batch, weight, stride, pads, rhs_dilation=dilation, feature_group_count=groups
        )
    if bias is not None:
        y = y + bias.reshape(-1, *(1,) * rank)
    return y if x.ndim == weight.ndim else y[0]


def _convolve_transposed(
    x: Array, weight: Array, stride: Any, pads: Any, dilation: Any, groups: int
) -> Array:
    spatial = tuple(range(2, x.ndim))
    if groups > 1:
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(0, 1)
        weight = grouped.reshape(len(grouped), -1, *weight.shape[2:])
    layout = lax.ConvDimensionNumbers((0, 1, *spatial), (1, 0, *spatial), (0, 1, *spatial))
    # Mirroring the input and the output equals mirroring the weight, which so stays as it is.
    y = lax.conv_general_dilated(
        jnp.flip(x, spatial), weight, (1,) * len(spatial), pads, stride, dilation, layout, groups
    )
    return jnp.flip(y, spatial)


@table.rule("conv1d", "conv2d", "conv3d")
def _convolve(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    return _convolution(x, weight, bias, stride, padding, dilation, False, 0, groups)


@table.rule("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _deconvolve(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Array:
    return _convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)


@table.rule("scaled_dot_product_attention")
def _attention(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array | None = None,
    dropout_rate: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key: Array | None,
) -> Array:
    if enable_gqa:
        keys, values = (jnp.repeat(x, queries.shape[-3] // x.shape[-3], -3) for x in (keys, values))
    scale = 1 / math.sqrt(queries.shape[-1] or 1) if scale is None else scale

    def attend(start: int, stop: int) -> Array:
        seen = stop if is_causal else None
        scores = _matmul(queries[..., start:stop, :], keys[..., :seen, :].swapaxes(-1, -2)) * scale
        if is_causal:
            scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool), start), scores, -jnp.inf)
        weights = dropout(_masked_softmax(scores, mask), dropout_rate, True, key=key)
        return _matmul(weights.astype(values.dtype), values[..., :seen, :])

    count = queries.shape[-2]
    if not is_causal or mask is not None or dropout_rate or count <= _CAUSAL_ROWS:
        return attend(0, count)
    # Bands of queries, each with only the keys that it may see, skip much of the masked half.
    rows = max(_CAUSAL_ROWS, math.ceil(count / 4))
    return jnp.concatenate([attend(start, start + rows) for start in range(0, count, rows)], -2)


def _masked_softmax(scores: Array, mask: Array | None) -> Array:
    if mask is None:
        return jax.nn.softmax(scores)
    bias = jnp.where(mask, 0.0, -jnp.inf) if mask.dtype == bool else widen(mask)
    # Torch gives zeros, not NaN, for a query that may see nothing.
    blind = jnp.all(jnp.atleast_1d(bias) == -jnp.inf, -1, keepdims=True)
    return jnp.where(blind, 0, jax.nn.softmax(scores + jnp.where(blind, 0, bias)))
