"""Padding, interpolation and adaptive averages: weighted gathers along one axis at a time.

None is a matrix product, so that `quantize_matmuls` leaves them alone.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.operators.pooling import adaptive_taps
from torch_bridge.operators.table import Result, Table, widen

table = Table()


@table.rule("pad")
def _pad(x: Array, amounts: Sequence[int], mode: str = "constant", value: Any = None) -> Array:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    fill = jnp.asarray(value or 0, x.dtype)
    if mode == "constant":
        return lax.pad(x, fill, [(*pair, 0) for pair in pairs])
    growth = [(max(low, 0), max(high, 0)) for low, high in pairs]
    crop = [(min(low, 0), min(high, 0), 0) for low, high in pairs]
    if mode == "circular":
        return jnp.pad(lax.pad(x, fill, crop), growth, "wrap")
    return lax.pad(jnp.pad(x, growth, {"replicate": "edge"}.get(mode, mode)), fill, crop)


table.add(constant_pad_nd=lambda x, amounts, value=0: _pad(x, amounts, "constant", value))
for _rank in (1, 2, 3):
    table.rule(f"reflection_pad{_rank}d")(functools.partial(_pad, mode="reflect"))
    table.rule(f"replication_pad{_rank}d")(functools.partial(_pad, mode="replicate"))


def _mix(x: Array, axis: int, taps: np.ndarray, weights: np.ndarray) -> Array:
    """Each output along `axis` is a weighted sum of a row of `taps`."""
    gathered = jnp.take(widen(x), taps.clip(0, x.shape[axis] - 1), axis, mode="clip")
    weights = weights.reshape(weights.shape + (1,) * (x.ndim - 1 - axis))
    return (gathered * weights.astype(jnp.result_type(gathered, 1.0))).sum(axis + 1)


@table.rule("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
@table.rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_average(x: Array, _: Any, *, result: Result) -> Array:
    for axis, (n, count) in enumerate(zip(x.shape, result.shape, strict=True)):
        if n % count:
            taps = adaptive_taps(n, count)
            x = _mix(x, axis, taps, (taps >= 0) / (taps >= 0).sum(1, keepdims=True))
        elif n != count:
            x = widen(x).reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]).mean(axis + 1)
    return x


def _ratio(n: int, count: int, scales: Sequence[float] | None, axis: int) -> np.float32:
    """Input steps for each output step. Torch finds positions in float32, and so must we."""
    return np.float32(1 / scales[axis - 2]) if scales else np.float32(n) / np.float32(count)


def _add_nearest(name: str, offset: float) -> None:
    @table.rule(*(f"{name}{rank}d.vec" for rank in (1, 2, 3)))
    def nearest(x: Array, size: Any, scales: Any, *, result: Result) -> Array:
        for axis in range(2, x.ndim):
            n, count = x.shape[axis], result.shape[axis]
            positions = (np.arange(count, dtype=np.float32) + offset) * _ratio(
                n, count, scales, axis
            )
            x = jnp.take(x, positions.astype(int).clip(0, n - 1), axis, mode="clip")
        return x


def _kernel(distance: np.ndarray, radius: int, sharpness: float) -> np.ndarray:
    """The triangle for radius 1, and Keys's cubic for radius 2."""
    d, a = np.abs(distance), sharpness
    if radius == 1:
        return np.maximum(1 - d, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d < 1, near, np.where(d < 2, far, 0))


def _add_smooth(name: str, radius: int, antialias: bool = False) -> None:
    @table.rule(f"{name}.vec")
    def smooth(x: Array, size: Any, align_corners: bool, scales: Any, *, result: Result) -> Array:
        for axis in range(2, x.ndim):
            n, count = x.shape[axis], result.shape[axis]
            if n == count and (radius == 1 or antialias):
                continue  # Torch copies such an axis, whatever its scale factor.
            outputs = np.arange(count)[:, None]
            ratio = (n - 1) / max(count - 1, 1) if align_corners else _ratio(n, count, scales, axis)
            centres = outputs * ratio
            if antialias or not align_corners:
                centres = (outputs + 0.5) * ratio - 0.5
            stretch = max(float(ratio), 1) if antialias else 1
            reach = int(np.ceil(radius * stretch))
            taps = np.floor(centres).astype(int) + np.arange(1 - reach, reach + 1)
            weights = _kernel((taps - centres) / stretch, radius, -0.5 if antialias else -0.75)
            if antialias:  # It drops the taps beyond an edge; the others repeat the edge.
                weights = weights * ((taps >= 0) & (taps < n))
                weights = weights / weights.sum(1, keepdims=True)
            x = _mix(x, axis, taps, weights)
        return x


_add_nearest("upsample_nearest", 0.0)
_add_nearest("_upsample_nearest_exact", 0.5)
for _name in ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"):
    _add_smooth(_name, radius=1)
_add_smooth("upsample_bicubic2d", radius=2)
_add_smooth("_upsample_bilinear2d_aa", radius=1, antialias=True)
_add_smooth("_upsample_bicubic2d_aa", radius=2, antialias=True)
