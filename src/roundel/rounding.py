"""Roundings: functions from a position on a grid to an integer.

A position is a value in units of the grid's local step, and has the shape of the array that is
being quantized. Any such function is a rounding (`jnp.ceil` is one). One that has a parameter
named `noise` is also given uniform noise in [0, 1), and so needs a key.
"""

import inspect
from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Rounding: TypeAlias = Callable[..., Array]


def nearest(position: Float[Array, "..."]) -> Float[Array, "..."]:
    """Round to the nearest integer, with ties to the even one.

    Args:
      position: where each value lies on the grid, whose points are the integers.

    >>> nearest(jnp.array([0.5, 1.5, -2.5, 2.6])).tolist()
    [0.0, 2.0, -2.0, 3.0]
    """
    return jnp.round(position)


def nearest_away(position: Float[Array, "..."]) -> Float[Array, "..."]:
    """Round to the nearest integer, with ties away from zero.

    Args:
      position: as for `nearest`.

    >>> nearest_away(jnp.array([0.5, -2.5, 0.49999997])).tolist()
    [1.0, -3.0, 0.0]
    """
    return lax.round(position, lax.RoundingMethod.AWAY_FROM_ZERO)


def toward_zero(position: Float[Array, "..."]) -> Float[Array, "..."]:
    """Drop the fraction, as truncating a sign and magnitude does.

    Args:
      position: as for `nearest`.

    >>> toward_zero(jnp.array([1.9, -1.9])).tolist()
    [1.0, -1.0]
    """
    return jnp.trunc(position)


def down(position: Float[Array, "..."]) -> Float[Array, "..."]:
    """Round toward minus infinity, as truncating in two's complement does.

    Args:
      position: as for `nearest`.

    >>> down(jnp.array([1.9, -1.1])).tolist()
    [1.0, -2.0]
    """
    return jnp.floor(position)


def stochastic(position: Float[Array, "..."], noise: Float[Array, "..."]) -> Float[Array, "..."]:
    """Go to either neighbour, so that the expected result is the position itself.

    Args:
      position: as for `nearest`.
      noise: uniform in [0, 1), one number for each position.

    >>> stochastic(jnp.array([1.75, 1.75, 4.0]), jnp.array([0.7, 0.8, 0.0])).tolist()
    [2.0, 1.0, 4.0]
    """
    lower = jnp.floor(position)
    # Comparing is exact; adding the noise first would round, and move values on the grid.
    return jnp.where(noise < position - lower, lower + 1, lower)


def needs_noise(rounding: Rounding) -> bool:
    """Whether a rounding is random. Anything that is not a function is refused."""
    if not callable(rounding):
        raise TypeError(
            f"rounding must be a function, such as roundel.nearest or roundel.stochastic, "
            f"not {rounding!r}."
        )
    noise = inspect.signature(rounding).parameters.get("noise")
    return noise is not None and noise.default is inspect.Parameter.empty
