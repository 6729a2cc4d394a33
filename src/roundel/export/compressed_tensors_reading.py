"""A compressed-tensors checkpoint's layers as `QArray`s, with their codes and scales unchanged."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array

from roundel.arrays import packing
from roundel.arrays.blocking import Blocking
from roundel.arrays.qarray import QArray
from roundel.arrays.scales import Scales
from roundel.formats.scaled import MX, NVFP4, Block, Int, Scaled, ScaledFormat
from roundel.formats.scalings.floating import SCALE_DTYPES

_PARTS = ("", "_packed", "_scale", "_shape", "_zero_point", "_global_scale", "_g_idx")
"""What follows a quantized weight's name in the names of its tensors."""


class _Weights(pydantic.BaseModel):
    """How a config group stores its weights."""

    num_bits: int = pydantic.Field(8, ge=2, le=8)
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"]
    group_size: int | None = None
    block_structure: tuple[pydantic.PositiveInt, pydantic.PositiveInt] | None = None


class _Group(pydantic.BaseModel):
    weights: _Weights | None = None


class _Description(pydantic.BaseModel):
    quant_method: Literal["compressed-tensors"]
    config_groups: dict[str, _Group]
    sparsity_config: dict[str, object] | None = pydantic.Field(None, max_length=0)
    transform_config: dict[str, object] | None = pydantic.Field(None, max_length=0)


class _Reading(NamedTuple):
    """One way to read a layer's tensors."""

    format: ScaledFormat
    axis: int
    shape: tuple[int, int]


def read(
    tensors: Mapping[str, np.ndarray], description: object, tensor_scales: Sequence[float] = ()
) -> dict[str, np.ndarray | QArray]:
    """Join each quantized layer's tensors into a `QArray` on the host. Others stay as they are.

    Args:
      tensors: all that the checkpoint's safetensors files hold.
      description: the `quantization_config` of its `config.json`.
      tensor_scales: what `ambiguous_scales` gave for its weights, if that is known.
    """
    groups, rest = _groups(description), dict(tensors)
    known = {np.float32(1) / scale: scale for scale in np.array(tensor_scales, np.float32)}
    layers: dict[str, QArray] = {}
    for name in [key.removesuffix("_scale") for key in tensors if key.endswith("weight_scale")]:
        parts = {part: rest.pop(name + part) for part in _PARTS if name + part in rest}
        layers[name] = jax.device_get(_layer(name, parts, groups, known))
    if lone := [key for key in rest if key.endswith("weight_packed")]:
        raise ValueError(f"{lone[0]} has no scales.")
    return {**rest, **layers}


def ambiguous_scales(weights: Iterable[QArray]) -> list[float]:
    """NVFP4's tensor scales that the file, which holds reciprocals, gives back a last bit off."""
    parts = (weight.tensor_scale for weight in weights)
    scales = [scale for part in parts if part is not None for scale in np.ravel(part)]
    return sorted({float(x) for x in scales if np.float32(1) / (np.float32(1) / x) != x})


def _groups(description: object) -> list[_Weights]:
    try:
        groups = _Description.model_validate(description).config_groups.values()
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, ("quantization_config", *first["loc"])))
        raise ValueError(f"Its {place} is not supported: {first['msg']}.") from None
    return [group.weights for group in groups if group.weights]


def _layer(
    name: str,
    parts: dict[str, np.ndarray],
    groups: list[_Weights],
    known: Mapping[np.float32, np.float32],
) -> QArray:
    if "_g_idx" in parts:
        raise ValueError(f"{name} has its inputs reordered (actorder), which no format here has.")
    # A group's targets are patterns over a model's modules. The tensors tell as much by themselves.
    readings = [each for group in groups for each in _readings(group, parts)]
    if not readings:
        found = ", ".join(f"weight{key} is {x.dtype}{list(x.shape)}" for key, x in parts.items())
        raise ValueError(f"{name} fits no group of its quantization_config: {found}.")
    if len({reading.format.bits for reading in readings}) > 1:
        raise ValueError(f"{name} is too narrow for its size to tell how many bits it has.")
    format, axis, shape = readings[0]
    scale = parts["_scale"].reshape(Blocking.of(format, shape, axis).counts)
    zero_point = tensor = None
    if format.scaling.has_zero_point:
        zero_point = parts["_zero_point"]
        if zero_point.dtype == np.int32:  # They are packed along the outputs.
            zero_point = np.asarray(_from_words(zero_point.T, format.bits, len(scale))).T
        zero_point = zero_point.reshape(scale.shape)
    if isinstance(format, NVFP4):
        scale, tensor = scale.view(np.uint8), _reciprocal(parts["_global_scale"], known)
    stored = parts["_packed"] if "_packed" in parts else parts[""].view(np.uint8)
    scales = Scales(scale, zero_point, tensor)  # type: ignore[arg-type]
    return _assembled(stored, scales, format, axis, shape)


def _readings(group: _Weights, parts: dict[str, np.ndarray]) -> Iterator[_Reading]:
    """The layer as this group would have it, if its tensors have the dtypes and shapes for that."""
    shape, scale = _shape(group, parts), parts["_scale"]
    if shape is None or group.symmetric == ("_zero_point" in parts):
        return
    block, axis = _block(group, shape)
    format = _format(group, block, scale.dtype.name)
    if format is None or isinstance(format, NVFP4) != (
        np.size(parts.get("_global_scale", ())) == 1
    ):
        return
    counts = Blocking.of(format, shape, axis).counts
    zero_shapes = [counts, (-(-counts[0] * format.bits // 32), counts[1])]
    fits = scale.shape == counts or (block is None and scale.size == 1)
    if fits and (group.symmetric or parts["_zero_point"].shape in zero_shapes):
        yield _Reading(format, axis, shape)


def _shape(group: _Weights, parts: dict[str, np.ndarray]) -> tuple[int, int] | None:
    """That of the weight, unless its codes are not stored as the group's are."""
    stored = parts.get("_packed", parts.get(""))
    if stored is None or stored.ndim != 2:
        return None
    rows, width = stored.shape
    match group.type, group.num_bits, stored.dtype.name:
        case "int", bits, "int32" if np.shape(parts.get("_shape", ())) == (2,):
            columns = int(parts["_shape"][1])
            fits = (rows, width) == (parts["_shape"][0], -(-columns * bits // 32))
            return (rows, columns) if fits else None
        case "float", 4, "uint8" if "_packed" in parts:
            return rows, 2 * width
        case ("int", 8, "int8") | ("float", 8, "float8_e4m3fn") if "_packed" not in parts:
            return rows, width
    return None


def _block(group: _Weights, shape: tuple[int, int]) -> tuple[Block, int]:
    """What shares a scale, and the axis along which it lies."""
    if group.strategy == "tensor":
        return None, -1
    if group.strategy == "block" and group.block_structure:
        height, width = group.block_structure
        if width > 1:
            return (height, width), -1
        # GPT-2's weights are [in, out], so a group is a part of a column.
        return "channel" if height > shape[0] else height, 0
    return group.group_size if (group.group_size or 0) > 0 else "channel", -1


def _format(group: _Weights, block: Block, scale_dtype: str) -> ScaledFormat | None:
    match group.type, group.num_bits, scale_dtype:
        case "int", bits, dtype if dtype in SCALE_DTYPES:
            return Int(bits, block, group.symmetric, scale_dtype=dtype)
        case "float", 8, dtype if dtype in SCALE_DTYPES and group.symmetric:
            return Scaled("fp8_e4m3", block, dtype)
        case "float", 4 | 8 as bits, "uint8" if group.symmetric:
            return MX("fp4_e2m1" if bits == 4 else "fp8_e4m3", block)
        case "float", 4, "float8_e4m3fn" if group.symmetric:
            return NVFP4(block)
    return None


def _reciprocal(stored: np.ndarray, known: Mapping[np.float32, np.float32]) -> np.float32:
    divisor = np.float32(stored.item())
    if not 0 < divisor < np.inf:
        raise ValueError(f"A weight_global_scale is {divisor}.")
    return known.get(divisor, np.float32(1) / divisor)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _assembled(
    stored: Array, scales: Scales, format: ScaledFormat, axis: int, shape: tuple[int, int]
) -> QArray:
    if stored.dtype == jnp.int32:
        elements = _from_words(stored, format.bits, shape[1]).astype(jnp.float32)
    else:  # Bytes, or pairs of FP4 codes with the first in the low half, as in a QArray.
        elements = format.element.from_codes(packing.unpack(stored, format.bits, shape))
    return QArray.from_elements(elements, scales, format, axis, jnp.float32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _from_words(words: Array, bits: int, length: int) -> Array:
    """Rows of int32 words that hold offsets from the lowest code, as signed codes."""
    stream = jax.lax.bitcast_convert_type(words, jnp.uint8).reshape(len(words), -1)
    padded = length + -length % 32
    stream = jnp.pad(stream, [(0, 0), (0, padded * bits // 8 - stream.shape[1])])
    offsets = packing.unpack(stream, bits, (len(words), padded))[:, :length]
    return (offsets.astype(jnp.int32) - 2 ** (bits - 1)).astype(jnp.int8)
