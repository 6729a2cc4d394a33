"""One of a product's three passes: how its operands are rounded, and how they are summed."""

import dataclasses
from typing import Literal, TypeAlias

from roundel.arrays.quantize import Quantizer, QuantizerLike, as_quantizer, require_usual_call
from roundel.formats.base import is_integer
from roundel.ops.accumulators import Accumulator, as_accumulator

Operand: TypeAlias = Quantizer | Literal["reuse"] | None


@dataclasses.dataclass(frozen=True, init=False)
class Pass:
    """How the two operands of one product are treated.

    A quantizer starts from the original operand, and its blocks follow this product's own
    contracted axes.

    Args:
      left, right: for each operand, a `Quantizer` (a bare format rounds to nearest), a function
        `f(x, *, key, axis)`, None to stay in float, or "reuse" to take the copy that an earlier
        pass made.
      hadamard: first rotate runs of this length along the contracted axis of both operands, by a
        Hadamard matrix with random signs. That spreads outliers, and keeps the exact product.
      fresh_signs: draw those signs from each call's key. Otherwise they are fixed.
      requantize: in a backward pass, round the forward pass's copy of the right operand again, and
        not the original. With unbiased rounding, that gives the quantized model's own gradient.
      accumulator: how the products are summed: an `Accumulator`, or a name such as "h100". With
        None they are summed in float32.
    """

    left: Operand
    right: Operand
    hadamard: int
    fresh_signs: bool
    requantize: bool
    accumulator: Accumulator | None

    def __init__(
        self,
        left: Operand | QuantizerLike,
        right: Operand | QuantizerLike,
        hadamard: int = 0,
        *,
        fresh_signs: bool = False,
        requantize: bool = False,
        accumulator: Accumulator | str | None = None,
    ) -> None:
        if not is_integer(hadamard) or hadamard < 0 or hadamard & (hadamard - 1):
            raise ValueError(f"hadamard must be a power of two, or 0 for none, not {hadamard!r}.")
        if fresh_signs and not hadamard:
            raise ValueError("fresh_signs belongs to a Hadamard transform. Give hadamard=n too.")
        if requantize and right == "reuse":
            raise ValueError('"reuse" takes the forward copy as it is. Leave out requantize.')
        vars(self).update(left=_operand(left), right=_operand(right), hadamard=int(hadamard))
        vars(self).update(fresh_signs=bool(fresh_signs), requantize=bool(requantize))
        vars(self).update(accumulator=None if accumulator is None else as_accumulator(accumulator))

    @property
    def quantizers(self) -> list[Quantizer]:
        return [operand for operand in (self.left, self.right) if isinstance(operand, Quantizer)]

    @property
    def needs_key(self) -> bool:
        sums_at_random = self.accumulator is not None and self.accumulator.needs_key
        return self.fresh_signs or sums_at_random or any(q.needs_key for q in self.quantizers)

    @property
    def is_exact(self) -> bool:
        """Whether it rounds neither an operand nor a sum."""
        return not self.quantizers and self.accumulator is None


def _operand(operand: Operand | QuantizerLike) -> Operand:
    if operand is None:
        return None
    if operand == "reuse":
        return "reuse"
    quantizer = as_quantizer(operand)
    require_usual_call(quantizer, "a recipe")
    if quantizer.axis != -1 or isinstance(quantizer.gradient, Quantizer):
        raise ValueError(
            "In a recipe, the product chooses each quantizer's axis and the backward passes round "
            'the gradients. Leave axis at its default, and gradient "straight" or "masked".'
        )
    return quantizer
