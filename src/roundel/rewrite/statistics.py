"""What rounding did in one step, for each site, layer and pass."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from roundel.rewrite.tables import decibels, percent, table
from roundel.rewrite.tallies import Tally, unit
from roundel.spelling import did_you_mean

PASSES = ("forward", "input_grad", "weight_grad")
ARRAYS = (
    ("input", "weight", "output"),
    ("input_grad/cotangent", "input_grad/weight", "input_grad"),
    ("weight_grad/cotangent", "weight_grad/input", "weight_grad"),
)
"""For each pass, the names of its left operand, its right one and its result."""
RESULTS = tuple(names[-1] for names in ARRAYS)
_NAMES = [name for names in ARRAYS for name in names]


class Figures(NamedTuple):
    """An array x against its rounded copy q. A figure that was not measured is NaN.

    Attributes:
      amax: the largest magnitude in x. It is all that a result has, or an operand in float.
      rms: the root mean square of x.
      snr_db: 10 log10(Σ x² / Σ (q − x)²), which is infinite if nothing changed.
      bias: the mean of q − x, over `rms`. Rounding down makes it negative.
      slope: Σ q x / Σ x². Clipping and rounding toward zero take it below 1.
      saturated: the share of values that lay outside the format's range. For a result, the share
        of sums that overflowed their accumulator.
      flushed: the share of values that were not zero and became zero.
    """

    amax: Array
    rms: Array
    snr_db: Array
    bias: Array
    slope: Array
    saturated: Array
    flushed: Array

    @classmethod
    def of(cls, vectors: Float[Array, "... n"]) -> "Figures":
        """From tallies, in their own array library: on the host, nothing is compiled."""
        xp, sums = vectors.__array_namespace__(), Tally.of(vectors)
        is_exact = (sums.error == 0) & (sums.compared > 0)
        with np.errstate(all="ignore"):
            rms = xp.sqrt(sums.signal / sums.compared)
            snr_db = 10 * (xp.log10(sums.signal) - xp.log10(sums.error))
            return cls(
                amax=xp.where(sums.size > 0, sums.amax, xp.nan),
                rms=rms * unit(sums.amax),
                snr_db=xp.where(is_exact, xp.inf, snr_db),
                bias=xp.where(is_exact, 0, sums.drift / sums.compared / rms),
                slope=xp.where(is_exact, 1, 1 + sums.overlap / sums.signal),
                saturated=sums.saturated / sums.bounded,
                flushed=sums.flushed / sums.compared,
            )

    def badness(self, figure: str) -> Array:
        """One of the figures, turned so that more is worse."""
        if figure not in self._fields:
            raise ValueError(
                f"There is no figure {figure!r}.{did_you_mean(figure, self._fields)} "
                f"There are: {', '.join(self._fields)}."
            )
        turned = self._replace(snr_db=-self.snr_db, bias=abs(self.bias), slope=abs(self.slope - 1))
        return getattr(turned, figure)


class Place(NamedTuple):
    """One array of one layer. `site` is a pattern for rules, such as "blocks/up/kernel@3"."""

    site: str
    array: str

    def __str__(self) -> str:
        return f"{self.site} ({self.array})"


class Listing(NamedTuple):
    """A site's label, the lengths of its scans over layers, and each layer's pattern."""

    label: str
    layers: tuple[int, ...]
    patterns: tuple[str, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class StepStatistics:
    """What `watch_matmuls` saw: a pytree of two arrays. Print it for a table.

    `statistics[site, array]` gives `Figures`, with an axis for each scan over layers. That and
    `finite` work under `jit`; the methods, which give names, work on the host.
    """

    tallies: Float[Array, "*steps layer 3 3 n"]
    first: Int[Array, "*steps"]
    """Which of the tallies was the first to hold a value that is not finite, or -1."""
    listings: tuple[Listing, ...] = dataclasses.field(metadata={"static": True})

    @property
    def sites(self) -> list[str]:
        """The sites' labels, in the function's order."""
        return [each.label for each in self.listings]

    @property
    def layers(self) -> list[str]:
        """A pattern for each layer of each site."""
        return [pattern for each in self.listings for pattern in each.patterns]

    @property
    def finite(self) -> Bool[Array, "*steps"]:
        """Whether every operand and result was finite."""
        return self.first < 0

    def __getitem__(self, place: tuple[str, str]) -> Figures:
        if not isinstance(place, tuple) or len(place) != 2:
            raise TypeError('Give a site and an array, as in statistics["head/kernel", "input"].')
        site, array = place
        if array not in _NAMES:
            raise KeyError(f"There is no array {array!r}. There are: {', '.join(_NAMES)}.")
        if site not in self.sites and site not in self.layers:
            hint = did_you_mean(site, self.sites) or f" There are: {', '.join(self.sites)}."
            raise KeyError(f"There is no site {site!r}.{hint}")
        whole = next((each for each in self.listings if each.label == site), None)
        listing = whole or Listing(site, (), (site,))
        rows = np.array([self.layers.index(pattern) for pattern in listing.patterns], int)
        stage, side = divmod(_NAMES.index(array), 3)
        vectors = self.tallies[..., stage, side, :][..., rows, :]
        return Figures.of(vectors.reshape(*self.first.shape, *listing.layers, vectors.shape[-1]))

    def first_not_finite(self) -> Place | None:
        """The earliest array of the step that held an infinity or NaN, before rounding or after."""
        first = int(self._on_host().first)
        return None if first < 0 else self._place(first)

    def worst(self, figure: str = "snr_db") -> Place | None:
        """Where one of the `Figures` is worst: the least `snr_db`, the `bias` farthest from 0, the
        `slope` farthest from 1, or the most of any other. None if it was measured nowhere."""
        badness = Figures.of(self._on_host().tallies).badness(figure)
        return None if np.isnan(badness).all() else self._place(int(np.nanargmax(badness)))

    def flat(self) -> dict[str, float]:
        """Every figure that was measured, under "SITE/ARRAY/FIGURE", and "finite": 1.0 or 0.0."""
        host = self._on_host()
        sums = Tally.of(host.tallies)
        counts = Figures(*[sums.compared] * len(Figures._fields))
        counts = counts._replace(amax=sums.size, saturated=sums.bounded)
        values, counted = (np.stack(x, -1) for x in (Figures.of(host.tallies), counts))
        layers, flat = self.layers, {"finite": float(host.finite)}
        for row, stage, side, figure in zip(*np.nonzero(counted > 0), strict=True):
            name = f"{layers[row]}/{ARRAYS[stage][side]}/{Figures._fields[figure]}"
            flat[name] = float(values[row, stage, side, figure])
        return flat

    def steps(self) -> Iterator["StepStatistics"]:
        """Each step's statistics, where a `scan` or a `vmap` has stacked several."""
        host = jax.device_get(self)
        for index in np.ndindex(host.first.shape):
            yield dataclasses.replace(host, tallies=host.tallies[index], first=host.first[index])

    def by_pass(self, figure: str) -> Float[np.ndarray, "layer 3"]:
        """The worst of each pass's arrays. A backward pass's range is that of its gradients."""
        tallies = np.array(self._on_host().tallies)
        if figure in ("amax", "rms"):  # The weight and the input would hide them.
            tallies[:, 1:, 1] = 0
        figures = Figures.of(cast(Array, tallies))
        badness = figures.badness(figure)
        places = np.where(np.isnan(badness), -np.inf, badness.clip(np.finfo("f").min)).argmax(-1)
        return np.take_along_axis(getattr(figures, figure), places[..., None], -1)[..., 0]

    def broken_passes(self) -> Bool[np.ndarray, "layer 3"]:
        """Whether any of each pass's arrays held a value that is not finite."""
        return np.asarray(Tally.of(self._on_host().tallies).is_broken.any(-1))

    def __repr__(self) -> str:
        if not isinstance(self.first, jax.Array | np.ndarray | np.generic) or not self._is_one:
            return f"StepStatistics({len(self.listings)} sites, first={self.first!r})"
        columns = [self.by_pass(name) for name in ("snr_db", "amax", "saturated", "flushed")]
        snr, amax, *shares = columns[0], *(np.fmax.reduce(each, 1) for each in columns[1:])
        lines = [
            [name, *map(decibels, snr[row]), f"{amax[row]:.3g}", *(percent(s[row]) for s in shares)]
            for row, name in enumerate(self.layers)
        ]
        header = ["site", "forward (dB)", "input_grad", "weight_grad"]
        text = table([*header, "amax", "saturated", "flushed"], lines, 1)
        broken = self.first_not_finite()
        return text + (f"\n\nFirst not finite: {broken}" if broken else "")

    @property
    def _is_one(self) -> bool:
        return not isinstance(self.first, jax.core.Tracer) and not jnp.shape(self.first)

    def _on_host(self) -> "StepStatistics":
        if isinstance(self.first, jax.core.Tracer):
            raise TypeError("Names are found on the host. Return the statistics from jit first.")
        if not self._is_one:
            count = math.prod(self.first.shape)
            raise ValueError(f"These are {count} steps' statistics. Go over their steps().")
        return jax.device_get(self)

    def _place(self, index: int) -> Place:
        row, array = divmod(index, len(_NAMES))
        return Place(self.layers[row], _NAMES[array])
