"""Frozen dataclasses whose fields are checked by type, and read from TOML, YAML or JSON."""

import contextlib
import dataclasses
import functools
import math
import numbers
import os
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from roundel.config_files import MOST_VALUES, read_settings, unique_keys
from roundel.nesting import check_nesting, limited_nesting
from roundel.spelling import did_you_mean, plain_name

_WORDS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}


@dataclasses.dataclass(frozen=True)
class Config:
    """The base of a frozen dataclass that converts each field to its annotated type.

    Fields may be numbers, booleans, strings, `Literal` names, tuples, other configs, or unions of
    these. A subclass with checks of its own calls `super().__post_init__()` first.

    >>> @dataclasses.dataclass(frozen=True)
    ... class Fit(Config):
    ...     rate: float
    ...     method: Literal["adam", "sgd"] = "sgd"
    >>> Fit.from_dict({"Rate": "1e-3", "method": "Adam"})
    Fit(rate=0.001, method='adam')
    >>> Fit.from_dict({"rat": 1})
    Traceback (most recent call last):
    ValueError: Unknown key 'rat'. Did you mean 'rate'? The keys are rate, method.
    """

    VERSION: ClassVar[int] = 1

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(type(self))
        for field in dataclasses.fields(self):
            value = _convert(getattr(self, field.name), hints[field.name], field.name)
            object.__setattr__(self, field.name, value)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any], **overrides: Any) -> Self:
        """Build the config from settings by name, in any letter case. `overrides` win."""
        with limited_nesting("The config"):
            check_nesting(settings, MOST_VALUES)
            named = unique_keys((plain_name(key), value) for key, value in settings.items())
            return cls._from_fields(named | overrides)

    @classmethod
    def _from_fields(cls, values: dict[str, Any]) -> Self:
        version = _convert(values.pop("version", cls.VERSION), int, "version")
        if version != cls.VERSION:
            raise ValueError(
                f"The settings have version {version}, but this roundel reads version "
                f"{cls.VERSION}. Correct `version`, or upgrade roundel."
            )
        fields = {field.name: field for field in dataclasses.fields(cls)}
        for key in values:
            if key not in fields:
                hint = did_you_mean(key, fields)
                raise ValueError(f"Unknown key {key!r}.{hint} The keys are {', '.join(fields)}.")
        missing = [
            name
            for name, field in fields.items()
            if name not in values and field.default is field.default_factory is dataclasses.MISSING
        ]
        if missing:
            raise ValueError(f"Give a value for {', '.join(missing)}: there is no default.")
        return cls(**values)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Read the config from a `.toml`, `.yaml`, `.yml` or `.json` file. `overrides` win."""
        try:
            return cls.from_dict(read_settings(Path(path)), **overrides)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error

    def to_dict(self) -> dict[str, Any]:
        """The settings and their version, ready for JSON; `from_dict` reads them back."""
        return {"version": self.VERSION, **dataclasses.asdict(self)}


def _convert(value: Any, kind: Any, name: str) -> Any:
    """`value` as the type `kind`, or an error that says what the field `name` takes."""
    try:
        return _cast(value, kind, name)
    except TypeError:
        names = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
        hint = did_you_mean(plain_name(value), map(str, names))
        raise ValueError(f"{name} must be {_describe(kind)}, not {value!r}.{hint}") from None


def _cast(value: Any, kind: Any, name: str) -> Any:
    """The spellings that are roundel's own: names in any case, "none", one value for a list."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        is_none = isinstance(value, str | None) and plain_name(value) in ("none", "null", "")
        if is_none and types.NoneType in parts:
            return None
        for part in parts:
            with contextlib.suppress(TypeError):
                return _cast(value, part, name)
    elif origin is Literal:
        for part in parts:
            if plain_name(part) == plain_name(value):
                return part
    elif origin is tuple:
        is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        items = list(value) if is_list else [] if value is None else [value]
        kinds = parts[:1] * len(items) if parts[-1] is Ellipsis else parts
        if len(kinds) == len(items):
            return tuple(_cast(item, each, name) for item, each in zip(items, kinds, strict=True))
    elif kind in (int, float, bool):
        return _scalar(value, kind)
    elif kind is Any or isinstance(value, origin or kind):
        return value.strip() if isinstance(value, str) else value
    elif issubclass(kind, Config) and isinstance(value, Mapping | None):
        try:
            return kind.from_dict(value or {})
        except ValueError as error:
            raise ValueError(f"In {name}: {error}") from None
    raise TypeError


def _scalar(value: Any, kind: type) -> Any:
    """A number or a boolean. pydantic reads those that are written as text, or as another type."""
    if isinstance(value, bool) and kind is not bool:
        raise TypeError
    is_ready = isinstance(value, {int: numbers.Integral, float: numbers.Real, bool: bool}[kind])
    try:
        if not is_ready:
            value = value.strip() if isinstance(value, str) else value
            # By way of either kind of number, so that "1e3" is whole and a large seed is exact.
            value = value if kind is bool else _validator(int | float).validate_python(value)
            value = _validator(kind).validate_python(value)
        if math.isfinite(value):
            return kind(value)
    except (ValueError, OverflowError):
        pass
    raise TypeError


@functools.cache
def _validator(kind: Any) -> Any:
    import pydantic  # Not at the top: a config that is built in Python works without it.

    return pydantic.TypeAdapter(kind)


def _describe(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, parts))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, parts))
    if origin is tuple:
        length = "" if parts[-1] is Ellipsis else f" of {len(parts)}"
        return f"a list{length} (each {_describe(parts[0])})"
    return "null" if kind is types.NoneType else _WORDS.get(kind, "a table of settings")
