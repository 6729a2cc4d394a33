"""Evaluating a plan, with each product handed to a function of the caller's."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util
from jaxtyping import Array

from roundel.arrays import noise
from roundel.ops.slots import Slot
from roundel.ops.stateful import Memory, MeshAxes, on_shards
from roundel.rewrite import probes
from roundel.rewrite.custom_rules import call_with_rules
from roundel.rewrite.equations import CUSTOM_CALLS, scan_counts
from roundel.rewrite.outline import Container, Plan
from roundel.rewrite.probes import Notes
from roundel.rewrite.sites import Site, is_ragged
from roundel.rewrite.tallies import merged, pooled

Product: TypeAlias = Callable[..., Any]
"""(lhs, rhs, key) -> result. The key differs by site, loop step and shard. A site that has a slot
gets it as a fourth argument. If that has a watcher, the product gives (result, note)."""


class PerLayer(NamedTuple):
    """The products of a site in a scan, of which each layer runs one."""

    products: Sequence[Product]
    table: np.ndarray
    """Each layer's place in `products`."""

    def at(self, layer: Sequence[Array]) -> Product:
        return functools.partial(lax.switch, jnp.asarray(self.table)[*layer], self.products)


Choice: TypeAlias = Callable[[Site], Product | PerLayer | None]
"""What computes a site, or None to leave it as it is."""

_SITE_MARK = 2**31  # Keeps the numbers of sites apart from those of steps and shards.


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Whatever holds no replaced product is bound again unchanged."""

    choose: Choice
    key: Array | None
    unchecked_axes: tuple[Any, ...] = ()
    """Mesh axes of a `shard_map` that does not track which values vary along them."""
    slots: Mapping[int, Slot] = dataclasses.field(default_factory=dict)
    """For any site's number. Their arrays have the leading axes `site.loops`, which scans slice."""
    notes: Notes = dataclasses.field(default_factory=dict)
    """What the watched products that have run so far gave beside their results."""
    steps: tuple[Array, ...] = ()
    """The present step of each enclosing scan."""

    def noting(self, plan: Plan, *args: Any) -> tuple[list[Any], Notes]:
        """`run`, with a note for each of the plan's watched sites: zeros if it did not run."""
        inner = dataclasses.replace(self, notes=probes.blanks(self._slots_in(plan)))
        return inner.run(plan, *args), inner.notes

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

    def _with_slots(self, slots: Mapping[int, Slot]) -> "Interpreter":
        return dataclasses.replace(self, slots=slots)

    def _slots_in(self, part: Plan | Container) -> dict[int, Slot]:
        return {
            s.number: self.slots[s.number] for s in part.sites_and_marks if s.number in self.slots
        }

    def _at_step(self, step: Array) -> "Interpreter":
        return (
            self if self.key is None else dataclasses.replace(self, key=noise.fold(self.key, step))
        )

    def _equation(
        self, eqn: core.JaxprEqn, step: Site | Container | None, args: list[Any]
    ) -> Sequence[Any]:
        if isinstance(step, Site) and is_ragged(eqn):
            step = dataclasses.replace(step, group_sizes=jnp.asarray(args[2]))
        if isinstance(step, Site) and (product := self.choose(step)):
            lhs = jnp.asarray(args[0])
            rhs = jnp.ones_like(lhs, jnp.float32, ()) if step.is_mark else jnp.asarray(args[1])
            if isinstance(product, PerLayer):
                product = product.at([self.steps[place] for place in step.layer_loops])
            key = self._site_key(step, lhs)
            if (slot := self.slots.get(step.number)) is None:
                return [product(lhs, rhs, key)]
            result = product(lhs, rhs, key, self._for_shard(slot, lhs))
            if slot.watcher:
                result, note = result
                self.notes[step.number] += lax.stop_gradient(note)
            return [result]
        if isinstance(step, Container) and self._must_enter(step):
            results, notes = self._container(eqn, step, args)
            self.notes.update(lax.stop_gradient(notes))
            return results
        return bind(eqn, *args)

    def _must_enter(self, container: Container) -> bool:
        if any(map(self.choose, container.sites_and_marks)):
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

    def _for_shard(self, slot: Slot, operand: Array) -> Slot:
        """Inside `shard_map`, each shard gives the slot its own cotangent.

        Shards meet here and not in the product, where each goes through its own experts.
        """

        def missing(x: Array) -> MeshAxes:
            wanted, held = (jax.typeof(each).manual_axis_type.varying for each in (operand, x))
            return tuple(sorted(wanted - held, key=str))

        def own_memory(memory: Memory) -> Memory:
            axes, unchecked = missing(memory.seen), tuple(dict.fromkeys(self.unchecked_axes))
            return on_shards(axes, unchecked, memory) if axes or unchecked else memory

        def own_probe(probe: Array) -> Array:
            return lax.pcast(probe, missing(probe), to="varying") if missing(probe) else probe

        memories = {name: own_memory(memory) for name, memory in slot.memories.items()}
        return Slot(memories, jax.tree.map(own_probe, slot.probe), slot.watcher)

    def _container(
        self, eqn: core.JaxprEqn, container: Container, args: list[Any]
    ) -> tuple[Sequence[Any], Notes]:
        name, params, plans = eqn.primitive.name, eqn.params, container.plans

        def runner(plan: Plan) -> Callable[..., tuple[list[Any], Notes]]:
            def run(*inner: Any) -> tuple[list[Any], Notes]:
                results, notes = self.noting(plan, *inner)
                return results, probes.blanks(self._slots_in(container)) | notes

            return run

        if name in CUSTOM_CALLS:

            def run_rule(plan: Plan, when: Any, slots: Any, *inner: Any) -> tuple[list[Any], Notes]:
                key, steps = when
                return dataclasses.replace(self, key=key, steps=steps, slots=slots).noting(
                    plan, *inner
                )

            # The function's own rule would give a quantizer's state no cotangent.
            slots = probes.without_state(self._slots_in(container))
            original = functools.partial(bind, eqn)
            return call_with_rules(
                original, container, run_rule, (self.key, self.steps), slots, args
            )
        if name == "cond":
            return lax.switch(args[0], [runner(plan) for plan in plans], *args[1:])
        if name == "scan":
            return self._scan(params, plans[0], args)
        if name == "while":
            # JAX cannot take a gradient through it, so a probe must not ask for one.
            slots = probes.mapped(lax.stop_gradient, self._slots_in(container))
            return self._with_slots(slots)._while(params, plans[0], plans[1], args)
        if name == "shard_map":
            return self._shard_map(params, plans[0], args)
        if name == "remat2":
            settings = {setting: params[setting] for setting in ("prevent_cse", "policy")}
            return jax.checkpoint(runner(plans[0]), **settings)(*args)
        results, notes = self.noting(plans[0], *_constrained(args, params.get("in_shardings")))
        return _constrained(results, params.get("out_shardings")), notes

    def _scan(self, params: Any, body: Plan, args: list[Any]) -> tuple[list[Any], Notes]:
        fixed, carried = scan_counts(params)

        def step(carry: list[Any], sliced: Any) -> tuple[list[Any], tuple[list[Any], Notes]]:
            index, slots, xs = sliced
            inner = dataclasses.replace(
                self._at_step(index), slots=slots, steps=(*self.steps, index)
            )
            results, notes = inner.noting(body, *args[:fixed], *carry, *xs)
            return results[:carried], (results[carried:], notes)

        steps = jnp.arange(params["length"], dtype=jnp.uint32)
        settings = {setting: params[setting] for setting in ("length", "reverse", "unroll")}
        first, xs = args[fixed : fixed + carried], args[fixed + carried :]
        last, stacked = lax.scan(step, first, (steps, self._slots_in(body), xs), **settings)
        ys, notes = stacked
        return [*last, *ys], notes

    def _while(
        self, params: Any, body: Plan, test: Plan, args: list[Any]
    ) -> tuple[list[Any], Notes]:
        fixed, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def tested(count: Array, carry: list[Any]) -> tuple[Array, Notes]:
            (running,), notes = self._at_step(count).noting(test, *args[:fixed], *carry)
            return running, notes

        def step(state: Any) -> Any:
            count, carry, so_far = state
            stepped, notes = self._at_step(count).noting(body, *args[fixed:end], *carry)
            is_mapped = test.jaxpr.outvars[0].aval.shape  # type: ignore[attr-defined]
            if is_mapped or probes.blanks(self._slots_in(test)):
                running, test_notes = tested(count, carry)
                stepped, notes = _where_running(running, stepped, carry), notes | test_notes
            return count + 1, stepped, so_far | {n: merged(so_far[n], notes[n]) for n in notes}

        first = jnp.uint32(0), args[end:], probes.blanks(self.slots)
        return lax.while_loop(lambda state: jnp.any(tested(*state[:2])[0]), step, first)[1:]

    def _shard_map(self, params: Any, body: Plan, args: list[Any]) -> tuple[Sequence[Any], Notes]:
        axes = params["newly_manual_axes"]
        split = [a for a in jax.tree.leaves([tuple(s) for s in params["in_specs"]]) if a in axes]
        unchecked = (*self.unchecked_axes, *(() if params["check_vma"] else split))
        shards = math.prod(params["mesh"].shape[axis] for axis in axes)
        by_shard = jax.P(tuple(sorted(axes, key=str)))

        def shard(when: Any, slots: dict[int, Slot], own: Notes, *inner: Any) -> Any:
            slots |= {n: dataclasses.replace(slots[n], probe=x[0]) for n, x in own.items()}
            key, steps = when
            interpreter = dataclasses.replace(
                self, key=key, unchecked_axes=unchecked, slots=slots, steps=steps
            )
            results, notes = interpreter.noting(body, *inner)
            return tuple(results), {number: note[None] for number, note in notes.items()}

        mapped = jax.shard_map(
            shard,
            mesh=params["mesh"],
            in_specs=(jax.P(), jax.P(), by_shard, *params["in_specs"]),
            out_specs=(tuple(params["out_specs"]), by_shard),
            axis_names=axes,
            check_vma=params["check_vma"],
        )
        # Each shard has a probe of its own, since JAX would add up the cotangents of a shared one.
        slots = self._slots_in(body)
        layout = jax.NamedSharding(params["mesh"].abstract_mesh, by_shard)
        own = {n: probes.for_each(shards, layout, s.probe) for n, s in slots.items() if s.watcher}
        results, notes = jax.jit(mapped)((self.key, self.steps), slots, own, *args)
        return results, {number: pooled(note, (0,)) for number, note in notes.items()}


def bind(eqn: core.JaxprEqn, *args: Any) -> Sequence[Any]:
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _where_running(running: Array, stepped: list[Any], carry: list[Any]) -> list[Any]:
    """Under `vmap` a loop has a test for each element, and those that are done stand still."""
    if not jnp.shape(running):
        return stepped
    return [
        jnp.where(jnp.expand_dims(running, range(running.ndim, new.ndim)), new, old)
        for new, old in zip(stepped, carry, strict=True)
    ]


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
