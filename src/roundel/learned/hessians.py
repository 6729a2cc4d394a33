"""Each layer's Hessian H = Σ x xᵀ over its inputs x: an error d in a column costs dᵀ H d."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from roundel.arrays import noise
from roundel.learned.block import BlockFunction, Flat
from roundel.learned.layers import Layer
from roundel.learned.samples import Samples, floats
from roundel.learned.taps import Sums, gram, tapped

_POOLED_ROWS = 0.25
"""How many rows of the experts' pooled Hessian each one is given, for each of its inputs."""


@dataclasses.dataclass(frozen=True)
class Hessians:
    """Gathers the Hessians of some of a block's layers, or only their diagonals."""

    block: BlockFunction
    layers: tuple[Layer, ...]
    precision: str | None = None
    """That of the block's products and of the Hessians'. None keeps the block's own."""
    diagonal: bool = False

    @functools.partial(jax.jit, static_argnums=0)
    def of_batch(self, params: Flat, batch: Samples, token_weights: dict[str, Array]) -> Sums:
        """The batch's sums. Weights are by layer, and broadcast to [samples, tokens]."""

        def measure(layer: Layer, x: Array, g: Array) -> dict[str, Array]:
            sums = {}
            if batch.mask is not None or layer.experts:
                # A row with no gradient is padding, or was not sent to this expert.
                is_used = (g != 0).any(-1, keepdims=True)
                x = jnp.where(is_used, x, 0)
                sums = {"rows": is_used.sum(dtype=jnp.float32)} if layer.experts else {}
            if layer.name in token_weights:
                weights = jnp.broadcast_to(token_weights[layer.name], (batch.size, layer.tokens))
                x *= jnp.sqrt(weights).reshape(-1, 1)
            if self.diagonal:
                return {"hessian": jnp.square(x).sum(0)}
            return sums | {"hessian": gram(x, self.precision or "float32")}

        parts = self.block, self.layers, measure, params, batch, any_gradients
        return tapped(*parts, precision=self.precision).sums

    def zeros(self) -> dict[str, Array]:
        rank = 1 if self.diagonal else 2
        return {x.name: jnp.zeros(x.shape[:1] * rank, jnp.float32) for x in self.layers}

    def __call__(self, totals: dict[str, Array], params: Flat, batch: Samples, _: Array) -> PyTree:
        """A step of `samples.fold`, for layers that are pooled."""
        sums = self.block.in_loop(lambda: self.of_batch(params, batch, {}))
        return {name: total + sums[name]["hessian"] for name, total in totals.items()}


def hessian_of(layer: Layer, sums: dict[str, Array]) -> Array:
    """A layer's Hessians. An expert that few tokens reach, or none, leans on the others' tokens."""
    hessian = sums["hessian"]
    if not layer.experts:
        return hessian
    axis = len(layer.depths)
    rows = jnp.maximum(sums["rows"].sum(axis, keepdims=True), 1)[..., None, None]
    return hessian + _POOLED_ROWS * layer.shape[0] / rows * hessian.sum(axis, keepdims=True)


def any_gradients(output: PyTree) -> list[Array]:
    """Gradients that are nowhere zero by chance, so that a zero row shows padding."""
    return [noise.uniform(jnp.zeros(2, jnp.uint32), y.shape) for y in floats(output)]
