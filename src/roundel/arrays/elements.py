"""Rounding float32 values to an element type, and the codes of the results."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from roundel.arrays import exact
from roundel.formats.elements import Element, FixedPoint, Float


def step_at(element: Element, x: Array) -> Array:
    """The gap between the two grid points around `x`."""
    if isinstance(element, FixedPoint):
        return jnp.full_like(x, element.smallest)
    return _times_power_of_two(element, jnp.ones_like(x), _step_exponent(element, x))


def round_unbounded(element: Element, x: Array, to_integer: Callable[[Array], Array]) -> Array:
    """Round to the element's grid, continued past both ends of its range."""
    if isinstance(element, FixedPoint):
        integer = to_integer(x * (1 / element.smallest))
        # A code has no negative zero, and decoding must give the same bits.
        return jnp.where(integer == 0, 0, integer * element.smallest)
    exponent = _step_exponent(element, x)
    position = _times_power_of_two(element, x, -exponent)
    if element.mantissa_bits == 0:
        # Every position is in [1, 2): shift those of odd codes, so that ties find even codes.
        shift = jnp.copysign(((exponent - element.min_exponent) & 1).astype(x.dtype), x)
        integer = to_integer(position - shift) + shift
    else:
        integer = to_integer(position)
    return _times_power_of_two(element, integer, exponent)


def saturate(x: Array, low: float, high: float) -> Array:
    """Clip, keeping NaN and also subnormals, which `jnp.clip` flushes."""
    return jnp.where(x > high, high, jnp.where(x < low, low, x))


def to_codes(element: Element, values: Array) -> Array:
    """Values on the grid as uint32: two's complement, or sign, exponent and mantissa.

    A NaN that has no code becomes code 0; the caller keeps a mark of it.
    """
    is_nan = jnp.isnan(values)
    if isinstance(element, FixedPoint):
        integers = (jnp.where(is_nan, 0, values) * (1 / element.smallest)).astype(jnp.int32)
        return (integers & (2**element.bits - 1)).astype(jnp.uint32)
    stored = element.mantissa_bits
    binade = jnp.maximum(exact.exponent_of(values), element.min_exponent)
    significand = _times_power_of_two(element, jnp.abs(values), stored - binade)
    # A normal significand's leading one carries into the exponent field.
    codes = ((binade - element.min_exponent) << stored) + significand.astype(jnp.int32)
    if element.specials == "ieee":
        codes = jnp.where(jnp.isinf(values), element.max_code + 1, codes)
    sign = jnp.signbit(values).astype(jnp.uint32) << (element.bits - 1)
    nan_code = 2 ** (element.bits - 1) - 1 if element.has_nan else 0
    return jnp.where(is_nan, jnp.uint32(nan_code), codes.astype(jnp.uint32) | sign)


def from_codes(element: Element, codes: Array) -> Array:
    """The float32 value of each code."""
    signed = (codes.astype(jnp.uint32) << (32 - element.bits)).astype(jnp.int32)
    if isinstance(element, FixedPoint):
        return (signed >> (32 - element.bits)).astype(jnp.float32) * element.smallest
    stored = element.mantissa_bits
    magnitude = (signed & exact.MAGNITUDE_MASK) >> (32 - element.bits)
    binade = jnp.maximum((magnitude >> stored) - 1, 0)
    significand = (magnitude - (binade << stored)).astype(jnp.float32)
    values = _times_power_of_two(element, significand, binade + element.min_exponent - stored)
    if not element.subnormals:
        values = jnp.where(magnitude >> stored == 0, 0, values)
    if element.specials != "none":
        values = jnp.where(magnitude > element.max_code, jnp.nan, values)
    if element.specials == "ieee":
        values = jnp.where(magnitude == element.max_code + 1, jnp.inf, values)
    return jnp.where(signed < 0, -values, values)


def top_exponent(element: Element) -> int:
    """floor(log2) of the largest value."""
    return math.frexp(element.max)[1] - 1


def _step_exponent(element: Float, x: Array) -> Array:
    binade = exact.exponent_of(x)
    exponent = jnp.clip(binade, element.min_exponent, top_exponent(element)) - element.mantissa_bits
    if element.subnormals:
        return exponent
    return jnp.where(binade < element.min_exponent, element.min_exponent, exponent)


def _times_power_of_two(element: Float, x: Array, exponent: Array) -> Array:
    near_float32_limits = (
        element.min_exponent - element.mantissa_bits <= -126 or top_exponent(element) > 126
    )
    return exact.ldexp(x, exponent) if near_float32_limits else x * exact.power_of_two(exponent)
