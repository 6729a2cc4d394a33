"""Learning the rounding of one block."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.arrays import noise
from roundel.learned.config import RoundingConfig
from roundel.learned.fit import Context, Fit, History
from roundel.learned.moments import Moments
from roundel.learned.planning import Survey, checked_config, plan
from roundel.learned.samples import Samples, at_random, fold, in_order
from roundel.learned.starts import starting_points


def learn_rounding(
    apply: Callable[..., Any],
    params: Any,
    inputs: Any,
    targets: Any,
    format_or_rules: Any,
    *,
    key: Array,
    config: RoundingConfig | None = None,
    side_inputs: Sequence[Any] = (),
    mask: Any = None,
    recipe: Any = None,
) -> tuple[Any, History]:
    """Quantize `params` so that `apply(params, inputs, *side_inputs)` stays near `targets`.

    Args:
      apply: a pure function. It is only ever called on `config.batch_size` samples, or on all of
        them if there are fewer. Calls with the same function and shapes share a compilation.
      params: any pytree.
      inputs: a pytree of arrays with samples on axis 0.
      targets: the same, shaped like the output; usually the float block's.
      format_or_rules: a format for every matmul and convolution weight, with blocks along its
        contracted axis; or rules that give each a format, or None. A `Quantizer` in a rule
        applies to any leaf, along its own axis.
      key: chooses the batches. The same key gives the same bits.
      config: the settings.
      side_inputs: further arguments. An array has the samples on axis 0, or else one entry there.
      mask: zero at padding. It has the first axes of the targets, or is a tree of such masks.
      recipe: a recipe or rules, as for `quantize_matmuls`, to quantize activations meanwhile.

    Returns:
      `params` with a `QArray` for each weight, and a `History`.

    >>> w, x = jax.random.normal(jax.random.key(0), (2, 32, 32))
    >>> learned, history = learn_rounding(
    ...     lambda params, x: x @ params["w"], {"w": w}, x, x @ w, "int3-g16", key=jax.random.key(1)
    ... )
    >>> learned["w"], bool(history.final_score < history.nearest_score)
    (QArray(int3-g16, float32[32, 32], axis=0), True)
    """
    if targets is None:
        raise ValueError("targets is None. Give the outputs that the block is to reproduce.")
    samples, config = Samples.checked(inputs, side_inputs, targets, mask), checked_config(config)
    example = samples.example(min(config.batch_size, samples.size))
    survey = Survey.of(apply, params, example)
    check_targets(survey.output, example.targets)
    return run(plan({"": survey}, format_or_rules, recipe, config)[""], params, samples, key)


def run(fit: Fit, params: Any, samples: Samples, key: Array) -> tuple[Any, History]:
    """Carry out a planned fit."""
    config, key = fit.config, noise.key_words(key)
    size, flat = min(config.batch_size, samples.size), fit.block.flatten(params)
    scored = samples.take(np.arange(min(config.score_batches, samples.size // size) * size))
    starts, nearest = starting_points(fit.weights, flat)
    scores = [fit.score(flat | nearest, scored, key)] * 2
    if is_known(~jnp.isfinite(scores[0])):
        raise ValueError(
            f"The loss is {scores[0]} on the first {scored.size} samples, before any tuning. Look "
            "for NaN or infinity in the parameters, the inputs and the targets, then in the loss."
        )
    if not fit.weights:
        none, zero = jnp.zeros(0), jnp.int32(0)
        return params, History(none, none, scores[0], scores[0], scores[0], zero, zero, {})

    if fit.tied:
        warnings.warn(
            f"The block also reads {', '.join(map(repr, fit.tied))} outside its products, as tied "
            "embeddings are looked up, and will get the quantized values there too. To keep those "
            "in float, give the product a copy of its own in params.",
            stacklevel=3,
        )

    start = nearest
    if config.start != "nearest":
        moments = Moments(fit.block, fit.weights, diagonal=config.start == "search")
        batches = in_order(samples.size, size)
        totals = fold(moments, moments.zeros(), flat, samples, batches, config.device_bytes)
        starts, start = starting_points(fit.weights, flat, config.start, totals, config.damping)
        del totals
        scores[1] = fit.score(flat | start, scored, key)

    context = Context(flat, starts, scored, key)
    state = fit.initial(context, [nearest, start], scores)
    if config.steps:
        order = at_random(key, samples.size, size, config.steps, config.sampling == "replace")
        state = fold(fit, state, context, samples, order, config.device_bytes)
        if is_known(state.history.skipped_steps == config.steps):
            raise ValueError(
                f"None of the {config.steps} steps had a finite gradient in {config.precision}. "
                "Look for NaN in the samples and in the block's derivative, or widen the precision."
            )
    history = state.history._replace(tied=dict.fromkeys(fit.tied, True))
    return fit.block.unflatten(flat | state.kept), history


def check_targets(output: Any, targets: Any) -> None:
    shapes = [jax.tree.map(lambda x: list(x.shape), tree) for tree in (output, targets)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"For one batch the block gives {shapes[0]}, but the targets are {shapes[1]}. "
            "Give targets with the structure and the shapes of its output."
        )
    if not any(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(output)):
        raise ValueError("The block has no floating-point output, so it has no gradient.")


def is_known(condition: Array) -> bool:
    """False under `jit`, where the history is left to tell."""
    return not isinstance(condition, jax.core.Tracer) and bool(condition)
