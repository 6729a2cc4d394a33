"""Formats by name: a head such as `int4`, then options such as `-g64`."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from roundel.formats import registry
from roundel.formats.base import Format, name_of
from roundel.formats.catalog import CATALOG
from roundel.formats.elements import NAMED_FLOATS, Element, FixedPoint, Float
from roundel.formats.elements.logarithmic import Logarithmic
from roundel.formats.elements.p3109 import P3109
from roundel.formats.elements.posit import Posit
from roundel.formats.elements.protocol import check_codes
from roundel.formats.scaled import (
    BFP,
    HBFP,
    MX,
    MX_ELEMENTS,
    NVFP4,
    Int,
    Scaled,
    ScaledFormat,
    element_of,
)
from roundel.formats.scalings.floating import SCALE_DTYPES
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
    **{f"q{bits}_0": Int(bits, 32) for bits in (4, 5, 8)},
}
_HEADS: dict[str, Callable[..., Any]] = {
    r"bfp(\d+)": lambda bits: functools.partial(BFP, bits - 1),
    r"hbfp(\d+)": lambda bits: functools.partial(HBFP, bits - 1),
    r"int(\d+)": lambda bits: functools.partial(Int, bits),
    r"fixed(\d+)\.(-?\d+)": lambda total, frac: functools.partial(FixedPoint, total, frac),
    r"e(\d+)m(\d+)": lambda exponent, mantissa: functools.partial(Float, exponent, mantissa),
    r"posit(\d+)": lambda bits: functools.partial(Posit, bits),
    r"posit(\d+)es(\d+)": lambda bits, es: functools.partial(Posit, bits, es),
    r"lns(\d+)\.(\d+)": lambda bits, frac: functools.partial(Logarithmic, bits, frac),
    r"binary(\d+)p(\d+)se": lambda k, p: functools.partial(P3109, k, p, True, True),
    r"binary(\d+)p(\d+)sf": lambda k, p: functools.partial(P3109, k, p, True, False),
    r"binary(\d+)p(\d+)ue": lambda k, p: functools.partial(P3109, k, p, False, True),
    r"binary(\d+)p(\d+)uf": lambda k, p: functools.partial(P3109, k, p, False, False),
}
_WRAPPERS: dict[str, Callable[..., Format]] = {"mx": MX, "scaled": Scaled}
_FLAGS: dict[str, tuple[str, Any]] = {
    "tensor": ("block", None),
    "channel": ("block", "channel"),
    "sym": ("symmetric", True),
    "asym": ("symmetric", False),
    "absmax": ("full_range", False),
    "absmean": ("rule", "absmean"),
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
_EXAMPLES = [
    *("bfp8", "hbfp8", "int4-g64", "int8-channel", "fixed8.4", "e5m10"),
    *("posit8", "lns8.3", "binary8p4se"),
]
_BETWEEN_OPTIONS = re.compile(r"-(?=[a-z])")

for _name, _format in CATALOG.items():
    registry.add(_name, _format)


class UnknownFormatError(ValueError):
    """A name that is neither built in nor registered."""


def parse_format(name: str) -> Format:
    """The format with this name, in any letter case. `parse_format(str(f)) == f` for every `f`.

    Args:
      name: a head and then options, after hyphens. docs/formats.md lists them.

    >>> parse_format("int4-g32-asym")
    Int(bits=4, group=32, symmetric=False, full_range=True, scale_dtype='float16')
    >>> parse_format("BFP8-t32x32")
    BFP(mantissa_bits=7, block=(32, 32))
    """
    if not isinstance(name, str):
        raise TypeError(f'A format\'s name is a string, such as "mxfp4", not {name!r}.')
    check_name_length(name)
    words = _BETWEEN_OPTIONS.split(name.strip().lower())
    # A registered name may have hyphens of its own.
    heads = ("-".join(words[:count]) for count in range(len(words), 1, -1))
    head = next((head for head in heads if head in registry.FORMATS), words[0])
    build = _builder(_ALIASES.get(head, head), name)
    options = words[len(_BETWEEN_OPTIONS.split(head)) :]
    last = options.index("by") if "by" in options else len(options)
    if last < len(options):  # All that follows is the name of the scale's type.
        options = [*options[:last], "-".join(options[last:])]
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


def register_format(name: str, format: Format) -> Format:
    """Name a format of your own, for files, configs and recipes. Returns the format.

    A file holds only the name, so a program that loads it has to register the same format first.
    A registered element takes `-scaled` and `-mx`, and a scaled format takes another block.

    Args:
      name: a name that no other format has.
      format: an element or a scaled format.

    >>> import roundel as rd
    >>> _ = register_format("thirds", rd.Codebook([-1, -1 / 3, 1 / 3, 1]))
    >>> str(rd.Scaled("thirds", block=64))
    'thirds-scaled-g64'
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z]\w*(-\w+)*", name, re.ASCII | re.I):
        raise ValueError(
            f"A format's name is a letter, then letters, digits, _ and -: not {name!r}."
        )
    check_name_length(name)
    name, format = name.lower(), as_format(format)
    known = _read(name)
    if known == format:
        return format
    # A notebook's cell that runs again defines its classes anew.
    if known is not None and not (name in registry.FORMATS and repr(known) == repr(format)):
        raise ValueError(f"{name!r} is already the name of {known!r}. Choose another name.")
    check_codes(element_of(format))
    if _has_name(format):
        registry.FORMATS[name] = format  # Files go on holding the name that more programs know.
    else:
        registry.add(name, format)
    return format


def require_name(format: Format, owner: str) -> None:
    """Refuse a format that could not be read back from a file."""
    if not _has_name(format):
        raise ValueError(
            f"{owner!r} is in {format}, which has no name that `load` could read. Call "
            "roundel.register_format(name, format), before saving and before loading."
        )


def is_users(name: str) -> bool:
    """Whether a part of a name is one that the user registered, and so could register otherwise."""
    return any(f"-{own}-" in f"-{name}-" for own in registry.FORMATS.keys() - CATALOG.keys())


def _has_name(format: Format) -> bool:
    return _read(name_of(format)) == format


def _read(name: str) -> Format | None:
    try:
        return parse_format(name)
    except ValueError:
        return None


def check_name_length(name: str) -> None:
    if len(name) > _LONGEST_NAME:
        raise ValueError(
            f"{name[:40]!r}... is no name: one has at most {_LONGEST_NAME} characters."
        )


def as_format(format: FormatLike) -> Format:
    """A format, from itself or from its name."""
    if isinstance(format, str):
        return parse_format(format)
    if not isinstance(format, Element | ScaledFormat):
        raise TypeError(
            f'A format is needed, such as roundel.BFP(7) or the name "mxfp4", not {format!r}. '
            "Your own is an instance of a subclass of roundel.Element, or a roundel.BlockScaled."
        )
    format._check()
    return format


def _builder(head: str, name: str) -> functools.partial[Any]:
    if named := _NAMED.get(head) or registry.FORMATS.get(head):
        return functools.partial(_changed, named)
    for pattern, builder in _HEADS.items():
        if match := re.fullmatch(pattern, head):
            return builder(*map(int, match.groups()))
    examples = [*_NAMED, *registry.FORMATS, *_EXAMPLES]
    variants = [known for known in examples if known.startswith(f"{head}_")]
    hint = did_you_mean(head, variants[:1] or examples)
    raise UnknownFormatError(
        f"Unknown format {name!r}.{hint} Names look like: {', '.join(examples)}. "
        "For one of your own, call roundel.register_format first."
    )


def _changed(format: Any, **settings: Any) -> Format:
    if "specials" in settings and format.overflow == "inf":
        settings.setdefault("overflow", None)  # The default, which has to follow `specials`.
    return dataclasses.replace(format, **settings) if settings else format


def _with_options(build: functools.partial[Any], options: list[str], name: str) -> Format:
    kind: Any = type(build.args[0]) if build.func is _changed else build.func
    fields = list(getattr(kind, "__dataclass_fields__", ()))
    if build.func is not _changed:  # Without those that the head gave.
        fields = fields[len(build.args) :]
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
    if match := re.fullmatch(r"(target|ceiling|least)(\d+(\.\d+)?(e-\d+)?)", option):
        return match[1], float(match[2])
    if option.startswith("by-"):
        return "scale_dtype", option.removeprefix("by-")
    known = ", ".join(["g64", "t32x32", "bias7", "by-e5m2", *_FLAGS, *_WRAPPERS])
    raise UnknownFormatError(f"Unknown option {option!r} in {name!r}. Options look like: {known}.")
