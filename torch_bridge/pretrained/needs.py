"""Estimates of a run's memory and disk, from the model's shapes. No weight is read.

docs/language-models.md compares them with measured peaks.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from roundel.arrays.qarray import encode
from roundel.arrays.quantize import Quantizer
from roundel.export import shards
from roundel.export.layers import WARNING
from roundel.formats.base import Format
from roundel.llm.memory import usable_bytes
from roundel.llm.settings import Settings
from roundel.rules import Rules, matches
from roundel.runs.needs import size_in_words
from roundel.runs.progress import Progress
from torch_bridge.pretrained import writing
from torch_bridge.pretrained.choice import Choice, end_names
from torch_bridge.pretrained.source import Source
from torch_bridge.pretrained.text import Text

_FLOAT = 4
_LIBRARIES, _PROGRAMS = 0.8 * 2**30, 0.7 * 2**30
"""Python with JAX, torch and transformers; and XLA's compiler with the solver's programs."""
_BUDGET_PROGRAMS = 2**30
"""A budget compiles its estimate, and then the solver, for many formats."""
_STATE_ON_DISK = 0.4
"""The bytes that the whole-model stage stores for each quantized weight."""


class _Matrix(NamedTuple):
    """A weight in a block, or a stack of experts' weights."""

    experts: int
    outputs: int
    inputs: int


class Needs:
    """Each method is one term, in bytes. The stages take turns, so only the largest counts."""

    def __init__(self, source: Source, choice: Choice, text: Text, settings: Settings) -> None:
        self.source, self.choice, self.text, self.settings = source, choice, text, settings
        self.width = source.model.config.get_text_config().hidden_size
        self.formats = _formats(source, choice.rules)
        self.sizes = {name: source.model.get_parameter(name).numel() for name in self.formats}
        self.blocks = [
            [_matrix(x.shape) for x in block.parameters() if x.ndim >= 2]
            for block in source.blocks.values()
        ]

    def disk(self) -> int:
        """The most that the run's folder holds. The statistics are gone before the export."""
        state = _STATE_ON_DISK * sum(self.sizes.values()) * bool(self.settings.model_steps)
        at_the_end = self._packed() + state + sum(self._exports())
        return round(max(self._statistics(), at_the_end))

    def memory(self, whole_model: int) -> int:
        """The process's peak. `whole_model` is what that stage holds, if it runs."""
        stages = [self._exporting()]
        if self.formats:
            stages.append(self._converting())
        if self._solves:
            stages += [_PROGRAMS + held for held in (self._probing(), self._solving(), whole_model)]
        if self.choice.budget:  # Its backward pass holds a block's sums, as the solver does.
            stages += [_PROGRAMS + held for held in (self._probing(), self._solving())]
        if self.text.calibration is None and (self._solves or self.choice.needs_text):
            stages.append(writing.needed_bytes(self.source, self.text.count, self.text.seq_len))
        if self._solves and (count := self.settings.written_windows(self.text.samples)):
            needed = writing.needed_bytes(self.source, count, self.text.seq_len)
            stages.append(needed if needed <= usable_bytes() else 0)  # Or else it is left out.
        return round(_LIBRARIES + _BUDGET_PROGRAMS * bool(self.choice.budget) + max(stages))

    def state(self, whole_model: int, progress: Progress) -> dict[str, int]:
        """Tell the user, and give the report's entry."""
        needs = {"memory": self.memory(whole_model), "disk": self.disk()}
        memory, disk = map(size_in_words, needs.values())
        progress.say(f"The run needs about {memory} of memory and {disk} of disk.")
        if jax.default_backend() == "cpu" and needs["memory"] > usable_bytes():
            progress.note(
                f"{WARNING}The run may run out of memory: it needs about {memory}. Lower "
                "--samples, --seq-len or batch_size, or give --calibration."
            )
        return needs

    @property
    def _solves(self) -> bool:
        return self.settings.needs_data and bool(self.formats)

    def _packed(self) -> float:
        return sum(_bytes_a_weight(self.formats[name]) * n for name, n in self.sizes.items())

    def _exports(self) -> list[float]:
        source, quantized = self.source, sum(self.sizes.values())
        floats = (source.size - quantized) * source.dtype.itemsize
        # Decoded values seldom fit a 16-bit float.
        decoded = _FLOAT * quantized
        names = self.choice.exports.writers
        return [floats + (decoded if name == "dequantized" else self._packed()) for name in names]

    def _statistics(self) -> int:
        """The probe stores each block's inputs, and replaces them by its Fisher matrices."""
        if not (self._solves or self.choice.budget):
            return 0
        inputs = self._probed_tokens() * self.width
        sizes = [max(inputs, self._fisher_entries(block)) for block in self.blocks]
        return _FLOAT * (sum(sizes) + max(sizes))  # For a moment, one block has both.

    def _probed_tokens(self) -> int:
        return min(self.settings.probe_size * self.width, self.text.samples * self.text.seq_len)

    def _fisher_entries(self, block: list[_Matrix]) -> int:
        """A layer gets a Fisher matrix only if the probe has six tokens for each output."""
        most = self._probed_tokens() / 6
        return sum(x.experts * x.outputs**2 for x in block if x.outputs <= most)

    def _largest_block(self) -> int:
        return _FLOAT * max(sum(map(math.prod, block)) for block in self.blocks)

    def _head(self, windows: int) -> int:
        """Its matrix, and the logits with their softmax and both gradients."""
        return _FLOAT * self.source.vocabulary * (self.width + 4 * windows * self.text.seq_len)

    def _activations(self) -> int:
        """A batch's inputs and outputs at each layer of a block, and their gradients."""
        widths = max(
            sum(x.experts * (x.inputs + x.outputs) for x in block) for block in self.blocks
        )
        return 2 * _FLOAT * self.settings.batch_size * self.text.seq_len * widths

    def _converting(self) -> int:
        """A block or the head, as it is stored, in torch and in JAX."""
        return 3 * max(self._largest_block(), self._head(0)) + self._head(1) - self._head(0)

    def _probing(self) -> int:
        return self._hidden_states() + self._head(self.settings.batch_size)

    def _solving(self) -> int:
        """A block, its Hessians and Fisher matrices, and the solver's copies of one layer's."""
        sums = max(
            sum(x.experts * x.inputs**2 for x in block) + self._fisher_entries(block)
            for block in self.blocks
        )
        # Five copies of H and of G, while they are factored, and twelve of the weight in ADMM.
        solver = max(
            x.experts * (5 * x.inputs**2 + 12 * x.inputs * x.outputs)
            + 5 * self._fisher_entries([x])
            for block in self.blocks
            for x in block
        )
        block = 2 * self._largest_block() + self._activations()
        return self._hidden_states() + block + _FLOAT * (sums + solver)

    def _hidden_states(self) -> int:
        """Of every window, in the float model and in the quantized one."""
        windows = math.ceil(self.text.samples * (1 + self.settings.scrambled))
        windows += self.settings.written_windows(self.text.samples)
        return 2 * _FLOAT * windows * self.text.seq_len * self.width

    def _exporting(self) -> float:
        """One shard, and its serialized copy."""
        return 2 * min(max(self._exports()), max(shards.SHARD_BYTES, self._head(0)))


def _formats(source: Source, rules: Rules[Any]) -> dict[str, Format]:
    """The format of each matrix that has one. A rule that reaches a block is not for the ends."""
    in_blocks = source.parameters(source.stack)
    pairs = [(p, x) for p, x in rules.pairs if not any(matches(p, name) for name in in_blocks)]
    chosen = {}
    for name in in_blocks:
        index = rules.first_match(name)
        if index is not None and source.model.get_parameter(name).ndim >= 2:
            chosen[name] = rules.pairs[index][1]
    for name in end_names(source).values():
        if name in source.saved_names:
            chosen[name] = next((x for pattern, x in pairs if matches(pattern, name)), None)
    return {n: x.format if isinstance(x, Quantizer) else x for n, x in chosen.items() if x}


def _matrix(shape: tuple[int, ...]) -> _Matrix:
    return _Matrix(math.prod(shape[:-2]), *shape[-2:])


@functools.cache
def _bytes_a_weight(format: Format) -> float:
    matrix = jax.ShapeDtypeStruct((1024, 1024), np.float32)
    return jax.eval_shape(lambda x: encode(x, format), matrix).nbytes / matrix.size
