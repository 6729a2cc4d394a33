"""GGUF's quantized types: their formats, and a `QArray` as their bytes and back, bit for bit."""

import functools
from typing import Literal, NamedTuple, TypeAlias

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Type
from jax.typing import DTypeLike
from jaxtyping import Array

from roundel.arrays import packing
from roundel.arrays.qarray import QArray
from roundel.export.layers import USE_DEQUANTIZED, Layer, is_mxfp4
from roundel.formats.base import Format
from roundel.formats.names import parse_format
from roundel.formats.scaled import Int, ScaledFormat
from roundel.formats.scalings.k_quants import Fields, KQuantScaling

_Field: TypeAlias = Literal["units", "counts", "codes"]
"""The bytes of a block's float scales, its runs' scales and then their minima, or its codes."""


class _Plane(NamedTuple):
    """`width` bits of each entry of a field, from bit `low` up.

    `lanes` neighbouring entries go to as many neighbouring bytes, and the next `lanes` to the next
    higher bits of the same bytes.
    """

    field: _Field
    width: int = 8
    lanes: int = 1
    low: int = 0


_UNITS = _Plane("units")
_NIBBLES = _Plane("codes", 4, 16)
_FIVE_BITS = _UNITS, _Plane("codes", 1, 1, low=4), _NIBBLES
_LAYOUTS: dict[Type, tuple[_Plane, ...]] = {
    Type.Q2_K: (_Plane("counts", 4, 16), _Plane("codes", 2, 32), _UNITS),
    Type.Q3_K: (
        *(_Plane("codes", 1, 32, low=2), _Plane("codes", 2, 32)),
        *(_Plane("counts", 4, 8), _Plane("counts", 2, 4, low=4), _UNITS),
    ),
    Type.Q4_K: (_UNITS, _Plane("counts"), _Plane("codes", 4, 32)),
    Type.Q5_K: (_UNITS, _Plane("counts"), _Plane("codes", 1, 32, low=4), _Plane("codes", 4, 32)),
    Type.Q6_K: (_Plane("codes", 4, 64), _Plane("codes", 2, 32, low=4), _Plane("counts"), _UNITS),
    Type.IQ4_XS: (_UNITS, _Plane("counts", 2, 1, low=4), _Plane("counts", 4, 1), _NIBBLES),
    Type.IQ4_NL: (_UNITS, _NIBBLES),
    Type.Q4_0: (_UNITS, _NIBBLES),
    Type.Q4_1: (_UNITS, _NIBBLES),
    Type.Q5_0: _FIVE_BITS,
    Type.Q5_1: _FIVE_BITS,
    Type.Q8_0: (_UNITS, _Plane("codes")),
    Type.MXFP4: (_UNITS, _NIBBLES),
}
# Below 8 bits, GGUF counts a signed integer up from its lowest value. That flips its top bit.
_TOP_BITS: dict[Type, dict[_Field, int]] = {
    Type.Q3_K: {"codes": 4, "counts": 32},
    Type.Q6_K: {"codes": 32},
    Type.IQ4_XS: {"counts": 32},
    Type.Q4_0: {"codes": 8},
    Type.Q5_0: {"codes": 16},
}
_FOLDED_COUNTS = (Type.Q4_K, Type.Q5_K)

FORMATS: dict[Type, ScaledFormat] = {kind: parse_format(kind.name) for kind in _LAYOUTS}  # type: ignore[misc]
"""The format that each type is read as."""
_WITH_ZERO_POINT = Int(4, 32, symmetric=False)
_TYPES: dict[Format, Type] = {
    **{format: kind for kind, format in FORMATS.items()},
    **{Int(bits, 32, full_range=False): Type[f"Q{bits}_0"] for bits in (4, 5, 8)},
    _WITH_ZERO_POINT: Type.Q4_1,
}


def type_of(format: Format) -> Type | None:
    """The GGUF type that holds a format, if any does.

    Args:
      format: any format.
    """
    return Type.MXFP4 if is_mxfp4(format) else _TYPES.get(format)


def format_of(kind: Type) -> ScaledFormat | None:
    """The format that a GGUF type is read as. Floats and most of the IQ types have none.

    Args:
      kind: any GGUF type.
    """
    return FORMATS.get(kind)


def required_type(name: str, format: Format) -> Type:
    """`type_of`, with a ValueError for a format that has none.

    Args:
      name: the tensor's, for the message.
      format: any format.
    """
    kind = type_of(format)
    if kind is None:
        raise ValueError(
            f"GGUF cannot hold {name} in {format}. Use int4-g32 (Q4_0), int5-g32 (Q5_0), int8-g32 "
            f"(Q8_0), q4_1, q5_1, q2_k to q6_k, iq4_nl, iq4_xs or mxfp4, {USE_DEQUANTIZED}"
        )
    return kind


def checked_type(name: str, layer: Layer) -> Type:
    """A layer's type, with a ValueError unless its rows are whole blocks of one.

    Args:
      name: the layer's, for the message.
      layer: a matrix or a stack of them, quantized or yet to be.
    """
    kind, shape, axes = required_type(name, layer.format), layer.shape, np.ravel(layer.axis)
    if len(shape) not in (2, 3) or len(axes) != 1:
        raise ValueError(
            f"{name} has shape {shape} and axis={layer.axis}, so it is not a matrix with "
            f"groups along one axis. Skip it with a rule, {USE_DEQUANTIZED}"
        )
    # An array that `vmap` stacked counts its axis within one matrix.
    if axes[0] not in (-1, len(getattr(layer, "item_shape", shape)) - 1):
        raise ValueError(f"{name} has groups along its outputs. Quantize it with axis=-1.")
    if shape[-1] % layer.format.block:
        raise ValueError(
            f"{name} has {shape[-1]} inputs, which groups of {layer.format.block} ({layer.format}) "
            f"do not divide. Use a group that does, skip the layer with a rule, {USE_DEQUANTIZED}"
        )
    return kind


def to_blocks(name: str, array: QArray) -> np.ndarray:
    """A tensor's bytes in GGUF: uint8, with each row of values as a row of blocks.

    Args:
      name: the tensor's, for errors.
      array: a matrix or a stack of them, with groups along the last axis.
    """
    kind = checked_type(name, array)
    codes, units, counts, is_finite = jax.device_get(_taken_apart(array))
    if not is_finite:
        raise ValueError(f"{name} holds a NaN or an infinity. Check the source model's weights.")
    if array.format == _WITH_ZERO_POINT:
        codes, units = codes ^ 8, _with_minimum(name, units, np.asarray(array.zero_point))
    fields = {"codes": codes, "units": np.ascontiguousarray(units).view(np.uint8), "counts": counts}
    for field, bit in _TOP_BITS.get(kind, {}).items():
        fields[field] = fields[field] ^ bit
    if kind in _FOLDED_COUNTS:
        fields["counts"] = _folded(counts)
    planes = [_packed(fields[plane.field], plane) for plane in _LAYOUTS[kind]]
    return np.concatenate(planes, -1).reshape(*array.shape[:-1], -1)


def from_blocks(data: np.ndarray, kind: Type, dtype: DTypeLike = "float32") -> QArray:
    """The inverse of `to_blocks`.

    Args:
      data: uint8, with a row of whole blocks along the last axis, as `gguf.GGUFReader` gives it.
      kind: the tensor's type, one of `FORMATS`.
      dtype: what the result decodes to.
    """
    if kind not in FORMATS:
        known = ", ".join(each.name for each in FORMATS)
        raise ValueError(f"roundel has no format for GGUF's type {kind.name}. It reads {known}.")
    format, (length, size) = FORMATS[kind], gguf.GGML_QUANT_SIZES[kind]
    if data.dtype != np.uint8 or not data.ndim or not data.size or data.shape[-1] % size:
        raise ValueError(
            f"{kind.name} takes rows of whole blocks of {size} bytes, as uint8, "
            f"not {data.dtype}{list(data.shape)}."
        )
    shape = gguf.quant_shape_from_byte_shape(data.shape, kind)
    blocks = np.asarray(data).reshape(*shape[:-1], -1, size)
    fields = _read_fields(blocks, kind, length)
    array = _put_together(fields, format, shape, np.dtype(dtype))
    if not _is_finite(array):
        raise ValueError(f"A scale of this {kind.name} tensor is a NaN or an infinity.")
    return array


def _read_fields(blocks: np.ndarray, kind: Type, length: int) -> dict[_Field, np.ndarray]:
    scaling = FORMATS[kind].scaling
    kinds = 1 + scaling.has_offset
    lengths = {"codes": length, "units": 1 if kind == Type.MXFP4 else 2 * kinds}
    if isinstance(scaling, KQuantScaling):
        lengths["counts"] = 12 if kind in _FOLDED_COUNTS else kinds * length // scaling.run
    fields: dict[_Field, np.ndarray] = {}
    for plane in _LAYOUTS[kind]:
        own, blocks = np.split(blocks, [lengths[plane.field] * plane.width // 8], -1)
        fields[plane.field] = fields.get(plane.field, 0) | _unpacked(own, plane)
    if kind in _FOLDED_COUNTS:
        fields["counts"] = _unfolded(fields["counts"])
    for field, bit in _TOP_BITS.get(kind, {}).items():
        fields[field] ^= bit
    if kind != Type.MXFP4:
        fields["units"] = fields["units"].view(np.float16)
    return fields


@jax.jit
def _taken_apart(array: QArray) -> tuple[Array, Array, Array | None, Array]:
    """For each block, a row of codes, one of float scales and one of counts; and `_is_finite`."""
    format, scale = array.format, array.scale
    assert isinstance(format, ScaledFormat) and scale is not None
    blocks = (*array.shape[:-1], array.shape[-1] // format.block)
    codes = packing.unpack(array.codes, format.bits, array.shape).astype(jnp.uint8)
    codes, counts = codes.reshape(*blocks, -1), None
    if isinstance(format.scaling, KQuantScaling):
        scale, counts = format.scaling.unpacked(scale)
        counts = counts.reshape(*blocks, -1).astype(jnp.uint8)
    return codes, scale.reshape(*blocks, -1), counts, _is_finite(array)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _put_together(
    fields: dict[_Field, Array], format: ScaledFormat, shape: tuple[int, ...], dtype: np.dtype
) -> QArray:
    codes = packing.pack(fields["codes"].reshape(shape).astype(jnp.uint32), format.bits)
    scaling, units = format.scaling, fields["units"]
    if isinstance(scaling, KQuantScaling):
        counts = fields["counts"].reshape(*units.shape, -1).astype(jnp.int32)
        scale = scaling.packed(Fields(units, counts))
    else:
        scale = units.reshape(*units.shape[:-1], *scaling.entry_shape)
    return QArray(codes, scale, None, None, None, format, shape, dtype, -1)


@jax.jit
def _is_finite(array: QArray) -> Array:
    format, scale = array.format, array.scale
    assert isinstance(format, ScaledFormat) and scale is not None
    if isinstance(format.scaling, KQuantScaling):
        scale = format.scaling.unpacked(scale).units
    # MXFP4's scales are exponents, and the others are floats.
    return jnp.isfinite(format.scaling.values(scale) if is_mxfp4(format) else scale).all()


def _with_minimum(name: str, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    """Q4_1's (d, m) for a grid with a zero point. Its lowest value is rounded to float16."""
    lowest = scale.astype(np.float32) * (-8 - zero_point[..., None])
    if np.abs(lowest).max() > np.finfo(np.float16).max:
        raise ValueError(f"{name} has values beyond float16's range. Use int4-g32 for it.")
    return np.concatenate([scale, lowest.astype(np.float16)], -1)


def _shifts(plane: _Plane) -> np.ndarray:
    return np.arange(0, 8, plane.width, dtype=np.uint8)[:, None]


def _packed(entries: np.ndarray, plane: _Plane) -> np.ndarray:
    blocks, bits = entries.shape[:-1], entries >> plane.low & (2**plane.width - 1)
    slices = bits.reshape(*blocks, -1, 8 // plane.width, plane.lanes)
    return np.bitwise_or.reduce(slices << _shifts(plane), -2).reshape(*blocks, -1)


def _unpacked(data: np.ndarray, plane: _Plane) -> np.ndarray:
    blocks = data.shape[:-1]
    slices = data.reshape(*blocks, -1, 1, plane.lanes) >> _shifts(plane)
    return (slices & (2**plane.width - 1)).reshape(*blocks, -1) << plane.low


def _folded(counts: np.ndarray) -> np.ndarray:
    """Eight scales and eight minima of 6 bits, in 12 bytes.

    The first four of each kind have a byte each. The others' top two bits fill those bytes up, and
    their low four bits take the last four bytes.
    """
    scales, late_scales, minima, late_minima = np.split(counts, 4, -1)
    early = scales | late_scales >> 4 << 6, minima | late_minima >> 4 << 6
    return np.concatenate([*early, late_scales & 15 | late_minima << 4], -1)


def _unfolded(data: np.ndarray) -> np.ndarray:
    scales, minima, late = np.split(data, 3, -1)
    late_scales, late_minima = late & 15 | scales >> 6 << 4, late >> 4 | minima >> 6 << 4
    return np.concatenate([scales & 63, late_scales, minima & 63, late_minima], -1)
