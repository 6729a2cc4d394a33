"""Which recipe each site follows, and why one follows none."""

import dataclasses
import itertools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roundel.arrays.quantize import Quantizer, as_quantizer
from roundel.formats.base import Format
from roundel.ops.bilinear import FORWARD
from roundel.ops.names import as_recipe, parse_recipe
from roundel.ops.phases import RecipeOrRules as RecipeOrRules
from roundel.ops.recipe import Recipe
from roundel.ops.values import ForValue
from roundel.rewrite import operand_rules, patterns
from roundel.rewrite.equations import is_quantized_already
from roundel.rewrite.plan import closure_sites
from roundel.rewrite.refusals import quantizes_only_weights, rounds_only_weights
from roundel.rewrite.refusals import refusal as refusal
from roundel.rewrite.sites import Site
from roundel.rewrite.tracing import Traced
from roundel.rules import Pattern, Rules, as_rules, shadowed_error, uncovered_error


class Decision(NamedTuple):
    """The recipe as it applies at one site, and the words for it in a report."""

    recipe: Recipe | None
    label: str
    quantized: bool

    @property
    def decisions(self) -> "tuple[Decision, ...]":
        return (self,)


@dataclasses.dataclass(frozen=True, eq=False)
class ByLayer:
    """The decisions at a site in a scan, where the rules treat its layers differently."""

    site: Site
    decisions: tuple[Decision, ...]
    table: np.ndarray
    """Each layer's place in `decisions`. Its shape is `site.layers`."""

    @property
    def recipe(self) -> Recipe | None:
        raise ValueError(
            f"The rules give the layers of {self.site.path} different recipes ({self.label}), "
            "which cannot be done here. Give them all the same one."
        )

    @property
    def label(self) -> str:
        """Such as "mxfp4 @0:2, float: by rule @2"."""
        spans = [patterns.spans(self.table == index) for index in range(len(self.decisions))]
        return ", ".join(f"{d.label} {s}" for d, s in zip(self.decisions, spans, strict=True))

    @property
    def quantized(self) -> float:
        """The share of the layers that are quantized."""
        return float(np.array([each.quantized for each in self.decisions])[self.table].mean())


def recipe_rules(recipe_or_rules: RecipeOrRules) -> Rules[Recipe | None]:
    """Rules with a `Recipe` or None for each pattern."""

    def read(pattern: Pattern, value: object) -> Recipe | None:
        # "*" is for whole products, which take recipes.
        if pattern != "*" and (isinstance(value, Format) or callable(value)):
            return ForValue.of(as_quantizer(value))
        return None if value is None else as_recipe(value)  # type: ignore[arg-type]

    return Rules([(p, read(p, value)) for p, value in as_rules(recipe_or_rules).pairs])


def check(
    rules: Rules[Recipe | None], sites: Sequence[Site], rule_sites: Sequence[Site] = ()
) -> None:
    """Refuse rules that miss a site or match none, and recipes that would change nothing."""
    _check_patterns(rules, [*sites, *rule_sites])
    if any([decide(rules, site).quantized for site in sites]):
        return
    asked = [recipe for _, recipe in rules.pairs if recipe is not None]
    if sites and asked and all(map(rounds_only_weights, asked)):
        raise ValueError(
            f"The recipe {asked[0]} quantizes weights only, but no product takes one from the "
            "first argument. Pass the weights there, as in fn(params, x), not through a closure."
        )
    if sites and asked and not any(site.weight or site.is_integer for site in sites):
        raise ValueError(
            "The rules leave every product in float, since none takes a weight from the first "
            "argument. Pass the weights there, as in fn(params, x), not through a closure."
        )


def _check_patterns(rules: Rules[Recipe | None], sites: Sequence[Site]) -> None:
    winners = [_winners(rules, site) for site in sites]
    for pattern in rules.idle({index for each in winners for index in each.flat}):
        if not any(patterns.selects_any(pattern, site) for site in sites):
            raise patterns.unmatched(pattern, sites)
        # The first layer may be the last too, or have a rule of its own.
        if pattern not in patterns.ENDS:
            raise shadowed_error(pattern)
    missed = (site for site, own in zip(sites, winners, strict=True) if (own < 0).any())
    if uncovered := [site.path for site in missed if not site.is_mark]:
        raise uncovered_error(list(dict.fromkeys(uncovered)))
    for pattern, _ in rules.pairs:
        if patterns.means_weight_by_mistake(pattern, sites):
            warnings.warn(
                f"The pattern {pattern!r} names this model's weights, and no operand of attention. "
                "For those, write 'activations/k' and the like. For the weights without this "
                "warning, give their whole paths, with a leading '/'.",
                stacklevel=6,
            )


def warn_of_closures(rules: Rules[Recipe | None], traced: Traced, sites: Sequence[Site]) -> None:
    """Warn where a weights-only recipe seems to miss a weight, because `fn` closes over it.

    A loss may as well close over its batch, so this goes by custom: a weight is on the right.
    """
    if not any(recipe is not None and rounds_only_weights(recipe) for _, recipe in rules.pairs):
        return
    for site, closure in zip(sites, closure_sites(traced), strict=True):
        recipe = rules.pairs[_winners(rules, site).max(initial=0)][1]
        closes_over_matrix = any(len(view.shape) >= 2 for view in closure.weight)
        if recipe is None or not rounds_only_weights(recipe) or not closes_over_matrix:
            continue
        on_the_right = closure.weight_side == 1 and site.stage == FORWARD
        is_one_array = site.names == ("params",)
        if not site.weight and on_the_right and not decide(rules, site).quantized:
            outcome = f"leaves the product at {site.path} in float"
        elif is_one_array and (on_the_right or len(site.weight[0].shape) < 2):
            outcome = "rounds the first argument, which looks like an input"
        else:
            continue
        warnings.warn(
            f"The recipe {recipe} {outcome}, and does not round the matrix that the function "
            "closes over. Weights go in the first argument, as in fn(params, x). If that matrix "
            "is no weight, pass it as a later argument.",
            stacklevel=5,
        )
        return


def decide(
    rules: Rules[Recipe | None], site: Site, layer: Sequence[int] | None = None
) -> Decision | ByLayer:
    """What the rules say of a site, or of one `layer`: an index for each of `site.layers`."""
    winners = _winners(rules, site)
    # Only a product in a custom rule is first seen this late.
    if (winners < 0).any() and not site.is_mark:
        raise ValueError(
            f"No rule covers {site.path!r}, a product in a custom derivative. End the rules with a "
            'pattern for the rest, such as ("*", None).'
        )
    if layer is not None:
        return _decision(rules, site, winners[tuple(layer)])
    decisions: list[Decision] = []
    table = np.zeros(site.layers, np.int32)
    for index in np.ndindex(site.layers):
        if (decision := _decision(rules, site, winners[index])) not in decisions:
            decisions.append(decision)
        table[index] = decisions.index(decision)
    if len(decisions) > 1:
        return ByLayer(site, tuple(decisions), table)
    return decisions[0] if decisions else Decision(None, "float: no layers", False)


def _winners(rules: Rules[Recipe | None], site: Site) -> np.ndarray:
    """The rule that decides each [*layer, name, operand], or -1."""
    roles = patterns.roles_at(site)
    winners = np.full((*site.layers, len(site.names), len(roles)), -1)
    for (i, name), (j, role) in itertools.product(enumerate(site.names), enumerate(roles)):
        own = winners[..., i, j]
        for index, (pattern, _) in enumerate(rules.pairs):
            own[(own < 0) & patterns.selected(pattern, site, name, role)] = index
            if (own >= 0).all():
                break
    return winners


def _decision(rules: Rules[Recipe | None], site: Site, winners: np.ndarray) -> Decision:
    """For one layer, from the rule that decides each [name, operand]."""
    if site.is_mark:
        return _for_mark(site, rules.pairs[winners.item()][1] if winners.item() >= 0 else None)
    recipes, *others = [[rules.pairs[index][1] for index in row] for row in winners]
    if any(other != recipes for other in others) and not is_quantized_already(site.eqn):
        raise ValueError(
            f"The model joins {site.path} into one operand, but the rules give them different "
            "recipes. Give them all the same one."
        )
    roles = patterns.roles_at(site)
    named = [
        patterns.names_operand(rules.pairs[index][0], site, role)
        for index, role in zip(winners[0], roles, strict=True)
    ]
    for recipe, is_named in zip(recipes, named, strict=True):
        if isinstance(recipe, ForValue):
            operand_rules.check_quantizer(recipe, site, is_named)
    if not any(named) and recipes[0] == recipes[-1]:
        return adapt(recipes[0], site)
    # Keys and values stand where weights do, but only a rule that names them says they are.
    for side, recipe in enumerate(recipes):
        if recipe is not None and not (named[side] or site.weight):
            recipes[side] = _with_no_weight(recipe)
    return adapt(operand_rules.joined(site, *recipes), site, as_weight=True)


def _for_mark(mark: Site, recipe: Recipe | None) -> Decision:
    """A marked value takes a quantizer, or a format's name."""
    if recipe is None:
        return Decision(None, "float: as it is", False)
    if not isinstance(recipe, ForValue):
        try:
            is_name = recipe == parse_recipe(recipe.name)
            recipe = ForValue.of(Quantizer(recipe.name)) if is_name else None
        except ValueError:
            recipe = None
    if recipe is None:
        raise ValueError(
            f"{mark.label} is one value, and its rule has a recipe, which is for products. Give "
            "it a format's name or a Quantizer, such as Quantizer('mxfp8', gradient='mxfp8')."
        )
    if mark.obstacle:
        raise ValueError(f"{mark.label} is {mark.obstacle}, which cannot be quantized.")
    if mark.has_own_gradient and not recipe.is_straight:
        raise ValueError(
            f"The function makes the gradient of {mark.label} itself, by jax.grad or a custom "
            "rule, so its quantizer could not round or mask that. Take the gradient outside "
            "quantize_matmuls, or leave the quantizer's gradient straight."
        )
    return Decision(recipe.times_one(), recipe.name, True)


def adapt(recipe: Recipe | None, site: Site, as_weight: bool = False) -> Decision:
    """A recipe, less the parts that have nothing to do at this site.

    With `as_weight`, a weights-only recipe applies even if no operand comes from `params`.
    """
    if is_quantized_already(site.eqn):
        return Decision(None, "its own recipe", True)
    if site.is_integer:
        return Decision(None, "exact: integers", False)
    codes = f"codes in {site.stored}"
    if site.stored and (recipe is None or rounds_only_weights(recipe)):
        return Decision(None, codes, True)
    if recipe is None:
        return Decision(None, "float: by rule", False)
    if not (site.weight or as_weight) and (recipe := _with_no_weight(recipe)) is None:
        return Decision(None, "float: no weight", False)
    if reason := refusal(recipe, site):
        raise ValueError(
            f"The product at {site.path} cannot follow {recipe}. {reason} To leave it as it is, "
            f"put the rule ({site.label!r}, None) first."
        )
    if site.stored:
        return Decision(_keeping_the_weight(recipe), f"{recipe}, {codes}", True)
    return Decision(recipe, str(recipe), True)


def _with_no_weight(recipe: Recipe) -> Recipe | None:
    """What is left of a recipe at a product of two activations."""
    if recipe.needs_weight or rounds_only_weights(recipe):
        return None
    if recipe.quantizers and quantizes_only_weights(recipe):
        return dataclasses.replace(_keeping_the_weight(recipe), name=f"the sums of {recipe}")
    return recipe


def _keeping_the_weight(recipe: Recipe) -> Recipe:
    forward, input_grad = (
        dataclasses.replace(each, right=None) for each in (recipe.forward, recipe.input_grad)
    )
    return dataclasses.replace(recipe, forward=forward, input_grad=input_grad)
