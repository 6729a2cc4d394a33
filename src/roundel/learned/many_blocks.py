"""Learning the rounding of a model, one block after another."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.arrays import noise
from roundel.arrays.qarray import is_qarray
from roundel.learned import solver
from roundel.learned.block import Flat
from roundel.learned.config import RoundingConfig
from roundel.learned.fit import Fit, History
from roundel.learned.heads import Head
from roundel.learned.losses import unpadded
from roundel.learned.paths import Block, Chain, Model, Paths, Recomputed
from roundel.learned.planning import checked_config
from roundel.learned.samples import Samples, floats, mask_tree
from roundel.learned.stages import Stages
from roundel.learned.streams import Stream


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
    head: Head | None = None,
    store: MutableMapping[str, dict[str, Any]] | None = None,
) -> Iterator[LearnedBlock]:
    """Fit each block in turn, fed the quantized model's activations and aimed at the float one's.

    Everything is checked at once; a block is then fitted each time that the result is advanced.
    With `model_steps`, all are fitted before the first is given. Activations stay on the host.

    Args:
      blocks: `Block`s in the order in which they run, by name or numbered from "0". Rules see
        `name/leaf`. Without `model`, one is held at a time, so a mapping may load them on demand.
      inputs: those of the first block, or of `model`.
      format_or_rules: as for `learn_rounding`.
      key: chooses the batches and the probe's noise. The same key gives the same bits.
      config: the settings.
      mask: zero at padding. It has the first axes of every block's output.
      recipe: a recipe or rules, as for `quantize_matmuls`, to quantize activations meanwhile.
      model: for blocks that are not a plain chain: `model(run, inputs)`, which calls
        `run(name, x)` once for each. It is rerun from its start for every block.
      held_out: how many of the last samples are kept from tuning, to measure each block's error.
      finished: the learned parameters of blocks that an earlier call gave, by name. They are not
        fitted or given again, and the rest get the bits of an unbroken run.
      head: what follows the last block, for `start="yaqa"` and `model_steps` to aim at. Without
        one, they aim at the config's loss on the last block's output.
      store: where work is kept, as dicts of arrays that `roundel.save` can write. The same call
        with the store of one that was cut short gives every block, with the same bits.
    """
    config, key = checked_config(config), noise.key_words(key)
    samples = Samples.checked(inputs, mask=mask)
    if not 0 <= held_out < samples.size:
        raise ValueError(f"held_out must be from 0 to {samples.size - 1} here, not {held_out}.")
    _check_stages(config, model, head, finished)
    count = samples.size - held_out
    size = min(config.batch_size, count)
    parts = format_or_rules, recipe, config, head, model
    planned, surveys = Model.planned(blocks, samples, size, *parts)
    stages = Stages(planned, key, {} if store is None else store)
    done = {str(name): _finished(planned, str(name), x) for name, x in (finished or {}).items()}
    for number, (name, fit) in enumerate(planned.fits.items()):
        if f"block-{number}" in stages.store:
            _check_stored(name, fit, stages.result(name)[0])
    everything = Stream.of(samples, size)

    def paths_of(index: np.ndarray | slice, precision: str | None = None) -> Paths:
        if model is None:
            return Chain(planned, everything.take(index), everything.take(index), precision)
        outputs = {name: survey.output for name, survey in surveys.items()}
        return Recomputed(planned, everything.take(index), model, outputs)

    def results() -> Iterator[LearnedBlock]:
        paths = paths_of(slice(count), planned.precision if config.start == "yaqa" else None)
        if model is None and stages.must_probe:
            stages.probe(everything.take(slice(count)))
        names, tuned = stages.blocks(paths, done), {}
        if config.model_steps:
            names = iter(list(names))
            _, targets = paths.enter(list(planned.fits)[-1])
            tuned = stages.whole_model_on(everything.take(slice(count)), targets)
        # A lone sample goes twice, or it could not be told from what all samples share.
        measured = paths_of(np.resize(np.arange(count, samples.size), max(held_out, 2)))
        for name in names:
            changed, history = (done[name], None) if name in done else stages.result(name)
            changed = jax.device_put(changed | tuned.get(name, {}))
            if history is not None:
                errors = _errors(stages, measured, name, changed) if held_out else (None, None)
                function, params = planned.fits[name].block, planned.block_named(name).params
                if changed:
                    params = function.unflatten(function.flatten(params) | changed)
                yield LearnedBlock(name, params, history, *errors)
            if held_out:
                measured.leave(name, changed, stages.key_of(name))

    return results()


def _check_stages(config: RoundingConfig, model: Any, head: Any, finished: Any) -> None:
    if model is not None and (head is not None or config.model_steps):
        raise ValueError(
            "A head and model_steps need blocks that form a chain. With model=, each block is "
            "aimed at its own output: give no head, and set model_steps=0."
        )
    if head is not None and config.start != "yaqa" and not config.model_steps:
        raise ValueError('Only start="yaqa" and model_steps read the head. Set one, or give none.')
    if finished and config.model_steps:
        raise ValueError("With model_steps, no block is finished before all are. Resume by store=.")


def _finished(model: Model, name: str, params: Any) -> Flat:
    if name not in model.fits:
        raise ValueError(f"blocks must hold all that are finished, but {name!r} is none of them.")
    function = model.fits[name].block
    flat = function.flatten(params)
    needed = set(function.names) - set(dict(function.constants))
    _check_formats(f"finished block {name!r}", model.fits[name], flat, needed - flat.keys())
    return flat


def _check_stored(name: str, fit: Fit, flat: Flat) -> None:
    quantized = {leaf for leaf, x in flat.items() if is_qarray(x)}
    _check_formats(f"stored block {name!r}", fit, flat, quantized - fit.block.stored)


def _check_formats(what: str, fit: Fit, flat: Flat, wrong: set[str]) -> None:
    """Refuse the leaves that are known to be `wrong`, and any weight in another format."""
    wrong |= {w.name for w in fit.weights if getattr(flat.get(w.name), "format", None) != w.format}
    if wrong:
        raise ValueError(
            f"In the {what}, {min(wrong)!r} is missing or has another format than is asked for. "
            "Give what the same call left, or leave the block out."
        )


def _errors(stages: Stages, paths: Paths, name: str, changed: Flat) -> tuple[float, float]:
    """The held-out errors of the block as it is, and rounded to nearest."""
    fit, (params, side_inputs) = stages.model.fits[name], stages.model.loaded(name)
    stream, targets = paths.enter(name)
    mask = mask_tree(stream.samples(()).mask, targets)
    truths = floats(unpadded(targets, mask)[0])

    def error(changed: Flat) -> float:
        own = stream.take(slice(None))
        own.advance(fit.block, params | changed, side_inputs, stages.key_of(name))
        pairs = zip(floats(unpadded(own.x, mask)[0]), truths, strict=True)
        total = sum(float(jnp.square(guess - truth).sum()) for guess, truth in pairs)
        return total / (sum(float(jnp.square(truth).sum()) for truth in truths) or 1.0)

    nearest = {w.name: solver.nearest(w, params[w.name]).stored for w in fit.weights}
    return error(changed), error(nearest)
