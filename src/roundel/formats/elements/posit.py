"""Posits."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from roundel.formats import float32
from roundel.formats.elements.intervals import ToInteger, steps_up
from roundel.formats.elements.protocol import Element

_BITS_OF_ONE = 127 << 23


@dataclasses.dataclass(frozen=True)
class Posit(Element):
    """A sign, a regime k as a run of equal bits, up to `es` bits of e, and a fraction f.

    The value is 2^(k * 2^es + e) * (1 + f), and a negative code is the two's complement of its
    magnitude's. Nearest rounding is that of the bit string, so no other number becomes zero.

    Args:
      bits: the width of a code: at most 24.
      es: the most bits that the exponent e has.

    >>> Posit(8).max, Posit(8, es=0).max, str(Posit(8, es=0))
    (16777216.0, 64.0, 'posit8es0')
    """

    bits: int
    es: int = 2

    def __post_init__(self) -> None:
        self._check_integer("bits", 3, 24, " (the values have to fit float32)")
        most = (100 // (self.bits - 2)).bit_length() - 1
        self._check_integer("es", 0, most, " (the range has to fit float32)")

    @property
    def max(self) -> float:
        return 2.0 ** ((self.bits - 2) << self.es)

    @property
    def min(self) -> float:
        return -self.max

    @property
    def smallest(self) -> float:
        return 1 / self.max

    @property
    def has_nan(self) -> bool:
        return True

    @property
    def exact_in_bfloat16(self) -> bool:
        return self.bits - 3 - self.es <= 7

    def round(self, x: Array, to_integer: ToInteger) -> Array:
        inside, is_negative = float32.saturate(x, -2 * self.max, 2 * self.max), x < 0
        # A negative value on the grid is the lower end of its interval, and so the outer one.
        size = float32.from_bits(float32.to_bits(jnp.abs(inside)) - is_negative.astype(jnp.int32))
        code = self._truncated(size)
        inner = self._magnitude(code)
        outer = jnp.where(size < self.max, self._magnitude(code + 1), 2 * self.max)
        below, above = jnp.where(is_negative, -outer, inner), jnp.where(is_negative, -inner, outer)
        steps = steps_up(inside, below, above, (code & 1 == 1) ^ is_negative, to_integer)
        rounded = jnp.where(steps > 0, above, below)
        return jnp.where(jnp.isnan(x), x, jnp.where(rounded == 0, 0, rounded))

    def boundary(self, below: Array, above: Array) -> Array:
        """The posit with one more bit. Where that is an exponent bit, it is the geometric mean."""
        inner = jnp.minimum(jnp.abs(below), jnp.abs(above))
        outer = jnp.maximum(jnp.abs(below), jnp.abs(above))
        # Within a binade, the mean of two floats' bits is their mean. Across, their exponents'.
        middle = float32.from_bits((float32.to_bits(inner) >> 1) + (float32.to_bits(outer) >> 1))
        return jnp.where(inner == 0, 0, jnp.where(below < 0, -middle, middle))

    def to_codes(self, values: Array) -> Array:
        code = self._truncated(jnp.abs(values))
        code = jnp.where(values < 0, -code, code) & (2**self.bits - 1)
        return jnp.where(jnp.isnan(values), 2 ** (self.bits - 1), code).astype(jnp.uint32)

    def from_codes(self, codes: Array) -> Array:
        codes, not_a_real = codes.astype(jnp.int32), 2 ** (self.bits - 1)
        is_negative = codes > not_a_real
        size = self._magnitude(jnp.where(is_negative, 2 * not_a_real - codes, codes))
        return jnp.where(codes == not_a_real, jnp.nan, jnp.where(is_negative, -size, size))

    def _truncated(self, size: Array) -> Array:
        """The code of the largest posit that is at most `size`."""
        # Less those of 1, a float's bits are k, e and f side by side.
        fields, width = float32.to_bits(size) - _BITS_OF_ONE, self.es + 23
        k = jnp.clip(fields >> width, 2 - self.bits, self.bits - 3)
        regime = jnp.where(k < 0, 1, (4 << jnp.maximum(k, 0)) - 2)
        room = self.bits - 1 - jnp.where(k < 0, 1 - k, k + 2)
        code = (regime << room) | ((fields & (2**width - 1)) >> (width - room))
        code = jnp.where(size < self.max, code, 2 ** (self.bits - 1) - 1)
        return jnp.where(size < self.smallest, 0, code)

    def _magnitude(self, code: Array) -> Array:
        """The value of a code with no sign."""
        has_ones = code >> (self.bits - 2) == 1
        ends_run = jnp.where(has_ones, 2 ** (self.bits - 1) - 1 - code, code)
        # The bits after the one that ends the regime; -1 if the word ends first.
        room = jnp.maximum(float32.exponent_of(ends_run.astype(jnp.float32)), -1)
        run, room, width = self.bits - 2 - room, jnp.maximum(room, 0), self.es + 23
        k = jnp.where(has_ones, run - 1, -run)
        fields = (k << width) + ((code & ((1 << room) - 1)) << (width - room))
        return jnp.where(code == 0, 0, float32.from_bits(fields + _BITS_OF_ONE))

    def __str__(self) -> str:
        return f"posit{self.bits}" + ("" if self.es == 2 else f"es{self.es}")
