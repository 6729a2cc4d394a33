"""The state of a model's quantizers: amax histories, learned steps, and the number of the step."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from roundel.ops.bilinear import FORWARD
from roundel.ops.names import as_phases
from roundel.ops.phases import Phases
from roundel.ops.placing import placed
from roundel.ops.recipe import Recipe
from roundel.ops.slots import Slot
from roundel.ops.stateful import LearnedStep, Memory, StatefulQuantizer, repeated
from roundel.optim.hyperparams import version
from roundel.optim.stacking import StackedLike
from roundel.rewrite import choices
from roundel.rewrite.plan import plan_of
from roundel.rewrite.probes import pooled_axes
from roundel.rewrite.signatures import with_rounding_key
from roundel.rewrite.sites import Site
from roundel.rewrite.tracing import trace
from roundel.rules import Rules

Steps: TypeAlias = dict[str, dict[str, Array]]
"""Learned steps, by site and operand."""


class QuantizerState(NamedTuple):
    """What `init_quantizers` makes: float32 arrays alone, so it is differentiated as a whole.

    The backward pass hands back what the quantizers saw as this state's gradient, and `update`
    takes it from there.

    Attributes:
      version: the version of this layout.
      step: how many updates there have been.
      phase_starts: the step at which each phase begins.
      sites: what each quantizer remembers, by site and operand.
    """

    version: dict[str, None]
    step: Array
    phase_starts: Array
    sites: dict[str, dict[str, Memory]]

    @property
    def learned(self) -> Steps:
        """The learned steps, for an optimizer. Of the state's gradient, their gradients."""
        steps = {
            site: {name: memory.scale for name, memory in memories.items() if memory.is_learned}
            for site, memories in self.sites.items()
        }
        return {site: found for site, found in steps.items() if found}

    def update(self, gradient: "QuantizerState", updates: Steps | None = None) -> "QuantizerState":
        """The next step's state.

        Args:
          gradient: the loss's gradient by this state.
          updates: an optimizer's updates for `learned`, if there are learned steps.
        """
        if not isinstance(gradient, QuantizerState):
            raise TypeError(
                "update takes the loss's gradient by this state, and not by the weights. "
                "Differentiate by both, as in jax.grad(loss, (0, 1))(params, state)."
            )
        if updates is None and self.learned:
            raise ValueError(
                "This state has learned steps. Give `state.learned` and `gradient.learned` to an "
                "optimizer, and pass its updates as the second argument."
            )

        def advanced(site: str, name: str) -> Memory:
            memory = self.sites[site][name].advanced(gradient.sites[site][name])
            if updates is None or not memory.is_learned:
                return memory
            return memory.with_step(optax.apply_updates(memory.scale, updates[site][name]))

        sites = {s: {name: advanced(s, name) for name in names} for s, names in self.sites.items()}
        return self._replace(step=self.step + 1, sites=sites)

    @property
    def phase(self) -> Array:
        """The index of the phase that this step lies in."""
        return jnp.sum(self.step >= self.phase_starts, dtype=jnp.int32) - 1


def init_quantizers(
    fn: Callable[..., Any],
    recipe_or_rules: choices.RecipeOrRules | Phases,
    *,
    total_steps: int | None = None,
    stacked: StackedLike = None,
) -> Callable[..., QuantizerState]:
    """A function with `fn`'s arguments, which gives the state for `quantize_matmuls`.

    It reads only their shapes. A recipe that has no state gets one that counts steps, so one
    training loop serves every recipe.

    Args:
      fn, recipe_or_rules, stacked: as for `quantize_matmuls`.
      total_steps: the length of the run, for phases that begin at a share of it.

    >>> layer = lambda params, x: x @ params["w"]
    >>> state = init_quantizers(layer, "lsq4")({"w": jnp.ones((8, 3))}, jnp.ones((2, 8)))
    >>> jax.tree.map(jnp.shape, state.learned)
    {'w': {'weight:lsq4': (1, 3)}}
    """
    phases = as_phases(recipe_or_rules)
    starts = [0] if phases is None else phases.first_steps(total_steps)
    all_rules = rules_by_phase(recipe_or_rules)

    def init(params: Any, args: Any, kwargs: Any, rounding_key: Any) -> QuantizerState:
        plan = plan_of(trace(fn, params, args, kwargs, stacked))
        for rules in all_rules:
            choices.check(rules, plan.sites_and_marks, plan.rule_sites)
        found = {name: _memories(site, all_rules) for name, site in _named(plan.sites_and_marks)}
        sites = {name: memories for name, memories in found.items() if memories}
        return QuantizerState(version(1), jnp.zeros(()), jnp.array(starts, jnp.float32), sites)

    return with_rounding_key(fn, init)


def rules_by_phase(recipe_or_rules: choices.RecipeOrRules | Phases) -> list[Rules[Recipe | None]]:
    if phases := as_phases(recipe_or_rules):
        return [choices.recipe_rules(each) for each in phases.recipes]
    assert not isinstance(recipe_or_rules, Phases)
    return [choices.recipe_rules(recipe_or_rules)]


def slots_of(
    state: QuantizerState | None, all_rules: Sequence[Rules[Recipe | None]], sites: Sequence[Site]
) -> dict[int, Slot]:
    """Each site's share of the state, which is checked against what the recipes need."""
    if state is None and len(all_rules) > 1:
        raise ValueError(
            "Phases go by the number of the step. Pass quantizer_state=, which "
            "roundel.init_quantizers makes."
        )
    if state is None:
        return {}
    if not isinstance(state, QuantizerState) or len(state.phase_starts) != len(all_rules):
        raise ValueError(
            "quantizer_state must be what roundel.init_quantizers makes for the same recipe."
        )
    slots = {}
    for name, site in _named(sites):
        if needed := jax.eval_shape(lambda site=site: _memories(site, all_rules)):
            held = state.sites.get(name, {})
            if jax.tree.map(jnp.shape, held) != jax.tree.map(jnp.shape, needed):
                raise ValueError(
                    f"quantizer_state does not fit the product at {name}, which needs "
                    f"{', '.join(needed)}. Make it with roundel.init_quantizers, from the same "
                    "model and recipe."
                )
            slots[site.number] = Slot({kind: _in_loops(site, each) for kind, each in held.items()})
    return slots


def _in_loops(site: Site, memory: Memory) -> Memory:
    """A layer has one state for all steps of the scans over time or microbatches around it."""
    shared = tuple((axis, site.loops[axis]) for axis in pooled_axes(site))
    return repeated(shared, memory) if shared else memory


def _named(sites: Sequence[Site]) -> Iterable[tuple[str, Site]]:
    """By path, so that a training and an evaluation function can share a state."""
    counts = collections.Counter[str]()
    for site in sites:
        counts[site.path] += 1
        yield site.path + (f"#{counts[site.path]}" if counts[site.path] > 1 else ""), site


def _memories(site: Site, all_rules: Sequence[Rules[Recipe | None]]) -> dict[str, Memory]:
    """The first state of every quantizer that the site has in any phase or layer."""
    recipes = [d.recipe for rules in all_rules for d in choices.decide(rules, site).decisions]
    memories, one = {}, site.one_expert
    for recipe in filter(None, recipes if site.stage == FORWARD else ()):
        input, weight, result = one.shapes
        for stage, shapes in enumerate([(input, weight), (result, weight), (result, input)]):
            uses = placed(one.operation, stage, recipe.passes[stage])
            for use, shape in zip(uses, shapes, strict=True):
                if isinstance(use.quantizer, StatefulQuantizer):
                    _check(use.quantizer, site)
                    memories[use.memory_name] = use.quantizer.init(shape)
    leading = (*site.layers, *site.experts)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*leading, *x.shape)), memories)


def _check(quantizer: StatefulQuantizer, site: Site) -> None:
    if not isinstance(quantizer, LearnedStep):
        return
    if quantizer.per_channel and (reason := _why_channels_vary(site)):
        raise ValueError(
            f"The product at {site.path} cannot learn a step for each channel, since {reason}. "
            "Give it LearnedStep(bits, per_channel=False), or a rule with another recipe."
        )
    if site.repeats != math.prod(site.loops):
        raise ValueError(
            f"The product at {site.path} is inside shard_map, where its shards would share learned "
            "steps. Put shard_map around quantize_matmuls, or shard with jit."
        )


def _why_channels_vary(site: Site) -> str | None:
    """Why an index of the weight operand is not the same channel at every step, if it is not."""
    if not site.weight:
        return "neither operand is a weight"
    if any(view.picked for view in site.weight):
        return "the data picks its matrices from a stack (a ragged dot would not)"
    if site.weight[0].repeating(site.shapes[1]):
        return "its weight is repeated for each batch entry"
    return None
