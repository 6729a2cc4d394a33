"""Training one arm."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from roundel.arrays import noise
from roundel.rewrite.matmuls import quantize_matmuls
from roundel.rewrite.state import QuantizerState
from roundel.rewrite.statistics import StepStatistics
from roundel.rewrite.watching import watch_matmuls
from roundel.runs.checkpoints import Checkpoints
from roundel.runs.processes import stop_if_interrupted
from roundel.train import quantizers
from roundel.train.arms import Arm
from roundel.train.experiment import Experiment
from roundel.train.layers import LayerHistory
from roundel.train.layout import Layout, place
from roundel.train.model import BYTE_VALUES

_EVALUATIONS = 8
_LONGEST_GAP = 500
"""Steps between checkpoints."""
_HOPELESS = 2 * math.log(BYTE_VALUES)
"""A final loss of twice that of guessing is divergence, though it is finite."""


@dataclasses.dataclass
class History:
    """What an arm has done so far. Losses are in nats a byte."""

    name: str
    state_bytes_per_weight: float
    train_losses: list[float] = dataclasses.field(default_factory=list)
    step_seconds: list[float] = dataclasses.field(default_factory=list)
    validation: list[tuple[int, float]] = dataclasses.field(default_factory=list)
    diverged_at: int | None = None
    source_sha256: str | None = None
    layers: LayerHistory = dataclasses.field(default_factory=LayerHistory)

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> "History":
        """From what `dataclasses.asdict` gave, with or without statistics."""
        return dataclasses.replace(cls(**saved), layers=LayerHistory(**saved.get("layers", {})))

    @property
    def culprit(self) -> tuple[str, str] | None:
        """If the run diverged and was watched: the site to blame, and a sentence on why."""
        if not self.diverged_at:
            return None
        # A run that was resumed without statistics has only those of earlier steps.
        was_watched = self.layers.fault or self.diverged_at <= max(self.layers.steps, default=0)
        return self.layers.culprit() if was_watched else None

    @property
    def steps(self) -> int:
        return len(self.train_losses)

    @property
    def validation_loss(self) -> float | None:
        return None if self.diverged_at else self.validation[-1][1]

    @property
    def seconds_per_step(self) -> float | None:
        """The median, without the first step, which compiles."""
        return statistics.median(self.step_seconds[1:]) if self.steps > 1 else None


def train_arm(
    experiment: Experiment,
    arm: Arm,
    checkpoints: Checkpoints | None = None,
    on_step: Callable[[History], None] = lambda history: None,
    layout: Layout | None = None,
    watched: bool = False,
) -> History:
    """Train to the end or to divergence, from the arm's checkpoint if there is one.

    If it is `watched`, some steps are run a second time, for their statistics. That leaves the
    training and its timing as they are.
    """
    tx = arm.optimizer(experiment.config, experiment.seed)
    layout = layout or Layout.of(None, experiment.batch_size)
    params = place(experiment.start, jax.tree.map(layout.weight, experiment.start))
    with jax.set_mesh(layout.mesh):
        state: tuple[Any, ...] = (params, jax.jit(tx.init)(params))
    # An arm with no such state keeps the layout of its stored checkpoints.
    if first := quantizers.init(experiment, arm):
        state += (place(first, jax.tree.map(lambda _: layout.replicated, first)),)
    shardings = jax.tree.map(lambda x: x.sharding, state)
    step, evaluate, measure = _compile(experiment, arm, tx, layout, shardings)
    weights = sum(leaf.size for leaf in jax.tree.leaves(state[0]))
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state[1:]))
    history = History(arm.name, state_bytes / weights, source_sha256=arm.source_sha256)
    if checkpoints and (saved := checkpoints.restore(arm.name, state, arm.source_sha256)):
        state, history = place(saved[0], shardings), History.restored(saved[1])

    total = experiment.config.total_steps
    gap = min(-(-total // _EVALUATIONS), _LONGEST_GAP)
    while history.steps < total and not history.diverged_at:
        stop_if_interrupted()
        batch = experiment.corpus.batch(experiment.seed, history.steps, experiment.batch_size)
        began = time.perf_counter()
        given = place(batch, layout.batch), np.uint32(history.steps)
        state, (loss, is_finite, before) = step(state, *given)
        history.train_losses.append(float(loss))
        history.step_seconds.append(time.perf_counter() - began)
        if watched:
            again = functools.partial(measure, *before, *given)
            history.layers.see(history.steps, total, bool(is_finite), again)
        if not math.isfinite(history.train_losses[-1]):
            history.diverged_at = history.steps
        elif history.steps % gap == 0 or history.steps == total:
            held_out = evaluate(state)
            history.validation.append((history.steps, held_out))
            if not held_out < (_HOPELESS if history.steps == total else math.inf):
                history.diverged_at = history.steps
                if watched:  # No step has yet run with the weights that failed.
                    next_one = functools.partial(measure, state[0], _quantizer_state(state), *given)
                    history.layers.see(history.steps + 1, total, False, next_one)
            if checkpoints:
                checkpoints.save(arm.name, state, dataclasses.asdict(history))
        on_step(history)
    return history


def _compile(
    experiment: Experiment,
    arm: Arm,
    tx: optax.GradientTransformation,
    layout: Layout,
    shardings: Any,
) -> tuple[Callable[..., Any], Callable[[Any], float], Callable[..., StepStatistics]]:
    model, size = experiment.model, experiment.batch_size
    training_key, evaluation_key = jax.random.split(jax.random.PRNGKey(experiment.seed))

    def losses(params: Any, held: QuantizerState | None, windows: Array, key: Array) -> Array:
        # Gathering the weights leaves the activations split by sample, whatever the layout.
        params = jax.lax.with_sharding_constraint(params, layout.replicated)
        if arm.recipe is None:
            # On a GPU or TPU the default is less than float32.
            with jax.default_matmul_precision("highest"):
                return model.losses(params, windows)
        quantized = quantize_matmuls(model.losses, arm.recipe)
        return quantized(params, windows, rounding_key=key, quantizer_state=held)

    def step(state: Any, batch: Array, number: Array) -> tuple[Any, Any]:
        params, opt_state, *kept = state
        key = noise.fold(training_key, number)

        def mean_loss(params: Any, held: QuantizerState | None) -> Array:
            return losses(params, held, batch, key).mean()

        with_gradients = jax.value_and_grad(mean_loss, (0, 1))
        loss, (grads, seen) = with_gradients(params, _quantizer_state(state))
        kept = [quantizers.update(experiment.config, each, seen) for each in kept]
        grads = jax.lax.with_sharding_constraint(grads, shardings[0])
        updates, opt_state = tx.update(grads, opt_state, params)
        is_finite = jnp.isfinite(loss + sum(map(jnp.sum, jax.tree.leaves(grads))))
        # The state is donated, so whoever would run this step again needs what it began with.
        found = loss, is_finite, (params, _quantizer_state(state))
        return (optax.apply_updates(params, updates), opt_state, *kept), found

    @functools.partial(jax.jit, out_shardings=layout.replicated)
    def measure(
        params: Any, held: QuantizerState | None, batch: Array, number: Array
    ) -> StepStatistics:
        params = jax.lax.with_sharding_constraint(params, layout.replicated)
        watched = watch_matmuls(lambda p, x: model.losses(p, x).mean(), arm.recipe)
        key = noise.fold(training_key, number)
        with jax.default_matmul_precision("highest" if arm.recipe is None else None):
            return watched(params, batch, rounding_key=key, quantizer_state=held)[2]

    @functools.partial(jax.jit, out_shardings=layout.replicated)
    def score(state: Any, windows: Array, number: Array) -> Array:
        params = experiment.config.evaluation_params(*state[:2])
        return losses(params, _quantizer_state(state), windows, noise.fold(evaluation_key, number))

    def evaluate(state: Any) -> float:
        held_out = experiment.corpus.validation
        # Batches of the training size, since a block can span samples. The last one wraps round.
        batches = np.resize(held_out, (-(-len(held_out) // size), size, held_out.shape[1]))
        each = [score(state, place(x, layout.batch), np.uint32(i)) for i, x in enumerate(batches)]
        return float(np.concatenate(each)[: len(held_out)].mean(dtype=float))

    results = shardings, layout.replicated
    return jax.jit(step, donate_argnums=0, out_shardings=results), evaluate, measure


def _quantizer_state(state: Any) -> QuantizerState | None:
    return state[2].quantizers if state[2:] else None
