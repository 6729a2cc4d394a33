"""A list of a function's products, with what each recipe does to them."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from roundel.ops.names import as_recipe
from roundel.ops.product import FORWARD
from roundel.ops.recipe import Recipe
from roundel.rewrite import choices, display
from roundel.rewrite.measuring import RESULTS, Statistics, Tally, measure
from roundel.rewrite.plan import plan_of
from roundel.rewrite.signatures import with_rounding_key
from roundel.rewrite.sites import Site
from roundel.rewrite.tracing import trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Row:
    """One site.

    Attributes:
      path: what rules match: its weight's path, or its scope and "activations".
      kind: the primitive's name, or the gradient that it computes in a function that calls `grad`.
      shapes: of the input, the weight and the result.
      repeats: how often it runs, in scans and over shards.
      recipe: the recipe's name, or why the site has none.
      quantized: whether a recipe or a `QArray`'s codes decide its operands.
      flops: of the product as the function has it, over all repeats.
      share: of all sites' FLOPs.
      statistics: given a batch, for each operand that the recipe rounds and each pass's result.
      compared: the same, by name, for each recipe in `compare`.
    """

    path: str
    kind: str
    shapes: tuple[tuple[int, ...], ...]
    repeats: int
    recipe: str
    quantized: bool
    flops: int
    share: float
    statistics: dict[str, Statistics]
    compared: dict[str, dict[str, Statistics]]


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `report_matmuls` found. Print it for a table."""

    rows: tuple[Row, ...]

    @property
    def quantized_share(self) -> float:
        """The share of the FLOPs that is quantized."""
        return sum(row.share for row in self.rows if row.quantized)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A map of each product's signal-to-noise ratio, sites against recipes; saved to `path`."""
        figure = display.plot(self.rows)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure

    def __repr__(self) -> str:
        total = sum(row.flops for row in self.rows)
        sites = f"{len(self.rows)} site{'s' * (len(self.rows) != 1)}"
        summary = f"{sites}, {total:,} FLOPs, {self.quantized_share:.1%} quantized"
        return "\n\n".join([*display.tables(self.rows), summary])


def report_matmuls(
    fn: Callable[..., Any],
    recipe_or_rules: choices.RecipeOrRules,
    *,
    compare: Sequence[Recipe | str] = (),
    gradients: bool = True,
) -> Callable[..., Report]:
    """Like `quantize_matmuls`, but the function that it returns gives a `Report`.

    Called with a `jax.ShapeDtypeStruct` for the batch, it lists the sites and runs nothing. Called
    with arrays, it runs `fn` once in float and measures each site on the operands that it sees, so
    no site's figures hold the errors of another. nnx objects are left as they were.

    Args:
      fn, recipe_or_rules: as for `quantize_matmuls`.
      compare: more recipes, each of which is measured at every site.
      gradients: whether to measure the backward passes of `fn`'s first float result. That should
        be the loss; any other gets a Gaussian cotangent.

    >>> import jax.numpy as jnp
    >>> batch = jax.ShapeDtypeStruct((8, 4), jnp.float32)
    >>> report_matmuls(lambda p, x: x @ p["w"], "mxfp8")({"w": jnp.ones((4, 2))}, batch)
    site  product        recipe   FLOPs
    -----------------------------------
    w     [8,4] @ [4,2]  mxfp8   100.0%
    <BLANKLINE>
    1 site, 128 FLOPs, 100.0% quantized
    """
    rules = choices.recipe_rules(recipe_or_rules)
    others = _by_name([compare] if isinstance(compare, str | Recipe) else compare)

    def recipes_at(site: Site) -> tuple[Recipe | None, ...]:
        tried = (None if choices.refusal(r, site) else r for r in others.values())
        return choices.decide(rules, site).recipe, *(choices.adapt(r, site).recipe for r in tried)

    def report(params: Any, args: Any, kwargs: Any, rounding_key: Any) -> Report:
        traced = trace(fn, params, args, kwargs)
        plan = plan_of(traced)
        choices.check(rules, plan.sites, plan.rule_sites)
        choices.warn_of_closures(rules, traced, plan.sites)
        if any(isinstance(x, jax.core.Tracer) for x in [*traced.values, *plan.consts]):
            raise TypeError("A report holds numbers, so make it outside jit, grad and vmap.")
        if not any(isinstance(x, jax.ShapeDtypeStruct) for x in traced.values):
            key = jax.random.key(0) if rounding_key is None else rounding_key
            tally = measure(traced, plan, recipes_at, key, gradients)
        elif others:
            raise ValueError("Recipes are compared on data. Pass arrays, not only their shapes.")
        else:
            tally = Tally()
        total = max(1, sum(site.flops for site in plan.all_sites))

        def row(site: Site) -> Row:
            decision = choices.decide(rules, site)
            return Row(
                path=site.path,
                kind=site.eqn.primitive.name if site.stage == FORWARD else RESULTS[site.stage],
                shapes=site.shapes,
                repeats=site.repeats,
                recipe=decision.label,
                quantized=decision.quantized,
                flops=site.flops,
                share=site.flops / total,
                statistics=tally.statistics(site.number, 0),
                compared={n: tally.statistics(site.number, i) for i, n in enumerate(others, 1)},
            )

        return Report(tuple(map(row, plan.all_sites)))

    return with_rounding_key(fn, report)


def _by_name(recipes: Sequence[Recipe | str]) -> dict[str, Recipe]:
    named: dict[str, Recipe] = {}
    for recipe in map(as_recipe, recipes):
        if named.setdefault(recipe.name, recipe) != recipe:
            raise ValueError(
                f"Two recipes to compare are both named {recipe.name!r}. Tell them apart with "
                "dataclasses.replace(recipe, name=...)."
            )
    return named
