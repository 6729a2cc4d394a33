"""Codes of any width in whole words."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays.backends import choice
from roundel.arrays.backends.cpu import LANES, fence, suits_cpu_loops

_WORDS = {8: jnp.uint8, 16: jnp.uint16, 32: jnp.uint32}


def pack(codes: Array, bits: int) -> Array:
    """Store uint32 codes with less than one byte of waste in all.

    Codes of 8, 16 or 32 bits keep their shape. Others become little-endian bit streams in uint8,
    one for the fewest trailing axes that fill whole bytes; the leading axes stay as they are.
    """
    if bits in _WORDS:
        return codes.astype(_WORDS[bits])
    if _suits_a_kernel(codes.shape, bits):
        from roundel.arrays.backends.tpu import marks, running

        return running.marked(marks.Pack.of_codes(codes.shape, bits, _pack), codes)
    return _pack(codes, bits, codes.shape)


def unpack(packed: Array, bits: int, shape: tuple[int, ...]) -> Array:
    """The inverse of `pack`, for codes of this `shape`."""
    if bits in _WORDS:
        return packed.astype(jnp.uint32)
    if _suits_a_kernel(shape, bits):
        from roundel.arrays.backends.tpu import marks, running

        return running.marked(marks.Unpack.of_codes(shape, bits, _unpack), packed)
    return _unpack(packed, bits, shape)


def _suits_a_kernel(shape: tuple[int, ...], bits: int) -> bool:
    """A TPU's kernel packs rows that fill whole bytes."""
    return choice.current() == "recording" and bool(shape) and shape[-1] * bits % 8 == 0


def _pack(codes: Array, bits: int, shape: tuple[int, ...]) -> Array:
    leading, length = _rows(shape, bits)
    if suits_cpu_loops(codes) and length != codes.shape[-1]:
        # In a loop that runs on across rows, a CPU would round one value at a time.
        narrow = codes.astype(_WORDS[min(width for width in _WORDS if width > bits)])
        codes = fence(fence(narrow))
    per_group, group_bytes = _group(codes, bits, length)
    groups = -(-length // per_group)
    padding = [(0, 0)] * len(leading) + [(0, groups * per_group - length)]
    grouped = jnp.pad(codes.reshape(*leading, length), padding).reshape(*leading, groups, per_group)
    stream = _regroup(grouped, bits, 8).astype(jnp.uint8).reshape(*leading, groups * group_bytes)
    return stream[..., : packed_shape(codes.shape, bits)[-1]]


def _unpack(packed: Array, bits: int, shape: tuple[int, ...]) -> Array:
    leading, length = _rows(shape, bits)
    per_group, group_bytes = _group(packed, bits, length)
    groups = -(-length // per_group)
    padding = [(0, 0)] * len(leading) + [(0, groups * group_bytes - packed.shape[-1])]
    grouped = jnp.pad(packed, padding).reshape(*leading, groups, group_bytes)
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


def _group(x: Array, bits: int, length: int) -> tuple[int, int]:
    """A number of codes that fill whole bytes, and those bytes. Any gives the same stream."""
    codes = LANES if suits_cpu_loops(x) and length % LANES == 0 else math.lcm(bits, 8) // bits
    return codes, codes * bits // 8


def _regroup(fields: Array, old: int, new: int) -> Array:
    """Read the last axis as one stream of `old`-bit fields, and cut it in `new`-bit fields.

    It goes through 32-bit words, since stacking the new fields would cost a branch for each.
    """
    span, last = fields.shape[-1] * old, fields.ndim - 1
    pieces = jnp.zeros((*fields.shape[:-1], span // new), jnp.uint32)
    old_starts, new_starts = (
        lax.broadcasted_iota(jnp.int32, (*[1] * last, span // width), last) * width
        for width in (old, new)
    )
    for start in range(0, span, 32):
        # The fields share no bits, so adding is an OR, and one that a CPU can do across devices.
        word = lax.reduce_sum(_shifted(fields.astype(jnp.uint32), old_starts - start), (last,))
        pieces |= _shifted(word[..., None], start - new_starts)
    return pieces & jnp.uint32(2**new - 1)


def _shifted(words: Array, left: Array) -> Array:
    """To the right where `left` is negative. By 32 places or more, nothing is left."""
    up, down = (jnp.maximum(places, 0).astype(jnp.uint32) for places in (left, -left))
    return words << up >> down
