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

from roundel.arrays import grid, noise
from roundel.arrays.blocking import Axis, matrix_axis
from roundel.arrays.quantize import Quantizer
from roundel.arrays.sharding import compiler_sharded
from roundel.formats.base import Format
from roundel.formats.scaled import ScaledFormat
from roundel.ops.hadamard import rotate
from roundel.ops.hardware import CPU_HAS_BFLOAT16
from roundel.ops.recipe import Operand, Pass, Recipe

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


def product_like(
    result: Any, operation: Bilinear, recipe: Recipe, input: Array, weight: Array, key: Any
) -> Array:
    """The operation under the recipe, in the dtype and sharding of the abstract array `result`."""
    narrow = (input.dtype == jnp.bfloat16, weight.dtype == jnp.bfloat16)
    words = grid.checked_key(key, recipe.needs_key)

    def product(input: Array, weight: Array) -> Array:
        # Upcasting here lets JAX cast the gradients back.
        wide = input.astype(jnp.float32), weight.astype(jnp.float32)
        return _jitted(operation, recipe, narrow, *wide, words).astype(result.dtype)

    return compiler_sharded(product, result)(input, weight)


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
    """Both operands of a pass, rotated and quantized. `quantize` can watch each quantizer work."""
    prepared = []
    sides = zip(
        (spec.left, spec.right), operands, operation.axes(stage, bool(spec.hadamard)), strict=True
    )
    for side, (operand, x, axes) in enumerate(sides):
        if spec.hadamard and axes.runs:
            x = rotate(x, axes.runs[-1], spec.hadamard)
        if isinstance(operand, Quantizer):
            placed = Quantizer(operand.format, operand.rounding, axis=axes.axis_for(operand.format))
            side_key = None if key is None else noise.fold(key, 2 * stage + side)
            x = (quantize or Quantizer.__call__)(placed, x.astype(jnp.float32), side_key)
            x = x.astype(jnp.bfloat16) if operand.format.exact_in_bfloat16 else x
            # Computed once and kept narrow, not fused into each product that reads it.
            x = lax.optimization_barrier(x)
        prepared.append(x)
    return prepared


def _multiply(operation: Bilinear, stage: int, left: Array, right: Array) -> Array:
    as_they_are = functools.partial(operation.compute, stage)

    def in_float32(left: Array, right: Array) -> Array:
        return as_they_are(left.astype(jnp.float32), right.astype(jnp.float32))

    if not left.dtype == right.dtype == jnp.bfloat16:
        return in_float32(left, right)
    if CPU_HAS_BFLOAT16:
        return as_they_are(left, right)
    # Without the units, XLA's bfloat16 dot is slower than its float32 one.
    return lax.platform_dependent(left, right, cpu=in_float32, default=as_they_are)


def _source(operand: Operand, original: Array, earlier_copy: Array) -> Array:
    return earlier_copy if operand == "reuse" else original


def _forward(
    operation: Bilinear,
    recipe: Recipe,
    narrow: tuple[bool, bool],
    input: Array,
    weight: Array,
    key: Array | None,
) -> tuple[Array, tuple[Array, Array, Array | None]]:
    input, weight = (
        x.astype(jnp.bfloat16) if was_narrow else x
        for x, was_narrow in zip((input, weight), narrow, strict=True)
    )
    used_input, used_weight = prepare(operation, FORWARD, recipe.forward, (input, weight), key)
    saved_input = _source(recipe.weight_grad.right, input, used_input)
    saved_weight = _source(recipe.input_grad.right, weight, used_weight)
    return _multiply(operation, FORWARD, used_input, used_weight), (saved_input, saved_weight, key)


def _backward(
    operation: Bilinear, recipe: Recipe, _: Any, saved: Any, cotangent: Array
) -> tuple[Array, Array, None]:
    input, weight, key = saved
    first = prepare(operation, INPUT_GRAD, recipe.input_grad, (cotangent, weight), key)
    cotangent = _source(recipe.weight_grad.left, cotangent, first[0])
    second = prepare(operation, WEIGHT_GRAD, recipe.weight_grad, (cotangent, input), key)
    return (
        _multiply(operation, INPUT_GRAD, *first),
        _multiply(operation, WEIGHT_GRAD, *second),
        None,
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _product(
    operation: Bilinear, recipe: Recipe, narrow: Any, input: Array, weight: Array, key: Any
) -> Array:
    return _forward(operation, recipe, narrow, input, weight, key)[0]


_product.defvjp(_forward, _backward)
_jitted = jax.jit(_product, static_argnums=(0, 1, 2))


def precision_for(x: Array) -> lax.Precision:
    """By default a GPU would round float32 operands to TF32, and a TPU to bfloat16."""
    return lax.Precision.DEFAULT if x.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
