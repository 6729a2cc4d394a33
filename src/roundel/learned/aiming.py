"""Aiming a layer at the float model's activations, so that it undoes some error from upstream.

A layer reads x in the quantized model, and its output lacks m, the miss. Least squares on
H = Σ x xᵀ and Σ x mᵀ moves its weight before it is rounded, as in GPTAQ and Qronos. What counts
as the miss depends on where the output goes:

- "inner": what the float model's layer gives, less what this one gives.
- "residual": the output is added to the block's input, so that input's error is missed too.
- "closing": the output is added straight to the block's, so all of the block's error is.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from roundel.learned.block import BlockFunction, Flat, SiteProduct
from roundel.learned.hessians import any_gradients
from roundel.learned.layers import Layer
from roundel.learned.samples import Samples, floats, with_floats
from roundel.learned.taps import Sums, cross, gram, input_rows, power, tapped
from roundel.rewrite.interpreter import Product
from roundel.rewrite.sites import Site

Kind: TypeAlias = Literal["inner", "residual", "closing"]


@dataclasses.dataclass(frozen=True)
class Aim:
    """Gathers the sums of one layer, which has a row for each token."""

    block: BlockFunction
    layer: Layer
    kind: Kind
    precision: str
    is_relative: bool
    """Where later layers normalise each token, it is the token's relative error that counts."""

    @functools.partial(jax.jit, static_argnums=0)
    def of_batch(
        self, params: Flat, so_far: Flat, batch: Samples, token_weights: Array, key: Array
    ) -> Sums:
        """The "hessian", and the two parts of Σ x mᵀ: "misses", and "drift" times the weight.

        `params` are the float block's, and `so_far` has the layers that are solved already. The
        batch's targets are the float block's outputs if the layer is closing, and else its inputs.
        """
        block, layer, precision = self.block, self.layer, self.precision
        if self.kind != "inner":
            wanted = floats(batch.targets)[0].astype(jnp.float32)
        if self.kind != "closing":
            exact = batch._replace(inputs=batch.targets)
            float_rows = input_rows(block.in_float, layer, params, exact, precision)

        def measure(layer: Layer, x: Array, g: Array) -> dict[str, Array]:
            is_used = jnp.full(len(g), True) if batch.mask is None else (g != 0).any(-1)
            weights = token_weights * is_used.reshape(batch.size, layer.tokens)
            if self.is_relative and self.kind != "inner":
                weights = _relative(weights, wanted)

            def weighted(rows: Array) -> Array:
                return jnp.where(is_used[:, None], jnp.sqrt(weights).reshape(-1, 1) * rows, 0)

            sums = {"hessian": gram(weighted(x), precision)}
            if self.kind == "closing":
                return sums | {"misses": cross(weighted(x), weighted(g), precision)}
            sums["drift"] = cross(weighted(x), weighted(float_rows - x), precision)
            if self.kind == "residual":
                missed = (wanted - floats(batch.inputs)[0]).reshape(g.shape)
                sums["misses"] = cross(weighted(x), weighted(missed), precision)
            return sums

        def misses(output: PyTree) -> list[Array]:
            # Sent back as a gradient, this reaches a closing layer unchanged. A row of zeros would
            # be taken for padding, as all would be where nothing is missed yet.
            (y,) = floats(output)
            return [jnp.where(wanted == y, jnp.finfo(y.dtype).tiny, wanted - y)]

        sent = misses if self.kind == "closing" else any_gradients
        parts = block, [layer], measure, so_far, batch, sent
        return tapped(*parts, precision=precision, key=key).sums


def _relative(weights: Array, states: Array) -> Array:
    """Each token's weight over its mean square. The first token takes the others' mean factor.

    Its state is often huge, and a late block cancels that, which leaves all of its error.
    """
    is_used = weights > 0
    sizes = jnp.where(is_used, power(states).reshape(weights.shape), 0)
    floor = 1e-8 * sizes.mean(1, keepdims=True)
    inverses = jnp.where(is_used, 1 / jnp.maximum(sizes, floor), 0)
    others = is_used[:, 1:].sum(1)
    first = jnp.where(others > 0, inverses[:, 1:].sum(1) / others, inverses[:, 0])
    return weights * inverses.at[:, 0].set(first)


def residual_layer(
    block: BlockFunction, layers: Sequence[Layer], params: Flat, batch: Samples
) -> str | None:
    """The first of the inline `layers` whose output is added to the block's input."""
    is_added = _is_added(block, tuple(layer.name for layer in layers), params, batch)
    return next((layer.name for layer in layers if is_added.get(layer.name)), None)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _is_added(
    block: BlockFunction, names: tuple[str, ...], params: Flat, batch: Samples
) -> dict[str, Array]:
    """If no gradient passes through a layer, two terms of a sum get the very same one."""
    if len(floats(batch.inputs)) != 1:
        return {}
    (x,) = floats(batch.inputs)

    def run(x: Array, nudges: dict[str, Array]) -> list[Array]:
        def nudged(product: SiteProduct, site: Site, *arguments: Array) -> Array:
            y = lax.stop_gradient(product(site, *arguments))
            nudge = nudges[site.names[0]].astype(y.dtype)
            return y + nudge.reshape(y.shape) if y.size == x.size else y

        def tap(site: Site, product: SiteProduct) -> Product | None:
            return functools.partial(nudged, product, site) if site.names[0] in names else None

        changed = batch._replace(inputs=with_floats(batch.inputs, [x]))
        return floats(block(params, changed, None, None, tap))

    output, pull = jax.vjp(run, x, dict.fromkeys(names, jnp.zeros_like(x)))
    at_input, at_layers = pull([g.astype(output[0].dtype) for g in any_gradients(output)])
    return {name: (g == at_input).all() & g.any() for name, g in at_layers.items()}
