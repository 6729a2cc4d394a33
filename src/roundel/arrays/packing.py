"""Codes of any width in whole words."""

import math

import jax.numpy as jnp
from jaxtyping import Array

_WORDS = {8: jnp.uint8, 16: jnp.uint16, 32: jnp.uint32}


def pack(codes: Array, bits: int) -> Array:
    """Store uint32 codes with less than one byte of waste in all.

    Codes of 8, 16 or 32 bits keep their shape. Others become little-endian bit streams in uint8,
    one for the fewest trailing axes that fill whole bytes; the leading axes stay as they are.
    """
    if bits in _WORDS:
        return codes.astype(_WORDS[bits])
    leading, length = _rows(codes.shape, bits)
    per_group, group_bytes = _group(bits)
    groups = -(-length // per_group)
    padding = [(0, 0)] * len(leading) + [(0, groups * per_group - length)]
    grouped = jnp.pad(codes.reshape(*leading, length), padding).reshape(*leading, groups, per_group)
    stream = _regroup(grouped, bits, 8).astype(jnp.uint8).reshape(*leading, groups * group_bytes)
    return stream[..., : packed_shape(codes.shape, bits)[-1]]


def unpack(packed: Array, bits: int, shape: tuple[int, ...]) -> Array:
    """The inverse of `pack`, for codes of this `shape`."""
    if bits in _WORDS:
        return packed.astype(jnp.uint32)
    leading, length = _rows(shape, bits)
    per_group, group_bytes = _group(bits)
    groups = -(-length // per_group)
    padding = [(0, 0)] * len(leading) + [(0, groups * group_bytes - packed.shape[-1])]
    grouped = jnp.pad(packed, padding).reshape(*leading, groups, group_bytes).astype(jnp.uint32)
    codes = _regroup(grouped, 8, bits).reshape(*leading, groups * per_group)
    return codes[..., :length].reshape(shape)


def packed_shape(shape: tuple[int, ...], bits: int) -> tuple[int, ...]:
    if bits in _WORDS:
        return shape
    leading, length = _rows(shape, bits)
    return (*leading, -(-length * bits // 8))


def _rows(shape: tuple[int, ...], bits: int) -> tuple[tuple[int, ...], int]:
    whole = [start for start in range(len(shape)) if math.prod(shape[start:]) * bits % 8 == 0]
    start = max(whole, default=0)
    return shape[:start], math.prod(shape[start:])


def _group(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and those bytes."""
    span = math.lcm(bits, 8)
    return span // bits, span // 8


def _regroup(fields: Array, old: int, new: int) -> Array:
    """Read the last axis as one stream of `old`-bit fields, and cut it in `new`-bit fields."""
    pieces = []
    for start in range(0, fields.shape[-1] * old, new):
        piece = jnp.zeros_like(fields[..., 0])
        for index in range(start // old, (start + new - 1) // old + 1):
            shift = index * old - start
            piece |= fields[..., index] << shift if shift >= 0 else fields[..., index] >> -shift
        pieces.append(piece & jnp.uint32(2**new - 1))
    return jnp.stack(pieces, axis=-1)
