"""Registers: where a running sum is kept, and how an exact sum is rounded into one."""

import dataclasses
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.arrays import exact
from roundel.formats.elements import Float
from roundel.ops.accumulators.addends import NO_EXPONENT, Addend, Sum
from roundel.ops.accumulators.integers import LIMB_BITS, LIMB_MASK, Wide, shifted
from roundel.rounding import Rounding, nearest, needs_noise, toward_zero

MOST_FIXED_BITS = 48
_FRACTION_BITS = 22
Content: TypeAlias = Array | Wide


@dataclasses.dataclass(frozen=True)
class FixedSum:
    """Like `FixedPoint`, but only for sums, and so free to be wider than float32 holds."""

    total_bits: int
    frac_bits: int

    def __post_init__(self) -> None:
        if not (2 <= self.total_bits <= MOST_FIXED_BITS and abs(self.frac_bits) <= 64):
            raise ValueError(
                f"A fixed-point sum has from 2 to {MOST_FIXED_BITS} bits, and from -64 to 64 "
                f"fraction bits, not {self.total_bits} and {self.frac_bits}."
            )

    def __str__(self) -> str:
        if self.frac_bits == 0:
            return f"int{self.total_bits}"
        return f"fixed{self.total_bits}.{self.frac_bits}"


@dataclasses.dataclass(frozen=True)
class FloatRegister:
    """Its content is a float32 array."""

    format: Float
    rounding: Rounding = nearest

    @property
    def bits(self) -> int:
        return self.format.mantissa_bits + 1

    def holding(self, x: Array) -> Array:
        return x

    def value(self, content: Content) -> Array:
        assert not isinstance(content, Wide)
        return content

    def addend(self, content: Content) -> Addend:
        return Addend.of(self.value(content), self.format.min_exponent)

    def rounded(self, total: Sum, noise: Array | None = None) -> tuple[Array, Array]:
        """The new content, and where it overflowed."""
        format = self.format
        binade = total.integer.bit_length() - 1 + total.shift
        step = jnp.maximum(binade, format.min_exponent) - format.mantissa_bits
        if not format.subnormals:
            step = jnp.where(binade < format.min_exponent, format.min_exponent, step)
        position = step - total.shift
        steps = total.integer.window(position)
        steps += _rounds_up(total.integer, position, self.rounding, noise)
        # The bits of |steps|·2^step. Float32 arithmetic would flush a subnormal result.
        size = jnp.abs(steps).astype(jnp.float32)
        exponent = exact.exponent_of(size) + step
        subnormal = shifted(jnp.abs(steps), step + 149)
        bits = jnp.where(exponent < -126, subnormal, exact.to_bits(size) + (step << 23))
        overflowed = (steps != 0) & ((exponent > 127) | (bits > _bits_of(format.max)))
        beyond = {"inf": np.inf, "nan": np.nan, "saturate": format.max}[str(format.overflow)]
        bits = jnp.where(overflowed, _bits_of(beyond), bits) | (steps & ~exact.MAGNITUDE_MASK)
        return exact.from_bits(jnp.where(steps == 0, 0, bits)), overflowed


@dataclasses.dataclass(frozen=True)
class FixedRegister:
    """Its content is a whole number of steps, in two limbs."""

    format: FixedSum
    rounding: Rounding = nearest
    wraps: bool = False

    @property
    def bits(self) -> int:
        """The widest register's, because a sum that wraps keeps the low bits of a large product."""
        return MOST_FIXED_BITS

    def holding(self, x: Array) -> Wide:
        limit = 2.0**MOST_FIXED_BITS - 2.0**24  # The first step brings the rest into range.
        steps = jnp.clip(jnp.round(x * 2.0**self.format.frac_bits), -limit, limit)
        high = jnp.trunc(steps * 2.0**-LIMB_BITS)
        limbs = (steps - high * 2.0**LIMB_BITS, high)
        return Wide.sum([[limb.astype(jnp.int32)] for limb in limbs], LIMB_BITS)

    def value(self, content: Content) -> Array:
        upper, lower = self.addend(content).parts
        return (upper + lower) * 2.0**-self.format.frac_bits

    def addend(self, content: Content) -> Addend:
        assert isinstance(content, Wide)
        sign = jnp.where(content.is_negative, -1, 1).astype(jnp.int32)
        size = Wide.sum([[limb * sign] for limb in content.limbs], MOST_FIXED_BITS - LIMB_BITS)
        upper = (size.window(24) * sign).astype(jnp.float32) * 2.0**24
        lower = ((size.limbs[0] & 0xFFFFFF) * sign).astype(jnp.float32)
        shift = -self.format.frac_bits
        exponent = jnp.where(size.is_zero, NO_EXPONENT, size.bit_length() - 1 + shift)
        return Addend((upper, lower), shift, exponent)

    def rounded(self, total: Sum, noise: Array | None = None) -> tuple[Wide, Array]:
        """The new content, and where it overflowed."""
        integer, width = total.integer, self.format.total_bits
        position = -self.format.frac_bits - total.shift
        up = _rounds_up(integer, position, self.rounding, noise)
        steps = integer.two_limbs(position).plus(Wide((up, jnp.zeros_like(up))))
        far_out = (integer.bit_length() - position > width) & ~integer.is_zero
        overflowed = far_out | (steps.bit_length() >= width)
        if self.wraps:
            return _wrapped(steps, width), overflowed
        ends = [
            divmod(end, 2**LIMB_BITS)[::-1] for end in (-(2 ** (width - 1)), 2 ** (width - 1) - 1)
        ]
        limbs = [
            jnp.where(overflowed, jnp.where(integer.is_negative, lowest, highest), limb)
            for lowest, highest, limb in zip(*ends, steps.limbs, strict=True)
        ]
        return Wide(tuple(limbs)), overflowed


Register: TypeAlias = FloatRegister | FixedRegister


def _rounds_up(integer: Wide, position: Array, rounding: Rounding, noise: Array | None) -> Array:
    """1 where integer / 2^position is rounded to its floor plus one, and 0 elsewhere."""
    if rounding is toward_zero:
        return (integer.is_negative & integer.any_below(position)).astype(jnp.int32)
    # The rounding sees a stand-in that float32 holds: it has the same sign and parity, the first
    # bits of the fraction, and a sticky bit for the rest.
    last, two = position - _FRACTION_BITS, 2 << _FRACTION_BITS
    digits = (integer.window(last) & (two - 1)) | integer.any_below(last)
    digits -= jnp.where(integer.is_negative, two, 0)
    stand_in = digits.astype(jnp.float32) * 2.0**-_FRACTION_BITS
    rounded = rounding(stand_in, noise=noise) if needs_noise(rounding) else rounding(stand_in)
    return rounded.astype(jnp.int32) - (digits >> _FRACTION_BITS)


def _wrapped(steps: Wide, width: int) -> Wide:
    """Keep `width` bits, and extend the highest of them as the sign."""
    low, high = steps.limbs
    if width > LIMB_BITS:
        spare = 32 + LIMB_BITS - width
        return Wide((low, (high << spare) >> spare))
    low = (low << (32 - width)) >> (32 - width)
    return Wide((low & LIMB_MASK, low >> LIMB_BITS))


def _bits_of(number: float) -> int:
    return int(np.float32(number).view(np.int32))
