"""Fixed-point elements."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from roundel.formats.base import join_name
from roundel.formats.elements.intervals import ToInteger
from roundel.formats.elements.protocol import Element


@dataclasses.dataclass(frozen=True)
class FixedPoint(Element):
    """Two's complement integers of `total_bits` bits, times 2^-`frac_bits`.

    Values beyond the range saturate, infinities too.

    Args:
      total_bits: the width of a code, sign included: at most 25.
      frac_bits: the bits after the point.
      symmetric: leave out the lowest code, so that the range is the same on both sides of zero.

    >>> FixedPoint(8, 3).min, FixedPoint(8, 3).max
    (-16.0, 15.875)
    """

    total_bits: int
    frac_bits: int
    symmetric: bool = False

    def __post_init__(self) -> None:
        self._check_choice("symmetric", (False, True))
        self._check_integer("total_bits", 1 + self.symmetric, 25, " (the most that float32 holds)")
        why = " (one bit is the sign, and the range has to fit float32)"
        self._check_integer("frac_bits", self.total_bits - 127, self.total_bits - 1, why)

    @property
    def bits(self) -> int:
        return self.total_bits

    @property
    def exact_in_bfloat16(self) -> bool:
        return self.total_bits <= 9

    @property
    def smallest(self) -> float:
        """The step between neighbours."""
        return 2.0**-self.frac_bits

    @property
    def max(self) -> float:
        return (2 ** (self.total_bits - 1) - 1) * self.smallest

    @property
    def min(self) -> float:
        return -self.max if self.symmetric else -self.max - self.smallest

    @property
    def has_nan(self) -> bool:
        return False

    def round(self, x: Array, to_integer: ToInteger) -> Array:
        integer = to_integer(x * (1 / self.smallest))
        # A code has no negative zero, and decoding must give the same bits.
        return jnp.where(integer == 0, 0, integer * self.smallest)

    def spacing(self, x: Array) -> tuple[Array | float, Array]:
        return 0.0, jnp.full_like(x, self.smallest)

    def to_codes(self, values: Array) -> Array:
        integers = (jnp.where(jnp.isnan(values), 0, values) * (1 / self.smallest)).astype(jnp.int32)
        return (integers & (2**self.bits - 1)).astype(jnp.uint32)

    def from_codes(self, codes: Array) -> Array:
        signed = (codes.astype(jnp.uint32) << (32 - self.bits)).astype(jnp.int32)
        return (signed >> (32 - self.bits)).astype(jnp.float32) * self.smallest

    def __str__(self) -> str:
        return join_name(f"fixed{self.total_bits}.{self.frac_bits}", self.symmetric and "sym")
