"""What every format has in common."""

import abc
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from roundel.formats import registry


class NotProvidedError(NotImplementedError, ValueError):
    """An element or a scaling lacks a part of its protocol."""

    def __init__(self, owner: object, member: str, use: str) -> None:
        super().__init__(owner, member, use)

    def __str__(self) -> str:
        owner, member, use = self.args
        return f"{type(owner).__name__} does not implement {member}, which {use} needs. Add it."


class Format(abc.ABC):
    """A frozen, hashable description of a set of numbers. `str` gives its `parse_format` name."""

    if TYPE_CHECKING:  # A field of `Int`, and a property of the others.

        @property
        def bits(self) -> int:
            """The width of one value's code, without its share of a scale."""

    @property
    @abc.abstractmethod
    def exact_in_bfloat16(self) -> bool:
        """Whether every value has at most 8 significant bits."""

    def __str__(self) -> str:
        return self._registered_name() or repr(self)

    def _registered_name(self) -> str | None:
        return registry.NAMES.get(self)

    def _check(self) -> None:
        """What a subclass of the user's may have left out."""
        try:
            hash(self)
        except TypeError as error:
            raise TypeError(
                f"{type(self).__name__} cannot be hashed, which jit needs ({error}). Make it a "
                "dataclass with frozen=True, and give it tuples in place of lists and arrays."
            ) from None

    def _set(self, field: str, value: Any) -> None:
        object.__setattr__(self, field, value)

    def _check_integer(self, field: str, low: int, high: int, why: str = "") -> None:
        value = getattr(self, field)
        label = f"{type(self).__name__}'s {field}"
        if not is_integer(value):
            raise TypeError(f"{label} must be an integer, not {value!r}.")
        if not low <= value <= high:
            raise ValueError(f"{label} must be from {low} to {high}{why}, not {value}.")
        self._set(field, operator.index(value))

    def _check_choice(self, field: str, choices: Sequence[Any]) -> None:
        check_choice(self, field, choices)


def check_choice(owner: object, field: str, choices: Sequence[object]) -> None:
    value = getattr(owner, field)
    if value not in choices:
        raise ValueError(
            f"{type(owner).__name__}'s {field} must be one of "
            f"{', '.join(map(repr, choices))}, not {value!r}."
        )


def is_integer(value: Any) -> bool:
    """True for Python's and NumPy's integers, but not for booleans."""
    return hasattr(value, "__index__") and not isinstance(value, bool)


def join_name(head: str, *options: str | bool) -> str:
    """A format's name, from its head and the options that apply."""
    return "-".join([head, *(option for option in options if isinstance(option, str) and option)])


def name_of(format: Format) -> str:
    """The name that a file holds. It is `str`, unless a registered format has its own `__str__`."""
    return format._registered_name() or str(format)
