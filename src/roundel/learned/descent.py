"""One block's fit, carried out: its start, and the gradient steps from there."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.learned import solver
from roundel.learned.block import Flat
from roundel.learned.config import RoundingConfig
from roundel.learned.fit import Context, Fit, History
from roundel.learned.hessians import Hessians
from roundel.learned.layers import Layer
from roundel.learned.samples import Samples, at_random, fold, in_order
from roundel.learned.solver import Problem, Solution


def descend(
    fit: Fit,
    params: Flat,
    samples: Samples,
    key: Array,
    solved: dict[str, Solution] | None = None,
    prefix: str = "",
) -> tuple[Flat, History]:
    """The leaves that the fit changes. It starts from `solved`, or else as its config says.

    Warnings put `prefix` before a leaf's name.
    """
    config = fit.config
    size, scored = min(config.batch_size, samples.size), scored_samples(config, samples)

    def score(solutions: dict[str, Solution]) -> Array:
        return fit.score(params | stored(solutions), scored, key)

    nearest = {w.name: solver.nearest(w, params[w.name]) for w in fit.weights}
    scores = [score(nearest)] * 2
    if is_known(~jnp.isfinite(scores[0])):
        raise ValueError(
            f"The loss is {scores[0]} on the first {scored.size} samples, before any tuning. Look "
            "for NaN or infinity in the parameters, the inputs and the targets, then in the loss."
        )
    if not fit.weights:
        none, zero = jnp.zeros(0), jnp.int32(0)
        return {}, History(none, none, scores[0], scores[0], scores[0], zero, zero, {})
    if fit.tied:
        warn(
            f"The block also reads {', '.join(map(repr, fit.tied))} outside its products, as tied "
            "embeddings are looked up, and will get the quantized values there too. To keep those "
            "in float, give the product a copy of its own in params."
        )

    if config.start == "nearest":
        solved = nearest
    else:
        solved = solved or _start(fit, params, samples, prefix)
        scores[1] = score(solved)
    context = Context(params, {name: each.start for name, each in solved.items()}, scored, key)
    state = fit.initial(context, [stored(nearest), stored(solved)], scores)
    del nearest
    if config.steps:
        order = at_random(key, samples.size, size, config.steps, config.sampling == "replace")
        state = fold(fit, state, context, samples, order, config.device_bytes)
        if is_known(state.history.skipped_steps == config.steps):
            raise ValueError(
                f"None of the {config.steps} steps had a finite gradient in {config.precision}. "
                "Look for NaN in the samples and in the block's derivative, or widen the precision."
            )
    return state.kept, state.history._replace(tied=dict.fromkeys(fit.tied, True))


def scored_samples(config: RoundingConfig, samples: Samples) -> Samples:
    size = min(config.batch_size, samples.size)
    return samples.take(np.arange(min(config.score_batches, samples.size // size) * size))


def _start(fit: Fit, params: Flat, samples: Samples, prefix: str) -> dict[str, Solution]:
    """The search or GPTQ, in one compiled loop over the samples."""
    config, solved = fit.config, {}
    gather = Hessians(fit.block.in_float, fit.layers, diagonal=config.start == "search")
    batches = in_order(samples.size, min(config.batch_size, samples.size))
    hessians = fold(gather, gather.zeros(), params, samples, batches, config.device_bytes)
    for layer in every_layer(fit):
        problem = Problem(hessians.pop(layer.name, None))
        leaf = params[layer.name]
        solved[layer.name] = solver.solve(
            layer, leaf, problem, config.start, damping=config.damping
        )
    if config.start == "gptq":
        report_fallbacks(fit, solved, prefix, warn)
    return solved


def every_layer(fit: Fit) -> list[Layer]:
    """One for each weight, even for one that has no Hessian."""
    layers = {layer.name: layer for layer in fit.layers}
    return [layers.get(weight.name) or Layer(weight) for weight in fit.weights]


def report_fallbacks(
    fit: Fit, solved: dict[str, Solution], prefix: str, tell: Callable[[str], None]
) -> None:
    """Name the weights whose rounding errors nothing made up for."""
    have_one = {layer.name for layer in fit.layers}
    reasons = {
        "no one product shows its inputs": [name for name in solved if name not in have_one],
        "its inputs are all zero, or not finite": [n for n in solved if is_known(solved[n].failed)],
    }
    for reason, names in reasons.items():
        if names:
            tell(fallback_warning([prefix + name for name in names], reason))


def fallback_warning(names: list[str], reason: str) -> str:
    listed = ", ".join(map(repr, names))
    return f"The solver rounds {listed} to nearest, with only a search for scales: {reason}."


def stored(solutions: dict[str, Solution]) -> dict[str, Any]:
    return {name: solution.stored for name, solution in solutions.items()}


def warn(text: str) -> None:
    warnings.warn(text, stacklevel=4)


def is_known(condition: Array) -> bool:
    """False under `jit`, where the history is left to tell."""
    return not isinstance(condition, jax.core.Tracer) and bool(condition)
