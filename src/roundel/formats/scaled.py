"""Formats in which a block of elements shares a scale.

Each class is a preset of one description: an `element` type, a `block` shape and a `scaling`.
The code that quantizes reads those three and nothing else.
"""

import dataclasses
import numbers
import operator
from typing import TYPE_CHECKING, Any, Literal

import jax.numpy as jnp

from roundel.formats import registry
from roundel.formats.base import Format, is_integer, join_name, name_of
from roundel.formats.elements import NAMED_FLOATS, Element, FixedPoint
from roundel.formats.scalings.floating import SCALE_DTYPES, FloatScaling
from roundel.formats.scalings.power_of_two import PowerOfTwoScaling
from roundel.formats.scalings.protocol import Block as Block
from roundel.formats.scalings.protocol import Scaling
from roundel.formats.scalings.two_level import TwoLevelScaling

_JAX_NAMES = {
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
    "float8_e4m3": "e4m3",
    "float8_e3m4": "e3m4",
    "float4_e2m1fn": "fp4_e2m1",
}
MX_ELEMENTS: dict[str, Element] = {
    "mxfp8_e4m3": NAMED_FLOATS["fp8_e4m3"],
    "mxfp8_e5m2": NAMED_FLOATS["fp8_e5m2"],
    "mxfp6_e2m3": NAMED_FLOATS["fp6_e2m3"],
    "mxfp6_e3m2": NAMED_FLOATS["fp6_e3m2"],
    "mxfp4": NAMED_FLOATS["fp4_e2m1"],
    "mxint8": FixedPoint(8, 6, symmetric=True),
}


class ScaledFormat(Format):
    """Elements times a scale that a block shares. A NaN or an infinity makes its block NaN."""

    if TYPE_CHECKING:  # Each is a field in some presets and a property in others.
        element: Any
        block: Any
        scaling: Any

    @property
    def exact_in_bfloat16(self) -> bool:
        return bool(self.scaling.is_power_of_two and self.element.exact_in_bfloat16)

    def _registered_name(self) -> str | None:
        """Its own, or that of a format that differs only in its block, with the block's."""
        if name := super()._registered_name():
            return name
        others = {key: value for key, value in vars(self).items() if key not in ("block", "group")}
        for format, name in registry.NAMES.items():
            if type(format) is type(self) and others.items() <= vars(format).items():
                return join_name(name, self._block_name())
        return None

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
            element = _parsed(element)
        if not isinstance(element, Element):
            raise TypeError(
                f"{type(self).__name__}'s element must be a format with no scale, such as a Float, "
                f"a Codebook or one of {', '.join(NAMED_FLOATS)}, not {self.element!r}."
            )
        element._check()
        if element.max <= 0:
            raise TypeError(f"{type(self).__name__}'s element must be able to be positive.")
        # A scale rule may put the largest value out of range.
        self._set("element", element._saturating())

    def _check_scale_dtype(self, dtype: Any) -> None:
        """Keeps the name of a type that is stored as itself, and any other as an element."""
        given = dtype if isinstance(dtype, str | Element) else jnp.dtype(dtype).name
        kind = _parsed(_JAX_NAMES.get(given, given)) if isinstance(given, str) else given
        if not isinstance(kind, Element):
            raise ValueError(
                f"{type(self).__name__}'s scale_dtype must be 'float16', 'bfloat16', 'float32', or "
                f"a format with no scale such as 'fp8_e4m3', not {given!r}."
            )
        kind._check()
        self._set("scale_dtype", str(kind) if str(kind) in SCALE_DTYPES else kind)

    def _scale_name(self, default: str) -> str:
        dtype = vars(self)["scale_dtype"]
        if isinstance(dtype, Element):
            return f"by-{name_of(dtype)}"
        return "" if dtype == default else SCALE_DTYPES[dtype]

    def _check_number(self, field: str, low: float, high: float) -> None:
        value = getattr(self, field)
        if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
            raise ValueError(
                f"{type(self).__name__}'s {field} must be a number from {low:g} to {high:g}, "
                f"not {value!r}."
            )
        self._set(field, float(value))

    def _block_name(self, default: Block | Literal[""] = "") -> str:
        if self.block == default:
            return ""
        if isinstance(self.block, tuple):
            return "t{}x{}".format(*self.block)
        return f"g{self.block}" if isinstance(self.block, int) else self.block or "tensor"


class SizedByElement(ScaledFormat):
    @property
    def bits(self) -> int:
        return int(self.element.bits)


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
class MX(SizedByElement):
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
        head = names.get(self.element, f"{name_of(self.element)}-mx")  # type: ignore[arg-type]
        name = join_name(head, self._block_name(32), self.scale_rule == "ceil" and "ceil")
        return self._registered_name() or name


@dataclasses.dataclass(frozen=True)
class NVFP4(SizedByElement):
    """NVIDIA's 4-bit format: E2M1 elements, E4M3 block scales and a float32 tensor scale.

    Block scales stop at 2^-6, as in torchao. With `subnormal_scales` they go on down to 2^-9 and
    then to zero, as in Transformer Engine.

    A block's amax is aimed at the element `target`, and the largest block's scale at `ceiling`.
    Stochastic rounding never clips under a target of 6 * 16 / 17.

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


@dataclasses.dataclass(frozen=True)
class BlockScaled(SizedByElement):
    """Any element type, in any block, under any `Scaling`. `register_format` gives it a name."""

    element: Element | str
    block: Block
    scaling: Scaling

    def __post_init__(self) -> None:
        self._check_element()
        self._check_block()
        if not isinstance(self.scaling, Scaling):
            raise TypeError(
                "BlockScaled's scaling must be an instance of a subclass of roundel.Scaling, "
                f"not {self.scaling!r}."
            )
        self._check()
        self.scaling.check(element_of(self), self.block)


def element_of(format: Format) -> Element:
    """The type of a format's codes."""
    element = format.element if isinstance(format, ScaledFormat) else format
    assert isinstance(element, Element)
    return element


def _number_name(option: str, value: float) -> str:
    return f"{option}{value!r}".removesuffix(".0")


def _parsed(name: str) -> Format | None:
    if name in NAMED_FLOATS:
        return NAMED_FLOATS[name]
    from roundel.formats.names import parse_format  # It reads this module's names too.

    try:
        return parse_format(name)
    except ValueError:
        return None
