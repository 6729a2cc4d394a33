"""Four Over Six: NVFP4 in which each block takes the better of two scales."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from roundel.formats.elements import NAMED_FLOATS, Element
from roundel.formats.scaled import SizedByElement
from roundel.formats.scalings.protocol import Block, Blocks, Scales, Scaling
from roundel.formats.scalings.two_level import TwoLevelScaling

# Above any squared error that the better scale leaves, in its units.
_ERROR_BOUND = 8


@dataclasses.dataclass(frozen=True)
class FourOverSixScaling(TwoLevelScaling):
    """Aims a block's amax at 6 or at 4, whichever leaves less squared error. A tie goes to 6."""

    subnormals: bool = True
    ceiling: float = 256.0
    fits_range = False

    def fit(self, x: Array, element: Element, blocks: Blocks) -> Scales:
        amax = blocks.amax(x)
        tensor = self.tensor_scale(amax, 6, blocks)
        six, four = (self.store(self.ideal(amax, target * tensor, blocks)) for target in (6, 4))
        # Errors are added as integers, so that the choice does not depend on the order of a sum.
        resolution = 2.0 ** (31 - (_ERROR_BOUND * blocks.size).bit_length())

        def squared_errors(stored: Array) -> Array:
            """In units of the larger scale, that for 4."""
            position = self.into(x, Scales(stored, tensor=tensor), blocks)
            miss = element.round(jnp.clip(position, -6, 6), jnp.round) - position
            ratio = blocks.spread(blocks.divide(self.values(stored), self.values(four)))
            # A scale of zero loses the whole value. It is then worse than any other.
            error = jnp.where(jnp.isfinite(miss), jnp.square(miss * ratio), _ERROR_BOUND)
            return (jnp.minimum(error, _ERROR_BOUND) * resolution).astype(jnp.int32)

        gain = blocks.sum(squared_errors(six) - squared_errors(four))
        return Scales(jnp.where(gain > 0, four, six), tensor=tensor)


@dataclasses.dataclass(frozen=True)
class FourOverSix(SizedByElement):
    """`nvfp4-4over6`. The choice is made for nearest rounding, and the result is plain NVFP4."""

    block: Block = 16
    element = NAMED_FLOATS["fp4_e2m1"]

    def __post_init__(self) -> None:
        self._check_block()

    @property
    def scaling(self) -> Scaling:
        return FourOverSixScaling()
