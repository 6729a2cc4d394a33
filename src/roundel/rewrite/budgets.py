"""Spending a budget of wide FLOPs on the passes that suffer most, and the recipes that result."""

import dataclasses
from collections.abc import Collection, Sequence

from roundel.ops.placing import earlier, operand_at
from roundel.ops.product import FORWARD
from roundel.ops.recipe import Operand, Pass, Recipe
from roundel.rewrite.statistics import PASSES


def worth_widening(harms: Sequence[float], costs: Sequence[float], allowance: float) -> list[bool]:
    """Of passes in the order of their merit, each that does harm and still fits."""
    chosen = []
    for harm, cost in zip(harms, costs, strict=True):
        chosen.append(harm > 0 and cost <= allowance)
        allowance -= cost * chosen[-1]
    return chosen


def mixed(narrow: Recipe, wide: Recipe | None, wide_stages: Collection[int]) -> Recipe | None:
    """The recipe with these passes from `wide`, or in float if that is None, and the rest narrow.

    >>> print(mixed(Recipe.mxfp4(), Recipe.mxfp8(), [FORWARD]))
    mxfp4, forward in mxfp8
    """
    if len(wide_stages) in (0, len(PASSES)):
        return wide if wide_stages else narrow
    sources = [wide if stage in wide_stages else narrow for stage in range(len(PASSES))]

    def operand(source: Recipe, stream: int) -> Operand:
        own = operand_at(source, stream)
        if own != "reuse":
            return own
        if sources[earlier(stream) // 2] is source:
            return "reuse"
        # The earlier pass now makes the other recipe's copy, so this one rounds for itself. It
        # cannot do that with a quantizer that masks its gradient, as a learned step does.
        quantizer = operand_at(source, earlier(stream))
        return None if getattr(quantizer, "gradient", None) == "masked" else quantizer

    def one_pass(stage: int) -> Pass:
        if (source := sources[stage]) is None:
            return Pass(None, None)
        left, right = (operand(source, 2 * stage + side) for side in (0, 1))
        spec, first = source.passes[stage], sources[FORWARD]
        requantize = spec.requantize and not (first and first.forward.hadamard)
        return dataclasses.replace(spec, left=left, right=right, requantize=requantize)

    first, second, third = map(one_pass, range(len(PASSES)))
    if first.is_exact and second.is_exact and third.is_exact:
        return None
    widened = " and ".join(PASSES[stage] for stage in sorted(wide_stages))
    name = f"{narrow}, {widened} in {wide or 'float'}"
    return Recipe(first, second, third, name, needs_weight=narrow.needs_weight)
