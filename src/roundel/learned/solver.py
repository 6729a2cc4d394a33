"""One layer's scales and codes, from its statistics alone.

With H the Hessian of the inputs and G the Fisher matrix of the outputs, an error D in the weight
costs about ½ tr(Dᵀ H D G). GPTQ passes each rounding error on to later inputs, along H. Given G, it
also goes on to later outputs, as in YAQA (Tseng, Sun and De Sa, 2025). ADMM then lowers that cost.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from roundel.arrays.qarray import QArray, decode
from roundel.learned.admm import Spectrum, refined
from roundel.learned.feedback import Feedback, compensate
from roundel.learned.layers import Layer
from roundel.learned.scale_search import with_best_scales
from roundel.learned.wavefront import compensate_both_ways
from roundel.learned.weights import Start, Weight

_DAMPING, _RIDGE, _OUTLYING = 0.12, 0.4, 100.0


class Problem(NamedTuple):
    """What is known of a layer. Each array has the axes of the layer's stack first."""

    hessian: Array | None = None
    """H, or its diagonal for the method "search". Without it, all errors cost alike."""
    fisher: Array | np.ndarray | None = None
    """G. Without it, no output makes up for another."""
    fisher_damping: ArrayLike | None = None
    misses: Array | None = None
    """The sum of each input's outer product with what the layer's output should gain."""
    drift: Array | None = None
    """Likewise with what the input itself lacks. Times the weight, this adds to `misses`."""


class Solution(NamedTuple):
    start: Start
    """The scales, and values that round to the codes."""
    stored: QArray
    failed: Array
    """Whether the Hessian was zero or not finite, so that no error was passed on."""


def solve(
    layer: Layer,
    leaf: Array,
    problem: Problem,
    method: str = "yaqa",
    *,
    damping: float = 0.0,
    largest: float | None = None,
    steps: int = 0,
    precision: str = "float32",
) -> Solution:
    """Quantize a weight.

    Args:
      layer: its layout and its format.
      leaf: its values.
      problem: its statistics.
      method: as `RoundingConfig.start`.
      damping: what "gptq" adds to the Hessian's diagonal, as a share of its mean.
      largest: the magnitude that sets a tensor scale, if that is not the weight's own largest.
      steps: those of ADMM, which follow "yaqa".
      precision: of the operands of ADMM's matmuls.
    """
    # With only its layout, a layer shares its compilation with all of its shape.
    weight = dataclasses.replace(layer.weight, name="")
    bare = Layer(weight, layer.inputs, layer.outputs, layer.depths, layer.experts, layer.groups)
    solution, target = _solve(bare, method, leaf, problem, damping, largest)
    if not steps or method != "yaqa" or problem.hessian is None:
        return solution
    spectra = _spectra(bare, target, solution.stored, problem._replace(misses=None, drift=None))
    return _refined(bare, precision, target, solution, spectra, steps)


def nearest(weight: Weight, leaf: Array, largest: float | None = None) -> Solution:
    return solve(Layer(weight), leaf, Problem(), "nearest", largest=largest)


def input_feedback(hessian: Array) -> Feedback:
    """How "yaqa" passes errors on to later inputs."""
    return _damped(hessian, _DAMPING)


def output_feedback(values: Array, fisher: Array, damping: ArrayLike) -> tuple[Feedback, Array]:
    """Likewise to later outputs, in units of each one's weights. Gives those units too."""
    sizes = _output_sizes(values)
    return _damped(fisher * jnp.outer(sizes, sizes), damping), sizes


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve(
    layer: Layer, method: str, leaf: Array, problem: Problem, damping: Array, largest: Array | None
) -> tuple[Solution, Array]:
    """The solution in closed form, and the float weight that it aims at."""
    weight, hessian, failed = layer.weight, problem.hessian, jnp.bool_(False)

    def plain_start(weight: Weight, values: Array) -> Start:
        start = weight.plain_start(values)
        if start.ranges is None or largest is None:
            return start
        return start._replace(ranges=start.ranges._replace(largest=largest))

    with jax.default_matmul_precision("highest"):
        if problem.misses is not None or problem.drift is not None:
            leaf = _repaired(layer, leaf, problem)
        start = weight.by_item(plain_start, leaf)
        if method in ("gptq", "yaqa") and hessian is not None:
            start, failed = _with_feedback(layer, method, start, problem, damping)
        elif method != "nearest":
            start = _with_scales(layer, start, 1.0 if hessian is None else hessian)
    return Solution(start, _encoded(weight, start), failed), leaf.astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=0)
def _spectra(
    layer: Layer, target: Array, stored: QArray, problem: Problem
) -> tuple[Spectrum, Spectrum]:
    """Of H and G, damped as for error feedback."""

    def of_matrix(values: Array, errors: Array, problem: Problem) -> tuple[Spectrum, Spectrum]:
        assert problem.hessian is not None
        inputs = Spectrum.of(_with_damping(problem.hessian, _DAMPING))
        if problem.fisher is None:
            return inputs, Spectrum.identity(values.shape[1:])
        damping = 0.0 if problem.fisher_damping is None else problem.fisher_damping
        # A pruned output's errors can exceed its weights. Its damping would then drown all others.
        sizes = jnp.maximum(_output_sizes(values), _output_sizes(errors))
        outputs = Spectrum.of(_with_damping(problem.fisher * jnp.outer(sizes, sizes), damping))
        return inputs, outputs._replace(sizes=outputs.sizes / sizes)

    with jax.default_matmul_precision("highest"):
        matrices = (layer.to_matrices(x) for x in (target, decode(stored) - target))
        return layer.each(of_matrix, *matrices, problem)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _refined(
    layer: Layer,
    precision: str,
    target: Array,
    solution: Solution,
    spectra: tuple[Spectrum, Spectrum],
    steps: Array,
) -> Solution:
    # A solution that failed is to stay as the warning describes it.
    steps = jnp.where(solution.failed, 0, steps)
    start = refined(layer, target, solution.start, spectra, steps, precision)
    return solution._replace(start=start, stored=_encoded(layer.weight, start))


def _encoded(weight: Weight, start: Start) -> QArray:
    return weight.by_item(lambda weight, start: weight.encode(start, jnp.round), start)


def _repaired(layer: Layer, leaf: Array, problem: Problem) -> Array:
    """Ridge regression toward the float model's outputs, which undoes some error from upstream.

    The change C with the least Σ |Cᵀ x - miss|² + ridge solves (H + ridge) C = misses.
    """
    assert problem.hessian is not None
    misses = 0.0 if problem.misses is None else problem.misses
    if problem.drift is not None:
        misses += problem.drift @ layer.to_matrices(leaf)
    unit = _typical(problem.hessian)
    factor = jnp.linalg.cholesky(_with_damping(problem.hessian, _RIDGE))
    change = jax.scipy.linalg.cho_solve((factor, True), misses / unit)
    return leaf + layer.from_matrices(jnp.where(jnp.isfinite(change).all(), change, 0))


def _with_feedback(
    layer: Layer, method: str, start: Start, problem: Problem, damping: Array
) -> tuple[Start, Array]:
    """Choose the scales, and move each value to where it stands at its turn to be rounded."""
    weight, hessian = layer.weight, problem.hessian
    assert hessian is not None
    if method == "gptq":
        feedback = layer.each(functools.partial(_damped_as_in_gptq, share=damping), hessian)
        start = _with_scales(layer, start, jnp.diagonal(hessian, axis1=-2, axis2=-1))
    else:
        feedback = layer.each(input_feedback, hessian)
        start = _with_scales(layer, start, *layer.each(costs_and_luck, feedback))

    matrices = layer.to_matrices(start.values), *layer.grids(start)
    shifted = layer.each(functools.partial(_shifted, weight), feedback, problem, *matrices)
    shifted = layer.from_matrices(shifted)
    is_finite = jnp.isfinite(shifted).all()
    start = start._replace(values=jnp.where(is_finite, shifted, start.values))
    return start, ~(is_finite & hessian.any())


def _with_scales(layer: Layer, start: Start, *by_input: Array | float) -> Start:
    """`with_best_scales`, for a cost and a luck that are given for each input."""
    by_value = [layer.from_matrices(jnp.asarray(x)[..., None]) for x in by_input]
    return layer.weight.by_item(with_best_scales, start, *by_value)


def costs_and_luck(feedback: Feedback) -> tuple[Array, Array]:
    """For each input: the cost of an error, and how much of its nearness to the grid will last."""
    # Each earlier rounding error is uniform over a step, and so has the variance 1/12.
    variance = jnp.square(feedback.shares).sum(1) / 12
    # The squared error is periodic in the value. A normal shift leaves this much of its first wave.
    luck = jnp.exp(-2 * jnp.pi**2 * variance)
    return feedback.unsorted(feedback.costs), feedback.unsorted(luck)


def _shifted(weight: Weight, inputs: Feedback, problem: Problem, *matrices: Array) -> Array:
    """One matrix's values at their turns. `matrices` are its values, scales and zero points."""
    values, scale, zero = (x[inputs.order] for x in matrices)
    if problem.fisher is None:
        return inputs.unsorted(compensate(weight, values, scale, zero, inputs.shares))
    damping = 0.0 if problem.fisher_damping is None else problem.fisher_damping
    outputs, sizes = output_feedback(values, jnp.asarray(problem.fisher), damping)
    sizes = sizes[outputs.order]
    shares = outputs.shares * (sizes[:, None] / sizes)
    values, scale, zero = (x[:, outputs.order] for x in (values, scale, zero))
    shifted = compensate_both_ways(weight, values, scale, zero, inputs.shares, shares)
    return inputs.unsorted(outputs.unsorted(shifted.T).T)


def _damped_as_in_gptq(hessian: Array, share: Array) -> Feedback:
    mean = jnp.diagonal(hessian).mean()
    return Feedback.of(hessian / jnp.where(mean > 0, mean, 1), jnp.full(len(hessian), share))


def _damped(hessian: Array, share: ArrayLike) -> Feedback:
    hessian = hessian / _typical(hessian)
    return Feedback.of(hessian, _damping(hessian, share))


def _with_damping(hessian: Array, share: ArrayLike) -> Array:
    hessian = hessian / _typical(hessian)
    return hessian + jnp.diag(_damping(hessian, share))


def _output_sizes(values: Array) -> Array:
    """An output's rounding errors are in proportion to its weights."""
    return jnp.sqrt(jnp.maximum(jnp.square(values).mean(0), 1e-20))


def _typical(hessian: Array) -> Array:
    """The median of the diagonal. With GPTQ's mean, a few outlying features drown all others."""
    diagonal = jnp.diagonal(hessian)
    median = jnp.maximum(jnp.median(diagonal), 1e-4 * diagonal.mean())
    return jnp.where(median > 0, median, 1)


def _damping(hessian: Array, share: ArrayLike) -> Array:
    """A share of the mean of each diagonal entry and the typical one, which is 1 here.

    An outlying feature is well measured, and damping in proportion would leave its error unpaid.
    """
    return share * (jnp.minimum(jnp.diagonal(hessian), _OUTLYING) + 1) / 2
