"""What every format has in common."""

import abc
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any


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
        value = getattr(self, field)
        if value not in choices:
            raise ValueError(
                f"{type(self).__name__}'s {field} must be one of "
                f"{', '.join(map(repr, choices))}, not {value!r}."
            )


def is_integer(value: Any) -> bool:
    """True for Python's and NumPy's integers, but not for booleans."""
    return hasattr(value, "__index__") and not isinstance(value, bool)


def join_name(head: str, *options: str | bool) -> str:
    """A format's name, from its head and the options that apply."""
    return "-".join([head, *(option for option in options if isinstance(option, str) and option)])
