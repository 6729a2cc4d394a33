"""A report's rows as tables and as a plot."""

import collections
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from roundel.rewrite.measuring import RESULTS, Statistics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from roundel.rewrite.report import Row

_SIGNS = {"dot_general": "@", "conv_general_dilated": "*"}
_TITLES = dict(zip(RESULTS, ("output", "input gradient", "weight gradient"), strict=True))


def tables(rows: Sequence["Row"]) -> list[str]:
    """The sites; then, as far as they were measured, their operands and the other recipes."""
    labelled = list(zip(_labels(rows), rows, strict=True))
    sites = [[label, _product(row), row.recipe, f"{row.share:.1%}"] for label, row in labelled]
    operands = [
        [label if index == 0 else "", name, _decibels(found), *_shares(found)]
        for label, row in labelled
        for index, (name, found) in enumerate(row.statistics.items())
    ]
    names = list(rows[0].compared) if rows else []
    compared = [
        [label, *(_decibels(_result(row.compared[name])) for name in names)]
        for label, row in labelled
        if names
    ]
    parts = [
        (["site", "product", "recipe", "FLOPs"], sites, 3),
        (["site", "array", "SNR (dB)", "saturated", "flushed"], operands, 2),
        (["SNR of the output (dB)", *names], compared, 1),
    ]
    return [_table(header, lines, words) for header, lines, words in parts if lines]


def plot(rows: Sequence["Row"]) -> "Figure":
    """One panel for each pass, with a row for each site and a column for each recipe."""
    from matplotlib.figure import Figure  # Slow to import, and seldom needed.

    if not any(row.statistics or any(row.compared.values()) for row in rows):
        raise ValueError(
            "Nothing was measured, so there is nothing to plot. Make the report from a batch of "
            "arrays, with a recipe that quantizes some site."
        )
    columns = _columns(rows)
    panels = {
        result: np.array([[_snr(found.get(result)) for found in c] for c in columns.values()]).T
        for result in RESULTS
        if any(result in found for column in columns.values() for found in column)
    }
    finite = np.concatenate([snr[np.isfinite(snr)] for snr in panels.values()])
    limits = (finite.min(), max(finite.max(), finite.min() + 1)) if finite.size else (0, 1)
    labels = _labels(rows)
    width = 0.075 * max(map(len, labels)) + len(panels) * max(0.5 * len(columns), 1.4) + 1.5
    figure = Figure(figsize=(width, max(0.28 * len(rows), 1.2) + 1.4), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axis, (result, snr) in zip(axes, panels.items(), strict=True):
        image = _panel(axis, snr, *limits)
        axis.set_title(_TITLES[result], fontsize=10)
        axis.set_xticks(range(len(columns)), columns, rotation=45, ha="right", fontsize=9)
    axes[0].set_yticks(range(len(rows)), labels, fontsize=9)
    figure.colorbar(image, ax=axes, label="signal-to-noise ratio (dB)", aspect=30)
    return figure


def _panel(axis: Any, snr: np.ndarray, low: float, high: float) -> Any:
    shades = np.clip(snr, low, high)
    image = axis.imshow(shades, cmap="viridis", vmin=low, vmax=high, aspect="auto")
    for (row, column), value in np.ndenumerate(snr):
        text = "–" if math.isnan(value) else "exact" if value == math.inf else f"{value:.0f}"
        colour = "white" if value < (low + high) / 2 else "black"
        axis.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    axis.tick_params(length=0)
    return image


def _columns(rows: Sequence["Row"]) -> dict[str, list[dict[str, Statistics]]]:
    """The rules' own column comes first, unless it repeats one of those compared."""
    columns = {name: [row.compared[name] for row in rows] for name in rows[0].compared}
    own = {row.recipe for row in rows if row.statistics}
    name = next(iter(own)) if len(own) == 1 else "rules"
    return columns if not own or name in columns else {name: [r.statistics for r in rows]} | columns


def _labels(rows: Sequence["Row"]) -> list[str]:
    """Paths, numbered where several sites have the same one."""
    paths = [row.path + (f" ({row.kind})" if row.kind in RESULTS else "") for row in rows]
    totals, seen = collections.Counter(paths), collections.Counter[str]()
    labels = []
    for path in paths:
        seen[path] += 1
        labels.append(path if totals[path] == 1 else f"{path} #{seen[path]}")
    return labels


def _product(row: "Row") -> str:
    input, weight = (f"[{','.join(map(str, shape))}]" for shape in row.shapes[:2])
    sign = "@" if row.kind in RESULTS else _SIGNS.get(row.kind, row.kind)
    return f"{input} {sign} {weight}" + (f", {row.repeats} times" if row.repeats != 1 else "")


def _result(found: dict[str, Statistics]) -> Statistics | None:
    return next((found[name] for name in RESULTS if name in found), None)


def _snr(found: Statistics | None) -> float:
    return math.nan if found is None else found.snr_db


def _decibels(found: Statistics | None) -> str:
    if found is None:
        return "-"
    return "exact" if found.snr_db == math.inf else f"{found.snr_db:.1f}"


def _shares(found: Statistics) -> list[str]:
    def percent(share: float) -> str:
        return "<0.01%" if 0 < share < 1e-4 else f"{share:.2%}"

    return ["" if share is None else percent(share) for share in (found.saturated, found.flushed)]


def _table(header: list[str], lines: list[list[str]], words: int) -> str:
    """The first `words` columns are set to the left, and the numbers to the right."""
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]

    def set_out(cells: list[str]) -> str:
        padded = [
            cell.ljust(width) if index < words else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
        ]
        return "  ".join(padded).rstrip()

    top = set_out(header)
    return "\n".join([top, "-" * len(top), *map(set_out, lines)])
