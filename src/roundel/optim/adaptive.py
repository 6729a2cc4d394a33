"""The adaptive steps in which torch or PopTorch differs from optax."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array

from roundel.arrays.sharding import is_spread
from roundel.optim.leafwise import require_params
from roundel.optim.stacking import Stacking, by_layer


def scale_by_adam(
    b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, bias_correction: bool, amsgrad: bool
) -> optax.GradientTransformation:
    """optax's moments under torch's quotient, in which AMSGrad's maximum precedes correction."""
    moments = (
        optax.scale_by_amsgrad(b1, b2, eps, bias_correction_nu=False)
        if amsgrad
        else optax.scale_by_adam(b1, b2, eps)
    )

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        _, state = moments.update(updates, state)
        mu, nu = state.mu, state.nu_max if amsgrad else state.nu
        if bias_correction:
            mu, nu = _debiased(mu, b1, state.count), _debiased(nu, b2, state.count)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + eps), mu, nu), state

    return optax.GradientTransformation(moments.init, update)


def scale_by_capped_trust_ratio(
    max_weight_norm: ArrayLike, stacking: Stacking
) -> optax.GradientTransformation:
    """LAMB's ratio min(‖w‖, cap) / ‖u‖ for each tensor or layer, or 1 where either side is 0."""

    def scaled(pair: tuple[Array, Array]) -> Array:
        update, weight = pair
        weight_norm = jnp.minimum(_norm(weight), max_weight_norm)
        update_norm = _norm(update)
        undefined = (weight_norm == 0) | (update_norm == 0)
        return update * jnp.where(undefined, 1, weight_norm / update_norm)

    def update(updates: Any, params: Any) -> Any:
        require_params(params, "lamb")
        axes = jax.tree.unflatten(jax.tree.structure(params), stacking.over(params))
        return jax.tree.map(
            lambda u, w, axes: by_layer(scaled, axes, (u, w)), updates, params, axes
        )

    return optax.stateless(update)


def _norm(x: Array) -> Array:
    # Flattening would gather shards. On one device it fixes the order of the sum.
    return jnp.linalg.norm(x if is_spread(x) else jnp.ravel(x))


def _debiased(moment: Any, decay: ArrayLike, count: Array) -> Any:
    # In float32, 1 - 0.999**count is wrong in its fifth digit, which shows beside torch.
    log_decay = math.log(decay) if isinstance(decay, float) and decay else jnp.log(decay)
    return optax.tree.scale(-1 / jnp.expm1(count * log_decay), moment)
