"""Choosing each block's scale by the error that it leaves."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays.blocks import ArrayBlocks
from roundel.formats.scalings.search import expected_errors
from roundel.learned.weights import Start, Weight


def with_best_scales(
    weight: Weight, start: Start, cost: Array | float, luck: Array | float = 1.0
) -> Start:
    """The start whose scales leave the least sum of `cost` times `expected_errors`.

    `cost` and `luck` are numbers, or have one for each of the weight's values.
    """
    format, ranges = weight.format, start.ranges
    if ranges is None:
        return start
    blocks = ArrayBlocks(weight.blocking, start.values, ranges.largest)
    scales = format.scaling.search(start.values, format.element, blocks, cost, luck)
    if scales is not None:
        return start._replace(ranges=ranges.at(format, scales))

    def errors(candidate: Start) -> Array:
        _, zero, scale = weight.soft_scales(candidate)
        return cost * expected_errors(format.element, start.values + zero * scale, scale, luck)

    return _with_best_ranges(weight, start, errors)


def _with_best_ranges(weight: Weight, start: Start, errors: Callable[[Start], Array]) -> Start:
    """Shrink or stretch each block's range to the least sum of its elements' `errors`."""
    ranges = start.ranges
    assert ranges is not None

    def error(factor: Array) -> Array:
        return weight.block_sums(errors(start._replace(ranges=ranges.times(factor, factor))))

    # The format's own scale comes first, and so wins a tie.
    factors = jnp.array([1.0, *weight.format.scaling.candidates()], jnp.float32)
    best = factors[jnp.argmin(lax.map(error, factors), 0)]
    return start._replace(ranges=ranges.times(best, best))
