"""Quantizers whose scale comes from earlier steps: an amax history, and a learned step."""

import abc
import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import exact, grid
from roundel.arrays.maxima import amax_over
from roundel.arrays.quantize import Quantizer
from roundel.formats.base import is_integer
from roundel.formats.elements import FixedPoint
from roundel.formats.names import FormatLike
from roundel.formats.scaled import ScaledFormat
from roundel.rounding import Rounding, nearest

MeshAxes: TypeAlias = tuple[Hashable, ...]
_LEAST_STEP = 1e-5


class Memory(NamedTuple):
    """One quantizer's state. Each array has leading axes for the layers of scans, and experts."""

    scale: Array
    """The amax in use, or the learned step. It is 0 until the operand has been seen."""
    history: Array | None
    """The latest values of the amax, newest first. A learned step has none."""
    seen: Array
    """Zeros. Its cotangent is what the quantizer observed, summed over the visits."""
    visits: Array
    """Zero. Its cotangent counts the visits, and so undoes any sum or mean of gradients."""

    @property
    def is_learned(self) -> bool:
        return self.history is None

    def with_step(self, step: Array) -> "Memory":
        """After an optimizer's update. A step that was never set stays so."""
        return self._replace(scale=jnp.where(self.scale == 0, 0, jnp.maximum(step, _LEAST_STEP)))

    def advanced(self, cotangent: "Memory") -> "Memory":
        """The state for the next step. It stays where the backward pass did not come by."""

        def per_layer(x: Array, like: Array) -> Array:
            return jnp.expand_dims(x, range(x.ndim, like.ndim))

        visits = per_layer(cotangent.visits, self.scale)
        seen = exact.divide(cotangent.seen, visits)
        if self.history is None:
            return self._replace(scale=jnp.where(self.scale == 0, seen, self.scale))
        rolled = jnp.concatenate([seen[..., None], self.history[..., :-1]], axis=-1)
        history = jnp.where(per_layer(visits, rolled) != 0, rolled, self.history)
        amax = amax_over(history, (-1,))[..., 0]
        usable = jnp.isfinite(amax) & (amax > 0)
        return self._replace(scale=jnp.where(usable, amax, self.scale), history=history)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def repeated(axes: tuple[tuple[int, int], ...], memory: Memory) -> Memory:
    """A copy for each step of some loops, given as (axis, length). The largest amax comes back."""
    for axis, length in axes:
        memory = jax.tree.map(
            lambda x, a=axis, n=length: jnp.expand_dims(x, a).repeat(n, a), memory
        )
    return memory


def _pooled(axes: tuple[tuple[int, int], ...], _: None, cotangent: Memory) -> tuple[Memory]:
    over = tuple(axis for axis, _ in axes)
    summed = jax.tree.map(lambda x: x.sum(over), cotangent)
    seen, visits = (amax_over(x, over).squeeze(over) for x in (cotangent.seen, cotangent.visits))
    return (summed._replace(seen=seen, visits=visits),)


repeated.defvjp(lambda axes, memory: (repeated(axes, memory), None), _pooled)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def on_shards(axes: MeshAxes, unchecked: MeshAxes, memory: Memory) -> Memory:
    """A copy for each shard along some mesh axes. The largest amax comes back.

    Along `unchecked` axes, `shard_map` does not track what varies, and adds up the cotangents.
    """
    return lax.pcast(memory, axes, to="varying") if axes else memory


def _of_all_shards(
    axes: MeshAxes, unchecked: MeshAxes, _: None, cotangent: Memory
) -> tuple[Memory]:
    def largest(x: Array) -> Array:
        return exact.from_bits(lax.pmax(exact.to_bits(x), (*axes, *unchecked)))

    summed: Memory = lax.psum(cotangent, axes)
    return (summed._replace(seen=largest(cotangent.seen), visits=largest(cotangent.visits)),)


on_shards.defvjp(lambda *args: (on_shards(*args), None), _of_all_shards)


class StatefulQuantizer(Quantizer, abc.ABC):
    """Its `snap` takes a `Memory`, so it works in recipes alone."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """Quantizers of one name share a state, when one phase of a run follows another."""

    @abc.abstractmethod
    def init(self, shape: tuple[int, ...]) -> Memory:
        """The state before the first step, for an operand of this shape."""

    @abc.abstractmethod
    def observe(self, x: Array) -> Array:
        """What `Memory.advanced` needs to know of the operand."""

    def recalled(self, state: object) -> Memory:
        if not isinstance(state, Memory):
            raise ValueError(
                f"{type(self).__name__} has state. Use it in a recipe of quantize_matmuls, and "
                "pass quantizer_state=, which init_quantizers makes. It cannot be used inside a "
                "function that has a custom derivative, or that takes its own gradient."
            )
        return lax.stop_gradient(state)


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Delayed(StatefulQuantizer):
    """Transformer Engine's delayed scaling: one scale for the tensor, from the steps before.

    With F the element's largest value and H the largest amax of the last `history` steps, the
    multiplier is m = F / (2^margin · H), and the value is round(clip(m·x, ±F)) / m. At the first
    step m is 1. While H is 0 or not finite, m stays as it was.

    Args:
      element: a format with no scale, or its name.
      rounding: a function from a position on the grid to an integer, such as `stochastic`.
      history: how many steps' amaxes are kept.
      margin: the powers of two that are left free above H.
    """

    history: int
    margin: int

    def __init__(
        self,
        element: FormatLike,
        rounding: Rounding = nearest,
        *,
        history: int = 1024,
        margin: int = 0,
    ) -> None:
        super().__init__(element, rounding)
        if isinstance(self.format, ScaledFormat):
            raise ValueError(
                f"Delayed gives the scale, so it takes a bare element such as 'fp8_e4m3', not "
                f"{self.format}."
            )
        if not is_integer(history) or history < 1:
            raise ValueError(f"history must be a number of steps from 1 up, not {history!r}.")
        if not is_integer(margin) or not 0 <= margin <= 64:
            raise ValueError(f"margin must be a number of bits from 0 to 64, not {margin!r}.")
        vars(self).update(history=int(history), margin=int(margin))

    @property
    def name(self) -> str:
        return f"amax{self.history}"

    def init(self, shape: tuple[int, ...]) -> Memory:
        return Memory(jnp.zeros(()), jnp.zeros(self.history), jnp.zeros(()), jnp.zeros(()))

    def observe(self, x: Array) -> Array:
        return amax_over(x.reshape(-1), (0,))[0]

    def snap(self, x: Array, key: Array | None, state: object = None) -> tuple[grid.Snapped, Array]:
        amax, largest = self.recalled(state).scale, self.format.max  # type: ignore[attr-defined]
        multiplier = exact.divide(jnp.float32(largest / 2**self.margin), amax)
        # Bounded, so that neither it nor its reciprocal is flushed to zero.
        multiplier = jnp.where(amax == 0, 1, jnp.clip(multiplier, 2.0**-126, 2.0**126))
        scaled = lax.stop_gradient(x).astype(jnp.float32) * multiplier
        snapped = grid.snap(
            jnp.clip(scaled, -largest, largest), self.format, self.rounding, key, -1
        )
        gain = exact.divide(jnp.float32(1), multiplier).reshape([1] * x.ndim)
        return snapped._replace(saturated=jnp.abs(scaled) > largest), gain


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class LearnedStep(StatefulQuantizer):
    """LSQ as ParetoQ has it: the value is α·q(x/α), and the step α ≥ 1e-5 is trained.

    From 3 bits up, q rounds to the integers from -n to n - 1, with n = 2^(bits - 1), and α starts
    at amax / (n - 1). At 2 bits q gives ±1/4 or ±3/4, and α starts at amax.

    Args:
      bits: the width of a code, from 2 to 8.
      per_channel: a step for each output channel of a weight. If false, there is one step in all,
        as an input needs.
    """

    bits: int
    per_channel: bool
    spans = "channel"

    def __init__(self, bits: int, *, per_channel: bool = True) -> None:
        if not is_integer(bits) or not 2 <= bits <= 8:
            raise ValueError(f"A learned step takes 2 to 8 bits, not {bits!r}.")
        # The four levels of 2 bits lie on the grid of quarters.
        super().__init__(FixedPoint(3, 2) if bits == 2 else FixedPoint(bits, 0), gradient="masked")
        vars(self).update(bits=int(bits), per_channel=bool(per_channel))

    @property
    def name(self) -> str:
        return f"lsq{self.bits}" + ("" if self.per_channel else "-tensor")

    def init(self, shape: tuple[int, ...]) -> Memory:
        shared = self._shared_axes(len(shape))
        steps = [1 if axis in shared else length for axis, length in enumerate(shape)]
        return Memory(jnp.zeros(steps), None, jnp.zeros(steps), jnp.zeros(()))

    def observe(self, x: Array) -> Array:
        """The first step."""
        amax = amax_over(x, self._shared_axes(x.ndim))
        return jnp.maximum(exact.divide(amax, self._highest), _LEAST_STEP)

    def snap(self, x: Array, key: Array | None, state: object = None) -> tuple[grid.Snapped, Array]:
        snapped, _, step = self._levels(x, self.recalled(state))
        return snapped, step

    def slope(self, x: Array, memory: Memory) -> Array:
        """The value's derivative by the step: q - x/α in range, and q outside.

        It is divided by √(size · (n - 1)), or by √size at 2 bits, so that steps and weights learn
        at a like rate.
        """
        (level, _, outside), position, _ = self._levels(x, self.recalled(memory))
        return jnp.where(outside, level, level - position) / math.sqrt(x.size * self._highest)

    @property
    def _highest(self) -> int:
        return int(2 ** (self.bits - 1) - 1)

    def _shared_axes(self, ndim: int) -> tuple[int, ...]:
        assert isinstance(self.axis, tuple)
        return self.axis if self.per_channel else tuple(range(ndim))  # type: ignore[return-value]

    def _levels(self, x: Array, memory: Memory) -> tuple[grid.Snapped, Array, Array]:
        x = lax.stop_gradient(x).astype(jnp.float32)
        step = jnp.where(memory.scale == 0, self.observe(x), jnp.maximum(memory.scale, _LEAST_STEP))
        position = exact.divide(x, step)
        low, high = (-0.99, 0.99) if self.bits == 2 else (-self._highest - 1, self._highest)
        clipped = jnp.clip(position, low, high)
        level = (jnp.round(2 * clipped - 0.5) + 0.5) / 2 if self.bits == 2 else jnp.round(clipped)
        return grid.Snapped(level, None, (position < low) | (position > high)), position, step
