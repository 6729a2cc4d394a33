"""One value under a quantizer, as its product with 1. So it has state and statistics as an
operand has."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from roundel.arrays.blocking import Axis
from roundel.arrays.quantize import Quantizer
from roundel.formats.base import Format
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
            forward = Quantizer(quantizer.format, quantizer.rounding)
            backward = quantizer.gradient.along(-1)
        name = str(quantizer.format) if quantizer.is_plain else type(quantizer).__name__
        return cls(Pass(forward, forward), Pass(backward, "reuse"), name=name, axis=axis)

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
        axis, last = self.axis, self.input[-1:]

        class Given(OperandAxes):
            def axis_for(self, format: Format) -> Axis:
                return axis

        return Given((), last, last, last), OperandAxes((), (), (), ())

    def compute(self, stage: int, left: Array, right: Array) -> Array:
        return (
            jnp.zeros_like(left, jnp.float32, ())
            if stage == WEIGHT_GRAD
            else left.astype(jnp.float32)
        )
