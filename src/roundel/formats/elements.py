"""Element types: formats with no scale."""

import dataclasses
import math
from typing import Literal, TypeAlias

from roundel.formats.base import Format, join_name


@dataclasses.dataclass(frozen=True)
class FixedPoint(Format):
    """Two's complement integers of `total_bits` bits, times 2^-`frac_bits`.

    Values beyond the range saturate, infinities too. `symmetric` leaves out the lowest code.

    >>> FixedPoint(8, 3).min, FixedPoint(8, 3).max
    (-16.0, 15.875)
    """

    total_bits: int
    frac_bits: int
    symmetric: bool = False

    def __post_init__(self) -> None:
        self._check_choice("symmetric", (False, True))
        self._check_integer("total_bits", 1 + self.symmetric, 25, " (the most that float32 holds)")
        why = " (one bit is the sign, and the range has to fit float32)"
        self._check_integer("frac_bits", self.total_bits - 127, self.total_bits - 1, why)

    @property
    def bits(self) -> int:
        return self.total_bits

    @property
    def exact_in_bfloat16(self) -> bool:
        return self.total_bits <= 9

    @property
    def smallest(self) -> float:
        """The step between neighbours."""
        return 2.0**-self.frac_bits

    @property
    def max(self) -> float:
        return (2 ** (self.total_bits - 1) - 1) * self.smallest

    @property
    def min(self) -> float:
        return -self.max if self.symmetric else -self.max - self.smallest

    @property
    def has_nan(self) -> bool:
        return False

    def __str__(self) -> str:
        return join_name(f"fixed{self.total_bits}.{self.frac_bits}", self.symmetric and "sym")


@dataclasses.dataclass(frozen=True)
class Float(Format):
    """A sign, an exponent and a mantissa; as in IEEE 754 unless told otherwise.

    Args:
      exponent_bits: the width of the exponent field.
      mantissa_bits: the stored bits, without the leading one.
      bias: 2^(exponent_bits - 1) - 1 by default.
      subnormals: if false, nothing lies between zero and the smallest normal value.
      specials: which codes are not numbers. "ieee": the top exponent holds infinity and NaN.
        "nan": only the last code of each sign, which is NaN. "none": every code is a number.
      overflow: what a value beyond the range, or an infinity, becomes: "inf", "nan" or
        "saturate". The default is "inf" where there is one, and "saturate" otherwise.

    >>> Float(5, 10).max, Float(4, 3).max, Float(4, 3, specials="nan").max
    (65504.0, 240.0, 448.0)
    """

    exponent_bits: int
    mantissa_bits: int
    _: dataclasses.KW_ONLY
    bias: int | None = None
    subnormals: bool = True
    specials: Literal["ieee", "nan", "none"] = "ieee"
    overflow: Literal["inf", "nan", "saturate"] | None = None

    def __post_init__(self) -> None:
        self._check_integer("exponent_bits", 1, 8, " (float32 has 8)")
        self._check_integer("mantissa_bits", 0, 23, " (float32 has 23)")
        self._check_choice("subnormals", (False, True))
        self._check_choice("specials", ("ieee", "nan", "none"))
        top_field = self.max_code >> self.mantissa_bits
        if top_field < 1:
            raise ValueError(
                f"Float({self.exponent_bits}, {self.mantissa_bits}) has no normal value left "
                'beside its special codes. Add an exponent bit, or pass specials="none".'
            )
        if top_field > 254:
            raise ValueError(
                "With 8 exponent bits and a finite top exponent, a Float does not fit in float32. "
                'Use specials="ieee", or 7 exponent bits.'
            )
        if self.bias is None:
            self._set("bias", self._default_bias)
        self._check_integer("bias", top_field - 127, 127, " (the range has to fit float32)")
        if self.overflow is None:
            self._set("overflow", self._default_overflow)
        possible = ["inf"] * (self.specials == "ieee") + ["nan"] * self.has_nan + ["saturate"]
        self._check_choice("overflow", possible)

    @property
    def _default_bias(self) -> int:
        return int(2 ** (self.exponent_bits - 1)) - 1

    @property
    def _default_overflow(self) -> str:
        return "inf" if self.specials == "ieee" else "saturate"

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def exact_in_bfloat16(self) -> bool:
        return self.mantissa_bits <= 7

    @property
    def has_nan(self) -> bool:
        return self.specials == "nan" or (self.specials == "ieee" and self.mantissa_bits > 0)

    @property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        reserved = {"ieee": 1 << self.mantissa_bits, "nan": 1, "none": 0}[self.specials]
        return (1 << (self.bits - 1)) - 1 - reserved

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value."""
        assert self.bias is not None
        return 1 - self.bias

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        return 2.0 ** (self.min_exponent - self.mantissa_bits * self.subnormals)

    @property
    def max(self) -> float:
        field, mantissa = divmod(self.max_code, 1 << self.mantissa_bits)
        return math.ldexp(1 + mantissa / 2**self.mantissa_bits, field - 1 + self.min_exponent)

    @property
    def min(self) -> float:
        return -self.max

    def __str__(self) -> str:
        for name, element in NAMED_FLOATS.items():
            if element == self:
                return name
        return join_name(
            f"e{self.exponent_bits}m{self.mantissa_bits}",
            self.bias != self._default_bias and f"bias{self.bias}",
            not self.subnormals and "nosub",
            {"ieee": "", "nan": "fn", "none": "finite"}[self.specials],
            self.overflow != self._default_overflow and str(self.overflow),
        )


Element: TypeAlias = FixedPoint | Float

NAMED_FLOATS = {
    "float32": Float(8, 23),
    "float16": Float(5, 10),
    "bfloat16": Float(8, 7),
    "fp8_e4m3": Float(4, 3, specials="nan"),
    "fp8_e5m2": Float(5, 2, overflow="saturate"),
    "fp6_e2m3": Float(2, 3, specials="none"),
    "fp6_e3m2": Float(3, 2, specials="none"),
    "fp4_e2m1": Float(2, 1, specials="none"),
}
