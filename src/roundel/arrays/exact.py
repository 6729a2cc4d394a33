"""Float32 arithmetic that neither the compiler nor the hardware may approximate."""

import jax.numpy as jnp
from jaxtyping import Array

from roundel.arrays.backends import cpu
from roundel.arrays.backends.cpu import computed_once
from roundel.formats.float32 import (
    MAGNITUDE_MASK,
    MANTISSA_MASK,
    corrected,
    exponent_of,
    from_bits,
    ldexp,
    power_of_two,
    power_of_two_factors,
    to_bits,
)

__all__ = [
    "MAGNITUDE_MASK",
    "MANTISSA_MASK",
    "computed_once",
    "corrected",
    "divide",
    "exponent_of",
    "from_bits",
    "ldexp",
    "power_of_two",
    "power_of_two_factors",
    "to_bits",
]


def divide(numerator: Array, denominator: Array | float) -> Array:
    """A correctly rounded quotient, with 0 / anything = 0."""
    # XLA multiplies by the reciprocal of a broadcast divisor. This one is no broadcast.
    denominator = jnp.where(numerator == 0, jnp.float32(1), denominator)
    if cpu.is_chosen():
        # XLA gives a division that is read twice a pass over memory of its own; not so a product.
        return numerator / denominator * cpu.barrier(jnp.float32(1))
    return corrected(numerator / denominator, numerator, denominator)
