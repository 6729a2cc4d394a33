"""What a run keeps for a recipe that has state or phases."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from roundel.optim.run_config import RunConfig
from roundel.rewrite.state import QuantizerState, init_quantizers
from roundel.train.arms import Arm
from roundel.train.experiment import Experiment


class Kept(NamedTuple):
    quantizers: QuantizerState
    opt_state: optax.OptState
    """For the learned steps."""


def init(experiment: Experiment, arm: Arm) -> Kept | None:
    """None where the recipe needs no state."""
    if arm.recipe is None:
        return None
    config, windows = experiment.config, experiment.corpus.batch(0, 0, experiment.batch_size)
    first = init_quantizers(experiment.model.losses, arm.recipe, total_steps=config.total_steps)
    state = first(experiment.start, windows)
    if not state.sites and len(state.phase_starts) == 1:
        return None
    return Kept(state, optax.adam(config.learning_rate).init(state.learned))


def update(config: RunConfig, kept: Kept, gradient: QuantizerState) -> Kept:
    """Adam moves each learned step by a share of itself, since a step is far below a weight."""
    shares, opt_state = optax.adam(config.learning_rate).update(gradient.learned, kept.opt_state)
    updates = jax.tree.map(jnp.multiply, shares, kept.quantizers.learned)
    return Kept(kept.quantizers.update(gradient, updates), opt_state)
