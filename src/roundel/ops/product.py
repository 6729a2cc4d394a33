"""A recipe applied to any bilinear operation, forward and backward.

A dot or a convolution only says how to compute its three products and which axes they contract.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from roundel.arrays import grid
from roundel.arrays.blocking import Axis, matrix_axis
from roundel.arrays.quantize import Quantizer
from roundel.arrays.sharding import Layouts, compiler_sharded, layouts_of
from roundel.formats.base import Format
from roundel.formats.scaled import ScaledFormat
from roundel.ops.accumulators import summed, summed_with_overflow
from roundel.ops.hardware import CPU_HAS_BFLOAT16
from roundel.ops.operands import (
    Copy,
    Form,
    Made,
    Use,
    can_be_narrow,
    copies,
    masked,
    pass_key,
    stream_keys,
    times_scales,
)
from roundel.ops.recipe import Pass, Recipe
from roundel.ops.slots import Slot

FORWARD, INPUT_GRAD, WEIGHT_GRAD = range(3)


class OperandAxes(NamedTuple):
    """One operand of one pass, as a matrix."""

    rows: tuple[int, ...]
    """With `columns`, the two sides of a tile."""
    columns: tuple[int, ...]
    runs: tuple[int, ...]
    """The contracted axes that runs lie along."""
    summed: tuple[int, ...]
    """Every axis that one entry of the result depends on in full: a "channel"."""
    joins_runs: bool = False
    """Whether a rotation may read all of `runs` as one axis."""

    def axis_for(self, format: Format) -> Axis:
        block = format.block if isinstance(format, ScaledFormat) else None
        if isinstance(block, tuple):
            return matrix_axis(format, self.rows, self.columns)
        return matrix_axis(format, (), self.summed if block == "channel" else self.runs)


class Bilinear(Protocol):
    """An operation of (input, weight). Its passes take (input, weight), (cotangent, weight) and
    (cotangent, input), both bfloat16 or both float32, and give float32. It is hashable."""

    def compute(self, stage: int, left: Array, right: Array) -> Array: ...

    def axes(self, stage: int, rotated: bool) -> tuple[OperandAxes, OperandAxes]:
        """A rotated pass is rotated along the last of each operand's `runs`."""

    def onto_result(self, stage: int, side: int, scale: Array) -> Array | None:
        """An operand's scale, laid out to multiply the result. None if it varies within a sum."""


def product_like(
    result: Any,
    operation: Bilinear,
    recipe: Recipe,
    input: Array,
    weight: Array,
    key: Any,
    slot: Slot | None = None,
) -> Any:
    """The operation under the recipe, in the dtype and sharding of the abstract array `result`.

    If the slot has a watcher, a note comes with it: the forward pass's row of the probe.
    """
    words = grid.checked_key(key, recipe.needs_key or (recipe.takes_key and key is not None))
    layouts = layouts_of(jax.typeof(input), jax.typeof(weight), result)
    plan = _Plan(operation, recipe, (input.dtype, weight.dtype, result.dtype), layouts)
    slot = slot or Slot()
    shardings = result.sharding, result.sharding.update(spec=jax.P()) if slot.watcher else None
    product = compiler_sharded(lambda *operands: _jitted(plan, *operands, words), shardings)
    value, note = product(input, weight, slot)
    return (value, note) if slot.watcher else value


def promoted(lhs: ArrayLike, rhs: ArrayLike) -> tuple[Array, Array]:
    """Two operands that can be quantized, in their common dtype."""
    left, right = grid.checked_array(lhs), grid.checked_array(rhs)
    dtype = jnp.result_type(left, right)
    return left.astype(dtype), right.astype(dtype)


def prepare(
    operation: Bilinear,
    stage: int,
    spec: Pass,
    operands: Sequence[Array],
    key: Array | None,
    quantize: Callable[[Quantizer, Array, Array | None], Array] | None = None,
) -> list[Array]:
    """The values of a pass's two operands. `quantize` can watch each quantizer work."""
    prepared, keys = [], stream_keys(key)
    for use, x in zip(placed(operation, stage, spec), operands, strict=True):
        x = use.rotated(x, keys)
        if use.quantizer:
            quantizer = use.quantizer
            x = (quantize or Quantizer.__call__)(quantizer, x.astype(jnp.float32), use.key(keys))
            is_narrow = quantizer.is_plain and quantizer.format.exact_in_bfloat16
            x = x.astype(jnp.bfloat16) if is_narrow else x
            x = lax.optimization_barrier(x)
        prepared.append(x)
    return prepared


def placed(operation: Bilinear, stage: int, spec: Pass) -> list[Use]:
    """A pass's two quantizers, on the axes that the operation contracts."""
    uses = []
    for side, axes in enumerate(operation.axes(stage, bool(spec.hadamard))):
        operand, quantizer = (spec.left, spec.right)[side], None
        if isinstance(operand, Quantizer):
            blocks = axes.axis_for(operand.grid_format)
            spanned = {"blocks": blocks, "runs": axes.runs, "channel": axes.summed}
            quantizer = operand.along(spanned[operand.spans])
        use = Use(quantizer, spec.hadamard, axes.runs, stream=2 * stage + side)
        uses.append(use._replace(fresh_signs=spec.fresh_signs, joins_runs=axes.joins_runs))
    return uses


class _Plan(NamedTuple):
    """All that is static about one product."""

    operation: Bilinear
    recipe: Recipe
    dtypes: tuple[Any, Any, Any]
    """Of the input, the weight and the result."""
    layouts: Layouts

    def uses(self, stage: int) -> list[Use | None]:
        """What a pass does to each of its operands; None where it reuses an earlier copy."""
        forward, input_grad, _ = self.recipe.passes
        spec = self.recipe.passes[stage]
        operands = (spec.left, spec.right)
        earlier = (operands, (None, forward.right), (input_grad.left, forward.left))[stage]
        input, weight, cotangent = self.dtypes
        dtypes = ((input, weight), (cotangent, weight), (cotangent, input))[stage]

        def is_narrow(side: int) -> bool:
            operand = earlier[side] if operands[side] == "reuse" else operands[side]
            if isinstance(operand, Quantizer):
                return can_be_narrow(operand)
            return dtypes[side] == jnp.bfloat16 and not spec.hadamard

        # Beside a float32 operand, bare codes would gain nothing.
        form: Form = "factored" if is_narrow(0) and is_narrow(1) else "values"
        return [
            None if x == "reuse" else use._replace(form="bare" if self._is_summed(use) else form)
            for x, use in zip(operands, placed(self.operation, stage, spec), strict=True)
        ]

    def _is_summed(self, use: Use) -> bool:
        """Whether an accumulator gets this copy, in its own pass or in one that reuses it."""
        forward, input_grad, weight_grad = passes = self.recipe.passes
        later = {
            0: (weight_grad, weight_grad.right),
            1: (input_grad, input_grad.right),
            2: (weight_grad, weight_grad.left),
        }
        reader, operand = later.get(use.stream, (forward, None))
        readers = [passes[use.stream // 2], *([reader] if operand == "reuse" else [])]
        return any(each.accumulator for each in readers)


def _multiply(operation: Bilinear, stage: int, *operands: Copy) -> Array:
    """The codes go through the matrix unit, and their scales multiply its result."""
    factors, scales = [], []
    for side, copy in enumerate(operands):
        scale = None
        if copy.scale is not None and copy.block_scale is None:
            scale = operation.onto_result(stage, side, copy.scale)
        factors.append(copy.values if scale is None else copy.codes)
        scales += [] if scale is None else [scale]
    return times_scales(_compute(operation, stage, *factors), scales)


def _compute(operation: Bilinear, stage: int, left: Array, right: Array) -> Array:
    as_they_are = functools.partial(operation.compute, stage)

    def in_float32(left: Array, right: Array) -> Array:
        return as_they_are(left.astype(jnp.float32), right.astype(jnp.float32))

    if not left.dtype == right.dtype == jnp.bfloat16:
        return in_float32(left, right)
    if CPU_HAS_BFLOAT16:
        return as_they_are(left, right)
    # Without the units, XLA's bfloat16 dot is slower than its float32 one.
    return lax.platform_dependent(left, right, cpu=in_float32, default=as_they_are)


def _pass(
    plan: _Plan, stage: int, left: Copy, right: Copy, keys: Array | None, slot: Slot
) -> tuple[Array, Array | None]:
    """A pass's result in its dtype, and what the watcher makes of it."""
    accumulator, overflowed = plan.recipe.passes[stage].accumulator, None
    if accumulator is None:
        result = _multiply(plan.operation, stage, left, right)
    else:
        key = pass_key(keys, stage, 1) if accumulator.needs_key else None
        given = accumulator, plan.operation, stage, left, right, key
        result, overflowed = (
            summed_with_overflow(*given) if slot.watcher else (summed(*given), None)
        )
    watched = slot.watcher and slot.watcher.result(*lax.stop_gradient((result, overflowed)))
    return result.astype(plan.dtypes[(2, 0, 1)[stage]]), watched


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(
    plan: _Plan, input: Array, weight: Array, slot: Slot, keys: Array | None
) -> tuple[Array, Array | None]:
    sides = zip((input, weight), plan.uses(FORWARD), strict=True)
    left, right = (copies(x, [use], keys, plan.layouts, slot)[0] for x, use in sides)
    return _noted(plan, left, right, keys, slot)


def _noted(
    plan: _Plan, left: Made, right: Made, keys: Array | None, slot: Slot
) -> tuple[Array, Array | None]:
    """The forward pass's result and note."""
    result, watched = _pass(plan, FORWARD, left.copy, right.copy, keys, slot)
    return result, slot.filled({FORWARD: [left.watched, right.watched, watched]})


def _forward(
    plan: _Plan, input: Array, weight: Array, slot: Slot, keys: Array | None
) -> tuple[tuple[Array, Array | None], Any]:
    """The backward passes' copies are made now: the operand is read once, and saved narrow."""

    def now_and_later(x: Array, side: int, later_stage: int) -> list[Any]:
        uses = plan.uses(FORWARD)[side], plan.uses(later_stage)[1]
        if not plan.recipe.passes[later_stage].requantize:
            return copies(x, uses, keys, plan.layouts, slot)
        (now,) = copies(x, uses[:1], keys, plan.layouts, slot)
        return [now, *copies(now.copy.values, uses[1:], keys, plan.layouts, slot)]

    used_input, later_input = now_and_later(input, 0, WEIGHT_GRAD)
    used_weight, later_weight = now_and_later(weight, 1, INPUT_GRAD)
    notes = [_notes(made) for made in (used_input, used_weight, later_weight, later_input)]
    saved = (later_input or used_input).copy, (later_weight or used_weight).copy
    return _noted(plan, used_input, used_weight, keys, slot), (*saved, slot, keys, notes)


def _backward(plan: _Plan, saved: Any, cotangents: Any) -> tuple[Array, Array, Slot, None]:
    (input, weight, slot, keys, notes), (cotangent, _) = saved, cotangents
    uses = plan.uses(INPUT_GRAD)[0], plan.uses(WEIGHT_GRAD)[0]
    first, second = copies(cotangent, uses, keys, plan.layouts, slot)
    by_input = _pass(plan, INPUT_GRAD, first.copy, weight, keys, slot)
    by_weight = _pass(plan, WEIGHT_GRAD, (second or first).copy, input, keys, slot)
    notes = [*notes[:2], _notes(first), notes[2], _notes(second), notes[3]]
    learnt = _slot_cotangent(slot, notes, {INPUT_GRAD: by_input[1], WEIGHT_GRAD: by_weight[1]})
    return by_input[0], by_weight[0], learnt, None


def _notes(made: Made | None) -> tuple[dict[str, Array], Array | None]:
    return ({}, None) if made is None else (made.observed, made.watched)


def _slot_cotangent(slot: Slot, operands: list[Any], results: dict[int, Any]) -> Slot:
    """From the notes on the six operands, and the watcher's on the two gradients."""
    zeros = jax.tree.map(jnp.zeros_like, slot)
    memories = dict(zeros.memories)
    for name, seen in (pair for observed, _ in operands for pair in observed.items()):
        zero = memories[name]
        memories[name] = zero._replace(seen=zero.seen + seen, visits=zero.visits + 1)
    if slot.watcher is None:
        return dataclasses.replace(zeros, memories=memories)
    watched = [vector for _, vector in operands]
    rows = {stage: [*watched[2 * stage : 2 * stage + 2], last] for stage, last in results.items()}
    return Slot(memories, slot.filled(rows), slot.watcher)


_product.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnums=0)
def _jitted(
    plan: _Plan, input: Array, weight: Array, slot: Slot, key: Array | None
) -> tuple[Array, Array | None]:
    keys = stream_keys(key)
    input, weight = (
        masked(use, x, keys, slot) if use.quantizer and use.quantizer.gradient == "masked" else x
        for x, use in zip(
            (input, weight), placed(plan.operation, FORWARD, plan.recipe.forward), strict=True
        )
    )
    return _product(plan, input, weight, slot, keys)


def precision_for(x: Array) -> lax.Precision:
    """By default a GPU would round float32 operands to TF32, and a TPU to bfloat16."""
    return lax.Precision.DEFAULT if x.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
