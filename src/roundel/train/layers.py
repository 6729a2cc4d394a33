"""What a run keeps of its steps' statistics: enough for a plot, and to say where it diverged."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np

from roundel.rewrite import plots
from roundel.rewrite.statistics import PASSES, StepStatistics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SAMPLES = 40


@dataclasses.dataclass
class LayerHistory:
    """In plain lists, for JSON. The maps are [step, layer, pass]."""

    layers: list[str] = dataclasses.field(default_factory=list)
    steps: list[int] = dataclasses.field(default_factory=list)
    snr_db: list[list[list[float]]] = dataclasses.field(default_factory=list)
    amax: list[list[list[float]]] = dataclasses.field(default_factory=list)
    broken: list[list[list[bool]]] = dataclasses.field(default_factory=list)
    fault: tuple[int, str, str] | None = None
    """The step, site and array where values that are not finite began, if they have not ended."""

    def see(
        self, step: int, total: int, is_finite: bool, measure: Callable[[], StepStatistics]
    ) -> None:
        """Measure some evenly spaced steps, and any in which values that are not finite begin."""
        begins = not is_finite and self.fault is None
        if is_finite:
            self.fault = None
        if begins or (step - 1) % -(-total // _SAMPLES) == 0 or step == total:
            statistics = jax.device_get(measure())
            if begins and (place := statistics.first_not_finite()):
                self.fault = step, place.site, place.array
            self.layers = statistics.layers
            self.steps.append(step)
            self.snr_db.append(statistics.by_pass("snr_db").tolist())
            self.amax.append(statistics.by_pass("amax").tolist())
            self.broken.append(statistics.broken_passes().tolist())

    def culprit(self) -> tuple[str, str] | None:
        """The site to blame for divergence, and a sentence on why."""
        if self.fault:
            step, site, array = self.fault
            return (
                site,
                f"The first value that was not finite was at {site} ({array}), in step {step}.",
            )
        with np.errstate(all="ignore"):
            growth = np.divide(self.amax[-1], self.amax[0]) if len(self.steps) > 1 else np.zeros(0)
        growth = np.where(np.isfinite(growth), growth, 0)
        if not (growth > 1).any():
            return None
        row, stage = np.unravel_index(growth.argmax(), growth.shape)
        site, times = self.layers[row], growth[row, stage]
        return site, (
            f"The products stayed finite, and their range grew most at {site} ({PASSES[stage]}): "
            f"{times:.3g} times."
        )

    def figure(self, title: str) -> "Figure":
        """The ranges, below the signal-to-noise ratios if anything was rounded."""
        maps = {"snr_db": np.array(self.snr_db), "amax": np.array(self.amax)}
        if np.isnan(maps["snr_db"]).all():
            del maps["snr_db"]
        figure = plots.of_maps(maps, np.array(self.broken), self.steps, self.layers)
        figure.suptitle(title)
        return figure
