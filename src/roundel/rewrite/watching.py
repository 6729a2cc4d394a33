"""A quantized loss and its gradient, with statistics of all that they rounded."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from roundel.ops.phases import Phases
from roundel.ops.slots import Slot
from roundel.optim.stacking import StackedLike
from roundel.rewrite import choices, probes
from roundel.rewrite.matmuls import run_under
from roundel.rewrite.order import array_times
from roundel.rewrite.plan import Plan, plan_of
from roundel.rewrite.signatures import with_rounding_key
from roundel.rewrite.sites import Site
from roundel.rewrite.state import QuantizerState, rules_by_phase
from roundel.rewrite.statistics import Listing, StepStatistics
from roundel.rewrite.tallies import LENGTH, Tally, Watcher
from roundel.rewrite.tracing import trace, unbound

_NEVER = np.iinfo(np.int32).max


def watch_matmuls(
    fn: Callable[..., Any],
    recipe_or_rules: choices.RecipeOrRules | Phases,
    *,
    has_aux: bool = False,
    stacked: StackedLike = None,
) -> Callable[..., tuple[Any, Any, StepStatistics]]:
    """`jax.value_and_grad(quantize_matmuls(fn, recipe_or_rules))`, with the step's statistics.

    Args:
      fn: a loss, as for `quantize_matmuls`. If its first argument is an nnx module, the gradient
        is `nnx.grad`'s.
      recipe_or_rules: as for `quantize_matmuls`. None watches the ranges of a float step.
      has_aux: whether `fn` returns a pair, of the loss and anything else.
      stacked: as for `quantize_matmuls`.

    Returns:
      A function with the arguments of `quantize_matmuls`'s, for use under `jit`. It gives
      `(value, gradient, statistics)`. With a `quantizer_state`, the gradient is a pair: by the
      weights, and by that state.

    >>> step = watch_matmuls(lambda params, x: jnp.sum(x @ params["w"]), "fixed4.2")
    >>> x = jnp.array([[0.1, 0.5, 1, 9]])
    >>> loss, gradient, statistics = jax.jit(step)({"w": jnp.ones((4, 1))}, x)
    >>> found = statistics["w", "input"]
    >>> float(found.amax), float(found.saturated), float(found.flushed)
    (9.0, 0.25, 0.25)
    """
    all_rules = rules_by_phase(recipe_or_rules)

    def watched(
        params: Any, args: Any, kwargs: Any, rounding_key: Any, state: QuantizerState | None
    ) -> tuple[Any, Any, StepStatistics]:
        function, params, args = unbound(fn, params, args)
        plan = plan_of(trace(function, params, args, kwargs, stacked))
        sites = [site for site in plan.sites_and_marks if probes.can_watch(site)]
        blanks = {site.number: probes.blank(site, 3, 3, LENGTH) for site in sites}

        def loss(params: Any, state: Any, blanks: probes.Notes, args: Any, kwargs: Any) -> Any:
            slots = {number: Slot(probe=x, watcher=Watcher()) for number, x in blanks.items()}
            traced = trace(function, params, args, kwargs, stacked)
            value, notes = run_under(all_rules, traced, rounding_key, state, slots)
            return _loss_in(value, has_aux), (value, notes)

        differentiate = nnx.grad if _has_nnx((params, args, kwargs)) else jax.grad
        gradients, (value, notes) = differentiate(loss, argnums=(0, 1, 2), has_aux=True)(
            params, state, blanks, args, kwargs
        )
        # Each pass's row is in one of the two, and zero in the other.
        tallies = jax.tree.map(jnp.add, notes, gradients[2])
        gradient = gradients[0] if state is None else gradients[:2]
        return value, gradient, _statistics(plan, sites, tallies)

    return with_rounding_key(fn, watched, "quantizer_state")


def _loss_in(value: Any, has_aux: bool) -> Array:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    loss = value[0] if has_aux and is_pair else value
    if has_aux != is_pair or getattr(loss, "shape", None) != ():
        wanted = "a pair of a scalar loss and anything else" if has_aux else "a scalar loss"
        raise TypeError(
            f"With has_aux={has_aux}, the function must return {wanted}, but its result has the "
            f"shapes {jax.tree.map(np.shape, value)}."
        )
    return loss


def _has_nnx(tree: Any) -> bool:
    def is_node(x: Any) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    return any(map(is_node, jax.tree.leaves(tree, is_node)))


def _statistics(plan: Plan, sites: Sequence[Site], tallies: probes.Notes) -> StepStatistics:
    listings = tuple(
        Listing(site.label, site.layers, tuple(map(site.pattern, np.ndindex(site.layers))))
        for site in sites
    )
    if not any(math.prod(site.layers) for site in sites):
        raise ValueError(
            "The function has no matmul or convolution to watch. Products of integers or of "
            "float64, and those of roundel.dot_general, do not count."
        )
    times, rows, broken_at = array_times(plan), [], []
    for site in sites:
        found = tallies[site.number]
        rows.append(probes.by_layer(site, found).reshape(-1, 3, 3, LENGTH))
        # Before the steps of a scan are pooled, or a later step's fault could seem the first.
        when = jnp.where(Tally.of(found).is_broken, times[site.number], _NEVER)
        broken_at.append(when.min(probes.pooled_axes(site), initial=_NEVER).ravel())
    when = jnp.concatenate(broken_at)
    first = jnp.where(when.min() < _NEVER, when.argmin(), -1)
    return StepStatistics(jnp.concatenate(rows), first, listings)
