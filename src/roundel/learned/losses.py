"""What tuning lowers.

A loss is a function `loss(prediction, target)` of a batch's two pytrees, which are zero wherever
they are padding. It is also given those of the following that it names as parameters:

- `mask`: a tree like `target` of booleans that are false at padding;
- `fractions`: a list with each weight's soft fractions, empty when hard weights are scored;
- `step`, counted from 1, and `steps`.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

Loss: TypeAlias = Callable[..., Array]


@dataclasses.dataclass(frozen=True)
class SquaredError:
    """The mean squared error. With `axis`, it is summed over that axis first.

    >>> float(SquaredError()(jnp.array([[1.0, 3.0]]), jnp.zeros((1, 2))))
    5.0
    """

    axis: int | None = None

    def __call__(self, prediction: Any, target: Any, mask: Any = None) -> Array:
        def errors(guess: Array, truth: Array) -> Array:
            width = 1 if self.axis is None else _length(truth, self.axis)
            return jnp.square(guess - truth) * width

        return _mean(jax.tree.map(errors, prediction, target), mask)


@dataclasses.dataclass(frozen=True)
class TokenError:
    """Each token's squared error over its target's mean square, so that large ones do not rule.

    A token is a vector along `axis`. If its target is zero, the batch's mean square stands in.

    >>> float(TokenError()(jnp.array([[2.0], [200.0]]), jnp.array([[1.0], [100.0]])))
    1.0
    """

    axis: int = -1

    def __call__(self, prediction: Any, target: Any, mask: Any = None) -> Array:
        def errors(guess: Array, truth: Array) -> Array:
            power = jnp.square(truth).sum(self.axis, keepdims=True) / _length(truth, self.axis)
            usual = jnp.where(power.mean() > 0, power.mean(), 1)
            return jnp.square(guess - truth) / jnp.where(power > 0, power, usual)

        return _mean(jax.tree.map(errors, prediction, target), mask)


@dataclasses.dataclass(frozen=True)
class Regulariser:
    """AdaRound's push of each fraction h to 0 or 1: weight * Σ (1 - |2h - 1|^β).

    It is zero for the first `warmup` of the steps. Then β rests for `decay_start` of the
    remainder, and falls linearly from `beta_start` to `beta_end`.
    """

    weight: float = 0.01
    beta_start: float = 20.0
    beta_end: float = 2.0
    warmup: float = 0.2
    decay_start: float = 0.0

    def __post_init__(self) -> None:
        if not (0 <= self.warmup < 1 and 0 <= self.decay_start < 1):
            raise ValueError("warmup and decay_start are shares of the steps: from 0 to below 1.")
        if not (0 <= self.weight < math.inf and self.beta_start >= self.beta_end >= 1):
            raise ValueError("The regulariser needs weight >= 0 and beta_start >= beta_end >= 1.")

    def __call__(
        self, prediction: Any, target: Any, fractions: Sequence[Array], step: Any, steps: int
    ) -> Array:
        rest = self.warmup + (1 - self.warmup) * self.decay_start
        left = jnp.clip((1 - step / jnp.maximum(steps, 1)) / (1 - rest), 0, 1)
        beta = self.beta_end + (self.beta_start - self.beta_end) * left
        total = sum(jnp.sum(1 - jnp.abs(2 * h - 1) ** beta) for h in fractions)
        return jnp.where(step < self.warmup * steps, 0.0, self.weight * total)


def regularised_error(axis: int | None = 1, **options: float) -> tuple[Loss, Loss]:
    """The squared error summed over the channels on `axis`, and a `Regulariser`."""
    return SquaredError(axis), Regulariser(**options)


def asks_for(loss: Loss, name: str) -> bool:
    return name in inspect.signature(loss).parameters


def total_loss(
    losses: Sequence[Loss], prediction: Any, target: Any, mask: Any, **context: Any
) -> Array:
    """The sum of `losses`. `mask` is None, or has an array or None for each leaf of `target`."""
    (prediction, _), (target, context["mask"]) = unpadded(prediction, mask), unpadded(target, mask)
    total = jnp.float32(0)
    for loss in losses:
        value = loss(prediction, target, **{n: v for n, v in context.items() if asks_for(loss, n)})
        if jnp.shape(value) != ():
            raise ValueError(
                f"A loss must be a scalar, not of shape {jnp.shape(value)}. Average it."
            )
        total += jnp.asarray(value, jnp.float32)
    return total


def unpadded(tree: Any, mask: Any) -> tuple[Any, Any]:
    """`tree` in float32 with zeros for padding, and a tree of booleans that are false there."""
    kept = jax.tree.map(_spread, tree, jax.tree.map(lambda _: None, tree) if mask is None else mask)
    return jax.tree.map(_cleaned, tree, kept), kept


def _spread(leaf: Array, mask: Array | None) -> Array:
    kept = jnp.asarray(True if mask is None else mask != 0)
    return jnp.broadcast_to(kept.reshape(kept.shape + (1,) * (leaf.ndim - kept.ndim)), leaf.shape)


def _cleaned(leaf: Array, kept: Array) -> Array:
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf
    return jnp.where(kept, leaf.astype(jnp.float32), 0)


def _length(x: Array, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"The loss has axis={axis}, but a target has the shape {x.shape}.")
    return x.shape[axis]


def _mean(errors: Any, mask: Any) -> Array:
    """The mean over all unpadded entries of the floating-point leaves."""
    leaves = jax.tree.leaves(errors)
    kept = [jnp.ones(e.shape, bool) for e in leaves] if mask is None else jax.tree.leaves(mask)
    pairs = [
        (e, k) for e, k in zip(leaves, kept, strict=True) if jnp.issubdtype(e.dtype, jnp.floating)
    ]
    count = sum(k.sum(dtype=jnp.float32) for _, k in pairs)
    return sum(e.sum() for e, _ in pairs) / jnp.maximum(count, 1)
