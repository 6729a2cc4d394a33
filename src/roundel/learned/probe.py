"""What errors inside a model cost at its output.

A small error e in a layer's output costs about ½ eᵀ G e, where G is the Fisher matrix there. Noise
whose covariance is the cost's second derivative, sent back from the model's output, arrives at
each layer with the covariance G. No label is involved.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from roundel.arrays import noise
from roundel.learned.block import BlockFunction, Flat
from roundel.learned.heads import Objective
from roundel.learned.layers import Layer
from roundel.learned.losses import unpadded
from roundel.learned.paths import Model
from roundel.learned.samples import Samples, floats, mask_tree, with_floats
from roundel.learned.streams import Stream
from roundel.learned.taps import Sums, add_to, gram, power, tapped

Store: TypeAlias = MutableMapping[str, dict[str, Any]]

_ROWS_PER_OUTPUT = 6
"""From fewer probed rows than this, a layer's G is too noisy to be worth its cost."""


class Sensitivity(NamedTuple):
    """What the probe found of one block, by layer."""

    fisher: dict[str, np.ndarray]
    """G, up to a factor. Too wide a layer has none."""
    damping: dict[str, np.ndarray]
    """How far each G is to be shrunk toward its diagonal: more, the fewer rows it rests on."""
    token_weights: dict[str, np.ndarray]
    """How much each token of a sample counts. Only the first differs: attention rests on it."""
    closing: tuple[str, ...]
    """The layers whose outputs are added straight to the block's."""

    @classmethod
    def of(cls, sums: Mapping[str, Any]) -> "Sensitivity":
        """From the sums that `probe` gave."""

        def part(kind: str) -> dict[str, np.ndarray]:
            names = (name.partition(":") for name in sums)
            return {n: np.asarray(sums[f"{k}:{n}"]) for k, _, n in names if k == kind}

        fisher = part("fisher")
        # Version 0.1.0 stored one count for all layers.
        rows = part("rows") or dict.fromkeys(fisher, sums.get("tokens", 1))
        damping = {
            name: np.asarray(4 * x.shape[-1] / np.maximum(rows[name], 1), np.float32)
            for name, x in fisher.items()
        }
        weights = {}
        for name, by_place in part("places").items():
            weights[name] = np.ones_like(by_place)
            if len(by_place) > 1:
                ratio = by_place[0] / (by_place[1:].mean() or 1)
                weights[name][0] = np.clip(ratio, 1, 4 * len(by_place))
        closing = sorted(name for name, gap in part("gap").items() if gap == 0)
        return cls(fisher, damping, weights, tuple(closing))


class Probed(NamedTuple):
    """One block's part in a backward pass."""

    name: str | None
    """None for the head."""
    sums: Sums
    upstream: PyTree
    """Its inputs, with gradients in place of the float ones."""


def probed_samples(model: Model, count: int) -> np.ndarray:
    """Enough of `count` samples, in whole batches. Neighbours are often alike, so they spread."""
    config = model.config
    layers = [layer for fit in model.fits.values() for layer in fit.layers if layer.rows]
    wanted = max((config.probe_size * min(x.shape) / x.rows for x in layers), default=1)
    probed = min(count, math.ceil(wanted / config.batch_size) * config.batch_size)
    return np.arange(probed) * count // probed


def probe(
    model: Model, stream: Stream, key: Array, store: Store, advance: Callable[[float], None]
) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Each block's sums for `Sensitivity`, from the last block to the first."""
    measure = Partial(FisherSums(model.precision, stream.size))
    for name, sums, _ in backward(model, stream, key, measure, store, advance):
        if name is not None:
            pairs = ((f"{k}:{layer}", x) for layer, own in sums.items() for k, x in own.items())
            yield name, jax.device_get(dict(pairs))


def backward(
    model: Model,
    stream: Stream,
    key: Array,
    measure: Partial,
    store: Store,
    advance: Callable[[float], None] = lambda share: None,
) -> Iterator[Probed]:
    """Run the float model on `stream`, and send noise back from its head.

    `measure(layer, x, g, sent)` is a `taps.Measure` that is also given the gradients that were sent
    into the block. The blocks' inputs wait in `store`, so memory does not grow with depth.
    """
    structures, count = [], len(model.fits)
    for number, (name, fit) in enumerate(model.fits.items()):
        leaves, structure = jax.tree.flatten(stream.x)
        store[f"probe-{number}"] = {str(place): np.array(x) for place, x in enumerate(leaves)}
        structures.append(structure)
        stream.advance(fit.block.in_float, *model.loaded(name), None, model.precision)
        advance(0.2 / count)

    def through(
        stream: Stream, block: Any, layers: Any, params: Flat, side_inputs: Any, sent: Any = None
    ) -> tuple[Sums, PyTree]:
        sums: Sums = {}
        numbers = itertools.count()

        def of_batch(batch: Samples) -> PyTree:
            own_key = noise.fold(key, next(numbers)) if sent is None else None
            upstream, own = _through(
                block, layers, model.precision, measure, params, batch, own_key
            )
            add_to(sums, own)
            return upstream

        return sums, stream.map(of_batch, side_inputs, sent)

    objective, params, side_inputs = model.loaded_head()
    size = model.head_batch_size or stream.batch_size
    ending = dataclasses.replace(stream, batch_size=size)
    sums, gradients = through(ending, objective, model.head_layers, params, side_inputs)
    del params
    advance(0.1)
    yield Probed(None, sums, gradients)

    for number, (name, fit) in reversed(list(enumerate(model.fits.items()))):
        stored = store[f"probe-{number}"]
        leaves = [np.asarray(stored[str(place)]) for place in range(len(stored))]
        stream.x = jax.tree.unflatten(structures[number], leaves)
        parts = fit.block.in_float, fit.layers, *model.loaded(name)
        sums, gradients = through(stream, *parts, gradients)
        yield Probed(name, sums, gradients)
        del store[f"probe-{number}"]
        advance(0.7 / count)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _through(
    block: BlockFunction | Objective,
    layers: tuple[Layer, ...],
    precision: str,
    measure: Partial,
    params: Flat,
    batch: Samples,
    key: Array | None,
) -> tuple[PyTree, Sums]:
    """A block is sent the batch's targets as its gradients. A head makes its own noise."""
    if isinstance(block, Objective):
        assert key is not None
        function, sent = block.head, []
        gradients = functools.partial(block.noise, mask=batch.mask, key=key)
    else:
        function = block
        sent = floats(unpadded(batch.targets, mask_tree(batch.mask, batch.targets))[0])
        gradients = functools.partial(lambda output: sent)
    parts = function, layers, functools.partial(measure, sent=sent), params
    _, upstream, sums = tapped(
        *parts, batch._replace(mask=None), gradients, precision=precision, upstream=True
    )
    return with_floats(batch.inputs, upstream), sums


@dataclasses.dataclass(frozen=True)
class FisherSums:
    """One batch's terms of what `Sensitivity` is made from."""

    precision: str
    samples: int

    def __call__(self, layer: Layer, x: Array, g: Array, sent: list[Array]) -> dict[str, Array]:
        sums = {"rows": (g != 0).any(-1).sum(dtype=jnp.float32)}
        if layer.tokens:
            sums["places"] = power(g).reshape(-1, layer.tokens).sum(0)
            (at_output,) = sent
            if g.size == at_output.size:
                # A layer closes its block if both get the same gradient.
                differ = g != at_output.reshape(g.shape)
                sums["gap"] = differ.sum(dtype=jnp.float32)
        is_narrow = _ROWS_PER_OUTPUT * layer.shape[1] <= layer.rows * self.samples
        if layer.outputs is not None and is_narrow:
            # A few tokens have huge gradients, and would leave G a sum of very few terms.
            sums["fisher"] = gram(g * power(g) ** -0.25, self.precision)
        return sums
