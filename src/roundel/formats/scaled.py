"""Formats in which a block of elements shares a scale.

Each class is a preset of one description: an `element` type, a `block` shape and a `scaling`.
The code that quantizes reads those three and nothing else.
"""

import dataclasses
import operator
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import jax.numpy as jnp

from roundel.formats.base import Format, is_integer, join_name
from roundel.formats.elements import NAMED_FLOATS, Element, FixedPoint, Float

Block: TypeAlias = int | tuple[int, int] | Literal["channel"] | None
"""Runs along an axis, tiles of two axes, the whole of an axis, or the whole tensor."""

SCALE_DTYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
MX_ELEMENTS: dict[str, Element] = {
    "mxfp8_e4m3": NAMED_FLOATS["fp8_e4m3"],
    "mxfp8_e5m2": NAMED_FLOATS["fp8_e5m2"],
    "mxfp6_e2m3": NAMED_FLOATS["fp6_e2m3"],
    "mxfp6_e3m2": NAMED_FLOATS["fp6_e3m2"],
    "mxfp4": NAMED_FLOATS["fp4_e2m1"],
    "mxint8": FixedPoint(8, 6, symmetric=True),
}


@dataclasses.dataclass(frozen=True)
class PowerOfTwoScaling:
    """An E8M0 scale. With emax the element's top exponent, the rules give

    floor: 2^(floor(log2 amax) - emax);  ceil: 2^ceil(log2(amax / largest element));
    hbfp: 2^(ceil(log2(amax + 1e-8)) - 1).
    """

    rule: Literal["floor", "ceil", "hbfp"]


@dataclasses.dataclass(frozen=True)
class FloatScaling:
    """A scale rounded to `dtype`. Before that, the rules give

    absmax: amax / largest element;  extreme: the signed extreme / lowest element;
    minmax: (max - min) / the elements' span, with a zero point.
    """

    rule: Literal["absmax", "extreme", "minmax"]
    dtype: str


@dataclasses.dataclass(frozen=True)
class TwoLevelScaling:
    """An E4M3 scale for each block, under one float32 scale for the tensor."""

    subnormals: bool = False


Scaling: TypeAlias = PowerOfTwoScaling | FloatScaling | TwoLevelScaling


class ScaledFormat(Format):
    """Elements times a scale that a block shares. A NaN or an infinity makes its block NaN."""

    if TYPE_CHECKING:  # Each is a field in some presets and a property in others.
        element: Any
        block: Any
        scaling: Any

    @property
    def exact_in_bfloat16(self) -> bool:
        return isinstance(self.scaling, PowerOfTwoScaling) and self.element.exact_in_bfloat16

    def _check_block(self, field: str = "block") -> None:
        block = getattr(self, field)
        if block is None or block == "channel":
            return
        is_tile = isinstance(block, tuple | list) and len(block) == 2
        sides = block if is_tile else [block]
        if not all(is_integer(side) and side > 0 for side in sides):
            raise ValueError(
                f"{type(self).__name__}'s {field} must be a positive run length, a pair for tiles, "
                f'"channel" for a whole axis, or None for the whole tensor, not {block!r}.'
            )
        self._set(field, tuple(map(int, sides)) if is_tile else operator.index(block))

    def _check_element(self) -> None:
        element = self.element
        if isinstance(element, str):
            element = NAMED_FLOATS.get(element, element)
        if not isinstance(element, Element) or element.max <= 0:
            raise TypeError(
                f"{type(self).__name__}'s element must be a Float, a FixedPoint with positive "
                f"values, or one of {', '.join(NAMED_FLOATS)}, not {element!r}."
            )
        if isinstance(element, Float):  # A scale rule may put the largest value out of range.
            element = dataclasses.replace(element, overflow="saturate")
        self._set("element", element)

    def _check_scale_dtype(self, dtype: Any) -> None:
        self._set("scale_dtype", dtype if isinstance(dtype, str) else jnp.dtype(dtype).name)
        self._check_choice("scale_dtype", list(SCALE_DTYPES))

    def _block_name(self, default: Block | Literal[""] = "") -> str:
        if self.block == default:
            return ""
        if isinstance(self.block, tuple):
            return "t{}x{}".format(*self.block)
        return f"g{self.block}" if isinstance(self.block, int) else self.block or "tensor"


class _SizedByElement(ScaledFormat):
    @property
    def bits(self) -> int:
        return int(self.element.bits)


class _SharedExponent(_SizedByElement):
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

    A tensor is viewed as (first axis, all the rest) and cut in `tile` x `tile` squares;
    `tile=0` gives the whole tensor one exponent. A power of two at a block's top is clipped.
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
class MX(_SizedByElement):
    """OCP microscaling: saturating elements under a power-of-two scale.

    The standard's `scale_rule`, "floor", can clip a block's largest value; "ceil" never does.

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
        head = next((n for e, n in names.items() if e == self.element), f"{self.element}-mx")
        return join_name(head, self._block_name(32), self.scale_rule == "ceil" and "ceil")


@dataclasses.dataclass(frozen=True)
class NVFP4(_SizedByElement):
    """NVIDIA's 4-bit format: E2M1 elements, E4M3 block scales and a float32 tensor scale.

    Block scales stop at 2^-6, as in torchao. With `subnormal_scales` they go on down to 2^-9 and
    then to zero, as in Transformer Engine.
    """

    block: Block = 16
    subnormal_scales: bool = False
    element = NAMED_FLOATS["fp4_e2m1"]

    def __post_init__(self) -> None:
        self._check_block()
        self._check_choice("subnormal_scales", (False, True))

    @property
    def scaling(self) -> Scaling:
        return TwoLevelScaling(self.subnormal_scales)

    def __str__(self) -> str:
        return join_name("nvfp4", self._block_name(16), self.subnormal_scales and "subscales")


@dataclasses.dataclass(frozen=True)
class Int(ScaledFormat):
    """Integers from -n to n - 1, where n = 2^(bits - 1), times a float scale for each group.

    Args:
      bits: the width of a code.
      group: a run length, a pair for tiles, "channel" for the whole axis, or None for the tensor.
      symmetric: if false, the range from min to max is covered, with an integer zero point.
      full_range: for symmetric grids. If true, the scale is -(signed extreme) / n, so that no code
        is wasted and half of the scales are negative. If false, it is amax / (n - 1).
      scale_dtype: "float16", "bfloat16" or "float32". Scales stay within its finite range.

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
        return join_name(
            f"int{self.bits}",
            self._block_name(),
            not self.symmetric and "asym",
            not self.full_range and "absmax",
            self.scale_dtype != "float16" and SCALE_DTYPES[self.scale_dtype],
        )


@dataclasses.dataclass(frozen=True)
class Scaled(_SizedByElement):
    """Any element type under the float scale amax / largest element, as in FP8 training.

    >>> str(Scaled("fp8_e4m3", block=128))
    'fp8_e4m3-scaled-g128'
    """

    element: Element | str
    block: Block = None
    scale_dtype: Any = "float32"

    def __post_init__(self) -> None:
        self._check_element()
        self._check_block()
        self._check_scale_dtype(self.scale_dtype)

    @property
    def scaling(self) -> Scaling:
        return FloatScaling("absmax", self.scale_dtype)

    def __str__(self) -> str:
        dtype = self.scale_dtype != "float32" and SCALE_DTYPES[self.scale_dtype]
        return join_name(f"{self.element}-scaled", self._block_name(None), dtype)


def element_of(format: Format) -> Element:
    """The type of a format's codes."""
    element = format.element if isinstance(format, ScaledFormat) else format
    assert isinstance(element, Element)
    return element
