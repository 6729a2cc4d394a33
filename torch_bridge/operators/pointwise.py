"""Arithmetic, comparisons and activations, with torch's gradients at their corners."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from torch_bridge.operators.casts import cast, common_dtype
from torch_bridge.operators.table import Result, Rule, Table, in_float32, widen

table = Table()


def _binary(function: Rule, exact_scalars: bool = False) -> Rule:
    """A rule that first gives both operands the dtype that torch computes in.

    Half precision is then widened to float32. With `exact_scalars`, as in torch's arithmetic, a
    scalar goes there directly.
    """

    def rule(x: Any, y: Any, *args: Any, result: Result, **kwargs: Any) -> Array:
        dtype = common_dtype(x, y) if result.dtype == bool else result.dtype
        wide = jnp.promote_types(dtype, "float32") if jnp.issubdtype(dtype, jnp.floating) else dtype
        x, y = (
            cast(v if exact_scalars and jnp.ndim(v) == 0 else cast(v, dtype), wide) for v in (x, y)
        )
        return function(x, y, *args, **kwargs)

    return rule


_arithmetic = functools.partial(_binary, exact_scalars=True)
_UNARY_IN_NUMPY = """
    acos acosh asin asinh atan atanh bitwise_not ceil cos cosh exp expm1 floor imag isfinite
    isinf isnan log log10 log1p logical_not real reciprocal signbit sin sinh sqrt square tan tanh
    trunc
"""
_BINARY_IN_NUMPY = """
    atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign fmax
    fmin fmod hypot logaddexp logical_and logical_or logical_xor maximum minimum remainder
"""
table.add(**{name: in_float32(getattr(jnp, name)) for name in _UNARY_IN_NUMPY.split()})
table.add(**{name: _binary(getattr(jnp, name)) for name in _BINARY_IN_NUMPY.split()})
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__", "__xor__"):
    table.rule(_name)(_binary(getattr(operator, _name)))
table.add(
    __lshift__=_binary(jnp.left_shift),
    __rshift__=_binary(jnp.right_shift),
    _conj=jnp.conj,
    angle=lambda x: jnp.angle(x if jnp.iscomplexobj(x) else jnp.where(x == 0, 0, x)),
    erf=in_float32(special.erf),
    erfc=in_float32(special.erfc),
    erfinv=in_float32(special.erfinv),
    exp2=in_float32(lambda x: jnp.power(2.0, x)),  # jnp.exp2 is inexact at whole numbers.
    floor_divide=_arithmetic(jnp.floor_divide),
    lgamma=in_float32(special.gammaln),
    log_sigmoid=in_float32(jax.nn.log_sigmoid),
    masked_fill=lambda x, mask, value: jnp.where(mask, cast(value, x.dtype), x),
    mish=in_float32(jax.nn.mish),
    mul=_arithmetic(operator.mul),
    neg=operator.neg,
    relu=jax.nn.relu,
    relu6=jax.nn.relu6,
    rsqrt=in_float32(lambda x: lax.rsqrt(x * 1.0)),
    sigmoid=in_float32(lambda x: jax.nn.sigmoid(x * 1.0)),
    silu=in_float32(jax.nn.silu),
)
table.rule("max.other")(_binary(jnp.maximum))
table.rule("min.other")(_binary(jnp.minimum))


@table.rule("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def _where(condition: Array, x: Any, y: Any, *, result: Result) -> Array:
    return jnp.where(condition, cast(x, result.dtype), cast(y, result.dtype))


@table.rule("add")
@_arithmetic
def _add(x: Any, y: Any, alpha: float = 1) -> Array:
    return x + (y if alpha == 1 else cast(alpha, y.dtype) * y)


def _subtract(x: Any, y: Any, alpha: float = 1) -> Array:
    return x - (y if alpha == 1 else cast(alpha, y.dtype) * y)


table.add(
    sub=_arithmetic(_subtract), rsub=_arithmetic(lambda x, y, alpha=1: _subtract(y, x, alpha))
)


@table.rule("div")
@_arithmetic
def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return x // y
    if jnp.issubdtype(x.dtype, jnp.integer):
        return (x - jnp.fmod(x, y)) // y
    return jnp.trunc(x / y)


@table.rule("pow")
def _power(x: Any, y: Any, *, result: Result) -> Array:
    if isinstance(y, int | float):
        base = widen(cast(x, result.dtype))
        if y in (0.5, -0.5):  # Torch takes the root, which differs at minus infinity.
            return jnp.sqrt(base) if y > 0 else lax.rsqrt(base)
        is_whole = isinstance(y, int) or y in (2, 3)
        return jnp.power(base, int(y) if is_whole else y)  # That is exact multiplications.
    is_integer = jnp.issubdtype(result.dtype, jnp.integer)
    return _arithmetic(_integer_power if is_integer else jnp.power)(x, y, result=result)


def _integer_power(base: Array, exponent: Array) -> Array:
    """By squaring. `jnp.power` reads only six bits of the exponent, and not its sign."""
    power, square = jnp.ones_like(base), base
    for bit in range(8 * exponent.dtype.itemsize):
        power = jnp.where((exponent >> bit) & 1, power * square, power)
        square = square * square
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, power)


@table.rule("sign")
def _sign(x: Array) -> Array:
    return x if x.dtype == bool else jnp.where(jnp.isnan(x), 0, jnp.sign(x))


@table.rule("xlogy")
@_binary
def _x_log_y(x: Array, y: Array) -> Array:
    return jnp.where(jnp.isnan(y), y, special.xlogy(x, y))


@table.rule("log2")
@in_float32
def _log2(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return jnp.log2(x)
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
def _clamp(x: Array, low: Any = None, high: Any = None, *, result: Result) -> Array:
    # Torch passes the whole gradient at a bound, and jnp.clip half of it.
    x = cast(x, result.dtype)
    for bound, is_beyond in ((low, operator.lt), (high, operator.gt)):
        if bound is not None:
            bound = cast(bound, result.dtype)
            x = jnp.where(is_beyond(x, bound) | jnp.isnan(bound), bound, x)
    return x


table.add(clamp_max=lambda x, high, *, result: _clamp(x, None, high, result=result))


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
