"""The description of an accumulator, as plain data."""

import dataclasses
import re
from typing import Literal, TypeAlias

from roundel.arrays.quantize import Quantizer, QuantizerLike, as_quantizer
from roundel.formats.base import Format, is_integer, join_name
from roundel.formats.elements import FixedPoint, Float
from roundel.formats.names import FormatLike, as_format
from roundel.ops.accumulators.registers import FixedSum
from roundel.ops.accumulators.units import ALIASES, FLOAT16, FLOAT32, INT8, TF32, UNITS
from roundel.rounding import (
    Rounding,
    down,
    nearest,
    nearest_away,
    needs_noise,
    stochastic,
    toward_zero,
)
from roundel.spelling import did_you_mean

SumFormat: TypeAlias = Float | FixedSum
ROUNDINGS: dict[str, Rounding] = {
    "nearest": nearest,
    "away": nearest_away,
    "trunc": toward_zero,
    "down": down,
    "stochastic": stochastic,
}
_MOST_TERMS, _MOST_ALIGNMENT_BITS = 256, 100


@dataclasses.dataclass(frozen=True, init=False)
class Accumulator:
    """How a product's sums are made: by a named matrix unit, or by hardware of your own.

    Each sum takes its terms in order. A step adds some products to the running sum, and rounds
    once. `str` gives a name that stands for the accumulator wherever one is needed.

    Args:
      format: the running sum's: a `Float`, or fixed point of up to 48 bits, such as "fixed32.16"
        or "int32". A unit's name here is short for `unit`.
      unit: "v100", "a100", "ada", "h100", "b200" or another of docs/accumulators.md. It chooses
        the step by the operands' element types, and its `format` is float32 or float16.
      rounding: of the running sum, after each step.
      terms: the products in a step.
      alignment_bits: cut the products and the running sum toward zero, this many bits below
        their largest exponent, before adding them. None adds them exactly.
      overflow: "saturate", or for fixed point "wrap". By default, what the format does.
      products: a float or fixed-point format to round each product to. None keeps it exact.
      product_rounding: the rounding for that.
      promote: after this many terms, add the running sum to a float32 total, and start from zero.
      result: a format or a quantizer for the finished result.
      inputs: for a unit, a type to widen both operands to, as for FP8 on a unit that has none.

    >>> str(Accumulator("h100", promote=128))
    'h100-promote128'
    >>> str(Accumulator("e8m13", rounding=toward_zero, terms=32, alignment_bits=13))
    'e8m13-trunc-terms32-align13'
    """

    format: SumFormat
    unit: str | None
    rounding: Rounding
    terms: int
    alignment_bits: int | None
    overflow: Literal["wrap"] | None
    products: SumFormat | None
    product_rounding: Rounding
    promote: int | None
    result: Quantizer | None
    inputs: Format | None

    def __init__(
        self,
        format: FormatLike | FixedSum = "float32",
        *,
        unit: str | None = None,
        rounding: Rounding = nearest,
        terms: int = 1,
        alignment_bits: int | None = None,
        overflow: Literal["saturate", "wrap"] | None = None,
        products: FormatLike | FixedSum | None = None,
        product_rounding: Rounding = nearest,
        promote: int | None = None,
        result: QuantizerLike | None = None,
        inputs: FormatLike | None = None,
    ) -> None:
        if unit is None and isinstance(format, str) and format.lower() in (*UNITS, *ALIASES):
            unit, format = format, "float32"
        format = sum_format(format, "The running sum")
        if overflow not in (None, "saturate", "wrap"):
            raise ValueError(
                f'overflow is "saturate", "wrap" or None, not {overflow!r}. For infinity, give a '
                "Float that has one."
            )
        if overflow == "wrap" and isinstance(format, Float):
            raise ValueError(f'Only fixed point wraps, and {format} is a float. Try "int32".')
        if overflow == "saturate" and isinstance(format, Float):
            format = dataclasses.replace(format, overflow="saturate")
        needs_noise(rounding)
        needs_noise(product_rounding)
        vars(self).update(
            format=format,
            unit=None if unit is None else _unit_name(unit),
            rounding=rounding,
            terms=_count("terms", terms, _MOST_TERMS),
            alignment_bits=_optional_count("alignment_bits", alignment_bits, _MOST_ALIGNMENT_BITS),
            overflow="wrap" if overflow == "wrap" else None,
            products=None if products is None else sum_format(products, "A product"),
            product_rounding=product_rounding,
            promote=_optional_count("promote", promote, 2**30),
            result=None if result is None else as_quantizer(result),
            inputs=None if inputs is None else _input_type(inputs),
        )
        (self._check_own if unit is None else self._check_unit)()

    @property
    def needs_key(self) -> bool:
        """Whether anything is rounded at random."""
        roundings = (self.rounding, self.product_rounding)
        return any(map(needs_noise, roundings)) or bool(self.result and self.result.needs_key)

    @property
    def checked(self) -> bool:
        """Whether this is a unit that matches sums recorded on the hardware. AMD's have none."""
        return self.unit is not None and UNITS[self.unit].checked

    def __str__(self) -> str:
        result = self.result
        return join_name(
            self.unit or str(self.format),
            self.unit is not None and self.format != FLOAT32 and str(self.format),
            _rounding_name(self.rounding),
            self.overflow or "",
            self.terms > 1 and f"terms{self.terms}",
            self.alignment_bits is not None and f"align{self.alignment_bits}",
            self.promote is not None and f"promote{self.promote}",
            self.inputs is not None and f"inputs={self.inputs}",
            self.products is not None and f"products={self.products}",
            _rounding_name(self.product_rounding),
            result is not None and f"result={result.format if result.is_plain else result}",
            result is not None and _rounding_name(result.rounding),
        )

    def __repr__(self) -> str:
        return f"<Accumulator {self}>"

    def _check_own(self) -> None:
        if self.inputs is not None:
            raise ValueError("inputs chooses a unit's instruction. Name a unit, or leave it out.")
        if self.products is None and self.product_rounding is not nearest:
            raise ValueError("Exact products are not rounded. Give products a format too.")
        if self.promote and self.promote % self.terms:
            raise ValueError(
                f"promote={self.promote} falls inside a step. Give a multiple of {self.terms}."
            )
        can_be_infinite = isinstance(self.products, Float) and self.products.overflow != "saturate"
        if can_be_infinite and isinstance(self.format, FixedSum):
            raise ValueError(
                f"A product in {self.products} can overflow to what a fixed-point sum cannot hold. "
                f"Use products='{self.products}-saturate'."
            )

    def _check_unit(self) -> None:
        defaults = Accumulator()
        for name in ("rounding", "terms", "alignment_bits", "products", "product_rounding"):
            if getattr(self, name) != getattr(defaults, name):
                raise ValueError(
                    f"{self.unit} has its own {name}. Leave that out, or leave out the unit and "
                    "describe the whole step, as in 'e8m13-trunc-terms32-align13'."
                )
        if self.format not in (FLOAT32, FLOAT16):
            raise ValueError(f"{self.unit} sums in float32 or float16, not in {self.format}.")


def sum_format(format: FormatLike | FixedSum, owner: str) -> SumFormat:
    """A register's format. Here `intN` is plain integers, and fixed point may be wide."""
    if isinstance(format, str):
        name = format.strip().lower()
        if match := re.fullmatch(r"int(\d{1,3})|fixed(\d{1,3})\.(-?\d{1,3})", name):
            return FixedSum(int(match[1] or match[2]), int(match[3] or 0))
    if isinstance(format, FixedSum):
        return format
    format = as_format(format)
    if isinstance(format, FixedPoint) and not format.symmetric:
        return FixedSum(format.total_bits, format.frac_bits)
    if not isinstance(format, Float) or format.mantissa_bits == 0:
        raise ValueError(
            f"{owner} is kept as a float with a mantissa, such as 'e8m13', or in two's complement "
            f"fixed point, such as 'fixed32.16': not in {format}."
        )
    return format


def _input_type(format: FormatLike) -> Format:
    short = {"tf32": TF32, "int8": INT8}
    type = short.get(format.lower(), format) if isinstance(format, str) else format
    if not isinstance(type := as_format(type), Float | FixedPoint):
        raise ValueError(f"inputs is one of a unit's types, such as 'float16', not {type}.")
    return type


def _unit_name(unit: str) -> str:
    name = str(unit).strip().lower()
    if (name := ALIASES.get(name, name)) not in UNITS:
        hint = did_you_mean(name, UNITS)
        raise ValueError(f"Unknown unit {unit!r}.{hint} The units are {', '.join(UNITS)}.")
    return name


def _count(name: str, value: int, most: int) -> int:
    if not is_integer(value) or not 1 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most}, not {value!r}.")
    return int(value)


def _optional_count(name: str, value: int | None, most: int) -> int | None:
    return None if value is None else _count(name, value, most)


def _rounding_name(rounding: Rounding) -> str:
    names = {function: name for name, function in ROUNDINGS.items()} | {nearest: ""}
    return names.get(rounding, getattr(rounding, "__name__", repr(rounding)))
