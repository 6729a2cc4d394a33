"""A report's rows as tables and as a plot."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from roundel.rewrite.measuring import Statistics
from roundel.rewrite.statistics import RESULTS
from roundel.rewrite.tables import decibels, percent, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from roundel.rewrite.report import Row

_SIGNS = {"dot_general": "@", "ragged_dot_general": "@", "conv_general_dilated": "*"}
_TITLES = dict(zip(RESULTS, ("output", "input gradient", "weight gradient"), strict=True))


def tables(rows: Sequence["Row"]) -> list[str]:
    """The sites; then, as far as they were measured, each layer's arrays, sums and comparisons."""
    sites = [[row.label, _product(row), row.recipe, f"{row.share:.1%}"] for row in rows]
    layers = _layers(rows)
    operands = [
        [
            row.label * (index == 0),
            name,
            decibels(x.snr_db),
            *map(percent, (x.saturated, x.flushed)),
        ]
        for row in layers
        for index, (name, x) in enumerate(row.statistics.items())
    ]
    sums = [
        [row.label, name, *map(decibels, (x.operands_snr_db, x.sums_snr_db)), percent(x.overflowed)]
        for row in layers
        for name, x in row.statistics.items()
        if x.operands_snr_db is not None and x.sums_snr_db is not None
    ]
    names = list(rows[0].compared) if rows else []
    compared = [
        [row.label, *(decibels(_snr(_result(row.compared[name]))) for name in names)]
        for row in layers
        if names
    ]
    parts = [
        (["site", "product", "recipe", "FLOPs"], sites, 3),
        (["site", "array", "SNR (dB)", "saturated", "flushed"], operands, 2),
        (["site", "result", "operands alone (dB)", "sums alone (dB)", "overflowed"], sums, 2),
        (["SNR of the output (dB)", *names], compared, 1),
    ]
    return [table(header, lines, words) for header, lines, words in parts if lines]


def plot(rows: Sequence["Row"]) -> "Figure":
    """One panel for each pass, with a row for each layer and a column for each recipe."""
    from matplotlib.figure import Figure  # Slow to import, and seldom needed.

    if not any(row.statistics or any(row.compared.values()) for row in rows):
        raise ValueError(
            "Nothing was measured, so there is nothing to plot. Make the report from a batch of "
            "arrays, with a recipe that quantizes some site."
        )
    rows = _layers(rows)
    columns = _columns(rows)
    panels = {
        result: np.array([[_snr(found.get(result)) for found in c] for c in columns.values()]).T
        for result in RESULTS
        if any(result in found for column in columns.values() for found in column)
    }
    finite = np.concatenate([snr[np.isfinite(snr)] for snr in panels.values()])
    limits = (finite.min(), max(finite.max(), finite.min() + 1)) if finite.size else (0, 1)
    labels = [row.label for row in rows]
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


def _layers(rows: Sequence["Row"]) -> list["Row"]:
    return [layer for row in rows for layer in row.layers or [row]]


def _product(row: "Row") -> str:
    input, weight = (f"[{','.join(map(str, shape))}]" for shape in row.shapes[:2])
    sign = "@" if row.kind in RESULTS else _SIGNS.get(row.kind, row.kind)
    shown = input if row.kind == "name" else f"{input} {sign} {weight}"  # A marked value.
    return shown + (f", {row.repeats} times" if row.repeats != 1 else "")


def _result(found: dict[str, Statistics]) -> Statistics | None:
    return next((found[name] for name in RESULTS if name in found), None)


def _snr(found: Statistics | None) -> float:
    return math.nan if found is None else found.snr_db
