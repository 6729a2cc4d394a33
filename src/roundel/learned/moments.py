"""The second moments of each weight's inputs, which the starting points need."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import noise
from roundel.arrays.qarray import decode
from roundel.learned.block import BlockFunction
from roundel.learned.losses import unpadded
from roundel.learned.products import at_own_precision
from roundel.learned.samples import Samples
from roundel.learned.sites import opened
from roundel.learned.weights import Weight
from roundel.ops.dot import Dot
from roundel.rewrite.interpreter import Interpreter, Product
from roundel.rewrite.plan import plan_of
from roundel.rewrite.sites import Site, is_plain_product
from roundel.rewrite.tracing import trace


@dataclasses.dataclass(frozen=True)
class Moments:
    """Adds a batch's XᵀX, or only its diagonal, to each weight's total.

    X has a row for each use of the weight. Groups, experts and scanned layers are pooled. The
    sums leave the block as cotangents, which JAX carries out of any loop or branch. A row whose
    own cotangent is zero has no bearing on an unpadded output, and is left out.
    """

    block: BlockFunction
    weights: tuple[Weight, ...]
    diagonal: bool

    def zeros(self) -> dict[str, Array]:
        widths = {
            w.name: math.prod(w.shape[axis] for axis in w.contracted)
            for w in self.weights
            if w.contracted is not None
        }
        rank = 1 if self.diagonal else 2
        return {name: jnp.zeros([width] * rank, jnp.float32) for name, width in widths.items()}

    def __call__(self, totals: dict[str, Array], params: Any, batch: Samples, _: Any) -> Any:
        def probe(slots: dict[str, Array]) -> Any:
            def choose(site: Site) -> Product | None:
                names = [name for name in site.names if name in slots]
                plain = opened(site) if names and len(site.eqn.invars) == 2 else None
                if plain is None or plain.eqn.params.get("batch_group_count", 1) > 1:
                    untapped = functools.partial(at_own_precision, site)
                    return untapped if is_plain_product(site.eqn) else None
                return functools.partial(
                    _tapped, site, plain, [slots[n] for n in names], batch.mask
                )

            tree = self.block.unflatten(decode(params))
            traced = trace(self.block.apply, tree, batch.arguments, {})
            output = traced.finish(Interpreter(choose, None).run(plan_of(traced), *traced.values))
            leaves = jax.tree.leaves(unpadded(output, batch.mask)[0])
            key = jnp.zeros(2, jnp.uint32)
            return sum((x * noise.uniform(key, x.shape)).sum() for x in leaves)

        return jax.tree.map(jnp.add, totals, self.block.in_loop(lambda: jax.grad(probe)(totals)))


def _tapped(
    site: Site, plain: Site, slots: list[Array], mask: Any, lhs: Array, rhs: Array, _: Any
) -> Array:
    @jax.custom_vjp
    def tap(result: Array, input: Array, slots: list[Array]) -> Array:
        return result

    ranks = [slot.ndim for slot in slots]

    def backward(input: Array, cotangent: Array) -> tuple[Array, None, list[Array]]:
        rows = _rows(plain, input.astype(jnp.float32), None if mask is None else cotangent != 0)
        if ranks[0] == 1:
            sums = jnp.square(rows).sum(0)
        else:
            sums = jnp.matmul(rows.T, rows, precision="highest")
        return cotangent, None, [sums] * len(ranks)

    tap.defvjp(lambda result, input, _: (result, input), backward)
    return tap(at_own_precision(site, lhs, rhs), plain.ordered((lhs, rhs))[0], slots)


def _rows(site: Site, input: Array, used: Array | None) -> Array:
    """The vectors that the weight's columns meet, zeroed where none of their results is `used`."""
    operation = site.operation
    if not isinstance(operation, Dot):
        return _patches(site, input, used)
    if used is not None:
        kept = [label for label in operation.input if label in operation.output]
        used = jnp.einsum(used, operation.output, kept) > 0
        summed = [axis for axis, label in enumerate(operation.input) if label not in kept]
        input = jnp.where(jnp.expand_dims(used, summed), input, 0)
    axes = site.contracted(1 - site.weight_side)
    width = math.prod(input.shape[axis] for axis in axes)
    return jnp.moveaxis(input, axes, range(-len(axes), 0)).reshape(-1, width)


def _patches(site: Site, input: Array, used: Array | None) -> Array:
    settings, kernel = site.eqn.params, site.shapes[1]
    numbers = settings["dimension_numbers"]
    window, channels = [kernel[a] for a in numbers.rhs_spec[2:]], kernel[numbers.rhs_spec[1]]
    geometry = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers")
    patches = lax.conv_general_dilated_patches(
        input, window, precision=lax.Precision.HIGHEST, **{n: settings[n] for n in geometry}
    )
    features = numbers.out_spec[1]
    if used is not None:
        patches = jnp.where(used.any(features, keepdims=True), patches, 0)
    rows = jnp.moveaxis(patches, features, -1).reshape(-1, channels, math.prod(window))
    return rows.mT.reshape(len(rows), -1)
