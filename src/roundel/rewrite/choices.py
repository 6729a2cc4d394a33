"""Which recipe each site follows, and why one follows none."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from roundel.arrays.quantize import Quantizer
from roundel.ops.conv import Convolution
from roundel.ops.names import as_recipe
from roundel.ops.product import FORWARD
from roundel.ops.recipe import Recipe
from roundel.rewrite.plan import closure_sites, is_quantized_already
from roundel.rewrite.sites import Site
from roundel.rewrite.tracing import Traced
from roundel.rules import Rules, RulesLike, as_rules

RecipeOrRules: TypeAlias = Recipe | str | RulesLike[Recipe | str | None] | None


class Decision(NamedTuple):
    """The recipe as it applies at one site, and the words for it in a report."""

    recipe: Recipe | None
    label: str
    quantized: bool


def recipe_rules(recipe_or_rules: RecipeOrRules) -> Rules[Recipe | None]:
    return as_rules(recipe_or_rules).map(lambda value: None if value is None else as_recipe(value))


def check(
    rules: Rules[Recipe | None], sites: Sequence[Site], rule_sites: Sequence[Site] = ()
) -> None:
    """Refuse rules that miss a site or match none, and recipes that would change nothing."""
    names = (name for site in (*sites, *rule_sites) for name in site.names)
    rules.resolve(list(dict.fromkeys(names)))
    if any([decide(rules, site).quantized for site in sites]):
        return
    asked = [recipe for _, recipe in rules.pairs if recipe is not None]
    if sites and asked and all(map(_needs_a_weight, asked)):
        raise ValueError(
            f"The recipe {asked[0]} quantizes weights only, but no product takes one from the "
            "first argument. Pass the weights there, as in fn(params, x), not through a closure."
        )
    if sites and asked and not any(site.weight or site.is_integer for site in sites):
        raise ValueError(
            "The rules leave every product in float, since none takes a weight from the first "
            "argument. Pass the weights there, as in fn(params, x), not through a closure."
        )


def warn_of_closures(rules: Rules[Recipe | None], traced: Traced, sites: Sequence[Site]) -> None:
    """Warn where a weights-only recipe seems to miss a weight, because `fn` closes over it.

    A loss may as well close over its batch, so this goes by custom: a weight is on the right.
    """
    if not any(recipe is not None and _needs_a_weight(recipe) for _, recipe in rules.pairs):
        return
    for site, closure in zip(sites, closure_sites(traced), strict=True):
        recipe = _recipe_of(rules, site.names[0])
        closes_over_matrix = any(len(view.shape) >= 2 for view in closure.weight)
        if recipe is None or not _needs_a_weight(recipe) or not closes_over_matrix:
            continue
        on_the_right = closure.weight_side == 1 and site.stage == FORWARD
        is_one_array = site.names == ("params",)
        if not site.weight and on_the_right:
            outcome = f"leaves the product at {site.path} in float"
        elif is_one_array and (on_the_right or len(site.weight[0].shape) < 2):
            outcome = "rounds the first argument, which looks like an input"
        else:
            continue
        warnings.warn(
            f"The recipe {recipe} {outcome}, and does not round the matrix that the function "
            "closes over. Weights go in the first argument, as in fn(params, x). If that matrix "
            "is no weight, pass it as a later argument.",
            stacklevel=4,
        )
        return


def decide(rules: Rules[Recipe | None], site: Site) -> Decision:
    """What the rules say of a site."""
    recipes = [_recipe_of(rules, name) for name in site.names]
    if any(recipe != recipes[0] for recipe in recipes) and not is_quantized_already(site.eqn):
        raise ValueError(
            f"The model joins {site.path} into one operand, but the rules give them different "
            "recipes. Give them all the same one."
        )
    return adapt(recipes[0], site)


def adapt(recipe: Recipe | None, site: Site) -> Decision:
    """A recipe, less the parts that have nothing to do at this site."""
    if is_quantized_already(site.eqn):
        return Decision(None, "its own recipe", True)
    if site.is_integer:
        return Decision(None, "exact: integers", False)
    codes = f"codes in {site.stored}"
    if site.stored and (recipe is None or _needs_a_weight(recipe)):
        return Decision(None, codes, True)
    if recipe is None:
        return Decision(None, "float: by rule", False)
    if _needs_a_weight(recipe) and not site.weight:
        return Decision(None, "float: no weight", False)
    if reason := refusal(recipe, site):
        raise ValueError(
            f"The product at {site.path} cannot follow {recipe}. {reason} To leave it as it is, "
            f"put the rule ({site.names[0]!r}, None) first."
        )
    if site.stored:
        return Decision(_keeping_the_weight(recipe), f"{recipe}, {codes}", True)
    return Decision(recipe, str(recipe), True)


def refusal(recipe: Recipe, site: Site) -> str | None:
    """Why the site cannot follow the recipe, if it cannot."""
    if site.obstacle:
        return f"It is computed {site.obstacle}, which cannot be quantized."
    # The forward site stands for its gradients, whose groups lie on other axes.
    if isinstance(operation := (site.origin or site).operation, Convolution):
        try:
            operation.check(recipe)
        except ValueError as error:
            return str(error)
    return None


def _recipe_of(rules: Rules[Recipe | None], name: str) -> Recipe | None:
    index = rules.first_match(name)
    if index is None:  # Only a product in a custom rule is first seen this late.
        raise ValueError(
            f"No rule covers {name!r}, a product in a custom derivative. End the rules with a "
            'pattern for the rest, such as ("*", None).'
        )
    return rules.pairs[index][1]


def _needs_a_weight(recipe: Recipe) -> bool:
    weights = (recipe.forward.right, recipe.input_grad.right)
    return len(recipe.quantizers) == sum(isinstance(each, Quantizer) for each in weights)


def _keeping_the_weight(recipe: Recipe) -> Recipe:
    forward, input_grad = (
        dataclasses.replace(each, right=None) for each in (recipe.forward, recipe.input_grad)
    )
    return dataclasses.replace(recipe, forward=forward, input_grad=input_grad)
