"""Quantizing a language model: planning the work, having it done, and measuring the result."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from roundel.arrays.qarray import QArray
from roundel.learned import planning
from roundel.learned.config import RoundingConfig
from roundel.learned.fit import Fit
from roundel.learned.paths import Block
from roundel.learned.planning import Survey
from roundel.learned.samples import Samples
from roundel.learned.weights import Weight
from roundel.llm import cautions, memory
from roundel.llm.batches import embedded, replace_in_batches
from roundel.llm.blockwise import rounded_to_nearest, with_weights
from roundel.llm.distillation import is_tunable
from roundel.llm.model import LanguageModel
from roundel.llm.sensitivity import Store, on_device
from roundel.llm.settings import Settings
from roundel.llm.stages import Clock, Run, Weights
from roundel.llm.taps import Tapped

# In the clock's units, for each held-out window.
_MEASURE = 3.5


class Quantized(NamedTuple):
    weights: dict[str, QArray]
    """By "block/leaf"."""
    errors: dict[str, tuple[float, float]]
    """The held-out error after each block: of this model, and of the one rounded to nearest. It
    is the mean over tokens of the squared error, as a share of the float state's energy."""
    notes: list[str]


def plan(model: LanguageModel, length: int, format_or_rules: Any) -> dict[str, Weight]:
    """The weights that would be quantized, by "block/leaf". Nothing is computed."""
    fits = _fits(_surveys(model, length), format_or_rules, Settings())
    return {f"{name}/{w.name}": w for name, fit in fits.items() for w in fit.weights}


def quantize_model(
    model: LanguageModel,
    tokens: np.ndarray | None,
    held_out: np.ndarray | None,
    format_or_rules: Any,
    settings: Settings,
    *,
    length: int | None = None,
    store: Store | None = None,
    progress: Callable[[str, float, float], None] = lambda label, done, total: None,
    notify: Callable[[str], None] = lambda note: None,
) -> Quantized:
    """Quantize the weights of a model's blocks.

    Args:
      model: the float model.
      tokens: the calibration windows, [windows, length]. Nearest rounding needs none.
      held_out: windows on which the result is only measured, or None.
      format_or_rules: as for `learn_blocks`.
      settings: the settings.
      length: the model's window length, for when there are no windows to show it.
      store: where finished work is kept. Given the same arguments and the store of a run that was
        cut short, the result has the bits of an unbroken run. Memory is only independent of depth
        if the store is on disk.
      progress: told what is going on, and the work done and in all, in units of estimated time.
      notify: told each of the result's notes as soon as it is known.
    """
    if tokens is None and settings.needs_data:
        raise ValueError(
            'There are no calibration windows. Give some, or use the preset "nearest".'
        )
    length = next((x.shape[1] for x in (tokens, held_out) if x is not None), length)
    if length is None:
        raise ValueError("With no windows at all, give their length.")
    settings = settings.on_these_devices()
    surveys = _surveys(model, length)
    fits = _fits(surveys, format_or_rules, settings)
    precision = settings.precision
    blocks = {name: Tapped.of(surveys[name], fit.weights, precision) for name, fit in fits.items()}
    notes: list[str] = []

    def note(text: str) -> None:
        notes.append(text)
        notify(text)

    clock = Clock(progress, 0 if held_out is None else _MEASURE * len(held_out))
    if tokens is None or not settings.needs_data:
        clock.total += 1
        weights = {}
        for name, tapped in blocks.items():
            weights[name] = rounded_to_nearest(tapped, model.blocks[name].params)
            clock.advance("Rounding", 1 / len(blocks))
    else:
        head = _survey(model.head(), surveys[next(reversed(surveys))].output)
        if warning := cautions.about_text(tokens, head.output.shape[-1]):
            note(warning)
        steps = _model_steps(surveys, blocks, head, settings, note)
        parts = blocks, Tapped(head.block.apply, precision), head.output.shape[-1]
        run = Run(model, *parts, tokens, settings, clock, {} if store is None else store)
        weights = run.all_stages(steps, note)
    errors = {} if held_out is None else _errors(model, blocks, weights, held_out, settings, clock)
    if errors and (warning := cautions.about_errors(errors)):
        note(warning)
    flat = {f"{name}/{leaf}": x for name, own in weights.items() for leaf, x in own.items()}
    return Quantized(flat, errors, notes)


def _survey(block: Block, x: jax.ShapeDtypeStruct) -> Survey:
    return Survey.of(block.apply, block.params, Samples(x, tuple(block.side_inputs)))


def _surveys(model: LanguageModel, length: int) -> dict[str, Survey]:
    """Each block, traced on one window."""
    x = jax.ShapeDtypeStruct(model.embed(np.zeros((1, length), np.int32)).shape, np.float32)
    return {name: _survey(block, x) for name, block in model.blocks.items()}


def _fits(surveys: dict[str, Survey], format_or_rules: Any, settings: Settings) -> dict[str, Fit]:
    prefixed = {f"{name}/": survey for name, survey in surveys.items()}
    fits = planning.plan(
        prefixed, format_or_rules, None, RoundingConfig(precision=settings.precision)
    )
    return {name: fits[f"{name}/"] for name in surveys}


def _model_steps(
    surveys: dict[str, Survey],
    blocks: dict[str, Tapped],
    head: Survey,
    settings: Settings,
    note: Callable[[str], None],
) -> int:
    """The steps of the whole-model stage: none, with a note, if it cannot run."""
    if not settings.model_steps:
        return 0
    if not any(is_tunable(w.format) for tapped in blocks.values() for w in tapped.weights):
        note(
            "The whole-model stage is left out: it tunes scales of 16 bits or more, and "
            "these formats have none."
        )
        return 0
    pairs = zip(surveys.values(), blocks.values(), strict=True)
    needed = (
        memory.needed_bytes(pairs, head, settings.model_batch_size, settings.model_steps) / 2**30
    )
    allowed = settings.memory_gib or memory.usable_bytes() / 2**30
    if needed > allowed:
        note(
            f"The whole-model stage is left out: it needs about {needed:.3g} GiB, and may use "
            f"{allowed:.3g}. To have it, lower model_batch_size or the windows' length, or raise "
            "memory_gib."
        )
        return 0
    return settings.model_steps


def _errors(
    model: LanguageModel,
    blocks: dict[str, Tapped],
    weights: Weights,
    tokens: np.ndarray,
    settings: Settings,
    clock: Clock,
) -> dict[str, tuple[float, float]]:
    exact, errors = embedded(model.embed, tokens), {}
    solved, nearest = exact.copy(), exact.copy()
    for name, tapped in blocks.items():
        block = on_device(model.blocks[name])
        candidates = [{}, weights[name], rounded_to_nearest(tapped, block.params)]
        for hidden, own in zip((exact, solved, nearest), candidates, strict=True):
            params = with_weights(block.params, own)
            forward = functools.partial(tapped.output, params, side=block.side_inputs)
            replace_in_batches(hidden, settings.batch_size, forward)
        energy = np.maximum(np.square(exact).sum(-1), 1e-30)
        ours, plain = ((np.square(x - exact).sum(-1) / energy).mean() for x in (solved, nearest))
        errors[name] = float(ours), float(plain)
        clock.advance("Measuring", _MEASURE * len(tokens) / len(blocks))
    return errors
