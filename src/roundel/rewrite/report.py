"""A list of a function's products, with what each recipe does to them."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.ops.names import as_recipe
from roundel.ops.product import FORWARD
from roundel.ops.recipe import Recipe
from roundel.ops.slots import Slot
from roundel.ops.stateful import StatefulQuantizer
from roundel.optim.stacking import StackedLike
from roundel.rewrite import choices, display
from roundel.rewrite.floating import FloatRun, checked_plan, compiled
from roundel.rewrite.measuring import Statistics, by_array, measure
from roundel.rewrite.plan import CUSTOM_CALLS
from roundel.rewrite.signatures import with_rounding_key
from roundel.rewrite.sites import Site
from roundel.rewrite.state import QuantizerState, slots_of
from roundel.rewrite.statistics import RESULTS
from roundel.rewrite.tallies import pooled
from roundel.rewrite.tracing import trace
from roundel.rules import Rules

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Row:
    """One site, or one layer of it.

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
      label: a pattern that selects just this site or layer.
      layers: in a scan over stacked weights, a row for each layer. The site's own row pools them.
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
    label: str = ""
    layers: "tuple[Row, ...]" = ()


class _Entry(NamedTuple):
    """All of a row that is known without data."""

    number: int
    path: str
    label: str
    kind: str
    shapes: tuple[tuple[int, ...], ...]
    repeats: int
    flops: int
    recipe: str
    quantized: bool
    layers: "tuple[_Entry, ...]"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Findings:
    """What rows are made of, as a pytree."""

    tallies: dict[int, tuple[Array, Array]]
    """For each layer of each site that was measured, and for all its layers together."""
    entries: tuple[_Entry, ...] = dataclasses.field(metadata={"static": True})
    compared: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @property
    def is_traced(self) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(self.tallies))

    def rows(self) -> tuple[Row, ...]:
        if self.is_traced:
            raise TypeError("A report's rows hold numbers, so read them outside jit.")
        tallies, total = jax.device_get(self.tallies), sum(each.flops for each in self.entries)

        def row(entry: _Entry, found: Array | None, by_layer: Sequence[Any]) -> Row:
            own, *others = (
                [{}] * (1 + len(self.compared)) if found is None else map(by_array, found)
            )
            known = {name: x for name, x in entry._asdict().items() if name != "number"}
            known["layers"] = tuple(map(row, entry.layers, by_layer, [()] * len(entry.layers)))
            compared = dict(zip(self.compared, others, strict=True))
            return Row(
                **known, share=entry.flops / max(total, 1), statistics=own, compared=compared
            )

        def site_row(entry: _Entry) -> Row:
            if entry.number not in tallies:
                return row(entry, None, [None] * len(entry.layers))
            by_layer, whole = tallies[entry.number]
            return row(entry, whole, list(by_layer.reshape(-1, *whole.shape)))

        return tuple(map(site_row, self.entries))


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `report_matmuls` found. Print it for a table. It is a pytree, so `jit` can return it."""

    rows: tuple[Row, ...]
    """One for each site, in the function's order."""

    def __getattr__(self, name: str) -> tuple[Row, ...]:
        # Under jit there are no numbers yet, so the rows are made when they are first read.
        if name != "rows":
            raise AttributeError(f"A Report has no {name!r}.")
        vars(self)["rows"] = vars(self)["_findings"].rows()
        return self.rows

    def tree_flatten(self) -> tuple[tuple[_Findings | None], tuple[Row, ...] | None]:
        findings = vars(self).get("_findings")
        return (findings,), None if findings else self.rows

    @classmethod
    def tree_unflatten(cls, rows: tuple[Row, ...] | None, parts: Sequence[_Findings]) -> "Report":
        report = object.__new__(cls)
        vars(report).update({"_findings": parts[0]} if rows is None else {"rows": rows})
        return report

    @property
    def quantized_share(self) -> float:
        """The share of the FLOPs that is quantized."""
        layers = (layer for row in self.rows for layer in row.layers or [row])
        return sum(layer.share for layer in layers if layer.quantized)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A map of each result's signal-to-noise ratio, layers against recipes; saved to `path`."""
        figure = display.plot(self.rows)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure

    def __repr__(self) -> str:
        if (findings := vars(self).get("_findings")) and findings.is_traced:
            return f"Report({len(findings.entries)} sites, traced)"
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
    stacked: StackedLike = None,
) -> Callable[..., Report]:
    """Like `quantize_matmuls`, but the function that it returns gives a `Report`.

    Called with a `jax.ShapeDtypeStruct` for the batch, it lists the sites and runs nothing. Called
    with arrays, it runs `fn` once in float and measures each site on the operands that it sees, so
    no site's figures hold the errors of another. nnx objects are left as they were. Rules whose
    quantizers have state need a `quantizer_state`.

    Args:
      fn, recipe_or_rules, stacked: as for `quantize_matmuls`.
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

    def report(
        params: Any, args: Any, kwargs: Any, rounding_key: Any, state: QuantizerState | None
    ) -> Report:
        traced = trace(fn, params, args, kwargs, stacked)
        plan = checked_plan(rules, traced)
        tallies = {}
        if not any(isinstance(x, jax.ShapeDtypeStruct) for x in traced.values):
            run = FloatRun.of(traced, plan, rounding_key)
            slots = slots_of(state, [rules], plan.sites_and_marks)
            tallies = _measured(run, rules, list(others.values()), gradients, slots)
        elif others:
            raise ValueError("Recipes are compared on data. Pass arrays, not only their shapes.")
        entries = tuple(_entry(rules, site) for site in plan.all_sites)
        return Report.tree_unflatten(None, [_Findings(tallies, entries, tuple(others))])

    return with_rounding_key(fn, report, "quantizer_state")


def _measured(
    run: FloatRun,
    rules: Rules[Recipe | None],
    others: Sequence[Recipe],
    gradients: bool,
    slots: dict[int, Slot],
) -> dict[int, tuple[Array, Array]]:
    """Tallies with a column for the rules and one for each other recipe: by layer, and pooled."""
    decided = {site: choices.decide(rules, site) for site in run.plan.sites_and_marks}

    def recipes_at(site: Site) -> list[Recipe | None]:
        tried = (None if site.is_mark or choices.refusal(r, site) else r for r in others)
        decisions = [*decided[site].decisions, *(choices.adapt(each, site) for each in tried)]
        return [decision.recipe for decision in decisions]

    def by_layer_and_pooled(site: Site, found: Array) -> tuple[Array, Array]:
        # Where layers differ, each has tried every layer's recipe, and keeps its own.
        if isinstance(decision := decided[site], choices.ByLayer):
            rest = np.arange(len(others)) + len(decision.decisions)
            kept = np.stack(np.broadcast_arrays(decision.table, *rest), -1)
            found = jnp.take_along_axis(found, kept[..., None, None, None], kept.ndim - 1)
        return found, pooled(found, tuple(range(len(site.layers))))

    def work(run: FloatRun, slots: dict[int, Slot]) -> dict[int, tuple[Array, Array]]:
        found = measure(run, {site.number: recipes_at(site) for site in decided}, gradients, slots)
        return {site.number: by_layer_and_pooled(site, x) for site, x in found.items()}

    # Without jit, sites of one shape share a compilation, but a loop is compiled at each call.
    inlined = ("jit", "closed_call", "call", *CUSTOM_CALLS)
    if all(each.eqn.primitive.name in inlined for each in run.plan.containers()):
        return work(run, slots)
    return compiled(work, run, slots)(run, slots)


def _entry(rules: Rules[Recipe | None], site: Site) -> _Entry:
    kind = site.eqn.primitive.name if site.stage == FORWARD else RESULTS[site.stage]

    def entry(layer: tuple[int, ...] | None, parts: int, layers: tuple[_Entry, ...]) -> _Entry:
        decision = choices.decide(rules, site, layer)
        names = site.number, site.path, site.pattern(layer or ()), kind
        sizes = site.shapes, site.repeats // parts, site.flops // parts
        return _Entry(*names, *sizes, decision.label, bool(decision.quantized), layers)

    indices = np.ndindex(site.layers) if site.layers else ()
    return entry(None, 1, tuple(entry(each, math.prod(site.layers), ()) for each in indices))


def _by_name(recipes: Sequence[Recipe | str]) -> dict[str, Recipe]:
    named: dict[str, Recipe] = {}
    for recipe in map(as_recipe, recipes):
        if any(isinstance(each, StatefulQuantizer) for each in recipe.quantizers):
            raise ValueError(
                f"The recipe {recipe} has state, so it cannot be compared. Make a report of it "
                "alone, with its quantizer_state."
            )
        if named.setdefault(recipe.name, recipe) != recipe:
            raise ValueError(
                f"Two recipes to compare are both named {recipe.name!r}. Tell them apart with "
                "dataclasses.replace(recipe, name=...)."
            )
    return named
