"""Summing any function of each layer's inputs and output gradients, in one pass through a block.

Each layer gets a slot of zeros, and the sums are given as that slot's gradient. JAX carries
gradients out of any loop, branch or checkpoint, and drops the backward pass where no sum reads it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from roundel.arrays.backends import cpu
from roundel.arrays.qarray import decode
from roundel.learned.block import BlockFunction, Flat, SiteProduct
from roundel.learned.layers import Layer, opened
from roundel.learned.losses import unpadded
from roundel.learned.samples import Samples, floats, mask_tree, with_floats
from roundel.ops.dot import Dot
from roundel.ops.product import FORWARD
from roundel.ops.slots import Slot
from roundel.rewrite.each_expert import each_expert
from roundel.rewrite.interpreter import Product
from roundel.rewrite.sites import Site, is_ragged

Sums: TypeAlias = dict[str, dict[str, Array]]
"""By layer, then by kind. Each array has the axes of its layer's stack first."""
Measure: TypeAlias = Callable[[Layer, Array, Array], dict[str, Array]]
"""From one matrix's inputs [rows, inputs] and output gradients [rows, outputs], to its sums."""

_MATMUL = Dot((0, 1), (1, 2), (0, 2))
_BAND = 512


class Tapped(NamedTuple):
    output: PyTree
    upstream: list[Array]
    """The gradients of the block's float inputs, if they were asked for."""
    sums: Sums


def tapped(
    block: BlockFunction,
    layers: Sequence[Layer],
    measure: Measure,
    params: Flat,
    batch: Samples,
    gradients: Callable[[PyTree], list[Array]],
    *,
    precision: str | None,
    key: Array | None = None,
    upstream: bool = False,
) -> Tapped:
    """Run the block, and send `gradients(output)` back through it, with zeros at padding."""
    params = decode(params)

    def zeros(layer: Layer) -> dict[str, Array]:
        rows = [jnp.zeros((batch.size * layer.tokens, n), jnp.float32) for n in layer.shape]
        shapes = jax.eval_shape(functools.partial(measure, layer), *rows)
        return {kind: jnp.zeros(layer.stack + x.shape, x.dtype) for kind, x in shapes.items()}

    def run(inputs: list[Array], slots: Sums) -> tuple[list[Array], PyTree]:
        def tap(site: Site, product: SiteProduct) -> Product | None:
            own = [(x, params[x.name], slots[x.name]) for x in layers if x.name in site.names]
            return functools.partial(_product, site, product, measure, own) if own else None

        changed = batch._replace(inputs=with_floats(batch.inputs, inputs))
        output = block(params, changed, key, precision, tap)
        return floats(output), output

    inputs = floats(batch.inputs) if upstream else []
    _, pull, output = jax.vjp(run, inputs, {x.name: zeros(x) for x in layers}, has_aux=True)
    sent, _ = unpadded(with_floats(output, gradients(output)), mask_tree(batch.mask, output))
    sent = [g.astype(y.dtype) for g, y in zip(floats(sent), floats(output), strict=True)]
    return Tapped(output, *pull(sent))


def input_rows(
    block: BlockFunction, layer: Layer, params: Flat, batch: Samples, precision: str
) -> Array:
    """The rows that an inline layer reads."""
    seen: list[Array] = []

    def watched(site: Site, product: SiteProduct, lhs: Array, rhs: Array, key: Array) -> Array:
        y, plain = product(site, lhs, rhs, key), opened(site)
        x, _ = _rows(plain, plain.ordered((lhs, rhs))[0].astype(jnp.float32), y)
        seen.append(x.reshape(-1, x.shape[-1]))
        return y

    def tap(site: Site, product: SiteProduct) -> Product | None:
        return functools.partial(watched, site, product) if layer.name in site.names else None

    block(decode(params), batch, None, precision, tap)
    return seen[0]


def cross(left: Array, right: Array, precision: str) -> Array:
    """leftᵀ right: the sum over rows of their outer products."""
    # On a CPU, a transpose that is fused with the arithmetic before it is slow.
    left, right = (cpu.barrier(x.astype(precision)) for x in (left, right))
    return _MATMUL.compute(FORWARD, left.T, right)


def product(left: Array, right: Array, precision: str) -> Array:
    """left right, summed in float32."""
    return _MATMUL.compute(FORWARD, *(cpu.barrier(x.astype(precision)) for x in (left, right)))


def gram(x: Array, precision: str) -> Array:
    """xᵀ x. For wide rows, the part below the diagonal is copied from that above."""
    width = x.shape[-1]
    if width < 2 * _BAND:
        return cross(x, x, precision)
    height = width // min(width // _BAND, 4)
    bands = [
        jnp.pad(cross(x[:, at : at + height], x[:, at:], precision), ((0, 0), (at, 0)))
        for at in range(0, width, height)
    ]
    upper = jnp.concatenate(bands)
    return jnp.triu(upper) + jnp.triu(upper, 1).T


def power(x: Array) -> Array:
    """Each row's mean square, kept from zero so that it can divide."""
    return jnp.maximum(jnp.square(x).mean(-1, keepdims=True), 1e-30)


def add_to(totals: Sums, terms: Sums) -> None:
    # Without waiting, batches would queue up on the device.
    totals.update(jax.block_until_ready(_added(totals, terms) if totals else terms))


@jax.jit
def _added(totals: Sums, terms: Sums) -> Sums:
    return jax.tree.map(jnp.add, totals, terms)


def _product(
    site: Site,
    product: SiteProduct,
    measure: Measure,
    own: list[tuple[Layer, Array, dict[str, Array]]],
    lhs: Array,
    rhs: Array,
    key: Array | None,
) -> Array:
    """A site's product, with a tap for each of its layers: several, if it joins their weights."""
    layers, weight = [layer for layer, _, _ in own], site.ordered((lhs, rhs))[1]
    slots = [_at_depth(layer, leaf, slot, site, weight) for layer, leaf, slot in own]

    def one(site: Site, lhs: Array, rhs: Array, key: Array | None, slot: Slot) -> Array:
        plain = opened(site)

        def backward(x: Array, g: Array) -> tuple[Array, None, PyTree]:
            rows = _rows(plain, x.astype(jnp.float32), g.astype(jnp.float32))
            return g, None, [_measured(measure, layer, *rows) for layer in layers]

        tap = jax.custom_vjp(lambda y, x, slots: y)
        tap.defvjp(lambda y, x, slots: (y, x), backward)
        return tap(product(site, lhs, rhs, key), plain.ordered((lhs, rhs))[0], slot.probe)

    if not (is_ragged(site.eqn) or any(layer.experts for layer in layers)):
        return one(site, lhs, rhs, key, Slot(probe=slots))  # type: ignore[arg-type]
    for_each: PyTree = [
        {k: jnp.broadcast_to(x, site.experts + x.shape[len(layer.experts) :]) for k, x in s.items()}
        for layer, s in zip(layers, slots, strict=True)
    ]
    return each_expert(one, site, lhs, rhs, key, Slot(probe=for_each))  # type: ignore[arg-type,return-value]


def _measured(measure: Measure, layer: Layer, x: Array, g: Array) -> dict[str, Array]:
    if layer.groups > 1:
        return jax.vmap(functools.partial(measure, layer), 1)(x, g)
    return measure(layer, x.reshape(-1, x.shape[-1]), g.reshape(-1, g.shape[-1]))


def _at_depth(
    layer: Layer, leaf: Array, slot: dict[str, Array], site: Site, operand: Array
) -> dict[str, Array]:
    """The part of a stack's slot for the matrices that a product was given.

    They are known by their values, which holds however the model indexes the stack. Equal ones
    share their sums.
    """
    if not layer.depths:
        return slot
    side, depths = site.weight_side, layer.stack[: len(layer.depths)]
    first = list(dict.fromkeys([*(site.split.axes_of(side) if site.split else ()),
                                *opened(site).contracted(side)]))  # fmt: skip
    stack = leaf.transpose(layer.order).reshape(*depths, -1).astype(jnp.float32)
    given = jnp.moveaxis(operand, first, range(len(first))).ravel()[: stack.shape[-1]]
    stack, given = lax.stop_gradient((stack, given))
    likeness = (stack * given).sum(-1) / jnp.maximum(jnp.linalg.norm(stack, axis=-1), 1e-30)
    is_given = (likeness >= 0.9999 * likeness.max()).astype(jnp.float32)
    return {
        k: jnp.tensordot(is_given, x, len(depths), precision="highest") for k, x in slot.items()
    }


def _rows(site: Site, x: Array, g: Array) -> tuple[Array, Array]:
    """A product's input and output gradient, each as [rows, groups, width]."""
    dot = site.operation
    if not isinstance(dot, Dot):
        return _patches(site, x, g)
    rows = [label for label in dot.output if label in dot.input]
    inputs = [dot.input[axis] for axis in site.contracted(1 - site.weight_side)]
    outputs = [label for label in dot.output if label not in rows]

    def arranged(x: Array, labels: Sequence[int], columns: list[int]) -> Array:
        x = x.transpose([labels.index(label) for label in rows + columns])
        return x.reshape(-1, 1, math.prod(x.shape[len(rows) :]))

    return arranged(x, dot.input, inputs), arranged(g, dot.output, outputs)


def _patches(site: Site, x: Array, g: Array) -> tuple[Array, Array]:
    """A convolution's rows are the patches under its kernel, with the channels last."""
    settings, kernel = site.eqn.params, site.shapes[1]
    numbers, groups = settings["dimension_numbers"], settings["feature_group_count"]
    window, channels = [kernel[a] for a in numbers.rhs_spec[2:]], kernel[numbers.rhs_spec[1]]
    geometry = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers")
    patches = lax.conv_general_dilated_patches(
        x, window, precision=lax.Precision.HIGHEST, **{name: settings[name] for name in geometry}
    )
    patches, g = (jnp.moveaxis(each, numbers.out_spec[1], -1) for each in (patches, g))
    patches = patches.reshape(-1, groups, channels, math.prod(window)).mT
    return patches.reshape(len(patches), groups, -1), g.reshape(len(patches), groups, -1)
