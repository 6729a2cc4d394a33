"""Scales that are powers of two, stored as E8M0."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.formats import float32
from roundel.formats.base import check_choice
from roundel.formats.elements.protocol import Element, top_exponent
from roundel.formats.scalings.protocol import Blocks, RoundTo, Scales, Scaling

_BIAS, _NAN = 127, 255


@dataclasses.dataclass(frozen=True)
class PowerOfTwoScaling(Scaling):
    """An E8M0 scale. With emax the element's top exponent, the rules give

    floor: 2^(floor(log2 amax) - emax);  ceil: 2^ceil(log2(amax / largest element));
    hbfp: 2^(ceil(log2(amax + 1e-8)) - 1).
    """

    rule: Literal["floor", "ceil", "hbfp"]
    is_power_of_two = fits_range = has_nan = True

    def __post_init__(self) -> None:
        check_choice(self, "rule", ("floor", "ceil", "hbfp"))

    def fit(self, x: Array, element: Element, blocks: Blocks) -> Scales:
        return Scales(self.for_amax(blocks.amax(x), element))

    def for_amax(self, amax: Array, element: Element) -> Array:
        """The code that the rule gives each largest magnitude."""
        if self.rule == "hbfp":
            code = (float32.to_bits(amax + np.float32(1e-8)) - 1) >> 23
        else:
            code = (float32.to_bits(amax) >> 23) - top_exponent(element)
        if self.rule == "ceil":
            largest = int(np.float32(element.max).view(np.int32)) & float32.MANTISSA_MASK
            code += ((float32.to_bits(amax) & float32.MANTISSA_MASK) > largest).astype(jnp.int32)
        code = jnp.clip(code, 0, _NAN - 1)
        return jnp.where(jnp.isfinite(amax), code, _NAN).astype(jnp.uint8)

    def fit_state(
        self, x: Array, element: Element, blocks: Blocks, round_to: RoundTo
    ) -> tuple[Scales, Scales | None]:
        return self.fit(x if self.rule == "ceil" else x * headroom(element), element, blocks), None

    def values(self, stored: Array) -> Array:
        """The lowest, 2^-127, is subnormal and reads as zero."""
        first, second = _factors(stored, 1)
        return first * second

    def into(self, x: Array, scales: Scales, blocks: Blocks) -> Array:
        first, second = _factors(scales.block, -1)
        return x * blocks.spread(first) * blocks.spread(second)

    def out_of(self, elements: Array, scales: Scales, blocks: Blocks) -> Array:
        first, second = _factors(scales.block, 1)
        return elements * blocks.spread(first) * blocks.spread(second)

    def multiplied(self, stored: Array, factor: Array) -> Array:
        shifted = jnp.clip(stored + float32.exponent_of(factor * 2**0.5), 0, _NAN - 1)
        return jnp.where(stored == _NAN, _NAN, shifted).astype(stored.dtype)


def headroom(element: Element) -> float:
    """The most by which the floor rule can clip a value."""
    return 2.0 ** (top_exponent(element) + 1) / element.max


def _factors(codes: Array, power: int) -> tuple[Array, Array]:
    codes = codes.astype(jnp.int32)
    first, second = float32.power_of_two_factors(power * (codes - _BIAS))
    return jnp.where(codes == _NAN, jnp.nan, first), second
