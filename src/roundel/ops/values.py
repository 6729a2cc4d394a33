"""One value under a quantizer, as its product with 1. So it has state and statistics as an
operand has."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from roundel.arrays.blocking import Axis
from roundel.arrays.quantize import Quantizer
from roundel.ops.bilinear import WEIGHT_GRAD, OperandAxes
from roundel.ops.dot import Dot
from roundel.ops.recipe import Pass, Recipe


@dataclasses.dataclass(frozen=True)
class ForValue(Recipe):
    """A quantizer that a rule gives to one value: a marked one, or an operand of attention."""

    axis: Axis = -1

    @classmethod
    def of(cls, quantizer: Quantizer) -> "ForValue":
        """It stands on both sides of the forward pass, and a site keeps the side that it names."""
        forward, backward, axis = quantizer.along(-1), None, quantizer.axis
        if isinstance(quantizer.gradient, Quantizer):
            if quantizer.gradient.axis != axis:
                raise ValueError("In a rule, a quantizer and its gradient's must have one axis.")
            forward = forward.straight()
            backward = quantizer.gradient.along(-1)
        name = str(quantizer.format) if quantizer.is_plain else type(quantizer).__name__
        return cls(Pass(forward, forward), Pass(backward, "reuse"), name=name, axis=axis)

    @property
    def is_straight(self) -> bool:
        """Whether the value's gradient passes as it is."""
        is_masked = any(quantizer.gradient == "masked" for quantizer in self.quantizers)
        return not is_masked and self.input_grad.left is None

    def times_one(self) -> "ForValue":
        """As the recipe of an `Identity`."""
        forward, backward = Pass(self.forward.left, None), Pass(self.input_grad.left, None)
        return ForValue(forward, backward, Pass(None, None), self.name, axis=self.axis)


@dataclasses.dataclass(frozen=True)
class Identity(Dot):
    """An array times a scalar 1. Blocks lie along `axis`, in both directions."""

    axis: Axis = -1

    @classmethod
    def of_rank(cls, rank: int) -> "Identity":
        return cls(tuple(range(rank)), (), tuple(range(rank)))

    def axes(self, stage: int, rotated: bool) -> tuple[OperandAxes, OperandAxes]:
        last = self.input[-1:]
        return OperandAxes((), last, last, last, given=self.axis), OperandAxes((), (), (), ())

    def compute(self, stage: int, left: Array, right: Array) -> Array:
        return (
            jnp.zeros_like(left, jnp.float32, ())
            if stage == WEIGHT_GRAD
            else left.astype(jnp.float32)
        )
