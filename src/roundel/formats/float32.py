"""Exact work on the bits of float32 values, the same on every back end."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

SMALLEST_NORMAL = 2.0**-126
MAGNITUDE_MASK = 0x7FFFFFFF
MANTISSA_MASK = 0x007FFFFF
_ONE = 0x00800000
"""A significand's leading one, and the bits of the smallest normal number."""
_INFINITY = 0x7F800000


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def exponent_of(x: Array) -> Array:
    """floor(log2 |x|), which `jnp.log2` gets wrong near powers of two. -127 below the normals."""
    return ((to_bits(x) >> 23) & 0xFF) - 127


def power_of_two(exponent: Array) -> Array:
    """2^exponent, from -126 to 127. `jnp.exp2` is inexact on most integers."""
    return from_bits((exponent + 127) << 23)


def power_of_two_factors(exponent: Array) -> tuple[Array, Array]:
    """Two normal numbers whose product is 2^exponent, even where that is not normal itself."""
    half = exponent >> 1
    return power_of_two(half), power_of_two(exponent - half)


def ldexp(x: Array, exponent: Array) -> Array:
    """x * 2^exponent through subnormals too, which XLA's arithmetic flushes to zero.

    A subnormal result must be representable, or else it is truncated.
    """
    sign = to_bits(x) & ~MAGNITUDE_MASK
    subnormal = exponent_of(x) == -127
    magnitude = jnp.where(subnormal, (to_bits(x) & MANTISSA_MASK).astype(jnp.float32), jnp.abs(x))
    exponent = jnp.where(subnormal, exponent - 149, exponent)

    def shifted(by: Array) -> Array:
        first, second = power_of_two_factors(jnp.clip(by, -252, 254))
        return magnitude * first * second

    units = shifted(exponent + 149)
    bits = jnp.where(units < 2**23, units.astype(jnp.int32), to_bits(shifted(exponent)))
    return from_bits(bits | sign)


def saturate(x: Array, low: float, high: float) -> Array:
    """Clip, keeping NaN and also subnormals, which `jnp.clip` flushes."""
    return jnp.where(x > high, high, jnp.where(x < low, low, x))


def corrected(quotient: Array, numerator: Array, denominator: Array) -> Array:
    """The correctly rounded quotient, from one that is a few places off, as an accelerator's is.

    With a, b and q the integer significands, and s = 23 if a >= b and 24 otherwise, the true
    quotient's significand is a·2^s / b. So it lies r / b places from q, where r = a·2^s - q·b.
    That remainder is small, so 32-bit arithmetic that wraps gives it exactly. A quotient of two
    floats is never half way between two others.
    """
    top, bottom, guess = (to_bits(x) & MAGNITUDE_MASK for x in (numerator, denominator, quotient))
    a, b = ((x & MANTISSA_MASK) | _ONE for x in (top, bottom))
    lower = (a < b).astype(jnp.int32)
    field = (top >> 23) - (bottom >> 23) + 127 - lower
    # Read in the true quotient's binade, even if the guess fell in the next.
    q = guess - ((field - 1) << 23)
    remainder = (a << (23 + lower)) - q * b
    # This quotient may be off too, but only where r / b is all but whole. The next line mends that.
    places = jnp.floor(remainder.astype(jnp.float32) / b.astype(jnp.float32)).astype(jnp.int32)
    places += (2 * (remainder - places * b) > b).astype(jnp.int32)
    least = jnp.minimum(jnp.minimum(top, bottom), jnp.minimum(guess, guess + places))
    normal = (least >= _ONE) & (jnp.maximum(jnp.maximum(top, bottom), guess) < _INFINITY)
    return from_bits(to_bits(quotient) + jnp.where(normal, places, 0))
