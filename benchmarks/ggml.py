"""llama.cpp's own encoders and decoders, called through ctypes."""

import ctypes
import functools
import shutil
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type


@functools.cache
def library() -> ctypes.CDLL | None:
    """libggml-base, if it lies beside the `llama-quantize` on the PATH, as conda-forge's does."""
    program = shutil.which("llama-quantize")
    if program is None:
        return None
    folder = Path(program).resolve().parent
    paths = [*folder.glob("libggml-base.*"), *folder.parent.glob("lib/libggml-base.*")]
    return ctypes.CDLL(str(min(paths))) if paths else None


def encode(values: np.ndarray, kind: Type, importance: np.ndarray | None = None) -> np.ndarray:
    """A matrix's blocks. `importance` is the mean square of each input (the imatrix)."""
    values = np.ascontiguousarray(values, np.float32)
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    weights = None if importance is None else np.ascontiguousarray(importance, np.float32).ctypes
    start_and_shape = map(ctypes.c_int64, (0, *values.shape))
    library().ggml_quantize_chunk(
        int(kind), values.ctypes, blocks.ctypes, *start_and_shape, weights
    )
    return blocks


def decode(blocks: np.ndarray, kind: Type) -> np.ndarray:
    values = np.empty(gguf.quant_shape_from_byte_shape(blocks.shape, kind), np.float32)
    decoder = getattr(library(), f"dequantize_row_{kind.name.lower().replace('_k', '_K')}")
    decoder(np.ascontiguousarray(blocks).ctypes, values.ctypes, ctypes.c_int64(values.size))
    return values
