"""Loss scaling: keep small gradients inside a narrow float's range, and skip steps that leave it.

An accumulator or gradient quantizer placed before these wrappers sees scaled gradients.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array

from roundel.optim.gradients import check_count, check_optimizer, is_known
from roundel.optim.hyperparams import (
    Hyperparams,
    Variable,
    check_hyperparam,
    find_nodes,
    store_variables,
    version,
)
from roundel.optim.leafwise import widen
from roundel.optim.precision import in_float32, update_if


class LossScaleState(NamedTuple):
    version: dict[str, None]
    hyperparams: Hyperparams
    constant_scale: Array | None
    """The scale, unless it is a variable."""
    good_steps: Array
    """The finite steps since the last one that was not."""
    skipped_steps: Array
    inner: optax.OptState


def static_loss_scale(
    optimizer: optax.GradientTransformation, loss_scale: float | Variable
) -> optax.GradientTransformationExtraArgs:
    """Divide the gradients of `scale_loss` by the scale; skip a step if one is not finite.

    Args:
      optimizer: any optax transformation. It sees unscaled gradients.
      loss_scale: what `scale_loss` multiplies the loss by.
    """
    return _with_loss_scale(optimizer, loss_scale, lambda scale, good_steps: scale)


def dynamic_loss_scale(
    optimizer: optax.GradientTransformation,
    loss_scale: float | Variable = 2.0**16,
    *,
    growth_interval: int = 2000,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    min_scale: float = 2.0**-14,
    max_scale: float = 2.0**32,
) -> optax.GradientTransformationExtraArgs:
    """`static_loss_scale` with the rule of `torch.amp.GradScaler`, between two bounds.

    Args:
      optimizer: any optax transformation. It sees unscaled gradients.
      loss_scale: the first scale.
      growth_interval: how many finite steps in a row make the scale grow.
      growth_factor: what the scale is then multiplied by.
      backoff_factor: what a skipped step multiplies it by.
      min_scale, max_scale: the scale's bounds.

    >>> tx = dynamic_loss_scale(optax.sgd(1.0), 1024.0)
    >>> update, state = tx.update(jnp.inf, tx.init(0.0))
    >>> float(update), float(scale_loss(1.0, state))
    (0.0, 512.0)
    """
    check_count("growth_interval", growth_interval)
    loss_scale = loss_scale.initial if isinstance(loss_scale, Variable) else loss_scale
    if is_known(backoff_factor, growth_factor) and not 0 < backoff_factor < 1 < growth_factor:
        raise ValueError(
            "backoff_factor must be between 0 and 1, and growth_factor above 1, not "
            f"{backoff_factor} and {growth_factor}."
        )
    if is_known(min_scale, loss_scale, max_scale) and not 0 < min_scale <= loss_scale <= max_scale:
        raise ValueError(
            f"loss_scale ({loss_scale}) must be from min_scale ({min_scale}) to max_scale "
            f"({max_scale}), and all three positive."
        )

    def next_scale(scale: Array, good_steps: Array) -> Array:
        grown = jnp.where(good_steps % growth_interval == 0, scale * growth_factor, scale)
        scale = jnp.where(good_steps == 0, scale * backoff_factor, grown)
        return jnp.clip(scale, min_scale, max_scale)

    return _with_loss_scale(optimizer, Variable(loss_scale), next_scale)


def scale_loss(loss: ArrayLike, state: optax.OptState) -> Array:
    """The loss to differentiate: `loss` times the loss scale in `state`, in float32 or wider.

    Args:
      loss: the unscaled loss.
      state: an optimizer's state that holds that of `static_loss_scale` or `dynamic_loss_scale`.
    """
    found = find_nodes(state, LossScaleState)
    if len(found) != 1:
        raise ValueError(
            f"The state holds {len(found)} loss scales. Wrap the whole optimizer, once, in "
            "roundel.static_loss_scale or roundel.dynamic_loss_scale."
        )
    loss = widen(jnp.asarray(loss))
    return loss * _scale_of(found[0]).astype(jnp.result_type(loss, 1.0))


def _scale_of(state: LossScaleState) -> Array:
    return jax.tree.leaves((state.hyperparams, state.constant_scale))[0]


def _with_loss_scale(
    optimizer: optax.GradientTransformation,
    initial: float | Variable,
    next_scale: Callable[[Array, Array], Array],
) -> optax.GradientTransformationExtraArgs:
    inner = in_float32(check_optimizer(optimizer))
    if callable(initial):
        raise TypeError("loss_scale is a number or a roundel.variable, not a schedule.")
    check_hyperparam("loss_scale", initial)
    varies = isinstance(initial, Variable)

    def init(params: optax.Params) -> LossScaleState:
        return LossScaleState(
            version=version(1),
            hyperparams=store_variables({"loss_scale": initial}),
            constant_scale=None if varies else jnp.array(initial, float),
            good_steps=jnp.zeros([], jnp.int32),
            skipped_steps=jnp.zeros([], jnp.int32),
            inner=inner.init(params),
        )

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        scale = _scale_of(state)
        gradients = jax.tree.map(lambda g: g / scale.astype(jnp.result_type(g)), widen(updates))
        finite = jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(gradients)]).all()
        updates, inner_state = update_if(finite, inner, gradients, state.inner, params, **extra)
        good_steps = jnp.where(finite, optax.safe_increment(state.good_steps), 0)
        if varies:
            changed = Hyperparams({"loss_scale": next_scale(scale, good_steps)})
            state = state._replace(hyperparams=changed)
        elif isinstance(initial, jax.Array):
            # optax.inject_hyperparams may have changed it. This step's loss had the old one.
            state = state._replace(constant_scale=initial.astype(scale.dtype))
        return updates, state._replace(
            good_steps=good_steps,
            skipped_steps=jnp.where(finite, state.skipped_steps, state.skipped_steps + 1),
            inner=inner_state,
        )

    return optax.GradientTransformationExtraArgs(init, update)
