"""Formats whose blocks share a float."""

import dataclasses
from typing import Any, Literal

from roundel.formats.base import join_name, name_of
from roundel.formats.elements import NAMED_FLOATS, Element, FixedPoint
from roundel.formats.scaled.base import ScaledFormat, SizedByElement, element_of
from roundel.formats.scalings.floating import FloatScaling
from roundel.formats.scalings.protocol import Block, Scaling
from roundel.formats.scalings.two_level import TwoLevelScaling


@dataclasses.dataclass(frozen=True)
class NVFP4(SizedByElement):
    """NVIDIA's 4-bit format: E2M1 elements, E4M3 block scales and a float32 tensor scale.

    Args:
      block: a run length, a pair for tiles, "channel" for the whole axis, or None for the tensor.
      subnormal_scales: if false, block scales stop at 2^-6, as in torchao. If true, they go on down
        to 2^-9 and then to zero, as in Transformer Engine.
      target: the element that a block's amax is aimed at. Stochastic rounding never clips under a
        target of 6 * 16 / 17.
      ceiling: the E4M3 value that the largest block's scale is aimed at.

    >>> str(NVFP4(subnormal_scales=True, target=5.5, ceiling=256))
    'nvfp4-subscales-target5.5-ceiling256'
    """

    block: Block = 16
    subnormal_scales: bool = False
    _: dataclasses.KW_ONLY
    target: float = 6.0
    ceiling: float = 448.0
    element = NAMED_FLOATS["fp4_e2m1"]

    def __post_init__(self) -> None:
        self._check_block()
        self._check_choice("subnormal_scales", (False, True))
        self._check_number("target", 0.5, 64)
        self._check_number("ceiling", 1, 448)

    @property
    def scaling(self) -> Scaling:
        return TwoLevelScaling(self.subnormal_scales, self.target, self.ceiling)

    def __str__(self) -> str:
        return join_name(
            "nvfp4",
            self._block_name(16),
            self.subnormal_scales and "subscales",
            self.target != 6 and _number_name("target", self.target),
            self.ceiling != 448 and _number_name("ceiling", self.ceiling),
        )


@dataclasses.dataclass(frozen=True)
class Int(ScaledFormat):
    """Integers from -n to n - 1, where n = 2^(bits - 1), times a float scale for each group.

    Args:
      bits: the width of a code.
      group: a run length, a pair for tiles, "channel" for the whole axis, or None for the tensor.
      symmetric: if false, the range from min to max is covered, with an integer zero point.
      full_range: for symmetric grids. If true, the scale is -(signed extreme) / n, so that no code
        is wasted and half of the scales are negative. If false, it is amax / (n - 1).
      scale_dtype: "float16", "bfloat16", "float32", or any element type of up to 16 bits, such as
        "fp8_e4m3". Scales stay within its finite range.

    >>> str(Int(4)), str(Int(8, "channel", full_range=False))
    ('int4-g64', 'int8-channel-absmax')
    """

    bits: int
    group: Block = 64
    symmetric: bool = True
    _: dataclasses.KW_ONLY
    full_range: bool = True
    scale_dtype: Any = "float16"

    def __post_init__(self) -> None:
        self._check_integer("bits", 2, 16)
        self._check_block("group")
        self._check_choice("symmetric", (False, True))
        self._check_choice("full_range", (False, True))
        self._check_scale_dtype(self.scale_dtype)
        if not self.symmetric and not self.full_range:
            raise ValueError("A zero point always uses the full range. Drop full_range=False.")
        self.scaling.check(self.element, self.block)

    @property
    def element(self) -> FixedPoint:
        return FixedPoint(self.bits, 0, symmetric=not self.full_range)

    @property
    def block(self) -> Block:
        return self.group

    @property
    def scaling(self) -> Scaling:
        if not self.symmetric:
            return FloatScaling("minmax", self.scale_dtype)
        return FloatScaling("extreme" if self.full_range else "absmax", self.scale_dtype)

    def __str__(self) -> str:
        return self._registered_name() or join_name(
            f"int{self.bits}",
            self._block_name(),
            not self.symmetric and "asym",
            not self.full_range and "absmax",
            self._scale_name("float16"),
        )


@dataclasses.dataclass(frozen=True)
class Scaled(SizedByElement):
    """Any element type under the float scale amax / largest element, as in FP8 training.

    Args:
      element: a format with no scale, or its name.
      block: a run length, a pair for tiles, "channel" for the whole axis, or None for the tensor.
      scale_dtype: as for `Int`.
      rule: with "absmean", the scale is the block's mean magnitude, as in BitNet.
      least: a floor under the amax, or under the mean.
      target: the element that the amax, or the mean, is aimed at. By default it is the largest, or
        1 for the mean. Posits, which are finest near 1, want far less than their largest.

    >>> str(Scaled("fp8_e4m3", block=128)), str(Scaled("fp4_e2m1", 16, "e5m2"))
    ('fp8_e4m3-scaled-g128', 'fp4_e2m1-scaled-g16-by-e5m2')
    """

    element: Element | str
    block: Block = None
    scale_dtype: Any = "float32"
    _: dataclasses.KW_ONLY
    rule: Literal["absmax", "absmean"] = "absmax"
    least: float = 0.0
    target: float | None = None

    def __post_init__(self) -> None:
        self._check_element()
        self._check_block()
        self._check_scale_dtype(self.scale_dtype)
        self._check_choice("rule", ("absmax", "absmean"))
        self._check_number("least", 0, 1e15)
        if self.target is not None:
            self._check_number("target", 1e-15, 1e15)
        self.scaling.check(element_of(self), self.block)

    @property
    def scaling(self) -> Scaling:
        return FloatScaling(self.rule, self.scale_dtype, self.least, self.target)

    def __str__(self) -> str:
        return self._registered_name() or join_name(
            f"{name_of(element_of(self))}-scaled",
            self._block_name(None),
            self.rule == "absmean" and "absmean",
            self.least > 0 and _number_name("least", self.least),
            self.target is not None and _number_name("target", self.target),
            self._scale_name("float32"),
        )


def _number_name(option: str, value: float) -> str:
    return f"{option}{value!r}".removesuffix(".0")
