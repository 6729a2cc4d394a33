"""One layer's codes in closed form, from the moments of its inputs and the cost of its errors.

With H the inputs' second moments and G the Fisher information at the outputs, an error D in the
weight costs about tr(Dᵀ H D G). GPTQ passes each rounding error on to later inputs, along H.
Here it also goes on to later outputs, along G, as in YAQA (Tseng, Sun and De Sa, 2025).
Matrices have a row for each input and a column for each output.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from roundel.arrays.qarray import QArray
from roundel.formats.scaled import element_of
from roundel.learned.starts import (
    compensate,
    error_shares,
    from_matrix,
    to_matrix,
    with_best_spans,
)
from roundel.learned.weights import Start, Weight
from roundel.llm.wavefront import compensate_both_ways

_INPUT_DAMPING, _RIDGE = 0.12, 0.4


class Problem(NamedTuple):
    """What is known of a layer."""

    moments: Array
    """H."""
    fisher: Array | None = None
    """G. Without it, no output makes up for another."""
    fisher_damping: float = 0.0
    misses: Array | None = None
    """The sum of each input's outer product with what the layer's output should gain."""


def nearest(weight: Weight, leaf: Array, largest: float) -> QArray:
    """Plain rounding. `largest` is the magnitude that sets NVFP4's tensor scale."""
    return _nearest(_nameless(weight), leaf, largest)


def solved(weight: Weight, leaf: Array, largest: float, problem: Problem) -> QArray:
    """The codes and scales that make the problem's cost small."""
    return _solved(_nameless(weight), leaf, largest, problem)


def _nameless(weight: Weight) -> Weight:
    """Without its name, a weight shares its compilation with all of its shape."""
    return dataclasses.replace(weight, name="")


def _plain_start(weight: Weight, leaf: Array, largest: Array) -> Start:
    start = weight.plain_start(leaf)
    return (
        start if start.span is None else start._replace(span=start.span._replace(largest=largest))
    )


@functools.partial(jax.jit, static_argnums=0)
def _nearest(weight: Weight, leaf: Array, largest: Array) -> QArray:
    return weight.encode(_plain_start(weight, leaf, largest), jnp.round)


@functools.partial(jax.jit, static_argnums=0)
def _solved(weight: Weight, leaf: Array, largest: Array, problem: Problem) -> QArray:
    with jax.default_matmul_precision("highest"):
        values = _repaired(to_matrix(weight, leaf), problem)
        start = _plain_start(weight, from_matrix(weight, values), largest)
        start = _shifted(weight, start, problem)
    return weight.encode(start, jnp.round)


def _repaired(values: Array, problem: Problem) -> Array:
    """Ridge regression toward the float model's outputs, which undoes some error from upstream."""
    if problem.misses is None:
        return values
    unit, moments = _damped(problem.moments, _RIDGE)
    change = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(moments), True), problem.misses / unit)
    return _if_finite(values + change, values)


def _shifted(weight: Weight, start: Start, problem: Problem) -> Start:
    """Choose the scales, and move each value to where it stands at its turn to be rounded."""
    rows, row_shares, costs = _factored(problem.moments, _INPUT_DAMPING)
    unsorted = jnp.argsort(rows)
    # The variance of what reaches a value before its turn, in squared steps.
    shift = jnp.square(row_shares).sum(1) / 12
    cost, luck = (
        from_matrix(weight, x[unsorted, None]) for x in (costs, jnp.exp(-2 * jnp.pi**2 * shift))
    )
    start = with_best_spans(weight, start, lambda each: cost * _expected_errors(weight, each, luck))

    _, zero, scale = weight.soft_scales(start)
    values, scale, zero = (
        to_matrix(weight, jnp.broadcast_to(x, weight.shape))[rows]
        for x in (start.values, scale, zero)
    )
    if problem.fisher is None:
        shifted = compensate(weight, values, scale, zero, row_shares)
    else:
        # An output's rounding errors are in proportion to its weights.
        sizes = jnp.sqrt(jnp.maximum(jnp.square(values).mean(0), 1e-20))
        order, shares, _ = _factored(
            problem.fisher * jnp.outer(sizes, sizes), problem.fisher_damping
        )
        shares *= sizes[order, None] / sizes[order]
        values, scale, zero = (x[:, order] for x in (values, scale, zero))
        shifted = compensate_both_ways(weight, values, scale, zero, row_shares, shares)
        shifted = shifted[:, jnp.argsort(order)]
    return start._replace(values=_if_finite(from_matrix(weight, shifted[unsorted]), start.values))


def _damped(moments: Array, damping: float) -> tuple[Array, Array]:
    """A typical diagonal entry, and the damped moments in that unit.

    GPTQ's share of the mean would let a few outlying features drown all the others.
    """
    diagonal = jnp.diagonal(moments)
    unit = jnp.maximum(jnp.median(diagonal), 1e-4 * diagonal.mean())
    unit = jnp.where(unit > 0, unit, 1)
    return unit, moments / unit + jnp.diag(damping * (diagonal / unit + 1) / 2)


def _factored(moments: Array, damping: float) -> tuple[Array, Array, Array]:
    """The order of falling weight, and `error_shares` in that order."""
    order = jnp.argsort(-jnp.diagonal(moments))
    return order, *error_shares(_damped(moments[order][:, order], damping)[1])


def _expected_errors(weight: Weight, start: Start, luck: Array) -> Array:
    """Squared errors, of values that will be shifted before they are rounded.

    Clipping stays, but of a value's nearness to the grid only the share `luck` does.
    """
    element, (inverse, zero, scale) = element_of(weight.format), weight.soft_scales(start)
    position = start.values * inverse + zero
    inside = jnp.clip(position, element.min, element.max)
    now = jnp.square(inside - element.round(inside, jnp.round))
    usual = jnp.square(element.spacing(inside)[1]) / 12
    return jnp.square(scale) * (jnp.square(position - inside) + usual + luck * (now - usual))


def _if_finite(values: Array, otherwise: Array) -> Array:
    return jnp.where(jnp.isfinite(values).all(), values, otherwise)
