"""Statistics as maps of layers against steps."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from roundel.rewrite.statistics import StepStatistics

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PASSES = ("forward", "input gradient", "weight gradient")
_MOST_LABELS = 80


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
    maps = {name: np.stack([each.by_pass(name) for each in by_step.values()]) for name in names}
    broken = np.stack([each.broken_passes() for each in by_step.values()])
    figure = of_maps(maps, broken, list(by_step), first.layers)
    if path is not None:
        figure.savefig(path, dpi=110)
    return figure


def of_maps(
    maps: Mapping[str, np.ndarray], broken: np.ndarray, steps: Sequence[int], layers: Sequence[str]
) -> "Figure":
    """The plot, from each figure's values as [step, layer, pass], and where any was not finite."""
    from matplotlib.figure import Figure  # Slow to import, and seldom needed.

    inches = 1.2 + 0.15 * max(4, min(len(layers), _MOST_LABELS))
    figure = Figure(figsize=(12, len(maps) * inches), layout="constrained")
    grid = figure.subplots(len(maps), len(_PASSES), sharex=True, sharey=True, squeeze=False)
    edges = _edges(np.asarray(steps, float)), np.arange(len(layers) + 1) - 0.5
    for axes, (name, values) in zip(grid, maps.items(), strict=True):
        _draw(figure, axes, name, values, broken, edges)
    for top, bottom, title in zip(grid[0], grid[-1], _PASSES, strict=True):
        top.set_title(title, fontsize=10)
        bottom.set_xlabel("step")
    rows = range(0, len(layers), -(-len(layers) // _MOST_LABELS))
    grid[0, 0].set_yticks(rows, [layers[row] for row in rows])
    grid[0, 0].invert_yaxis()
    grid[0, 0].locator_params("x", nbins=5, integer=True)
    return figure


def _draw(
    figure: "Figure",
    axes: Sequence["Axes"],
    name: str,
    values: np.ndarray,
    broken: np.ndarray,
    edges: tuple[np.ndarray, np.ndarray],
) -> None:
    """One figure's panels, with a colour scale that they share."""
    from matplotlib import colormaps, colors

    is_logarithmic = name in ("amax", "rms")
    shown = np.ma.masked_invalid(values)
    shown = np.ma.masked_less_equal(shown, 0) if is_logarithmic else shown
    low, high = (float(shown.min()), float(shown.max())) if shown.count() else (1, 10)
    if is_logarithmic:
        low = min(low, high / 2)
        shown[values == 0] = low  # A layer of zeros is the darkest, and not missing.
    norm = (colors.LogNorm if is_logarithmic else colors.Normalize)(low, high)
    palette = colormaps["viridis"].with_extremes(bad="0.9")
    for stage, axis in enumerate(axes):
        image = axis.pcolormesh(*edges, shown[..., stage].T.astype(float), cmap=palette, norm=norm)
        faults = np.ma.masked_equal(broken[..., stage].T.astype(int), 0)
        axis.pcolormesh(*edges, faults, cmap=colors.ListedColormap(["red"]))
        axis.tick_params(labelsize=8)
    figure.colorbar(image, ax=axes, label=name, pad=0.01)


def _edges(steps: np.ndarray) -> np.ndarray:
    """Each cell reaches halfway to its neighbours, and as far again beyond the ends."""
    if len(steps) == 1:
        return steps + np.array([-0.5, 0.5])
    gaps = np.diff(steps)
    return np.array([steps[0] - gaps[0] / 2, *(steps[:-1] + gaps / 2), steps[-1] + gaps[-1] / 2])
