"""What a budget may give each weight of a pretrained model, from the shapes alone."""

import dataclasses
import math
from collections.abc import Mapping
from types import ModuleType

import jax.numpy as jnp
import torch
from transformers.pytorch_utils import Conv1D

from roundel.arrays.quantize import Quantizer
from roundel.budget.limits import Limit
from roundel.budget.menu import Menu, Option, stored_bytes
from roundel.export import compressed_tensors
from roundel.export.fused import fused_sets
from roundel.export.layers import LayerShape
from roundel.export.schemes import Activations
from roundel.formats.base import Format
from roundel.formats.names import FormatLike, as_format, require_name
from roundel.learned.weights import Weight
from roundel.rules import Pattern, Rules, matches
from torch_bridge.pretrained.exports import DEFAULT_FORMAT, Exports
from torch_bridge.pretrained.source import Source

AUTO = "auto"
"""In place of a format, it leaves the choice to the budget."""


@dataclasses.dataclass(frozen=True)
class Open:
    """The value of a rule that leaves the choice to the budget."""

    formats: tuple[Format, ...] = ()
    """Without any, it chooses from all that the exports hold."""


def parse_offer(given: FormatLike | Quantizer | list[FormatLike] | None) -> Open | Option:
    """A rule's value. The default format, "auto" and a list leave the choice to the budget."""
    if isinstance(given, Quantizer):
        raise ValueError("With a budget, each rule gives a format, and not a Quantizer.")
    if given is DEFAULT_FORMAT or str(given).strip().lower() == AUTO:
        return Open()
    if isinstance(given, str) and "," in given:
        return Open(tuple(as_format(name.strip()) for name in given.split(",")))
    if isinstance(given, list | tuple):
        return Open(tuple(map(as_format, given)))
    return None if given is None else as_format(given)


class Tensors:
    """The blocks' matrices and stacks of experts, the embedding, and a head that is not tied.

    Attributes:
      shapes: each one's, by its name in the model.
      ends: the embedding and the head, each with all the names that it goes by.
    """

    def __init__(self, source: Source, exports: Exports, limit: Limit) -> None:
        self._source, self._exports, self._limit = source, exports, limit
        self._dtype, self._saved = source.config["dtype"], source.saved_names
        self._packing = {name: x for name, x in exports.writers.items() if name != "dequantized"}
        # The dequantized export holds anything. It gets the formats that servers run.
        self._first, *self._others = self._packing.values() or [compressed_tensors]
        # llama.cpp's bits a weight count the embedding. Elsewhere they are those of the blocks.
        self._counts_ends = limit.size is not None or "gguf" in self._packing
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.ends: dict[str, list[str]] = {}
        self._input_axes: dict[str, int] = {}
        self._find()

    def menu(self, rules: Rules[Open | Option]) -> tuple[Menu, list[str]]:
        """The menu, and notes on the weights that it leaves in floats unasked."""
        choices = self._for_ends(rules) | self._for_blocks(rules)
        options = {name: self._options(name, choices[name]) for name in self.shapes}
        unfit = [name for name, own in options.items() if not own]
        if all(len(own) < 2 for name, own in options.items() if name not in self.ends):
            raise ValueError(
                "The budget has nothing to choose: no layer has two formats that it may take. "
                "Leave --format out, or list several, such as --format int4-g32,int8-g32."
            )
        names = {self._saved[name]: name for name in self.shapes}
        fused = [group for writer in self._packing.values() for group in writer.alike(list(names))]
        alike = [[names[saved] for saved in group] for group in fused]
        counts = {name: math.prod(shape) for name, shape in self.shapes.items()}
        options |= {name: [None] for name in unfit}
        # Only fused layers follow a partner into floats.
        alike = [[n for n in g if options[n] != [None] or fused_sets(g)] for g in alike]
        notes = []
        if unfit:
            some = ", ".join(unfit[:3]) + f" and {len(unfit) - 3} more" * (len(unfit) > 3)
            notes.append(f"None of the budget's formats fits {some}, so floats are kept there.")
        if not self._counts_ends and self.ends and not self._rules_for_ends(rules):
            notes.append(
                "--bits is the mean over the blocks' layers: the embedding and the head stay in "
                "floats. To count them in, add --embedding auto --head auto, or give --size."
            )
        return Menu.of(options, counts, self._bytes, alike), notes

    def with_other_bytes(
        self, menu: Menu, chosen: Mapping[str, Option], activations: Activations
    ) -> Menu:
        """The menu, with what the largest packed export has beside these weights."""
        if not self._packing:
            floats = self._source.size - menu.count
            return dataclasses.replace(menu, other_bytes=floats * self._source.dtype.itemsize)
        layers = {
            name: LayerShape(self.shapes[name], format, self._input_axes[name])
            for name, format in chosen.items()
            if format is not None
        }
        largest = self._exports.file_bytes(self._source, layers, activations)
        return dataclasses.replace(menu, other_bytes=largest - menu.bytes_of(chosen))

    def _find(self) -> None:
        model, stack = self._source.model, self._source.stack
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
        if not (isinstance(ends[0], torch.nn.Embedding) and isinstance(ends[1], torch.nn.Linear)):
            ends = []
        for path, module in model.named_modules():
            if module not in ends and not path.startswith(f"{stack}."):
                continue
            is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
            for name, x in module.named_parameters(path, recurse=False):
                if x.ndim != 3 and (x.ndim != 2 or not name.endswith(".weight")):
                    continue
                if name in self._saved:
                    self.shapes[name] = tuple(x.shape)
                    self._input_axes[name] = x.ndim - (2 if is_transposed else 1)
                if module in ends:
                    stored_as = name if name in self._saved else next(iter(self.ends))
                    self.ends.setdefault(stored_as, []).append(name)

    def _for_blocks(self, rules: Rules[Open | Option]) -> dict[str, Open | Option]:
        for_ends = self._rules_for_ends(rules)
        own = Rules([pair for pair in rules.pairs if pair not in for_ends])
        leaves = self._source.parameters(self._source.stack)
        names = [n for n in leaves if n in self.shapes or own.first_match(n) is not None]
        return dict(zip(names, own.resolve(names), strict=True))

    def _for_ends(self, rules: Rules[Open | Option]) -> dict[str, Open | Option]:
        pairs, default = self._rules_for_ends(rules), Open() if self._counts_ends else None
        choices = {}
        for end, names in self.ends.items():
            given = (x for pattern, x in pairs if any(matches(pattern, name) for name in names))
            choices[end] = next(given, default)
        return choices

    def _rules_for_ends(self, rules: Rules[Open | Option]) -> list[tuple[Pattern, Open | Option]]:
        """Those that match the embedding or the head, and nothing in a block."""
        ends = [name for names in self.ends.values() for name in names]
        leaves = self._source.parameters(self._source.stack)
        return [
            (pattern, value)
            for pattern, value in rules.pairs
            if any(matches(pattern, name) for name in ends)
            and not any(matches(pattern, name) for name in leaves)
        ]

    def _options(self, name: str, choice: Open | Option) -> list[Option]:
        if not isinstance(choice, Open):
            return [None if choice is None else self._held(name, choice)]
        if choice.formats:
            listed = dict.fromkeys(self._held(name, format) for format in choice.formats)
            return [format for format in listed if self._divides(name, format)]
        tensor = self._saved[name], self.shapes[name], self._dtype
        formats = [x for x in self._first.candidates(*tensor) if self._divides(name, x)]
        for writer in self._others:
            # An export holds more than it proposes, but for the embedding.
            proposed = writer.candidates(*tensor)
            is_free = bool(proposed) and name not in self.ends
            formats = [x for x in formats if x in proposed or (is_free and _holds(writer, x))]
        # Under a number of bits, a weight in float would not count.
        may_stay = bool(formats) and name in self.ends and self._limit.size is not None
        return [*formats, *[None] * may_stay]

    def _held(self, name: str, format: Format) -> Format:
        adapted: Format = self._exports.adapt(format, self._dtype)
        for writer in self._exports.writers.values():
            writer.check_format(name, adapted)
        require_name(adapted, name)
        return adapted

    def _divides(self, name: str, format: Format) -> bool:
        block = getattr(format, "block", None)
        return not isinstance(block, int) or self.shapes[name][self._input_axes[name]] % block == 0

    def _bytes(self, name: str, format: Option) -> int:
        """Under a size, the file's. Under a number of bits, the format's own."""
        shape, axis = self.shapes[name], self._input_axes[name]
        if format is None or self._limit.size is not None:
            return int(self._first.tensor_bytes(self._saved[name], shape, format, self._dtype))
        is_tiled = isinstance(getattr(format, "block", None), tuple)
        blocks = -1 if is_tiled else axis
        return stored_bytes(Weight("", shape, jnp.float32, format, blocks, None, len(shape) - 2))


def _holds(writer: ModuleType, format: Format) -> bool:
    try:
        writer.check_format("", format)
    except ValueError:
        return False
    return True
