"""`lax.dot_general` under a recipe."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from roundel.ops.accumulators.terms import Terms
from roundel.ops.names import as_recipe
from roundel.ops.product import (
    FORWARD,
    INPUT_GRAD,
    OperandAxes,
    precision_for,
    product_like,
    promoted,
)
from roundel.ops.recipe import Recipe

Labels = tuple[int, ...]


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    *,
    recipe: Recipe | str,
    key: Any = None,
    weight: Literal["lhs", "rhs"] = "rhs",
    out_sharding: Any = None,
) -> Array:
    """`lax.dot_general` with quantized operands, forward and backward (reverse mode only).

    For a flax layer, pass `dot_general=functools.partial(dot_general, recipe=..., key=...)`.

    Args:
      lhs, rhs, dimension_numbers, preferred_element_type, out_sharding: as in `jax.lax`.
      precision: has no effect. Products are exact, and are summed in float32 or by the recipe's
        accumulators.
      recipe: a `Recipe`, or its name.
      key: a JAX random key. A stochastic recipe needs a new one for each call.
      weight: the operand that the recipe treats as the weight: "lhs" or "rhs".

    >>> x, w = jnp.array([[0.3, 1.0]]), jnp.array([[1.0], [0.6]])
    >>> dot_general(x, w, (((1,), (0,)), ((), ())), recipe="fixed4.2").tolist()
    [[0.75]]
    """
    lhs, rhs = promoted(lhs, rhs)
    plain = functools.partial(
        lax.dot_general,
        dimension_numbers=dimension_numbers,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    (result,) = jax.make_jaxpr(plain)(lhs, rhs).out_avals  # JAX checks the shapes.
    operation = Dot.of(lhs.ndim, rhs.ndim, dimension_numbers, weight)
    operands = (lhs, rhs) if weight == "rhs" else (rhs, lhs)
    return product_like(result, operation, as_recipe(recipe), *operands, key)


@dataclasses.dataclass(frozen=True)
class Dot:
    """A dot in einsum's terms: a label for each axis of the input, the weight and the output."""

    input: Labels
    weight: Labels
    output: Labels

    @classmethod
    def of(cls, lhs_rank: int, rhs_rank: int, dimension_numbers: Any, weight: str = "rhs") -> "Dot":
        if weight not in ("lhs", "rhs"):
            raise ValueError(f'weight must be "lhs" or "rhs", not {weight!r}.')
        (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
        paired = dict(
            zip([*rhs_contracted, *rhs_batch], [*lhs_contracted, *lhs_batch], strict=True)
        )
        lhs = tuple(range(lhs_rank))
        rhs = tuple(int(paired.get(axis, lhs_rank + axis)) for axis in range(rhs_rank))
        output = (*map(int, lhs_batch), *_without(lhs, rhs), *_without(rhs, lhs))
        return cls(lhs, rhs, output) if weight == "rhs" else cls(rhs, lhs, output)

    def _labels(self, stage: int) -> tuple[Labels, Labels, Labels]:
        if stage == FORWARD:
            return self.input, self.weight, self.output
        if stage == INPUT_GRAD:
            return self.output, self.weight, self.input
        return self.output, self.input, self.weight

    def axes(self, stage: int, rotated: bool) -> tuple[OperandAxes, OperandAxes]:
        left, right, result = self._labels(stage)

        def matrix(own: Labels, other: Labels) -> OperandAxes:
            # Both operands list the contracted axes in one order, so that their runs pair up.
            contracted = _places(_without(left, result), own)
            free = _places(_without(own, other), own)
            return OperandAxes(free, contracted, contracted, contracted, joins_runs=True)

        return matrix(left, right), matrix(right, left)

    def onto_result(self, stage: int, side: int, scale: Array) -> Array | None:
        labels, result = self._labels(stage)[side], self._labels(stage)[2]
        if any(n > 1 for label, n in zip(labels, scale.shape, strict=True) if label not in result):
            return None
        lengths = dict(zip(labels, scale.shape, strict=True))
        kept = tuple(label for label in result if label in labels)
        scale = scale.transpose(np.array(_places(kept + _without(labels, kept), labels), int))
        return scale.reshape([lengths.get(label, 1) for label in result])

    def terms(self, stage: int, left: Sequence[int], right: Sequence[int]) -> Terms:
        *labels, result = self._labels(stage)
        lengths = dict(zip(labels[0] + labels[1], (*left, *right), strict=True))
        contracted = _without(labels[0], result)
        free = _without(labels[0], labels[1]), _without(labels[1], labels[0])
        batch = _without(result, free[0] + free[1])

        def arrange(side: int, x: Array) -> Array:
            groups = contracted, batch, free[side]
            sizes = [math.prod(lengths[label] for label in group) for group in groups]
            return lax.transpose(x, _places(sum(groups, ()), labels[side])).reshape(sizes)

        def take(side: int, matrices: Array, positions: Array) -> tuple[Array, bool]:
            return matrices[positions], True

        def finish(sums: Array) -> Array:
            order = batch + free[0] + free[1]
            return lax.transpose(sums.reshape([lengths[x] for x in order]), _places(result, order))

        axes = _places(contracted, labels[0]), _places(contracted, labels[1])
        return Terms(tuple(lengths[label] for label in contracted), axes, arrange, take, finish)

    def compute(self, stage: int, left: Array, right: Array) -> Array:
        left_labels, right_labels, result = self._labels(stage)
        if stage != FORWARD and result[-1:] and result[-1] not in right_labels:
            # In this order the gradient usually needs no transpose.
            left, right, left_labels, right_labels = right, left, right_labels, left_labels
        contracted = _without(left_labels, result)
        batch = tuple(label for label in result if label in left_labels and label in right_labels)
        numbers: Any = tuple(
            (_places(group, left_labels), _places(group, right_labels))
            for group in (contracted, batch)
        )
        plain = functools.partial(_plain_dot, numbers)
        if left.dtype == jnp.bfloat16:
            on_cpu = functools.partial(_matrix_dot, numbers)
            product = lax.platform_dependent(left, right, cpu=on_cpu, default=plain)
        else:
            product = plain(left, right)
        labels = (
            *batch,
            *_without(left_labels, right_labels),
            *_without(right_labels, left_labels),
        )
        return product.transpose(np.array(_places(result, labels), int))


def _plain_dot(numbers: Any, left: Array, right: Array) -> Array:
    return lax.dot_general(left, right, numbers, precision_for(left), jnp.float32)


def _matrix_dot(numbers: Any, left: Array, right: Array) -> Array:
    """The dot as [batch, M, K] x [batch, K, N], the only bfloat16 form that XLA's CPU code takes.

    Without the barriers, XLA folds a transpose into it, and fails when the program runs.
    """
    (left_summed, right_summed), (left_batch, right_batch) = numbers
    left_free = _without(tuple(range(left.ndim)), left_summed + left_batch)
    right_free = _without(tuple(range(right.ndim)), right_summed + right_batch)

    def stack_of_matrices(x: Array, *groups: Labels) -> Array:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return lax.optimization_barrier(x.transpose(sum(groups, ())).reshape(sizes))

    product = _plain_dot(
        (((2,), (1,)), ((0,), (0,))),
        stack_of_matrices(left, left_batch, left_free, left_summed),
        stack_of_matrices(right, right_batch, right_summed, right_free),
    )
    shape = [
        *(left.shape[a] for a in left_batch + left_free),
        *(right.shape[a] for a in right_free),
    ]
    return lax.optimization_barrier(product).reshape(shape)


def _without(labels: Labels, others: Labels) -> Labels:
    return tuple(label for label in labels if label not in others)


def _places(labels: Labels, within: Labels) -> tuple[int, ...]:
    return tuple(within.index(label) for label in labels)
