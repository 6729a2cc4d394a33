"""Formats by name: a head such as `int4`, then options such as `-g64`."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from roundel.formats.base import Format
from roundel.formats.elements import NAMED_FLOATS, Element, FixedPoint, Float
from roundel.formats.scaled import BFP, HBFP, MX, MX_ELEMENTS, NVFP4, SCALE_DTYPES, Int, Scaled
from roundel.spelling import did_you_mean

FormatLike: TypeAlias = Format | str

_LONGEST_NAME = 200
_ALIASES = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp4": "fp4_e2m1",
    "mxfp8": "mxfp8_e4m3",
    "mxfp6": "mxfp6_e2m3",
    "mxfp4_e2m1": "mxfp4",
}
_NAMED: dict[str, Format] = {
    **NAMED_FLOATS,
    **{name: MX(element) for name, element in MX_ELEMENTS.items()},
    "nvfp4": NVFP4(),
}
_HEADS: dict[str, Callable[..., Any]] = {
    r"bfp(\d+)": lambda bits: functools.partial(BFP, bits - 1),
    r"hbfp(\d+)": lambda bits: functools.partial(HBFP, bits - 1),
    r"int(\d+)": lambda bits: functools.partial(Int, bits),
    r"fixed(\d+)\.(-?\d+)": lambda total, frac: functools.partial(FixedPoint, total, frac),
    r"e(\d+)m(\d+)": lambda exponent, mantissa: functools.partial(Float, exponent, mantissa),
}
_WRAPPERS: dict[str, Callable[..., Format]] = {"mx": MX, "scaled": Scaled}
_FLAGS: dict[str, tuple[str, Any]] = {
    "tensor": ("block", None),
    "channel": ("block", "channel"),
    "sym": ("symmetric", True),
    "asym": ("symmetric", False),
    "absmax": ("full_range", False),
    "floor": ("scale_rule", "floor"),
    "ceil": ("scale_rule", "ceil"),
    "nosub": ("subnormals", False),
    "subscales": ("subnormal_scales", True),
    "fn": ("specials", "nan"),
    "finite": ("specials", "none"),
    "saturate": ("overflow", "saturate"),
    "nan": ("overflow", "nan"),
    **{short: ("scale_dtype", dtype) for dtype, short in SCALE_DTYPES.items()},
}
_EXAMPLES = [*_NAMED, "bfp8", "hbfp8", "int4-g64", "int8-channel", "fixed8.4", "e5m10"]


def parse_format(name: str) -> Format:
    """The format with this name, in any letter case. `parse_format(str(f)) == f` for every `f`.

    >>> parse_format("int4-g32-asym")
    Int(bits=4, group=32, symmetric=False, full_range=True, scale_dtype='float16')
    >>> parse_format("BFP8-t32x32")
    BFP(mantissa_bits=7, block=(32, 32))
    """
    if not isinstance(name, str):
        raise TypeError(f'A format\'s name is a string, such as "mxfp4", not {name!r}.')
    check_name_length(name)
    head, *options = re.split(r"-(?=[a-z])", name.strip().lower())
    build = _builder(_ALIASES.get(head, head), name)
    split = next((i for i, option in enumerate(options) if option in _WRAPPERS), None)
    if split is not None:
        element = _with_options(build, options[:split], name)
        if not isinstance(element, Element) or element.max <= 0:
            raise ValueError(
                f"In {name!r}, {options[split]!r} must follow a format that has positive values "
                "and no scale of its own, such as fp8_e4m3 or fixed8.0."
            )
        build, options = functools.partial(_WRAPPERS[options[split]], element), options[split + 1 :]
    return _with_options(build, options, name)


def check_name_length(name: str) -> None:
    if len(name) > _LONGEST_NAME:
        raise ValueError(
            f"{name[:40]!r}... is no name: one has at most {_LONGEST_NAME} characters."
        )


def as_format(format: FormatLike) -> Format:
    """A format, from itself or from its name."""
    if isinstance(format, str):
        return parse_format(format)
    if not isinstance(format, Format):
        raise TypeError(
            f'A format is needed, such as roundel.BFP(7) or the name "mxfp4", not {format!r}.'
        )
    return format


def _builder(head: str, name: str) -> functools.partial[Any]:
    if head in _NAMED:
        settings = dict(vars(_NAMED[head]))
        if settings.get("overflow") == "inf":  # The default, which has to follow `specials`.
            del settings["overflow"]
        return functools.partial(type(_NAMED[head]), **settings)
    for pattern, builder in _HEADS.items():
        if match := re.fullmatch(pattern, head):
            return builder(*map(int, match.groups()))
    variants = [known for known in _EXAMPLES if known.startswith(f"{head}_")]
    hint = did_you_mean(head, variants[:1] or _EXAMPLES)
    raise ValueError(f"Unknown format {name!r}.{hint} Names look like: {', '.join(_EXAMPLES)}.")


def _with_options(build: functools.partial[Any], options: list[str], name: str) -> Format:
    kind: Any = build.func
    fields = {field.name for field in dataclasses.fields(kind)}
    settings: dict[str, Any] = {}
    for option in options:
        field, value = _read_option(option, name)
        is_square = value is None or (isinstance(value, tuple) and value[0] == value[1])
        if field == "block" and kind is Int:
            field = "group"
        elif field == "block" and kind is HBFP and is_square:
            field, value = "tile", value[0] if value else 0
        if field not in fields or field in settings:
            raise ValueError(
                f"In {name!r}, the option {option!r} repeats another or does not apply to "
                f"{kind.__name__}. Remove it."
            )
        settings[field] = value
    try:
        return build(**settings)
    except ValueError as error:
        raise ValueError(f"In {name!r}: {error}") from None


def _read_option(option: str, name: str) -> tuple[str, Any]:
    if option in _FLAGS:
        return _FLAGS[option]
    if match := re.fullmatch(r"g(\d+)", option):
        return "block", int(match[1])
    if match := re.fullmatch(r"t(\d+)(?:x(\d+))?", option):
        return "block", (int(match[1]), int(match[2] or match[1]))
    if match := re.fullmatch(r"bias(-?\d+)", option):
        return "bias", int(match[1])
    known = ", ".join(["g64", "t32x32", "bias7", *_FLAGS, *_WRAPPERS])
    raise ValueError(f"Unknown option {option!r} in {name!r}. Options look like: {known}.")
