"""What a size budget asks of the compressed-tensors export: formats to choose from, and bytes."""

import dataclasses
import itertools
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import jax.numpy as jnp

from roundel.export import shards
from roundel.export.compressed_layers import Planned, is_fp8, planned_tensors, storage_of
from roundel.export.compressed_plan import Plan
from roundel.export.fused import fused_sets
from roundel.export.layers import (
    UNKNOWN,
    Layer,
    LayerShape,
    Origin,
    is_embedding,
    is_head,
    is_in_block,
)
from roundel.formats.base import Format
from roundel.formats.scaled import Int, Scaled

_GROUPS = (128, 64, 32)
_CONV1D = re.compile(r"(^|\.)h\.\d+\.\w+\.c_(attn|proj|fc)\.weight$")
_BESIDE_CONV1D = re.compile(r"(^|\.)wte\.weight$")
# A tensor's entry in a header, but for its name and numbers, with the longest name of a dtype.
_ENTRY = len('"":{"dtype":"F8_E4M3","shape":[],"data_offsets":[,]},')
# A header's length, its metadata, and its padding.
_HEADER = 8 + len('{"__metadata__":{"format":"pt"}}') + 7


class _Tensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...


def adapt(format: Format, model_dtype: str) -> Format:
    """Give a format the scales that loading keeps, since it casts them to the model's dtype."""
    if isinstance(format, Int) and (format.scale_dtype, model_dtype) == ("float16", "bfloat16"):
        return dataclasses.replace(format, scale_dtype="bfloat16")
    if isinstance(format, Scaled) and is_fp8(format) and format.scale_dtype == "float32":
        return dataclasses.replace(format, scale_dtype=model_dtype)
    return format


def candidates(name: str, shape: tuple[int, ...], model_dtype: str) -> list[Format]:
    """The formats worth choosing for a tensor, fewest bytes first. Any mix of them loads, as long
    as the sets of `alike` agree. There are none for a tensor that must stay in floats."""
    is_stack = len(shape) == 3 and "experts" in name
    is_matrix = len(shape) == 2 and (is_in_block(name) or is_embedding(name) or is_head(name))
    if not (is_stack or is_matrix) or _BESIDE_CONV1D.search(name):
        return []
    width = math.gcd(*shape) if _CONV1D.search(name) else shape[-1]
    groups: list[Any] = [group for group in _GROUPS if width % group == 0] or ["channel"]
    formats = [Int(8, "channel")]
    if not is_embedding(name):
        formats += [Int(bits, groups[0]) for bits in (5, 6)]
        # Transformers drops the zero points of experts.
        kinds = [True] if is_stack else [True, False]
        formats += [Int(*each) for each in itertools.product((2, 3, 4), groups, kinds)]
    adapted = [adapt(format, model_dtype) for format in formats]
    return sorted(adapted, key=lambda format: tensor_bytes(name, shape, format, model_dtype))


def tensor_bytes(name: str, shape: tuple[int, ...], format: Format | None, model_dtype: str) -> int:
    """The bytes of a tensor's codes and scales, or with no format, of its floats."""
    if format is None:
        return math.prod(shape) * jnp.dtype(model_dtype).itemsize
    transposed = bool(_CONV1D.search(name))
    matrix = LayerShape(shape[-2:], format, 0 if transposed else 1)
    key = name if len(shape) == 2 else f"{name}.weight"
    widens_scales = (transposed or len(shape) > 2) and model_dtype == "float32"
    tensors = planned_tensors(key, matrix, storage_of(key, matrix), widens_scales)
    return math.prod(shape[:-2]) * sum(tensor.nbytes for tensor in tensors.values())


def alike(names: Collection[str]) -> list[list[str]]:
    """The sets of weights that must have one format: fused layers, experts, Conv1D layers."""
    stacks = [name for name in names if re.search(r"\.experts\.\w+$", name)]
    transposed = [name for name in names if _CONV1D.search(name)]
    return fused_sets(names) + [each for each in (stacks, transposed) if len(each) > 1]


def file_bytes(
    layers: Mapping[str, Layer],
    shapes: Mapping[str, _Tensor],
    config: Mapping[str, Any],
    tokenizer: object = None,
    origin: Origin = UNKNOWN,
) -> int:
    """An upper bound on the bytes of the safetensors files, a few bytes a tensor too high.

    `shapes` has every tensor that is written, so a tied head is left out.
    """
    tensors = {
        name: Planned(tensor.shape, jnp.dtype(tensor.dtype).itemsize)
        for name, tensor in shapes.items()
        if name not in layers
    }
    if layers:
        tensors |= _quantized_tensors(Plan.of(layers, shapes, config, origin))
    data = sum(tensor.nbytes for tensor in tensors.values())
    offsets = 2 * len(str(data))
    entries = sum(
        _ENTRY + len(name.encode()) + len(",".join(map(str, tensor.shape))) + offsets
        for name, tensor in tensors.items()
    )
    # Any two neighbouring shards hold more than one shard may.
    files = 1 + 2 * data // shards.SHARD_BYTES
    return data + entries + files * _HEADER


def _quantized_tensors(plan: Plan) -> dict[str, Planned]:
    one_float = Planned((1,), 4)
    tensors = dict.fromkeys(plan.origin.activations.cache_scales, one_float)
    for name, layer in plan.layers.items():
        own = planned_tensors(name, layer, plan.storages[name], plan.widens_scales(name))
        tensors |= own | plan.for_head(name, own)
        if scale_name := plan.input_scale_name(name):
            tensors[scale_name] = one_float
    return tensors
