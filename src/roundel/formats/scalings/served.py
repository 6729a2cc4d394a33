"""Variants of the two FP4 scalings, for checkpoints whose activations a server rounds."""

import dataclasses

from jaxtyping import Array

from roundel.formats import float32
from roundel.formats.elements import Element
from roundel.formats.scalings.power_of_two import PowerOfTwoScaling
from roundel.formats.scalings.protocol import Blocks
from roundel.formats.scalings.two_level import TwoLevelScaling

# Added to a float's bits, this carries into the exponent from a significand of 1.75 up.
_QUARTER = 1 << 21


@dataclasses.dataclass(frozen=True)
class BinaryTwoLevelScaling(TwoLevelScaling):
    """NVFP4's scales, with the tensor's scale rounded up to a power of two.

    Another power of two then only shifts the exponents of the blocks' scales. So tensors can be
    given one scale after they are rounded, and every value is exact in bfloat16.
    """

    def tensor_scale(self, amax: Array, target: float, blocks: Blocks) -> Array:
        bits = float32.to_bits(super().tensor_scale(amax, target, blocks))
        return float32.from_bits((bits + float32.MANTISSA_MASK) & ~float32.MANTISSA_MASK)


@dataclasses.dataclass(frozen=True)
class RoundedExponentScaling(PowerOfTwoScaling):
    """The floor rule on an amax that is first rounded to one mantissa bit.

    This is how compressed-tensors scales MXFP4 activations: from 7 up, a block takes the next
    scale and is not clipped to 6.
    """

    def for_amax(self, amax: Array, element: Element) -> Array:
        return super().for_amax(float32.from_bits(float32.to_bits(amax) + _QUARTER), element)
