"""What goes beside a checkpoint: how it was made, what that cost, and each block's error."""

import contextlib
import csv
import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from roundel.decoding import read_json
from roundel.runs.files import files_in

VERSION = 1
REPORT, TABLE, PLOT = "roundel.json", "roundel-errors.csv", "roundel-errors.png"


class Stopwatch:
    """Seconds by stage."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._started: dict[str, float] = {}

    @contextlib.contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        self._started[stage] = time.perf_counter()
        yield
        self.add({stage: time.perf_counter() - self._started.pop(stage)})

    def add(self, seconds: Mapping[str, float]) -> None:
        for stage, amount in seconds.items():
            self._seconds[stage] += amount

    def read(self) -> dict[str, float]:
        """The seconds so far, with those of a stage that is still running."""
        now = time.perf_counter()
        return {
            stage: round(self._seconds[stage] + now - self._started.get(stage, now), 2)
            for stage in [*self._seconds, *self._started]
        }


def peak_memory_gib() -> float | None:
    """The most that this process has held on the host, where the system tells."""
    if sys.platform == "win32":
        return None
    import resource

    # On Linux, getrusage counts the parent's memory if that was larger.
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return round(int(found[1]) / 2**20, 3)
    unit = 2**30 if sys.platform == "darwin" else 2**20
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit, 3)


def write_report(folder: Path, report: dict[str, Any]) -> dict[str, Any]:
    """Write the report, with a list of the folder's files. Returns what a reader of it gets."""
    text = json.dumps({"version": VERSION, **report, "files": files_in(folder)}, indent=1)
    (folder / REPORT).write_text(text + "\n")
    return json.loads(text)


def read_report(folder: Path) -> dict[str, Any] | None:
    """None if the folder has no report: another file of that name, such as a config, is none."""
    try:
        report = read_json(folder / REPORT)
    except (ValueError, FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    return report if {"model", "model_sha256", "exports"} <= report.keys() else None


def write_errors(folder: Path, errors: Mapping[str, tuple[float, float]], held_out: bool) -> None:
    """A table and a plot of each block's error, beside that of nearest rounding."""
    from matplotlib.figure import Figure  # Slow to import, and needs no screen.
    from matplotlib.ticker import MaxNLocator

    with (folder / TABLE).open("w", newline="") as file:
        rows = [(name, *(f"{x:.6g}" for x in pair)) for name, pair in errors.items()]
        csv.writer(file).writerows([("block", "error", "nearest_error"), *rows])
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    places = [int(name.rpartition(".")[2]) for name in errors]
    ours, nearest = zip(*errors.values(), strict=True)
    axes.plot(places, nearest, "o--", color="gray", label="nearest rounding")
    axes.plot(places, ours, "o-", label="this checkpoint")
    text = "held-out" if held_out else "calibration"
    axes.set(xlabel="block", ylabel=f"relative squared error on {text} text")
    if min(*ours, *nearest) > 0:
        axes.set_yscale("log")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(folder / PLOT, dpi=110)
