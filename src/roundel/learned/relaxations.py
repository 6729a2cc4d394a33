"""Roundings with one learned number for each weight, and a derivative by it."""

import abc
import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from roundel.learned.straight import straight_through


class Relaxation(abc.ABC):
    """A rounding of `position`, in units of the grid's local step, steered by `offset`.

    A subclass must be hashable, as a frozen dataclass is.
    """

    @abc.abstractmethod
    def start(self, position: Array) -> Array:
        """The offsets at which `hard` rounds to nearest."""

    @abc.abstractmethod
    def soft(self, position: Array, offset: Array) -> Array:
        """The differentiable position that tuning sees."""

    @abc.abstractmethod
    def hard(self, position: Array, offset: Array) -> Array:
        """The integer that is stored."""


@dataclasses.dataclass(frozen=True)
class Identity(Relaxation):
    """round(position + offset), with the offset clipped to ±`limit`: SignRound's relaxation.

    Both derivatives are 1. With the default limit, a weight goes to one of its two neighbours.

    >>> Identity().hard(jnp.array([0.3, 0.3, 0.9]), jnp.array([0.0, 0.3, 7.0])).tolist()
    [0.0, 1.0, 1.0]
    """

    limit: float = 0.5

    def __post_init__(self) -> None:
        if not self.limit > 0:
            raise ValueError(f"limit must be positive, not {self.limit}.")

    def start(self, position: Array) -> Array:
        return jnp.zeros_like(position)

    def soft(self, position: Array, offset: Array) -> Array:
        return straight_through(self.hard(position, offset), position + offset)

    def hard(self, position: Array, offset: Array) -> Array:
        return jnp.round(position + jnp.clip(offset, -self.limit, self.limit))


class Fractional(Relaxation):
    """floor(position) plus a fraction from 0 to 1, which is rounded only when tuning ends."""

    @abc.abstractmethod
    def fraction(self, offset: Array) -> Array:
        """How far the weight lies toward its upper neighbour."""

    def soft(self, position: Array, offset: Array) -> Array:
        return straight_through(jnp.floor(position), position) + self.fraction(offset)

    def hard(self, position: Array, offset: Array) -> Array:
        return jnp.floor(position) + (self.fraction(offset) > 0.5).astype(position.dtype)


@dataclasses.dataclass(frozen=True)
class Sigmoid(Fractional):
    """The fraction σ(offset / temperature)."""

    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite, not {self.temperature}.")

    def start(self, position: Array) -> Array:
        fraction = jnp.clip(position - jnp.floor(position), 1e-4, 1 - 1e-4)
        return self.temperature * jax.scipy.special.logit(fraction)

    def fraction(self, offset: Array) -> Array:
        return jax.nn.sigmoid(offset / self.temperature)


@dataclasses.dataclass(frozen=True)
class HardSigmoid(Fractional):
    """AdaRound's fraction: σ(offset), stretched to (gamma, zeta) and clipped to [0, 1]."""

    zeta: float = 1.1
    gamma: float = -0.1

    def __post_init__(self) -> None:
        if not -math.inf < self.gamma < 0 < self.zeta - 1 < math.inf:
            raise ValueError(
                f"zeta must be above 1 and gamma below 0, not {self.zeta} and {self.gamma}."
            )

    def start(self, position: Array) -> Array:
        fraction = position - jnp.floor(position)
        return jnp.log((fraction - self.gamma) / (self.zeta - fraction))

    def fraction(self, offset: Array) -> Array:
        stretched = jax.nn.sigmoid(offset) * (self.zeta - self.gamma) + self.gamma
        # The margin holds a weight that starts on the grid there, whichever way σ was rounded.
        return jnp.where(stretched < 1e-6, 0, jnp.where(stretched > 1 - 1e-6, 1, stretched))
