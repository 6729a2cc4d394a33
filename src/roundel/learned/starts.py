"""Starting points: nearest rounding, and two that use the second moments of a weight's inputs."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import exact, grid
from roundel.arrays.qarray import QArray
from roundel.formats.elements.protocol import round_at_boundaries
from roundel.formats.float32 import saturate
from roundel.formats.scaled import element_of
from roundel.learned.weights import Start, Weight

_COLUMNS_AT_ONCE = 64


def starting_points(
    weights: tuple[Weight, ...],
    params: dict[str, Any],
    method: str = "nearest",
    moments: dict[str, Array] | None = None,
    damping: float = 0.0,
) -> tuple[dict[str, Start], dict[str, QArray]]:
    """Each weight's start, and what it is stored as. A weight without moments gets no GPTQ."""
    starts, stored = {}, {}
    for weight in weights:
        name = weight.name
        # Without its name, a weight shares its compilation with all of its shape.
        nameless, own = dataclasses.replace(weight, name=""), (moments or {}).get(name)
        starts[name], stored[name] = _start(nameless, method, params[name], own, damping)
    return starts, stored


@functools.partial(jax.jit, static_argnums=(0, 1))
def _start(
    weight: Weight, method: str, leaf: Array, moments: Array | None, damping: float
) -> tuple[Start, QArray]:
    def of_layer(layer: Weight, values: Array) -> tuple[Start, QArray]:
        start = layer.plain_start(values)
        if method != "nearest":
            energy = moments if moments is None or moments.ndim == 1 else jnp.diagonal(moments)
            start = search_scales(layer, start, energy)
        if method == "gptq" and moments is not None:
            start = gptq(layer, start, moments, damping)
        return start, layer.encode(start, jnp.round)

    return weight.by_layer(of_layer, leaf)


def search_scales(weight: Weight, start: Start, energy: Array | None) -> Start:
    """Give each block the span with the least Σ energy[j] * (error of its weight for input j)²."""
    importance = 1.0 if energy is None else from_matrix(weight, energy[:, None])

    def errors(candidate: Start) -> Array:
        scales = weight.fitted_scales(candidate)
        on_grid = weight.on_grid(start.values, scales, jnp.round)
        values = grid.values_of(on_grid, scales, weight.format, weight.axis, jnp.float32)
        return importance * jnp.square(values - start.values)

    return with_best_spans(weight, start, errors)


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


def gptq(weight: Weight, start: Start, moments: Array, damping: float) -> Start:
    """Shift the values so that rounding them to nearest gives GPTQ's codes, at the start's scales.

    Inputs go in order of falling energy. With U the upper Cholesky factor of the damped moments'
    inverse, the error of input j is taken from each later k in the share U[j, k] / U[j, j].
    """
    order = jnp.argsort(-jnp.diagonal(moments))
    _, zero, scale = weight.soft_scales(start)
    values, scale, zero = (
        to_matrix(weight, jnp.broadcast_to(x, weight.shape))[order]
        for x in (start.values, scale, zero)
    )
    mean = jnp.diagonal(moments).mean()
    scaled = moments[order][:, order] / jnp.where(mean > 0, mean, 1)
    with jax.default_matmul_precision("highest"):
        shares, _ = error_shares(scaled + damping * jnp.eye(len(order), dtype=jnp.float32))
        shifted = compensate(weight, values, scale, zero, shares)
    shifted = from_matrix(weight, shifted[jnp.argsort(order)])
    return start._replace(values=jnp.where(jnp.isfinite(shifted).all(), shifted, start.values))


def error_shares(moments: Array) -> tuple[Array, Array]:
    """U[j, k] / U[j, j] at [k, j] for k > j, and what a unit of error at j costs once shared."""
    # Factoring the reversed matrix gives U's inverse, with no need to invert the moments.
    inverse = jnp.linalg.cholesky(moments[::-1, ::-1])[::-1, ::-1]
    upper = jax.scipy.linalg.solve_triangular(inverse, jnp.eye(len(moments), dtype=jnp.float32))
    return jnp.triu(upper / jnp.diagonal(upper)[:, None], 1).T, jnp.square(jnp.diagonal(inverse))


def stored_values(weight: Weight, values: Array, scale: Array, zero: Array) -> Array:
    """What nearest rounding makes of `values`, given each one's scale and zero point."""
    element = element_of(weight.format)
    rounded = round_at_boundaries(element, exact.divide(values, scale), jnp.round) + zero
    return (saturate(rounded, element.min, element.max) - zero) * scale


def compensate(weight: Weight, values: Array, scale: Array, zero: Array, shares: Array) -> Array:
    """Each row of `values` as it stands when its turn to be rounded comes."""
    inputs, outputs = values.shape
    size = min(_COLUMNS_AT_ONCE, inputs)
    spare = -inputs % size
    shares = jnp.pad(shares, (0, spare))

    def in_runs(x: Array, fill: float) -> Array:
        return jnp.pad(x, ((0, spare), (0, 0)), constant_values=fill).reshape(-1, size, outputs)

    def one_run(errors: Array, entry: tuple[Array, ...]) -> tuple[Array, Array]:
        first, rows, scale, zero = entry
        share = lax.dynamic_slice_in_dim(shares, first, size)
        within = lax.dynamic_slice_in_dim(share, first, size, axis=1)
        new_errors, rows = round_in_turn(weight, rows - share @ errors, scale, zero, within)
        return lax.dynamic_update_slice_in_dim(errors, new_errors, first, 0), rows

    runs = (jnp.arange(0, inputs, size), in_runs(values, 0), in_runs(scale, 1), in_runs(zero, 0))
    _, shifted = lax.scan(one_run, jnp.zeros((inputs + spare, outputs), jnp.float32), runs)
    return shifted.reshape(-1, outputs)[:inputs]


def round_in_turn(
    weight: Weight, rows: Array, scale: Array, zero: Array, shares: Array
) -> tuple[Array, Array]:
    """Round a few rows, one a step. Gives each one's error, and the row as it stood at its turn."""

    def one_input(errors: Array, entry: tuple[Array, ...]) -> tuple[Array, Array]:
        index, share, row, scale, zero = entry
        # Not a product: a step then needs no call to a library for matrices.
        row -= (share[:, None] * errors).sum(0)
        return errors.at[index].set(row - stored_values(weight, row, scale, zero)), row

    entries = (jnp.arange(len(rows)), shares, rows, scale, zero)
    return lax.scan(one_input, jnp.zeros_like(rows), entries)


def to_matrix(weight: Weight, x: Array) -> Array:
    """A row for each input, and a column for each output."""
    axes = weight.contracted or ()
    inputs = math.prod(weight.shape[axis] for axis in axes)
    return jnp.moveaxis(x, axes, range(len(axes))).reshape(inputs, -1)


def from_matrix(weight: Weight, matrix: Array) -> Array:
    axes = weight.contracted or ()
    rest = [length for axis, length in enumerate(weight.shape) if axis not in axes]
    matrix = jnp.broadcast_to(matrix, (len(matrix), math.prod(rest)))
    shape = [weight.shape[axis] for axis in axes] + rest
    return jnp.moveaxis(matrix.reshape(shape), range(len(axes)), axes)
