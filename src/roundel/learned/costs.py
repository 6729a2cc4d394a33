"""What an error in each weight costs, in units that compare between layers."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from roundel.learned.config import RoundingConfig
from roundel.learned.heads import Head
from roundel.learned.layers import Layer
from roundel.learned.paths import Block, Model
from roundel.learned.planning import checked_config
from roundel.learned.probe import backward, probed_samples
from roundel.learned.samples import Samples
from roundel.learned.streams import Stream
from roundel.learned.taps import Sums, gram


class Curvature(NamedTuple):
    """The second derivative of the model's cost by one weight, as H times a diagonal G.

    Attributes:
      layer: the weight's layout, as a stack of matrices.
      values: the float weight.
      hessian: H, [*stack, inputs, inputs].
      fisher: the diagonal of G, [*stack, outputs].
    """

    layer: Layer
    values: Array
    hessian: np.ndarray
    fisher: np.ndarray

    @classmethod
    def of(cls, layer: Layer, values: Any, sums: dict[str, Any], samples: int) -> "Curvature":
        """From the sums of `WeightedSums`, in which both factors have the gradients' size."""
        total = np.sum(sums["fisher"], -1)[..., None, None]
        hessian = np.asarray(sums["hessian"]) / np.where(total > 0, total, 1)
        return cls(layer, values, hessian, np.asarray(sums["fisher"]) / samples)

    def cost(self, error: Array) -> Array:
        """½ tr(Dᵀ H D G) for an error D in the weight: nats a token, or the config's loss."""
        error = self.layer.to_matrices(error)
        bent = jnp.matmul(self.hessian, error, precision="highest")
        return ((error * bent).sum(-2) * self.fisher).sum() / 2


def curvatures(
    blocks: Mapping[str, Block] | Sequence[Block],
    inputs: PyTree,
    format_or_rules: Any,
    *,
    key: Array,
    head: Head | None = None,
    mask: PyTree = None,
    config: RoundingConfig | None = None,
) -> Iterator[tuple[str, Curvature]]:
    """Each selected weight that has a product, by "block/leaf", from the last block to the first.

    The arguments are those of `learn_blocks`.
    """
    config = dataclasses.replace(checked_config(config), start="yaqa", damping=0.01)
    samples = Samples.checked(inputs, mask=mask)
    size = min(config.batch_size, samples.size)
    model, _ = Model.planned(blocks, samples, size, format_or_rules, None, config, head)
    stream = Stream.of(samples, size)
    stream = stream.take(probed_samples(model, stream.size))
    for name, sums, _ in backward(model, stream, key, Partial(WeightedSums(model.precision)), {}):
        if name is not None:
            yield from of_block(model, name, sums, stream.size)


def of_block(model: Model, name: str, sums: Sums, samples: int) -> Iterator[tuple[str, Curvature]]:
    params, _ = model.loaded(name)
    for layer in model.fits[name].layers:
        own = Curvature.of(layer, params[layer.name], sums[layer.name], samples)
        yield f"{name}/{layer.name}", own


@dataclasses.dataclass(frozen=True)
class WeightedSums:
    """The cost is ½ Σ (gᵀ Dᵀ x)² over the rows, so a row counts in H by the square of its g."""

    precision: str

    def __call__(self, layer: Layer, x: Array, g: Array, sent: PyTree) -> dict[str, Array]:
        squares = jnp.square(g)
        hessian = gram(x * jnp.sqrt(squares.sum(-1, keepdims=True)), self.precision)
        by_output = squares.sum(0)
        if layer.outputs is None:
            by_output = jnp.full(layer.shape[1], squares.sum() / layer.shape[1])
        return {"hessian": hessian, "fisher": by_output}
