"""Exact products, and their sum after alignment to the largest exponent."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from roundel.arrays import exact
from roundel.formats.base import Format
from roundel.formats.elements import FixedPoint, Float
from roundel.ops.accumulators.integers import LIMB_BITS, Wide

NO_EXPONENT = -(2**20)
"""The exponent of zero: too low to lead an alignment, even with another added to it."""
FLOAT32_BITS = 24
_LOWEST_EXPONENT = -149
_MODEST = 2.0**24


class Grid(NamedTuple):
    """What is known of an operand's values before they are seen. By default, nothing."""

    bits: int = FLOAT32_BITS
    """The most significant bits that a value has."""
    min_exponent: int = _LOWEST_EXPONENT
    """Smaller values are subnormal, and are aligned as if they had this exponent."""
    step: float = 0.0
    """Every value is a multiple of this."""
    largest: float = math.inf

    @classmethod
    def of(cls, element: Format) -> "Grid":
        if isinstance(element, Float):
            step = 2.0 ** (element.min_exponent - element.mantissa_bits)
            return cls(element.mantissa_bits + 1, element.min_exponent, step, element.max)
        if isinstance(element, FixedPoint):
            # Less a zero point, a code can be as large as the whole range.
            bits = min(element.total_bits, FLOAT32_BITS)
            return cls(bits, step=element.smallest, largest=element.max - element.min)
        return cls(8) if element.exact_in_bfloat16 else cls()

    @property
    def is_modest(self) -> bool:
        """Whether products, and their ratios to any sum of them, are normal in float32."""
        return self.step >= 1 / _MODEST and self.largest <= _MODEST


class Factor(NamedTuple):
    """An operand's entries. Each step reads the fields that it needs."""

    value: Array
    significand: Array
    exponent: Array


class Addend(NamedTuple):
    """The number Σ parts · 2^shift. Parts have one sign, and their bits do not overlap."""

    parts: tuple[Array, ...]
    shift: Array | int
    exponent: Array
    """What alignment goes by."""

    @classmethod
    def of(cls, x: Array, min_exponent: int = _LOWEST_EXPONENT) -> "Addend":
        significand, exponent = split(x, min_exponent)
        return cls((significand,), exponent, exponent)


class Sum(NamedTuple):
    """The number integer · 2^shift."""

    integer: Wide
    shift: Array


def split(x: Array, min_exponent: int = _LOWEST_EXPONENT) -> tuple[Array, Array]:
    """s and e with x = s·2^e, where e = max(floor(log2 |x|), min_exponent).

    It reads the bits, since XLA's arithmetic takes subnormals for zero.
    """
    bits = exact.to_bits(x)
    field = (bits >> 23) & 0xFF
    digits = (bits & exact.MANTISSA_MASK) | jnp.where(field == 0, 0, 2**23)
    integer, shift = digits.astype(jnp.float32), jnp.maximum(field, 1) - 150
    if min_exponent == -126:  # Float32's own fields say it all.
        exponent, size = shift + 23, integer * 2.0**-23
    else:
        exponent = jnp.maximum(exact.exponent_of(integer) + shift, min_exponent)
        size = integer * _power_of_two(shift - exponent)
    return jnp.where(bits < 0, -size, size), jnp.where(digits == 0, NO_EXPONENT, exponent)


class Products(NamedTuple):
    """The pairs of factors in one step."""

    pairs: Sequence[tuple[Factor, Factor]]
    grids: tuple[Grid, Grid]

    @property
    def bits(self) -> int:
        return self.grids[0].bits + self.grids[1].bits

    @property
    def float32_sums_them(self) -> bool:
        """Whether every partial sum is exact in float32."""
        if not all(grid.is_modest for grid in self.grids):
            return False
        steps = math.prod(grid.largest / grid.step for grid in self.grids)
        return len(self.pairs) * steps <= 2**FLOAT32_BITS

    def values(self) -> list[Array]:
        return [a.value * b.value for a, b in self.pairs]

    def addends(self) -> list[Addend]:
        """Exact, and not normalised: the exponent is the sum of the factors' exponents."""
        return [self._product(a, b) for a, b in self.pairs]

    def _product(self, a: Factor, b: Factor) -> Addend:
        exponent = a.exponent + b.exponent
        if self.bits > FLOAT32_BITS:
            return Addend(_long_product(a.significand, b.significand), exponent, exponent)
        if all(grid.is_modest for grid in self.grids):
            # One factor then aligns all the products, which halves the work.
            return Addend((a.value * b.value,), 0, exponent)
        return Addend((a.significand * b.significand,), exponent, exponent)


def aligned_sum(
    addends: Sequence[Addend],
    fraction_bits: int,
    *,
    lowest: int = NO_EXPONENT,
    integer_bits: int = 2,
    sticky: bool = False,
) -> Sum:
    """Cut each addend toward zero to a multiple of 2^(E - fraction_bits), and add them exactly.

    E is the largest exponent, and at least `lowest`. An addend is below 2^(its exponent +
    `integer_bits`). With `sticky`, one that loses anything becomes odd, for a rounding to see.
    """
    leading = in_pairs(jnp.maximum, [addend.exponent for addend in addends])
    shift = jnp.maximum(leading, lowest) - fraction_bits
    lower_limbs = (fraction_bits + integer_bits - 1) // LIMB_BITS
    top_shift = shift + LIMB_BITS * lower_limbs
    unshifted = _power_of_two(-top_shift)
    aligned = []
    for addend in addends:
        is_plain = isinstance(addend.shift, int) and addend.shift == 0
        factor = unshifted if is_plain else _power_of_two(addend.shift - top_shift)
        aligned.append([part * factor for part in addend.parts])
    if len(addends) << (fraction_bits + integer_bits) <= 2**FLOAT32_BITS and not sticky:
        # Float32 holds such a sum, and a conversion for each addend is slower than a cut.
        total = in_pairs(operator.add, [jnp.trunc(x) for parts in aligned for x in parts])
        return Sum(Wide((total.astype(jnp.int32),)), shift)
    rows = [_limbs(parts, lower_limbs, sticky) for parts in aligned]
    top_bits = fraction_bits + integer_bits - LIMB_BITS * lower_limbs
    return Sum(Wide.sum(list(zip(*rows, strict=True)), top_bits), shift)


def in_pairs(combine: Callable[[Array, Array], Array], xs: Sequence[Array]) -> Array:
    """Reduce by a balanced tree. In a chain, a processor would wait for each link in turn."""
    if len(xs) == 1:
        return xs[0]
    half = len(xs) // 2
    return combine(in_pairs(combine, xs[:half]), in_pairs(combine, xs[half:]))


def _limbs(parts: list[Array], lower_limbs: int, sticky: bool) -> list[Array]:
    """The integer part of the parts' sum, and 30 bits of its fraction a limb, the lowest first."""
    limbs: list[Array] = []
    for _ in range(lower_limbs + 1):
        limbs.insert(0, functools.reduce(operator.add, [x.astype(jnp.int32) for x in parts]))
        parts = [(x - jnp.trunc(x)) * 2.0**LIMB_BITS for x in parts]
    if sticky:
        lost = jnp.sign(functools.reduce(operator.add, parts)).astype(jnp.int32)
        limbs[0] += jnp.where(limbs[0] & 1, 0, lost)
    return limbs


def _long_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The upper and lower 24 bits of two significands' product, by halves of 12 bits."""
    x, y = ((jnp.abs(each) * 2.0**23).astype(jnp.int32) for each in (a, b))
    (x_high, x_low), (y_high, y_low) = (x >> 12, x & 0xFFF), (y >> 12, y & 0xFFF)
    middle = x_high * y_low + x_low * y_high + ((x_low * y_low) >> 12)
    upper = x_high * y_high + (middle >> 12)
    lower = (x * y) & 0xFFFFFF
    sign = jnp.sign(a) * jnp.sign(b)
    return upper.astype(jnp.float32) * sign * 2.0**-22, lower.astype(jnp.float32) * sign * 2.0**-46


def _power_of_two(exponent: Array) -> Array:
    """Clipped to the normal range: what a lower power would scale is far below any limb."""
    return exact.power_of_two(jnp.clip(exponent, -126, 127))
