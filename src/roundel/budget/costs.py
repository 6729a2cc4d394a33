"""What each format would cost a weight, without solving for any.

An error D in a weight costs about ½ tr(Dᵀ H D G). The solver passes each rounding error on to later
inputs and outputs. What is then left of an error e at input i and output j costs ½ e² p[i] q[j],
where p and q are the diagonals of H and G, less what the others make up for. The errors e follow
from the format's grid and the search for its scales, which a few outputs are enough to show.
"""

import functools
import math
from collections.abc import Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.budget.curvature import Curvature
from roundel.budget.menu import Option
from roundel.formats.scaled import element_of
from roundel.formats.scalings.search import expected_errors
from roundel.learned import solver
from roundel.learned.scale_search import with_best_scales
from roundel.learned.weights import Weight

Costs: TypeAlias = dict[str, dict[Option, float]]
"""By weight, and then by format."""

_OUTPUTS_AT_ONCE = 32
_WEIGHTS_PER_SAMPLE, _MOST_SAMPLES = 2**21, 8
"""The choice for a large weight matters more, so it gets several samples of outputs."""


def format_costs(
    name: str, curvature: Curvature, options: Iterable[Option], solved: bool = True
) -> dict[Option, float]:
    """The rise of the loss for each option. Unless `solved`, that of nearest rounding."""
    rows = curvature.rows
    input_costs, luck, output_costs = _left_by_the_solver(curvature, solved)
    # An output's errors are in proportion to its weights, which tells roughly what each will cost.
    energies = np.einsum("moi,moi->mo", rows, rows)
    merits = output_costs * energies * input_costs.sum(-1, keepdims=True)
    total = merits.sum()
    if not math.isfinite(total):
        raise ValueError(
            f"The cost of an error in {name} is {total}. Look for NaN or infinity in the float "
            "model's weights, and in the inputs."
        )
    if total == 0:
        return dict.fromkeys(options, 0.0)

    # Outputs are drawn in proportion to that, at even steps, and each stands for an equal share.
    samples = min(math.ceil(rows.size / _WEIGHTS_PER_SAMPLE), _MOST_SAMPLES)
    count = samples * _OUTPUTS_AT_ONCE
    marks = (np.arange(count) + 0.5) / count * total
    matrix, output = np.unravel_index(np.searchsorted(merits.cumsum(), marks), merits.shape)
    stands_for = total / count / merits[matrix, output]
    # In units of their mean, so that float32 holds the products of costs and errors.
    unit = input_costs[matrix].mean(-1)
    drawn = rows[matrix, output], input_costs[matrix] / unit[:, None], luck[matrix]
    parts = list(zip(*(np.split(x, samples) for x in drawn), strict=True))
    factors = stands_for * unit * output_costs[matrix, output] / 2

    def cost(format: Option) -> float:
        if format is None:
            return 0.0
        weight = Weight("", (_OUTPUTS_AT_ONCE, rows.shape[-1]), jnp.float32, format, -1, (1,))
        return float(factors @ np.concatenate([_errors(weight, solved, *x) for x in parts]))

    return {option: cost(option) for option in options}


def _left_by_the_solver(curvature: Curvature, solved: bool) -> tuple[np.ndarray, ...]:
    """For each matrix: p, the luck of each input, and q."""
    input_costs = np.diagonal(curvature.hessian, axis1=1, axis2=2)
    luck, output_costs = np.ones_like(input_costs), curvature.output_costs.astype(np.float64)
    if not solved:
        return input_costs, luck, output_costs
    left, own_luck = jax.device_get(_by_input(curvature.solver_hessian, curvature.hessian))
    # As in the solver, no error is passed on along a Hessian that cannot be factored.
    is_usable = np.isfinite(left + own_luck).all(1, keepdims=True)
    input_costs, luck = np.where(is_usable, left, input_costs), np.where(is_usable, own_luck, luck)
    if curvature.solver_fisher is not None:
        shares = _by_output(curvature.rows, curvature.solver_fisher, curvature.fisher_damping)
        output_costs *= np.nan_to_num(shares, nan=1.0)
    return input_costs, luck, output_costs


@jax.jit
def _by_input(solver_hessians: Array, hessians: Array) -> tuple[Array, Array]:
    """An error at input i moves the weights along a column v of I + shares, and costs vᵀ H v."""

    def of_matrix(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        solver_hessian, hessian = pair
        feedback = solver.input_feedback(solver_hessian)
        moves = feedback.unsorted(jnp.eye(len(hessian), dtype=jnp.float32) + feedback.shares)
        costs = jnp.maximum((moves * (hessian @ moves)).sum(0), 0)
        return feedback.unsorted(costs), solver.costs_and_luck(feedback)[1]

    with jax.default_matmul_precision("highest"):
        return jax.lax.map(of_matrix, (solver_hessians, hessians))


@jax.jit
def _by_output(rows: Array, fishers: Array, dampings: Array) -> Array:
    """The share of each output's cost that later outputs cannot make up for.

    The damped G has the factors (I + shares)⁻ᵀ diag(costs) (I + shares)⁻¹, which give its diagonal.
    """

    def of_matrix(parts: tuple[Array, Array, Array]) -> Array:
        rows, fisher, damping = parts
        feedback, _ = solver.output_feedback(rows.T, fisher, damping)
        identity = jnp.eye(len(fisher), dtype=jnp.float32)
        inverse = jax.scipy.linalg.solve_triangular(
            identity + feedback.shares, identity, lower=True
        )
        return feedback.unsorted(feedback.costs / (feedback.costs @ jnp.square(inverse)))

    with jax.default_matmul_precision("highest"):
        return jax.lax.map(of_matrix, (rows, fishers, dampings))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _errors(weight: Weight, solved: bool, rows: Array, costs: Array, luck: Array) -> Array:
    """For each row, the sum over its inputs of the cost times the squared error."""
    start = weight.plain_start(rows)
    if solved:
        start = with_best_scales(weight, start, costs, luck)
    _, zero, scale = weight.soft_scales(start)
    errors = expected_errors(element_of(weight.format), rows + zero * scale, scale, luck)
    return (costs * errors).sum(1)
