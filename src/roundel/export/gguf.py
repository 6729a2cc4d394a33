"""One GGUF file for llama.cpp, which holds the codes and scales unchanged."""

import math
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Type

from roundel.arrays.qarray import QArray, decode
from roundel.export import gguf_blocks
from roundel.export.gguf_architecture import Architecture, architecture_of
from roundel.export.gguf_layout import Layout, is_for_images, is_layer_weight
from roundel.export.gguf_mixes import Mix, divides, file_type
from roundel.export.gguf_sampling import add_sampling
from roundel.export.gguf_vocabulary import add_vocabulary
from roundel.export.layers import UNKNOWN, Layer, Origin, Tensors, untied
from roundel.formats.base import Format
from roundel.formats.elements import NAMED_FLOATS

FILE_NAME = "model.gguf"
DEFAULT_FORMAT = "int4-g32"
FLOAT_DTYPES = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}
_FLOAT_TYPES = {dtype: kind for kind, dtype in FLOAT_DTYPES.items()}
_FLOAT_FORMATS: dict[Format, Type] = {NAMED_FLOATS[d]: kind for d, kind in _FLOAT_TYPES.items()}


class _Entry(NamedTuple):
    """What the header says of one of the model's tensors."""

    shape: tuple[int, ...]
    kind: Type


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
    architecture = architecture_of(config)
    for name, layer in layers.items():
        architecture.layout.file_names(name)
        _layer_type(name, layer)
    notes = _describe(gguf.GGUFWriter(None, architecture.name), architecture, tokenizer, origin)
    if any(map(is_for_images, origin.tensor_names)):
        notes.append("The GGUF holds the text part alone. llama.cpp needs another file for images.")
    return notes


def write(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Tensors,
    tokenizer: Any,
    origin: Origin = UNKNOWN,
    mix: Mix | None = None,
) -> int:
    """Write `model.gguf`, and return the bytes of the quantized layers.

    A `mix` names the file's type, and gives its float types to weights that were not quantized.
    """
    architecture = architecture_of(config)
    file_names = architecture.layout.file_names
    # By the file's names, since a model and its checkpoint may spell one weight differently.
    mixed = {file_names(name): kind for name, kind in mix.types.items()} if mix else {}
    # The header lists every tensor first. Going over them twice keeps one in memory at a time.
    entries, quantized_bytes = {}, 0
    for name in untied(config, tensors):
        if is_for_images(name):
            continue
        tensor = tensors[name]
        if isinstance(tensor, QArray):
            entries[name] = _Entry(tensor.shape, _layer_type(name, tensor))
            quantized_bytes += _bytes(*entries[name])
        elif mixed.get(file_names(name)) in FLOAT_DTYPES:
            entries[name] = _Entry(tensor.shape, mixed[file_names(name)])
        else:
            entries[name] = _Entry(tensor.shape, _kept_type(name, tensor.shape, tensor.dtype.name))

    writer = gguf.GGUFWriter(folder / FILE_NAME, architecture.name)
    _describe(writer, architecture, tokenizer, origin)
    writer.add_file_type(file_type(mix.name if mix else _main_type(entries.values()).name))
    try:
        _write_header(writer, architecture, entries)
        for name, entry in entries.items():
            for part in _stored(architecture.layout, name, tensors[name], entry.kind):
                writer.write_tensor_data(part)
        for extra in architecture.extra_tensors().values():
            writer.write_tensor_data(extra)
    finally:
        writer.close()
    return quantized_bytes


def candidates(name: str, shape: Sequence[int], model_dtype: str) -> list[Format]:
    """The formats that GGUF can hold a tensor in, smallest first. None, if it stays in floats."""
    if not is_layer_weight(name, shape):
        return []
    kinds = [kind for kind in gguf_blocks.FORMATS if divides(kind, shape[-1])]
    return [gguf_blocks.FORMATS[kind] for kind in sorted(kinds, key=lambda k: _bytes(shape, k))]


def alike(names: Collection[str]) -> list[list[str]]:
    """The sets of weights that must share a format: none, as each tensor has its own type."""
    return []


def tensor_bytes(name: str, shape: Sequence[int], format: Format | None, model_dtype: str) -> int:
    """What a tensor adds to the file, with its padding. With no format, it stays in floats."""
    if is_for_images(name):
        return 0
    kind = _kept_type(name, shape, model_dtype) if format is None else _format_type(name, format)
    parts = 2 if name.endswith("gate_up_proj") else 1
    return parts * _aligned(_bytes(shape, kind) // parts)


def file_bytes(
    layers: Mapping[str, Layer],
    shapes: Mapping[str, jax.ShapeDtypeStruct],
    config: Mapping[str, Any],
    tokenizer: Any,
    origin: Origin = UNKNOWN,
) -> int:
    """The size of the file that `write` would make. No weight is read.

    `shapes` has each tensor that it would be given, and `layers` those that are quantized.
    """
    architecture = architecture_of(config)
    names = list(untied(config, shapes))  # type: ignore[arg-type]
    # A type is a number of a fixed size, so the header is as long whichever are chosen.
    entries = {name: _Entry(shapes[name].shape, Type.F32) for name in names}
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder, FILE_NAME), architecture.name)
        _describe(writer, architecture, tokenizer, origin)
        writer.add_file_type(gguf.LlamaFileType.ALL_F32)
        try:
            _write_header(writer, architecture, entries)
        finally:
            writer.close()
        size = _aligned(Path(folder, FILE_NAME).stat().st_size)
    for name in names:
        format = layers[name].format if name in layers else None
        size += tensor_bytes(name, shapes[name].shape, format, np.dtype(shapes[name].dtype).name)
    return size + sum(_aligned(extra.nbytes) for extra in architecture.extra_tensors().values())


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


def _write_header(
    writer: gguf.GGUFWriter, architecture: Architecture, entries: Mapping[str, _Entry]
) -> None:
    for name, (whole, kind) in entries.items():
        for part, shape in architecture.layout.file_shapes(name, whole).items():
            writer.add_tensor_info(part, shape, np.dtype(np.float32), _bytes(shape, kind), kind)
    for name, extra in architecture.extra_tensors().items():
        writer.add_tensor_info(name, extra.shape, extra.dtype, extra.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def _format_type(name: str, format: Format) -> Type:
    if format in _FLOAT_FORMATS:
        return _FLOAT_FORMATS[format]
    return gguf_blocks.required_type(name, format)


def _layer_type(name: str, layer: Layer) -> Type:
    kind = _format_type(name, layer.format)
    return kind if kind in FLOAT_DTYPES else gguf_blocks.checked_type(name, layer)


def _kept_type(name: str, shape: Sequence[int], dtype: str) -> Type:
    return _FLOAT_TYPES.get(dtype, Type.F32) if is_layer_weight(name, shape) else Type.F32


def _main_type(entries: Collection[_Entry]) -> Type:
    """The quantized type that holds the most weights, or else the float type that does."""
    quantized = [entry for entry in entries if entry.kind not in FLOAT_DTYPES]
    counts: Counter[Type] = Counter()
    for shape, kind in quantized or entries:
        counts[kind] += math.prod(shape)
    return max(counts, key=counts.__getitem__, default=Type.F32)


def _bytes(shape: Sequence[int], kind: Type) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(shape, kind))


def _aligned(size: int) -> int:
    return gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT)


def _stored(layout: Layout, name: str, tensor: np.ndarray | QArray, kind: Type) -> list[np.ndarray]:
    """The data of each of the file's tensors that hold one of the model's."""
    if isinstance(tensor, QArray) and kind not in FLOAT_DTYPES:
        return layout.to_file(name, gguf_blocks.to_blocks(name, tensor))
    values, dtype = np.asarray(decode(tensor)), jnp.dtype(FLOAT_DTYPES[kind])
    with np.errstate(over="ignore"):
        cast = values.astype(dtype, copy=False)
    if kind == Type.F16 and values.dtype != dtype and np.isinf(cast).any():
        raise ValueError(f"{name} has values beyond float16's range. Use bf16 for it.")
    return layout.to_file(name, cast)
