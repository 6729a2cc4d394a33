"""What recipes would do to the operands that each site sees in a float run of one batch.

A trial is the site's own quantized product, watched as in a training step, beside the float one.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import Array

from roundel.ops.product import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from roundel.ops.recipe import Pass, Recipe
from roundel.ops.slots import Slot
from roundel.rewrite import probes
from roundel.rewrite.floating import FloatRun
from roundel.rewrite.interpreter import Product
from roundel.rewrite.matmuls import under
from roundel.rewrite.sites import Site
from roundel.rewrite.statistics import ARRAYS, Figures
from roundel.rewrite.tallies import LENGTH, Tally, Watcher, tally

PLACES = LEFT, RIGHT, RESULT, FROM_OPERANDS, FROM_SUMS = range(5)
"""A pass's tallies: its operands, its result's whole error, and with an accumulator, two parts."""
Columns: TypeAlias = Mapping[int, Sequence[Recipe | None]]
"""The recipes to try at each site, by its number."""

_EXACT = Recipe(Pass(None, "float32"))
"""Rounds nothing, and sums in the order and at the precision that other recipes do."""


@dataclasses.dataclass(frozen=True)
class Statistics:
    """How far an array is from its float self.

    Attributes:
      snr_db: 10 log10(sum x² / sum error²), which is infinite if nothing changed.
      saturated: of an operand, the share of values that lay outside the format's range.
      flushed: of an operand, the share of values that were not zero and became zero.
      operands_snr_db: of a result with an accumulator, what `snr_db` would be with float32 sums.
      sums_snr_db: the accumulator's result, against float32 sums of the same rounded operands.
      overflowed: the share of sums that left the accumulator's range at any step.
    """

    snr_db: float
    saturated: float | None = None
    flushed: float | None = None
    operands_snr_db: float | None = None
    sums_snr_db: float | None = None
    overflowed: float | None = None


class _Operands(NamedTuple):
    """All that a trial needs, in float32."""

    lhs: Array
    rhs: Array
    key: Array
    slot: Slot
    group_sizes: Array | None


def measure(
    run: FloatRun, columns: Columns, gradients: bool, slots: Mapping[int, Slot]
) -> dict[Site, Array]:
    """Tallies [*site.layers, column, pass, place, n], for each site that has a recipe to try.

    `slots` has the state of any quantizers that need one.
    """
    sites = [site for site in run.plan.sites_and_marks if any(columns[site.number])]

    def choose(site: Site) -> Product | None:
        # The products of a custom backward rule count towards the site that they serve.
        owner = site if site.number in columns else site.origin
        if owner is None or not any(recipes := columns.get(owner.number, ())):
            return None
        return functools.partial(_tried, site, recipes)

    def first_result(weights: dict[int, Array], blanks: probes.Notes) -> Any:
        watched = {
            number: Slot(slots.get(number, Slot()).memories, blank, Watcher())
            for number, blank in blanks.items()
        }
        return run.first_result(choose, watched, weights)

    shape = 3, len(PLACES), LENGTH
    blanks = {site.number: probes.blank(site, len(columns[site.number]), *shape) for site in sites}
    if gradients:
        try:
            results, pull, notes = jax.vjp(first_result, run.weights, blanks, has_aux=True)
            notes = jax.tree.map(jnp.add, notes, pull([_cotangent_for(x) for x in results])[1])
        except ValueError as error:
            if "differentiation" in str(error):
                error.add_note("To report on the forward pass alone, pass gradients=False.")
            raise
    else:
        notes = first_result(run.weights, blanks)[1]
    return {site: probes.by_layer(site, notes[site.number]) for site in sites}


def by_array(tallies: Array) -> dict[str, Statistics]:
    """From one recipe's tallies [pass, place, n], each array that was rounded or computed."""
    figures, is_measured = Figures.of(tallies), Tally.of(tallies).compared > 0
    snr_db, saturated = figures.snr_db.tolist(), figures.saturated.tolist()

    def of_result(stage: int) -> Statistics:
        if not is_measured[stage, FROM_SUMS]:
            return Statistics(snr_db[stage][RESULT])
        return Statistics(
            snr_db[stage][RESULT],
            operands_snr_db=snr_db[stage][FROM_OPERANDS],
            sums_snr_db=snr_db[stage][FROM_SUMS],
            overflowed=saturated[stage][FROM_SUMS],
        )

    def of_operand(stage: int, place: int) -> Statistics:
        flushed = float(figures.flushed[stage, place])
        return Statistics(snr_db[stage][place], saturated[stage][place], flushed)

    return {
        name: of_result(stage) if place == RESULT else of_operand(stage, place)
        for stage, names in enumerate(ARRAYS)
        for place, name in enumerate(names)
        if is_measured[stage, place]
    }


def _tried(
    site: Site,
    recipes: Sequence[Recipe | None],
    lhs: Array,
    rhs: Array,
    key: Array,
    slot: Slot | None = None,
) -> Any:
    """The float product, and a note on what each recipe would have made of it."""
    result = site.plain(lhs, rhs)
    if slot is None:
        return result
    operands = _Operands(_widened(lhs), _widened(rhs), key, slot, site.group_sizes)
    operands = lax.stop_gradient(operands)
    note = _trials(site, recipes, operands, None)
    if site.stage != FORWARD or not jnp.issubdtype(result.dtype, jnp.floating):
        return result, note

    @jax.custom_vjp
    def tap(result: Array, probe: Array, operands: _Operands) -> Array:
        return result

    def on_the_way_back(operands: _Operands, cotangent: Array) -> tuple[Array, Array, None]:
        return cotangent, _trials(site, recipes, operands, _widened(cotangent)), None

    tap.defvjp(lambda result, probe, operands: (result, operands), on_the_way_back)
    return tap(result, slot.probe, operands), note


def _trials(
    site: Site, recipes: Sequence[Recipe | None], operands: _Operands, cotangent: Array | None
) -> Array:
    """The tallies of the site's own pass, or given a cotangent, of its two backward ones."""
    site = dataclasses.replace(site, group_sizes=operands.group_sizes)
    site, note = _in_float32(site), probes.blank_like(operands.slot)
    slot = dataclasses.replace(operands.slot, probe=note[0, :, : RESULT + 1])

    def passes(recipe: Recipe, slot: Slot) -> tuple[dict[int, Array], Array | None]:
        return _passes(site, recipe, operands._replace(slot=slot), cotangent)

    exact = passes(_EXACT, Slot())[0]

    def column(recipe: Recipe) -> Array:
        results, watched = passes(recipe, slot)
        assert watched is not None
        has_sums = any(each.accumulator for each in recipe.passes)
        in_float_sums = passes(_with_float_sums(recipe), Slot(slot.memories))[0] if has_sums else {}
        rows = list(note[0])
        for stage, result in results.items():
            parts = list(note[0, stage, FROM_OPERANDS:])
            if recipe.passes[stage].accumulator:
                sums = Tally.of(tally(in_float_sums[stage], result))
                seen = Tally.of(watched[stage, RESULT])
                sums = sums._replace(bounded=seen.bounded, saturated=seen.saturated)
                parts = [tally(exact[stage], in_float_sums[stage]), jnp.stack(sums)]
            rows[stage] = jnp.stack([*watched[stage, :RESULT], tally(exact[stage], result), *parts])
        return jnp.stack(rows)

    return note + jnp.stack([column(recipe) if recipe else note[0] for recipe in recipes])


def _passes(
    site: Site, recipe: Recipe, operands: _Operands, cotangent: Array | None
) -> tuple[dict[int, Array], Array | None]:
    """The results by stage, and what the slot's watcher saw of them."""

    def product(lhs: Array, rhs: Array, slot: Slot) -> tuple[Array, Array | None]:
        found = under(recipe, site, lhs, rhs, operands.key, slot)
        return found if slot.watcher else (found, None)

    given = operands.lhs, operands.rhs, operands.slot
    if cotangent is None:
        result, note = product(*given)
        return {site.stage: result}, note
    *gradients, seen = jax.vjp(product, *given, has_aux=True)[1](cotangent)
    return dict(zip((INPUT_GRAD, WEIGHT_GRAD), site.ordered(gradients), strict=True)), seen.probe


def _with_float_sums(recipe: Recipe) -> Recipe:
    if not recipe.quantizers:
        return _EXACT
    first, second, third = (dataclasses.replace(each, accumulator=None) for each in recipe.passes)
    return dataclasses.replace(recipe, forward=first, input_grad=second, weight_grad=third)


def _in_float32(site: Site) -> Site:
    """The site with a float32 result, so that rounding to the model's dtype adds no error."""
    result = core.Var(site.eqn.outvars[0].aval.update(dtype=np.dtype("float32")))
    params = dict(site.eqn.params)
    if "preferred_element_type" in params:
        params["preferred_element_type"] = None
    return dataclasses.replace(site, eqn=site.eqn.replace(outvars=[result], params=params))


def _widened(x: Array) -> Array:
    return x.astype(jnp.float32)


def _cotangent_for(result: Array) -> Array:
    """One for a loss; for anything else, Gaussian noise, as from the mean of a loss over it."""
    if result.size == 1:
        return jnp.ones_like(result)
    values = np.random.default_rng(0).standard_normal(result.shape) / max(result.size, 1)
    return jnp.zeros_like(result) + values.astype(result.dtype)
