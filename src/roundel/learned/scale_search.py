"""Choosing each block's scale by the error that it leaves."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.formats.scaled import element_of
from roundel.learned.weights import Start, Weight


def with_best_spans(weight: Weight, start: Start, errors: Callable[[Start], Array]) -> Start:
    """Shrink or stretch each block's span to the least sum of its elements' `errors`."""
    span, blocking = start.span, weight.blocking
    if span is None:
        return start

    def error(factor: Array) -> Array:
        candidate = start._replace(span=span.times(factor, factor))
        # A product with ones: on a CPU, a sum over each block takes several times as long.
        ones = jnp.ones(blocking.sizes, jnp.float32)
        axes = blocking.inner_axes, tuple(range(ones.ndim))
        return jnp.tensordot(blocking.split(errors(candidate)), ones, axes, precision="highest")

    # The format's own scale comes first, and so wins a tie.
    factors = jnp.array([1.0, *weight.format.scaling.candidates()], jnp.float32)
    best = factors[jnp.argmin(lax.map(error, factors), 0)]
    return start._replace(span=span.times(best, best))


def expected_errors(weight: Weight, start: Start, luck: Array | float = 1.0) -> Array:
    """Squared errors, of values that will be shifted before they are rounded.

    Clipping stays, but of a value's nearness to the grid only the share `luck` does.
    """
    element, (inverse, zero, scale) = element_of(weight.format), weight.soft_scales(start)
    position = start.values * inverse + zero
    inside = jnp.clip(position, element.min, element.max)
    now = jnp.square(inside - element.round(inside, jnp.round))
    usual = jnp.square(element.spacing(inside)[1]) / 12
    return jnp.square(scale) * (jnp.square(position - inside) + usual + luck * (now - usual))


def with_best_scales(
    weight: Weight, start: Start, cost: Array | float, luck: Array | float = 1.0
) -> Start:
    """The start whose scales leave the least sum of `cost` times `expected_errors`."""
    return with_best_spans(weight, start, lambda each: cost * expected_errors(weight, each, luck))
