"""The engine: probe the model, solve and tune each block in turn, and then tune the whole model.

Each stage goes on from what a store holds: "sensitivity-N" is the probe's result for block N,
"block-N" that block's new leaves, and "scales" the state of the last stage.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from roundel.arrays import noise
from roundel.learned.block import Flat
from roundel.learned.descent import descend, report_fallbacks, stored, warn
from roundel.learned.distillation import Distillation, Ending, QuantizedBlock, distil, is_tunable
from roundel.learned.fit import NEAREST, History
from roundel.learned.layer_by_layer import solve_in_turn
from roundel.learned.paths import Chain, Model, Paths
from roundel.learned.probe import Sensitivity, Store, probe, probed_samples
from roundel.learned.samples import Samples, at_random, floats
from roundel.learned.solver import Solution
from roundel.learned.streams import Stream

UNTUNABLE = (
    "The whole-model stage is left out: it tunes scales of 16 bits or more, and these formats "
    "have none."
)
_HISTORY = "history:"


@dataclasses.dataclass(frozen=True)
class Stages:
    model: Model
    key: Array
    store: Store
    warn: Callable[[str], None] = warn
    is_scored: bool = True
    """If not, "yaqa" gives each block's solution as it is, with no steps and no history."""
    shares_tensor_scale: bool = False
    """Runtimes fuse a decoder block's layers, and so need one NVFP4 tensor scale for them all."""

    @property
    def must_probe(self) -> bool:
        # A block's sums stay in the store until the block itself is there.
        return self.model.config.start == "yaqa" and any(
            f"block-{number}" not in self.store and f"sensitivity-{number}" not in self.store
            for number in range(len(self.model.fits))
        )

    def probe(self, stream: Stream, advance: Callable[[float], None] = lambda share: None) -> None:
        """Find what errors in each layer cost, on some of `stream`'s samples."""
        probed = stream.take(probed_samples(self.model, stream.size))
        for name, sums in probe(self.model, probed, self.key, self.store, advance):
            self.store[f"sensitivity-{self._number(name)}"] = sums

    def blocks(self, paths: Paths, finished: Mapping[str, Flat] | None = None) -> Iterator[str]:
        """Quantize each block that is not stored or `finished`. Gives each name once it is done."""
        for number, name in enumerate(self.model.fits):
            given, key = (finished or {}).get(name), self.key_of(name)
            if given is None and f"block-{number}" not in self.store:
                self.store[f"block-{number}"] = jax.device_get(self._quantized(paths, name, key))
            if f"sensitivity-{number}" in self.store:
                del self.store[f"sensitivity-{number}"]
            yield name
            if number + 1 < len(self.model.fits):
                paths.leave(name, self.result(name)[0] if given is None else given, key)

    def result(self, name: str) -> tuple[Flat, History | None]:
        """A finished block's new leaves, and its history."""
        # By way of the host, so that what was just made and what was restored run alike.
        entry = jax.device_get(dict(self.store[f"block-{self._number(name)}"]))
        fields = [entry.pop(_HISTORY + field, None) for field in History._fields[:-1]]
        if fields[0] is None:
            return entry, None
        return entry, History._make([*fields, dict.fromkeys(self.model.fits[name].tied, True)])

    def whole_model(
        self,
        inputs: Callable[[np.ndarray], Stream],
        targets: PyTree,
        order: np.ndarray,
        head_changes: Flat | None = None,
        advance: Callable[[], None] = lambda: None,
    ) -> dict[str, Flat] | None:
        """Tune all scales on the batches of `order`. None if that gains nothing."""
        model, blocks = self.model, []
        for name, fit in model.fits.items():
            params, side_inputs = model.loaded(name)
            blocks.append(QuantizedBlock.of(fit, params | self.result(name)[0], side_inputs))
        objective, params, side_inputs = model.loaded_head()
        head = Ending(objective, params | jax.device_put(head_changes or {}), params, side_inputs)
        work = Distillation(blocks, head, inputs, targets, self.key)
        save = functools.partial(self.store.__setitem__, "scales")
        tuned = distil(work, order, self.store.get("scales"), save, advance)
        return None if tuned is None else dict(zip(model.fits, tuned, strict=True))

    def whole_model_on(self, stream: Stream, targets: PyTree) -> dict[str, Flat]:
        """The same, on shuffled samples. The last batch only judges, unless there is no other."""
        config = self.model.config
        if not can_tune(self.model):
            self.warn(UNTUNABLE)
            return {}
        size = min(config.model_batch_size or config.batch_size, stream.size)
        count = stream.size - size if stream.size >= 2 * size else stream.size
        order = at_random(self.key, count, size, config.model_steps, False)
        order = np.concatenate([order, [np.arange(stream.size - size, stream.size)]])
        return self.whole_model(stream.take, targets, order) or {}

    def key_of(self, name: str) -> Array:
        return noise.fold(self.key, self._number(name))

    def largest(self, name: str, params: Flat) -> float | None:
        """The magnitude that sets a block's tensor scales, if they are shared."""
        weights = self.model.fits[name].weights if self.shares_tensor_scale else ()
        return max((float(np.abs(params[w.name]).max()) for w in weights), default=None)

    def _number(self, name: str) -> int:
        return list(self.model.fits).index(name)

    def _quantized(self, paths: Paths, name: str, key: Array) -> dict[str, Any]:
        fit, (params, side_inputs) = self.model.fits[name], self.model.loaded(name)
        solved = None
        if fit.config.start == "yaqa":
            stream, targets, solved = self._solved(paths, name, params, side_inputs, key)
            if not self.is_scored:
                return stored(solved)
        else:
            stream, targets = paths.enter(name)
        samples = Samples.checked(*stream.samples(side_inputs, targets))
        changed, history = descend(fit, params, samples, key, solved, name and f"{name}/")
        if solved and history.final_step == NEAREST:
            self.warn(
                f"The block{name and f' {name!r}'} is rounded to nearest, which scored better "
                "than its solution. To keep the solution, set keep_best=False."
            )
        fields = zip(History._fields[:-1], history, strict=False)
        return changed | {_HISTORY + field: value for field, value in fields}

    def _solved(
        self, paths: Paths, name: str, params: Flat, side_inputs: tuple[Any, ...], key: Array
    ) -> tuple[Stream, PyTree, dict[str, Solution]]:
        """The block's inputs and targets, and its solution."""
        model, fit = self.model, self.model.fits[name]
        if isinstance(paths, Chain):
            stream, float_inputs = paths.quantized, paths.exact.x
            sums = self.store[f"sensitivity-{self._number(name)}"]
        else:  # No gradient is known from later blocks, so the block's own loss stands in.
            stream, targets = paths.enter(name)
            float_inputs, alone = stream.x, dataclasses.replace(model, fits={name: fit})
            probed = stream.take(probed_samples(alone, stream.size))
            _, sums = next(probe(alone, probed, key, {}, lambda share: None))

        def outputs() -> PyTree:
            # A chain's outputs overwrite its inputs, so they are made as late as can be.
            return paths.enter(name)[1] if isinstance(paths, Chain) else targets

        def batches(is_closing: bool) -> Iterator[Samples]:
            return stream.batches(side_inputs, outputs() if is_closing else float_inputs)

        found, largest = Sensitivity.of(sums), self.largest(name, params)
        solved = solve_in_turn(fit, params, batches, found, key, model.has_head, largest)
        targets = outputs()
        if not all(np.isfinite(np.asarray(y).sum(dtype=np.float64)) for y in floats(targets)):
            raise ValueError(
                f"The float model's {name} gives NaN or infinity. Check its weights."
                if name
                else "The targets hold NaN or infinity. Mend or remove those samples."
            )
        report_fallbacks(fit, solved, name and f"{name}/", self.warn)
        return stream, targets, solved


def can_tune(model: Model) -> bool:
    """Whether the whole-model stage would have anything to move."""
    return any(is_tunable(weight.format) for fit in model.fits.values() for weight in fit.weights)
