"""An element's methods, under the names that they were released with."""

from jaxtyping import Array

from roundel.formats.elements.intervals import ToInteger
from roundel.formats.elements.protocol import Element
from roundel.formats.elements.protocol import top_exponent as top_exponent
from roundel.formats.float32 import saturate as saturate


def step_at(element: Element, x: Array) -> Array:
    """The gap between the two grid points around `x`."""
    return element.spacing(x)[1]


def round_unbounded(element: Element, x: Array, to_integer: ToInteger) -> Array:
    """Round to the element's grid, continued past both ends of its range."""
    return element.round(x, to_integer)


def to_codes(element: Element, values: Array) -> Array:
    return element.to_codes(values)


def from_codes(element: Element, codes: Array) -> Array:
    return element.from_codes(codes)
