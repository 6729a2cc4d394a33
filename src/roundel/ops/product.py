"""A recipe applied to any bilinear operation, forward and backward.

A dot or a convolution only says how to compute its three products and which axes they contract.
"""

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
from roundel.ops.hardware import CPU_HAS_BFLOAT16
from roundel.ops.operands import Copy, Use, can_be_narrow, copies, stream_keys
from roundel.ops.recipe import Pass, Recipe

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
    result: Any, operation: Bilinear, recipe: Recipe, input: Array, weight: Array, key: Any
) -> Array:
    """The operation under the recipe, in the dtype and sharding of the abstract array `result`."""
    words = grid.checked_key(key, recipe.needs_key)
    layouts = layouts_of(jax.typeof(input), jax.typeof(weight), result)
    plan = _Plan(operation, recipe, (input.dtype, weight.dtype, result.dtype), layouts)
    return compiler_sharded(lambda *operands: _jitted(plan, *operands, words), result)(
        input, weight
    )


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
    for use, x in zip(_uses(operation, stage, spec), operands, strict=True):
        x = use.rotated(x)
        if use.quantizer:
            x = (quantize or Quantizer.__call__)(
                use.quantizer, x.astype(jnp.float32), use.key(keys)
            )
            x = x.astype(jnp.bfloat16) if use.quantizer.format.exact_in_bfloat16 else x
            x = lax.optimization_barrier(x)
        prepared.append(x)
    return prepared


def _uses(operation: Bilinear, stage: int, spec: Pass) -> list[Use]:
    uses = []
    for side, axes in enumerate(operation.axes(stage, bool(spec.hadamard))):
        operand, placed = (spec.left, spec.right)[side], None
        if isinstance(operand, Quantizer):
            placed = Quantizer(operand.format, operand.rounding, axis=axes.axis_for(operand.format))
        uses.append(Use(placed, spec.hadamard, axes.runs, 2 * stage + side))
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
        forward, input_grad, weight_grad = (
            self.recipe.forward,
            self.recipe.input_grad,
            self.recipe.weight_grad,
        )
        spec = (forward, input_grad, weight_grad)[stage]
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
        factored = is_narrow(0) and is_narrow(1)
        uses = zip(operands, _uses(self.operation, stage, spec), strict=True)
        return [None if x == "reuse" else use._replace(factored=factored) for x, use in uses]


def _multiply(operation: Bilinear, stage: int, *operands: Copy) -> Array:
    """The codes go through the matrix unit, and their scales multiply its result."""
    factors, scales = [], []
    for side, copy in enumerate(operands):
        scale = None if copy.scale is None else operation.onto_result(stage, side, copy.scale)
        factors.append(copy.values if scale is None else copy.codes)
        scales += [] if scale is None else [scale]
    if [scale.size for scale in scales] == [1, 1]:
        # The smaller first, or a large one could overflow on the way. For channels, choosing
        # at each entry would cost more than the rest of the rounding.
        first, second = scales
        in_order = jnp.abs(first) < jnp.abs(second)
        scales = [jnp.where(in_order, first, second), jnp.where(in_order, second, first)]
    return functools.reduce(jnp.multiply, scales, _compute(operation, stage, *factors))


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


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(plan: _Plan, input: Array, weight: Array, keys: Array | None) -> Array:
    sides = zip((input, weight), plan.uses(FORWARD), strict=True)
    used = [copies(x, [use], keys, plan.layouts)[0] for x, use in sides]
    return _multiply(plan.operation, FORWARD, *used).astype(plan.dtypes[2])


def _forward(plan: _Plan, input: Array, weight: Array, keys: Array | None) -> tuple[Array, Any]:
    """The backward passes' copies are made now: the operand is read once, and saved narrow."""
    input_uses = plan.uses(FORWARD)[0], plan.uses(WEIGHT_GRAD)[1]
    weight_uses = plan.uses(FORWARD)[1], plan.uses(INPUT_GRAD)[1]
    used_input, later_input = copies(input, input_uses, keys, plan.layouts)
    used_weight, later_weight = copies(weight, weight_uses, keys, plan.layouts)
    result = _multiply(plan.operation, FORWARD, used_input, used_weight)
    saved = later_input or used_input, later_weight or used_weight, keys
    return result.astype(plan.dtypes[2]), saved


def _backward(plan: _Plan, saved: Any, cotangent: Array) -> tuple[Array, Array, None]:
    input, weight, keys = saved
    uses = plan.uses(INPUT_GRAD)[0], plan.uses(WEIGHT_GRAD)[0]
    first, second = copies(cotangent, uses, keys, plan.layouts)
    return (
        _multiply(plan.operation, INPUT_GRAD, first, weight).astype(plan.dtypes[0]),
        _multiply(plan.operation, WEIGHT_GRAD, second or first, input).astype(plan.dtypes[1]),
        None,
    )


_product.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnums=0)
def _jitted(plan: _Plan, input: Array, weight: Array, key: Array | None) -> Array:
    return _product(plan, input, weight, stream_keys(key))


def precision_for(x: Array) -> lax.Precision:
    """By default a GPU would round float32 operands to TF32, and a TPU to bfloat16."""
    return lax.Precision.DEFAULT if x.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
