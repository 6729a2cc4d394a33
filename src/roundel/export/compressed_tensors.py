"""The compressed-tensors checkpoint, which transformers and vLLM load."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from roundel.arrays.qarray import QArray
from roundel.export.layers import (
    UNKNOWN,
    USE_DEQUANTIZED,
    WARNING,
    Layer,
    Origin,
    Tensors,
    dtype_of,
    grouped_axis,
    is_mxfp4,
    pack_rows,
    parts_of,
    untied,
)
from roundel.export.shards import write_config, write_shards
from roundel.formats.base import Format
from roundel.formats.scaled import NVFP4, Int
from roundel.formats.scalings.floating import SCALE_DTYPES
from roundel.formats.scalings.four_over_six import FourOverSix

_INT, _MXFP4, _NVFP4 = "pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"
# A tied head has no tensor to take its name from, but it is always a child of the model itself.
_HEAD = ["lm_head", r"re:[^.]+$"]
_IN_BLOCK = re.compile(r"\.\d+\..+\.weight$")
_FUSED_IN_VLLM = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class _Scheme(NamedTuple):
    """What the layers of one config group have in common."""

    packing: str
    bits: int
    symmetric: bool
    group: int | None
    """None for one scale a channel."""
    transposed: bool
    """Whether the weight is [in, out], as in GPT-2's Conv1D."""


def adapt(format: Format, model_dtype: str) -> Format:
    """Give a bfloat16 model bfloat16 scales in place of float16, since loading casts them."""
    if isinstance(format, Int) and (format.scale_dtype, model_dtype) == ("float16", "bfloat16"):
        return dataclasses.replace(format, scale_dtype="bfloat16")
    return format


def check_format(name: str, format: Format) -> None:
    """Raise a ValueError, with the layer's name, for a format that this export cannot hold."""
    _packing(name, format)


def check(
    layers: Mapping[str, Layer],
    config: Mapping[str, Any],
    tokenizer: Any = None,
    origin: Origin = UNKNOWN,
) -> list[str]:
    """Raise a ValueError for what this export cannot hold. Returns what would load otherwise."""
    groups, dtype = _groups(layers), dtype_of(config)
    loaded = _loaded_dtype(groups, dtype)
    notes = _unfusable(groups, layers, origin)
    if loaded != dtype:
        notes.append(
            f"{WARNING}The model is {dtype}, but its compressed-tensors checkpoint runs in "
            f"{loaded}, the only dtype that FP4 unpacks to. That can cost more than the format "
            "does: compare roundel eval with and without --dtype float32. An integer format or "
            "the dequantized export avoids it."
        )
    scale_dtypes = {x.format.scale_dtype for x in layers.values() if isinstance(x.format, Int)}
    for wider in sorted(x for x in scale_dtypes if jnp.finfo(x).nmant > jnp.finfo(loaded).nmant):
        notes.append(
            f"Loading the compressed-tensors checkpoint rounds {wider} scales to {loaded}."
        )
    return notes


def write(folder: Path, config: Mapping[str, Any], tensors: Tensors, *_: Any) -> int:
    """Write the weights and `config.json`, and return the bytes of the quantized layers."""
    dtype = dtype_of(config)
    quantized: dict[str, QArray] = {}
    floats: list[str] = []
    sizes: list[int] = []

    def layers() -> Iterator[dict[str, np.ndarray]]:
        for name in untied(config, tensors):
            tensor = tensors[name]
            if isinstance(tensor, QArray):
                quantized[name] = tensor
                packed = _packed(name, tensor, dtype)
                sizes.extend(part.nbytes for key, part in packed.items() if key != "shape")
                yield {f"{name}_{key}": part for key, part in packed.items()}
                continue
            if tensor.ndim == 2 and name.endswith(".weight"):
                floats.append(name.removesuffix(".weight"))
            yield {name: tensor}

    write_shards(folder, layers())
    groups = _groups(quantized)
    packings = {scheme.packing for scheme in groups}
    is_uniform = len(groups) == 1 and not any(_IN_BLOCK.search(f"{x}.weight") for x in floats)
    description: dict[str, Any] = {
        "quant_method": "compressed-tensors",
        "format": min(packings) if len(packings) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": _config_groups(groups, quantized, by_class=is_uniform),
        "ignore": list(dict.fromkeys(floats + _HEAD)),
    }
    if any(scheme.transposed for scheme in groups):
        # Only a Linear can stay compressed. With this, transformers unpacks as it loads.
        description["dequantize"] = True
    write_config(
        folder, config, dtype=_loaded_dtype(groups, dtype), quantization_config=description
    )
    return sum(sizes)


def _loaded_dtype(groups: Mapping[_Scheme, list[str]], model_dtype: str) -> str:
    """A packed FP4 layer unpacks to bfloat16, so a model in another dtype would not run."""
    has_fp4 = any(scheme.packing != _INT and not scheme.transposed for scheme in groups)
    return "bfloat16" if has_fp4 else model_dtype


def _unfusable(
    groups: Mapping[_Scheme, list[str]], layers: Mapping[str, Layer], origin: Origin
) -> list[str]:
    """A warning for each kind of layer that vLLM fuses, if the parts differ in any block."""
    schemes = {name: scheme for scheme, names in groups.items() for name in names}
    present = {*layers, *origin.tensor_names}
    parents = dict.fromkeys(name.rsplit(".", 2)[0] for name in layers)
    warnings = []
    for parts in _FUSED_IN_VLLM:
        for parent in parents:
            names = {p: name for p in parts if (name := f"{parent}.{p}.weight") in present}
            if len({schemes.get(name) for name in names.values()}) > 1:
                formats = ", ".join(
                    f"{part} is {layers[name].format if name in layers else 'skipped'}"
                    for part, name in names.items()
                )
                warnings.append(
                    f"{WARNING}vLLM will not load this checkpoint, though transformers will. It "
                    f"fuses {', '.join(parts)} into one layer, and in {parent}, {formats}. For "
                    "vLLM, give them one rule."
                )
                break
    return warnings


def _packing(name: str, format: Format) -> str:
    if (
        isinstance(format, Int)
        and isinstance(format.group, int | str)
        and format.bits <= 8
        and format.scale_dtype in SCALE_DTYPES
    ):
        return _INT
    if is_mxfp4(format):
        return _MXFP4
    if isinstance(format, NVFP4 | FourOverSix) and format.block == NVFP4.block:
        return _NVFP4
    raise ValueError(
        f"compressed-tensors cannot hold {name} in {format}. Use int2 to int8 in groups or by "
        f"channel, mxfp4 or nvfp4, {USE_DEQUANTIZED}"
    )


def _scheme(name: str, layer: Layer) -> _Scheme:
    format = layer.format
    packing = _packing(name, format)
    if not _IN_BLOCK.search(name):
        raise ValueError(
            f"{name} is not the weight of a linear layer in a block, which is all that this "
            f"export packs. Skip it with a rule, {USE_DEQUANTIZED}"
        )
    transposed = grouped_axis(name, layer) == 0
    if packing != _INT and layer.shape[1] % 2:
        raise ValueError(
            f"{name} has rows of {layer.shape[1]} values, but FP4 is packed in pairs. "
            f"Skip it with a rule, {USE_DEQUANTIZED}"
        )
    group = None if format.block == "channel" else format.block
    return _Scheme(packing, format.bits, getattr(format, "symmetric", True), group, transposed)


def _groups(layers: Mapping[str, Layer]) -> dict[_Scheme, list[str]]:
    """The layers of each scheme, the commonest first."""
    groups: dict[_Scheme, list[str]] = {}
    for name, layer in layers.items():
        groups.setdefault(_scheme(name, layer), []).append(name)
    if not groups:
        raise ValueError("No layer is quantized. Give at least one a format.")
    if len(groups) > 1 and any(scheme.transposed for scheme in groups):
        first, second, *_ = (names[0] for names in groups.values())
        raise ValueError(
            f"{first} is {layers[first].format} and {second} is {layers[second].format}, but "
            "transformers loads compressed Conv1D layers only if all have one format. "
            f"Use one (layers may be skipped), {USE_DEQUANTIZED}"
        )
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def _config_groups(
    groups: Mapping[_Scheme, list[str]], layers: Mapping[str, Layer], by_class: bool
) -> dict[str, Any]:
    """Each group lists its layers by name, unless one group takes every layer in the blocks.

    vLLM matches a fused layer by its class before it tries the names of its parts, so a class
    would take layers from the other groups.
    """
    described: dict[str, Any] = {}
    for scheme, names in groups.items():
        weights: dict[str, Any] = {
            "num_bits": scheme.bits,
            "type": "int" if scheme.packing == _INT else "float",
            "symmetric": scheme.symmetric,
            "dynamic": False,
        }
        if scheme.transposed:
            # Groups can only run along rows, but a block one column wide is the same thing.
            height = scheme.group or max(layers[name].shape[0] for name in names)
            weights |= {"strategy": "block", "block_structure": [height, 1]}
        else:
            grouped = "tensor_group" if scheme.packing == _NVFP4 else "group"
            strategy = grouped if scheme.group else "channel"
            weights |= {"strategy": strategy, "group_size": scheme.group}
        if scheme.packing != _INT:
            is_mx = scheme.packing == _MXFP4
            weights["scale_dtype"] = "torch.uint8" if is_mx else "torch.float8_e4m3fn"
        classes = ["Conv1D" if scheme.transposed else "Linear"]
        described[f"group_{len(described)}"] = {
            "targets": classes if by_class else [n.removesuffix(".weight") for n in names],
            "format": scheme.packing,
            "weights": weights,
            "input_activations": None,
        }
    return described


def _packed(name: str, array: QArray, model_dtype: str) -> dict[str, np.ndarray]:
    """A layer's tensors, by what follows `weight_` in their names."""
    scheme, parts = _scheme(name, array), parts_of(name, array)
    if scheme.packing != _INT:
        packed = {"packed": parts.codes[:, ::2] | parts.codes[:, 1::2] << 4, "scale": parts.scale}
        if parts.tensor_scale is not None:  # Ours multiplies, and theirs divides.
            packed["scale"] = parts.scale.view(jnp.float8_e4m3fn)
            packed["global_scale"] = 1 / parts.tensor_scale.reshape(1)
        return packed
    packed = {
        "packed": _words(parts.codes, scheme.bits),
        "scale": parts.scale,
        "shape": np.array(array.shape, np.int64),
    }
    if scheme.transposed and model_dtype == "float32":
        # Unpacking at load time multiplies in the dtype of the file's scales.
        packed["scale"] = parts.scale.astype(np.float32)
    if parts.zero_point is not None:
        zero = parts.zero_point
        packed["zero_point"] = zero if scheme.transposed else _words(zero.T, scheme.bits).T
    return packed


def _words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Rows of two's complement codes, as offsets from the lowest code, in int32 words."""
    offsets = (codes.astype(np.uint8) + np.uint8(2 ** (bits - 1))) & np.uint8(2**bits - 1)
    words = np.asarray(pack_rows(offsets, bits)).view("<i4")
    return words[:, : -(-codes.shape[1] * bits // 32)]
