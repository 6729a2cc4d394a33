"""Learning the rounding of one block."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from roundel.arrays import noise
from roundel.learned.config import RoundingConfig
from roundel.learned.descent import descend, scored_samples
from roundel.learned.fit import History
from roundel.learned.paths import Block, Given, Model
from roundel.learned.planning import Survey, checked_config, plan
from roundel.learned.samples import Samples
from roundel.learned.stages import Stages
from roundel.learned.streams import Stream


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
      apply: a pure function. It is called on `config.batch_size` samples (`model_batch_size` in
        the whole-model stage), or on all if there are fewer. Calls with the same function and
        shapes share a compilation.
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
    size, key = min(config.batch_size, samples.size), noise.key_words(key)
    example = samples.example(size)
    survey = Survey.of(apply, params, example)
    check_targets(survey.output, example.targets)
    fit = plan({"": survey}, format_or_rules, recipe, config)[""]
    flat = fit.block.flatten(params)
    if config.start != "yaqa" and not config.model_steps:
        changed, history = descend(fit, flat, samples, key)
    elif any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((flat, samples, key))):
        raise ValueError(
            'start="yaqa" and model_steps are run from the host, a batch at a time. Call '
            'learn_rounding outside jit and vmap, or use start="gptq".'
        )
    else:
        model = Model({"": fit}, lambda name: Block(apply, params, samples.side_inputs), config)
        stages, stream = Stages(model, key, {}), Stream.of(samples, size)
        list(stages.blocks(Given(stream, samples.targets)))
        changed, history = stages.result("")  # type: ignore[assignment]
        if config.model_steps and fit.weights:
            changed |= stages.whole_model_on(stream, samples.targets).get("", {})
            score = fit.score(flat | changed, scored_samples(config, samples), key)
            history = history._replace(final_score=score)
        changed = jax.device_put(changed)
    return fit.block.unflatten(flat | changed) if changed else params, history


def check_targets(output: Any, targets: Any) -> None:
    shapes = [jax.tree.map(lambda x: list(x.shape), tree) for tree in (output, targets)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"For one batch the block gives {shapes[0]}, but the targets are {shapes[1]}. "
            "Give targets with the structure and the shapes of its output."
        )
    if not any(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(output)):
        raise ValueError("The block has no floating-point output, so it has no gradient.")
