"""NVFP4's scales: E4M3 for each block, under float32 for the tensor."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from roundel.formats import float32
from roundel.formats.elements import NAMED_FLOATS, Element
from roundel.formats.scalings.floating import FloatScaling
from roundel.formats.scalings.protocol import Block, Blocks, RoundTo, Scales, Scaling

_E4M3 = NAMED_FLOATS["fp8_e4m3"]


@dataclasses.dataclass(frozen=True)
class TwoLevelScaling(Scaling):
    """The tensor's scale is g = its amax / (t * ceiling), and a block's is E4M3(amax / (t * g)).

    t is `target`, the element that a block's amax is aimed at: by default, the largest.
    """

    subnormals: bool = False
    target: float | None = None
    ceiling: float = _E4M3.max
    fits_range = has_nan = True

    def fit(self, x: Array, element: Element, blocks: Blocks) -> Scales:
        amax, target = blocks.amax(x), self.target or element.max
        tensor = self.tensor_scale(amax, target, blocks)
        return Scales(self.store(self.ideal(amax, target * tensor, blocks)), tensor=tensor)

    def tensor_scale(self, amax: Array, target: float, blocks: Blocks) -> Array:
        """g, and no less than keeps its product with any block's scale a normal number."""
        tensor = blocks.divide(blocks.tensor_amax(amax), target * self.ceiling)
        lowest = _E4M3.smallest if self.subnormals else 2.0**_E4M3.min_exponent
        return jnp.maximum(tensor, float32.SMALLEST_NORMAL / lowest)

    def ideal(self, amax: Array, unit: Array, blocks: Blocks) -> Array:
        """Each block's scale before it is rounded."""
        return jnp.where(jnp.isfinite(amax), blocks.divide(amax, unit), jnp.nan)

    def fit_state(
        self, x: Array, element: Element, blocks: Blocks, round_to: RoundTo
    ) -> tuple[Scales, Scales | None]:
        """A block's scale is rounded apart from its elements, so that their product has no bias."""
        tensor = self.tensor_scale(blocks.amax(x), element.max, blocks)
        wide = FloatScaling("absmax").fit(x, element, blocks).block
        scale = jnp.clip(wide / tensor, _E4M3.smallest, _E4M3.max)
        stored = _E4M3.to_codes(round_to(scale, _E4M3)).astype(jnp.uint8)
        return Scales(stored, tensor=tensor), Scales(scale * tensor)

    def values(self, stored: Array) -> Array:
        return _E4M3.from_codes(stored)

    def store(self, scale: Array) -> Array:
        scale = jnp.clip(scale, 0 if self.subnormals else 2.0**_E4M3.min_exponent, _E4M3.max)
        return _E4M3.to_codes(_E4M3.round(scale, jnp.round)).astype(jnp.uint8)

    def factors_out(self, element: Element, block: Block) -> bool:
        # An element's significant bits and a scale's four have to fit in bfloat16's eight.
        return element == NAMED_FLOATS["fp4_e2m1"]
