"""Formats in which a block of elements shares a scale.

Each class is a preset of one description: an `element` type, a `block` shape and a `scaling`.
The code that quantizes reads those three and nothing else.
"""

from roundel.formats.scaled.base import ScaledFormat, SizedByElement, element_of
from roundel.formats.scaled.composed import BlockScaled
from roundel.formats.scaled.exponents import BFP, HBFP, MX, MX_ELEMENTS
from roundel.formats.scaled.floats import NVFP4, Int, Scaled
from roundel.formats.scalings.protocol import Block

__all__ = [
    "BFP",
    "HBFP",
    "MX",
    "MX_ELEMENTS",
    "NVFP4",
    "Block",
    "BlockScaled",
    "Int",
    "Scaled",
    "ScaledFormat",
    "SizedByElement",
    "element_of",
]
