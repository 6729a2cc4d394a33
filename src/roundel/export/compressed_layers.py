"""How compressed-tensors stores one layer: which formats it holds, and in which tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from roundel.arrays.qarray import QArray
from roundel.export.layers import (
    USE_DEQUANTIZED,
    Layer,
    Parts,
    grouped_axis,
    is_embedding,
    is_head,
    is_in_block,
    is_mxfp4,
    pack_rows,
    parts_of,
)
from roundel.formats.base import Format
from roundel.formats.elements import NAMED_FLOATS
from roundel.formats.scaled import Int, Scaled, ScaledFormat
from roundel.formats.scalings.floating import SCALE_DTYPES
from roundel.formats.scalings.two_level import TwoLevelScaling

WORDS, MXFP4, NVFP4 = "pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"
BYTES = "naive-quantized"
"""A byte for each code, under the weight's own name."""
# The same bytes have other names where the inputs have 8 bits too.
_BYTES_WITH_INPUTS = {"int": "int-quantized", "float": "float-quantized"}
_NVFP4_GROUP = 16


class Storage(NamedTuple):
    """What the layers of one config group have in common."""

    packing: str
    kind: str
    """Either "int" or "float", as the config has it."""
    bits: int
    symmetric: bool
    block: int | tuple[int, int] | None
    """A group's length, a tile's outputs and inputs, or None for one scale a channel."""
    transposed: bool
    """Whether the weight is [in, out], as in GPT-2's Conv1D."""
    inputs: str | None
    """A key of `schemes.INPUTS`."""

    @property
    def is_fp4(self) -> bool:
        return self.packing in (MXFP4, NVFP4)


def is_fp8(format: Format) -> bool:
    return (
        isinstance(format, Scaled)
        and format.element == Scaled("fp8_e4m3").element
        and format.block is not None
        and format.scale_dtype in SCALE_DTYPES
    )


def is_nvfp4(format: Format) -> bool:
    """In groups of 16, or in tiles that are 16 wide."""
    return (
        isinstance(format, ScaledFormat)
        and isinstance(format.scaling, TwoLevelScaling)
        and format.element == NAMED_FLOATS["fp4_e2m1"]
        and jax.tree.leaves(format.block)[-1:] == [_NVFP4_GROUP]
    )


def packing_of(name: str, format: Format) -> str:
    """Raises a ValueError, with the layer's name, for a format that has no packing."""
    if (
        isinstance(format, Int)
        and isinstance(format.group, int | str)
        and format.bits <= 8
        and format.scale_dtype in SCALE_DTYPES
    ):
        return WORDS
    if is_fp8(format):
        return BYTES
    if is_mxfp4(format):
        return MXFP4
    if is_nvfp4(format):
        return NVFP4
    raise ValueError(
        f"compressed-tensors cannot hold {name} in {format}. Use int2 to int8 in groups or by "
        f"channel, mxfp4, nvfp4 or the scheme fp8, {USE_DEQUANTIZED}"
    )


def storage_of(name: str, layer: Layer, inputs: str | None = None) -> Storage:
    """Raises a ValueError, with the layer's name, if the layer cannot be stored."""
    format, packing = layer.format, packing_of(name, layer.format)
    if not (is_in_block(name) or is_embedding(name) or is_head(name)):
        raise ValueError(
            f"{name} is not the weight of a linear layer in a block, the embedding or the head, "
            f"which is all that this export packs. Skip it with a rule, {USE_DEQUANTIZED}"
        )
    transposed = grouped_axis(name, layer) == 0
    if packing in (MXFP4, NVFP4) and layer.shape[1] % 2:
        raise ValueError(
            f"{name} has rows of {layer.shape[1]} values, but FP4 is packed in pairs. "
            f"Skip it with a rule, {USE_DEQUANTIZED}"
        )
    if transposed and inputs:
        raise ValueError(
            f"{name} belongs to a Conv1D, and compressed-tensors rounds only the inputs of a "
            "Linear. Use a scheme for weights alone, such as w4a16 or w8a16."
        )
    kind = "int" if packing == WORDS else "float"
    if format.bits == 8 and inputs:
        packing = _BYTES_WITH_INPUTS[kind]
    elif format.bits == 8 and is_embedding(name):
        packing = BYTES  # Transformers needs an embedding to have a tensor called "weight".
    block = None if format.block == "channel" else format.block
    block = _NVFP4_GROUP if packing == NVFP4 else block
    symmetric = getattr(format, "symmetric", True)
    return Storage(packing, kind, format.bits, symmetric, block, transposed, inputs)


def tensors_of(
    name: str, array: QArray, storage: Storage, widens_scales: bool
) -> dict[str, np.ndarray]:
    """A layer's tensors, by their full names. `widens_scales` stores float scales as float32."""
    parts = parts_of(name, array)
    if storage.is_fp4:
        tensors = _fp4_tensors(array, parts, storage)
    else:
        pack = _word_tensors if storage.packing == WORDS else _byte_tensors
        scale = parts.scale.astype(np.float32) if widens_scales else parts.scale
        tensors = pack(parts, storage) | {"_scale": scale}
    return {name + suffix: tensor for suffix, tensor in tensors.items()}


class Planned(NamedTuple):
    """A tensor that is yet to be written."""

    shape: Sequence[int]
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


def planned_tensors(
    name: str, layer: Layer, storage: Storage, widens_scales: bool
) -> dict[str, Planned]:
    """What `tensors_of` will give."""
    rows, columns = layer.shape
    height, width = block_shape(storage, layer)
    counts = -(-rows // height), -(-columns // width)
    if storage.is_fp4:
        tensors = {"_packed": Planned((rows, columns // 2), 1), "_scale": Planned(counts, 1)}
        if storage.packing == NVFP4:
            tensors["_global_scale"] = Planned((1,), 4)
        return {name + suffix: tensor for suffix, tensor in tensors.items()}
    scale_size = 4 if widens_scales else jnp.dtype(layer.format.scale_dtype).itemsize
    tensors = {"_scale": Planned(counts, scale_size)}
    if storage.packing == WORDS:
        tensors["_packed"] = Planned((rows, _word_count(columns, storage.bits)), 4)
        tensors["_shape"] = Planned((2,), 8)
    else:
        tensors[""] = Planned(layer.shape, 1)
    if not storage.symmetric:
        in_words = Planned((_word_count(counts[0], storage.bits), counts[1]), 4)
        is_packed = storage.packing == WORDS and not storage.transposed
        tensors["_zero_point"] = in_words if is_packed else Planned(counts, 1)
    return {name + suffix: tensor for suffix, tensor in tensors.items()}


def block_shape(storage: Storage, layer: Layer) -> tuple[int, int]:
    """The rows and columns of the stored matrix that share a scale."""
    block = storage.block or layer.shape[0 if storage.transposed else 1]
    outputs, inputs = block if isinstance(block, tuple) else (1, block)
    return (inputs, outputs) if storage.transposed else (outputs, inputs)


def _fp4_tensors(array: QArray, parts: Parts, storage: Storage) -> dict[str, np.ndarray]:
    assert isinstance(array.format, ScaledFormat)
    tensors = {"_packed": parts.codes[:, ::2] | parts.codes[:, 1::2] << 4, "_scale": parts.scale}
    if parts.tensor_scale is None:
        return tensors
    scale = parts.scale
    if isinstance(array.format.block, tuple):  # Each of a tile's rows gets the tile's scale.
        outputs = int(storage.transposed)
        tiles = np.arange(array.shape[outputs]) // array.format.block[0]
        scale = scale.take(tiles, outputs)
    # Our tensor scale multiplies, and theirs divides.
    global_scale = 1 / parts.tensor_scale.reshape(1)
    return tensors | {"_scale": scale.view(jnp.float8_e4m3fn), "_global_scale": global_scale}


def _word_tensors(parts: Parts, storage: Storage) -> dict[str, np.ndarray]:
    shape = np.array(parts.codes.shape, np.int64)
    tensors = {"_packed": _words(parts.codes, storage.bits), "_shape": shape}
    if (zero := parts.zero_point) is not None:
        tensors["_zero_point"] = zero if storage.transposed else _words(zero.T, storage.bits).T
    return tensors


def _byte_tensors(parts: Parts, storage: Storage) -> dict[str, np.ndarray]:
    tensors = {"": parts.codes.view(np.int8 if storage.kind == "int" else jnp.float8_e4m3fn)}
    return tensors if parts.zero_point is None else tensors | {"_zero_point": parts.zero_point}


def _words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Rows of two's complement codes, as offsets from the lowest code, in int32 words."""
    offsets = (codes.astype(np.uint8) + np.uint8(2 ** (bits - 1))) & np.uint8(2**bits - 1)
    words = np.asarray(pack_rows(offsets, bits)).view("<i4")
    return words[:, : _word_count(codes.shape[1], bits)]


def _word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)
