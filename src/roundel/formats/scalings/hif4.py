"""HiFloat4's three levels of scales."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from roundel.formats import float32
from roundel.formats.elements import Element, Float
from roundel.formats.scalings.protocol import Block, Blocks, RoundTo, Scales, Scaling

# The precisions of bfloat16 and of E6M2, over a range that holds every scale and its reciprocal.
_BFLOAT16, _E6M2 = Float(7, 7), Float(7, 2)
_SEVENTH = 0.142578125
"""1/7 in bfloat16."""
_LOWEST, _HIGHEST, _NAN = 2.0**-48, 49152.0, 255
_OFFSET = (127 - 48) << 2
"""The top bits of a float32, less this, are its E6M2 code."""


@dataclasses.dataclass(frozen=True)
class HiF4Scaling(Scaling):
    """An E6M2 scale S = amax / 7 for the block, and a bit for each 8 and each 4 that doubles it.

    With u = |x| / S, a run of 8 has a = [max u >= 4], and a run of 4 has b = [max u / 2^a >= 2].
    A block's scales are one uint32: S in the low byte, then eight bits a, then sixteen bits b.
    """

    has_nan = True

    def check(self, element: Element, block: Block) -> None:
        if block not in range(8, 65, 8) or element.max != 1.75:
            raise ValueError("HiF4's scales are for elements up to 1.75, in runs of 8, 16, ... 64.")

    def fit(self, x: Array, element: Element, blocks: Blocks) -> Scales:
        fours, over_fours = blocks.nested(4)
        eights, over_eights = over_fours.nested(2)
        amax = fours.amax(x)
        ideal = over_fours.amax(amax) * _SEVENTH
        bounded = jnp.where(jnp.isfinite(ideal), jnp.clip(ideal, _LOWEST, _HIGHEST), jnp.nan)
        code = self.store(_BFLOAT16.round(bounded, jnp.round))
        u = amax * over_fours.spread(self._reciprocal(code, blocks))
        a = (eights.amax(u) >= 4).astype(jnp.int32)
        b = (u >= jnp.where(eights.spread(a) == 1, 4, 2)).astype(jnp.int32)
        all_a = over_eights.sum(a << over_eights.places()).astype(jnp.uint32)
        all_b = over_fours.sum(b << over_fours.places()).astype(jnp.uint32)
        return Scales(code | all_a << 8 | all_b << 16)

    def fit_state(
        self, x: Array, element: Element, blocks: Blocks, round_to: RoundTo
    ) -> tuple[Scales, Scales | None]:
        """A doubling begins at 2, where elements end at 1.75; rounding S loses less than that."""
        return self.fit(x * 1.15, element, blocks), None

    def values(self, stored: Array) -> Array:
        code = (stored & 0xFF).astype(jnp.int32)
        return jnp.where(code == _NAN, jnp.nan, float32.from_bits((code + _OFFSET) << 21))

    def store(self, scale: Array) -> Array:
        rounded = _E6M2.round(jnp.clip(scale, _LOWEST, _HIGHEST), jnp.round)
        code = (float32.to_bits(rounded) >> 21) - _OFFSET
        return jnp.where(jnp.isnan(scale), _NAN, code).astype(jnp.uint32)

    def within(self, stored: Array, blocks: Blocks) -> Array:
        word, place = blocks.spread((stored >> 8).astype(jnp.int32)), blocks.places()
        a, b = word >> (place >> 3) & 1, word >> (8 + (place >> 2)) & 1
        return float32.power_of_two(a + b)

    def roughly_into(self, x: Array, scales: Scales, blocks: Blocks) -> Array:
        """HiF4 multiplies by the reciprocal of S, rounded to bfloat16."""
        u = x * blocks.spread(self._reciprocal(scales.block, blocks))
        return u * float32.power_of_two(-float32.exponent_of(self.within(scales.block, blocks)))

    def multiplied(self, stored: Array, factor: Array) -> Array:
        return self.store(self.values(stored) * factor) | (stored >> 8 << 8)

    def _reciprocal(self, stored: Array, blocks: Blocks) -> Array:
        scale = self.values(stored)
        return _BFLOAT16.round(blocks.divide(jnp.ones_like(scale), scale), jnp.round)
