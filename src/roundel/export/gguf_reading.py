"""A GGUF file's tensors, by transformers' names and in its layouts."""

import os
from collections.abc import Iterator, Mapping

import gguf
import jax.numpy as jnp
import numpy as np

from roundel.arrays.qarray import QArray
from roundel.export import gguf_blocks
from roundel.export.gguf import FLOAT_DTYPES
from roundel.export.gguf_architecture import FAMILIES
from roundel.export.gguf_layout import Layout
from roundel.export.layers import Tensors

_FROM_THE_CONFIG = ("rope_freqs.weight",)


def read(path: str | os.PathLike[str]) -> Tensors:
    """Open a GGUF file. Each tensor is read when it is asked for, with its codes and scales.

    Args:
      path: a file of one of the architectures that roundel writes, from any tool.

    Returns:
      A `QArray` for each quantized tensor, and a NumPy array for each other. A tied head is absent.
    """
    try:
        file = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(
            f"{path} is not a GGUF file, or is cut short or damaged ({error}). Copy it again."
        ) from None
    if _setting(file, gguf.Keys.Split.LLM_KV_SPLIT_COUNT, 1) > 1:
        raise ValueError(f"{path} is one part of several. Join them with llama-gguf-split --merge.")
    if file.endianess != gguf.GGUFEndian.LITTLE:
        raise ValueError(f"{path} is big-endian. Convert it with gguf-convert-endian.")
    return _FileTensors(str(path), file)


class _FileTensors(Mapping[str, np.ndarray | QArray]):
    def __init__(self, path: str, file: gguf.GGUFReader) -> None:
        self.layout = _layout(path, file)
        stored = {tensor.name: tensor for tensor in file.tensors}
        self.parts: dict[str, list[gguf.ReaderTensor]] = {}
        for file_name, tensor in stored.items():
            if file_name in _FROM_THE_CONFIG:
                continue
            name, kind = self.layout.model_name(file_name), tensor.tensor_type
            if name is None:
                raise ValueError(f"{path} has the tensor {file_name}, which roundel does not know.")
            if kind not in FLOAT_DTYPES and kind not in gguf_blocks.FORMATS:
                raise ValueError(
                    f"{path} has {file_name} in {kind.name}, which roundel has no format for. "
                    "Start from the float model."
                )
            partners = self.layout.file_names(name)
            if any(each not in stored or stored[each].tensor_type != kind for each in partners):
                raise ValueError(
                    f"{path} needs {' and '.join(partners)} in one type, as transformers holds "
                    "them in one tensor."
                )
            self.parts[name] = [stored[each] for each in partners]

    def __getitem__(self, name: str) -> np.ndarray | QArray:
        kind = self.parts[name][0].tensor_type
        data = [np.asarray(part.data) for part in self.parts[name]]
        if kind in FLOAT_DTYPES:
            dtype = jnp.dtype(FLOAT_DTYPES[kind])
            return self.layout.from_file(name, [part.view(dtype) for part in data])
        return gguf_blocks.from_blocks(self.layout.from_file(name, data), kind)

    def __contains__(self, name: object) -> bool:
        return name in self.parts

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)


def _layout(path: str, file: gguf.GGUFReader) -> Layout:
    field = file.get_field(gguf.Keys.General.ARCHITECTURE)
    name = field.contents() if field else None
    known = list(dict.fromkeys(family.name for family in FAMILIES.values()))
    if name not in known:
        raise ValueError(f"{path} has the architecture {name!r}. roundel reads {', '.join(known)}.")
    width = _setting(file, f"{name}.embedding_length", 0)
    heads = _setting(file, f"{name}.attention.head_count", 0)
    if not (width and heads):
        raise ValueError(f"{path} does not state its width and its heads, so it is not a model.")
    return Layout(name, _setting(file, f"{name}.attention.key_length", width // heads))


def _setting(file: gguf.GGUFReader, key: str, default: int) -> int:
    field = file.get_field(key)
    value = field.contents() if field else None
    return value if isinstance(value, int) else default
