"""Floating-point elements."""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array

from roundel.formats import float32
from roundel.formats.base import join_name
from roundel.formats.elements.intervals import ToInteger
from roundel.formats.elements.protocol import Element, top_exponent


@dataclasses.dataclass(frozen=True)
class Float(Element):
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

    def round(self, x: Array, to_integer: ToInteger) -> Array:
        exponent = self._step_exponent(x)
        position = self._times_power_of_two(x, -exponent)
        if self.mantissa_bits == 0:
            # Every position is in [1, 2): shift those of odd codes, so that ties find even codes.
            shift = jnp.copysign(((exponent - self.min_exponent) & 1).astype(x.dtype), x)
            integer = to_integer(position - shift) + shift
        else:
            integer = to_integer(position)
        return self._times_power_of_two(integer, exponent)

    def spacing(self, x: Array) -> tuple[Array | float, Array]:
        return 0.0, self._times_power_of_two(jnp.ones_like(x), self._step_exponent(x))

    def to_codes(self, values: Array) -> Array:
        is_nan, stored = jnp.isnan(values), self.mantissa_bits
        binade = jnp.maximum(float32.exponent_of(values), self.min_exponent)
        significand = self._times_power_of_two(jnp.abs(values), stored - binade)
        # A normal significand's leading one carries into the exponent field.
        codes = ((binade - self.min_exponent) << stored) + significand.astype(jnp.int32)
        if self.specials == "ieee":
            codes = jnp.where(jnp.isinf(values), self.max_code + 1, codes)
        sign = jnp.signbit(values).astype(jnp.uint32) << (self.bits - 1)
        nan_code = 2 ** (self.bits - 1) - 1 if self.has_nan else 0
        return jnp.where(is_nan, jnp.uint32(nan_code), codes.astype(jnp.uint32) | sign)

    def from_codes(self, codes: Array) -> Array:
        signed = (codes.astype(jnp.uint32) << (32 - self.bits)).astype(jnp.int32)
        stored = self.mantissa_bits
        magnitude = (signed & float32.MAGNITUDE_MASK) >> (32 - self.bits)
        binade = jnp.maximum((magnitude >> stored) - 1, 0)
        significand = (magnitude - (binade << stored)).astype(jnp.float32)
        values = self._times_power_of_two(significand, binade + self.min_exponent - stored)
        if not self.subnormals:
            values = jnp.where(magnitude >> stored == 0, 0, values)
        if self.specials != "none":
            values = jnp.where(magnitude > self.max_code, jnp.nan, values)
        if self.specials == "ieee":
            values = jnp.where(magnitude == self.max_code + 1, jnp.inf, values)
        return jnp.where(signed < 0, -values, values)

    def _step_exponent(self, x: Array) -> Array:
        binade = float32.exponent_of(x)
        exponent = jnp.clip(binade, self.min_exponent, top_exponent(self)) - self.mantissa_bits
        if self.subnormals:
            return exponent
        return jnp.where(binade < self.min_exponent, self.min_exponent, exponent)

    def _times_power_of_two(self, x: Array, exponent: Array) -> Array:
        if self.min_exponent - self.mantissa_bits <= -126 or top_exponent(self) > 126:
            return float32.ldexp(x, exponent)
        return x * float32.power_of_two(exponent)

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
