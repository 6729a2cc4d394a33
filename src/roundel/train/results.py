"""A comparison's results as JSON and as plots."""

import io
import json
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import jax
import numpy as np

from roundel.arrays.files import write_whole
from roundel.runs.files import require_own
from roundel.train.experiment import Experiment
from roundel.train.layout import Layout
from roundel.train.loop import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VERSION = 1
JSON_NAME, PLOT_NAME = "results.json", "curves.png"
_SOFTWARE = "roundel train"
# The first release's plot has no mark of its own: only matplotlib's, and its size in pixels.
_UNMARKED_PLOT = (b"Software\0Matplotlib", b"IHDR" + struct.pack(">II", 1210, 495))


def layers_name(arm: str) -> str:
    return f"layers-{quote(arm, safe='+')}.png"


def require_free(folder: Path, watched_arms: Sequence[str] = ()) -> None:
    """Refuse other programs' files where the results go. An earlier run's may be replaced."""

    def is_plot(path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(256)
        is_unmarked = all(sign in start for sign in _UNMARKED_PLOT)
        is_unmarked &= path.name == PLOT_NAME
        is_marked = f"Software\0{_SOFTWARE}".encode() in start
        return is_marked or (is_unmarked and (folder / JSON_NAME).exists())

    require_own(folder / JSON_NAME, _is_results)
    for name in PLOT_NAME, *map(layers_name, watched_arms):
        require_own(folder / name, is_plot)


def write_json(
    path: Path, experiment: Experiment, histories: Sequence[History], layout: Layout | None = None
) -> None:
    """Strict JSON: a loss that is not finite is null."""
    layout = layout or Layout.of(None, experiment.batch_size)
    runs = [
        {
            "format": history.name,
            "diverged": history.diverged_at is not None,
            "diverged_site": history.culprit and history.culprit[0],
            "steps": history.steps,
            "validation_loss": history.validation_loss,
            "seconds_per_step": history.seconds_per_step,
            "state_bytes_per_weight": history.state_bytes_per_weight,
            "validation_curve": [[step, _finite(loss)] for step, loss in history.validation],
            "train_losses": [_finite(round(loss, 5)) for loss in history.train_losses],
        }
        for history in histories
    ]
    content = {
        "version": VERSION,
        "device": jax.devices()[0].device_kind,
        "devices": layout.mesh.size,
        "processes": jax.process_count(),
        "parallel": layout.parallel,
        "settings": experiment.describe(),
        "runs": runs,
    }
    write_whole(path, json.dumps(content, indent=1, allow_nan=False).encode())


def write_plot(path: Path, histories: Sequence[History]) -> None:
    """Training loss and validation loss against steps, one colour an arm."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure  # Slow to import, and needs no screen.

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    training, validation = figure.subplots(1, 2)
    for index, history in enumerate(histories):
        style: dict[str, Any] = {
            "color": colormaps["tab10"]((index - 1) % 10) if index else "black",
            "linestyle": "--" if index > 10 else "-",
            "linewidth": 1.2,
        }
        window = max(1, history.steps // 40)
        smooth = np.convolve(history.train_losses, np.ones(window) / window, "valid")
        label = history.name + (" (diverged)" if history.diverged_at else "")
        training.plot(np.arange(window, history.steps + 1), smooth, label=label, **style)
        validation.plot(*np.reshape(history.validation, (-1, 2)).T, marker=".", **style)
    # One arm that blows up must not flatten the others.
    ceiling = 1.1 * histories[0].train_losses[0]
    for axes, title in (training, "training (moving average)"), (validation, "validation"):
        axes.set(title=title, xlabel="step", ylabel="loss, nats a byte")
        axes.grid(alpha=0.3)
        if any(history.validation_loss for history in histories) and axes.get_ylim()[1] > ceiling:
            axes.set_ylim(0, ceiling)
    figure.legend(loc="outside right upper", frameon=False)
    _save(path, figure)


def write_layers(folder: Path, histories: Sequence[History]) -> list[Path]:
    """A plot of layers against steps for each arm that has statistics."""
    watched = {folder / layers_name(each.name): each for each in histories if each.layers.steps}
    for path, history in watched.items():
        _save(path, history.layers.figure(history.name))
    return list(watched)


def _save(path: Path, figure: "Figure") -> None:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110, metadata={"Software": _SOFTWARE})
    write_whole(path, image.getvalue())


def _is_results(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    return start.startswith(b'{\n "version": ') and b' "settings": {\n  "text_sha256": ' in start


def _finite(loss: float) -> float | None:
    return loss if math.isfinite(loss) else None
