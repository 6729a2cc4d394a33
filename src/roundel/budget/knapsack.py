"""The multiple-choice knapsack: one option for each item, at the least cost that fits.

Items are decided one at a time, and every partial choice that could still win is kept. Two kinds
cannot: one that is both larger and costlier than another, and one that loses even if the
remaining items may mix their options in fractions, which is the linear relaxation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MOST_PARTIAL_CHOICES = 20_000
"""Beyond this, only the most promising go on, and the result may miss the best by a trifle."""


class Item(NamedTuple):
    """The integer size and the finite cost of each option."""

    sizes: np.ndarray
    costs: np.ndarray


def cheapest(items: Sequence[Item], capacity: int) -> list[int]:
    """The index of each item's option. The smallest options must fit together.

    >>> first = Item(np.array([1, 3]), np.array([9.0, 1.0]))
    >>> second = Item(np.array([1, 2]), np.array([7.0, 2.0]))
    >>> cheapest([first, second], 4), cheapest([first, second], 3)
    ([1, 0], [0, 1])
    """
    # With the large items decided first, the relaxation of the rest is close to the truth.
    order = sorted(range(len(items)), key=lambda index: -np.ptp(items[index].sizes))
    hulls = [_lower_hull(items[index]) for index in order]
    sizes, costs, trail = np.zeros(1, np.int64), np.zeros(1), []
    for done, index in enumerate(order, 1):
        sizes = np.add.outer(sizes, items[index].sizes).ravel()
        costs = np.add.outer(costs, items[index].costs).ravel()
        kept = _promising(Item(sizes, costs), _joined(hulls[done:]), capacity)
        sizes, costs = sizes[kept], costs[kept]
        trail.append(kept)

    chosen, partial = [0] * len(items), int(np.argmin(costs))
    for index, kept in zip(reversed(order), reversed(trail), strict=True):
        partial, chosen[index] = divmod(int(kept[partial]), len(items[index].sizes))
    return chosen


def frontier(items: Sequence[Item]) -> Item:
    """Totals that no choice beats at their size, from the smallest choice to the cheapest."""
    return _joined([_lower_hull(item) for item in items])


def _promising(partial: Item, rest: Item, capacity: int) -> np.ndarray:
    """The indices of the partial choices that may lead to the best, given the rest's frontier."""
    kept = _undominated(partial)
    kept = kept[partial.sizes[kept] + rest.sizes[0] <= capacity]
    room, costs = capacity - partial.sizes[kept], partial.costs[kept]
    # Each point of the frontier is a real choice, and nothing lies below the lines between them.
    reached = costs + rest.costs[np.searchsorted(rest.sizes, room, "right") - 1]
    bound = np.minimum(costs + np.interp(room, rest.sizes, rest.costs), reached)
    best_first = np.argsort(bound, kind="stable")[:_MOST_PARTIAL_CHOICES]
    return kept[best_first[bound[best_first] <= reached.min()]]


def _undominated(item: Item) -> np.ndarray:
    """The indices of the options that cost less than all smaller ones, in order of size."""
    order = np.lexsort((item.costs, item.sizes))
    least_so_far = np.minimum.accumulate(item.costs[order])
    return order[np.diff(least_so_far, prepend=np.inf) < 0]


def _lower_hull(item: Item) -> Item:
    """The options along which each further unit of size saves less than the one before."""

    def slope(first: int, second: int) -> float:
        return (item.costs[second] - item.costs[first]) / (item.sizes[second] - item.sizes[first])

    hull: list[int] = []
    for index in _undominated(item):
        while len(hull) > 1 and slope(hull[-2], hull[-1]) >= slope(hull[-1], index):
            hull.pop()
        hull.append(index)
    return Item(item.sizes[hull], item.costs[hull])


def _joined(hulls: Sequence[Item]) -> Item:
    """The hull of all items together: their steps, the steepest first."""
    growth = np.concatenate([np.zeros(0, np.int64), *(np.diff(hull.sizes) for hull in hulls)])
    savings = np.concatenate([np.zeros(0), *(-np.diff(hull.costs) for hull in hulls)])
    order = np.argsort(-savings / growth, kind="stable")
    smallest, lowest = sum(h.sizes[0] for h in hulls), sum(h.costs[-1] for h in hulls)
    # Costs are summed from the cheap end, where a large first cost cannot drown the small ones.
    costs = np.cumsum([lowest, *savings[order][::-1]])[::-1]
    return Item(np.cumsum([smallest, *growth[order]], dtype=np.int64), costs)
