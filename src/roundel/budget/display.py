"""A choice of formats as a table and as a figure, with a row for each block."""

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np

from roundel.budget.knapsack import Item
from roundel.rewrite.tables import table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NUMBERED = re.compile(r"(.*?\d+(?:[./]\d+)*)[./](.+?)(?:[./](?:weight|kernel))?")
_MOST_COLUMNS = 16


def option_name(option: object) -> str:
    return "float" if option is None else str(option)


def format_table(formats: Mapping[str, object]) -> str:
    """Each weight's format. Those outside the numbered blocks get a line each.

    >>> print(format_table({"h.0.up": "q4_k", "h.0.down": "q6_k", "h.1.up": "q2_k", "out": None}))
    block  up    down
    -----------------
    h.0    q4_k  q6_k
    h.1    q2_k
    out: float
    """
    names = {name: option_name(format) for name, format in formats.items()}
    rows, columns, others = _layout(names)
    lines = [
        [row, *(names[own[c]] if c in own else "" for c in columns)] for row, own in rows.items()
    ]
    grid = [table(["block", *columns], lines, 1 + len(columns))] if rows else []
    return "\n".join([*grid, *(f"{name}: {names[name]}" for name in others)])


def figure(
    formats: Mapping[str, object],
    bits: Mapping[str, float],
    frontier: Item,
    chosen: tuple[int, float],
) -> "Figure":
    """The map of formats, and where the chosen size and cost lie among the best ones."""
    from matplotlib.figure import Figure  # Slow to import, and needs no screen.

    rows, columns, others = _layout(formats)
    columns = columns or [""]
    cells = {row: [own.get(column) for column in columns] for row, own in rows.items()}
    cells |= {name: [name] * len(columns) for name in others}
    widths = 1.1 * len(columns) + 1, 4
    size = sum(widths) + 3, min(max(4, 1.5 + 0.22 * len(cells)), 100)
    result = Figure(figsize=size, layout="constrained")
    left, right = result.subplots(1, 2, width_ratios=widths)

    values = [[bits[name] if name else np.nan for name in line] for line in cells.values()]
    # A weight that stays in float would take up most of the colours.
    widest = max((bits[name] for name in formats if formats[name] is not None), default=None)
    image = left.imshow(values, aspect="auto", cmap="Wistia", vmax=widest)
    result.colorbar(image, ax=left, label="bits a weight")
    for y, line in enumerate(cells.values()):
        for name in filter(None, dict.fromkeys(line)):
            x = line.index(name) + (line.count(name) - 1) / 2
            left.text(x, y, option_name(formats[name]), ha="center", va="center", fontsize=7)
    left.set_xticks(range(len(columns)), columns, rotation=30, ha="right", fontsize=8)
    left.set_yticks(range(len(cells)), list(cells), fontsize=8)
    _draw_frontier(right, frontier, chosen)
    return result


def _draw_frontier(axes: "Axes", frontier: Item, chosen: tuple[int, float]) -> None:
    # On the way to float the cost falls to zero, which no logarithmic axis reaches.
    shown = frontier.costs >= chosen[1] / 30
    axes.plot(frontier.sizes[shown] / 1e6, frontier.costs[shown], color="gray", label="the best")
    axes.plot(chosen[0] / 1e6, chosen[1], "o", label="this choice")
    axes.set(xlabel="size in MB", ylabel="estimated cost")
    if chosen[1] > 0:
        axes.set_yscale("log")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)


def _layout(names: Collection[str]) -> tuple[dict[str, dict[str, str]], list[str], list[str]]:
    """The names by block and column, the columns, and the names that are in no block."""
    rows: dict[str, dict[str, str]] = {}
    for name in names:
        if found := _NUMBERED.fullmatch(name):
            rows.setdefault(found[1], {}).setdefault(found[2], name)
    columns = list(dict.fromkeys(column for own in rows.values() for column in own))
    if len(columns) > _MOST_COLUMNS:
        return {}, [], list(names)
    placed = {name for own in rows.values() for name in own.values()}
    return rows, columns, [name for name in names if name not in placed]
