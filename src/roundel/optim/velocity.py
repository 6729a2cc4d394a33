"""SGD's velocity: in a buffer of its own, or in the one that accumulates the gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array


class VelocityState(NamedTuple):
    trace: optax.Updates
    """The velocity times `trace_scale`."""
    trace_scale: Array
    started: Array
    """False until `trace` holds a velocity."""


class CombinedState(NamedTuple):
    trace: optax.Updates
    """The velocity times `trace_scale`; between updates, with a part of the gradients added."""
    trace_scale: Array
    started: Array
    micro_step: Array
    carry: tuple[Array, Array]
    """What the last update left for the next: its momentum, and its dampened weight decay."""
    gradient_sum: optax.Updates | None
    """For Nesterov's look-ahead only."""


def scale_by_velocity(
    momentum: ArrayLike,
    dampening: ArrayLike,
    nesterov: bool,
    scaling: ArrayLike,
    dampen_first_step: bool,
) -> optax.GradientTransformation:
    """v ← momentum·v + (1 − dampening)·h, stored as scaling·v."""

    def init(params: optax.Params) -> VelocityState:
        scale = jnp.array(scaling, float)
        return VelocityState(optax.tree.zeros_like(params), scale, jnp.array(False))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, VelocityState]:
        # While its momentum is 0, torch neither dampens nor touches the buffer.
        active = jnp.logical_or(dampen_first_step, momentum != 0)
        gain = jnp.where(dampen_first_step | (active & state.started), 1 - dampening, 1)
        old = optax.tree.scale(1 / state.trace_scale, state.trace)
        new = jax.tree.map(lambda v, h: momentum * v + gain * h, old, updates)
        trace = optax.tree.scale(scaling, optax.tree.where(active, new, old))
        direction = optax.tree.add_scale(updates, momentum, new) if nesterov else new
        return direction, VelocityState(trace, jnp.array(scaling, float), state.started | active)

    return optax.GradientTransformation(init, update)


def scale_by_combined_velocity(
    momentum: ArrayLike,
    dampening: ArrayLike,
    nesterov: bool,
    scaling: ArrayLike,
    dampen_first_step: bool,
    weight_decay: ArrayLike,
    decayed: optax.GradientTransformation,
    steps: int,
    divisor: int,
) -> optax.GradientTransformation:
    """Add each of `steps` gradients straight to the velocity, and give zeros until the last.

    `decayed` is `add_decayed_weights(1)` under the user's mask, or the identity for no decay.
    """

    def gain(started: ArrayLike) -> Array:
        dampened = dampen_first_step | jnp.logical_and(started, momentum != 0)
        return jnp.where(dampened, 1 - dampening, 1)

    def carry(started: ArrayLike) -> tuple[Array, Array]:
        return jnp.array(momentum, float), jnp.array(gain(started) * weight_decay, float)

    def init(params: optax.Params) -> CombinedState:
        return CombinedState(
            trace=optax.tree.zeros_like(params),
            trace_scale=jnp.array(scaling, float),
            started=jnp.array(False),
            micro_step=jnp.zeros([], jnp.int32),
            carry=carry(False),
            gradient_sum=optax.tree.zeros_like(params) if nesterov else None,
        )

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, CombinedState]:
        first, last = state.micro_step == 0, state.micro_step == steps - 1
        zeros = optax.tree.zeros_like(updates)
        weights, _ = decayed.update(zeros, decayed.init(zeros), params)
        # Decaying now, not after the last update, reads the weights as any wrapper left them.
        kept, decay = optax.tree.where(first, state.carry, (1.0, 0.0))
        share = gain(state.started) / divisor
        velocity = jax.tree.map(
            lambda c, w, g: kept / state.trace_scale * c + decay * w + share * g,
            state.trace,
            weights,
            updates,
        )
        direction, total = velocity, None
        if nesterov:
            total = optax.tree.add(state.gradient_sum, updates)
            direction = jax.tree.map(
                lambda g, w, v: g / divisor + weight_decay * w + momentum * v,
                total,
                weights,
                velocity,
            )
            total = optax.tree.where(last, zeros, total)
        return optax.tree.where(last, direction, zeros), CombinedState(
            trace=optax.tree.scale(scaling, velocity),
            trace_scale=jnp.array(scaling, float),
            started=state.started | last,
            micro_step=(state.micro_step + 1) % steps,
            carry=carry(True),
            gradient_sum=total,
        )

    return optax.GradientTransformation(init, update)
