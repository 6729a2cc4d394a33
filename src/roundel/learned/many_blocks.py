"""Learning the rounding of a model, one block after another."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.arrays import noise
from roundel.learned.config import RoundingConfig
from roundel.learned.fit import Fit, History
from roundel.learned.losses import unpadded
from roundel.learned.one_block import run
from roundel.learned.paths import Block, Chain, Recomputed, outputs
from roundel.learned.planning import checked_config, plan
from roundel.learned.samples import Samples, mask_tree
from roundel.learned.starts import starting_points


class LearnedBlock(NamedTuple):
    """One block's result. An error is the held-out squared error over the float outputs' energy."""

    name: str
    params: Any
    history: History
    error: float | None
    nearest_error: float | None
    """The error had this block, fed the same inputs, been rounded to nearest."""


def learn_blocks(
    blocks: Mapping[str, Block] | Sequence[Block],
    inputs: Any,
    format_or_rules: Any,
    *,
    key: Array,
    config: RoundingConfig | None = None,
    mask: Any = None,
    recipe: Any = None,
    model: Callable[..., Any] | None = None,
    held_out: int = 0,
    finished: Mapping[str, Any] | None = None,
) -> Iterator[LearnedBlock]:
    """Fit each block in turn, fed the quantized model's activations and aimed at the float one's.

    Everything is checked at once; a block is then fitted each time that the result is advanced.
    Activations stay on the host. The other arguments are those of `learn_rounding`.

    Args:
      blocks: `Block`s in the order in which they run, by name or numbered from "0". Rules see
        `name/leaf`. Without `model`, one is held at a time, so a mapping may load them on demand.
      inputs: those of the first block, or of `model`.
      model: for blocks that are not a plain chain: `model(run, inputs)`, which calls
        `run(name, x)` once for each. It is rerun from its start for every block.
      held_out: how many of the last samples are kept from tuning, to measure each block's error.
      finished: the learned parameters of blocks that an earlier call gave, by name. They are not
        fitted or given again, and the rest get the bits of an unbroken run.
    """
    config, key = checked_config(config), noise.key_words(key)
    done = {str(name): params for name, params in (finished or {}).items()}
    start = Samples.checked(inputs, mask=mask)
    if not 0 <= held_out < start.size:
        raise ValueError(f"held_out must be from 0 to {start.size - 1} here, not {held_out}.")
    count = start.size - held_out
    size = min(config.batch_size, count)
    keys: dict[str, Any] = {
        str(k): k for k in (blocks if isinstance(blocks, Mapping) else range(len(blocks)))
    }
    names = list(keys)
    if not names or set(done) - set(names):
        raise ValueError(f"blocks must hold one at least, and all that are finished: {names}.")

    def block_named(name: str) -> Block:
        return Block(*blocks[keys[name]])

    route = (names, block_named, start.inputs, size)
    paths = Chain(*route) if model is None else Recomputed(*route, model)
    surveys = {f"{name}/": survey for name, survey in paths.survey().items()}
    for survey in surveys.values():
        mask_tree(start.mask, survey.output)
    fits = plan(surveys, format_or_rules, recipe, config)
    for name, params in done.items():
        _check_finished(name, fits[f"{name}/"], params)

    def results() -> Iterator[LearnedBlock]:
        for index, name in enumerate(names):
            fit, block, own_key = fits[f"{name}/"], block_named(name), noise.fold(key, index)
            if name in done:
                paths.leave(name, block, fit.block, done[name], own_key)
                continue
            x, y = paths.enter(name, block, fit.block)
            samples = Samples.checked(x, block.side_inputs, y, mask)
            params, history = run(fit, block.params, samples.take(slice(count)), own_key)
            errors: Any = (None, None)
            if held_out:
                # A lone sample goes twice, or it could not be told from what all samples share.
                rest = samples.take(np.resize(np.arange(count, start.size), max(held_out, 2)))
                flat = fit.block.flatten(block.params)
                candidates = fit.block.flatten(params), flat | starting_points(fit.weights, flat)[1]
                errors = [_error(fit, each, rest, size, own_key) for each in candidates]
            del x, y, samples
            yield LearnedBlock(name, params, history, *errors)
            if name != names[-1]:
                paths.leave(name, block, fit.block, params, own_key)

    return results()


def _check_finished(name: str, fit: Fit, params: Any) -> None:
    flat = fit.block.flatten(params)
    missing = set(fit.block.names) - set(flat) - set(dict(fit.block.constants))
    wrong = {w.name for w in fit.weights if getattr(flat.get(w.name), "format", None) != w.format}
    if missing | wrong:
        raise ValueError(
            f"In the finished block {name!r}, {min(missing | wrong)!r} is missing or has another "
            "format than is asked for. Give its learned parameters, or leave it out of finished."
        )


def _error(fit: Fit, flat: dict[str, Any], samples: Samples, size: int, key: Array) -> float:
    output = outputs(fit.block, flat, samples, size, key)
    guesses, truths = (
        jax.tree.leaves(unpadded(x, samples.mask)[0]) for x in (output, samples.targets)
    )
    pairs = [pair for pair in zip(guesses, truths, strict=True) if pair[1].dtype == jnp.float32]
    error = sum(float(jnp.square(guess - truth).sum()) for guess, truth in pairs)
    return error / (sum(float(jnp.square(truth).sum()) for _, truth in pairs) or 1.0)
