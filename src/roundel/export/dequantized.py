"""A plain checkpoint that holds the decoded values, for formats that no runtime has."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from roundel.arrays.qarray import QArray, decode
from roundel.export import experts
from roundel.export.layers import UNKNOWN, Layer, Origin, Tensors, dtype_of, untied
from roundel.export.shards import write_config, write_shards
from roundel.formats.base import Format


def adapt(format: Format, model_dtype: str) -> Format:
    """Every format is held as it is."""
    return format


def check_format(name: str, format: Format) -> None:
    """Every format can be held."""


def check(layers: Mapping[str, Layer], *_: Any) -> list[str]:
    """Every shape and model can be held, and loads as it was written."""
    return []


def write(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Tensors,
    tokenizer: object = None,
    origin: Origin = UNKNOWN,
) -> int:
    """Write the weights and `config.json`, and return the bytes of the quantized layers.

    A decoded weight has the model's dtype if that holds it exactly. Otherwise it is float32, and
    the config says so, or loading would round it.
    """
    dtype, stored = jnp.dtype(dtype_of(config)), []

    def layers() -> Iterator[dict[str, np.ndarray]]:
        for name in untied(config, tensors):
            tensor = tensors[name]
            if isinstance(tensor, QArray):
                values = np.asarray(decode(tensor), np.float32)
                with np.errstate(over="ignore"):
                    narrow = values.astype(dtype)
                tensor = narrow if np.array_equal(narrow.astype(np.float32), values) else values
                stored.append((tensor.dtype, tensor.nbytes))
            yield experts.as_stored(name, tensor, origin.layout)

    write_shards(folder, layers())
    fits = all(each == dtype for each, _ in stored)
    write_config(folder, config, dtype=dtype.name if fits else "float32")
    return sum(size for _, size in stored)
