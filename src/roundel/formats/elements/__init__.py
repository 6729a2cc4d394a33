"""Element types: formats with no scale. `protocol` says what one is, and each kind has a file."""

from roundel.formats.elements.fixed_point import FixedPoint
from roundel.formats.elements.floating import NAMED_FLOATS, Float
from roundel.formats.elements.protocol import Element

__all__ = ["NAMED_FLOATS", "Element", "FixedPoint", "Float"]
