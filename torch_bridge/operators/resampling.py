"""Padding, interpolation and adaptive averages: weighted gathers along one axis at a time.

None is a matrix product, so that `quantize_matmuls` leaves them alone.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_bridge.operators.casts import cast
from torch_bridge.operators.pooling import adaptive_taps
from torch_bridge.operators.table import Result, Table, widen

table = Table()


@table.rule("pad")
def _pad(x: Array, amounts: Sequence[int], mode: str = "constant", value: Any = None) -> Array:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    fill = cast(value or 0, x.dtype)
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
    """Each output along `axis` is a weighted sum of a row of `taps`. A tap of -1 reads zero."""
    places = np.where(taps < 0, x.shape[axis], taps)
    gathered = jnp.take(widen(x), places, axis, mode="fill", fill_value=0)
    weights = weights.reshape(weights.shape + (1,) * (x.ndim - 1 - axis))
    return (gathered * weights.astype(jnp.result_type(gathered, 1.0))).sum(axis + 1)


@table.rule("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
@table.rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_average(x: Array, _: Any, *, result: Result) -> Array:
    for axis, (n, count) in enumerate(zip(x.shape, result.shape, strict=True)):
        if n == count:
            continue
        if count == 0:
            return jnp.zeros(result.shape)
        if n % count:
            taps = adaptive_taps(n, count)
            x = _mix(x, axis, taps, (taps >= 0) / (taps >= 0).sum(1, keepdims=True))
        else:
            windows = (*x.shape[:axis], count, n // count, *x.shape[axis + 1 :])
            x = widen(x).reshape(windows).mean(axis + 1)
    return x


def _ratio(n: int, count: int, scales: Sequence[float] | None, axis: int) -> np.float32:
    """Input steps for each output step. Torch finds positions in float32, and so must we."""
    return np.float32(1 / scales[axis - 2]) if scales else np.float32(n) / np.float32(count)


def _add_nearest(name: str) -> None:
    @table.rule(f"{name}.vec")
    def nearest(x: Array, size: Any, scales: Any, *, traced: torch.Tensor) -> Array:
        # Which pixel torch takes depends on its kernel, and that on the sizes and on the layout of
        # four channels or more. So it is asked, with an image whose pixels are their positions.
        shape = (1, min(x.shape[1], 4), *x.shape[2:])
        layout = torch._prims_common.suggest_memory_format(traced)
        for axis in range(2, x.ndim):
            positions = torch.arange(shape[axis], dtype=torch.float32, device=traced.device)
            image = positions.reshape(-1, *(1,) * (x.ndim - 1 - axis)).expand(shape)
            taken = getattr(torch.ops.aten, name).vec(
                image.contiguous(memory_format=layout), size, scales
            )
            line = taken[tuple(slice(None) if i == axis else 0 for i in range(x.ndim))]
            x = jnp.take(x, line.int().cpu().numpy(), axis, mode="clip")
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
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise ValueError("Torch interpolates integers in fixed point. Convert them to floats.")
        for axis in range(2, x.ndim):
            n, count = x.shape[axis], result.shape[axis]
            if n == count and (radius == 1 or antialias):
                continue  # Torch copies such an axis, whatever its scale factor.
            if antialias and align_corners and count == 1:
                raise ValueError("One pixel has no corners to align. Pass align_corners=False.")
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
            is_read = (weights != 0) | (not antialias)
            x = _mix(x, axis, np.where(is_read, taps.clip(0, n - 1), -1), weights)
        return x


for _rank in (1, 2, 3):
    _add_nearest(f"upsample_nearest{_rank}d")
    _add_nearest(f"_upsample_nearest_exact{_rank}d")
for _name in ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"):
    _add_smooth(_name, radius=1)
_add_smooth("upsample_bicubic2d", radius=2)
_add_smooth("_upsample_bilinear2d_aa", radius=1, antialias=True)
_add_smooth("_upsample_bicubic2d_aa", radius=2, antialias=True)
