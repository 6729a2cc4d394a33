"""What the formats with a scale share: the checks of their fields, and parts of their names."""

import numbers
import operator
from typing import TYPE_CHECKING, Any, Literal

import jax.numpy as jnp

from roundel.formats import registry
from roundel.formats.base import Format, is_integer, join_name, name_of
from roundel.formats.elements import NAMED_FLOATS, Element
from roundel.formats.scalings.floating import SCALE_DTYPES
from roundel.formats.scalings.protocol import Block

_JAX_NAMES = {
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
    "float8_e4m3": "e4m3",
    "float8_e3m4": "e3m4",
    "float4_e2m1fn": "fp4_e2m1",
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


def element_of(format: Format) -> Element:
    """The type of a format's codes."""
    element = format.element if isinstance(format, ScaledFormat) else format
    assert isinstance(element, Element)
    return element


def _parsed(name: str) -> Format | None:
    if name in NAMED_FLOATS:
        return NAMED_FLOATS[name]
    from roundel.formats.names import parse_format  # It reads this module's names too.

    try:
        return parse_format(name)
    except ValueError:
        return None
