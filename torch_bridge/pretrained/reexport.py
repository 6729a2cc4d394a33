"""Writing weights that are quantized already: a result in another form, or trained ones."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import transformers

from roundel.arrays.qarray import QArray, is_qarray
from roundel.arrays.quantize import QuantizerLike
from roundel.arrays.recovery import encode_exactly
from roundel.arrays.stored_grids import grids_of
from roundel.export.compressed_tensors_reading import ambiguous_scales
from roundel.export.gguf_mixes import mix_name
from roundel.export.layers import input_groups
from roundel.export.schemes import Activations
from roundel.export.widening import for_gguf
from roundel.formats.base import Format
from roundel.formats.names import as_format
from roundel.formats.scaled import Int
from roundel.rules import RulesLike, as_rules
from roundel.runs.progress import Progress
from roundel.runs.report import peak_memory_gib, write_report
from roundel.runs.workspace import Workspace
from torch_bridge.mismatches import raise_mismatches
from torch_bridge.pretrained.exports import DEFAULT_EXPORT, DEFAULT_FORMAT, Exports
from torch_bridge.pretrained.files import ModelFiles
from torch_bridge.pretrained.result_files import ResultFiles, find_result, narrowed
from torch_bridge.pretrained.results import Editable

_OF_ANY_RUN = (
    "name_or_folder",
    "out",
    "export",
    "overwrite",
    "restart",
    "trust_remote_code",
    "quiet",
)
"""The arguments of `quantize_pretrained` that have nothing to do with a solve."""


def export_pretrained(
    model: str | os.PathLike[str],
    weights: Mapping[str, QArray | jax.Array | np.ndarray] | None = None,
    format: QuantizerLike | RulesLike[QuantizerLike | None] | None = None,
    *,
    out: str | os.PathLike[str],
    export: str | Sequence[str] = "compressed-tensors",
    overwrite: bool = False,
    trust_remote_code: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write a language model whose weights are quantized already, and change none of its values.

    What an export could hold only by rounding is refused.

    Args:
      model: a quantized result or a float model. It gives the config, the tokenizer, and each
        tensor that `weights` lacks.
      weights: parameters under the names that `module_to_jax` gives them: `QArray`s, or the narrow
        weights that training has ended with.
      format: the narrow format that they were trained in, or its rules. If it is left out, they
        are on the grids that `model` stores.
      out: the folder to make. It is complete or absent.
      export: any of "compressed-tensors", "gguf" and "dequantized".
      overwrite: replace an earlier output. Nothing else is ever replaced.
      trust_remote_code: run code that comes with the model.
      quiet: show no progress and no notes. Warnings go to Python's `warnings`.

    Returns:
      The report that is also written to `OUT/roundel.json`.
    """
    if format is not None and weights is None:
        raise ValueError("A format says what `weights` were trained in. Give those, or drop it.")
    if not isinstance(weights, Mapping | None):
        raise TypeError(f"weights is a dict by name, not a {type(weights).__name__}.")
    job = _Export(Exports(export), Workspace(out, overwrite), Progress(quiet))
    files = find_result(model, trust_remote_code) or ModelFiles(model, trust_remote_code)
    return job.run(files, lambda source, stored: _updated(source, stored, weights or {}, format))


def export_again(
    files: ResultFiles, command: Callable[..., object], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Do for a quantized input what `command`, which is `quantize_pretrained`, has been asked."""
    defaults = {name: each.default for name, each in inspect.signature(command).parameters.items()}
    for name, default in defaults.items():
        value = arguments[name]
        # Nearest rounding would leave these weights as they are.
        is_harmless = name in (*_OF_ANY_RUN, "format") or (name == "preset" and value == "nearest")
        is_default = value is default or (isinstance(value, str | int) and value == default)
        if not (is_harmless or is_default or (isinstance(value, Mapping) and not value)):
            flag = "--set or --config" if name == "settings" else f"--{name.replace('_', '-')}"
            raise _second_time(files, f"{flag} is for a solve")

    def checked(source: Editable, stored: dict[str, QArray]) -> dict[str, QArray]:
        _check_formats(files, stored, arguments["format"])
        return stored

    workspace = Workspace(arguments["out"], arguments["overwrite"])
    is_for_gguf = mix_name(as_rules(arguments["format"]).pairs[-1][1]) is not None
    export = arguments["export"]
    exports = Exports("gguf" if is_for_gguf and export is DEFAULT_EXPORT else export)
    return _Export(exports, workspace, Progress(arguments["quiet"]), arguments["restart"]).run(
        files, checked
    )


@dataclasses.dataclass
class _Export:
    exports: Exports
    workspace: Workspace
    progress: Progress
    restart: bool = False

    def run(
        self, files: ModelFiles, change: Callable[[Editable, dict[str, QArray]], dict[str, QArray]]
    ) -> dict[str, Any]:
        """Write what `change` makes of the model and its quantized weights."""
        workspace, progress = self.workspace, self.progress
        place = files.place if isinstance(files, ResultFiles) else files.name
        before = files.report if isinstance(files, ResultFiles) else {}
        workspace.check_inputs(place, files.name)
        with workspace.claimed(), progress:
            progress.step(f"Reading {place}")
            with workspace.watch("loading"):
                source = Editable(files)
                files.fetch(progress.note)
                own_dtype = source.config["dtype"]
                weights = self._held(source, change(source, source.quantized()))
                activations = self._activations(source, weights)
                for note in self.exports.check(source, weights, activations):
                    progress.note(note)
                original = {
                    "model": before.get("model", files.name),
                    "model_sha256": before.get("model_sha256") or files.digest(),
                }
            if source.config["dtype"] != own_dtype:
                progress.note(
                    f"The model becomes float32, as {own_dtype} would round {min(source.replaced)} "
                    f"or others. To keep them in {own_dtype}, cast them before the export."
                )
            layers = {name: str(weight.format) for name, weight in weights.items()}
            workspace.begin({**original, "layers": layers}, self.restart, progress.note)
            progress.step(f"Writing {workspace.out}")
            with workspace.publishing() as folder:
                with workspace.watch("exporting"):
                    written = self.exports.write(
                        folder, source, weights, progress.note, activations=activations
                    )
                size = sum(weight.size for weight in weights.values())
                report = {
                    **original,
                    "exported_from": place,
                    "layers": layers,
                    "tensor_scales": ambiguous_scales(weights.values()),
                    "bits_per_weight": 8 * sum(x.nbytes for x in weights.values()) / size,
                    "exports": written,
                    "seconds": {"quantizing": 0.0, **workspace.watch.read()},
                    "peak_memory_gib": peak_memory_gib(),
                    "notes": progress.notes,
                    "blocks": {},
                }
                return write_report(folder, report)

    def _held(self, source: Editable, weights: dict[str, QArray]) -> dict[str, QArray]:
        """The same values, in formats that the exports hold."""
        if not weights:
            raise ValueError(
                "No weight is quantized. Give QArrays, or the format that the weights were trained "
                "in. To quantize a float model, give its folder to roundel quantize."
            )
        held = dict(weights)
        for name, weight in weights.items():
            try:
                if "gguf" in self.exports.writers:
                    held[name] = jax.device_get(for_gguf(name, weight))
                for writer in self.exports.writers.values():
                    writer.check_format(name, held[name].format)
            except ValueError as error:
                cause = str(error).split(". ")[0].rstrip(".")  # Its advice is for a new solve.
                raise ValueError(
                    f"{cause}. Quantized weights are not rounded again: choose --export "
                    "dequantized, or quantize the float model for this export."
                ) from None
            if held[name].format != weight.format:
                self.progress.note(
                    f"{weight.format} is stored as {held[name].format}, with the same values."
                )
        if "compressed-tensors" in self.exports.writers:
            held = {name: _along_inputs(source, name, weight) for name, weight in held.items()}
        return held

    def _activations(self, source: Editable, weights: Mapping[str, QArray]) -> Activations:
        """Those that the result has rounded, for the export that can hold them."""
        quantization = getattr(source.files, "quantization", None) or {}
        groups = quantization.get("config_groups", {}).values()
        if quantization.get("kv_cache_scheme") or any(x.get("input_activations") for x in groups):
            for name in self.exports.writers.keys() - {"compressed-tensors"}:
                self.progress.note(
                    f"The {name} export holds the weights alone: its activations stay in floats."
                )
        if "compressed-tensors" not in self.exports.writers:
            return Activations()
        found, saved = source.activations(), {source.saved_names[name] for name in weights}
        return found._replace(inputs={n: kind for n, kind in found.inputs.items() if n in saved})


def _along_inputs(source: Editable, name: str, weight: QArray) -> QArray:
    """The export takes a layer's class from the axis of its groups, so they must be its inputs."""
    block = getattr(weight.format, "block", None)
    if weight.ndim != 2 or block is None:
        return weight
    layer = source.model.get_submodule(name.rpartition(".")[0])
    inputs = 0 if isinstance(layer, transformers.Conv1D) else 1
    if input_groups(weight)[0] == inputs:
        return weight
    if isinstance(block, tuple) and block[0] == block[1]:  # Square tiles are the same either way.
        return dataclasses.replace(weight, axis=(1 - inputs, inputs))
    raise ValueError(
        f"{name} has its groups along its outputs, which compressed-tensors cannot hold. Train it "
        f"with roundel.Quantizer(format, axis={inputs}), or choose the dequantized export."
    )


def _updated(
    source: Editable, stored: dict[str, QArray], weights: Mapping[str, Any], format: Any
) -> dict[str, QArray]:
    """The quantized weights once `weights` are in place. The floats among those go to `source`."""
    known = [name for name in source.parameters() if name in source.saved_names]
    raise_mismatches(
        f"The weights do not fit {source.files.name}",
        {name: source.model.get_parameter(name).shape for name in known if name in weights},
        {name: np.shape(x) for name, x in weights.items()},
        hint="Give a flat dict with the names of module_to_jax, where a tied weight appears once.",
    )
    if format is None and (on_grids := {n: x for n, x in stored.items() if n in weights}):
        format = grids_of(on_grids)
    given = dict(weights) if format is None else encode_exactly(dict(weights), format)
    dtype = source.dtype
    for name, value in given.items():
        if not is_qarray(value):
            source.replaced[name] = narrowed(np.asarray(value), dtype)
    # In the model's order. With bfloat16 parameters, the export must still see the exact products.
    every = {name: (stored | given).get(name) for name in known}
    return {
        name: dataclasses.replace(x, dtype=np.dtype(np.float32))
        for name, x in every.items()
        if isinstance(x, QArray)
    }


def _check_formats(files: ResultFiles, stored: Mapping[str, QArray], asked: object) -> None:
    """Let pass the default format, and the one that all layers have, as in the first command."""
    (pattern, choice), *others = as_rules(asked).pairs
    if others or pattern != "*":
        raise _second_time(files, "--rule chooses formats")
    if choice is DEFAULT_FORMAT:
        return
    formats = {_without_scale_dtype(weight.format) for weight in stored.values()}
    try:
        is_same = formats == {_without_scale_dtype(as_format(choice))}
    except (TypeError, ValueError):  # Such as the name of a mix, or of a scheme.
        is_same = False
    if not is_same:
        have = ", ".join(sorted(map(str, formats))) or "floats"
        raise _second_time(files, f"--format asks for {choice} where it has {have}")


def _without_scale_dtype(format: Format) -> Format:
    if isinstance(format, Int) and format.scale_dtype == "bfloat16":
        return dataclasses.replace(format, scale_dtype="float16")
    return format


def _second_time(files: ResultFiles, reason: str) -> ValueError:
    original = files.report.get("model", "the float model")
    anyway = " Without its roundel.json, this folder counts as a float model."
    return ValueError(
        f"{files.place} is quantized already, and {reason}. A second rounding would add to its "
        f"error. Drop that option to export it unchanged, or quantize {original} itself."
        + anyway
        * (files.form == "dequantized")
    )
