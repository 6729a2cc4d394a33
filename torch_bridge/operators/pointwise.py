"""Arithmetic, comparisons and activations, with torch's gradients at their corners."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from torch_bridge.operators.table import Table, in_float32, widen

table = Table()

_SAME_IN_NUMPY = """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    copysign cos cosh exp expm1 floor floor_divide fmod hypot isfinite isinf isnan log log10
    log1p logaddexp logical_and logical_not logical_or logical_xor maximum minimum reciprocal
    remainder sign sin sinh sqrt square tan tanh trunc
"""
table.add(**{name: in_float32(getattr(jnp, name)) for name in _SAME_IN_NUMPY.split()})
table.add(**{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg")})
table.add(
    __and__=operator.and_,
    __or__=operator.or_,
    __xor__=operator.xor,
    __lshift__=operator.lshift,
    __rshift__=operator.rshift,
    erf=in_float32(special.erf),
    erfc=in_float32(special.erfc),
    erfinv=in_float32(special.erfinv),
    exp2=in_float32(lambda x: jnp.power(2.0, x)),  # jnp.exp2 is inexact at whole numbers.
    lgamma=in_float32(special.gammaln),
    log_sigmoid=in_float32(jax.nn.log_sigmoid),
    masked_fill=lambda x, mask, value: jnp.where(mask, value, x),
    mish=in_float32(jax.nn.mish),
    mul=in_float32(operator.mul),
    relu=jax.nn.relu,
    relu6=jax.nn.relu6,
    rsqrt=in_float32(lambda x: lax.rsqrt(x * 1.0)),
    sigmoid=in_float32(lambda x: jax.nn.sigmoid(x * 1.0)),
    silu=in_float32(jax.nn.silu),
)
table.rule("max.other")(jnp.maximum)
table.rule("min.other")(jnp.minimum)
table.rule("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")(jnp.where)


@table.rule("add")
@in_float32
def _add(x: Any, y: Any, alpha: float = 1) -> Array:
    return x + (y if alpha == 1 else alpha * y)


@table.rule("sub")
@in_float32
def _subtract(x: Any, y: Any, alpha: float = 1) -> Array:
    return x - (y if alpha == 1 else alpha * y)


@table.rule("rsub")
def _subtract_from(x: Any, y: Any, alpha: float = 1) -> Array:
    return _subtract(y, x, alpha)


@table.rule("div")
@in_float32
def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return x // y
    if jnp.issubdtype(jnp.result_type(x, y), jnp.integer):
        return (x - jnp.fmod(x, y)) // y
    return jnp.trunc(x / y)


@table.rule("pow")
@in_float32
def _power(x: Any, y: Any) -> Array:
    # A whole exponent becomes exact multiplications.
    return jnp.power(x, int(y) if isinstance(y, float) and y in (2, 3) else y)


@table.rule("log2")
@in_float32
def _log2(x: Array) -> Array:
    # jnp.log2 is inexact at powers of two, and a floor then turns that into a factor of two.
    y, (mantissa, exponent) = jnp.log2(x), jnp.frexp(x * 1.0)
    return y + lax.stop_gradient(jnp.where(mantissa == 0.5, exponent - 1 - y, 0))


@table.rule("abs")
def _absolute(x: Array) -> Array:
    return jnp.where(x == 0, 0, jnp.abs(x))  # Torch's gradient at zero is 0, and JAX's 1.


@table.rule("round")
def _round(x: Array, decimals: int = 0) -> Array:
    return jnp.round(widen(x), decimals)


@table.rule("clamp", "clip", "clamp_min")
def _clamp(x: Array, low: Any = None, high: Any = None) -> Array:
    # Torch passes the whole gradient at a bound, and jnp.clip half of it.
    x = x if low is None else jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


table.add(clamp_max=lambda x, high: _clamp(x, None, high))


@table.rule("hardtanh")
def _hardtanh(x: Array, low: float = -1, high: float = 1) -> Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


table.add(
    hardsigmoid=in_float32(lambda x: _hardtanh(x + 3, 0, 6) / 6),
    hardswish=in_float32(lambda x: x * _hardtanh(x + 3, 0, 6) / 6),
)


@table.rule("leaky_relu")
@in_float32
def _leaky_relu(x: Array, slope: float = 0.01) -> Array:
    return jnp.where(x > 0, x, slope * x)


@table.rule("elu")
@in_float32
def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    negative = alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x))
    return scale * jnp.where(x > 0, x, negative)


@table.rule("gelu")
@in_float32
def _gelu(x: Array, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


@table.rule("softplus")
@in_float32
def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)
