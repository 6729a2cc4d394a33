"""`lax.conv_general_dilated` under a recipe."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import conv_general_dilated_p
from jaxtyping import Array, ArrayLike

from roundel.ops.accumulators.terms import Terms
from roundel.ops.conv_terms import Windows
from roundel.ops.names import as_recipe
from roundel.ops.product import (
    FORWARD,
    INPUT_GRAD,
    WEIGHT_GRAD,
    OperandAxes,
    precision_for,
    product_like,
    promoted,
)
from roundel.ops.recipe import Recipe


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
    *,
    recipe: Recipe | str,
    key: Any = None,
) -> Array:
    """`lax.conv_general_dilated` with quantized operands; `rhs` is the weight.

    For a flax layer, pass `conv_general_dilated=functools.partial(conv_general_dilated,
    recipe=..., key=...)`. The other remarks on `dot_general` hold here too.

    Args:
      lhs, rhs: the input and the weight.
      window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers: as in `jax.lax`.
      feature_group_count, batch_group_count, preferred_element_type, out_sharding: as in `jax.lax`.
      precision, recipe, key: as for `dot_general`.
    """
    (lhs, rhs), recipe = promoted(lhs, rhs), as_recipe(recipe)
    plain = functools.partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    # Tracing makes JAX check the shapes and spell out the padding and the layouts.
    traced = jax.make_jaxpr(plain)(lhs, rhs)
    (params,) = (eqn.params for eqn in traced.eqns if eqn.primitive is conv_general_dilated_p)
    operation = Convolution.of(lhs.shape, rhs.shape, params)
    operation.check(recipe)
    return product_like(traced.out_avals[0], operation, recipe, lhs, rhs, key)


@dataclasses.dataclass(frozen=True)
class Convolution:
    """A convolution's shapes and its primitive's parameters."""

    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    geometry: tuple[tuple[str, Any], ...]

    @classmethod
    def of(
        cls, input_shape: Sequence[int], weight_shape: Sequence[int], params: dict[str, Any]
    ) -> "Convolution":
        numeric = ("precision", "preferred_element_type", "out_sharding")
        geometry = tuple((name, value) for name, value in params.items() if name not in numeric)
        return cls(tuple(input_shape), tuple(weight_shape), geometry)

    def check(self, recipe: Recipe) -> None:
        """Refuse a rotation that would mix groups, and so change the result."""
        settings = dict(self.geometry)
        in_channels = recipe.forward.hadamard or recipe.input_grad.hadamard
        in_batch = recipe.weight_grad.hadamard
        if (in_channels and settings["feature_group_count"] > 1) or (
            (in_channels or in_batch) and settings["batch_group_count"] > 1
        ):
            raise ValueError(
                "This recipe's Hadamard transform would mix the groups of a grouped convolution. "
                "Give the layer a recipe without it."
            )

    def axes(self, stage: int, rotated: bool) -> tuple[OperandAxes, OperandAxes]:
        input, weight, output = dict(self.geometry)["dimension_numbers"]

        def activation(spec: Sequence[int], over_channels: bool) -> OperandAxes:
            batch, channels, *space = spec
            positions = tuple(sorted([batch, *space]))
            if over_channels:
                return OperandAxes(positions, (channels,), (channels,), (*space, channels))
            # Windows shift along space, so only the batch axis can be rotated.
            runs = (*space, batch) if rotated else (batch, *space)
            return OperandAxes(positions, (channels,), runs, positions)

        def kernel(contracted: int) -> OperandAxes:
            rest = tuple(sorted(weight[1:]))
            return OperandAxes(rest, (weight[0],), (contracted,), (*weight[2:], contracted))

        if stage == FORWARD:
            return activation(input, True), kernel(weight[1])
        if stage == INPUT_GRAD:
            return activation(output, True), kernel(weight[0])
        return activation(output, False), activation(input, False)

    def onto_result(self, stage: int, side: int, scale: Array) -> Array | None:
        settings = dict(self.geometry)
        input, weight, output = settings["dimension_numbers"]
        # For each operand: its one axis that the result keeps, and the result's axis for it.
        own, kept = {
            FORWARD: ((input[0], output[0]), (weight[0], output[1])),
            INPUT_GRAD: ((output[0], input[0]), (weight[1], input[1])),
            WEIGHT_GRAD: ((output[1], weight[0]), (input[1], weight[1])),
        }[stage][side]
        if scale.size == 1:
            return scale
        if scale.size != scale.shape[own] or settings["batch_group_count"] > 1:
            return None
        groups, rank, scale = settings["feature_group_count"], scale.ndim, scale.ravel()
        if (stage, side) == (INPUT_GRAD, 1):  # Each group reads the kernel's inputs anew.
            scale = jnp.tile(scale, groups)
        if (stage, side) == (WEIGHT_GRAD, 1):  # Each output channel reads its own group's inputs.
            scale = jnp.repeat(scale.reshape(groups, -1), self.weight_shape[weight[0]] // groups, 0)
            return jnp.moveaxis(jnp.expand_dims(scale, range(2, rank)), (0, 1), weight[:2])
        return jnp.moveaxis(jnp.expand_dims(scale, range(1, rank)), 0, kept)

    def terms(self, stage: int, left: Sequence[int], right: Sequence[int]) -> Terms:
        forward = functools.partial(self.compute, FORWARD)
        output = jax.eval_shape(forward, _like(self.input_shape), _like(self.weight_shape))
        shapes = self.input_shape, self.weight_shape, output.shape
        return Windows(shapes, **dict(self.geometry)).terms(stage)

    def compute(self, stage: int, left: Array, right: Array) -> Array:
        plain: Any = functools.partial(lax.conv_general_dilated, **dict(self.geometry))
        if stage == FORWARD:
            return plain(
                left, right, precision=precision_for(left), preferred_element_type=jnp.float32
            )

        def gradient(cotangent: Array, other: Array) -> Array:
            if stage == INPUT_GRAD:
                pull = jax.linear_transpose(lambda x: plain(x, other), _like(self.input_shape))
            else:
                pull = jax.linear_transpose(lambda w: plain(other, w), _like(self.weight_shape))
            return pull(cotangent)[0]

        # JAX's transpose rule knows the geometry, but would round the result to the operands'
        # dtype. So trace it in float32, and run its one convolution on the narrow operands.
        traced = jax.make_jaxpr(gradient)(_like(left.shape), _like(right.shape))
        return _run_narrow(traced.jaxpr, left, right)


def _like(shape: Sequence[int]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _run_narrow(jaxpr: core.Jaxpr, *operands: Array) -> Array:
    values: dict[Any, Array] = dict(zip(jaxpr.invars, operands, strict=True))
    for eqn in jaxpr.eqns:
        inputs, params = [values[var] for var in eqn.invars], dict(eqn.params)
        if eqn.primitive is conv_general_dilated_p:
            params["precision"] = (precision_for(inputs[0]),) * 2
            params["preferred_element_type"] = jnp.dtype(jnp.float32)
        values[eqn.outvars[0]] = eqn.primitive.bind(*inputs, **params)
    return values[jaxpr.outvars[0]]
