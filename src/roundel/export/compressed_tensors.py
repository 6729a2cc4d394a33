"""The compressed-tensors checkpoint, which transformers and vLLM load."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from roundel.arrays.qarray import QArray
from roundel.export import experts
from roundel.export.compressed_layers import NVFP4, WORDS, packing_of, tensors_of
from roundel.export.compressed_plan import Plan
from roundel.export.compressed_sizes import adapt as adapt
from roundel.export.compressed_sizes import alike as alike
from roundel.export.compressed_sizes import candidates as candidates
from roundel.export.compressed_sizes import file_bytes as file_bytes
from roundel.export.compressed_sizes import tensor_bytes as tensor_bytes
from roundel.export.fused import fused_sets, have_one_scale
from roundel.export.layers import (
    UNKNOWN,
    WARNING,
    Layer,
    LayerShape,
    Origin,
    Tensors,
    is_embedding,
    is_head,
    untied,
)
from roundel.export.shards import write_config, write_shards
from roundel.formats.base import Format


def check_format(name: str, format: Format) -> None:
    """Raise a ValueError, with the layer's name, for a format that this export cannot hold."""
    packing_of(name, format)


def check(
    layers: Mapping[str, Layer],
    config: Mapping[str, Any],
    tokenizer: object = None,
    origin: Origin = UNKNOWN,
) -> list[str]:
    """Raise a ValueError for what this export cannot hold. Returns what would load otherwise."""
    plan = Plan.of(layers, origin.tensor_names, config, origin)
    return plan.notes + _on_experts(plan) + _on_fused_layers(plan) + _on_dtypes(plan)


def write(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Tensors,
    tokenizer: object = None,
    origin: Origin = UNKNOWN,
) -> int:
    """Write the weights and `config.json`, and return the bytes of the quantized layers."""
    names, layers, floats = list(untied(config, tensors)), {}, []
    for name in names:
        tensor = tensors[name]
        if isinstance(tensor, QArray):
            layers[name] = LayerShape(tensor.shape, tensor.format, tensor.axis)
        elif tensor.ndim == 2 and name.endswith(".weight"):
            floats.append(name)
    plan, sizes = Plan.of(layers, names, config, origin), list[int]()

    def stored() -> Iterator[dict[str, np.ndarray]]:
        for whole in names:
            for name, tensor in experts.to_pack(whole, tensors[whole], origin.layout).items():
                if isinstance(tensor, QArray):
                    packed = _packed(plan, name, tensor)
                    sizes.extend(x.nbytes for key, x in packed.items() if key != f"{name}_shape")
                    yield packed
                else:
                    yield {name: tensor}
        for name in origin.activations.cache_scales:
            yield {name: np.array([origin.activations.scales[name]], np.float32)}

    write_shards(folder, stored())
    changes: dict[str, Any] = {"dtype": plan.loaded_dtype}
    changes["quantization_config"] = plan.description(floats)
    if not plan.is_tied and any(is_embedding(name) or is_head(name) for name in layers):
        changes["tie_word_embeddings"] = False
    write_config(folder, config, **changes)
    return sum(sizes)


def _packed(plan: Plan, name: str, array: QArray) -> dict[str, np.ndarray]:
    packed = tensors_of(name, array, plan.storages[name], plan.widens_scales(name))
    packed |= plan.for_head(name, packed)
    if scale_name := plan.input_scale_name(name):
        scales = plan.origin.activations.scales
        scale = scales[name if name in scales else plan.stacks[name]]
        packed[scale_name] = np.array([1 / scale], np.float32)  # As for a weight, theirs divides.
    return packed


def _on_dtypes(plan: Plan) -> list[str]:
    notes, loaded = [], plan.loaded_dtype
    if loaded != plan.model_dtype:
        notes.append(
            f"{WARNING}The model is {plan.model_dtype}, but its compressed-tensors checkpoint runs "
            f"in {loaded}, the only dtype that FP4 unpacks to. That can cost more than the format "
            "does: compare roundel eval with and without --dtype float32. An integer format or "
            "the dequantized export avoids it."
        )
    with_float_scales = (name for name, storage in plan.storages.items() if not storage.is_fp4)
    for dtype in sorted({plan.layers[name].format.scale_dtype for name in with_float_scales}):
        if jnp.finfo(dtype).nmant > jnp.finfo(loaded).nmant:
            notes.append(
                f"Loading the compressed-tensors checkpoint rounds {dtype} scales to {loaded}."
            )
    return notes


def _on_experts(plan: Plan) -> list[str]:
    """Transformers unpacks experts in its own way, which knows only some of the packings."""
    storages = {plan.storages[name] for name in plan.stacks}
    if any(x.bits == 8 and x.packing != WORDS and (x.kind == "int" or x.block) for x in storages):
        return [
            f"{WARNING}Transformers will not load these experts, so roundel eval cannot score "
            "them. Of the 8-bit schemes it reads only fp8 and w8a16: give --rule experts=fp8."
        ]
    if any(storage.inputs for storage in storages):
        return ["Transformers, and so roundel eval, leaves the inputs of experts in floats."]
    return []


def _on_fused_layers(plan: Plan) -> list[str]:
    """A note for each kind of layer that vLLM fuses, if the parts differ in any block."""
    notes: dict[str, str] = {}
    for names in fused_sets(dict.fromkeys([*plan.layers, *plan.origin.tensor_names])):
        parent, parts = names[0].rsplit(".", 2)[0], [name.split(".")[-2] for name in names]
        storage, *others = {plan.storages.get(name) for name in names}
        is_nvfp4 = storage is not None and storage.packing == NVFP4
        if others:
            formats = ", ".join(
                f"{part} is {_spelled(plan, name)}" for part, name in zip(parts, names, strict=True)
            )
            notes.setdefault(
                min(parts),
                f"{WARNING}vLLM will not load this checkpoint, though transformers will. It fuses "
                f"{', '.join(parts)} into one layer, and in {parent}, {formats}. For vLLM, give "
                "them one rule.",
            )
        elif is_nvfp4 and not have_one_scale([plan.layers[name] for name in names]):
            notes["scales"] = (
                "vLLM needs one tensor scale for the layers that it fuses, and here each has its "
                "own. For vLLM, quantize the floats with roundel quantize --format nvfp4."
            )
    return list(notes.values())


def _spelled(plan: Plan, name: str) -> str:
    if name not in plan.layers:
        return "skipped"
    inputs = plan.storages[name].inputs
    return f"{plan.layers[name].format}" + (f" with {inputs} inputs" if inputs else "")
