"""What an element type provides."""

import dataclasses
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from roundel.formats import float32
from roundel.formats.base import Format, NotProvidedError, is_integer
from roundel.formats.elements.intervals import ToInteger, on_side_of
from roundel.formats.elements.tables import MOST_BITS, Table


class Element(Format):
    """The base of a set of numbers with no scale. A subclass is hashable, as a frozen dataclass is.

    It needs `bits` and `from_codes` alone: up to 16 bits, the rest is read from a table of all
    codes. It may override any of it with arithmetic, which is faster. One that gives `round`,
    `min` and `max` but no codes can do all but be stored. Methods work elementwise in float32.

    >>> import roundel as rd
    >>> @dataclasses.dataclass(frozen=True)
    ... class Squares(Element):
    ...     bits = 3
    ...     def from_codes(self, codes):
    ...         return codes.astype("float32") ** 2
    >>> rd.quantize([2.4, 2.6, 99.0], Squares()).tolist()
    [1.0, 4.0, 49.0]
    """

    overflow: str | None = "saturate"
    """What a value beyond the range becomes: "saturate", "inf" or "nan"."""

    def from_codes(self, codes: Array) -> Array:
        """The float32 value of each uint32 code. A code that is not in use may give NaN."""
        raise NotProvidedError(self, "from_codes", "decoding")

    def to_codes(self, values: Array) -> Array:
        """The uint32 code of each value on the grid. A NaN that has no code gets any."""
        return self._table("to_codes", "storing codes").to_codes(values)

    def round(self, x: Array, to_integer: ToInteger) -> Array:
        """Take `x` to its position on the grid, apply `to_integer`, and come back.

        Between two neighbours, the position runs linearly from one integer to the next. It has the
        sign of `x`, is 0 only at zero, and is even at the neighbour that wins a tie. The grid goes
        on past `min` and `max`, so that a value that saturates can be told. NaN stays NaN.
        """
        return self._table("round", "rounding").round(x, to_integer)

    def boundary(self, below: Array, above: Array) -> Array | None:
        """Where rounding to nearest passes between two neighbours, or None for half way."""
        return None

    def spacing(self, x: Array) -> tuple[Array | float, Array]:
        """An origin and a step, such that the neighbours of `x` are whole steps from the origin."""
        if self._rounds_by_table:
            return tabulated(self).spacing(x)
        x = float32.saturate(x, self.min, self.max)
        below = self.round(x, jnp.floor)
        step = self.round(x, lambda position: jnp.floor(position) + 1) - below
        # A `round` of the user's may stop at the range's end.
        return below, jnp.where(step > 0, step, self.max - self.min)

    @property
    def min(self) -> float:
        """The lowest finite value."""
        return float(self._table("min", "rounding").values[0])

    @property
    def max(self) -> float:
        """The largest finite value."""
        return float(self._table("max", "rounding").values[-1])

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        values = self._table("smallest", "its range").values
        return float(values[values > 0].min(initial=math.inf))

    @property
    def has_nan(self) -> bool:
        """Whether a code stands for NaN."""
        return self._table("has_nan", "storing codes").nan_code is not None

    @property
    def exact_in_bfloat16(self) -> bool:
        """Whether every value has at most 8 significant bits."""
        return self._has_table and not (tabulated(self).values.view(np.uint32) & 0xFFFF).any()

    def _saturating(self) -> Self:
        if self.overflow == "saturate":
            return self
        if "overflow" not in getattr(self, "__dataclass_fields__", ()):
            raise NotProvidedError(self, "a dataclass field `overflow`", "saturating")
        return dataclasses.replace(self, overflow="saturate")  # type: ignore[type-var]

    def _check(self) -> None:
        super()._check()
        bits = getattr(self, "bits", None)
        if not is_integer(bits) or not 1 <= bits <= 32:  # type: ignore[operator]
            raise TypeError(
                f"{type(self).__name__} needs `bits`, the width of a code from 1 to 32, "
                f"and has {bits!r}."
            )
        self._check_choice("overflow", ("saturate", "inf", "nan"))

    @property
    def _decodes(self) -> bool:
        return type(self).from_codes is not Element.from_codes

    @property
    def _has_table(self) -> bool:
        return self._decodes and self.bits <= MOST_BITS

    @property
    def _rounds_by_table(self) -> bool:
        return self._has_table and type(self).round is Element.round

    def _table(self, member: str, use: str) -> Table:
        if self._has_table:
            return tabulated(self)
        raise NotProvidedError(self, member if self._decodes else f"{member} or from_codes", use)

    def _listed(self) -> np.ndarray:
        """The value of every code."""
        return run_apart(self.from_codes, np.arange(2**self.bits, dtype=np.uint32))


@functools.lru_cache(maxsize=256)
def tabulated(element: Element) -> Table:
    try:
        return Table.of(element._listed())
    except ValueError as error:
        raise ValueError(f"{type(element).__name__}'s from_codes will not do: {error}") from error


def run_apart(function: Callable[[PyTree], Array], x: PyTree) -> np.ndarray:
    """`function(x)` as float32 numbers, even while the caller is tracing, or is inside a mesh."""
    # A new thread has none of JAX's contexts.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: np.asarray(jax.jit(function)(x), np.float32)).result()


@functools.lru_cache(maxsize=256)
def holds_zero(element: Element) -> bool:
    return not run_apart(lambda x: element.round(x, jnp.round), np.zeros(1, np.float32))[0]


def check_codes(element: Element) -> None:
    """Raise a ValueError if an element's own arithmetic gives values that its codes do not hold."""
    if not element._has_table or type(element).__module__.startswith("roundel."):
        return
    values = tabulated(element).values
    probes = np.concatenate([values, 0.75 * values[:-1] + 0.25 * values[1:]])

    def both_ways(x: Array) -> Array:
        rounded = float32.saturate(element.round(x, jnp.round), element.min, element.max)
        return jnp.stack([rounded, element.from_codes(element.to_codes(rounded))])

    rounded, decoded = run_apart(both_ways, probes)
    if (rounded != decoded).any():
        first = np.argmax(rounded != decoded)
        raise ValueError(
            f"{type(element).__name__} rounds {probes[first]} to {rounded[first]}, whose code "
            f"decodes to {decoded[first]}. Make round, to_codes and from_codes agree."
        )


def round_at_boundaries(element: Element, x: Array, to_integer: ToInteger) -> Array:
    """`element.round` for a rounding that is not random, and so heeds `element.boundary`."""
    if type(element).boundary is Element.boundary:
        return element.round(x, to_integer)
    boundary = element.boundary(element.round(x, jnp.floor), element.round(x, jnp.ceil))

    def steered(position: Array) -> Array:
        if boundary is None:
            return to_integer(position)
        lower = jnp.floor(position)
        fraction = on_side_of(position - lower, x < boundary, x > boundary)
        return to_integer(jnp.where(position == lower, position, lower + fraction))

    return element.round(x, steered)


def nearest_element(element: Element, x: Array) -> Array:
    """Rounding to nearest that saturates, in the fewest operations."""
    if element._rounds_by_table and type(element).boundary is Element.boundary:
        return tabulated(element).nearest(x)
    return float32.saturate(round_at_boundaries(element, x, jnp.round), element.min, element.max)


def top_exponent(element: Element) -> int:
    """floor(log2) of the largest value."""
    return math.frexp(element.max)[1] - 1
