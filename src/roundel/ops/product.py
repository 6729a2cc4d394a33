"""A recipe applied to any bilinear operation, forward and backward."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from roundel.arrays import grid
from roundel.arrays.sharding import compiler_sharded, layouts_of
from roundel.ops.accumulators import summed, summed_with_overflow
from roundel.ops.bilinear import FORWARD as FORWARD
from roundel.ops.bilinear import INPUT_GRAD as INPUT_GRAD
from roundel.ops.bilinear import WEIGHT_GRAD as WEIGHT_GRAD
from roundel.ops.bilinear import Bilinear as Bilinear
from roundel.ops.bilinear import OperandAxes as OperandAxes
from roundel.ops.bilinear import precision_for as precision_for
from roundel.ops.hardware import CPU_HAS_BFLOAT16
from roundel.ops.operands import (
    Copy,
    Made,
    copies,
    masked,
    pass_key,
    stream_keys,
    times_scales,
)
from roundel.ops.placing import ProductPlan, placed
from roundel.ops.placing import prepare as prepare
from roundel.ops.recipe import Pass, Recipe
from roundel.ops.slots import Slot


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
    dtypes = input.dtype, weight.dtype, result.dtype
    plan = ProductPlan(operation, recipe.passes, dtypes, layouts)
    slot = slot or Slot()
    shardings = result.sharding, result.sharding.update(spec=jax.P()) if slot.watcher else None
    product = compiler_sharded(lambda *operands: _jitted(plan, *operands, words), shardings)
    value, note = product(input, weight, slot)
    return (value, note) if slot.watcher else value


def open_product(
    operation: Bilinear, passes: tuple[Pass, ...], input: Array, weight: Array
) -> Array:
    """The float32 result under three passes that need no key, no state and no mask.

    Unlike `product_like`'s, its three products can be found in a trace and rewritten again.
    """
    layouts = layouts_of(jax.typeof(input), jax.typeof(weight))
    plan = ProductPlan(operation, passes, (input.dtype, weight.dtype, jnp.float32), layouts)
    return _product(plan, input, weight, Slot(), None)[0]


def promoted(lhs: ArrayLike, rhs: ArrayLike) -> tuple[Array, Array]:
    """Two operands that can be quantized, in their common dtype."""
    left, right = grid.checked_array(lhs), grid.checked_array(rhs)
    dtype = jnp.result_type(left, right)
    return left.astype(dtype), right.astype(dtype)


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
    plan: ProductPlan, stage: int, left: Copy, right: Copy, keys: Array | None, slot: Slot
) -> tuple[Array, Array | None]:
    """A pass's result in its dtype, and what the watcher makes of it."""
    accumulator, overflowed = plan.passes[stage].accumulator, None
    if accumulator is None:
        result = _multiply(plan.operation, stage, left, right)
    else:
        key = pass_key(keys, stage, 1) if accumulator.needs_key else None
        given = accumulator, plan.operation, stage, left, right, key
        result, overflowed = (
            summed_with_overflow(*given) if slot.watcher else (summed(*given), None)
        )
    result = result.astype(plan.dtypes[(2, 0, 1)[stage]])
    if slot.watcher is None:
        return result, None
    # The cast to float16 can overflow, and XLA may drop one that the watcher's upcast follows.
    seen = lax.optimization_barrier(result) if result.dtype == jnp.float16 else result
    return result, slot.watcher.result(*lax.stop_gradient((seen, overflowed)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(
    plan: ProductPlan, input: Array, weight: Array, slot: Slot, keys: Array | None
) -> tuple[Array, Array | None]:
    sides = zip((input, weight), plan.uses(FORWARD), strict=True)
    left, right = (copies(x, [use], keys, plan.layouts, slot)[0] for x, use in sides)
    return _noted(plan, left, right, keys, slot)


def _noted(
    plan: ProductPlan, left: Made, right: Made, keys: Array | None, slot: Slot
) -> tuple[Array, Array | None]:
    """The forward pass's result and note."""
    result, watched = _pass(plan, FORWARD, left.copy, right.copy, keys, slot)
    return result, slot.filled({FORWARD: [left.watched, right.watched, watched]})


def _forward(
    plan: ProductPlan, input: Array, weight: Array, slot: Slot, keys: Array | None
) -> tuple[tuple[Array, Array | None], Any]:
    """The backward passes' copies are made now: the operand is read once, and saved narrow."""

    def now_and_later(x: Array, side: int, later_stage: int) -> list[Any]:
        uses = plan.uses(FORWARD)[side], plan.uses(later_stage)[1]
        if not plan.passes[later_stage].requantize:
            return copies(x, uses, keys, plan.layouts, slot)
        (now,) = copies(x, uses[:1], keys, plan.layouts, slot)
        return [now, *copies(now.copy.values, uses[1:], keys, plan.layouts, slot)]

    used_input, later_input = now_and_later(input, 0, WEIGHT_GRAD)
    used_weight, later_weight = now_and_later(weight, 1, INPUT_GRAD)
    notes = [_notes(made) for made in (used_input, used_weight, later_weight, later_input)]
    saved = (later_input or used_input).copy, (later_weight or used_weight).copy
    return _noted(plan, used_input, used_weight, keys, slot), (*saved, slot, keys, notes)


def _backward(plan: ProductPlan, saved: Any, cotangents: Any) -> tuple[Array, Array, Slot, None]:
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


# `is_quantized_already` knows a product in a trace by the file of this function.
@functools.partial(jax.jit, static_argnums=0)
def _jitted(
    plan: ProductPlan, input: Array, weight: Array, slot: Slot, key: Array | None
) -> tuple[Array, Array | None]:
    keys = stream_keys(key)
    input, weight = (
        masked(use, x, keys, slot) if use.quantizer and use.quantizer.gradient == "masked" else x
        for x, use in zip(
            (input, weight), placed(plan.operation, FORWARD, plan.passes[FORWARD]), strict=True
        )
    )
    return _product(plan, input, weight, slot, keys)
