"""What a dot or a convolution tells a recipe: its three products, and the axes of each."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays.blocking import Axis, matrix_axis
from roundel.formats.base import Format
from roundel.formats.scaled import ScaledFormat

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
    given: Axis | None = None
    """Where the user has put the blocks, for a value that is no operand of a real product."""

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


def precision_for(x: Array) -> lax.Precision:
    """By default a GPU would round float32 operands to TF32, and a TPU to bfloat16."""
    return lax.Precision.DEFAULT if x.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
