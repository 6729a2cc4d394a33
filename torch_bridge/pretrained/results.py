"""A quantized checkpoint's codes and scales, by the names of the model's parameters."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch

from roundel.arrays.blocking import Blocking
from roundel.arrays.qarray import QArray, decode, is_qarray
from roundel.arrays.recovery import recovered
from roundel.export.compressed_activations import read_activations
from roundel.export.compressed_layers import is_nvfp4
from roundel.export.layout import Cut
from roundel.export.schemes import Activations
from roundel.formats.base import Format
from roundel.formats.names import UnknownFormatError, as_format
from roundel.formats.scaled import Int
from torch_bridge.pretrained.files import ModelFiles
from torch_bridge.pretrained.result_files import ResultFiles, find_result
from torch_bridge.pretrained.source import Source
from torch_bridge.tensors import to_numpy, to_torch


def read_quantized(
    result: str | os.PathLike[str], *, trust_remote_code: bool = False
) -> dict[str, QArray | jax.Array]:
    """Read a quantized language model with its codes and scales as they are stored.

    Args:
      result: an output of `roundel quantize`, a compressed-tensors checkpoint, or a GGUF file.
      trust_remote_code: run code that comes with the model.

    Returns:
      The parameters under the names that `module_to_jax` gives them: a `QArray` for each quantized
      weight, and an array for each other. All are float32, which holds each value exactly.
    """
    files = find_result(result, trust_remote_code)
    if files is None:
        raise ValueError(
            f"{result} is not quantized. Give an output of roundel quantize; read_state_dict reads "
            "a float model."
        )
    source = Editable(files)
    weights = source.quantized()
    names = [name for name in source.parameters() if name in source.saved_names]
    return {
        name: jax.device_put(weights[name])
        if name in weights
        else jnp.asarray(to_numpy(source.tensor(name).to(torch.float32, copy=True)))
        for name in names
    }


class Editable(Source):
    """A float model or a quantized one, some of whose float tensors may be replaced.

    Attributes:
      replaced: tensors by the model's names. Each keeps its dtype.
    """

    def __init__(self, files: ModelFiles) -> None:
        self.replaced: dict[str, np.ndarray] = {}
        super().__init__(files)

    def tensor(self, name: str) -> torch.Tensor:
        return to_torch(self.replaced[name]) if name in self.replaced else super().tensor(name)

    @property
    def dtype(self) -> torch.dtype:
        """Float32 if loading the model in its own dtype would round a replaced tensor."""
        own = super().dtype
        fits = all(f"torch.{x.dtype.name}" == str(own) for x in self.replaced.values())
        return own if fits else torch.float32

    def quantized(self) -> dict[str, QArray]:
        """The quantized weights, on the host. A stack of experts is one."""
        files = self.files
        if not isinstance(files, ResultFiles):
            return {}
        formats = _reported_formats(files)
        if files.form == "dequantized":
            return {name: self._recovered(name, format) for name, format in formats.items()}
        weights = {}
        for name, saved in self.saved_names.items():
            cuts = self.layout.experts[saved] if saved in self.layout.stored_apart else {}
            parts = [files.stored[key] for key in cuts]
            found: np.ndarray | QArray | None
            if any(map(is_qarray, parts)):
                found = _stack(name, parts, list(cuts.values()))
            else:
                found = files.stored.get(saved if saved in files.stored else name)
            if isinstance(found, QArray):
                weights[name] = _as_reported(jax.device_get(found), formats.get(name))
        return weights

    def activations(self) -> Activations:
        """What the checkpoint has a server round, by the checkpoint's names for whole stacks."""
        files = self.files
        if not isinstance(files, ResultFiles) or files.form != "compressed-tensors":
            return Activations()
        try:
            found, _ = read_activations(files.quantization, files.stored, self.layout)
        except ValueError as error:
            raise ValueError(
                f"The activations of {files.place} cannot be written again. {error} Choose "
                "--export gguf or dequantized, which hold the weights alone."
            ) from None
        stacks = {key: stack for stack, cuts in self.layout.experts.items() for key in cuts}
        return found._replace(
            inputs={stacks.get(name, name): kind for name, kind in found.inputs.items()},
            scales={stacks.get(name, name): scale for name, scale in found.scales.items()},
        )

    def _recovered(self, name: str, format: Format) -> QArray:
        if name not in self.saved_names:
            raise ValueError(f"{self.files.name} has no {name}, which its roundel.json names.")
        values = to_numpy(self.tensor(name).float())
        # The report has no axes. GPT-2's weights are [in, out], unlike most.
        for axis in -1, 0:
            matrices = values.reshape(-1, *values.shape[-2:])
            found = [jax.device_get(recovered(jnp.asarray(x), format, axis)) for x in matrices]
            array = _stacked(found) if values.ndim == 3 else found[0]
            if np.array_equal(decode(array), values):
                return array
        raise ValueError(
            f"{self.files.name} holds only decoded values, and no codes and scales of {format} "
            f"were found that give those of {name}. Use an export that has the codes. If you have "
            "changed the weights, remove roundel.json: the folder is then a float model."
        )


def _reported_formats(files: ResultFiles) -> dict[str, Format]:
    layers = files.report.get("layers", {})
    if not isinstance(layers, Mapping) or not all(isinstance(x, str) for x in layers.values()):
        raise ValueError(f"The roundel.json of {files.place} is damaged. Restore it, or remove it.")
    formats = {}
    for name, spelled in layers.items():
        try:
            formats[name] = as_format(spelled)
        except UnknownFormatError:  # Such as one that was registered for the run.
            if files.form == "dequantized":  # The others tell their formats themselves.
                raise
    return formats


def _as_reported(array: QArray, reported: Format | None) -> QArray:
    """What no export tells: how NVFP4's scales were fitted, or that the lowest code is not used."""
    if reported and is_nvfp4(reported) and is_nvfp4(array.format):
        is_tiled = getattr(reported, "block", None) != 16  # Each row has its own scale by now.
        return array if is_tiled else dataclasses.replace(array, format=reported)
    if not isinstance(reported, Int) or reported.full_range or not isinstance(array.format, Int):
        return array
    is_same = (reported.bits, reported.symmetric) == (array.format.bits, array.format.symmetric)
    absmax = dataclasses.replace(array.format, full_range=not is_same)
    return dataclasses.replace(array, format=absmax)


def _stack(name: str, parts: Sequence[np.ndarray | QArray], cuts: Sequence[Cut]) -> QArray:
    """A stack of experts from their matrices. An expert may have several, as gate and up."""
    arrays = [part for part in parts if isinstance(part, QArray)]
    if len(arrays) < len(parts) or len({array.format for array in arrays}) > 1:
        raise ValueError(f"The experts of {name} differ in format, but are one tensor here.")
    by_expert: dict[int, list[QArray]] = {}
    for cut, array in sorted(zip(cuts, arrays, strict=True), key=lambda p: p[0].rows.start):
        by_expert.setdefault(cut.expert, []).append(array)
    return _stacked([_joined(name, by_expert[expert]) for expert in sorted(by_expert)])


def _joined(name: str, arrays: Sequence[QArray]) -> QArray:
    """The rows of several matrices as one."""
    first = arrays[0]
    shape = (sum(array.shape[0] for array in arrays), first.shape[1])
    counts = Blocking.of(first.format, shape, first.axis).counts

    def joined(*parts: np.ndarray) -> np.ndarray:
        if parts[0].ndim and sum(map(len, parts)) in (shape[0], counts[0]):
            return np.concatenate(parts)
        if any(not np.array_equal(part, parts[0]) for part in parts):
            raise ValueError(f"The parts of {name} have scales of their own for a whole matrix.")
        return parts[0]

    return jax.tree.map(joined, *(dataclasses.replace(x, item_shape=shape) for x in arrays))


def _stacked(layers: Sequence[QArray]) -> QArray:
    """As `jax.vmap(encode)` stacks them."""
    return jax.tree.map(lambda *parts: np.stack(parts), *layers)
