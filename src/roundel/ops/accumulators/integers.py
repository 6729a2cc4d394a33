"""Integers of any width, in 32-bit words: JAX has no 64-bit types by default, nor has a TPU."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

LIMB_BITS = 30
LIMB_MASK = 2**LIMB_BITS - 1
_HALF = LIMB_BITS // 2


class Wide(NamedTuple):
    """Σ limbs[i]·2^(30i), in two's complement: only the last limb has a sign."""

    limbs: tuple[Array, ...]

    @classmethod
    def sum(cls, columns: Sequence[Sequence[Array]], top_bits: int) -> "Wide":
        """The exact sum of signed entries, of which those in column i count 2^(30i) times.

        Entries are below 2^30 in size, and those of the last column below 2^`top_bits`.
        """
        limbs: list[Array] = []
        carry: list[Array] = []
        for place, column in enumerate(columns, 1):
            entries = [*column, *carry]
            wrapped = functools.reduce(operator.add, entries)
            if place == len(columns) and len(entries) << top_bits <= 2**31:
                return cls((*limbs, wrapped))
            # The upper halves' sum cannot wrap. Taking it away leaves the lower halves' sum.
            upper = functools.reduce(operator.add, [entry >> _HALF for entry in entries])
            lower = wrapped - (upper << _HALF)
            limbs.append(wrapped & LIMB_MASK)
            carry = [(upper + (lower >> _HALF)) >> _HALF]
        return cls((*limbs, *carry))

    @property
    def is_negative(self) -> Array:
        return self.limbs[-1] < 0

    @property
    def is_zero(self) -> Array:
        return functools.reduce(operator.or_, self.limbs) == 0

    def bit_length(self) -> Array:
        """The least n with -2^n <= self < 2^n."""
        sign = self.limbs[-1] >> 31
        length = jnp.zeros_like(sign)
        for place, limb in enumerate(self.limbs):
            digits = limb ^ (sign if place == len(self.limbs) - 1 else sign & LIMB_MASK)
            length = jnp.where(digits == 0, length, LIMB_BITS * place + 32 - lax.clz(digits))
        return length

    def window(self, position: Array | int) -> Array:
        """The low 32 bits of floor(self / 2^position)."""
        places = enumerate(self.limbs)
        pieces = [shifted(limb, LIMB_BITS * place - position) for place, limb in places]
        return functools.reduce(operator.or_, pieces)

    def any_below(self, position: Array | int) -> Array:
        """Whether self / 2^position has a fraction."""
        places = enumerate(self.limbs)
        pieces = [limb & low_bits(position - LIMB_BITS * place) for place, limb in places]
        return functools.reduce(operator.or_, pieces) != 0

    def two_limbs(self, position: Array | int = 0) -> "Wide":
        """floor(self / 2^position), if that is below 2^61."""
        return Wide((self.window(position) & LIMB_MASK, self.window(position + LIMB_BITS)))

    def plus(self, other: "Wide") -> "Wide":
        """The sum of two numbers of two limbs."""
        low, high = map(operator.add, self.limbs, other.limbs)
        return Wide((low & LIMB_MASK, high + (low >> LIMB_BITS)))


def shifted(x: Array, by: Array | int) -> Array:
    """The low 32 bits of floor(x·2^by). XLA defines shifts of 32 bits and more."""
    return (x << jnp.maximum(by, 0)) >> jnp.maximum(-by, 0)


def low_bits(count: Array | int) -> Array:
    """A mask of that many bits."""
    return (jnp.int32(1) << jnp.maximum(count, 0)) - 1
