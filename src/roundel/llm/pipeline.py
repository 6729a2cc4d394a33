"""Quantizing a language model: giving the engine its text, and measuring the result."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from roundel.arrays.qarray import QArray, decode
from roundel.export.layers import WARNING
from roundel.learned import solver
from roundel.learned.block import Flat
from roundel.learned.paths import Chain
from roundel.learned.probe import Store, probed_samples
from roundel.learned.stages import UNTUNABLE, Stages, can_tune
from roundel.learned.streams import Stream
from roundel.learned.weights import Weight
from roundel.llm import cautions, memory
from roundel.llm.corruption import HEAVILY, LIGHTLY, corrupted
from roundel.llm.model import LanguageModel
from roundel.llm.planned import Planned
from roundel.llm.settings import Settings

# In the clock's units, for each window.
_PROBE, _ENDS, _SOLVE, _REPLAY, _TARGETS, _MODEL_STEP, _MEASURE = 4.5, 4.0, 7.5, 2.0, 1.0, 5.0, 3.5


class Quantized(NamedTuple):
    weights: Mapping[str, QArray]
    """By "block/leaf", and the embedding and the head by their own names. If there is a store, a
    block's may be read from it only when they are asked for."""
    errors: dict[str, tuple[float, float]]
    """The held-out error after each block: of this model, and of the one rounded to nearest. It
    is the mean over tokens of the squared error, as a share of the float state's energy."""
    notes: list[str]


def plan(model: LanguageModel, length: int, format_or_rules: Any) -> dict[str, Weight]:
    """The weights that would be quantized, named as in `Quantized`. Nothing is computed."""
    return Planned.of(model, length, format_or_rules, Settings()).weights


def whole_model_bytes(
    model: LanguageModel, length: int, format_or_rules: Any, settings: Settings
) -> int:
    """The memory that the whole-model stage will need: 0 if it is left out."""
    planned = Planned.of(model, length, format_or_rules, settings)
    return planned.whole_model_bytes() if _model_steps(planned, settings, lambda note: None) else 0


def quantize_model(
    model: LanguageModel,
    tokens: np.ndarray | None,
    held_out: np.ndarray | None,
    format_or_rules: Any,
    settings: Settings,
    *,
    length: int | None = None,
    recipe: Any = None,
    written: np.ndarray | None = None,
    store: Store | None = None,
    progress: Callable[[str, float, float], None] = lambda label, done, total: None,
    notify: Callable[[str], None] = lambda note: None,
) -> Quantized:
    """Quantize a model's weights.

    Args:
      model: the float model.
      tokens: the calibration windows, [windows, length]. Nearest rounding needs none.
      held_out: windows on which the result is only measured, or None.
      format_or_rules: as for `learn_blocks`. A rule is for the embedding or the head if it matches
        that one's name and no leaf of a block, so "*" leaves both in float.
      settings: the settings.
      length: the model's window length, for when there are no windows to show it.
      recipe: as for `learn_blocks`, to quantize the blocks' activations meanwhile.
      written: more windows for the blocks' solver, such as the model's continuations of `tokens`.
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
    planned = Planned.of(model, length, format_or_rules, settings, recipe)
    notes: list[str] = []

    def note(text: str | None) -> None:
        if text:
            notes.append(text)
            notify(text)

    key, kept = jax.random.key(settings.seed), {} if store is None else store
    options = {"is_scored": False, "shares_tensor_scale": True}
    stages = Stages(planned.model, key, kept, lambda text: note(WARNING + text), **options)
    clock = _Clock(progress, 0 if held_out is None else _MEASURE * len(held_out))
    job = _Job(planned, stages, settings, clock, note)
    weights_of: Callable[[str], Flat]
    if tokens is None or not settings.needs_data:
        clock.total += 1
        ends, weights_of = planned.tables.nearest() if planned.tables else {}, job.nearest
        clock.advance("Rounding", 1)
    else:
        ends, weights_of = job.all_stages(tokens, tokens[:0] if written is None else written)
    errors = {} if held_out is None else job.errors(ends, weights_of, held_out)
    note(cautions.about_errors(errors) if errors else None)
    weights = _Weights(planned, ends, functools.lru_cache(1)(weights_of))
    return Quantized(dict(weights) if store is None else weights, errors, notes)


def _model_steps(planned: Planned, settings: Settings, note: Callable[[str], None]) -> int:
    """The steps of the whole-model stage: none, with a note, if it cannot run."""
    needed = planned.whole_model_bytes() / 2**30
    allowed = settings.memory_gib or memory.usable_bytes() / 2**30
    if settings.model_steps and not can_tune(planned.model):
        note(UNTUNABLE)
    elif settings.model_steps and needed > allowed:
        note(
            f"The whole-model stage is left out: it needs about {needed:.3g} GiB, and may use "
            f"{allowed:.3g}. To have it, lower model_batch_size or the windows' length, or raise "
            "memory_gib."
        )
    else:
        return settings.model_steps
    return 0


@dataclasses.dataclass
class _Clock:
    """Work is counted in the time that one window takes to pass through all blocks."""

    show: Callable[[str, float, float], None]
    total: float
    done: float = 0.0

    def advance(self, label: str, work: float) -> None:
        self.done = min(self.done + work, self.total)
        self.show(label, self.done, self.total)


@dataclasses.dataclass(frozen=True)
class _Job:
    planned: Planned
    stages: Stages
    settings: Settings
    clock: _Clock
    note: Callable[[str | None], None]

    def nearest(self, name: str) -> Flat:
        params, _ = self.planned.model.loaded(name)
        largest, weights = self.stages.largest(name, params), self.planned.model.fits[name].weights
        stored = {w.name: solver.nearest(w, params[w.name], largest).stored for w in weights}
        return jax.device_get(stored)

    def all_stages(
        self, tokens: np.ndarray, written: np.ndarray
    ) -> tuple[Flat, Callable[[str], Flat]]:
        """The quantized ends, and a function that gives each block's weights."""
        planned, stages, clock, store = self.planned, self.stages, self.clock, self.stages.store
        config, vocabulary = planned.model.config, planned.head.output.shape[-1]
        self.note(cautions.about_text(tokens, vocabulary))
        steps, size = _model_steps(planned, self.settings, self.note), config.model_batch_size or 1
        random = np.random.default_rng(self.settings.seed)
        corrupt = functools.partial(corrupted, tokens, vocabulary=vocabulary, random=random)
        # Without these, rounding errors gather in directions that only other kinds of text use.
        batches = math.ceil(self.settings.scrambled * len(tokens) / config.batch_size)
        windows = np.concatenate([tokens, written, corrupt(batches * config.batch_size, HEAVILY)])
        unseen = corrupt((steps + 1) * size if steps else 0, LIGHTLY)

        probed, count = probed_samples(planned.model, len(tokens)), len(planned.model.fits)
        for_ends = _ENDS * len(probed) * bool(planned.tables and "ends" not in store)
        for_probe = _PROBE * len(probed) * stages.must_probe
        for_blocks = [
            (_REPLAY if f"block-{number}" in store else _SOLVE) * len(windows) / count
            for number in range(count)
        ]
        left = steps - (int(store["scales"]["step"]) if "scales" in store else 0)
        for_model = _TARGETS * len(unseen) + _MODEL_STEP * size * left
        clock.total += for_ends + for_probe + sum(for_blocks) + for_model

        if planned.tables and for_ends:
            clock.advance("Embedding and head", 0)
            some = windows[probed_samples(planned.model, len(windows))]
            stream = planned.embedded(some)
            store["ends"] = planned.tables.solved(some, stream, stages.key, store, stages.warn)
            clock.advance("Embedding and head", for_ends)
        ends = jax.device_get(dict(store["ends"])) if planned.tables else {}
        if for_probe:
            clock.advance("Probing", 0)
            stream = planned.embedded(tokens[probed])
            stages.probe(stream, lambda share: clock.advance("Probing", share * for_probe))

        # The quantized path starts from the quantized table, so the blocks make up for its error.
        streams = planned.embedded(windows), planned.embedded(windows, planned.embedder(ends))
        done = stages.blocks(Chain(planned.model, *streams, planned.model.precision))
        for number, work in enumerate(for_blocks, 1):
            clock.advance(f"Block {number} of {count}", 0)
            next(done)
            clock.advance(f"Block {number} of {count}", work)
        del streams, done

        tuned = self._whole_model(ends, unseen, size) if steps else {}
        return ends, lambda name: stages.result(name)[0] | tuned.get(name, {})

    def errors(
        self, ends: Flat, weights_of: Callable[[str], Flat], tokens: np.ndarray
    ) -> dict[str, tuple[float, float]]:
        planned, model, errors = self.planned, self.planned.model, {}
        starts: list[Flat] = [{}, ends, planned.tables.nearest() if planned.tables else {}]
        streams = [planned.embedded(tokens, planned.embedder(own)) for own in starts]
        for name, fit in model.fits.items():
            (params, side_inputs), key = model.loaded(name), self.stages.key_of(name)
            exact, *others = streams
            exact.advance(fit.block.in_float, params, side_inputs, None, model.precision)
            for stream, own in zip(others, (weights_of(name), self.nearest(name)), strict=True):
                stream.advance(fit.block, params | own, side_inputs, key, model.precision)
            energy = np.maximum(np.square(exact.x).sum(-1), 1e-30)
            ours, plain = ((np.square(x.x - exact.x).sum(-1) / energy).mean() for x in others)
            errors[name] = float(ours), float(plain)
            self.clock.advance("Measuring", _MEASURE * len(tokens) / len(model.fits))
        return errors

    def _whole_model(self, ends: Flat, windows: np.ndarray, size: int) -> dict[str, Flat]:
        planned, model, embed = self.planned, self.planned.model, self.planned.embedder(ends)
        targets = planned.embedded(windows)
        for name, fit in model.fits.items():
            targets.advance(fit.block.in_float, *model.loaded(name), None, model.precision)
            self.clock.advance("Whole model", _TARGETS * len(windows) / len(model.fits))

        def inputs(index: np.ndarray) -> Stream:
            return planned.embedded(windows[index], embed)

        order = np.arange(len(windows)).reshape(-1, size)
        advance = functools.partial(self.clock.advance, "Whole model", _MODEL_STEP * size)
        head = decode(planned.head_changes(ends))
        tuned = self.stages.whole_model(inputs, targets.x, order, head, advance)
        if tuned is None:
            self.note("Tuning the whole model's scales gained nothing, so they are as they were.")
        return tuned or {}


@dataclasses.dataclass(frozen=True, eq=False)
class _Weights(Mapping[str, QArray]):
    """Gets a block's weights only when one of them is asked for."""

    planned: Planned
    ends: Flat
    of_block: Callable[[str], Flat]

    def __getitem__(self, name: str) -> QArray:
        weight = self.planned.weights[name]
        if name in self.ends:
            return self.ends[name]
        return self.of_block(name.removesuffix(f"/{weight.name}"))[weight.name]

    def __contains__(self, name: object) -> bool:
        return name in self.planned.weights

    def __iter__(self) -> Iterator[str]:
        return iter(self.planned.weights)

    def __len__(self) -> int:
        return len(self.planned.weights)
