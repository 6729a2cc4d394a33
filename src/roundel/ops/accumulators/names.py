"""Accumulators by name: a unit or the running sum's format, then options such as `-promote128`."""

import dataclasses
import re

from roundel.arrays.quantize import Quantizer
from roundel.formats.names import check_name_length
from roundel.ops.accumulators.accumulator import ROUNDINGS, Accumulator, sum_format
from roundel.ops.accumulators.units import ALIASES, UNITS
from roundel.rounding import Rounding, nearest
from roundel.spelling import did_you_mean

_COUNTS = {"terms": "terms", "align": "alignment_bits", "promote": "promote"}
_ROLES = ("inputs", "products", "result")
_EXAMPLES = "h100-promote128, a100-float16, bfloat16, e8m13-trunc-terms32-align13, int24-wrap"


@dataclasses.dataclass
class _Part:
    """A format's name, word by word, and the rounding that followed it."""

    words: list[str]
    rounding: Rounding | None = None

    @property
    def format(self) -> str:
        return "-".join(self.words)


def parse_accumulator(name: str) -> Accumulator:
    """The accumulator with this name, in any letter case. `str` gives the name back.

    Args:
      name: a unit or a format, and then options after hyphens. docs/accumulators.md lists them.

    >>> parse_accumulator("H100-promote128") == Accumulator("h100", promote=128)
    True
    >>> str(parse_accumulator("int24-wrap-products=fixed16.0-down"))
    'int24-wrap-products=int16-down'
    """
    check_name_length(name)
    try:
        return _parsed(re.split(r"-(?=[a-z])", name.strip().lower()))
    except ValueError as error:
        raise ValueError(f"In the accumulator {name!r}: {error}") from None


def as_accumulator(accumulator: Accumulator | str) -> Accumulator:
    """An accumulator, from itself or from its name."""
    if isinstance(accumulator, str):
        return parse_accumulator(accumulator)
    if not isinstance(accumulator, Accumulator):
        raise TypeError(
            f"An Accumulator is needed, or a name such as 'h100' or 'e8m13', not {accumulator!r}."
        )
    return accumulator


def _parsed(words: list[str]) -> Accumulator:
    length = next((n for n in (2, 1) if "-".join(words[:n]) in (*UNITS, *ALIASES)), 0)
    unit, parts, counts = "-".join(words[:length]) or None, {"sum": _Part([])}, {}
    part, overflow = parts["sum"], None
    for word in words[length:]:
        role, _, head = word.partition("=")
        count = re.fullmatch(r"(terms|align|promote)(\d+)", word)
        if head and role in _ROLES and role not in parts:
            part = parts[role] = _Part([head])
        elif count and _COUNTS[count[1]] not in counts:
            counts[_COUNTS[count[1]]] = int(count[2])
        elif word in ROUNDINGS and part.rounding is None and part is not parts.get("inputs"):
            part.rounding = ROUNDINGS[word]
        elif word in ("wrap", "saturate") and part is parts["sum"] and overflow is None:
            overflow = word
        else:
            part.words.append(word)

    running, products, result = (parts.get(role, _Part([])) for role in ("sum", *_ROLES[1:]))
    try:
        format = sum_format(running.format or ("float32" if unit else words[0]), "The running sum")
    except ValueError as error:
        hint = "" if unit else did_you_mean(words[0], UNITS)
        raise ValueError(
            f"it is not a unit ({', '.join(UNITS)}) or a format, with each option once, as in "
            f"{_EXAMPLES}.{hint} {error}"
        ) from None
    return Accumulator(
        format,
        unit=unit,
        rounding=running.rounding or nearest,
        overflow=overflow,  # type: ignore[arg-type]
        products=products.format or None,
        product_rounding=products.rounding or nearest,
        result=Quantizer(result.format, result.rounding or nearest) if result.words else None,
        inputs=parts["inputs"].format if "inputs" in parts else None,
        **counts,
    )
