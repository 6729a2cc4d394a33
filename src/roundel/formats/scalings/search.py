"""The search for each block's scale, and its offset, by the weighted error that they leave.

It has two stages. The first finds the range that best trades clipping against the size of a step.
The second tries grids near that one, of those that can be stored, for one that happens to pass
close to the values. llama.cpp's encoders try some 20 scales a block to the same end.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from roundel.formats.elements import Element
from roundel.formats.scalings.protocol import Blocks

LONGEST_BLOCK = 256
"""The search goes through a block's elements in turn, so it is slow for longer ones."""
_FROM_PLAIN, _FROM_CENTRE, _FROM_BEST = range(3)


class Grid(NamedTuple):
    """The values `element * scale + offset`, for each block."""

    scale: Array
    offset: Array


_State: TypeAlias = tuple[Grid, Grid, Array]
"""The grid to try next, the best so far, and its error."""


class _Move(NamedTuple):
    """A grid to try: another, with its ends moved inward by these shares of its range."""

    origin: int
    low: float = 0.0
    high: float = 0.0


def expected_errors(element: Element, x: Array, scale: Array, luck: Array | float) -> Array:
    """The squared error of each x on the grid `element * scale`, if noise is added to it first.

    Noise leaves the error of clipping as it is, and takes that of rounding toward its mean,
    step² / 12. `luck` is the share of the difference from the mean that is left: 1 without noise.
    """
    position = x * jnp.where(scale == 0, 0, 1 / scale)
    inside = jnp.clip(position, element.min, element.max)
    origin, step = element.spacing(inside)
    steps = (inside - origin) / step
    rounding = luck * jnp.square(steps - jnp.round(steps)) + (1 - luck) / 12
    return jnp.square(x - inside * scale) + jnp.square(step * scale) * rounding


class Search:
    """The blocks of one array, and what an error costs in each of their elements.

    Without `has_offset`, both signs of a scale are tried, since a grid may be lopsided.
    """

    def __init__(
        self,
        x: Array,
        element: Element,
        blocks: Blocks,
        cost: Array | float,
        luck: Array | float,
        has_offset: bool = False,
    ) -> None:
        self.element, self.has_offset = element, has_offset
        self.values = blocks.stacked(x)
        # Stacking pads a short block with zeros, which must cost nothing.
        self.cost = blocks.stacked(jnp.broadcast_to(jnp.float32(cost), x.shape))
        self.luck = blocks.stacked(jnp.broadcast_to(luck, x.shape)) if jnp.ndim(luck) else luck

    def by_extreme(self, extreme: Array) -> Grid:
        """Two grids a block, which end at its signed extreme: at the lowest element, or the top."""
        scale = jnp.stack([extreme * (1 / self.element.min), extreme * (1 / self.element.max)])
        return Grid(scale, jnp.zeros_like(scale))

    def by_range(self, lowest: Array, highest: Array) -> Grid:
        """One grid a block, for elements that count from zero."""
        return Grid((highest - lowest)[None] * (1 / self.element.max), lowest[None])

    def ranges(self, plain: Grid) -> tuple[Grid, Grid]:
        """The first stage: the best range from each of the `plain` grids, and the best of all."""
        moves = [_Move(_FROM_PLAIN)]
        for share in (0.3, 0.15, -0.15, 0.07, -0.07, 0.03, -0.03, 0.015, -0.015):
            if not self.has_offset:
                moves.append(_Move(_FROM_BEST, high=share))
            elif share > -0.1:
                moves += [_Move(_FROM_BEST, low=0.7 * share), _Move(_FROM_BEST, high=0.7 * share)]
        grids, errors = self._tried(moves, plain, plain, lambda grid: grid, 0.0)
        return grids, _least(grids, errors)

    def best(self, plain: Grid, centre: Grid, storable: Callable[[Grid], Grid]) -> Grid:
        """The second stage: the best grid near `centre`, or `plain`, once made `storable`."""
        moves = [_Move(_FROM_PLAIN), _Move(_FROM_CENTRE)]
        step = 1 / (2**self.element.bits - 1)
        if self.has_offset:
            ends = itertools.product(step * np.array([-0.5, -0.25, 0, 0.25, 0.5]), repeat=2)
            moves += [_Move(_FROM_CENTRE, low, high) for low, high in ends if low or high]
            for size in (0.15 * step, 0.07 * step):
                ends = itertools.product((-size, 0, size), repeat=2)
                moves += [_Move(_FROM_BEST, low, high) for low, high in ends if low or high]
        else:
            # Half of the steps lie on each side of zero.
            moves += [_Move(_FROM_CENTRE, high=2 * step * n / 5) for n in range(-7, 5) if n]
            moves += [_Move(_FROM_BEST, high=2 * step * n) for n in (0.1, -0.1, 0.04, -0.04)]
        return _least(*self._tried(moves, plain, centre, storable, self.luck))

    def _tried(
        self,
        moves: list[_Move],
        plain: Grid,
        centre: Grid,
        storable: Callable[[Grid], Grid],
        luck: Array | float,
    ) -> tuple[Grid, Array]:
        """The best grids that the moves reach, and their errors. The first move is `plain`."""

        def one_move(state: _State, move: _Move) -> tuple[_State, None]:
            trial, best, least = state
            errors = self._errors(trial, luck)
            is_better = errors < least
            best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), trial, best)
            origin = jax.tree.map(lambda *x: lax.select_n(move.origin, *x), plain, centre, best)
            # Made a step ahead, or XLA would work a block's grid out again for each element.
            trial = storable(self._moved(origin, move))
            return (trial, best, jnp.where(is_better, errors, least)), None

        origins, lows, highs = zip(*moves[1:], moves[0], strict=True)
        following = _Move(np.int32(origins), np.float32(lows), np.float32(highs))  # type: ignore[arg-type]
        first = storable(plain)
        state = first, first, jnp.full_like(first.scale, jnp.inf)
        (_, best, least), _ = lax.scan(one_move, state, following)
        return best, least

    def _moved(self, grid: Grid, move: _Move) -> Grid:
        scale = grid.scale * (1 - move.low - move.high)
        if not self.has_offset:
            return grid._replace(scale=scale)
        return Grid(scale, grid.offset + move.low * self.element.max * grid.scale)

    def _errors(self, grid: Grid, luck: Array | float) -> Array:
        """The cost of each block on each of its grids."""

        def flat(x: Array) -> Array:
            """With all blocks along one axis, so that each lane of a vector takes one."""
            return x.reshape(len(x), self.values[0].size)

        scale, offset = map(flat, grid)
        lucks = flat(jnp.asarray(luck)) if jnp.ndim(luck) else jnp.full(len(self.values), luck)

        def add_one(total: Array, entry: tuple[Array, Array, Array]) -> tuple[Array, None]:
            value, cost, luck = entry
            x = value - offset if self.has_offset else value
            return total + cost * expected_errors(self.element, x, scale, luck), None

        # A loop is several times as fast as a reduction on a CPU, and fixes the order of the sum.
        entries = flat(self.values), flat(self.cost), lucks
        total, _ = lax.scan(add_one, jnp.zeros_like(scale), entries)
        return total.reshape(grid.scale.shape)


def recentred(grid: Grid, scale: Array, element: Element) -> Array:
    """The offset that keeps the middle of a grid in place, once its scale is rounded to `scale`."""
    return grid.offset + (grid.scale - scale) * (element.max / 2)


def _least(grids: Grid, errors: Array) -> Grid:
    """For each block, the better of its one or two grids. The first wins a tie."""
    takes_last = errors[-1] < errors[0]
    return Grid(*(jnp.where(takes_last, part[-1], part[0]) for part in grids))
