"""Replacing the products of a function that was not written for it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import lax
from jaxtyping import Array

from roundel.arrays import noise
from roundel.ops.bilinear import FORWARD
from roundel.ops.phases import Phases
from roundel.ops.recipe import Recipe
from roundel.ops.slots import Slot
from roundel.optim.stacking import StackedLike
from roundel.rewrite import backward, choices, probes
from roundel.rewrite.each_expert import each_expert
from roundel.rewrite.interpreter import Choice, Interpreter, PerLayer, Product
from roundel.rewrite.plan import plan_of
from roundel.rewrite.signatures import with_rounding_key
from roundel.rewrite.sites import Site, is_plain_product
from roundel.rewrite.state import QuantizerState, rules_by_phase, slots_of
from roundel.rewrite.tracing import Traced, trace
from roundel.rules import Rules


def quantize_matmuls(
    fn: Callable[..., Any],
    recipe_or_rules: choices.RecipeOrRules | Phases,
    *,
    stacked: StackedLike = None,
) -> Callable[..., Any]:
    """`fn`, with every matmul, einsum and convolution under a recipe, forward and backward.

    Args:
      fn: called as `fn(params, *args, **kwargs)`, where `params` is a pytree or an nnx module.
        An nnx module, or a method of one, is its own `params`. `fn` is traced at each call, so put
        `jax.jit` around the result.
      recipe_or_rules: a `Recipe`, its name, or rules that give one (or None, for float) to each
        weight's path in `params`. The pattern "activations" matches the products that have no
        weight, such as attention's; "attention/k" one operand; "blocks@-2:" layers of a scan; and
        "@first" and "@last" the model's ends. A rule can also give a quantizer to a value that is
        marked with `checkpoint_name`. A weight that is a `QArray` is not rounded again, and None
        alone runs such a model with nothing else quantized. `Phases` change them during a run.
      stacked: from paths or patterns to the axes that count experts, as for `shadow`. Each expert
        has its own scales. By default they are found as `stacked_axes` finds them.

    Returns:
      `fn(params, *args, rounding_key=None, quantizer_state=None, **kwargs)`. A stochastic recipe
      needs a new `rounding_key` for each step. Phases, and quantizers that have state, need what
      `init_quantizers` makes.

    >>> import jax.numpy as jnp
    >>> layer = quantize_matmuls(lambda params, x: x @ params["w"], "fixed4.2")
    >>> layer({"w": jnp.array([[1.0], [0.6]])}, jnp.array([[0.3, 1.0]])).tolist()
    [[0.75]]
    """
    all_rules = rules_by_phase(recipe_or_rules)

    def quantized(
        params: Any, args: Any, kwargs: Any, rounding_key: Any, state: QuantizerState | None
    ) -> Any:
        traced = trace(fn, params, args, kwargs, stacked)
        if recipe_or_rules is None and not any(each.stored for each in traced.inputs):
            raise ValueError(
                "With None for a recipe and no QArray among the arguments, nothing would be "
                "quantized. Give a recipe, such as 'mxfp8', or encode the weights first."
            )
        return run_under(all_rules, traced, rounding_key, state)[0]

    return with_rounding_key(fn, quantized, "quantizer_state")


def run_under(
    all_rules: Sequence[Rules[Recipe | None]],
    traced: Traced,
    rounding_key: Any,
    state: QuantizerState | None,
    watched: Mapping[int, Slot] | None = None,
) -> tuple[Any, probes.Notes]:
    """A call's result under the rules of its phase, and the notes of the `watched` sites."""
    plan = plan_of(traced)
    for rules in all_rules:
        choices.check(rules, plan.sites_and_marks, plan.rule_sites)
        choices.warn_of_closures(rules, traced, plan.sites)
    key = None if rounding_key is None else noise.key_words(rounding_key)
    slots, watched = slots_of(state, all_rules, plan.sites_and_marks), watched or {}
    for number, slot in watched.items():
        slots[number] = dataclasses.replace(slot, memories=slots.get(number, slot).memories)

    def run(rules: Rules[Recipe | None]) -> tuple[list[Any], probes.Notes]:
        choose = functools.partial(_choose, rules, key is not None, bool(watched))
        return Interpreter(choose, key, slots=slots).noting(plan, *traced.values)

    phases = [functools.partial(run, rules) for rules in all_rules]
    if state is None or len(phases) == 1:
        results, notes = phases[0]()
    else:
        results, notes = lax.switch(state.phase, phases)
    return traced.finish(results), notes


def replace_matmuls(fn: Callable[..., Any], choose: Choice) -> Callable[..., Any]:
    """`fn`, with each dot or convolution computed by `choose(site)(lhs, rhs, key)`.

    Where `choose(site)` is None, the product stays. `key` is None without a `rounding_key`.
    """

    def replaced(params: Any, args: Any, kwargs: Any, rounding_key: Any) -> Any:
        traced = trace(fn, params, args, kwargs)
        key = None if rounding_key is None else noise.key_words(rounding_key)
        interpreter = Interpreter(lambda s: choose(s) if is_plain_product(s.eqn) else None, key)
        return traced.finish(interpreter.run(plan_of(traced), *traced.values))

    return with_rounding_key(fn, replaced)


def by_layer(
    decision: choices.Decision | choices.ByLayer, product_of: Callable[[Recipe | None], Product]
) -> Product | PerLayer:
    """What computes a site whose layers may have different recipes."""
    if isinstance(decision, choices.Decision):
        return product_of(decision.recipe)
    return PerLayer([product_of(each.recipe) for each in decision.decisions], decision.table)


def _choose(
    rules: Rules[Recipe | None], has_key: bool, is_watched: bool, site: Site
) -> Product | PerLayer | None:
    decision = choices.decide(rules, site)
    recipes = [each.recipe for each in decision.decisions if each.recipe is not None]
    for recipe in recipes:
        if recipe.needs_key and not has_key:
            raise ValueError(
                f"The recipe {recipe} rounds at random, so this call needs a key. Pass "
                "rounding_key=jax.random.key(0), and a new one each step."
            )
    if not recipes and not (is_watched and probes.can_watch(site)):
        return None
    return by_layer(decision, lambda recipe: functools.partial(under, recipe, site))


def under(
    recipe: Recipe | None, site: Site, lhs: Array, rhs: Array, key: Any, slot: Slot | None = None
) -> Any:
    """A site's `Product` under a recipe, or in float."""
    if recipe is None:
        return probes.in_float(site, lhs, rhs, slot)
    if site.stage == FORWARD:
        return site.quantized(lhs, rhs, recipe, key, slot)

    def gradient(one: Site, lhs: Array, rhs: Array, key: Array | None, slot: Slot | None) -> Any:
        return backward.quantized(one, lhs, rhs, recipe, key, slot)

    return each_expert(gradient, site, lhs, rhs, key, slot)
