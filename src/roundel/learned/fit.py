"""One block's fit: its start, its step and its score, as pure functions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from roundel.arrays import noise
from roundel.arrays.qarray import QArray, decode
from roundel.learned.block import BlockFunction
from roundel.learned.config import RoundingConfig
from roundel.learned.layers import Layer
from roundel.learned.losses import total_loss
from roundel.learned.relaxations import Fractional, Identity
from roundel.learned.samples import Samples
from roundel.learned.scaling import BOUNDS
from roundel.learned.weights import Start, Weight
from roundel.optim.loss_scale import dynamic_loss_scale, scale_loss

NEAREST = -1


class History(NamedTuple):
    """What happened in a fit. A score is the loss of the stored weights on fixed batches."""

    loss: Array
    """Each step's training loss."""
    score: Array
    """The score after each step, or NaN where none was taken."""
    nearest_score: Array
    start_score: Array
    final_score: Array
    """The score of the weights that are returned."""
    final_step: Array
    """How many steps those weights had: 0 for the start, and -1 for plain nearest rounding."""
    skipped_steps: Array
    """The steps that changed nothing, since a gradient was not finite."""
    tied: dict[str, bool] | None = None
    """True for each quantized weight that the block also reads outside products, as by lookups."""


class Context(NamedTuple):
    """What no step changes. Parameters are a flat dict by path."""

    params: dict[str, Any]
    starts: dict[str, Start]
    scored: Samples
    key: Array


class State(NamedTuple):
    variables: list[dict[str, Array]]
    """For each of the config's tunings, its variable for each leaf."""
    optimizer: Any
    kept: dict[str, Any]
    """The leaves that tuning changes, as they would be returned now."""
    history: History


@dataclasses.dataclass(frozen=True)
class Fit:
    """All that is static in a fit. Equal ones share their compiled code."""

    block: BlockFunction
    weights: tuple[Weight, ...]
    tuned: tuple[tuple[str, ...], ...]
    """For each of the config's tunings, the leaves that it has."""
    config: RoundingConfig
    tied: tuple[str, ...] = ()
    """The weights that the block also reads outside its products."""
    layers: tuple[Layer, ...] = ()
    """The weights that have a Hessian."""

    @property
    def precision(self) -> str:
        """That of the passes that have no loss scaling, and so cannot be in float16."""
        return "float32" if self.config.precision == "float16" else self.config.precision

    def score(self, params: dict[str, Any], scored: Samples, key: Array) -> Array:
        """The loss of `params`, with no regulariser and no reduced precision."""
        size = min(self.config.batch_size, scored.size)
        return _score(
            self.block, self.config.losses(), size, params, scored, key, self.config.steps
        )

    @functools.partial(jax.jit, static_argnums=0)
    def initial(self, context: Context, candidates: list[Any], scores: list[Array]) -> State:
        """The state before the first step. The candidates are nearest rounding and the start."""
        weights, relaxation = {w.name: w for w in self.weights}, self.config.relaxed()

        def first_value(kind: str, name: str) -> Array:
            if kind == "params":
                return context.params[name].astype(jnp.float32)
            return weights[name].by_item(
                lambda item, start: item.initial(kind, start, relaxation), context.starts[name]
            )

        variables = [{n: first_value(kind, n) for n in names} for kind, names in self._groups()]
        from_start = (scores[1] <= scores[0]) | (not self.config.keep_best)
        kept = {name: context.params[name] for names in self.tuned for name in names}
        kept |= _where(from_start, candidates[1], candidates[0])
        unknown = jnp.full(self.config.steps, jnp.nan, jnp.float32)
        final = jnp.where(from_start, scores[1], scores[0]), jnp.where(from_start, 0, NEAREST)
        history = History(unknown, unknown, scores[0], scores[1], *final, jnp.int32(0))
        return State(variables, self._optimizer(0).init(variables), kept, history)

    def __call__(self, state: State, context: Context, batch: Samples, index: Array) -> State:
        """Take the step `index`, and score its result if that is due."""
        step, config = index + 1, self.config

        def objective(variables: Any) -> tuple[Array, Array]:
            params, fractions = self._soft(variables, context)
            output = self.block(params, batch, noise.fold(context.key, step), config.precision)
            loss = _loss(
                config.losses(), output, batch, fractions=fractions, step=step, steps=config.steps
            )
            return scale_loss(loss, state.optimizer), loss

        gradients, loss = self.block.in_loop(
            lambda: jax.grad(objective, has_aux=True)(state.variables)
        )
        updates, optimizer = self._optimizer(index).update(
            gradients, state.optimizer, state.variables
        )
        moved: Any = optax.apply_updates(state.variables, updates)
        variables = [
            {name: jnp.clip(x, *BOUNDS[kind]) if kind in BOUNDS else x for name, x in group.items()}
            for (kind, _), group in zip(self._groups(), moved, strict=True)
        ]
        history = state.history._replace(
            loss=state.history.loss.at[index].set(loss), skipped_steps=optimizer.skipped_steps
        )

        def judged() -> tuple[Any, History]:
            candidate = self._hard(variables, context)
            score = self.score(context.params | candidate, context.scored, context.key)
            wins = score < history.final_score if config.keep_best else jnp.isfinite(score)
            old = state.kept, history.final_score, history.final_step
            kept, final_score, final_step = _where(wins, (candidate, score, step), old)
            scores = history.score.at[index].set(score)
            return kept, history._replace(
                score=scores, final_score=final_score, final_step=final_step
            )

        due = (step == config.steps) | (config.keep_best & (step % config.score_every == 0))
        return State(variables, optimizer, *lax.cond(due, judged, lambda: (state.kept, history)))

    def _groups(self) -> list[tuple[str, tuple[str, ...]]]:
        kinds = [kind for kind, _ in self.config.tunings()]
        return list(zip(kinds, self.tuned, strict=True))

    def _optimizer(self, index: Any) -> optax.GradientTransformation:
        tunings = [tuning.at_step(index, self.config.steps) for _, tuning in self.config.tunings()]
        labels: Any = list(range(len(tunings)))
        each = optax.partition(dict(enumerate(tunings)), labels)
        # Only float16 can overflow for want of a lower scale; with the others, NaN just skips.
        lowest = 2.0**-14 if self.config.precision == "float16" else 1.0
        highest = 1.0 if self.config.precision == "float32" else 2.0**32
        return dynamic_loss_scale(each, min(2.0**16, highest), min_scale=lowest, max_scale=highest)

    def _soft(self, variables: Any, context: Context) -> tuple[dict[str, Any], list[Array]]:
        relaxation = self.config.relaxed()
        masked = self.config.saturated_gradient == "masked"

        def soft(weight: Weight, start: Start, offsets: Array | None) -> Array:
            if offsets is None:
                return weight.soft(start, lambda x: Identity().soft(x, jnp.float32(0)), masked)
            return weight.soft(start, lambda x: relaxation.soft(x, offsets), masked)

        fractions = []
        if isinstance(relaxation, Fractional):
            by_leaf = self._by_leaf(variables).values()
            fractions = [relaxation.fraction(own["offsets"]) for own in by_leaf if "offsets" in own]
        return decode(context.params | self._leaves(variables, context, soft)), fractions

    def _hard(self, variables: Any, context: Context) -> dict[str, Any]:
        def hard(weight: Weight, start: Start, offsets: Array | None) -> QArray:
            if offsets is None:
                return weight.encode(start, jnp.round)
            return weight.encode(start, lambda x: self.config.relaxed().hard(x, offsets))

        return self._leaves(variables, context, hard)

    def _by_leaf(self, variables: Any) -> dict[str, dict[str, Array]]:
        """Each leaf's variables, by their kind."""
        by_leaf: dict[str, dict[str, Array]] = {weight.name: {} for weight in self.weights}
        for (kind, _), group in zip(self._groups(), variables, strict=True):
            for name, value in group.items():
                by_leaf.setdefault(name, {})[kind] = value
        return by_leaf

    def _leaves(self, variables: Any, context: Context, make: Callable[..., Any]) -> dict[str, Any]:
        """The leaves that depend on `variables`, with each weight built by `make`."""

        def of_item(item: Weight, start: Start, own: dict[str, Array]) -> Any:
            return make(item, item.moved(start, own), own.get("offsets"))

        by_leaf, leaves = self._by_leaf(variables), {}
        for weight in self.weights:
            own, start = by_leaf.pop(weight.name), context.starts[weight.name]
            if "params" in own:
                change = own["params"] - context.params[weight.name]
                start = start._replace(values=start.values + change)
            leaves[weight.name] = weight.by_item(of_item, start, own)
        return leaves | {n: v["params"].astype(context.params[n].dtype) for n, v in by_leaf.items()}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _score(
    block: BlockFunction,
    losses: Any,
    size: int,
    params: Any,
    scored: Samples,
    key: Array,
    steps: int,
) -> Array:
    params = decode(params)

    def one(index: Array) -> Array:
        batch = scored.take(index)
        output = block.in_loop(lambda: block(params, batch, key))
        return _loss(losses, output, batch, fractions=[], step=steps, steps=steps)

    return lax.map(one, jnp.arange(scored.size).reshape(-1, size)).mean()


def _loss(losses: Any, output: Any, batch: Samples, **context: Any) -> Array:
    return total_loss(losses, output, batch.targets, batch.mask, **context)


def _where(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)
