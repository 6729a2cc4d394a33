"""The copies of an operand that a product's passes multiply."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from roundel.arrays import exact, fusion, grid, noise
from roundel.arrays.backends import cpu
from roundel.arrays.blocking import Axis, Blocking
from roundel.arrays.quantize import FunctionQuantizer, Quantizer
from roundel.arrays.scales import Units, has_outer_scale, split_outer_scale
from roundel.arrays.sharding import Layouts
from roundel.formats.base import Format
from roundel.formats.scaled import ScaledFormat
from roundel.ops.hadamard import random_signs, rotate, rotate_joined
from roundel.ops.slots import Slot
from roundel.ops.stateful import LearnedStep, Memory, StatefulQuantizer

Form: TypeAlias = Literal["values", "factored", "bare"]
"""Which scales a copy keeps apart from its codes: none, the tensor's or a channel's, or all."""
_OPERANDS = ("input", "weight", "cotangent", "later-weight", "later-cotangent", "later-input")


class Use(NamedTuple):
    """What one pass does to one operand."""

    quantizer: Quantizer | None
    """With its axis placed."""
    hadamard: int
    runs: tuple[int, ...]
    stream: int
    """Its number among the product's streams of noise."""
    form: Form = "values"
    fresh_signs: bool = False
    joins_runs: bool = False

    def rotated(self, x: Array, keys: Array | None) -> Array:
        if not (self.hadamard and self.runs):
            return x
        signs = None
        if self.fresh_signs:  # Both operands of a pass draw the same ones.
            signs = random_signs(pass_key(keys, self.stream // 2, 0), self.hadamard)
        return (rotate_joined if self.joins_runs else rotate)(x, self.runs, self.hadamard, signs)

    def key(self, keys: Array | None) -> Array | None:
        return None if keys is None else cpu.row(keys, self.stream)

    @property
    def memory_name(self) -> str:
        assert isinstance(self.quantizer, StatefulQuantizer)
        return f"{_OPERANDS[self.stream]}:{self.quantizer.name}"

    def memory(self, slot: Slot) -> Memory | None:
        has_state = isinstance(self.quantizer, StatefulQuantizer)
        return slot.memories.get(self.memory_name) if has_state else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Copy:
    """The values `codes * (block_scale * scale)`. Codes are bfloat16 wherever that is exact."""

    codes: Array
    scale: Array | None = None
    """For the tensor or each channel, in a shape that broadcasts against the codes."""
    block_scale: Array | None = None
    """For each code. Only a bare copy has one."""
    format: Format | None = dataclasses.field(default=None, metadata={"static": True})
    """None for an operand in float, or one that a function rounded."""
    axis: Axis = dataclasses.field(default=-1, metadata={"static": True})
    """Where the format's blocks lie."""

    @property
    def values(self) -> Array:
        scales = [scale for scale in (self.block_scale, self.scale) if scale is not None]
        if not scales:
            return self.codes
        return self.codes.astype(jnp.float32) * functools.reduce(jnp.multiply, scales)


class Made(NamedTuple):
    """A copy, and what the slot is to learn of its making."""

    copy: Copy
    observed: dict[str, Array]
    """By a quantizer with state, under its memory's name."""
    watched: Array | None


def stream_keys(key: Array | None) -> Array | None:
    """A key for each operand of each of a product's three passes."""
    return None if key is None else noise.folds(key, 6)


def pass_key(keys: Array | None, stage: int, purpose: int) -> Array:
    """A key that belongs to a whole pass: purpose 0 for its signs, and 1 for its sums."""
    assert keys is not None
    return noise.fold(cpu.row(keys, 2 * stage), 2**20 + purpose)


def times_scales(result: Array, scales: Sequence[Array]) -> Array:
    """A product of codes, times what scales its operands have for the tensor or for channels."""
    if [scale.size for scale in scales] == [1, 1]:
        # The smaller first, or a large one could overflow on the way. For channels, choosing
        # at each entry would cost more than the rest of the rounding.
        first, second = scales
        in_order = jnp.abs(first) < jnp.abs(second)
        scales = [jnp.where(in_order, first, second), jnp.where(in_order, second, first)]
    return functools.reduce(jnp.multiply, scales, result)


def can_be_narrow(quantizer: Quantizer) -> bool:
    return quantizer.grid_format.exact_in_bfloat16 or has_outer_scale(quantizer.grid_format)


def copies(
    x: Array, uses: Sequence[Use | None], keys: Array | None, layouts: Layouts, slot: Slot
) -> list[Any]:
    """A `Made` for each use, or None for None. Those that round share their reading of `x`."""
    rounding = tuple(use for use in uses if use and use.quantizer)
    rounded = iter(_rounded(rounding, layouts, x, keys, slot) if rounding else ())

    def made(use: Use) -> Made:
        copy, saturated = next(rounded) if use.quantizer else (Copy(use.rotated(x, keys)), None)
        observed, watched = {}, None
        if isinstance(use.quantizer, StatefulQuantizer):
            observed[use.memory_name] = use.quantizer.observe(use.rotated(x, keys))
        if slot.watcher:
            given = use.rotated(x, keys) if use.quantizer else copy.codes
            values = copy.values if use.quantizer else None
            watched = slot.watcher.operand(*lax.stop_gradient((given, values, saturated)))
        return Made(copy, observed, watched)

    return [use and made(use) for use in uses]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def masked(use: Use, x: Array, keys: Array | None, slot: Slot) -> Array:
    """`x` itself, with the derivative of its rounding: none where that clipped, and some by a
    learned step. Under a Hadamard transform, the mask lies between it and its inverse."""
    return x


@masked.defjvp
def _mask_tangent(use: Use, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, keys, slot), (tangent, _, slot_tangent) = primals, tangents
    assert use.quantizer is not None
    rotated, memory = use.rotated(x, keys), use.memory(slot)
    saturated = use.quantizer.snap(rotated, use.key(keys), memory)[0].saturated
    tangent = jnp.where(saturated, 0, use.rotated(tangent, keys).astype(jnp.float32))
    if isinstance(use.quantizer, LearnedStep):
        of_step = slot_tangent.memories[use.memory_name].scale
        tangent += use.quantizer.slope(rotated, slot.memories[use.memory_name]) * of_step
    if use.hadamard and use.runs:
        inverse = jax.linear_transpose(lambda x: use.rotated(x, keys), x.astype(jnp.float32))
        (tangent,) = inverse(tangent)
    return masked(use, *primals), tangent.astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _straight_through(
    uses: tuple[Use, ...], layouts: Layouts, x: Array, keys: Array | None, slot: Slot
) -> list[tuple[Copy, Array | None]]:
    def work() -> list[tuple[Copy, Array | None]]:
        return [_round(use, x, keys, slot) for use in uses]

    # A TPU's kernels take only the formats' own arithmetic.
    is_plain = all(use.quantizer and use.quantizer.is_plain for use in uses)
    rounded = fusion.together(work, layouts) if is_plain else work()
    # Computed once and kept narrow, not fused into each product that reads it.
    return [
        (dataclasses.replace(copy, codes=lax.optimization_barrier(copy.codes)), saturated)
        for copy, saturated in rounded
    ]


_rounded = jax.jit(_straight_through, static_argnums=(0, 1))


@_straight_through.defjvp
def _pass_tangent(uses: tuple[Use, ...], layouts: Layouts, primals: Any, tangents: Any) -> Any:
    def tangent_of(use: Use, copy: Copy, saturated: Array | None) -> tuple[Copy, Any]:
        tangent = use.rotated(tangents[0], primals[1])
        for scale in (copy.scale, copy.block_scale):
            tangent = tangent if scale is None else jnp.where(scale == 0, 0, tangent / scale)
        still = jax.tree.map(jnp.zeros_like, copy)
        none = None if saturated is None else np.zeros(saturated.shape, jax.dtypes.float0)
        return dataclasses.replace(still, codes=tangent.astype(copy.codes.dtype)), none

    rounded = _straight_through(uses, layouts, *primals)
    return rounded, [tangent_of(use, *each) for use, each in zip(uses, rounded, strict=True)]


def _round(use: Use, x: Array, keys: Array | None, slot: Slot) -> tuple[Copy, Array | None]:
    """The copy, and where it saturated if anyone watches."""
    quantizer, key = use.quantizer, use.key(keys)
    assert quantizer is not None
    snapped, gain = quantizer.snap(use.rotated(x, keys), key, use.memory(slot))
    format, axis = quantizer.grid_format, quantizer.axis
    copy = _in_form(use.form if x.size else "values", snapped, format, axis)
    if gain is not None:
        copy = dataclasses.replace(copy, scale=gain if copy.scale is None else copy.scale * gain)
    if not isinstance(quantizer, FunctionQuantizer):
        copy = dataclasses.replace(copy, format=format, axis=axis)
    return copy, snapped.saturated if slot.watcher else None


def _in_form(form: Form, snapped: grid.Snapped, format: Format, axis: Axis) -> Copy:
    elements, scales, _ = snapped
    blocking = Blocking.of(format, elements.shape, axis)
    if form == "bare" and isinstance(format, ScaledFormat):
        assert scales is not None
        return _bare(Units(format, blocking, scales), elements)
    if form == "factored" and has_outer_scale(format):
        assert isinstance(format, ScaledFormat)
        assert scales is not None
        codes, scale = split_outer_scale(format, blocking, elements, scales)
        # Zeros get the least scale, a power of two that a tangent could not be divided by.
        is_least = (jnp.abs(scale) < 2.0**-100) & (exact.to_bits(scale) & exact.MANTISSA_MASK == 0)
        codes = codes * jnp.where(is_least, scale, 1)
        return Copy(codes.astype(jnp.bfloat16), jnp.where(is_least, 1, scale))
    values = grid.values_of(elements, scales, format, axis, jnp.float32)
    return Copy(values.astype(jnp.bfloat16) if format.exact_in_bfloat16 else values)


def _bare(units: Units, elements: Array) -> Copy:
    """The elements as a matrix unit gets them, with every scale apart."""
    if units.format.scaling.has_offset:
        raise ValueError(
            f"An accumulator sums codes under their scales, and {units.format} adds an offset too. "
            "Use a format with a zero point, such as int4-g32-asym, or no accumulator."
        )
    codes, ones = units.remove_zero_point(elements), units.add_zero_point(jnp.ones_like(elements))
    if not has_outer_scale(units.format):
        return Copy(codes, block_scale=units.out_of(ones))
    inner, scale = split_outer_scale(units.format, units.blocking, ones, units.scales)
    return Copy(codes, scale, None if units.scales.tensor is None else inner)
