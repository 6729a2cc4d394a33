"""The floats of IEEE P3109."""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array

from roundel.formats.base import join_name
from roundel.formats.elements.floating import Float
from roundel.formats.elements.intervals import ToInteger
from roundel.formats.elements.protocol import Element


@dataclasses.dataclass(frozen=True)
class P3109(Element):
    """A float of `bits` bits with subnormals, one zero and one NaN.

    Args:
      bits: the width of a code, which the standard calls K.
      precision: the significant bits P, the leading one included.
      signed: if true, NaN has the code of -0. If false, NaN is the top code, and a negative value
        becomes zero.
      extended: whether the largest magnitude that is left stands for infinity.
      overflow: as for `Float`.

    >>> P3109(8, 4).max, P3109(8, 3).max, str(P3109(8, 4, signed=False, extended=False))
    (224.0, 49152.0, 'binary8p4uf')
    """

    bits: int
    precision: int
    signed: bool = True
    extended: bool = True
    overflow: Literal["inf", "nan", "saturate"] | None = None

    def __post_init__(self) -> None:
        self._check_choice("signed", (False, True))
        self._check_choice("extended", (False, True))
        self._check_integer("bits", 3, 16)
        unsigned_bits = self.bits - self.signed
        why = " (from 1 to 7 bits are left for the exponent, so that the range fits float32)"
        self._check_integer("precision", max(1, unsigned_bits - 6), unsigned_bits, why)
        if self.overflow is None:
            self._set("overflow", self._default_overflow)
        self._check_choice("overflow", ["inf"] * self.extended + ["nan", "saturate"])

    @property
    def _default_overflow(self) -> str:
        return "inf" if self.extended else "saturate"

    @property
    def _float(self) -> Float:
        """The same magnitudes, with a sign and no special codes."""
        exponent_bits = self.bits - self.signed - (self.precision - 1)
        bias = 2 ** (exponent_bits - 1)
        return Float(exponent_bits, self.precision - 1, bias=bias, specials="none")

    @property
    def _nan_code(self) -> int:
        return int(2 ** (self.bits - 1) if self.signed else 2**self.bits - 1)

    @property
    def _max_code(self) -> int:
        return self._nan_code - 1 - self.extended

    @property
    def max(self) -> float:
        field, fraction = divmod(self._max_code, 2 ** (self.precision - 1))
        significand = fraction + (field > 0) * 2 ** (self.precision - 1)
        return math.ldexp(significand * self.smallest, max(field - 1, 0))

    @property
    def min(self) -> float:
        return -self.max if self.signed else 0.0

    @property
    def smallest(self) -> float:
        return self._float.smallest

    @property
    def has_nan(self) -> bool:
        return True

    @property
    def exact_in_bfloat16(self) -> bool:
        return self._float.exact_in_bfloat16

    def round(self, x: Array, to_integer: ToInteger) -> Array:
        rounded = self._float.round(x, to_integer)
        return jnp.where(rounded == 0, 0, rounded)

    def spacing(self, x: Array) -> tuple[Array | float, Array]:
        return self._float.spacing(x)

    def to_codes(self, values: Array) -> Array:
        codes = self._float.to_codes(jnp.abs(values))
        codes = jnp.where(jnp.isinf(values), jnp.uint32(self._max_code + 1), codes)
        codes = jnp.where(values < 0, codes + 2 ** (self.bits - 1), codes)
        return jnp.where(jnp.isnan(values), jnp.uint32(self._nan_code), codes)

    def from_codes(self, codes: Array) -> Array:
        codes = codes.astype(jnp.uint32)
        values = self._float.from_codes(codes)
        values = jnp.where(jnp.abs(values) > self.max, values * jnp.inf, values)
        return jnp.where(codes == self._nan_code, jnp.nan, values)

    def __str__(self) -> str:
        kind = ("s" if self.signed else "u") + ("e" if self.extended else "f")
        overflow = self.overflow != self._default_overflow and str(self.overflow)
        return join_name(f"binary{self.bits}p{self.precision}{kind}", overflow)
