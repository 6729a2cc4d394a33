"""Rounding between two neighbours on a grid whose steps follow no formula."""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jaxtyping import Array

from roundel.formats import float32

ToInteger: TypeAlias = Callable[[Array], Array]
"""A rounding, with its noise supplied."""

# The gap between float32 values from 2 to 4, where the largest position lies.
_HAIR = 2.0**-22


def steps_up(x: Array, below: Array, above: Array, is_odd: Array, to_integer: ToInteger) -> Array:
    """By how many steps `to_integer` moves up from `below`, where below <= x < above.

    A position's integer part only has to have the right sign and parity, so a small one stands in
    for it. That leaves 22 bits for the fraction, however long the grid is.
    """
    odd = is_odd.astype(jnp.float32)
    lower = jnp.where(x < 0, -2 - odd, 2 - odd)
    lower = jnp.where(below == 0, 0, jnp.where(above == 0, -1, lower))
    past, short, width = x - below, above - x, above - below
    fraction = float32.corrected(past / width, past, width)
    # Rounding errors must not put a value on a neighbour, nor on the midpoint.
    fraction = on_side_of(jnp.clip(fraction, _HAIR, 1 - _HAIR), past < short, past > short)
    return to_integer(jnp.where(x == below, lower, lower + fraction)) - lower


def on_side_of(fraction: Array, is_lower: Array, is_higher: Array) -> Array:
    """`fraction`, moved as little as makes it less than a half, more than a half, or a half."""
    less, more = jnp.minimum(fraction, 0.5 - _HAIR), jnp.maximum(fraction, 0.5 + _HAIR)
    return jnp.where(is_lower, less, jnp.where(is_higher, more, 0.5))
