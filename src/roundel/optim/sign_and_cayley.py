"""Sign descent, and descent over orthogonal matrices."""

import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from roundel.optim.hyperparams import version
from roundel.optim.leafwise import require_real


class MomentumState(NamedTuple):
    version: dict[str, None]
    step: Array
    momentum: Any
    """None if there is no momentum."""


def sign_sgd(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Move each parameter by the learning rate, along the sign of `torch.optim.SGD`'s step.

    With g = ±gradient + weight_decay * parameter, the buffer b is g on the first step and then
    momentum * b + (1 - dampening) * g. The direction is b, or g + momentum * b with `nesterov`.

    Args:
      learning_rate: how far each parameter moves in a step.
      momentum, dampening, weight_decay, nesterov: as in `torch.optim.SGD`.
      maximize: go up the gradient.

    >>> tx = sign_sgd(0.5)
    >>> tx.update(jnp.array([3.0, 0.0, -1e-9]), tx.init(jnp.zeros(3)))[0].tolist()
    [-0.5, -0.0, 0.5]
    """
    _check_signs(
        learning_rate=learning_rate,
        momentum=momentum,
        dampening=dampening,
        weight_decay=weight_decay,
    )
    if nesterov and (_is_zero(momentum) or (_is_number(dampening) and dampening)):
        raise ValueError("nesterov needs a positive momentum and no dampening.")

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, MomentumState]:
        step = jax.tree.map(lambda g: -_wide(g) if maximize else _wide(g), gradients)
        if not _is_zero(weight_decay):
            step = optax.tree.add_scale(step, weight_decay, _needed(params, "weight decay"))
        buffer = state.momentum
        if buffer is not None:
            share = jnp.where(state.step == 0, 1.0, 1.0 - dampening)
            buffer = jax.tree.map(lambda b, g: momentum * b + share * g, buffer, step)
            step = optax.tree.add_scale(step, momentum, buffer) if nesterov else buffer
        rate = _rate(learning_rate, state)
        return jax.tree.map(lambda g: -rate * jnp.sign(g), step), _advanced(state, buffer)

    def init(params: Any) -> MomentumState:
        require_real(params, "sign_sgd")
        return _initial(params, momentum)

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))


def cayley_sgd(
    learning_rate: optax.ScalarOrSchedule = 1e-3, momentum: float = 0.0
) -> optax.GradientTransformationExtraArgs:
    """Descend while each matrix keeps orthonormal columns, or rows if it is wide.

    The method is Li, Fuxin and Todorovic's (ICLR 2020). For X with gradient G and momentum M:

        M ← momentum * M - G;  B = M Xᵀ - X Xᵀ M Xᵀ / 2;  A = B - Bᵀ;  M ← A X
        a = min(learning rate, 1 / ‖A‖₁);  X ← (I - a A / 2)⁻¹ (I + a A / 2) X

    Each leaf is an orthonormal float32 matrix, or a stack of them on its last two axes.

    Args:
      learning_rate: the bound on the step a.
      momentum: the decay rate of M.

    >>> tx, x = cayley_sgd(0.1), jnp.eye(2)
    >>> x += tx.update(jnp.array([[0.0, 1.0], [0.0, 0.0]]), tx.init(x), x)[0]
    >>> bool(jnp.allclose(x.T @ x, jnp.eye(2), atol=1e-6)), bool(x[0, 1] < 0)
    (True, True)
    """
    _check_signs(learning_rate=learning_rate, momentum=momentum)

    def init(params: Any) -> MomentumState:
        for path, leaf in jax.tree.leaves_with_path(params):
            if jnp.ndim(leaf) < 2 or _wide(leaf).dtype != leaf.dtype or jnp.iscomplexobj(leaf):
                raise ValueError(
                    f"cayley_sgd takes float32 matrices, but params{jax.tree_util.keystr(path)} is "
                    f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}. Convert it, or give it "
                    "another optimizer with optax.partition."
                )
        return _initial(params, momentum)

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, MomentumState]:
        matrices, tree = jax.tree.flatten(_needed(params, "cayley_sgd"))
        pull = jax.tree.map(lambda g: -_wide(g), gradients)
        if state.momentum is not None:
            pull = optax.tree.add_scale(pull, momentum, state.momentum)
        rate = _rate(learning_rate, state)
        with jax.default_matmul_precision("highest"):
            pairs = zip(matrices, jax.tree.leaves(pull), strict=True)
            results = [_cayley_step(x, m, rate) for x, m in pairs]
        updates, buffer = (jax.tree.unflatten(tree, [r[i] for r in results]) for i in (0, 1))
        return updates, _advanced(state, None if state.momentum is None else buffer)

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))


def _cayley_step(x: Array, pull: Array, rate: Any) -> tuple[Array, Array]:
    """The change of `x`, and the part of `pull` that is tangent to it."""
    if x.shape[-2] < x.shape[-1]:
        change, tangent = _cayley_step(x.mT, pull.mT, rate)
        return change.mT, tangent.mT
    half = (pull - 0.5 * x @ (x.mT @ pull)) @ x.mT
    skew = half - half.mT
    tangent = skew @ x
    size = jnp.minimum(rate, 1 / jnp.linalg.norm(skew, 1, (-2, -1), keepdims=True))
    identity = jnp.eye(x.shape[-2], dtype=x.dtype)
    change = jnp.linalg.solve(identity - 0.5 * size * skew, size * tangent)
    # One Newton-Schulz step, or rounding errors would add up over a long run.
    moved = x + change
    drift = moved.mT @ moved - jnp.eye(x.shape[-1], dtype=x.dtype)
    return change - 0.5 * moved @ drift, tangent


def _initial(params: Any, momentum: Any) -> MomentumState:
    zeros = jax.tree.map(lambda p: jnp.zeros_like(_wide(p)), params)
    return MomentumState(
        version(1), jnp.zeros([], jnp.int32), None if _is_zero(momentum) else zeros
    )


def _advanced(state: MomentumState, buffer: Any) -> MomentumState:
    return state._replace(step=jnp.asarray(optax.safe_increment(state.step)), momentum=buffer)


def _rate(learning_rate: optax.ScalarOrSchedule, state: Any) -> Any:
    return learning_rate(state.step) if callable(learning_rate) else learning_rate


def _wide(x: Any) -> Array:
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def _needed(params: Any, user: str) -> Any:
    if params is None:
        raise ValueError(f"{user} needs the parameters. Call update(gradients, state, params).")
    return params


def _is_number(value: Any) -> bool:
    """False for a schedule, and for what `optax.inject_hyperparams` passes."""
    return isinstance(value, numbers.Real)


def _is_zero(value: Any) -> bool:
    return _is_number(value) and value == 0


def _check_signs(**settings: Any) -> None:
    for name, value in settings.items():
        if isinstance(value, str) or (_is_number(value) and not 0 <= value < math.inf):
            raise ValueError(f"{name} must be a finite number, and not negative; it is {value!r}.")
