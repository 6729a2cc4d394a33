"""The stages that read calibration data, in order, each going on from what a store holds."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from roundel.arrays.qarray import QArray
from roundel.llm.batches import embedded, replace_in_batches
from roundel.llm.blockwise import BlockWork, Streams
from roundel.llm.distillation import Distillation, QuantizedBlock, distil
from roundel.llm.model import LanguageModel
from roundel.llm.sensitivity import Sensitivity, Store, on_device, probe
from roundel.llm.settings import Settings
from roundel.llm.taps import Tapped
from roundel.llm.variants import HEAVILY, LIGHTLY, altered

Weights = dict[str, dict[str, QArray]]
"""By block, then by leaf."""

# In the clock's units, for each window.
_PROBE, _SOLVE, _REPLAY, _TARGETS, _MODEL_STEP = 4.5, 4.5, 2.0, 1.0, 5.0


@dataclasses.dataclass
class Clock:
    """Work is counted in the time that one window takes to pass through all blocks."""

    show: Callable[[str, float, float], None]
    total: float
    done: float = 0.0

    def advance(self, label: str, work: float) -> None:
        self.done = min(self.done + work, self.total)
        self.show(label, self.done, self.total)


@dataclasses.dataclass(frozen=True)
class Run:
    model: LanguageModel
    blocks: dict[str, Tapped]
    head: Tapped
    vocabulary: int
    tokens: np.ndarray
    settings: Settings
    clock: Clock
    store: Store

    def all_stages(self, steps: int, note: Callable[[str], None]) -> Weights:
        """Probe, solve each block, and take `steps` steps on the whole model."""
        settings, store, (count, length) = self.settings, self.store, self.tokens.shape
        random, size = np.random.default_rng(settings.seed), settings.model_batch_size
        alter = functools.partial(altered, self.tokens, vocabulary=self.vocabulary, random=random)
        # Without these, rounding errors gather in directions that only other kinds of text use.
        extra = math.ceil(settings.scrambled * count / settings.batch_size) * settings.batch_size
        windows = np.concatenate([self.tokens, alter(extra, HEAVILY)])
        unseen = alter((steps + 1) * size if steps else 0, LIGHTLY)

        # A block's sums stay in the store until the block itself is there.
        must_probe = any(
            f"block-{number}" not in store and f"sensitivity-{number}" not in store
            for number in range(len(self.blocks))
        )
        width = self.model.embed(self.tokens[:1]).shape[-1]
        batches = -(-settings.probe_size * width // (length * settings.batch_size))
        probed = min(count, batches * settings.batch_size)
        costs = [
            (_REPLAY if f"block-{number}" in store else _SOLVE) * len(windows) / len(self.blocks)
            for number in range(len(self.blocks))
        ]
        saved = store.get("scales")
        left = steps - (0 if saved is None else int(saved["step"]))
        self.clock.total += must_probe * _PROBE * probed + sum(costs)
        self.clock.total += _TARGETS * len(unseen) + _MODEL_STEP * size * left

        if must_probe:
            self._probe(probed)
        self._blockwise(windows, costs)
        weights = {name: jax.device_get(store[f"block-{n}"]) for n, name in enumerate(self.blocks)}
        tuned = self._whole_model(weights, unseen, saved) if steps else weights
        if tuned is None:
            note("Tuning the whole model's scales gained nothing, so they are as they were.")
        return tuned or weights

    def _probe(self, count: int) -> None:
        def advance(share: float) -> None:
            self.clock.advance("Probing", share * _PROBE * count)

        advance(0)
        # Neighbouring windows share their subject, so these come from all over the text.
        windows = self.tokens[np.arange(count) * len(self.tokens) // count]
        size, key = self.settings.batch_size, jax.random.key(self.settings.seed)
        probe(self.model, self.head, self.blocks, windows, size, key, self.store, advance)

    def _blockwise(self, windows: np.ndarray, costs: list[float]) -> None:
        hidden, store = embedded(self.model.embed, windows), self.store
        streams, size = Streams(hidden, hidden.copy()), self.settings.batch_size
        for number, (name, tapped) in enumerate(self.blocks.items()):
            label, sums = f"Block {number + 1} of {len(costs)}", f"sensitivity-{number}"
            self.clock.advance(label, 0)
            work = BlockWork(tapped, on_device(self.model.blocks[name]), streams, size)
            if f"block-{number}" in store:
                work.pass_exact()
            else:
                store[f"block-{number}"] = work.solve(Sensitivity.of(store[sums]))
            if sums in store:
                del store[sums]
            if not np.isfinite(streams.exact.sum(dtype=np.float64)):
                raise ValueError(
                    f"The float model's {name} gives NaN or infinity. Check its weights."
                )
            if number + 1 < len(costs):
                work.pass_quantized(store[f"block-{number}"])
            self.clock.advance(label, costs[number])

    def _whole_model(self, weights: Weights, windows: np.ndarray, saved: Any) -> Weights | None:
        model, size = self.model, self.settings.model_batch_size
        targets, blocks = embedded(model.embed, windows), []
        for name, tapped in self.blocks.items():
            block = on_device(model.blocks[name])
            forward = functools.partial(tapped.output, block.params, side=block.side_inputs)
            replace_in_batches(targets, self.settings.batch_size, forward)
            blocks.append(QuantizedBlock.of(tapped, block, weights[name]))
            self.clock.advance("Whole model", _TARGETS * len(windows) / len(self.blocks))
        head = QuantizedBlock.of(self.head, model.head(), {})
        work = Distillation(blocks, head, lambda batch: model.embed(windows[batch]), targets)
        save = functools.partial(self.store.__setitem__, "scales")
        advance = functools.partial(self.clock.advance, "Whole model", _MODEL_STEP * size)
        tuned = distil(work, np.arange(len(windows)).reshape(-1, size), saved, save, advance)
        return None if tuned is None else dict(zip(self.blocks, tuned, strict=True))
