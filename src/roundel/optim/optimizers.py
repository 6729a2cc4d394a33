"""Optimizers with the semantics and defaults of `torch.optim`, and PopTorch's additions.

Each hyperparameter is a number, a schedule or a `variable`. Arithmetic, updates and (unless a dtype
is given) buffers are float32 or wider, whatever the parameters' dtype.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import optax
from jax.typing import DTypeLike

from roundel.optim.adaptive import scale_by_adam, scale_by_capped_trust_ratio
from roundel.optim.gradients import check_count
from roundel.optim.hyperparams import Hyperparam, is_zero, with_hyperparams
from roundel.optim.precision import check_dtypes, for_real_params, in_float32, with_buffer_dtypes
from roundel.optim.stacking import StackedLike, Stacking
from roundel.optim.velocity import scale_by_combined_velocity, scale_by_velocity

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs


def sgd(
    learning_rate: Hyperparam = 1e-3,
    momentum: Hyperparam | None = 0.0,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: Hyperparam = 0.0,
    weight_decay: Hyperparam = 0.0,
    mask: Any = None,
    dampen_first_step: bool = False,
    velocity_scaling: Hyperparam = 1.0,
    combined_steps: int | None = None,
    combined_mode: Literal["mean", "sum"] = "mean",
) -> Optimizer:
    """h = g + weight_decay·w;  v ← momentum·v + (1 − dampening)·h;  w ← w − learning_rate·v.

    Args:
      learning_rate: a number, a schedule or a `variable`.
      momentum: the decay rate of the velocity v. With 0 there is none.
      nesterov: step along h + momentum·v instead.
      accumulator_dtype: the velocity's dtype.
      dampening: the share of h that is left out of the velocity.
      weight_decay: the factor on the weights w that are added to the gradient g.
      mask: as in optax: a tree of booleans, or a function that gives one; false is not decayed.
      dampen_first_step: torch dampens neither the first step nor steps without momentum.
        PopTorch dampens all of them, and so does this option.
      velocity_scaling: the velocity is stored times this, to fit a narrow dtype's range.
      combined_steps: add this many gradients straight to the velocity before each update, so
        that accumulating takes no second buffer. Schedules count updates.
      combined_mode: whether those gradients are averaged or summed.

    >>> tx = sgd(0.5, momentum=0.9)
    >>> float(tx.update(2.0, tx.init(0.0))[0])
    -1.0
    """
    momentum = 0.0 if momentum is None else momentum
    check_dtypes(accumulator_dtype=accumulator_dtype)
    if nesterov and (is_zero(momentum) or _is_positive(dampening)):
        raise ValueError("nesterov needs momentum, and no dampening. Change one of the three.")
    if combined_mode not in (("mean", "sum") if combined_steps is not None else ("mean",)):
        raise ValueError('combined_mode is "mean" or "sum", and needs combined_steps.')
    steps = 1 if combined_steps is None else check_count("combined_steps", combined_steps)

    def per_update(setting: Any) -> Any:
        return (lambda step: setting(step // steps)) if callable(setting) else setting

    def build(
        learning_rate: Any, momentum: Any, dampening: Any, weight_decay: Any, velocity_scaling: Any
    ) -> optax.GradientTransformation:
        shared = (momentum, dampening, nesterov, velocity_scaling, dampen_first_step)
        decay = _decay(weight_decay, mask)
        if combined_steps is not None:
            decayed, decay = _decay(0.0 if is_zero(weight_decay) else 1.0, mask), optax.identity()
            divisor = steps if combined_mode == "mean" else 1
            velocity = scale_by_combined_velocity(*shared, weight_decay, decayed, steps, divisor)
        elif is_zero(momentum):
            velocity = optax.scale(1 - dampening if dampen_first_step else 1.0)
        else:
            velocity = scale_by_velocity(*shared)
        velocity = with_buffer_dtypes(velocity, trace=accumulator_dtype)
        return optax.chain(decay, velocity, optax.scale(-learning_rate))

    return _optimizer(
        build,
        learning_rate=per_update(learning_rate),
        momentum=per_update(momentum),
        dampening=per_update(dampening),
        weight_decay=per_update(weight_decay),
        velocity_scaling=per_update(velocity_scaling),
    )


def adam(
    learning_rate: Hyperparam = 1e-3,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    *,
    weight_decay: Hyperparam = 0.0,
    mask: Any = None,
    amsgrad: bool = False,
    bias_correction: bool = True,
    mu_dtype: DTypeLike | None = None,
    nu_dtype: DTypeLike | None = None,
) -> Optimizer:
    """Adam, with weight decay added to the gradient (L2), so that it enters both moments.

    Args:
      learning_rate: a number, a schedule or a `variable`.
      b1, b2: the decay rates of the first and second moments.
      eps: added to the root of the second moment.
      weight_decay: the factor on the weights that are added to the gradient.
      mask: as in optax: a tree of booleans, or a function that gives one; false is not decayed.
      amsgrad: divide by the largest second moment so far.
      bias_correction: make up for moments that start at zero.
      mu_dtype, nu_dtype: the dtypes of the first and second moments.
    """
    moments = _adam_moments(bias_correction, amsgrad, mu_dtype, nu_dtype)

    def build(learning_rate: Any, weight_decay: Any, **rest: Any) -> optax.GradientTransformation:
        return optax.chain(_decay(weight_decay, mask), moments(**rest), optax.scale(-learning_rate))

    return _optimizer(
        build, learning_rate=learning_rate, b1=b1, b2=b2, eps=eps, weight_decay=weight_decay
    )


def adamw(
    learning_rate: Hyperparam = 1e-3,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    *,
    weight_decay: Hyperparam = 1e-2,
    mask: Any = None,
    amsgrad: bool = False,
    bias_correction: bool = True,
    mu_dtype: DTypeLike | None = None,
    nu_dtype: DTypeLike | None = None,
) -> Optimizer:
    """`adam` with decoupled weight decay. Its default is torch's, 100 times optax's.

    Args:
      learning_rate, b1, b2, eps, mask, amsgrad, bias_correction, mu_dtype, nu_dtype: as for `adam`.
      weight_decay: each step also takes learning_rate · weight_decay · w from a weight w.
    """
    moments = _adam_moments(bias_correction, amsgrad, mu_dtype, nu_dtype)

    def build(learning_rate: Any, weight_decay: Any, **rest: Any) -> optax.GradientTransformation:
        return optax.chain(moments(**rest), _decay(weight_decay, mask), optax.scale(-learning_rate))

    return _optimizer(
        build, learning_rate=learning_rate, b1=b1, b2=b2, eps=eps, weight_decay=weight_decay
    )


def lamb(
    learning_rate: Hyperparam = 1e-3,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    *,
    weight_decay: Hyperparam = 1e-2,
    mask: Any = None,
    max_weight_norm: Hyperparam | None = 65500.0,
    bias_correction: bool = True,
    mu_dtype: DTypeLike | None = None,
    nu_dtype: DTypeLike | None = None,
    stacked: StackedLike = None,
) -> Optimizer:
    """PopTorch's LAMB: `adamw`'s step u, times min(‖w‖, max_weight_norm) / ‖u‖ for each tensor.

    Args:
      learning_rate, b1, b2, eps, mask, bias_correction, mu_dtype, nu_dtype: as for `adam`.
      weight_decay: as for `adamw`.
      max_weight_norm: the cap on ‖w‖. None is no cap, and 0 gives `adamw`.
      stacked: as for `shadow`. Each layer of a stacked leaf has its own norms.
    """
    stacking = Stacking.of(stacked)
    moments = _adam_moments(bias_correction, False, mu_dtype, nu_dtype)

    def build(
        learning_rate: Any, weight_decay: Any, max_weight_norm: Any, **rest: Any
    ) -> optax.GradientTransformation:
        return optax.chain(
            moments(**rest),
            _decay(weight_decay, mask),
            scale_by_capped_trust_ratio(max_weight_norm, stacking),
            optax.scale(-learning_rate),
        )

    return _optimizer(
        build,
        learning_rate=learning_rate,
        b1=b1,
        b2=b2,
        eps=eps,
        weight_decay=weight_decay,
        max_weight_norm=math.inf if max_weight_norm is None else max_weight_norm,
    )


def rmsprop(
    learning_rate: Hyperparam = 1e-2,
    decay: Hyperparam = 0.99,
    eps: Hyperparam = 1e-8,
    *,
    centered: bool = False,
    momentum: Hyperparam | None = 0.0,
    weight_decay: Hyperparam = 0.0,
    mask: Any = None,
    tf_variant: bool = False,
    mu_dtype: DTypeLike | None = None,
    nu_dtype: DTypeLike | None = None,
    accumulator_dtype: DTypeLike | None = None,
) -> Optimizer:
    """RMSprop with L2 weight decay; `eps` is outside the root, and the rate follows the momentum.

    Args:
      learning_rate: a number, a schedule or a `variable`.
      decay: the decay rate of the mean square: torch's `alpha`.
      eps: added to the root of the mean square.
      centered: divide by the gradient's standard deviation, not its root mean square.
      momentum: the decay rate of the momentum buffer. With 0 there is none.
      weight_decay: the factor on the weights that are added to the gradient.
      mask: as in optax: a tree of booleans, or a function that gives one; false is not decayed.
      tf_variant: as in TensorFlow, the mean square starts at 1, `eps` is inside the root, and the
        rate is inside the momentum buffer.
      mu_dtype, nu_dtype, accumulator_dtype: those of the mean, mean square and momentum buffer.
    """
    check_dtypes(mu_dtype=mu_dtype, nu_dtype=nu_dtype, accumulator_dtype=accumulator_dtype)
    scale_by_root = optax.scale_by_stddev if centered else optax.scale_by_rms

    def build(
        learning_rate: Any, decay: Any, eps: Any, momentum: Any, weight_decay: Any
    ) -> optax.GradientTransformation:
        root = scale_by_root(decay, eps, initial_scale=float(tf_variant), eps_in_sqrt=tf_variant)
        trace = optax.identity() if is_zero(momentum) else optax.trace(momentum)
        tail = [with_buffer_dtypes(trace, trace=accumulator_dtype), optax.scale(-learning_rate)]
        return optax.chain(
            _decay(weight_decay, mask),
            with_buffer_dtypes(for_real_params(root, "RMSprop"), mu=mu_dtype, nu=nu_dtype),
            *(reversed(tail) if tf_variant else tail),
        )

    return _optimizer(
        build,
        learning_rate=learning_rate,
        decay=decay,
        eps=eps,
        momentum=0.0 if momentum is None else momentum,
        weight_decay=weight_decay,
    )


def _optimizer(build: Callable[..., Any], **settings: Hyperparam) -> Optimizer:
    return in_float32(with_hyperparams(build, **settings))


def _decay(weight_decay: Any, mask: Any) -> optax.GradientTransformation:
    if is_zero(weight_decay):
        return optax.identity()
    return optax.add_decayed_weights(weight_decay, mask)


def _adam_moments(
    bias_correction: bool, amsgrad: bool, mu_dtype: DTypeLike | None, nu_dtype: DTypeLike | None
) -> Callable[..., optax.GradientTransformation]:
    check_dtypes(mu_dtype=mu_dtype, nu_dtype=nu_dtype)
    return lambda b1, b2, eps: with_buffer_dtypes(
        for_real_params(scale_by_adam(b1, b2, eps, bias_correction, amsgrad), "Adam"),
        mu=mu_dtype,
        nu=nu_dtype,
        nu_max=nu_dtype,
    )


def _is_positive(setting: Any) -> bool:
    value = getattr(setting, "initial", setting)
    return isinstance(value, int | float) and value > 0
