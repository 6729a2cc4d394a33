"""Frozen dataclasses that pydantic checks by type, and that are read from TOML, YAML or JSON."""

import contextlib
import dataclasses
import functools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from roundel.config_files import MOST_VALUES, read_settings, unique_keys
from roundel.nesting import check_nesting, limited_nesting
from roundel.spelling import did_you_mean, plain_name

_UNIONS = (typing.Union, types.UnionType)
_RULES = {"extra": "forbid", "allow_inf_nan": False, "arbitrary_types_allowed": True}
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
    __pydantic_config__ = _RULES

    def __post_init__(self) -> None:
        kinds = _kinds(type(self))
        values = {name: _respelled(getattr(self, name), kinds[name]) for name in kinds}
        if not all(_has_type(values[name], kinds[name]) for name in kinds):
            values = vars(_validated(type(self), values))
        vars(self).update(values)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any], **overrides: Any) -> Self:
        """Build the config from settings by name, in any letter case. `overrides` win."""
        with limited_nesting("The config"):
            check_nesting(settings, MOST_VALUES)
        return _validated(cls, _by_name(settings) | overrides)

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

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core.core_schema import no_info_wrap_validator_function

        # The wrapper takes over the reference, which a second use of the class goes by.
        schema = dict(handler.resolve_ref_schema(handler(source)))
        return no_info_wrap_validator_function(cls._from_table, schema, ref=schema.pop("ref"))

    @classmethod
    def _from_table(cls, table: Any, validate: Callable[[Any], Self]) -> Self:
        """pydantic calls this for each table of settings, at any depth."""
        from pydantic import ValidationError

        if not isinstance(table, Mapping | None):
            return validate(table)
        given, kinds = _by_name(table or {}), _kinds(cls)
        if _respelled(version := given.pop("version", cls.VERSION), int) != cls.VERSION:
            raise ValueError(
                f"The settings have version {version}, but this roundel reads version "
                f"{cls.VERSION}. Correct `version`, or upgrade roundel."
            )
        try:
            return validate({key: _respelled(given[key], kinds.get(key, Any)) for key in given})
        except ValidationError as error:
            raise ValueError(_explained(error.errors(), given, kinds)) from None


def _validated(config: Any, values: dict[str, Any]) -> Any:
    import pydantic  # Not at the top: values that have their fields' types need no pydantic.

    try:
        return _cached(pydantic.TypeAdapter, config).validate_python(values)
    except pydantic.ValidationError as error:
        raise error.errors()[0]["ctx"]["error"] from None


@functools.cache
def _cached(build: Callable[[Any], Any], config: Any) -> Any:
    return build(config)


def _by_name(table: Mapping[str, Any]) -> dict[str, Any]:
    return unique_keys((plain_name(key), value) for key, value in table.items())


def _kinds(config: Any) -> dict[str, Any]:
    hints = _cached(typing.get_type_hints, config)
    return {field.name: hints[field.name] for field in dataclasses.fields(config)}


def _has_type(value: Any, kind: Any) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in _UNIONS:
        return any(_has_type(value, part) for part in parts)
    if origin is tuple and isinstance(value, tuple):
        parts = parts[:1] * len(value) if ... in parts else parts
        return len(parts) == len(value) and all(map(_has_type, value, parts))
    if origin is Literal:
        return any(value is part for part in parts)
    if kind in (int, float):
        return type(value) is kind and abs(value) < math.inf
    return kind is Any or isinstance(value, origin or kind)


def _respelled(value: Any, kind: Any) -> Any:
    """The spellings that pydantic lacks: names in any case, "none", one value for a list, 1e3."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in _UNIONS:
        is_none = isinstance(value, str | None) and plain_name(value) in ("none", "null", "")
        if is_none and types.NoneType in parts:
            return None
        return _respelled(value, float if float in parts else parts[0])
    if origin is Literal:
        return next((part for part in parts if plain_name(part) == plain_name(value)), value)
    if origin is tuple:
        is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        items = value if is_list else [] if value is None else [value]
        return tuple(_respelled(item, parts[0]) for item in items)
    if isinstance(value, bool) and kind in (int, float):
        return str(value)  # pydantic would take it for 0 or 1.
    if isinstance(value, str | numbers.Integral) and kind is int:
        with contextlib.suppress(ValueError):  # A float would round a large seed.
            return float(value) if isinstance(value, str) and not value.isdecimal() else int(value)
    return value.strip() if isinstance(value, str) else value


def _explained(errors: list[Any], given: dict[str, Any], kinds: dict[str, Any]) -> str:
    """What pydantic found, in a sentence that says what to write."""
    if unknown := [key for key in given if key not in kinds]:
        hint = did_you_mean(unknown[0], kinds)
        return f"Unknown key {unknown[0]!r}.{hint} The keys are {', '.join(kinds)}."
    for error in errors:
        if error["type"] == "value_error":  # From a config's own checks.
            place = f"In {error['loc'][0]}: " if error["loc"] else ""
            return place + str(error["ctx"]["error"])
    name = errors[0]["loc"][0]
    if name not in given:
        return f"Give a value for {name}: there is no default."
    names = [part for part in typing.get_args(kinds[name]) if isinstance(part, str)]
    hint = did_you_mean(plain_name(given[name]), names)
    return f"{name} must be {_describe(kinds[name])}, not {given[name]!r}.{hint}"


def _describe(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in _UNIONS:
        return " or ".join(map(_describe, parts))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, parts))
    if origin is tuple:
        length = "" if parts[-1] is Ellipsis else f" of {len(parts)}"
        return f"a list{length} (each {_describe(parts[0])})"
    return "null" if kind is types.NoneType else _WORDS.get(kind, "a table of settings")
