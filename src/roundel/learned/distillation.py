"""Tuning all scales at once, with the codes fixed, toward the float model's output.

Gradients go back one block at a time, so like blocks share a compilation, and no weight is held
in float for longer than its block's turn.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from roundel.arrays import noise, packing
from roundel.arrays.qarray import QArray, decode
from roundel.formats.base import Format
from roundel.formats.scaled import ScaledFormat, element_of
from roundel.learned import scaling
from roundel.learned.block import Flat, SiteProduct
from roundel.learned.fit import Fit
from roundel.learned.heads import Objective
from roundel.learned.samples import Samples, floats, with_floats
from roundel.learned.straight import straight_through
from roundel.learned.streams import Stream
from roundel.rewrite.interpreter import Product
from roundel.rewrite.sites import Site
from roundel.rules import leaf_names

_ADAM = optax.scale_by_adam(b1=0.8, b2=0.95, eps=1e-12)
_RATE_TIMES_LEVELS = 0.008
"""The peak rate on a scale's logarithm, times the number of codes: coarser grids need more."""
_WARM_UP_STEPS = 3
_CHECKPOINTS = 8
_SHARED = 0.5
"""The part in each scale's logarithm of what its row and its column share."""

Logs = dict[str, list[Array]]
"""For each weight, the logarithms of the factors on its scales."""
State = list[tuple[Logs, optax.OptState]]
"""For each block, its variables and Adam's moments."""


def is_tunable(format: Format) -> bool:
    """Powers of two and 8-bit floats are too coarse to be moved by a few percent."""
    return isinstance(format, ScaledFormat) and bool(format.scaling.is_fine)


class QuantizedBlock(NamedTuple):
    fit: Fit
    params: Flat
    """With a `QArray` for each quantized weight."""
    codes: dict[str, Array]
    """Unpacked, for the weights whose scales are tuned."""
    side_inputs: tuple[Any, ...]

    @classmethod
    def of(cls, fit: Fit, params: Flat, side_inputs: tuple[Any, ...]) -> "QuantizedBlock":
        params = jax.device_put(params)
        codes = {w.name: _unpacked(params[w.name]) for w in fit.weights if is_tunable(w.format)}
        return cls(fit, params, codes, side_inputs)


class Ending(NamedTuple):
    """The head, as the quantized model has it and as the float one has."""

    objective: Objective
    params: Flat
    float_params: Flat
    side_inputs: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Distillation:
    blocks: Sequence[QuantizedBlock]
    head: Ending
    inputs: Callable[[np.ndarray], Stream]
    """The first block's inputs, for some samples."""
    targets: PyTree
    """The float model's last block's outputs, for all samples."""
    key: Array
    """For recipes that round at random."""

    def first_state(self) -> State:
        logs = [{name: _zero_logs(b.params[name]) for name in b.codes} for b in self.blocks]
        return [(own, jax.device_get(_ADAM.init(own))) for own in logs]

    def loss(self, state: State, batch: np.ndarray) -> float:
        return float(self._to_the_end(state, batch)[0])

    def step(self, state: State, batch: np.ndarray, rate: float) -> State:
        _, gradients, tape = self._to_the_end(state, batch)
        moved = []
        for block, own in zip(self.blocks[::-1], state[::-1], strict=True):
            gradients, own = _backward(*block[:3], own, *tape.pop(), gradients, rate)
            moved.append(jax.device_get(own))
        return moved[::-1]

    def weights(self, state: State) -> list[dict[str, QArray]]:
        """Each block's tuned weights, with their scales as they now stand."""
        pairs = zip(self.blocks, state, strict=True)
        return [jax.device_get(_rescaled(block.params, logs)) for block, (logs, _) in pairs]

    def _to_the_end(self, state: State, index: np.ndarray) -> tuple[Array, list[Array], list[Any]]:
        stream, tape = self.inputs(index), []
        for number, (block, (logs, _)) in enumerate(zip(self.blocks, state, strict=True)):
            batch, key = stream.samples(block.side_inputs), self._keys[number]
            stream.x, outputs = _forward(*block[:3], logs, batch, key)
            tape.append((batch, key, outputs))
        targets = jax.tree.map(lambda y: y[index], self.targets)
        precision = self.blocks[-1].fit.precision
        batch = stream.samples(self.head.side_inputs, targets)
        cost, gradients = _cost(self.head.objective, precision, *self.head[1:3], batch)
        return cost, gradients, tape

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        return np.asarray(noise.folds(self.key, len(self.blocks)))


def distil(
    work: Distillation,
    order: np.ndarray,
    saved: dict[str, Any] | None,
    save: Callable[[dict[str, Any]], None],
    advance: Callable[[], None],
) -> list[dict[str, QArray]] | None:
    """Take a step on each batch of `order` but the last, going on from what `save` was last given.

    Returns each block's weights, or None if they do no better on that last batch than before.
    """
    state = start = work.first_state()
    names, steps, done = leaf_names(start), len(order) - 1, 0
    if saved is not None:
        leaves = [np.asarray(saved[name]) for name in names]
        state, done = jax.tree.unflatten(jax.tree.structure(start), leaves), int(saved["step"])
    for step in range(done, steps):
        rate = min((step + 1) / _WARM_UP_STEPS, 1) * (1 - step / steps)
        state = work.step(state, order[step], rate)
        if (step + 1) % math.ceil(steps / _CHECKPOINTS) == 0 or step + 1 == steps:
            arrays = dict(zip(names, jax.tree.leaves(state), strict=True))
            save(arrays | {"step": np.asarray(step + 1, np.int32)})
        advance()
    has_gained = work.loss(state, order[-1]) < work.loss(start, order[-1])
    return work.weights(state) if has_gained else None


def _zero_logs(weight: QArray) -> list[Any]:
    """One for each scale, and one for each row and each column of scales."""
    shape = scaling.factor_shape(weight)
    lines = [(*shape[:axis], 1, *shape[axis + 1 :]) for axis in range(len(shape))]
    return [np.zeros(each, np.float32) for each in (shape, *lines)]


def _factor(logs: list[Array]) -> Array:
    return jnp.exp(logs[0] + _SHARED * sum(logs[1:]))


@jax.jit
def _unpacked(weight: QArray) -> Array:
    if weight.shape != weight.item_shape:
        return jax.vmap(_unpacked)(weight)
    bits = element_of(weight.format).bits
    return packing.unpack(weight.codes, bits, weight.shape).astype(np.min_scalar_type(2**bits - 1))


@jax.jit
def _rescaled(params: Flat, logs: Logs) -> dict[str, QArray]:
    return {name: scaling.rescaled(params[name], _factor(own)) for name, own in logs.items()}


def _in_float(params: Flat, codes: dict[str, Array], logs: Logs) -> Flat:
    values = decode({name: x for name, x in params.items() if name not in codes})
    for name, own in codes.items():
        weight = params[name]
        elements = element_of(weight.format).from_codes(own.astype(jnp.uint32))
        values[name] = scaling.soft_values(weight, elements, _factor(logs[name]))
        values[name] = values[name].astype(weight.dtype)
    return values


def _run(
    fit: Fit, params: Flat, batch: Samples, key: Array, change: Callable[[str, Array], Array]
) -> PyTree:
    """The block's output, with each inline layer's replaced by `change(name, output)`."""
    inline = {layer.name for layer in fit.layers if layer.is_inline}

    def tap(site: Site, product: SiteProduct) -> Product | None:
        name = site.names[0]
        return (lambda *args: change(name, product(site, *args))) if name in inline else None

    return fit.block(params, batch, key, fit.precision, tap)


@functools.partial(jax.jit, static_argnums=0)
def _forward(
    fit: Fit, params: Flat, codes: dict[str, Array], logs: Logs, batch: Samples, key: Array
) -> tuple[PyTree, dict[str, Array]]:
    outputs: dict[str, Array] = {}
    return _run(fit, _in_float(params, codes, logs), batch, key, outputs.setdefault), outputs


@functools.partial(jax.jit, static_argnums=0)
def _backward(
    fit: Fit,
    params: Flat,
    codes: dict[str, Array],
    state: tuple[Logs, optax.OptState],
    batch: Samples,
    key: Array,
    outputs: dict[str, Array],
    gradients: list[Array],
    rate: Array,
) -> tuple[list[Array], tuple[Logs, optax.OptState]]:
    """The gradients of the block's inputs, and its state after a step."""

    def again(logs: Logs, inputs: list[Array]) -> list[Array]:
        # Each layer's output is known, so only the cheap work between layers is done twice.
        def known(name: str, output: Array) -> Array:
            return straight_through(outputs[name], output)

        changed = batch._replace(inputs=with_floats(batch.inputs, inputs))
        return floats(_run(fit, _in_float(params, codes, logs), changed, key, known))

    logs, adam = state
    slopes, upstream = jax.vjp(again, logs, floats(batch.inputs))[1](gradients)
    directions: Any
    directions, adam = _ADAM.update(slopes, adam)
    moved = {}
    for name, own in logs.items():
        size = rate * _RATE_TIMES_LEVELS / 2 ** element_of(params[name].format).bits
        moved[name] = [log - size * way for log, way in zip(own, directions[name], strict=True)]
    return upstream, (moved, adam)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _cost(
    objective: Objective, precision: str, params: Flat, float_params: Flat, batch: Samples
) -> tuple[Array, list[Array]]:
    """The cost, and its gradients by the last block's outputs."""
    wanted = objective.head(float_params, batch._replace(inputs=batch.targets), None, precision)

    def cost(inputs: list[Array]) -> Array:
        changed = batch._replace(inputs=with_floats(batch.inputs, inputs))
        return objective.cost(objective.head(params, changed, None, precision), wanted, batch.mask)

    return jax.value_and_grad(cost)(floats(batch.inputs))
