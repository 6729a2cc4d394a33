"""What happens to gradients on their way to an optimizer: clipping, accumulation, groups."""

import numbers
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array

from roundel.optim.hyperparams import Hyperparam, check_hyperparam, version, with_hyperparams
from roundel.optim.leafwise import require_real, sharded_like, values_for, widen
from roundel.optim.precision import check_dtypes, in_float32, update_if
from roundel.rules import Rules, RulesLike, as_rules


class AccumulatorState(NamedTuple):
    version: dict[str, None]
    micro_step: Array
    """The number of gradients in the accumulator: 0 just after an update."""
    accumulator: optax.Updates
    inner: optax.OptState


def clip_grad_norm(max_norm: Hyperparam, eps: float = 0.0) -> optax.GradientTransformation:
    """Scale gradients by min(1, max_norm / (n + eps)), where n is the norm of all of them.

    The norm is taken in float32.

    Args:
      max_norm: the largest norm that passes unchanged.
      eps: 0 is PopTorch's clipping, and 1e-6 is torch's.

    >>> tx = clip_grad_norm(2.5)
    >>> [float(g) for g in tx.update([3.0, 4.0], tx.init(None))[0]]
    [1.5, 2.0]
    """
    check_hyperparam("eps", eps)

    def build(max_norm: Any) -> optax.GradientTransformation:
        def clip(updates: Any, params: Any) -> Any:
            norm = optax.tree.norm(updates) + eps
            return optax.tree.scale(jnp.where(norm > max_norm, max_norm / norm, 1), updates)

        return optax.stateless(clip)

    return in_float32(with_hyperparams(build, max_norm=max_norm))


def accumulate_gradients(
    optimizer: optax.GradientTransformation,
    steps: int,
    mode: Literal["mean", "sum", "running_mean"] = "mean",
    dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Run `optimizer` once every `steps` gradients, and give zero updates in between.

    Args:
      optimizer: any optax transformation.
      steps: the gradients in one update.
      mode: "sum" keeps the sum, and "mean" divides it at the end. "running_mean" keeps the mean so
        far, which cannot overflow unless a gradient does.
      dtype: the accumulator's; float32 or wider by default.
    """
    inner = in_float32(check_optimizer(optimizer))
    steps = check_count("steps", steps)
    check_dtypes(dtype=dtype)
    if mode not in ("mean", "sum", "running_mean"):
        raise ValueError(f'mode must be "mean", "sum" or "running_mean", not {mode!r}.')

    def init(params: optax.Params) -> AccumulatorState:
        if dtype is not None:
            require_real(params, "An accumulator with a dtype")
        zeros = sharded_like(params, optax.tree.zeros_like(widen(params), dtype))
        return AccumulatorState(version(1), jnp.zeros([], jnp.int32), zeros, inner.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        updates, seen = widen(updates), state.micro_step + 1

        def add(stored: Array, gradient: Array) -> Array:
            if mode == "running_mean":
                share = 1 / seen.astype(gradient.dtype)
                return ((1 - share) * widen(stored) + share * gradient).astype(stored.dtype)
            return (widen(stored) + gradient).astype(stored.dtype)

        total = jax.tree.map(add, state.accumulator, updates)
        gradients = optax.tree.cast_like(total, updates)
        if mode == "mean":
            gradients = jax.tree.map(lambda g: g / steps, gradients)
        last = seen == steps
        updates, inner_state = update_if(last, inner, gradients, state.inner, params, **extra)
        # Selecting zeros also clears an overflow, which multiplying by 0 would keep as NaN.
        total = optax.tree.where(last, optax.tree.zeros_like(total), total)
        return updates, AccumulatorState(state.version, seen % steps, total, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def param_groups(
    rules: RulesLike[optax.GradientTransformation | None],
) -> optax.GradientTransformationExtraArgs:
    """Give each parameter the optimizer of the first rule that matches it. None freezes it.

    Args:
      rules: pairs of a pattern and an optax transformation, or None.

    >>> tx = param_groups([("bias", None), ("*", optax.sgd(0.5))])
    >>> params = {"bias": jnp.ones(1), "kernel": jnp.ones(1)}
    >>> jax.tree.map(lambda u: u.item(), tx.update(params, tx.init(params))[0])
    {'bias': 0.0, 'kernel': -0.5}
    """
    pairs = as_rules(rules).pairs
    labels = Rules([(pattern, str(index)) for index, (pattern, _) in enumerate(pairs)])
    optimizers: Any = {
        str(index): optax.set_to_zero() if optimizer is None else check_optimizer(optimizer)
        for index, (_, optimizer) in enumerate(pairs)
    }

    def label(params: optax.Params) -> Any:
        return jax.tree.unflatten(jax.tree.structure(params), values_for(labels, params))

    return optax.partition(optimizers, label)


def check_optimizer(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, able to take extra arguments, or an error if it is no transformation."""
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "An optax transformation is needed: this wraps an optimizer, such as "
            f"roundel.adam(1e-3), not {optimizer!r}."
        )
    return optax.with_extra_args_support(optimizer)


def is_known(*settings: Any) -> bool:
    """False under `jit` for what `optax.inject_hyperparams` passes, which cannot be checked."""
    return not any(isinstance(setting, jax.core.Tracer) for setting in settings)


def check_count(name: str, count: Any) -> Any:
    """`count` as an int, or as the array that `optax.inject_hyperparams` made of one."""
    is_array = isinstance(count, jax.Array) and not count.ndim and count.dtype.kind in "iu"
    if is_array and (not is_known(count) or count >= 1):
        return count
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}.")
    return int(count)
