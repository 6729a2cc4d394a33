"""What recipes would do to the operands that each site sees in a float run of one batch."""

import collections
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.arrays import grid, noise
from roundel.arrays.quantize import Quantizer
from roundel.ops.product import FORWARD, INPUT_GRAD, WEIGHT_GRAD, Bilinear, prepare
from roundel.ops.recipe import Pass, Recipe
from roundel.rewrite import backward
from roundel.rewrite.interpreter import Interpreter, Product
from roundel.rewrite.plan import Plan
from roundel.rewrite.sites import Site, as_float, is_plain_product
from roundel.rewrite.tracing import Traced

RESULTS = ("output", "input_grad", "weight_grad")
"""The name of each pass's result."""
OPERANDS = (
    ("input", "weight"),
    ("input_grad/cotangent", "input_grad/weight"),
    ("weight_grad/cotangent", "weight_grad/input"),
)


@dataclasses.dataclass(frozen=True)
class Statistics:
    """How far an array is from its float self. A result is not rounded, so it has no shares."""

    snr_db: float
    """10 log10(sum x² / sum error²): infinite if nothing changed."""
    saturated: float | None = None
    """The share of values that lay outside the format's range."""
    flushed: float | None = None
    """The share of values that were not zero and became zero."""


class Tally:
    """Sums for each (site number, column, array), over loop steps and shards."""

    def __init__(self) -> None:
        self._sums: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
        self._lock = threading.Lock()  # Each device calls back from its own thread.

    def add(self, number: int, found: Sequence[dict[str, Any]]) -> None:
        with self._lock:
            for column, arrays in enumerate(found):
                sums = self._sums[number, column]
                for name, row in arrays.items():
                    scale, signal, error, *counts = np.asarray(row, np.float64).tolist()
                    row = np.array([signal * scale**2, error * scale**2, *counts])
                    sums[name] = sums.get(name, 0) + row

    def statistics(self, number: int, column: int) -> dict[str, Statistics]:
        sums = self._sums[number, column]
        order = [n for pair, last in zip(OPERANDS, RESULTS, strict=True) for n in (*pair, last)]
        return {name: _statistics(name, *sums[name].tolist()) for name in order if name in sums}


def measure(
    traced: Traced,
    plan: Plan,
    recipes_at: Callable[[Site], tuple[Recipe | None, ...]],
    key: Any,
    gradients: bool,
) -> Tally:
    """Run the function once, and try each of a site's recipes on what passes through it."""
    tally, listed = Tally(), {site.number for site in plan.sites}

    def choose(site: Site) -> Product | None:
        if not is_plain_product(site.eqn) or not any(recipes := recipes_at(site)):
            return None
        # The products of a custom backward rule count towards the site that they serve.
        owner = site if site.number in listed or site.origin is None else site.origin
        record = functools.partial(jax.debug.callback, functools.partial(tally.add, owner.number))
        return functools.partial(_watched, site, recipes, record)

    interpreter = Interpreter(choose, noise.key_words(key))
    values = traced.values
    trained = {
        index: each.value
        for index, each in enumerate(traced.inputs)
        if each.name is not None and _is_float(each.value)
    }

    def first_result(trained: dict[int, Array]) -> list[Array]:
        results = interpreter.run(plan, *(trained.get(i, x) for i, x in enumerate(values)))
        return [x for x in map(jnp.asarray, results) if _is_float(x)][:1]

    # Not under jit, so that sites of one shape share one compilation.
    if gradients:
        try:
            results, pull = jax.vjp(first_result, trained)
            jax.block_until_ready(pull([_cotangent_for(x) for x in results]))
        except ValueError as error:
            error.add_note("To report on the forward pass alone, pass gradients=False.")
            raise
    else:
        jax.block_until_ready(first_result(trained))
    jax.effects_barrier()
    return tally


def _watched(
    site: Site,
    recipes: Sequence[Recipe | None],
    record: Callable[..., None],
    lhs: Array,
    rhs: Array,
    key: Array,
) -> Array:
    result, operation = site.plain(lhs, rhs), site.operation
    lhs, rhs = (as_float(jax.lax.stop_gradient(x)) for x in (lhs, rhs))
    if site.stage != FORWARD:
        record(
            [_of_backward_site(site, recipe, lhs, rhs, key) if recipe else {} for recipe in recipes]
        )
        return result

    @jax.custom_vjp
    def tap(result: Array, *saved: Array) -> Array:
        return result

    def on_the_way_back(saved: Any, cotangent: Array) -> tuple[Any, ...]:
        record([_backward(operation, r, *saved, as_float(cotangent)) if r else {} for r in recipes])
        return cotangent, None, None, None

    tap.defvjp(lambda result, *saved: (result, saved), on_the_way_back)
    operands = site.ordered((lhs, rhs))
    record([_forward(operation, r.forward, operands, operands, key) if r else {} for r in recipes])
    return tap(result, *operands, key)


def _of_backward_site(
    site: Site, recipe: Recipe, lhs: Array, rhs: Array, key: Array
) -> dict[str, Array]:
    *sources, spec = backward.restated(site, lhs, rhs, recipe, key)
    found = _forward(site.operation, spec, site.ordered((lhs, rhs)), site.ordered(sources), key)
    names = OPERANDS[site.stage][:: -1 if site.cotangent_side == site.weight_side else 1]
    renamed = dict(zip((*OPERANDS[FORWARD], "output"), (*names, RESULTS[site.stage]), strict=True))
    return {renamed[name]: sums for name, sums in found.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(
    operation: Bilinear, spec: Pass, exact: Any, sources: Any, key: Array
) -> dict[str, Array]:
    return _one_pass(operation, FORWARD, spec, exact, sources, key)[1]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(
    operation: Bilinear, recipe: Recipe, input: Array, weight: Array, key: Array, cotangent: Array
) -> dict[str, Array]:
    def run(stage: int, spec: Pass, exact: Any, copies: Any) -> Any:
        choices = zip((spec.left, spec.right), exact, copies, strict=True)
        sources = [copy if operand == "reuse" else x for operand, x, copy in choices]
        return _one_pass(operation, stage, spec, exact, sources, key)

    used_input, used_weight = prepare(operation, FORWARD, recipe.forward, (input, weight), key)
    used, first = run(INPUT_GRAD, recipe.input_grad, (cotangent, weight), (None, used_weight))
    _, second = run(WEIGHT_GRAD, recipe.weight_grad, (cotangent, input), (used[0], used_input))
    return first | second


def _one_pass(
    operation: Bilinear, stage: int, spec: Pass, exact: Any, sources: Any, key: Array
) -> tuple[list[Array], dict[str, Array]]:
    """The operands as a pass uses them, and the sums for each that it rounds and for its result."""
    sides = zip(OPERANDS[stage], (spec.left, spec.right), strict=True)
    names = [name for name, operand in sides if isinstance(operand, Quantizer)]
    found = {}

    def watch(quantizer: Quantizer, x: Array, key: Array | None) -> Array:
        format, axis = quantizer.format, quantizer.axis
        elements, scales, saturated = grid.snap(x, format, quantizer.rounding, key, axis)
        rounded = grid.values_of(elements, scales, format, axis, x.dtype)
        found[names.pop(0)] = _sums(x, rounded, saturated)
        return rounded

    used = prepare(operation, stage, spec, sources, key, watch)
    want, got = (
        operation.compute(stage, *(x.astype(jnp.float32) for x in pair)) for pair in (exact, used)
    )
    return used, {**found, RESULTS[stage]: _sums(want, got, False)}


def _sums(x: Array, rounded: Array, saturated: Any) -> Array:
    # The squares of small gradients would underflow unscaled.
    scale = jnp.max(jnp.abs(x), initial=2.0**-100)
    signal, error = (jnp.square(each / scale).sum() for each in (x, rounded - x))
    counts = (jnp.sum(mask, dtype=jnp.float32) for mask in (saturated, (x != 0) & (rounded == 0)))
    return jnp.stack([scale, signal, error, *counts, jnp.float32(x.size)])


def _statistics(
    name: str, signal: float, error: float, saturated: float, flushed: float, count: float
) -> Statistics:
    with np.errstate(divide="ignore", invalid="ignore"):
        snr = math.inf if error == 0 else float(10 * np.log10(signal / error))
    if name in RESULTS:
        return Statistics(snr)
    return Statistics(snr, saturated / max(count, 1), flushed / max(count, 1))


def _cotangent_for(result: Array) -> Array:
    """One for a loss; for anything else, Gaussian noise, as from the mean of a loss over it."""
    if result.size == 1:
        return jnp.ones_like(result)
    values = np.random.default_rng(0).standard_normal(result.shape) / max(result.size, 1)
    return jnp.zeros_like(result) + values.astype(result.dtype)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
