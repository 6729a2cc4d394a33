"""Steps: the ways in which hardware adds a few products to a running sum."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array

from roundel.arrays import noise
from roundel.ops.accumulators.addends import (
    FLOAT32_BITS,
    NO_EXPONENT,
    Addend,
    Products,
    Sum,
    aligned_sum,
    in_pairs,
)
from roundel.ops.accumulators.integers import Wide, low_bits, shifted
from roundel.ops.accumulators.registers import Content, FloatRegister, Register
from roundel.rounding import nearest, needs_noise

# Fraction bits that fill one, two and four limbs.
_SHORT, _LONG, _LONGEST = 27, 57, 108


class Running(NamedTuple):
    """A register's content, and where it or a product overflowed in this step."""

    content: Content
    overflowed: Array


class Step(Protocol):
    @property
    def terms(self) -> int: ...

    @property
    def register(self) -> Register: ...

    def __call__(self, content: Content, products: Products, key: Array | None) -> Running: ...


@dataclasses.dataclass(frozen=True)
class Fused:
    """Align the products and the running sum to their largest exponent, add, and round once."""

    register: Register
    terms: int
    alignment_bits: int | None = None
    """None loses nothing in alignment."""
    lowest: int = NO_EXPONENT
    product_register: Register | None = None
    """What each product is rounded to first."""

    def __call__(self, content: Content, products: Products, key: Array | None) -> Running:
        if self.product_register is not None:
            return self._with_rounded_products(self.product_register, content, products, key)
        if self.alignment_bits is None and products.float32_sums_them:
            total = Addend.of(in_pairs(operator.add, products.values()))
            return self.add(content, [total], FLOAT32_BITS, key)
        return self.add(content, products.addends(), products.bits, key)

    def add(
        self, content: Content, addends: Sequence[Addend], bits: int, key: Array | None = None
    ) -> Running:
        """For addends of at most `bits` significant bits."""
        addends = [*addends, self.register.addend(content)]
        if self.alignment_bits is None:
            total = _exact_sum(addends, bits, self.register)
        else:
            total = aligned_sum(addends, self.alignment_bits, lowest=self.lowest)
        return _stored(self.register, content, total, key)

    def _with_rounded_products(
        self, register: Register, content: Content, products: Products, key: Array | None
    ) -> Running:
        addends, flags, values = [], [], []
        for number, addend in enumerate(products.addends()):
            total = _exact_sum([addend], products.bits, register)
            own_key = None if key is None else noise.fold(key, number)
            product, overflowed = register.rounded(total, _noise(register, total, own_key))
            addends.append(register.addend(product))
            flags.append(overflowed)
            values.append(register.value(product))
        added, overflowed = self.add(content, addends, register.bits, key)
        if not isinstance(added, Wide):  # Beside a fixed-point sum, products saturate.
            added = _unless_infinite(added, [self.register.value(content), *values])
        return Running(added, functools.reduce(operator.or_, flags, overflowed))


@dataclasses.dataclass(frozen=True)
class Interleaved:
    """FP8 through `mma.sync`: two fused steps from zero, and then a rounding to nearest."""

    half: Fused

    @property
    def terms(self) -> int:
        return 2 * self.half.terms

    @property
    def register(self) -> Register:
        return dataclasses.replace(self.half.register, rounding=nearest)

    def __call__(self, content: Content, products: Products, key: Array | None) -> Running:
        partial, flags = jnp.zeros_like(self.register.value(content)), []
        for places in ((0, 1), (2, 3)):
            pairs = [pair for place, pair in enumerate(products.pairs) if place % 4 in places]
            half = self.half(partial, products._replace(pairs=pairs), key)
            partial = self.register.value(half.content)
            flags.append(half.overflowed)
        added, overflowed = Fused(self.register, 1).add(content, [Addend.of(partial)], FLOAT32_BITS)
        before = self.register.value(content)
        added = _unless_infinite(self.register.value(added), [before, partial])
        return Running(added, functools.reduce(operator.or_, flags, overflowed))


@dataclasses.dataclass(frozen=True)
class Grouped:
    """Blackwell's FP4 step: four exact sums of a block, each times its two scales, fused.

    A factor's value is its element, and its significand and exponent are those of its scale.
    """

    register: FloatRegister
    block: int

    @property
    def terms(self) -> int:
        return 4 * self.block

    def __call__(self, content: Content, products: Products, key: Array | None) -> Running:
        addends, values = [self.register.addend(content)], products.values()
        for first in range(0, self.terms, self.block):
            block, (a, b) = values[first : first + self.block], products.pairs[first]
            any_product = in_pairs(operator.add, [jnp.abs(x) for x in block]) > 0
            significand = in_pairs(operator.add, block) * (a.significand * b.significand)
            exponent = jnp.where(any_product, a.exponent + b.exponent, NO_EXPONENT)
            addends.append(Addend((significand,), exponent, exponent))
        # Sixteen products of 6·6, times two significands below 2, stay below 2^12.
        total = aligned_sum(addends, 35, lowest=-139, integer_bits=12)
        return _stored(self.register, content, total, key)


@dataclasses.dataclass(frozen=True)
class Pairwise:
    """CDNA2: a tree of float32 additions, in which whatever is subnormal becomes zero."""

    register: FloatRegister
    terms: int

    def __call__(self, content: Content, products: Products, key: Array | None) -> Running:
        left, right = (2.0**grid.min_exponent for grid in products.grids)
        values = [
            _flushed(_flushed(a.value, left) * _flushed(b.value, right)) for a, b in products.pairs
        ]
        total = in_pairs(lambda x, y: _flushed(x + y), values)
        added = _flushed(_flushed(self.register.value(content)) + total)
        return Running(added, ~jnp.isfinite(added))


@dataclasses.dataclass(frozen=True)
class RoundedDown:
    """CDNA3: a fused sum of the products alone, which joins the running sum by rounding down."""

    register: FloatRegister
    terms: int
    is_fp8: bool = False
    """Even and odd terms are then summed apart, and a small running sum is dropped."""

    def __call__(self, content: Content, products: Products, key: Array | None) -> Running:
        addends, lanes = products.addends(), 1 + self.is_fp8
        sums = [aligned_sum(addends[lane::lanes], 24) for lane in range(lanes)]
        shift = functools.reduce(jnp.maximum, [each.shift for each in sums])
        dot = functools.reduce(operator.add, [x.integer.window(shift - x.shift) for x in sums])

        before = self.register.value(content)
        running = self.register.addend(before)
        leading = jnp.maximum(jnp.maximum(shift + 24, running.exponent), -126)
        # The running sum keeps 24 bits below the leading exponent, and the products keep 32.
        kept = shifted((running.parts[0] * 2.0**24).astype(jnp.int32), running.exponent - leading)
        if self.is_fp8:
            kept = jnp.where(running.exponent < leading - 25, 0, kept)
        lowest = leading - 32
        total = Wide((dot,)).two_limbs(lowest - shift).plus(Wide((kept,)).two_limbs(24 - 32))

        binade = jnp.maximum(total.bit_length() - 1 + lowest, -126)
        low, high = total.limbs
        total = Wide((low & ~low_bits(binade - 31 - lowest), high))
        added, overflowed = self.register.rounded(Sum(total, lowest))
        # Float32's own products are infinite just where the unit's are.
        values = [] if all(grid.is_modest for grid in products.grids) else products.values()
        added = _unless_infinite(added, [before, *values])
        return Running(added, overflowed | ~jnp.isfinite(added))


def _exact_sum(addends: Sequence[Addend], bits: int, register: Register) -> Sum:
    """A sum that rounds into the register as the exact one does.

    Of two addends, the larger fits in the window, and a sticky bit stands for the other's tail.
    More addends can cancel and bare a tail, so they get the longest window.
    """
    is_short = max(bits, register.bits) <= FLOAT32_BITS and not needs_noise(register.rounding)
    window = _LONGEST if len(addends) > 2 else _SHORT if is_short else _LONG
    return aligned_sum(addends, window, sticky=True)


def _stored(register: Register, before: Content, total: Sum, key: Array | None) -> Running:
    content, overflowed = register.rounded(total, _noise(register, total, key))
    if not isinstance(content, Wide):
        content = _unless_infinite(content, [register.value(before)])
    return Running(content, overflowed)


def _unless_infinite(result: Array, inputs: Sequence[Array]) -> Array:
    """`result` where the inputs are finite, and elsewhere the infinity or NaN that they add to."""
    beyond = functools.reduce(operator.add, [jnp.where(jnp.isfinite(x), 0, x) for x in inputs])
    return jnp.where(beyond == 0, result, beyond)


def _noise(register: Register, total: Sum, key: Array | None) -> Array | None:
    return noise.uniform(key, total.shift.shape) if needs_noise(register.rounding) else None


def _flushed(x: Array, smallest: float = 2.0**-126) -> Array:
    return jnp.where(jnp.abs(x) < smallest, 0, x)
