"""Statistics as maps of layers against steps."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from roundel.rewrite.statistics import StepStatistics

if TYPE_CHECKING:
    from matplotlib.figure import Figure, FigureBase

_PASSES = ("forward", "input gradient", "weight gradient")
_MOST_LABELS = 80


class Maps(NamedTuple):
    """One figure over a run: the worst of each pass's arrays, as [step, layer, pass]."""

    figure: str
    values: np.ndarray
    steps: Sequence[int]
    layers: Sequence[str]


def plot_statistics(
    history: StepStatistics | Iterable[StepStatistics] | Mapping[int, StepStatistics],
    path: str | os.PathLike[str] | None = None,
    *,
    figures: Sequence[str] = ("snr_db", "amax"),
) -> "Figure":
    """Layers against steps, in a panel for each pass and figure, and saved to `path` if given.

    Args:
      history: what `watch_matmuls` gave: in a list, in a dict by step, or stacked by a `scan`.
      path: an image file.
      figures: any of amax, rms, snr_db, bias, slope, saturated and flushed. A cell shows the worst
        of the pass's arrays. It is red where a value was not finite, and grey where nothing was
        measured or rounding changed nothing.
    """
    from matplotlib.figure import Figure  # Slow to import, and seldom needed.

    listed = history.steps() if isinstance(history, StepStatistics) else history
    by_step = dict(sorted(listed.items()) if isinstance(listed, Mapping) else enumerate(listed))
    names = [figures] if isinstance(figures, str) else list(figures)
    if not by_step or not names:
        raise ValueError("There is nothing to plot. Give at least one step and one figure.")
    if not all(isinstance(each, StepStatistics) for each in by_step.values()):
        raise TypeError("Each step must be what watch_matmuls gave, and not its flat dict.")
    first, *rest = by_step.values()
    if any(each.listings != first.listings for each in rest):
        raise ValueError("The steps have different sites. Plot each model by itself.")
    maps = [
        Maps(name, np.stack([x.by_pass(name) for x in by_step.values()]), [*by_step], first.layers)
        for name in names
    ]
    broken = np.stack([each.broken_passes() for each in by_step.values()])
    figure = Figure(figsize=(12, len(maps) * height_for(first.layers)), layout="constrained")
    for part, each in zip(figure.subfigures(len(maps), squeeze=False).flat, maps, strict=True):
        draw(part, each, broken)
    if path is not None:
        figure.savefig(path, dpi=110)
    return figure


def height_for(layers: Sequence[str]) -> float:
    """In inches, of what `draw` makes."""
    return 1.2 + 0.15 * max(4, min(len(layers), _MOST_LABELS))


def draw(part: "FigureBase", maps: Maps, broken: np.ndarray) -> None:
    """A panel for each pass. `broken` marks the cells that held a value that was not finite."""
    from matplotlib import colormaps, colors, ticker

    is_logarithmic = maps.figure in ("amax", "rms")
    shown = np.ma.masked_invalid(maps.values)
    shown = np.ma.masked_less_equal(shown, 0) if is_logarithmic else shown
    low, high = (shown.min(), shown.max()) if shown.count() else (1, 10)
    norm = (colors.LogNorm if is_logarithmic else colors.Normalize)(low, high)
    if is_logarithmic:  # A layer of zeros is the darkest, and not missing.
        shown[maps.values == 0] = low
    palette = colormaps["viridis"].with_extremes(bad="0.9")
    edges = _edges(np.asarray(maps.steps, float)), np.arange(len(maps.layers) + 1) - 0.5
    axes = part.subplots(1, len(_PASSES), sharey=True)
    for stage, (axis, title) in enumerate(zip(axes, _PASSES, strict=True)):
        image = axis.pcolormesh(*edges, shown[..., stage].T, cmap=palette, norm=norm)
        faults = np.ma.masked_equal(broken[..., stage].T.astype(int), 0)
        axis.pcolormesh(*edges, faults, cmap=colors.ListedColormap(["red"]))
        axis.set_title(title, fontsize=10)
        axis.set_xlabel("step")
        axis.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    rows = range(0, len(maps.layers), -(-len(maps.layers) // _MOST_LABELS))
    axes[0].set_yticks(rows, [maps.layers[row] for row in rows], fontsize=8)
    axes[0].invert_yaxis()
    part.colorbar(image, ax=axes, label=maps.figure, pad=0.01)


def _edges(steps: np.ndarray) -> np.ndarray:
    """Each cell reaches halfway to its neighbours, and as far again beyond the ends."""
    if len(steps) == 1:
        return steps + np.array([-0.5, 0.5])
    gaps = np.diff(steps)
    return np.array([steps[0] - gaps[0] / 2, *(steps[:-1] + gaps / 2), steps[-1] + gaps[-1] / 2])
