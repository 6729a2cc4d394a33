"""A quantized checkpoint's files, shown to `Source` as those of a float model."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from roundel.arrays.qarray import QArray, decode
from roundel.export import compressed_tensors_reading, gguf_reading
from roundel.export.layers import dtype_of, is_embedding, is_head
from roundel.runs.report import REPORT, read_report
from torch_bridge.pretrained.files import ModelFiles
from torch_bridge.tensors import numpy_dtype, to_numpy, to_torch

Form = Literal["compressed-tensors", "gguf", "dequantized"]


class ResultFiles(ModelFiles):
    """A packed layer appears as one tensor of its shape, without values. `stored` has its codes.

    Attributes:
      place: the checkpoint's folder, its hub name, or its GGUF file. `name` is where the config
        and the tokenizer are, which for a GGUF file is elsewhere.
      form: which export it is.
      report: what `roundel.json` holds, or nothing.
      quantization: the `quantization_config`, which `raw_config` lacks.
    """

    def __init__(
        self, name: str, place: str, form: Form, report: dict[str, Any], trust_remote_code: bool
    ) -> None:
        super().__init__(name, trust_remote_code)
        self.place, self.form, self.report = place, form, report
        self.quantization = self.raw_config.pop("quantization_config", None)

    @functools.cached_property
    def stored(self) -> Mapping[str, np.ndarray | QArray]:
        """Each tensor under its name in the checkpoint. The floats are views of the files."""
        if self.form == "gguf":
            return dict(gguf_reading.read(self.place))
        tensors = {key: to_numpy(tensor) for key, tensor in self._stored.items()}
        if self.form == "dequantized":
            return tensors
        scaled = [key.removesuffix("_scale") for key in tensors if key.endswith("_scale")]
        if self.raw_config.get("tie_word_embeddings", True) and any(map(is_embedding, scaled)):
            # A tied head has copies of the embedding's tensors, which the export makes again.
            tensors = {key: x for key, x in tensors.items() if not key.startswith("lm_head.weight")}
        known = self.report.get("tensor_scales") or ()
        try:
            return compressed_tensors_reading.read(tensors, self.quantization, known)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The codes and scales of {self.place} cannot be read. {error} If roundel wrote "
                "it, it is damaged. Start from the float model."
            ) from None

    @functools.cached_property
    def shards(self) -> dict[str, Path]:
        if self.form == "gguf":
            return dict.fromkeys(self.stored, Path(self.place))
        files = self._stored.files
        return {key: files.get(key) or files[f"{key}_scale"] for key in self.stored}

    def tensor(self, key: str) -> torch.Tensor:
        stored, dtype = self.stored[key], getattr(torch, dtype_of(self.raw_config))
        if isinstance(stored, QArray) and is_head(key):  # It may be compared with the embedding.
            return to_torch(decode(stored)).to(dtype)
        if isinstance(stored, QArray):
            return torch.empty(stored.shape, dtype=dtype, device="meta")
        if self.form != "gguf":
            return super().tensor(key)
        return to_torch(narrowed(stored, dtype))  # GGUF has widened its norms and biases.


def find_result(
    name_or_folder: str | os.PathLike[str], trust_remote_code: bool
) -> ResultFiles | None:
    """The files of a quantized checkpoint, or None for those of a float model."""
    path = Path(name_or_folder).expanduser()
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        return _gguf(path.resolve(), trust_remote_code)
    if path.is_dir() and not (path / "config.json").exists():
        found = sorted(path.resolve().glob("*.gguf"))
        if len(found) > 1:
            raise ValueError(f"{path} has several GGUF files. Give one, such as {found[0]}.")
        if found:
            return _gguf(found[0], trust_remote_code)
    files = ModelFiles(name_or_folder, trust_remote_code)
    quantization = files.raw_config.get("quantization_config")
    if isinstance(quantization, dict) and quantization.get("quant_method") == "compressed-tensors":
        files.find(REPORT)
        report = read_report(files.folder) or {}
        return ResultFiles(files.name, files.name, "compressed-tensors", report, trust_remote_code)
    # A folder with several exports is read from one that has the codes.
    if files.folder.name == "dequantized" and "dequantized" in _exports(files.folder.parent):
        return find_result(files.folder.parent, trust_remote_code)
    exports = _exports(files.folder)
    if "gguf" in exports and (files.folder / "model.gguf").exists():
        return _gguf(files.folder / "model.gguf", trust_remote_code)
    if "dequantized" in exports:
        report = read_report(files.folder) or {}
        return ResultFiles(files.name, files.name, "dequantized", report, trust_remote_code)
    return None


def narrowed(array: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """The array in `dtype` if that holds every value, and otherwise as it is."""
    with np.errstate(over="ignore"):
        narrow = array.astype(numpy_dtype(dtype), copy=False)
    return narrow if narrow is array or np.array_equal(narrow.astype(array.dtype), array) else array


def _exports(folder: Path) -> Mapping[str, object]:
    exports = (read_report(folder) or {}).get("exports")
    return exports if isinstance(exports, dict) else {}


def _gguf(file: Path, trust_remote_code: bool) -> ResultFiles:
    """GGUF has less than transformers' config and tokenizer, so those come from the original."""
    if not file.is_file():
        raise ValueError(f"There is no file {file}. Give a GGUF file or a model's folder.")
    report = read_report(file.parent) or {}
    report = report if file.name in report.get("files", ()) else {}
    fix = f"Copy the float model's config.json and tokenizer files into {file.parent}."
    name = str(file.parent) if (file.parent / "config.json").exists() else report.get("model")
    if not isinstance(name, str):
        raise ValueError(f"{file} has less than transformers needs to know of a model. {fix}")
    try:
        return ResultFiles(name, str(file), "gguf", report, trust_remote_code)
    except (OSError, ValueError) as error:
        raise ValueError(f"{file} needs the config of {name}, which is lost. {fix}") from error
