"""The formats that a budget chooses, given what each would cost."""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from roundel.budget import display
from roundel.budget.files import save_rules
from roundel.budget.knapsack import Item, cheapest, frontier
from roundel.budget.limits import Limit, size_name
from roundel.budget.menu import Menu, Option

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False)
class Allocation:
    """The format of each weight, under a budget. Print it for a table.

    Attributes:
      menu: the formats that each weight may take, and its bytes in each.
      costs: by weight and format, the estimated rise of the loss once that weight is solved.
      limit: the budget.
    """

    menu: Menu
    costs: Mapping[str, Mapping[Option, float]]
    limit: Limit

    @functools.cached_property
    def formats(self) -> dict[str, Option]:
        """The choice with the least sum of costs among those that fit."""
        menu, chosen = self.menu, dict[str, Option]()
        indices = cheapest(self._items(), menu.room(self.limit))
        for group, index in zip(menu.groups, indices, strict=True):
            chosen |= dict.fromkeys(group, list(menu.nbytes[group[0]])[index])
        return {name: chosen[name] for name in menu.nbytes}

    @property
    def rules(self) -> list[tuple[str, Option]]:
        """The choice, for `learn_rounding` or `learn_blocks`."""
        # A pattern also matches the paths below its own, so the longer names come first.
        names = sorted(self.formats, key=lambda name: -len(name.replace(".", "/").split("/")))
        return [*((f"/{name}", self.formats[name]) for name in names), ("*", None)]

    @property
    def nbytes(self) -> int:
        """The size of the whole model."""
        return self.menu.bytes_of(self.formats) + self.menu.other_bytes

    @property
    def bits(self) -> float:
        """The mean width of the weights in `formats`, with their scales."""
        return 8 * self.menu.bytes_of(self.formats) / self.menu.count

    @property
    def cost(self) -> float:
        """The estimated rise of the loss."""
        return sum(self.costs[name][format] for name, format in self.formats.items())

    @property
    def summary(self) -> str:
        """The formats, the mean width and the size, in one line."""
        counts = Counter(map(display.option_name, self.formats.values())).most_common()
        formats = ", ".join(f"{count} in {name}" for name, count in counts)
        return f"{formats}: {self.bits:.2f} bits a weight, and {size_name(self.nbytes)} in all"

    def with_budget(
        self, *, size: int | str | None = None, bits: float | None = None
    ) -> "Allocation":
        """The same measurements, for another budget.

        Args:
          size: as for `choose_formats`.
          bits: as for `choose_formats`.
        """
        limit = Limit.of(size, bits)
        self.menu.room(limit)
        return dataclasses.replace(self, limit=limit)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `rules` to a file, for `load_rules`.

        Args:
          path: a name that ends in `.json`.
        """
        save_rules(path, dict(self.rules))

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A map of each weight's bits, beside the estimated cost at every other size.

        Args:
          path: an image file to save it to.
        """
        menu = self.menu
        bits = {n: 8 * menu.nbytes[n][x] / menu.counts[n] for n, x in self.formats.items()}
        sizes, costs = frontier(self._items())
        curve = Item(sizes + menu.other_bytes, costs)
        figure = display.figure(self.formats, bits, curve, (self.nbytes, self.cost))
        if path is not None:
            figure.savefig(path, dpi=110)
        return figure

    def _items(self) -> list[Item]:
        items = []
        for group in self.menu.groups:
            sizes = self.menu.group_bytes(group)
            costs = [sum(self.costs[name][option] for name in group) for option in sizes]
            items.append(Item(np.array(list(sizes.values()), np.int64), np.array(costs, float)))
        return items

    def __repr__(self) -> str:
        table = display.format_table(self.formats)
        return f"{table}\n\n{self.summary}, at an estimated cost of {self.cost:.3g}"
