"""Logarithmic numbers."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.formats import float32
from roundel.formats.elements.protocol import Element
from roundel.formats.elements.tables import looked_up


@dataclasses.dataclass(frozen=True)
class Logarithmic(Element):
    """A sign, then L = log2 |x| in two's complement with `frac_bits` bits after the point.

    The lowest L stands for zero, or with the sign set for NaN. Nearest rounding is that of L, so
    its boundaries are geometric means. Stochastic rounding is unbiased in the value.

    Args:
      bits: the width of a code, sign included: at most 16.
      frac_bits: the bits of L after the point.

    >>> Logarithmic(8, 3).max, str(Logarithmic(8, 3))
    (234.75303649902344, 'lns8.3')
    """

    bits: int
    frac_bits: int

    def __post_init__(self) -> None:
        self._check_integer("bits", 3, 16)
        why = " (two bits are signs, and the range has to fit float32)"
        self._check_integer("frac_bits", max(0, self.bits - 8), self.bits - 2, why)

    def from_codes(self, codes: Array) -> Array:
        codes, steps = codes.astype(jnp.int32), 2**self.frac_bits
        is_negative = codes >> (self.bits - 1) == 1
        logarithm = (codes << (33 - self.bits)) >> (33 - self.bits)
        significands = np.exp2(np.arange(steps) / steps).astype(np.float32)
        size = looked_up(significands, logarithm & (steps - 1))
        size *= float32.power_of_two(logarithm >> self.frac_bits)
        is_reserved = logarithm == -(2 ** (self.bits - 2))
        reserved = jnp.where(is_negative, jnp.nan, 0)
        return jnp.where(is_reserved, reserved, jnp.where(is_negative, -size, size))

    def boundary(self, below: Array, above: Array) -> Array:
        """Half a step of L inside the neighbour that is further from zero."""
        return jnp.where(below < 0, below, above) * 2 ** (-0.5 / 2**self.frac_bits)

    def __str__(self) -> str:
        return f"lns{self.bits}.{self.frac_bits}"
