"""One recipe for a product of attention, from those that rules give its two operands."""

import dataclasses

from roundel.ops.recipe import Pass, Recipe
from roundel.ops.values import ForValue
from roundel.rewrite import patterns
from roundel.rewrite.refusals import rounds_only_weights
from roundel.rewrite.sites import Site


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
    passes = []
    for stage in ("forward", "input_grad", "weight_grad"):
        first, second = (getattr(recipe, stage, None) for recipe in (of_input, of_weight))
        if first and second and _settings(first) != _settings(second):
            raise ValueError(
                f"The rules give {site.path} {names}, whose passes differ in more than their "
                "quantizers, as in a Hadamard transform. Give both operands one recipe."
            )
        left = first if stage == "forward" else second and first
        right = first if stage == "weight_grad" else second
        operands = {"left": left and left.left, "right": right and right.right}
        passes.append(dataclasses.replace(first or second, **operands))
    if all(each.is_exact for each in passes):
        return None
    return Recipe(*passes, name=names)


def _settings(spec: Pass) -> Pass:
    return dataclasses.replace(spec, left=None, right=None)
