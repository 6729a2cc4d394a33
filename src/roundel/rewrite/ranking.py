"""Layers and passes in the order of the harm that a narrow recipe does them, and rules from it."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from roundel.ops.names import as_recipe
from roundel.ops.product import FORWARD
from roundel.ops.recipe import Recipe
from roundel.optim.stacking import StackedLike
from roundel.rewrite import choices
from roundel.rewrite.budgets import mixed, worth_widening
from roundel.rewrite.effects import Trials
from roundel.rewrite.floating import FloatRun
from roundel.rewrite.plan import plan_of
from roundel.rewrite.signatures import with_rounding_key
from roundel.rewrite.state import QuantizerState, slots_of
from roundel.rewrite.statistics import PASSES
from roundel.rewrite.tables import table
from roundel.rewrite.tracing import trace

_SLACK = 1e-9
"""So that a budget which some choice meets exactly, such as 23/28, is not missed by rounding."""


@dataclasses.dataclass(frozen=True)
class Effect:
    """What happens when one pass of one layer is narrow, and all else is float.

    Attributes:
      site, layer: patterns for the site, and for this layer of it. Outside a scan they are equal.
      stage: "forward", "input_grad" or "weight_grad".
      share: of the FLOPs of all three passes of every site.
      loss: how far the loss rises, without the part that changes sign with the rounding error.
      gradient: the squared error of each leaf's gradient over its squared norm, as a mean over the
        weights.
      harm: the mean of its share of every `loss` and its share of every `gradient`.
    """

    site: str
    layer: str
    stage: str
    share: float
    loss: float
    gradient: float
    harm: float


@dataclasses.dataclass(frozen=True, repr=False)
class Ranking:
    """What `rank_matmuls` found. Print it for a table.

    Attributes:
      effects: the most harm for each FLOP first.
      left_out: the labels of the sites that cannot follow the narrow recipe.
      wide_in_float: the labels of the sites where the wide recipe rounds nothing, as a
        weights-only one does in attention.
    """

    effects: tuple[Effect, ...]
    narrow: Recipe
    wide: Recipe | None
    budget: float
    left_out: tuple[str, ...]
    wide_in_float: tuple[str, ...] = ()

    @property
    def widened(self) -> list[Effect]:
        """The passes that `rules` gives the wide recipe."""
        allowance = sum(each.share for each in self.effects) - self.budget + _SLACK
        harms, shares = ([getattr(x, name) for x in self.effects] for name in ("harm", "share"))
        chosen = worth_widening(harms, shares, allowance)
        return [each for each, is_wide in zip(self.effects, chosen, strict=True) if is_wide]

    @property
    def narrow_share(self) -> float:
        """The share of the FLOPs that `rules` leaves narrow: at least `budget`."""
        widened = set(self.widened)
        return round(sum(each.share for each in self.effects if each not in widened), 12)

    @property
    def rules(self) -> list[tuple[str, Recipe | None]]:
        """Rules for `quantize_matmuls` that meet the budget."""
        stages: dict[str, dict[str, set[int]]] = {}
        for each in self.effects:
            stages.setdefault(each.site, {})[each.layer] = set()
        for each in self.widened:
            stages[each.site][each.layer].add(PASSES.index(each.stage))
        rules: list[tuple[str, Recipe | None]] = [(label, None) for label in self.left_out]
        for site, layers in stages.items():
            first, *rest = layers.values()
            alike = {site: first} if all(other == first for other in rest) else layers
            wide = self._wide_at(site)
            rules += [(name, mixed(self.narrow, wide, s)) for name, s in alike.items() if s]
        return [*rules, ("*", self.narrow)]

    def with_budget(self, budget: float) -> "Ranking":
        """The same measurements, for another budget."""
        _check_budget(budget, sum(each.share for each in self.effects), self.narrow)
        return dataclasses.replace(self, budget=budget)

    def _wide_at(self, site: str) -> Recipe | None:
        return None if site in self.wide_in_float else self.wide

    def __repr__(self) -> str:
        widened = set(self.widened)

        def line(each: Effect) -> list[str]:
            recipe = str((self._wide_at(each.site) or "float") if each in widened else self.narrow)
            loss = f"{each.loss:.2e}" if each.stage == PASSES[FORWARD] else ""
            figures = f"{each.share:.1%}", loss, f"{each.gradient:.2e}", f"{each.harm:.1%}"
            return [each.layer, each.stage, recipe, *figures]

        header = ["site", "pass", "recipe", "FLOPs", "loss", "gradient", "harm"]
        kept = min(1, sum(each.harm for each in self.effects if each not in widened))
        summary = (
            f"{self.narrow_share:.1%} of the FLOPs in {self.narrow}, with {kept:.1%} of the harm"
        )
        return f"{table(header, list(map(line, self.effects)), 3)}\n\n{summary}"


def rank_matmuls(
    fn: Callable[..., Any],
    narrow: Recipe | str,
    *,
    wide: Recipe | str | None = None,
    budget: float = 0.9,
    stacked: StackedLike = None,
) -> Callable[..., Ranking]:
    """Find the layers and passes that suffer most from a recipe, and rules that spare them.

    Each pass of each layer is tried in turn on one batch, with all others in float. That compiles
    one program, and runs it four times for each layer of each site.

    Args:
      fn: as for `quantize_matmuls`. Its first float result is the loss.
      narrow: the recipe for most of the model.
      wide: the recipe for the passes that are spared, or None for float.
      budget: the least share of the FLOPs that stays narrow.
      stacked: as for `quantize_matmuls`.

    Returns:
      A function with the arguments of `quantize_matmuls`'s, which gives a `Ranking`. Call it
      outside `jit`. Its `rounding_key` may be left out.

    >>> import jax.numpy as jnp
    >>> params = {"coarse": jnp.full((2, 2), 0.3), "on_grid": jnp.eye(2)}
    >>> loss = lambda p, x: jnp.sum((x @ p["coarse"]) ** 2 + (x @ p["on_grid"]) ** 2)
    >>> ranking = rank_matmuls(loss, "fixed8.2", wide="fixed16.8", budget=0.8)(params, jnp.eye(2))
    >>> [(pattern, str(recipe)) for pattern, recipe in ranking.rules]
    [('coarse', 'fixed8.2, forward in fixed16.8'), ('*', 'fixed8.2')]
    """
    narrow_recipe, wide_recipe = as_recipe(narrow), None if wide is None else as_recipe(wide)
    _check_budget(budget, 1, narrow_recipe)

    def rank(
        params: Any, args: Any, kwargs: Any, rounding_key: Any, state: QuantizerState | None
    ) -> Ranking:
        traced = trace(fn, params, args, kwargs, stacked)
        plan = plan_of(traced)
        arrays = [*traced.values, *plan.consts]
        if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in arrays):
            raise TypeError("A ranking runs the loss many times. Make it from arrays, outside jit.")
        forward = [site for site in plan.all_sites if site.stage == FORWARD]
        left_out = [site.label for site in forward if choices.refusal(narrow_recipe, site)]
        rules = choices.recipe_rules([*((x, None) for x in left_out), ("*", narrow_recipe)])
        choices.check(rules, plan.sites, plan.rule_sites)
        decided = {site: choices.decide(rules, site).recipe for site in plan.sites}
        recipes = {site: r for site, r in decided.items() if r and site.stage == FORWARD}
        total = max(1, sum(site.flops for site in plan.sites if site.stage == FORWARD))
        _check_budget(budget, sum(site.flops for site in recipes) / total, narrow_recipe)

        wide_in_float = [x.label for x in recipes if not choices.adapt(wide_recipe, x).recipe]

        run, slots = FloatRun.of(traced, plan, rounding_key), slots_of(state, [rules], plan.sites)
        trials = Trials(run, {site.number: recipe for site, recipe in recipes.items()}, slots)
        if not math.isfinite(trials.loss):
            raise ValueError(f"The loss is {trials.loss} in float, so nothing can be ranked by it.")
        effects = []
        for site in recipes:
            for *layer, stage in np.ndindex(*site.layers, len(PASSES)):
                share = site.flops / total / math.prod(site.layers) / len(PASSES)
                names = site.label, site.pattern(layer), PASSES[stage]
                effects.append(Effect(*names, share, *trials.effects(site, tuple(layer), stage), 0))
        apart = tuple(left_out), tuple(wide_in_float)
        return Ranking(_by_harm(effects), narrow_recipe, wide_recipe, budget, *apart)

    return with_rounding_key(fn, rank, "quantizer_state")


def _by_harm(effects: Sequence[Effect]) -> tuple[Effect, ...]:
    """The effects with their harm filled in. One that is not finite outweighs all others."""
    measures = np.array([[each.loss, each.gradient] for each in effects]).reshape(-1, 2)
    is_finite = np.isfinite(measures).all(1)
    measures = np.where(is_finite[:, None], measures, 0).clip(0)
    totals = measures.sum(0)
    shares = (measures / np.where(totals > 0, totals, 1)).sum(1) / max(1, np.sum(totals > 0))
    harms = np.where(is_finite, shares, np.inf).tolist()
    harmed = [dataclasses.replace(x, harm=harm) for x, harm in zip(effects, harms, strict=True)]
    return tuple(sorted(harmed, key=lambda each: -each.harm / max(each.share, _SLACK)))


def _check_budget(budget: float, reachable: float, narrow: Recipe) -> None:
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not 0 <= budget <= 1:
        raise ValueError(
            f"budget is the share of the FLOPs that stays narrow, from 0 to 1, not {budget!r}."
        )
    if budget > reachable + _SLACK:
        raise ValueError(
            f"Only {reachable:.1%} of the FLOPs can follow {narrow}, so a budget of {budget:.1%} "
            "cannot be met. report_matmuls lists the sites that stay as they are."
        )
