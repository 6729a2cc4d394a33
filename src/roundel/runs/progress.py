"""One progress bar, or a line now and then where the output is not a terminal."""

import bisect
import math
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self

from rich import progress
from rich.console import Console

from roundel.export.layers import WARNING

_SECONDS_BETWEEN_LINES = 30
_SECONDS_OF_COMPILING = 120


class TimeLeft:
    """An estimate from the later half of the work so far, which leaves compiling behind."""

    def __init__(self) -> None:
        self.amounts: list[float] = []
        self.times: list[float] = []

    def __call__(self, now: float, done: float, total: float) -> float | None:
        """The seconds left, or None while too little is done to tell."""
        if self.amounts and done < self.amounts[-1]:  # Another stage has begun.
            self.amounts, self.times = [], []
        self.amounts.append(done)
        self.times.append(now)
        first, halfway = (bisect.bisect_right(self.amounts, x) for x in (0, done / 2))
        since = max(first, halfway - 1)
        measured = done - self.amounts[since] if done else 0
        is_early = done < total / 10 and now - self.times[0] < _SECONDS_OF_COMPILING
        if is_early or measured <= total / 200:
            return None
        return max(total - done, 0) * (now - self.times[since]) / measured


class Progress:
    """Call it with a label, the work done and the whole work. It writes to standard error."""

    def __init__(self, quiet: bool = False, clock: Callable[[], float] = time.monotonic) -> None:
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
        self.is_quiet = quiet
        self.notes: list[str] = []
        self._clock, self._time_left, self._last_line = clock, TimeLeft(), -math.inf
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[left]}"),
            console=self.console,
            refresh_per_second=2,
            transient=True,
            disable=quiet or not self.console.is_interactive,
        )
        self._task = self._bar.add_task("", total=None, left="")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def __call__(self, label: str, done: float, total: float) -> None:
        now, share = self._clock(), min(done / total, 1) if total else 0
        seconds = self._time_left(now, done, total)
        left = "" if seconds is None else f"{timedelta(seconds=round(seconds))} left"
        # A task that reaches its total would stop its clock, though another stage follows.
        self._bar.update(self._task, description=label, completed=share, total=1 + 1e-9, left=left)
        self._bar.start()  # No sooner, since downloads draw bars of their own.
        if self._bar.disable and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            self.console.print(f"{label}: {share:.0%}{left and ', '}{left}", soft_wrap=True)

    def step(self, label: str) -> None:
        """Name a step whose length is not known."""
        self._bar.update(self._task, description=label, left="")
        if not self._bar.live.is_started:
            self.console.print(label, soft_wrap=True)

    def say(self, text: str) -> None:
        """Tell the user what must stay out of the report, such as the words of their text."""
        self.console.print(text, soft_wrap=True, emoji=False)

    def note(self, text: str) -> None:
        """Tell the user now, and only once. In a quiet run, a warning goes to Python's."""
        if text in self.notes:
            return
        self.notes.append(text)
        self.console.print(text, soft_wrap=True)
        if self.is_quiet and text.startswith(WARNING):
            warnings.warn(text.removeprefix(WARNING), stacklevel=2)
