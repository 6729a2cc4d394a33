"""The shared microexponents of MX4, MX6 and MX9."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from roundel.formats.elements import Element
from roundel.formats.scalings.power_of_two import PowerOfTwoScaling, headroom
from roundel.formats.scalings.protocol import Block, Blocks, RoundTo, Scales, Scaling

_SHARED = PowerOfTwoScaling("floor")


@dataclasses.dataclass(frozen=True)
class MicroexponentScaling(Scaling):
    """An E8M0 scale for the block, and a bit for each pair that halves it if both values are small.

    A block's scales are one uint16: the exponent in the low byte, and then the pairs' bits.
    """

    is_power_of_two = has_nan = True

    def check(self, element: Element, block: Block) -> None:
        if block not in range(2, 17, 2):
            raise ValueError(f"Microexponents lie in runs of one to eight pairs, not {block!r}.")

    def fit(self, x: Array, element: Element, blocks: Blocks) -> Scales:
        pairs, over_pairs = blocks.nested(2)
        amax = pairs.amax(x)
        shared = _SHARED.for_amax(over_pairs.amax(amax), element).astype(jnp.int32)
        is_small = _SHARED.for_amax(amax, element) < over_pairs.spread(shared)
        halved = over_pairs.sum(is_small.astype(jnp.int32) << over_pairs.places())
        return Scales((shared | halved << 8).astype(jnp.uint16))

    def fit_state(
        self, x: Array, element: Element, blocks: Blocks, round_to: RoundTo
    ) -> tuple[Scales, Scales | None]:
        return self.fit(x * headroom(element), element, blocks), None

    def values(self, stored: Array) -> Array:
        return _SHARED.values(stored & 0xFF)

    def within(self, stored: Array, blocks: Blocks) -> Array:
        return jnp.where(self._is_halved(stored, blocks), 0.5, 1.0)

    def into(self, x: Array, scales: Scales, blocks: Blocks) -> Array:
        shared = _SHARED.into(x, Scales(scales.block & 0xFF), blocks)
        return jnp.where(self._is_halved(scales.block, blocks), 2 * shared, shared)

    def out_of(self, elements: Array, scales: Scales, blocks: Blocks) -> Array:
        halved = elements * self.within(scales.block, blocks)
        return _SHARED.out_of(halved, Scales(scales.block & 0xFF), blocks)

    def multiplied(self, stored: Array, factor: Array) -> Array:
        return _SHARED.multiplied(stored & 0xFF, factor) | (stored & 0xFF00)

    def _is_halved(self, stored: Array, blocks: Blocks) -> Array:
        return blocks.spread(stored.astype(jnp.int32)) >> (8 + (blocks.places() >> 1)) & 1 == 1
