"""Evaluating a plan, with each product handed to a function of the caller's."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util
from jaxtyping import Array

from roundel.arrays import noise
from roundel.rewrite.custom_rules import call_with_rules
from roundel.rewrite.plan import CUSTOM_CALLS, Container, Plan, scan_counts
from roundel.rewrite.sites import Site

Product: TypeAlias = Callable[..., Array]
"""(lhs, rhs, key) -> result. The key differs by site, loop step and shard. A site that has a slot
gets it as a fourth argument."""
Choice: TypeAlias = Callable[[Site], Product | None]
"""What computes a site, or None to leave it as it is."""

_SITE_MARK = 2**31  # Keeps the numbers of sites apart from those of steps and shards.


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Whatever holds no replaced product is bound again unchanged."""

    choose: Choice
    key: Array | None
    unchecked_axes: tuple[Any, ...] = ()
    """Mesh axes of a `shard_map` that does not track which values vary along them."""
    slots: Mapping[int, object] = dataclasses.field(default_factory=dict)
    """A pytree for any site's number, with the leading axes `site.loops`, which scans slice."""

    def run(self, plan: Plan, *args: Any) -> list[Any]:
        jaxpr = plan.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*plan.consts, *args], strict=True))
        last_uses = _last_uses(jaxpr)

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [x.val if isinstance(x, core.Literal) else values[x] for x in atoms]

        for index, eqn in enumerate(jaxpr.eqns):
            stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
            source = source_info_util.user_context(eqn.source_info.traceback, name_stack=stack)
            with source, eqn.ctx.manager:
                results = self._equation(eqn, plan.steps.get(index), read(eqn.invars))
            values.update(zip(eqn.outvars, results, strict=True))
            for var in last_uses.get(index, ()):  # Without jit, this is what frees memory.
                del values[var]
        return read(jaxpr.outvars)

    def _with_key(self, key: Array | None) -> "Interpreter":
        return dataclasses.replace(self, key=key)

    def _with_slots(self, slots: Mapping[int, object]) -> "Interpreter":
        return dataclasses.replace(self, slots=slots)

    def _slots_in(self, plan: Plan) -> dict[int, object]:
        return {s.number: self.slots[s.number] for s in plan.sites if s.number in self.slots}

    def _at_step(self, step: Array) -> "Interpreter":
        return self if self.key is None else self._with_key(noise.fold(self.key, step))

    def _equation(
        self, eqn: core.JaxprEqn, step: Site | Container | None, args: list[Any]
    ) -> Sequence[Any]:
        if isinstance(step, Site) and (product := self.choose(step)):
            lhs, rhs = map(jnp.asarray, args)
            slot = (
                [_varying_like(self.slots[step.number], lhs)] if step.number in self.slots else []
            )
            return [product(lhs, rhs, self._site_key(step, lhs), *slot)]
        if isinstance(step, Container) and self._must_enter(step):
            return self._container(eqn, step, args)
        return bind(eqn, *args)

    def _must_enter(self, container: Container) -> bool:
        if any(map(self.choose, container.sites)):
            return True
        inner = (each for plan in container.plans for each in plan.containers())
        return any(each.rule_sites != [] for each in (container, *inner))

    def _site_key(self, site: Site, operand: Array) -> Array | None:
        if self.key is None:
            return None
        key = noise.fold(self.key, site.number ^ _SITE_MARK)
        # A product that every shard repeats must give each the same result.
        varying = jax.typeof(operand).manual_axis_type.varying
        for axis in sorted({*varying, *self.unchecked_axes}, key=str):
            key = noise.fold(key, lax.axis_index(axis))
        return key

    def _container(
        self, eqn: core.JaxprEqn, container: Container, args: list[Any]
    ) -> Sequence[Any]:
        name, params, plans = eqn.primitive.name, eqn.params, container.plans

        def runner(plan: Plan) -> Callable[..., list[Any]]:
            return lambda *inner: self.run(plan, *inner)

        if name in CUSTOM_CALLS:
            # The function's own rule would give a slot no cotangent.
            bare = self._with_slots({})
            return call_with_rules(
                lambda *inner: bind(eqn, *inner),
                container,
                lambda plan, key, *inner: bare._with_key(key).run(plan, *inner),
                self.key,
                args,
            )
        if name == "cond":
            return lax.switch(args[0], [runner(plan) for plan in plans], *args[1:])
        if name == "scan":
            return self._scan(params, plans[0], args)
        if name == "while":
            return self._while(params, plans[0], plans[1], args)
        if name == "shard_map":
            return self._shard_map(params, plans[0], args)
        if name == "remat2":
            settings = {setting: params[setting] for setting in ("prevent_cse", "policy")}
            return jax.checkpoint(runner(plans[0]), **settings)(*args)
        results = self.run(plans[0], *_constrained(args, params.get("in_shardings")))
        return _constrained(results, params.get("out_shardings"))

    def _scan(self, params: Any, body: Plan, args: list[Any]) -> list[Any]:
        fixed, carried = scan_counts(params)

        def step(carry: list[Any], sliced: Any) -> tuple[list[Any], list[Any]]:
            index, slots, xs = sliced
            results = self._at_step(index)._with_slots(slots).run(body, *args[:fixed], *carry, *xs)
            return results[:carried], results[carried:]

        steps = None if self.key is None else jnp.arange(params["length"], dtype=jnp.uint32)
        settings = {setting: params[setting] for setting in ("length", "reverse", "unroll")}
        first, xs = args[fixed : fixed + carried], args[fixed + carried :]
        last, ys = lax.scan(step, first, (steps, self._slots_in(body), xs), **settings)
        return [*last, *ys]

    def _while(self, params: Any, body: Plan, test: Plan, args: list[Any]) -> list[Any]:
        fixed, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def goes_on(state: Any) -> Any:
            return self._at_step(state[0]).run(test, *args[:fixed], *state[1])[0]

        def step(state: Any) -> Any:
            return state[0] + 1, self._at_step(state[0]).run(body, *args[fixed:end], *state[1])

        if shape := test.jaxpr.outvars[0].aval.shape:  # type: ignore[attr-defined]
            goes_on, step = _until_all_stop(goes_on, step, len(shape))
        return lax.while_loop(goes_on, step, (jnp.uint32(0), args[end:]))[1]

    def _shard_map(self, params: Any, body: Plan, args: list[Any]) -> Sequence[Any]:
        axes = params["newly_manual_axes"]
        split = [a for a in jax.tree.leaves([tuple(s) for s in params["in_specs"]]) if a in axes]
        unchecked = (*self.unchecked_axes, *(() if params["check_vma"] else split))

        def shard(key: Array | None, slots: dict[int, object], *inner: Any) -> tuple[Any, ...]:
            return tuple(Interpreter(self.choose, key, unchecked, slots).run(body, *inner))

        mapped = jax.shard_map(
            shard,
            mesh=params["mesh"],
            in_specs=(jax.P(), jax.P(), *params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=axes,
            check_vma=params["check_vma"],
        )
        return jax.jit(mapped)(self.key, self._slots_in(body), *args)


def bind(eqn: core.JaxprEqn, *args: Any) -> Sequence[Any]:
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _varying_like(slot: object, operand: Array) -> object:
    """Inside `shard_map`, each shard gives the slot its own cotangent, and those are summed."""
    axes = jax.typeof(operand).manual_axis_type.varying

    def varied(x: Array) -> Array:
        missing = tuple(axes - jax.typeof(x).manual_axis_type.varying)
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(varied, slot)


def _until_all_stop(goes_on: Any, step: Any, rank: int) -> tuple[Any, Any]:
    """Under `vmap` a loop has a test for each element, and those that are done stand still."""

    def masked_step(state: Any) -> Any:
        running, (count, stepped) = goes_on(state), step(state)
        return count, [
            jnp.where(jnp.expand_dims(running, range(rank, new.ndim)), new, old)
            for new, old in zip(stepped, state[1], strict=True)
        ]

    return lambda state: goes_on(state).any(), masked_step


def _constrained(values: list[Any], shardings: Sequence[Any] | None) -> list[Any]:
    """What is left of a `jit` once it is inlined."""
    return [
        lax.with_sharding_constraint(x, to) if isinstance(to, jax.sharding.Sharding) else x
        for x, to in zip(values, shardings or [None] * len(values), strict=True)
    ]


def _last_uses(jaxpr: core.Jaxpr) -> dict[int, list[Any]]:
    uses = [(index, var) for index, eqn in enumerate(jaxpr.eqns) for var in eqn.invars]
    uses += [(-1, var) for var in jaxpr.outvars]
    last = {var: index for index, var in uses if isinstance(var, core.Var)}
    by_index: dict[int, list[Any]] = {}
    for var, index in last.items():
        by_index.setdefault(index, []).append(var)
    return by_index
