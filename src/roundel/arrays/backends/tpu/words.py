"""Elementwise operations inside a kernel, where every number is held in a 32-bit word."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import Array

from roundel.formats.elements import NAMED_FLOATS

_HALF, _HALF_NAN = NAMED_FLOATS["float16"], 0x7E00
_WIDE = {"float32", "int32", "uint32", "bool"}
_WORDS = {name: name for name in _WIDE} | {"bfloat16": "float32", "float16": "float32"}
_WORDS |= dict.fromkeys(("int8", "uint8", "int16", "uint16"), "int32")

UNCHANGED = {"optimization_barrier", "stop_gradient", "pvary", "copy", "copy_p"}
_LOGIC = {"and", "or", "xor", "not", "eq", "ne", "select_n"}
_ANY_NUMBER = _LOGIC | {"add", "sub", "mul", "lt", "le", "gt", "ge", "bitcast_convert_type"}
_SHIFTS = {"shift_left", "shift_right_logical", "shift_right_arithmetic"}
_SIGNED = {"max", "min", "neg", "abs"}
_FLOAT = {"div", "sqrt", "rsqrt", "square", "integer_pow", "sign", "is_finite"}
_OPERATIONS = {
    "bool": _LOGIC,
    "uint32": _ANY_NUMBER | _SHIFTS,
    "int32": _ANY_NUMBER | _SHIFTS | _SIGNED,
    "float32": _ANY_NUMBER | _SIGNED | _FLOAT | {"round", "floor", "ceil"},
}


def takes(eqn: core.JaxprEqn) -> bool:
    """Whether a kernel can do this equation. Any other is left to XLA."""
    name, avals = eqn.primitive.name, [x.aval for x in (*eqn.invars, *eqn.outvars)]
    dtypes = [str(getattr(aval, "dtype", None)) for aval in avals]
    if len(eqn.outvars) != 1 or not set(dtypes) <= _WORDS.keys():
        return False
    if name in UNCHANGED:
        return True
    if name == "convert_element_type":
        return {_WORDS[dtype] for dtype in dtypes} != {"uint32", "float32"}
    if name == "select_n" and (dtypes[0] != "bool" or len(eqn.invars) != 3):
        return False
    return set(dtypes) <= _WIDE and name in _OPERATIONS[dtypes[len(eqn.invars) - 1]]


def word(dtype: Any) -> np.dtype:
    return np.dtype(_WORDS[str(np.dtype(dtype))])


def apply(primitive: core.Primitive, params: dict[str, Any], *operands: Array) -> Array:
    name, last = primitive.name, operands[-1]
    if name in UNCHANGED:
        return last
    if name == "convert_element_type":
        return _converted(last, params["new_dtype"])
    if name == "sign":  # Pallas's own rule asks the device for its generation.
        return jnp.where(last > 0, 1.0, jnp.where(last < 0, -1.0, last))
    # Mosaic can combine masks, but not compare or select them.
    if last.dtype == bool and name == "select_n":
        return (operands[0] & last) | (~operands[0] & operands[1])
    if last.dtype == bool and name in ("eq", "ne"):
        return operands[0] ^ last if name == "ne" else ~(operands[0] ^ last)
    return primitive.bind(*operands, **params)


def _converted(x: Array, dtype: Any) -> Array:
    """The word that holds `x.astype(dtype)`."""
    if dtype == jnp.float16:
        rounded = _HALF.round(x.astype(jnp.float32), jnp.round)
        return jnp.where(jnp.abs(rounded) > _HALF.max, rounded * jnp.inf, rounded)
    if x.dtype == jnp.float32 and word(dtype) == jnp.int32 and dtype != jnp.int32:
        x = jnp.clip(x, jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return x.astype(word(dtype)).astype(dtype).astype(word(dtype))


def in_memory(dtype: Any) -> np.dtype:
    """The dtype in which a kernel reads and writes. It can take neither float16 nor a mask."""
    return np.dtype({"float16": "uint16", "bool": "int8"}.get(str(np.dtype(dtype)), dtype))


def recast(x: Array, dtype: Any) -> Array:
    """Between an array's own dtype and that in memory."""
    is_half = jnp.float16 in (x.dtype, dtype)
    return lax.bitcast_convert_type(x, dtype) if is_half else x.astype(dtype)


def load(x: Array, dtype: Any) -> Array:
    """A piece of an array of `dtype`, in words. A mask is still an integer."""
    return _HALF.from_codes(x) if dtype == jnp.float16 else x.astype(word(x.dtype))


def store(x: Array, dtype: Any) -> Array:
    """The inverse of `load`."""
    if dtype == jnp.float16:
        x = jnp.where(jnp.isnan(x), jnp.uint32(_HALF_NAN), _HALF.to_codes(x))
    return x.astype(in_memory(dtype))
