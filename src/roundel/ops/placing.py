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
from roundel.ops.recipe import Operand, Pass, Recipe

_EARLIER = {3: 1, 4: 2, 5: 0}
"""A stream is one operand of one pass, numbered 2 * pass + side. These three can reuse those."""


def operand_at(recipe: "Recipe | ProductPlan", stream: int) -> Operand:
    spec = recipe.passes[stream // 2]
    return spec.right if stream % 2 else spec.left


def earlier(stream: int) -> int:
    """The first stream that holds the same array."""
    return _EARLIER.get(stream, stream)


def maker(recipe: "Recipe | ProductPlan", stream: int) -> int:
    """The stream whose copy this one multiplies: its own, unless it says "reuse"."""
    return earlier(stream) if operand_at(recipe, stream) == "reuse" else stream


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
    passes: tuple[Pass, ...]
    dtypes: tuple[Any, Any, Any]
    """Of the input, the weight and the result."""
    layouts: Layouts

    def uses(self, stage: int) -> list[Use | None]:
        """What a pass does to each of its operands; None where it reuses an earlier copy."""
        streams = 2 * stage, 2 * stage + 1
        # Beside a float32 operand, bare codes would gain nothing.
        form: Form = "factored" if all(map(self._is_narrow, streams)) else "values"
        return [
            use._replace(form="bare" if self._is_summed(use.stream) else form)
            if maker(self, use.stream) == use.stream
            else None
            for use in placed(self.operation, stage, self.passes[stage])
        ]

    def _is_narrow(self, stream: int) -> bool:
        """Whether the copy that this operand multiplies can be held in bfloat16."""
        if isinstance(operand := operand_at(self, maker(self, stream)), Quantizer):
            return can_be_narrow(operand)
        input, weight, cotangent = self.dtypes
        dtype = (input, weight, cotangent, weight, cotangent, input)[stream]
        return dtype == jnp.bfloat16 and not self.passes[stream // 2].hadamard

    def _is_summed(self, stream: int) -> bool:
        """Whether an accumulator gets this copy, in its own pass or in one that reuses it."""
        readers = (each for each in range(6) if maker(self, each) == stream)
        return any(self.passes[reader // 2].accumulator for reader in readers)
