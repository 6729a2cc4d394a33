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
from jax.custom_derivatives import SymbolicZero

from roundel.rewrite.origins import Flow, Origin
from roundel.rewrite.plan import Container, Planner
from roundel.rewrite.sites import Site


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Notes:
    """What the backward function needs to know of the forward one."""

    perturbed: list[bool]
    pullback: Any
    residuals: list[Origin]
    sites: list[Site]


def call_with_rules(
    original: Callable[..., Sequence[Any]],
    container: Container,
    run: Callable[..., list[Any]],
    key: Any,
    args: Sequence[Any],
) -> list[Any]:
    """Call `original` with its products replaced. `run(plan, key, *args)` evaluates a plan."""
    # Far from the numbers of the function's own sites, and from those of other rules.
    spare = (container.first_number + 1) * 0x9E3779B1

    @jax.custom_vjp
    def call(key: Any, *args: Any) -> list[Any]:
        return run(container.plans[0], key, *args)

    def forward(boxed_key: Any, *boxed: Any) -> tuple[list[Any], Any]:
        key = None if boxed_key is None else boxed_key.value
        args, perturbed = [x.value for x in boxed], [x.perturbed for x in boxed]

        def linearised(*args: Any) -> Any:
            def of_perturbed(*moved: Any) -> list[Any]:
                return list(original(*_merged(perturbed, moved, args)))

            return jax.vjp(of_perturbed, *(x for x, p in zip(args, perturbed, strict=True) if p))

        jaxpr, (results, pullback) = jax.make_jaxpr(linearised, return_shape=True)(*args)
        # With the same numbers, the value has the same noise with and without a gradient.
        planner = Planner([site.number for site in container.sites], spare)
        plan = planner.plan(jaxpr, container.origins, container.context)
        outputs, count = run(plan, key, *args), len(results)
        notes = _Notes(perturbed, jax.tree.structure(pullback), plan.results[count:], plan.sites)
        return outputs[:count], (notes, key, outputs[count:])

    def backward(saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        notes, key, residuals = saved
        cotangents = [_instantiated(x) for x in cotangents]

        def pulled(residuals: list[Any], cotangents: list[Any]) -> Any:
            return jax.tree.unflatten(notes.pullback, residuals)(cotangents)

        jaxpr = jax.make_jaxpr(pulled)(residuals, cotangents)
        origins = [*notes.residuals, *[Flow.COTANGENT] * len(cotangents)]
        context = dataclasses.replace(container.context, earlier=tuple(notes.sites))
        plan = Planner(spare=spare + 2**16).plan(jaxpr, origins, context)
        gradients = run(plan, key, *residuals, *cotangents)
        return None, *_merged(notes.perturbed, gradients, [None] * len(notes.perturbed))

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(key, *args)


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
