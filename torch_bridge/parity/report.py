"""How far JAX's arrays are from torch's tensors."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from torch_bridge.tensors import to_numpy


@dataclasses.dataclass(frozen=True)
class Difference:
    """The largest errors in one tensor. A NaN or an infinity on one side only makes them infinite.

    Attributes:
      stage: "layer", "output", "gradient", or "step 3".
      name: the layer, the output or the parameter.
      absolute: the largest |JAX - torch|.
      relative: that, over the largest magnitude in torch's tensor. For a gradient,
        `gradient_scale` may choose the largest in any of them.
      ulps: the largest distance in units in the last place of torch's dtype.
      ok: whether `relative` is within the tolerance. Integers have to be equal.
      note: anything else that there is to say.
    """

    stage: str
    name: str
    absolute: float
    relative: float
    ulps: float
    ok: bool
    note: str = ""

    def __str__(self) -> str:
        return f"{self.stage} {self.name}".strip()


@dataclasses.dataclass(frozen=True)
class ParityReport:
    """Each tensor's `Difference`, in the order of computation. True if they are all `ok`.

    Attributes:
      differences: a row for each layer, output, buffer and gradient.
      tolerance, gradient_scale: those that `compare` was given.
      device: where the comparison ran.
    """

    differences: tuple[Difference, ...]
    tolerance: float
    device: str
    gradient_scale: str = "own"

    def __post_init__(self) -> None:
        if not self.differences:
            raise ValueError("There is nothing to compare: neither side gave a tensor.")

    def __bool__(self) -> bool:
        return self.first_divergence is None

    @property
    def first_divergence(self) -> Difference | None:
        """The first layer, output, gradient or step that is out of tolerance."""
        return next((d for d in self.differences if not d.ok), None)

    def largest(self, error: str = "relative", stage: str = "") -> float:
        """The largest "absolute", "relative" or "ulps" error, of one stage or of all."""
        chosen = (d for d in self.differences if stage in ("", d.stage))
        return max((getattr(d, error) for d in chosen), default=0.0)

    def check(self) -> None:
        """Raise an AssertionError that holds the table, unless everything agrees."""
        if not self:
            raise AssertionError(f"Torch and JAX disagree.\n{self}")

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON can hold it: an infinite error is None."""
        rows = [
            {k: None if v == math.inf else v for k, v in dataclasses.asdict(d).items()}
            for d in self.differences
        ]
        first = self.first_divergence
        return {
            "ok": first is None,
            "first_divergence": first and str(first),
            "tolerance": self.tolerance,
            "gradient_scale": self.gradient_scale,
            "device": self.device,
            "differences": rows,
        }

    def __str__(self) -> str:
        width = max(len(str(d)) for d in self.differences)
        lines = [f"{'':{width}}  {'absolute':>9}  {'relative':>9}  {'ulps':>9}"]
        for d in self.differences:
            errors = f"{d.absolute:9.2e}  {d.relative:9.2e}  {d.ulps:9.3g}"
            remarks = " ".join(filter(None, ["" if d.ok else "DIFFERS", d.note]))
            lines.append(f"{d!s:{width}}  {errors}  {remarks}".rstrip())
        verdict = "All agree" if self else f"First divergence: {self.first_divergence}"
        whole = ", gradients measured as a whole" * (self.gradient_scale == "whole")
        settings = f"tolerance {self.tolerance:g}{whole}, {self.device}"
        return "\n".join([*lines, f"{verdict} ({settings})."])


def check_tolerance(tolerance: float) -> None:
    """Refuse a tolerance with which no comparison means anything."""
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be 0 or a positive number, not {tolerance}.")


def differences(
    stage: str, expected: Mapping[str, Any], got: Mapping[str, Any], tolerance: float
) -> list[Difference]:
    """A row for each name on either side. `expected` is torch's."""
    rows = []
    for name in {**expected, **got}:
        if name in expected and name in got:
            rows.append(difference(stage, name, expected[name], got[name], tolerance))
        else:
            rows.append(_unlike(stage, name, f"in {'torch' if name in expected else 'JAX'} only"))
    return rows


def difference(stage: str, name: str, expected: Any, got: Any, tolerance: float) -> Difference:
    """The errors of one array."""
    a, b = to_numpy(expected), to_numpy(got)
    if a.shape != b.shape:
        return _unlike(stage, name, f"shape {a.shape} in torch, {b.shape} in JAX")
    if np.iscomplexobj(a) or np.iscomplexobj(b):
        a, b = (np.stack([x.real, x.imag]) for x in (a, b))
    errors = [_errors(*pair) for pair in zip(_chunks(a), _chunks(b), strict=True)]
    absolute, ulps = map(float, np.max(errors, axis=0))
    if not math.isfinite(absolute):
        return _unlike(stage, name, "NaN or infinity on one side")
    scale = largest_magnitude(a)
    relative = absolute and (absolute / scale if scale else math.inf)
    allowed = tolerance if jnp.issubdtype(a.dtype, jnp.floating) else 0
    return Difference(stage, name, absolute, relative, ulps, relative <= allowed)


def largest_magnitude(x: Any) -> float:
    """The largest finite magnitude in a tensor or an array."""
    sizes = (np.abs(chunk).astype(np.float64) for chunk in _chunks(to_numpy(x)))
    return max(float(size[np.isfinite(size)].max(initial=0)) for size in sizes)


def _chunks(x: np.ndarray) -> list[np.ndarray]:
    """Pieces that fit the cache. Whole float64 copies of a large model would take minutes."""
    return np.array_split(x.reshape(-1), x.size // 8192 + 1)


@np.errstate(over="ignore", invalid="ignore")
def _errors(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """The largest absolute error, and the largest in the last place."""
    if not jnp.issubdtype(a.dtype, jnp.floating):
        absolute = np.abs(a.astype(np.longdouble) - b.astype(np.longdouble)).max(initial=0)
        return absolute, absolute
    gap = np.abs(a.astype(np.float64) - b.astype(np.float64))
    ulps = np.abs(_rank(a) - _rank(b.astype(a.dtype)))
    if np.isnan(gap).any():
        unequal = (a != b) & ~(np.isnan(a) & np.isnan(b))
        gap, ulps = gap[unequal], ulps[unequal]
    return gap.max(initial=0), ulps.max(initial=0)


def _rank(x: np.ndarray) -> np.ndarray:
    """Each float's place among the floats of its dtype, counted from zero."""
    magnitude = np.abs(x).view(f"u{x.itemsize}").astype(np.longdouble if x.itemsize > 4 else float)
    return np.copysign(magnitude, x.astype(np.float64))


def _unlike(stage: str, name: str, note: str) -> Difference:
    return Difference(stage, name, math.inf, math.inf, math.inf, False, note)
