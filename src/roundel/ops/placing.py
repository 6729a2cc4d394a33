"""Laying a recipe onto an operation: where each quantizer's blocks lie, and each copy's form."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays.blocking import Axis
from roundel.arrays.quantize import Quantizer
from roundel.arrays.sharding import Layouts
from roundel.ops.bilinear import Bilinear, OperandAxes
from roundel.ops.operands import (
    Form,
    Use,
    can_be_narrow,
    stream_keys,
)
from roundel.ops.recipe import Pass, Recipe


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
            quantizer = operand.along(_axis_of(operand, axes))
        use = Use(quantizer, spec.hadamard, axes.runs, stream=2 * stage + side)
        uses.append(use._replace(fresh_signs=spec.fresh_signs, joins_runs=axes.joins_runs))
    return uses


def _axis_of(quantizer: Quantizer, axes: OperandAxes) -> Axis:
    if quantizer.spans == "channel":
        return axes.summed
    if axes.given is not None:
        return axes.given
    return axes.runs if quantizer.spans == "runs" else axes.axis_for(quantizer.grid_format)


class ProductPlan(NamedTuple):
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
