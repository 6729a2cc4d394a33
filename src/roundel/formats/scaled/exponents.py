"""Formats whose blocks share a power of two."""

import dataclasses
from typing import Literal

from roundel.formats.base import join_name, name_of
from roundel.formats.elements import NAMED_FLOATS, Element, FixedPoint
from roundel.formats.scaled.base import SizedByElement
from roundel.formats.scalings.power_of_two import PowerOfTwoScaling
from roundel.formats.scalings.protocol import Block, Scaling

MX_ELEMENTS: dict[str, Element] = {
    "mxfp8_e4m3": NAMED_FLOATS["fp8_e4m3"],
    "mxfp8_e5m2": NAMED_FLOATS["fp8_e5m2"],
    "mxfp6_e2m3": NAMED_FLOATS["fp6_e2m3"],
    "mxfp6_e3m2": NAMED_FLOATS["fp6_e3m2"],
    "mxfp4": NAMED_FLOATS["fp4_e2m1"],
    "mxint8": FixedPoint(8, 6, symmetric=True),
}


class _SharedExponent(SizedByElement):
    mantissa_bits: int

    def _check_mantissa(self) -> None:
        self._check_integer("mantissa_bits", 1, 24, " (the sign is not counted)")

    @property
    def element(self) -> FixedPoint:
        return FixedPoint(self.mantissa_bits + 1, self.mantissa_bits - 1, symmetric=True)


@dataclasses.dataclass(frozen=True)
class BFP(_SharedExponent):
    """Block floating point: a sign and `mantissa_bits` bits under a shared exponent.

    With e = floor(log2 amax) + 1, values are k * 2^(e - mantissa_bits), |k| < 2^mantissa_bits.

    Args:
      mantissa_bits: the bits of a magnitude, from 1 to 24. The sign is not counted.
      block: a run length, a pair for tiles, "channel" for the whole axis, or None for the tensor.

    >>> str(BFP(7)), str(BFP(3, block=(16, 16)))
    ('bfp8', 'bfp4-t16x16')
    """

    mantissa_bits: int
    block: Block = 32
    scaling = PowerOfTwoScaling("floor")

    def __post_init__(self) -> None:
        self._check_mantissa()
        self._check_block()

    def __str__(self) -> str:
        return join_name(f"bfp{self.bits}", self._block_name(32))


@dataclasses.dataclass(frozen=True)
class HBFP(_SharedExponent):
    """HBFPEmulator's block floating point, with e = ceil(log2(amax + 1e-8)).

    A tensor is viewed as (first axis, all the rest) and cut in `tile` x `tile` squares. A power of
    two at a block's top is clipped.

    Args:
      mantissa_bits: the bits of a magnitude, from 1 to 24. The sign is not counted.
      tile: the side of a square. With 0, the whole tensor has one exponent.
    """

    mantissa_bits: int
    tile: int = 24
    scaling = PowerOfTwoScaling("hbfp")

    def __post_init__(self) -> None:
        self._check_mantissa()
        self._check_integer("tile", 0, 2**31 - 1)

    @property
    def block(self) -> Block:
        return (self.tile, self.tile) if self.tile else None

    def __str__(self) -> str:
        return join_name(f"hbfp{self.bits}", self._block_name((24, 24)))


@dataclasses.dataclass(frozen=True)
class MX(SizedByElement):
    """OCP microscaling: saturating elements under a power-of-two scale.

    Args:
      element: a format with no scale, or its name.
      block: a run length, a pair for tiles, "channel" for the whole axis, or None for the tensor.
      scale_rule: the standard's, "floor", can clip a block's largest value; "ceil" never does.

    >>> str(MX("fp4_e2m1", scale_rule="ceil"))
    'mxfp4-ceil'
    """

    element: Element | str
    block: Block = 32
    scale_rule: Literal["floor", "ceil"] = "floor"

    def __post_init__(self) -> None:
        self._check_element()
        self._check_block()
        self._check_choice("scale_rule", ("floor", "ceil"))

    @property
    def scaling(self) -> Scaling:
        return PowerOfTwoScaling(self.scale_rule)

    def __str__(self) -> str:
        names = {element: name for name, element in MX_ELEMENTS.items()}
        head = names.get(self.element, f"{name_of(self.element)}-mx")  # type: ignore[arg-type]
        name = join_name(head, self._block_name(32), self.scale_rule == "ceil" and "ceil")
        return self._registered_name() or name
