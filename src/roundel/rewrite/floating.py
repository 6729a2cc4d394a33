"""Running a traced call for the sake of measurements, which leave the caller's objects alone."""

import collections
import dataclasses
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from roundel.arrays import noise
from roundel.ops.recipe import Recipe
from roundel.ops.slots import Slot
from roundel.rewrite import choices
from roundel.rewrite.interpreter import Choice, Interpreter
from roundel.rewrite.plan import Plan, plan_of
from roundel.rewrite.probes import Notes
from roundel.rewrite.tracing import Traced
from roundel.rules import Rules

_KEPT_PROGRAMS = 8
_CALLBACK = re.compile(r"python_\w+_callback|is_host_transfer = true")
"""A program's text does not say which Python function it calls back."""
_programs: collections.OrderedDict[bytes, jax.stages.Compiled] = collections.OrderedDict()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FloatRun:
    """One call, as a pytree of its arrays."""

    weights: dict[int, Array]
    """The float leaves of `params`, by their places among the inputs."""
    others: dict[int, Array]
    consts: Sequence[Any]
    key: Array
    plan: Plan = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, traced: Traced, plan: Plan, rounding_key: Any) -> "FloatRun":
        weights: dict[int, Array] = {}
        others: dict[int, Array] = {}
        for place, each in enumerate(traced.inputs):
            is_weight = each.name is not None and is_float(each.value)
            (weights if is_weight else others)[place] = each.value
        key = jax.random.key(0) if rounding_key is None else rounding_key
        return cls(weights, others, list(plan.consts), noise.key_words(key), plan)

    def first_result(
        self, choose: Choice, slots: Mapping[int, Slot], weights: dict[int, Array]
    ) -> tuple[list[Array], Notes]:
        """A list of the first float result, if there is one, and the watched sites' notes."""
        inputs = [x for _, x in sorted((self.others | weights).items(), key=lambda pair: pair[0])]
        plan = dataclasses.replace(self.plan, consts=self.consts)
        results, notes = Interpreter(choose, self.key, slots=slots).noting(plan, *inputs)
        return [x for x in map(jnp.asarray, results) if is_float(x)][:1], notes


def checked_plan(rules: Rules[Recipe | None], traced: Traced) -> Plan:
    """The plan of a call, which is refused wherever `quantize_matmuls` would refuse it."""
    plan = plan_of(traced)
    choices.check(rules, plan.sites_and_marks, plan.rule_sites)
    choices.warn_of_closures(rules, traced, plan.sites)
    return plan


def compiled(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`jax.jit(function)` for such arguments, from an earlier call if that had the same program.

    The function is traced anew each time, so `jit`'s own cache would never know it again.
    """
    leaves, structure = jax.tree.flatten(args)
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        return function
    results = []

    def flat(*leaves: Any) -> list[Array]:
        found, tree = jax.tree.flatten(function(*jax.tree.unflatten(structure, leaves)))
        results.append(tree)
        return found

    lowered = jax.jit(flat, keep_unused=True).lower(*leaves)
    text = lowered.as_text()
    layouts = [(getattr(x, "sharding", None), jax.typeof(x)) for x in leaves]
    digest = hashlib.sha256(f"{text}{layouts}".encode()).digest()
    is_known = digest in _programs and not _CALLBACK.search(text)
    program = _programs.pop(digest) if is_known else lowered.compile()
    _programs[digest] = program  # Now the latest to have been used.
    if len(_programs) > _KEPT_PROGRAMS:
        _programs.popitem(last=False)
    return lambda *args: jax.tree.unflatten(results[0], program(*jax.tree.leaves(args)))


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
