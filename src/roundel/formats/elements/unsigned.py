"""Elements that count up from zero."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from roundel.formats.elements.intervals import ToInteger
from roundel.formats.elements.protocol import Element


@dataclasses.dataclass(frozen=True)
class Unsigned(Element):
    """The integers from 0 to 2^`width` - 1, for a scaling that adds an offset to them."""

    width: int

    def __post_init__(self) -> None:
        self._check_integer("width", 1, 16)

    @property
    def bits(self) -> int:
        return self.width

    @property
    def min(self) -> float:
        return 0.0

    @property
    def max(self) -> float:
        return 2.0**self.width - 1

    @property
    def has_nan(self) -> bool:
        return False

    def round(self, x: Array, to_integer: ToInteger) -> Array:
        integer = to_integer(x)
        return jnp.where(integer == 0, 0, integer)  # No code is a negative zero.

    def spacing(self, x: Array) -> tuple[Array | float, Array]:
        return 0.0, jnp.ones_like(x)

    def to_codes(self, values: Array) -> Array:
        return jnp.where(jnp.isnan(values), 0, values).astype(jnp.uint32)

    def from_codes(self, codes: Array) -> Array:
        return codes.astype(jnp.float32)
