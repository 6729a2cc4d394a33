"""What an error in each weight costs, in units that compare between layers."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike

from roundel.learned.layers import Layer
from roundel.learned.paths import Model
from roundel.learned.probe import FisherSums, Probed, Sensitivity, Store, backward
from roundel.learned.streams import Stream
from roundel.learned.taps import cross, gram


class Curvature(NamedTuple):
    """The second derivative of the model's loss by one weight, as H times a diagonal G.

    Each array has an axis for the matrices of the weight's stack first.

    Attributes:
      rows: the float weight, [matrices, outputs, inputs].
      hessian: H, in which each token counts by the size of its gradient.
      output_costs: the diagonal of G.
      solver_hessian: the H along which the solver passes errors on. All tokens count alike there.
      solver_fisher: likewise for G, if the solver has one.
      fisher_damping: the solver's damping of that.
    """

    rows: np.ndarray
    hessian: np.ndarray
    output_costs: np.ndarray
    solver_hessian: np.ndarray
    solver_fisher: np.ndarray | None
    fisher_damping: np.ndarray | None

    @classmethod
    def of(cls, layer: Layer, values: ArrayLike, sums: dict[str, Array], samples: int) -> Self:
        """From the sums that `measured` gives."""
        (inputs, outputs), sums = layer.shape, jax.device_get(sums)
        matrices = np.asarray(layer.to_matrices(jnp.asarray(values)), np.float32)
        by_output = np.reshape(sums["by_output"], (-1, outputs))
        # Both sums have the gradients' size, which is to count once.
        total = by_output.sum(-1)[:, None, None]
        hessian = np.reshape(sums["weighted"], (-1, inputs, inputs)) / np.where(total > 0, total, 1)
        plain = np.reshape(sums.get("plain", hessian), hessian.shape)
        fisher, damping = None, None
        if "fisher" in sums:
            probed = Sensitivity.of({f"{kind}:": sums[kind] for kind in ("fisher", "rows")})
            fisher = probed.fisher[""].reshape(-1, outputs, outputs)
            damping = probed.damping[""].ravel()
        rows = matrices.reshape(-1, inputs, outputs).swapaxes(1, 2)
        return cls(rows, hessian, by_output / samples, plain, fisher, damping)


def measured(model: Model, stream: Stream, key: Array, store: Store) -> Iterator[Probed]:
    """One backward pass: the head's sums, and then each block's, from the last to the first."""
    fisher_sums = FisherSums(model.precision, stream.size)
    sums = _Sums(model.precision, model.head_layers, fisher_sums)
    return backward(model, stream, key, Partial(sums), store)


def of_block(model: Model, step: Probed, samples: int) -> Iterator[tuple[str, Curvature]]:
    """Each layer of the block that a step has measured, by "block/leaf"."""
    assert step.name is not None
    params, _ = model.loaded(step.name)
    for layer in model.fits[step.name].layers:
        curvature = Curvature.of(layer, params[layer.name], step.sums[layer.name], samples)
        yield f"{step.name}/{layer.name}", curvature


@dataclasses.dataclass(frozen=True)
class _Sums:
    """An error D costs ½ (Σ xᵀ D g)², with the sum over a batch's tokens.

    So H is the Gram matrix of the weight's gradient Σ x gᵀ. Unlike a sum of each token's square, it
    knows that the errors at neighbouring tokens or pixels add up.
    """

    precision: str
    head_layers: tuple[Layer, ...]
    fisher_sums: FisherSums

    def __call__(self, layer: Layer, x: Array, g: Array, sent: list[Array]) -> dict[str, Array]:
        squares, outputs = jnp.square(g), layer.shape[1]
        by_output = squares.sum(0)
        if layer.outputs is None:  # Their order is not known, so all count alike.
            by_output = jnp.full(outputs, by_output.mean())
        if layer in self.head_layers:
            # Here each token has noise of its own, and the solver uses this very Hessian.
            weighted = gram(x * jnp.sqrt(squares.sum(-1, keepdims=True)), self.precision)
            return {"weighted": weighted, "by_output": by_output}
        sums = {
            "weighted": gram(cross(g, x, self.precision), self.precision),
            "by_output": by_output,
            "plain": gram(x, self.precision),
        }
        return sums | self.fisher_sums(layer, x, g, sent)
