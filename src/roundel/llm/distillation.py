"""Tuning all scales at once, with the codes fixed, toward the float model's output distribution.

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
from jaxtyping import Array

from roundel.arrays import fusion, packing
from roundel.arrays.blocking import Blocking
from roundel.arrays.blocks import ArrayBlocks
from roundel.arrays.qarray import QArray, decode, is_qarray
from roundel.arrays.scales import scale_values
from roundel.formats.scaled import ScaledFormat, element_of
from roundel.learned.paths import Block
from roundel.learned.straight import straight_through
from roundel.llm.taps import Tapped
from roundel.rules import leaf_names

_ADAM = optax.scale_by_adam(b1=0.8, b2=0.95, eps=1e-12)
_RATE_TIMES_LEVELS = 0.008
"""The peak rate on a scale's logarithm, times the number of codes: coarser grids need more."""
_WARM_UP_STEPS = 3
_CHECKPOINTS = 8
_SHARED = 0.5


def is_tunable(format: Any) -> bool:
    """Powers of two and 8-bit floats are too coarse to be moved by a few percent."""
    return isinstance(format, ScaledFormat) and bool(format.scaling.is_fine)


class QuantizedBlock(NamedTuple):
    """A quantized block."""

    tapped: Tapped
    params: dict[str, Any]
    """With a `QArray` for each quantized weight."""
    side: tuple[Any, ...]
    codes: dict[str, Array]
    """Unpacked, for the weights whose scales are tuned."""

    @classmethod
    def of(cls, tapped: Tapped, source: Block, weights: dict[str, QArray]) -> "QuantizedBlock":
        params, side = jax.device_put((source.params | weights, tuple(source.side_inputs)))
        codes = {name: _unpacked(w) for name, w in weights.items() if is_tunable(w.format)}
        return cls(tapped, params, side, codes)


@dataclasses.dataclass(frozen=True)
class Distillation:
    """For each window, `inputs` gives its first hidden states and `targets` its last float ones."""

    blocks: Sequence[QuantizedBlock]
    head: QuantizedBlock
    inputs: Callable[[np.ndarray], np.ndarray]
    targets: np.ndarray

    def first_state(self) -> list[Any]:
        """For each block, the logarithms of its scales' factors, and Adam's moments."""
        logs = [{n: _zero_logs(s.params[n]) for n in s.codes} for s in self.blocks]
        return [(own, jax.device_get(_ADAM.init(own))) for own in logs]

    def loss(self, state: list[Any], batch: np.ndarray) -> float:
        """The mean KL divergence from the float model."""
        return float(self._to_the_end(state, batch)[0])

    def step(self, state: list[Any], batch: np.ndarray, rate: float) -> list[Any]:
        _, cotangent, tape = self._to_the_end(state, batch)
        moved = []
        for block, own in zip(self.blocks[::-1], state[::-1], strict=True):
            cotangent, own = _backward(*block, own, *tape.pop(), cotangent, rate)
            moved.append(jax.device_get(own))
        return moved[::-1]

    def weights(self, state: list[Any]) -> list[dict[str, QArray]]:
        """Each block's quantized weights, with their scales as they now stand."""
        return [
            jax.device_get(_rescaled(block.params, logs))
            for block, (logs, _) in zip(self.blocks, state, strict=True)
        ]

    def _to_the_end(self, state: list[Any], batch: np.ndarray) -> tuple[Array, Array, list[Any]]:
        x, tape = self.inputs(batch), []
        for block, (logs, _) in zip(self.blocks, state, strict=True):
            y, outputs = _forward(*block, logs, x)
            tape.append((x, outputs))
            x = y
        divergence, cotangent = _divergence(*self.head[:3], x, self.targets[batch])
        return divergence, cotangent, tape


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
    return (
        work.weights(state) if work.loss(state, order[-1]) < work.loss(start, order[-1]) else None
    )


def _zero_logs(weight: QArray) -> list[np.ndarray]:
    """One for each scale, and one for each row and each column of scales."""
    assert weight.scale is not None
    shape = weight.scale.shape
    lines = [(*shape[:axis], 1, *shape[axis + 1 :]) for axis in range(len(shape))]
    return [np.zeros(each, np.float32) for each in (shape, *lines)]


def _scale(weight: QArray, logs: list[Array]) -> tuple[Array, Array]:
    """The stored scale, and its value with the derivative that it would have if not rounded."""
    format, scales = weight.format, weight.scales
    assert isinstance(format, ScaledFormat) and scales is not None
    factor = jnp.exp(logs[0] + _SHARED * sum(logs[1:]))
    stored = format.scaling.multiplied(scales.block, jax.lax.stop_gradient(factor))
    value = scale_values(format, scales._replace(block=stored))
    return stored, straight_through(value, scale_values(format, scales) * factor)


@jax.jit
def _unpacked(weight: QArray) -> Array:
    bits = element_of(weight.format).bits
    codes = packing.unpack(weight.codes, bits, weight.shape)
    return codes.astype(np.min_scalar_type(2**bits - 1))


@jax.jit
def _rescaled(params: dict[str, Any], logs: dict[str, Any]) -> dict[str, QArray]:
    weights = {name: x for name, x in params.items() if is_qarray(x)}
    for name, own in logs.items():
        scale, _ = _scale(params[name], own)
        weights[name] = dataclasses.replace(weights[name], scale=scale)
    return weights


def _in_float(params: dict[str, Any], codes: dict[str, Array], logs: Any) -> dict[str, Array]:
    values = decode({name: x for name, x in params.items() if name not in codes})
    for name, own in codes.items():
        weight = params[name]
        blocking = Blocking.of(weight.format, weight.shape, weight.axis)
        steps = element_of(weight.format).from_codes(own.astype(jnp.uint32))
        if weight.zero_point is not None:
            steps -= blocking.expand(weight.zero_point.astype(jnp.float32))
        within = weight.format.scaling.within(weight.scale, ArrayBlocks(blocking, None))
        if within is not None:
            steps *= within
        _, scale = _scale(weight, logs[name])
        once = fusion.computed_once(jax.lax.stop_gradient(scale), weight.shape)
        values[name] = steps * blocking.expand(straight_through(once, scale))
    return values


@functools.partial(jax.jit, static_argnums=0)
def _forward(tapped: Tapped, params: Any, side: Any, codes: Any, logs: Any, x: Array) -> Any:
    seen = tapped(_in_float(params, codes, logs), x, side)
    return seen.output, seen.outputs


@functools.partial(jax.jit, static_argnums=0)
def _backward(
    tapped: Tapped,
    params: Any,
    side: Any,
    codes: Any,
    state: Any,
    x: Array,
    outputs: dict[str, Array],
    cotangent: Array,
    rate: Array,
) -> tuple[Array, Any]:
    """The cotangent of the block's input, and its state after a step."""

    def again(logs: Any, x: Array) -> Array:
        # Each layer's output is known, so only the cheap work between layers is done twice.
        def known(name: str, output: Array) -> Array:
            return straight_through(outputs[name], output)

        return tapped(_in_float(params, codes, logs), x, side, known).output

    logs, adam = state
    gradients, upstream = jax.vjp(again, logs, x)[1](cotangent)
    directions: Any
    directions, adam = _ADAM.update(gradients, adam)
    moved = {}
    for name, own in logs.items():
        size = rate * _RATE_TIMES_LEVELS / 2 ** element_of(params[name].format).bits
        moved[name] = [log - size * way for log, way in zip(own, directions[name], strict=True)]
    return upstream, (moved, adam)


@functools.partial(jax.jit, static_argnums=0)
def _divergence(head: Tapped, params: Any, side: Any, x: Array, target: Array) -> Any:
    """The mean KL divergence, and its gradient by the last hidden states."""
    wanted = jax.nn.log_softmax(head(params, target, side).output)
    logits, pull = jax.vjp(lambda x: head(params, x, side).output, x)
    got, count = jax.nn.log_softmax(logits), math.prod(logits.shape[:-1])
    chances = jnp.exp(wanted)
    divergence = jnp.where(chances > 0, chances * (wanted - got), 0).sum() / count
    return divergence, pull((jnp.exp(got) - chances) / count)[0]
