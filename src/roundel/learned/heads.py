"""What an error in the last block's output costs: a KL divergence, or the config's loss."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from roundel.arrays import noise
from roundel.learned.block import BlockFunction
from roundel.learned.losses import Loss, total_loss, unpadded
from roundel.learned.samples import floats, mask_tree, with_floats


class Head(NamedTuple):
    """What follows a model's last block. It stays in float.

    Attributes:
      apply: called as `apply(params, x, *side_inputs)` on the last block's output.
      params: any pytree.
      side_inputs: as a `Block`'s.
      gives: "logits" on the last axis, whose errors cost their KL divergence from the float
        model's; or "features", whose errors cost the config's loss.
    """

    apply: Callable[..., Any]
    params: Any
    side_inputs: tuple[Any, ...] = ()
    gives: Literal["logits", "features"] = "logits"


NO_HEAD = Head(lambda params, x: x, {}, (), "features")


@dataclasses.dataclass(frozen=True)
class Objective:
    """A head's function, and the cost of a change in its output."""

    head: BlockFunction
    losses: tuple[Loss, ...] | None
    """None for logits."""

    def cost(self, output: PyTree, target: PyTree, mask: PyTree) -> Array:
        """The mean over tokens. `mask` is the blocks'."""
        mask = self._own_mask(mask, output)
        if self.losses is not None:
            return total_loss(self.losses, output, target, mask, fractions=[], step=1, steps=1)
        got, wanted = (jax.nn.log_softmax(x.astype(jnp.float32)) for x in (output, target))
        probabilities = jnp.exp(wanted)
        terms = jnp.where(probabilities > 0, probabilities * (wanted - got), 0)
        divergences, is_kept = unpadded(terms.sum(-1), mask)
        return divergences.sum() / jnp.maximum(is_kept.sum(), 1)

    def noise(self, output: PyTree, mask: PyTree, key: Array) -> list[Array]:
        """Noise whose covariance is the second derivative of each sample's cost."""
        leaves = [y.astype(jnp.float32) for y in floats(output)]
        keys = [key, *(noise.fold(key, number) for number in range(1, len(leaves)))]
        pairs = zip(keys, leaves, strict=True)
        signs = [jnp.where(noise.uniform(k, y.shape) < 0.5, -1.0, 1.0) for k, y in pairs]
        if self.losses is None:
            return [_softmax_noise(leaves[0], signs[0], self._own_mask(mask, output))]

        slope = jax.grad(lambda ys: len(ys[0]) * self.cost(with_floats(output, ys), output, mask))
        # For random signs s, the mean of s * (A s) is A's diagonal; exactly, if A has no more.
        _, bent = jax.jvp(slope, (leaves,), (signs,))
        is_flat = sum(jnp.abs(x).sum() for x in bent) == 0  # As an absolute error is.
        return [s * jnp.sqrt(jnp.abs(x) + is_flat) for s, x in zip(signs, bent, strict=True)]

    def _own_mask(self, mask: PyTree, output: PyTree) -> PyTree:
        """A head may pool its tokens, and then has no padding."""
        if self.head.apply is NO_HEAD.apply:
            return mask_tree(mask, output)

        def if_it_leads(y: Array) -> Array | None:
            if not isinstance(mask, jax.Array) or mask.ndim >= y.ndim:
                return None
            return mask if mask.shape[1:] == y.shape[1 : mask.ndim] else None

        return jax.tree.map(if_it_leads, output)


def _softmax_noise(logits: Array, signs: Array, mask: Array | None) -> Array:
    """With probabilities p, the KL divergence has the second derivative diag(p) - p pᵀ.

    So has the covariance of k - p Σk for k = ±√p, with lighter tails than a drawn token's gradient.
    """
    probabilities = jax.nn.softmax(logits)
    kick = signs * jnp.sqrt(probabilities)
    kick -= probabilities * kick.sum(-1, keepdims=True)
    return unpadded(kick, mask)[0] / math.sqrt(math.prod(logits.shape[1:-1]))
