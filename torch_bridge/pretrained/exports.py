"""Which exports a run writes, where each goes, and what they ask of the formats."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from roundel.arrays.qarray import QArray
from roundel.arrays.quantize import Quantizer
from roundel.decoding import read_json
from roundel.export.gguf_mixes import Mix
from roundel.export.layers import Origin
from roundel.export.schemes import Activations
from roundel.formats.names import as_format, require_name
from roundel.rules import Rules
from roundel.spelling import did_you_mean
from torch_bridge.pretrained.source import Source
from torch_bridge.tensors import to_numpy

NAMES = ("gguf", "compressed-tensors", "dequantized")
"""Each can hold the scales of those before it."""
_IN_FLOATS = Activations()


class _Default(str):
    """A default that can be told from the same name given on purpose."""


DEFAULT_FORMAT = _Default("int4-g64")
"""An export that cannot hold it has a default of its own."""
DEFAULT_EXPORT = _Default("compressed-tensors")
"""With one of llama.cpp's names as the format, it is GGUF."""


class Exports:
    """The chosen exports. The first of `NAMES` among them decides the scales' dtype."""

    def __init__(self, names: str | Sequence[str]) -> None:
        listed = [names] if isinstance(names, str) else list(names)
        wanted = [n.strip().lower().replace("_", "-") for each in listed for n in each.split(",")]
        for name in wanted or [""]:
            if name not in NAMES:
                hint = did_you_mean(name, NAMES)
                raise ValueError(f"Unknown export {name!r}.{hint} They are {', '.join(NAMES)}.")
        self.writers: dict[str, ModuleType] = {
            name: importlib.import_module(f"roundel.export.{name.replace('-', '_')}")
            for name in NAMES
            if name in wanted
        }
        self.mix: Mix | None = None
        """What llama.cpp's name for the file means, if one was given."""
        self._changes: dict[str, str] = {}

    def parse(self, choice: Any) -> Any:
        """A rule's value, with a name read as its format."""
        if choice is DEFAULT_FORMAT and "gguf" in self.writers:
            choice = self.writers["gguf"].DEFAULT_FORMAT
        return as_format(str(choice)) if isinstance(choice, str) else choice

    def adapt(self, choice: Any, model_dtype: str) -> Any:
        """A rule's format with the scales that are stored, so that the solver works with those."""
        if choice is None:
            return None
        if isinstance(choice, Quantizer):
            return dataclasses.replace(choice, format=self.adapt(choice.format, model_dtype))
        format = as_format(choice)
        adapted = next(iter(self.writers.values())).adapt(format, model_dtype)
        if adapted != format:
            self._changes[str(format)] = str(adapted)
        return adapted

    def about_changes(self) -> list[str]:
        """A note on each format that `adapt` has changed."""
        export = next(iter(self.writers))
        return [
            f"{asked} becomes {used}, whose scales {export} stores unchanged for this model."
            for asked, used in self._changes.items()
        ]

    def check_early(self, source: Source, rules: Rules[Any]) -> None:
        """Refuse the models and formats that an export cannot hold, before any block is traced."""
        if "gguf" in self.writers:
            self.writers["gguf"].check({}, source.config, source.files.tokenizer, _origin(source))
        for name, x in source.model.get_submodule(source.stack).named_parameters(source.stack):
            index = rules.first_match(name)
            choice = None if index is None else rules.pairs[index][1]
            if x.ndim >= 2 and choice is not None:
                format = choice.format if isinstance(choice, Quantizer) else choice
                for writer in self.writers.values():
                    writer.check_format(name, format)
                require_name(format, name)  # Each finished block is saved.

    def check(
        self, source: Source, layers: Mapping[str, Any], activations: Activations = _IN_FLOATS
    ) -> list[str]:
        """Refuse layers that an export cannot hold. Returns what the user should know of each."""
        given = _by_saved_name(source, layers), source.config, source.files.tokenizer
        origin = _origin(source, activations)
        return [note for writer in self.writers.values() for note in writer.check(*given, origin)]

    def file_bytes(
        self, source: Source, layers: Mapping[str, Any], activations: Activations
    ) -> int:
        """The most that a packed export will take, with these layers quantized."""
        given = _by_saved_name(source, layers), source.saved_shapes, source.config
        rest = source.files.tokenizer, _origin(source, activations)
        packed = (writer for name, writer in self.writers.items() if name != "dequantized")
        return max(writer.file_bytes(*given, *rest) for writer in packed)

    def write(
        self,
        folder: Path,
        source: Source,
        weights: Mapping[str, QArray],
        note: Callable[[str], None],
        activations: Activations = _IN_FLOATS,
    ) -> dict[str, Any]:
        """Write each export. Returns its place and its size.

        `weights` replace the source's tensors. Each is asked for only when its turn comes, so they
        may lie on the disk.
        """
        config, tokenizer = source.config, source.files.tokenizer
        origin = _origin(source, activations)
        tensors = _Tensors(source, weights)
        count = sum(source.model.get_parameter(key.replace("/", ".")).numel() for key in weights)
        written = {}
        for name, writer in self.writers.items():
            second = name == "dequantized" and "compressed-tensors" in self.writers
            place = folder / name if second else folder
            place.mkdir(exist_ok=True)
            if name != "gguf":
                source.files.copy_companions(place)
            own = {"mix": self.mix} if name == "gguf" else {}
            layer_bytes = writer.write(place, config, tensors, tokenizer, origin, **own)
            if (
                name == "dequantized"
                and read_json(place / "config.json")["dtype"] != config["dtype"]
            ):
                note(f"The dequantized export is float32, as {config['dtype']} would round it.")
            files = sorted(place.glob("*.gguf" if name == "gguf" else "*.safetensors"))
            size = sum(file.stat().st_size for file in files)
            written[name] = {
                "path": (files[0] if name == "gguf" else place).relative_to(folder).as_posix(),
                "bytes": size,
                "bits_per_weight": 8 * layer_bytes / count if count else None,
                "whole_model_bits_per_weight": 8 * size / source.size,
            }
        return written


class _Tensors(Mapping[str, Any]):
    """Every tensor to be written, by its saved name. Each is read when it is asked for."""

    def __init__(self, source: Source, weights: Mapping[str, QArray]) -> None:
        self.source, self.weights = source, weights
        self.names = {saved: name for name, saved in source.saved_names.items()}
        self.keys_by_name = _by_saved_name(source, {key: key for key in weights})

    def __getitem__(self, saved: str) -> np.ndarray | QArray:
        if saved in self.keys_by_name:
            return self.weights[self.keys_by_name[saved]]
        stored: np.ndarray = to_numpy(self.source.tensor(self.names[saved]))
        return stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def _origin(source: Source, activations: Activations = _IN_FLOATS) -> Origin:
    files = source.files
    names = set(source.saved_names.values())
    # A result that is exported again goes by its original's name.
    name = getattr(files, "report", {}).get("model", files.name)
    return Origin(
        Path(name).name,
        names,
        files.find("tokenizer.json"),
        files.generation,
        layout=source.layout,
        activations=activations,
    )


def _by_saved_name(source: Source, layers: Mapping[str, Any]) -> dict[str, Any]:
    names = {key: key.replace("/", ".") for key in layers}
    if shared := [name for name in names.values() if name not in source.saved_names]:
        raise source.unsupported(f"{shared[0]} is shared between blocks")
    return {source.saved_names[names[key]]: value for key, value in layers.items()}
