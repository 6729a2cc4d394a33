"""Functions with a `custom_jvp` or a `custom_vjp`: the rules stay, and their products change too.

`jax.vjp` turns either kind of rule into a forward and a backward function, which are then planned
like any other. That waits until a gradient is asked for, since a rule may call its own function.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from roundel.ops.slots import Slot
from roundel.rewrite import probes
from roundel.rewrite.origins import Flow, Origin
from roundel.rewrite.outline import Container, Plan
from roundel.rewrite.plan import Planner
from roundel.rewrite.probes import Notes
from roundel.rewrite.sites import Site


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Known:
    """What the backward function needs to know of the forward one."""

    perturbed: list[bool]
    pullback: Any
    residuals: list[Origin]
    sites: list[Site]


def call_with_rules(
    original: Callable[..., Sequence[Any]],
    container: Container,
    run: Callable[..., tuple[list[Any], Notes]],
    key: Any,
    slots: dict[int, Slot],
    args: Sequence[Any],
) -> tuple[list[Any], Notes]:
    """Call `original` with its products replaced. `run(plan, key, slots, *args)` evaluates a plan.

    `key` is any pytree of integers. The notes of the backward rule's products leave as the
    cotangents of their origins' probes.
    """
    # Far from the numbers of the function's own sites, and from those of other rules.
    spare = (container.first_number + 1) * 0x9E3779B1
    owners = {site.number: site for site in container.sites_and_marks if site.number in slots}

    @jax.custom_vjp
    def call(key: Any, slots: dict[int, Slot], *args: Any) -> tuple[list[Any], Notes]:
        return run(container.plans[0], key, slots, *args)

    def run_rule(plan: Plan, key: Any, slots: Any, *args: Any) -> tuple[list[Any], Notes]:
        lent = probes.Loan(slots, owners, plan.sites_and_marks, len(container.context.loops))
        results, notes = run(plan, key, lent.slots, *args)
        return results, lent.returned(notes)

    def forward(boxed_key: Any, boxed_slots: Any, *boxed: Any) -> tuple[Any, Any]:
        key, slots = custom_vjp_primal_tree_values((boxed_key, boxed_slots))
        args, perturbed = [x.value for x in boxed], [x.perturbed for x in boxed]

        def linearised(*args: Any) -> Any:
            def of_perturbed(*moved: Any) -> list[Any]:
                return list(original(*_merged(perturbed, moved, args)))

            return jax.vjp(of_perturbed, *(x for x, p in zip(args, perturbed, strict=True) if p))

        jaxpr, (results, pullback) = jax.make_jaxpr(linearised, return_shape=True)(*args)
        # With the same numbers, the value has the same noise with and without a gradient.
        numbers = [site.number for site in container.sites]
        planner = Planner(numbers, spare, known_marks=container.plans[0].marks)
        plan = planner.plan(jaxpr, container.origins, container.context)
        (outputs, notes), count = run_rule(plan, key, slots, *args), len(results)
        known = _Known(perturbed, jax.tree.structure(pullback), plan.results[count:], plan.sites)
        return (outputs[:count], notes), (known, key, slots, outputs[count:])

    def backward(saved: Any, of_results_and_notes: Any) -> tuple[Any, ...]:
        known, key, slots, residuals = saved
        cotangents = [_instantiated(x) for x in of_results_and_notes[0]]

        def pulled(residuals: list[Any], cotangents: list[Any]) -> Any:
            return jax.tree.unflatten(known.pullback, residuals)(cotangents)

        jaxpr = jax.make_jaxpr(pulled)(residuals, cotangents)
        origins = [*known.residuals, *[Flow.COTANGENT] * len(cotangents)]
        context = dataclasses.replace(container.context, earlier=tuple(known.sites))
        plan = Planner(spare=spare + 2**16).plan(jaxpr, origins, context)
        gradients, notes = run_rule(plan, key, slots, *residuals, *cotangents)
        seen = probes.mapped(jnp.zeros_like, slots)
        seen |= {n: dataclasses.replace(seen[n], probe=note) for n, note in notes.items()}
        return None, seen, *_merged(known.perturbed, gradients, [None] * len(known.perturbed))

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(key, slots, *args)


def _merged(mask: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    remaining = iter(chosen)
    return [next(remaining) if on else x for on, x in zip(mask, others, strict=True)]


def _instantiated(cotangent: Any) -> Any:
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    if cotangent.dtype == jax.dtypes.float0:
        return np.zeros(cotangent.shape, cotangent.dtype)
    like: Any = cotangent.aval
    zeros = jnp.zeros(like.shape, like.dtype, out_sharding=like.sharding)
    return jax.lax.pcast(zeros, tuple(like.manual_axis_type.varying), to="varying")
