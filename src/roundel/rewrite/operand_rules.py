"""One recipe for a product of attention, from those that rules give its two operands."""

import dataclasses

from roundel.ops.bilinear import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from roundel.ops.recipe import Pass, Recipe
from roundel.ops.values import ForValue
from roundel.rewrite import patterns
from roundel.rewrite.refusals import rounds_only_weights
from roundel.rewrite.sites import Site

_FLOAT = Pass(None, None)


def check_quantizer(recipe: ForValue, site: Site, is_named: bool) -> None:
    if not is_named:
        raise TypeError(
            f"The product at {site.path} needs a Recipe, such as Recipe.uniform(format) or "
            f"'weights:FORMAT', and not the quantizer {recipe}. That is for an operand of "
            "attention, or for a marked value: write 'NAME (value)' if a weight has its name."
        )
    if recipe.axis != -1 or recipe.input_grad.left is not None:
        raise ValueError(
            f"The product at {site.path} chooses its operands' axes, and its recipe rounds the "
            "gradients. Leave the quantizer's axis and gradient at their defaults."
        )


def joined(site: Site, of_input: Recipe | None, of_weight: Recipe | None) -> Recipe | None:
    """Each operand as its own recipe treats it. The cotangent is rounded only if both have one."""
    if of_input == of_weight:
        return of_input
    roles = patterns.roles_at(site)
    given = {role: r for role, r in zip(roles, (of_input, of_weight), strict=True) if r is not None}
    names = " and ".join(f"{recipe} for {role}" for role, recipe in given.items())
    if of_weight is None and of_input is not None and rounds_only_weights(of_input):
        raise ValueError(
            f"The recipe {of_input} quantizes weights only, and {roles[0]} is the input of the "
            f"product at {site.path}. Give {roles[0]} a format's name."
        )
    by_input, by_weight = ((_FLOAT,) * 3 if r is None else r.passes for r in (of_input, of_weight))
    # Each backward pass reads the cotangent and one operand, and follows that operand's recipe.
    input_grad, weight_grad = by_weight[INPUT_GRAD], by_input[WEIGHT_GRAD]
    if len(given) < 2:
        input_grad = dataclasses.replace(input_grad, left=None)
        weight_grad = dataclasses.replace(weight_grad, left=None)
    elif weight_grad.left == "reuse":
        weight_grad = dataclasses.replace(weight_grad, left=by_input[INPUT_GRAD].left)
    try:
        passes = _forward(by_input[FORWARD], by_weight[FORWARD]), input_grad, weight_grad
        return None if all(each.is_exact for each in passes) else Recipe(*passes, name=names)
    except ValueError as error:
        raise ValueError(
            f"The rules give {site.path} {names}, which do not go together. {error} Or give both "
            "operands one recipe."
        ) from None


def _forward(of_left: Pass, of_right: Pass) -> Pass:
    """Each one's operand, and the transform and the accumulator that either asks for."""
    settings = {dataclasses.replace(each, left=None, right=None) for each in (of_left, of_right)}
    special = settings - {_FLOAT} or {_FLOAT}
    if len(special) > 1:
        raise ValueError("Give their passes the same Hadamard transform and accumulator.")
    return dataclasses.replace(special.pop(), left=of_left.left, right=of_right.right)
