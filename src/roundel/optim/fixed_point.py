"""SGD whose weights and momentum stay on a grid, as in elastic-ai.creator."""

from typing import Any

import optax

from roundel.optim.grid import on_grid
from roundel.optim.hyperparams import Hyperparam, is_zero, with_hyperparams
from roundel.optim.leafwise import STOCHASTIC, FormatOrRules
from roundel.optim.stacking import StackedLike
from roundel.optim.state import dequantize_state, quantize_state
from roundel.rounding import Rounding


def fixed_point_sgd(
    learning_rate: Hyperparam,
    format: FormatOrRules,
    momentum: Hyperparam = 0.0,
    *,
    momentum_format: FormatOrRules | None = None,
    nesterov: bool = False,
    weight_decay: Hyperparam = 0.0,
    round_momentum_first: bool = False,
    rounding: Rounding = STOCHASTIC,
    seed: int = 0,
    stacked: StackedLike = None,
) -> optax.GradientTransformationExtraArgs:
    """Take `sgd`'s step, then round the weights to `format` and store the momentum as codes.

    No residual is kept, so with nearest rounding an update of less than half a step is lost.

    Args:
      learning_rate, momentum, nesterov, weight_decay: as for `sgd`.
      format: the weights' format, or rules.
      momentum_format: `format` by default; "float32" leaves the momentum unrounded.
      round_momentum_first: step along the rounded momentum, as hardware would. By default a step
        uses the new momentum as it is, and only the next step inherits the rounded one.
      rounding, seed, stacked: as for `shadow`.

    >>> import jax.numpy as jnp, roundel as rd
    >>> tx, w = fixed_point_sgd(0.1, "fixed8.2", rounding=rd.nearest), jnp.zeros(2)
    >>> tx.update(jnp.array([1.0, 2.0]), tx.init(w), w)[0].tolist()
    [0.0, -0.25]
    """
    if is_zero(momentum) and (nesterov or round_momentum_first or momentum_format is not None):
        raise ValueError(
            "nesterov, momentum_format and round_momentum_first need a momentum above 0."
        )
    stored = format if momentum_format is None else momentum_format

    def velocity(momentum: Any) -> optax.GradientTransformation:
        trace = quantize_state(optax.trace(momentum), stored, rounding, seed, stacked=stacked)

        def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            new, state = trace.update(updates, state)
            if round_momentum_first:
                new = dequantize_state(state).trace
            return optax.tree.add_scale(updates, momentum, new) if nesterov else new, state

        return optax.GradientTransformation(trace.init, update)

    def build(learning_rate: Any, momentum: Any, weight_decay: Any) -> optax.GradientTransformation:
        return optax.chain(
            optax.add_decayed_weights(weight_decay),
            optax.identity() if is_zero(momentum) else velocity(momentum),
            optax.scale(-learning_rate),
        )

    step = with_hyperparams(
        build, learning_rate=learning_rate, momentum=momentum, weight_decay=weight_decay
    )
    return on_grid(step, format, rounding, seed, stacked=stacked)
