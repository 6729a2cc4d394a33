"""Stacks of experts in safetensors checkpoints, which store each expert's matrices apart."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from roundel.arrays.blocking import Axis, Blocking
from roundel.arrays.qarray import QArray, encode
from roundel.export.layers import USE_DEQUANTIZED, WARNING, Layer
from roundel.export.layout import Cut, Layout
from roundel.formats.base import Format


class _Matrix(NamedTuple):
    """One expert's part of a stack that is yet to be quantized."""

    shape: tuple[int, ...]
    format: Format
    axis: Axis


def as_stored(name: str, tensor: np.ndarray, layout: Layout) -> dict[str, np.ndarray]:
    """A tensor of floats as the source stores it: whole, or one expert's matrix at a time."""
    if name not in layout.stored_apart:
        return {name: tensor.swapaxes(1, 2) if name in layout.transposed else tensor}
    return {key: tensor[cut] for key, cut in layout.experts[name].items()}


def to_pack(
    name: str, tensor: np.ndarray | QArray, layout: Layout
) -> dict[str, np.ndarray | QArray]:
    """A quantized stack as its experts' matrices, and any other tensor as it is.

    A stack of floats stays whole, since transformers takes every expert that a compressed-tensors
    checkpoint stores apart for a packed one.
    """
    if name not in layout.experts or not isinstance(tensor, QArray):
        return {name: tensor}
    on_host = jax.tree.map(np.asarray, tensor)
    return {key: _matrix_of(on_host, cut) for key, cut in layout.experts[name].items()}


def layers_to_pack(
    layers: Mapping[str, Layer], layout: Layout
) -> tuple[dict[str, Layer], list[str]]:
    """The layers as `to_pack` will cut them up, and warnings. Refuses what no runtime loads."""
    stacks = {name: layer for name, layer in layers.items() if name in layout.experts}
    matrices = {name: layer for name, layer in layers.items() if name not in stacks}
    if not stacks:
        return matrices, []
    first, format = next((name, stack.format) for name, stack in stacks.items())
    for name, stack in stacks.items():
        if not layout.experts[name]:
            raise ValueError(
                f"Transformers reads {name} only as one tensor of floats, so compressed-tensors "
                f"cannot hold it. Give --rule experts=skip, {USE_DEQUANTIZED}"
            )
        if stack.format != format:
            raise ValueError(
                f"{first} is {format} and {name} is {stack.format}, but transformers unpacks all "
                f"experts alike. Give them one format (some may be skipped), {USE_DEQUANTIZED}"
            )
        for key, cut in layout.experts[name].items():
            matrices[key] = _planned_matrix(name, stack, cut)
    return matrices, _warnings(format)


def retargeted(description: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    """A `quantization_config` that names layers as loaders look them up.

    They match the names of modules, not of tensors. Transformers finds the experts' group by a
    regular expression that has the word "experts".
    """
    matrices = {key.removesuffix(".weight") for cuts in layout.experts.values() for key in cuts}

    def respelled(names: list[str]) -> list[str]:
        others = [layout.module_names.get(name, name) for name in names if name not in matrices]
        blocks = {re.findall(r"\.(\d+)\.", name)[0] for name in matrices.intersection(names)}
        # One pattern serves all these blocks' experts, whatever a loader calls their parent.
        pattern = rf"re:.*\.({'|'.join(sorted(blocks, key=int))})\.[^0-9]*experts\.\d+\..+"
        return list(dict.fromkeys(others)) + [pattern] * bool(blocks)

    groups = {
        key: {**group, "targets": respelled(group["targets"])}
        for key, group in description["config_groups"].items()
    }
    return {**description, "config_groups": groups, "ignore": respelled(description["ignore"])}


def _warnings(format: Format) -> list[str]:
    if getattr(format, "symmetric", True) and not _has_tensor_scale(format):
        return []
    return [
        f"{WARNING}Transformers will not load these experts rightly: it drops their zero points "
        f"and their scales for a whole matrix, which {format} needs. For transformers, use a "
        "symmetric integer format or mxfp4, or the dequantized export."
    ]


def _has_tensor_scale(format: Format) -> bool:
    like = jax.ShapeDtypeStruct((256, 256), np.float32)
    return jax.eval_shape(lambda x: encode(x, format), like).tensor_scale is not None


def _planned_matrix(name: str, stack: Layer, cut: Cut) -> _Matrix:
    axis = _without_experts(stack.axis)
    rows_a_block = Blocking.of(stack.format, stack.shape[1:], axis).sizes[0]
    if cut.rows.start % rows_a_block and getattr(stack.format, "block", None) is not None:
        raise ValueError(
            f"{name} joins matrices of {cut.rows.stop - cut.rows.start} rows, which the blocks of "
            f"{stack.format} would straddle. Use a format with groups in a row, {USE_DEQUANTIZED}"
        )
    if stack.shape[2] * stack.format.bits % 8:
        raise ValueError(
            f"{name} has rows of {stack.shape[2]} values, which fill no whole bytes in "
            f"{stack.format}. Use another number of bits, {USE_DEQUANTIZED}"
        )
    return _Matrix((cut.rows.stop - cut.rows.start, stack.shape[2]), stack.format, axis)


def _without_experts(axis: Axis) -> Axis:
    return jax.tree.map(lambda a: a if a < 0 else a - 1, axis)


def _matrix_of(stack: QArray, cut: Cut) -> QArray:
    """The same codes and scales, so the matrix decodes to exactly its part of the stack."""
    _, rows, columns = stack.shape
    is_one_item = len(stack.item_shape) == 3
    axis = _without_experts(stack.axis) if is_one_item else stack.axis
    shape = (cut.rows.stop - cut.rows.start, columns)
    rows_a_block = Blocking.of(stack.format, (rows, columns), axis).sizes[0]
    blocks = slice(cut.rows.start // rows_a_block, -(-cut.rows.stop // rows_a_block))

    def of_expert(part: np.ndarray) -> np.ndarray:
        return part if is_one_item else part[cut.expert]

    def of_blocks(part: np.ndarray) -> np.ndarray:
        # With one scale for the whole stack, the experts' axis has a length of one.
        return part[cut.expert % len(part), blocks]

    return dataclasses.replace(
        stack,
        codes=stack.codes[cut],
        scale=jax.tree.map(of_blocks, stack.scale),
        zero_point=jax.tree.map(of_blocks, stack.zero_point),
        tensor_scale=jax.tree.map(of_expert, stack.tensor_scale),
        is_nan=jax.tree.map(of_expert, stack.is_nan),
        item_shape=shape,
        axis=axis,
    )
