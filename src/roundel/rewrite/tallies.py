"""An array and its rounded copy, summed up in a few numbers that can be pooled with others."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from roundel.arrays import exact
from roundel.arrays.backends import cpu
from roundel.arrays.maxima import amax_over, magnitudes

_SUM_TILE, _MAX_TILE, _COUNT_TILE = (8, cpu.LANES), (16, 128), (32,)
"""The rows that a CPU's loop combines, and their length. Other shapes are up to ten times slower,
since the compiler no longer vectorises them."""
_SHORT = 512


class Tally(NamedTuple):
    """Sums over values x, with errors e = rounded − x. Both are divided by `unit(amax)` first,
    since the squares of small gradients would underflow."""

    size: Array
    amax: Array
    """The largest magnitude, or NaN if there is one."""
    compared: Array
    """How many values had a rounded copy. The next five are sums over those."""
    signal: Array
    """Σ x²."""
    error: Array
    """Σ e²."""
    drift: Array
    """Σ e."""
    overlap: Array
    """Σ e x."""
    flushed: Array
    bounded: Array
    """How many values had a range to stay in, and next how many did not."""
    saturated: Array

    @classmethod
    def of(cls, vectors: Float[Array, "... n"]) -> "Tally":
        return cls(*(vectors[..., index] for index in range(len(cls._fields))))

    @property
    def is_broken(self) -> Array:
        """Whether a value is not finite, before rounding or after."""
        return ~(self.amax < np.inf) | ~(abs(self.drift) < np.inf)


LENGTH = len(Tally._fields)


@dataclasses.dataclass(frozen=True)
class Watcher:
    """Tallies each operand against its copy, and each result's range."""

    def operand(self, x: Array, rounded: Array | None, saturated: Array | None) -> Array:
        return tally(x, rounded, saturated)

    def result(self, result: Array, overflowed: Array | None) -> Array:
        if overflowed is None:
            return tally(result)
        found = Tally.of(tally(result))
        return jnp.stack(found._replace(bounded=found.size, saturated=overflowed * found.size))


@jax.jit
def tally(x: Array, rounded: Array | None = None, saturated: Array | None = None) -> Array:
    """A `Tally`, as a vector. With `x` alone, it has only the range."""
    x = lax.stop_gradient(x).astype(jnp.float32)
    amax = _amax(x)
    found: dict[str, Array | float] = {"size": float(x.size), "amax": amax}
    if rounded is not None:
        rounded = lax.stop_gradient(rounded).astype(jnp.float32)
        value, error = (each * (1 / unit(amax)) for each in (x, rounded - x))
        terms = {
            "signal": value * value,
            "error": error * error,
            "drift": error,
            "overlap": error * value,
            "flushed": (x != 0) & (rounded == 0),
        }
        found["compared"] = float(x.size)
        if saturated is not None:
            found.update(saturated=_count(saturated), bounded=float(x.size))
        sums = _sums([each.astype(jnp.float32) for each in terms.values()])
        found.update(zip(terms, sums, strict=True))
    return jnp.array([found.get(name, 0) for name in Tally._fields], jnp.float32)


def unit(amax: Array) -> Array:
    """What a tally's values are divided by. Its reciprocal is a normal number too."""
    return amax.clip(2.0**-100, 2.0**100)


@functools.partial(jax.jit, static_argnums=1)
def pooled(vectors: Float[Array, "... n"], axes: tuple[int, ...]) -> Array:
    """The tally of all the values that the tallies along `axes` were made from."""
    if not axes:
        return vectors
    each = Tally.of(vectors)
    amax = amax_over(each.amax, axes)
    ratio = unit(each.amax) / unit(amax)
    rescaled = each._replace(
        signal=each.signal * ratio**2,
        error=each.error * ratio**2,
        drift=each.drift * ratio,
        overlap=each.overlap * ratio**2,
    )
    total = Tally(*(field.sum(axes) for field in rescaled))
    return jnp.stack(total._replace(amax=amax.squeeze(axes)), -1)


def merged(first: Array, second: Array) -> Array:
    return pooled(jnp.stack([first, second]), (0,))


def _amax(x: Array) -> Array:
    keys = magnitudes(x)
    if _suits_loops(keys, _MAX_TILE):
        (keys,) = _folded([keys], jnp.maximum, _MAX_TILE)
    return exact.from_bits(keys.max(initial=0))


def _count(mask: Array) -> Array:
    """XLA rounds again to get the mask. In the loop of the sums, that would not be vectorised."""
    if _suits_loops(mask, _COUNT_TILE):
        (mask,) = _folded([mask.astype(jnp.int32)], jnp.add, _COUNT_TILE)
    return mask.sum(dtype=jnp.float32)


def _sums(terms: Sequence[Array]) -> Sequence[Array]:
    """Each array's sum. A CPU's compiler would read the operands anew for every one."""
    if not _suits_loops(terms[0], _SUM_TILE):
        return [each.sum() for each in terms]
    while _suits_loops(terms[0], _SUM_TILE):
        terms = _folded(terms, jnp.add, _SUM_TILE)
    if terms[0].size > _SHORT:  # One long chain of additions would lose digits.
        return [each.sum() for each in terms]
    return [each.reshape(()) for each in _folded(terms, jnp.add, (terms[0].size,))]


def _folded(
    arrays: Sequence[Array], combine: Callable[[Array, Array], Array], tile: tuple[int, ...]
) -> Sequence[Array]:
    """Cut each array into tiles, and combine each tile's rows: all in one loop."""
    tiles = tuple(each.reshape(-1, *tile) for each in arrays)
    zeros = tuple(np.zeros((), each.dtype) for each in arrays)
    folded = lax.reduce(tiles, zeros, lambda a, b: tuple(map(combine, a, b)), (1,))
    return lax.optimization_barrier(folded)  # Or XLA would merge this reduction with the next.


def _suits_loops(x: Array, tile: tuple[int, ...]) -> bool:
    is_tiled = x.size > _SHORT and x.size % math.prod(tile) == 0
    return is_tiled and cpu.is_chosen() and cpu.is_uncut(x)
