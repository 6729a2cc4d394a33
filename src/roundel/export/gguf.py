"""One GGUF file for llama.cpp, which holds the codes and scales unchanged."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType as FileType

from roundel.arrays.qarray import QArray
from roundel.export.gguf_architecture import Architecture
from roundel.export.gguf_sampling import add_sampling
from roundel.export.gguf_vocabulary import add_vocabulary
from roundel.export.layers import (
    UNKNOWN,
    USE_DEQUANTIZED,
    Layer,
    Origin,
    Tensors,
    grouped_axis,
    is_mxfp4,
    parts_of,
    untied,
)
from roundel.formats.base import Format
from roundel.formats.scaled import Int

FILE_NAME = "model.gguf"
DEFAULT_FORMAT = "int4-g32"
_BLOCK = 32
_INT_TYPES = {(4, True): Type.Q4_0, (4, False): Type.Q4_1, (8, True): Type.Q8_0}
_FLOAT_TYPES = {"float16": Type.F16, "bfloat16": Type.BF16}
_FILE_TYPES = {
    Type.Q4_0: FileType.MOSTLY_Q4_0,
    Type.Q4_1: FileType.MOSTLY_Q4_1,
    Type.Q8_0: FileType.MOSTLY_Q8_0,
    Type.MXFP4: FileType.MOSTLY_MXFP4_MOE,
}


def adapt(format: Format, model_dtype: str) -> Format:
    """GGUF's scales are float16, as ours are by default, whatever the model's dtype."""
    return format


def check_format(name: str, format: Format) -> None:
    """Raise a ValueError, with the layer's name, for a format that GGUF has no type for."""
    _format_type(name, format)


def check(
    layers: Mapping[str, Layer],
    config: Mapping[str, Any],
    tokenizer: Any,
    origin: Origin = UNKNOWN,
) -> list[str]:
    """Raise a ValueError for what llama.cpp would get wrong. Returns what the file leaves out."""
    architecture = Architecture(config)
    for name, layer in layers.items():
        architecture.name_of(name)
        _quantized_type(name, layer)
    return _describe(gguf.GGUFWriter(None, architecture.name), architecture, tokenizer, origin)


def write(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Tensors,
    tokenizer: Any,
    origin: Origin = UNKNOWN,
) -> int:
    """Write `model.gguf`, and return the bytes of the quantized layers."""
    architecture = Architecture(config)
    writer = gguf.GGUFWriter(folder / FILE_NAME, architecture.name)
    _describe(writer, architecture, tokenizer, origin)
    names = {architecture.name_of(name): name for name in untied(config, tensors)}
    extras = architecture.extra_tensors()

    # The header lists every tensor first. Going over them twice keeps one in memory at a time.
    sizes: dict[Type, int] = {}
    for target, name in names.items():
        tensor = tensors[name]
        kind = _type_of(name, tensor)
        size = int(np.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind)))
        writer.add_tensor_info(target, tensor.shape, np.dtype(np.float32), size, kind)
        if isinstance(tensor, QArray):
            sizes[kind] = sizes.get(kind, 0) + size
    for target, extra in extras.items():
        writer.add_tensor_info(target, extra.shape, extra.dtype, extra.nbytes)
    if sizes:
        writer.add_file_type(_FILE_TYPES[max(sizes, key=sizes.__getitem__)])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in names.values():
            writer.write_tensor_data(architecture.reordered(name, _stored(name, tensors[name])))
        for extra in extras.values():
            writer.write_tensor_data(extra)
    finally:
        writer.close()
    return sum(sizes.values())


def _describe(
    writer: gguf.GGUFWriter, architecture: Architecture, tokenizer: Any, origin: Origin
) -> list[str]:
    """Give the writer the metadata, without touching the disk. Returns notes on what it lacks."""
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if origin.name:
        writer.add_name(origin.name)
    return [
        *architecture.describe(writer),
        *add_vocabulary(writer, tokenizer, architecture.config, origin),
        *add_sampling(writer, origin.generation, architecture.context),
    ]


def _format_type(name: str, format: Format) -> Type:
    kind = None
    if is_mxfp4(format):
        kind = Type.MXFP4
    elif isinstance(format, Int) and (format.group, format.scale_dtype) == (_BLOCK, "float16"):
        kind = _INT_TYPES.get((format.bits, format.symmetric))
    if kind is None:
        raise ValueError(
            f"GGUF cannot hold {name} in {format}. Use int4-g32 (Q4_0), int4-g32-asym (Q4_1), "
            f"int8-g32 (Q8_0) or mxfp4, {USE_DEQUANTIZED}"
        )
    return kind


def _quantized_type(name: str, layer: Layer) -> Type:
    kind = _format_type(name, layer.format)
    if grouped_axis(name, layer) != 1:
        raise ValueError(f"{name} has groups along its outputs. Quantize it with axis=-1.")
    return kind


def _type_of(name: str, tensor: np.ndarray | QArray) -> Type:
    if isinstance(tensor, QArray):
        return _quantized_type(name, tensor)
    # llama.cpp takes norms and biases in float32 only.
    return _FLOAT_TYPES.get(tensor.dtype.name, Type.F32) if tensor.ndim > 1 else Type.F32


def _stored(name: str, tensor: np.ndarray | QArray) -> np.ndarray:
    """The tensor's bytes, with its rows along the first axis."""
    kind = _type_of(name, tensor)
    if not isinstance(tensor, QArray):
        return tensor.astype(np.float32, copy=False) if kind == Type.F32 else tensor.view(np.uint16)
    parts = parts_of(name, tensor)
    codes, fields = parts.codes.reshape(*parts.scale.shape, _BLOCK), [parts.scale]
    if kind in (Type.Q4_0, Type.Q4_1):
        codes = codes ^ 8  # From two's complement to an offset from -8.
    if parts.zero_point is not None:
        lowest = parts.scale.astype(np.float32) * (-8 - parts.zero_point)
        if np.abs(lowest).max() > np.finfo(np.float16).max:
            raise ValueError(f"{name} has values beyond float16's range. Use int4-g32 for it.")
        fields.append(lowest.astype(np.float16))
    if kind != Type.Q8_0:
        codes = codes[..., : _BLOCK // 2] | codes[..., _BLOCK // 2 :] << 4
    headers = [np.ascontiguousarray(field[..., None]).view(np.uint8) for field in fields]
    return np.concatenate([*headers, codes], axis=-1)
