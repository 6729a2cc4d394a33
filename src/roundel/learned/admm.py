"""Choosing all of a layer's codes at once, by the alternating direction method of multipliers.

Error feedback never goes back on a code, and only later weights make up for it. ADMM keeps two
copies of the weight, a free one and one on the grid, and a penalty ρ on the gap between them:

    free    ← the least of tr(Dᵀ H D G) + ρ |free - on_grid + dual|², where D = free - target
    on_grid ← free + dual, rounded to nearest
    dual    ← dual + free - on_grid

In the eigenvectors of H ⊗ G, the first line only takes the share ρ / (eigenvalue + ρ) of the way
from the target to on_grid - dual.

While ρ is small, codes keep changing. As it grows they settle, as in annealing. Every weight then
makes up for every other, which above all makes clipping cheaper.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from roundel.learned.layers import Layer
from roundel.learned.taps import product
from roundel.learned.weights import Start, Weight

_PER_ROUND = 4
"""The steps between two fits of the scales."""
_FIRST_PENALTY, _LAST_PENALTY, _QUENCH = 0.55, 1.2, 1.5
"""Chosen on SmolLM2's layers and on random spectra. Near them the result varies little."""


class Spectrum(NamedTuple):
    """H or G, as diag(sizes) V diag(eigenvalues) Vᵀ diag(sizes). The eigenvalues' mean is 1."""

    sizes: Array
    eigenvalues: Array
    vectors: Float[Array, "*stack feature eigenvalue"] | None
    """None stands for the identity."""

    @classmethod
    def of(cls, matrix: Array) -> "Spectrum":
        sizes = jnp.sqrt(jnp.diagonal(matrix))
        # An iterative eigensolver need not end on NaN. The sizes still carry it to the cost.
        eigenvalues, vectors = jnp.linalg.eigh(jnp.nan_to_num(matrix / jnp.outer(sizes, sizes)))
        return cls(sizes, jnp.maximum(eigenvalues, 1e-6), vectors)

    @classmethod
    def identity(cls, shape: tuple[int, ...]) -> "Spectrum":
        return cls(jnp.ones(shape, jnp.float32), jnp.ones(shape, jnp.float32), None)


def refined(
    layer: Layer,
    target: Array,
    start: Start,
    spectra: tuple[Spectrum, Spectrum],
    steps: Array,
    precision: str,
) -> Start:
    """Scales and values whose codes cost less than `start`'s, or else `start` itself.

    Args:
      layer: the weight's layout and format.
      target: the float weight.
      start: a solution, such as that of error feedback.
      spectra: those of H and G.
      steps: how many to take. They are rounded up to a multiple of four.
      precision: of the operands of matmuls.
    """
    weight, (inputs, outputs), target = layer.weight, spectra, layer.to_matrices(target)
    # In these units H and G have unit diagonals, so that one penalty suits all weights.
    units = inputs.sizes[..., :, None] * outputs.sizes[..., None, :]
    eigenvalues = inputs.eigenvalues[..., :, None] * outputs.eigenvalues[..., None, :]
    to_eigenbasis, from_eigenbasis = _bases(layer, inputs, outputs, precision)
    rounds = -(-steps // _PER_ROUND)
    penalty_at = functools.partial(_penalty, inputs, outputs, rounds * _PER_ROUND)

    def rounded(start: Start) -> Array:
        return weight.rounded(layer.to_matrices(start.values), *layer.grids(start))

    def cost(start: Start) -> Array:
        return (eigenvalues * jnp.square(to_eigenbasis((rounded(start) - target) * units))).sum()

    def one_round(number: Array, state: tuple[Start, Array]) -> tuple[Start, Array]:
        start, on_grid = state
        grids = layer.grids(start)

        def one_step(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            # `values` is free + dual. The dual is in units of 1 / ρ, and so shrinks as ρ grows.
            values, on_grid = state
            penalty = penalty_at(step)
            dual = (values - on_grid) * (penalty_at(step - 1) / penalty)
            pull = to_eigenbasis((on_grid - dual - target) * units)
            free = target + from_eigenbasis(pull * (penalty / (eigenvalues + penalty))) / units
            return free + dual, weight.rounded(free + dual, *grids)

        first, values = number * _PER_ROUND, layer.to_matrices(start.values)
        values, on_grid = lax.fori_loop(first, first + _PER_ROUND, one_step, (values, on_grid))
        parts = (layer.from_matrices(x) for x in (values, on_grid, jnp.square(units)))
        start = weight.by_item(_with_fitted_scales, start, *parts)
        return start, rounded(start)

    result, _ = lax.fori_loop(0, rounds, one_round, (start, rounded(start)))
    # Where H and G are both nearly singular, error feedback can win.
    has_gained = cost(result) < cost(start)
    return jax.tree.map(functools.partial(jnp.where, has_gained), result, start)


def _bases(
    layer: Layer, inputs: Spectrum, outputs: Spectrum, precision: str
) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    """The maps to the eigenvectors of H ⊗ G and back, each of which is two matmuls."""

    def between(left: Array, right: Array | None, x: Array) -> Array:
        x = product(left, x, precision)
        return x if right is None else product(x, right, precision)

    left, right = jax.tree.map(lambda x: x.astype(precision), (inputs.vectors, outputs.vectors))
    # The barrier keeps the transposes out of the loop.
    left_t, right_t = lax.optimization_barrier(jax.tree.map(jnp.matrix_transpose, (left, right)))
    each = functools.partial(layer.each, between)
    return functools.partial(each, left_t, right), functools.partial(each, left, right_t)


def _penalty(inputs: Spectrum, outputs: Spectrum, steps: Array, step: Array) -> Array:
    """ρ grows geometrically while codes settle, and much faster in the last three steps."""
    h, g = inputs.eigenvalues, outputs.eigenvalues
    # The harmonic mean is what an error costs if all other weights are free to make up for it.
    harmonic = 1 / ((1 / h).mean(-1) * (1 / g).mean(-1))
    # The geometric mean is what it costs under error feedback.
    geometric = jnp.exp(jnp.log(h).mean(-1) + jnp.log(g).mean(-1))
    first, last = _FIRST_PENALTY * harmonic, _LAST_PENALTY * jnp.sqrt(geometric)
    slow, quenched = steps - 3, jnp.maximum(step + 4 - steps, 0)
    penalty = first * (last / first) ** jnp.minimum(step / slow, 1) * _QUENCH**quenched
    return penalty[..., None, None].astype(jnp.float32)


def _with_fitted_scales(
    weight: Weight, start: Start, values: Array, on_grid: Array, costs: Array
) -> Start:
    """Each block's scale times the factor f with the least Σ cost (value - f on_grid)²."""
    if start.ranges is None or not weight.format.scaling.is_fine:
        return start._replace(values=values)
    overlap = weight.block_sums(costs * on_grid * values)
    energy = weight.block_sums(costs * on_grid * on_grid)
    factor = jnp.where((overlap > 0) & (energy > 0), overlap / energy, 1)
    return start._replace(values=values, ranges=start.ranges.times(factor, factor))
