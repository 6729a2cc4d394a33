"""A limit on a model's size, in bytes or in bits a weight."""

import math
import numbers
import re
from fractions import Fraction
from typing import NamedTuple, Self

from roundel.formats.base import is_integer

_PREFIXES = ("k", "M", "G", "T")
_UNITS = {
    "b": 1,
    **{f"{prefix.lower()}b": 1000**power for power, prefix in enumerate(_PREFIXES, 1)},
    **{f"{prefix.lower()}ib": 1024**power for power, prefix in enumerate(_PREFIXES, 1)},
}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*([a-z]*)")
_MOST_BITS = 64


class Limit(NamedTuple):
    """One of the two is None."""

    size: int | None
    bits: float | None

    @classmethod
    def of(cls, size: int | str | None, bits: float | None) -> Self:
        """From what a user gave."""
        if (size is None) == (bits is None):
            raise ValueError("A budget is either a size or a number of bits. Give one of the two.")
        if size is not None:
            return cls(parse_size(size), None)
        is_number = isinstance(bits, numbers.Real) and not isinstance(bits, bool)
        if bits is None or not is_number or not 0 < bits <= _MOST_BITS:
            raise ValueError(
                f"bits is the mean width of a weight, above 0 and up to {_MOST_BITS}, such as "
                f"3.5, not {bits!r}."
            )
        return cls(None, float(bits))

    def room(self, count: int, other_bytes: int) -> int:
        """The bytes that `count` weights may take. Only a size also counts `other_bytes`."""
        if self.size is not None:
            return self.size - other_bytes
        return math.floor(Fraction(str(self.bits)) * count / 8)

    def refusal(self, least_bytes: int, count: int) -> ValueError:
        """For a limit below `least_bytes`. The least that it names is rounded up, and so fits."""
        if self.size is None:
            least = f"{math.ceil(Fraction(8000 * least_bytes, count)) / 1000:g} bits a weight"
        else:
            least = f"{size_name(least_bytes)} ({least_bytes} bytes)"
        return ValueError(
            f"A budget of {self} cannot be met: the least is {least}, with each weight in its "
            "smallest format. Raise the budget, or allow smaller formats."
        )

    def __str__(self) -> str:
        return f"{self.bits:g} bits a weight" if self.size is None else size_name(self.size)


def parse_size(size: int | str) -> int:
    """Bytes, from a number of them or from a text with a unit, in any letter case.

    >>> parse_size("91.7MB"), parse_size("2 GiB"), parse_size("4096")
    (91700000, 2147483648, 4096)
    """
    found = _SIZE.fullmatch(str(size).strip().lower())
    if found and (isinstance(size, str) or is_integer(size)):
        amount, unit = Fraction(found[1]), _UNITS.get(found[2] or "b", 0)
        # "3.5" alone is more likely meant as bits or as gigabytes.
        if amount * unit >= 1 and (unit > 1 or amount.denominator == 1):
            return math.floor(amount * unit)
    raise ValueError(
        f"{size!r} is not a size. Give whole bytes, or a number and a unit, such as 92MB or "
        "4.5GiB: kB, MB, GB and TB count in 1000s, and KiB, MiB, GiB and TiB in 1024s."
    )


def size_name(size: int) -> str:
    """A size to five digits, rounded up.

    >>> size_name(91_700_000), size_name(91_700_001), size_name(512)
    ('91.7 MB', '91.701 MB', '512 B')
    """
    digits = len(str(size))
    power, step = min((digits - 1) // 3, len(_PREFIXES)), 10 ** max(digits - 5, 0)
    return f"{-(-size // step) * step / 1000**power:g} {('', *_PREFIXES)[power]}B"
