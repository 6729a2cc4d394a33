"""Values with a gradient that is not their own."""

from typing import Any

import jax
from jaxtyping import Array


@jax.custom_jvp
def straight_through(value: Array, surrogate: Array) -> Array:
    """Exactly `value`, with the derivative of `surrogate`."""
    return value


@straight_through.defjvp
def _surrogate_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return primals[0], tangents[1]
