"""Pooling over windows of the last one to three axes."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_bridge.operators.table import Result, Rule, Table, lowest, per_axis, widen

table = Table()


class _Windows:
    """Where the windows lie. The result's shape says how far `ceil_mode` pads the far ends."""

    def __init__(
        self, x: Array, result: Result, rank: int, size: Any, stride: Any, padding: Any, gap: Any
    ) -> None:
        self.lead = x.ndim - rank
        self.size, self.gap = per_axis(size, rank), per_axis(gap, rank)
        self.stride, self.padding = per_axis(stride or size, rank), per_axis(padding, rank)
        # For each axis, the input position of each tap of each window.
        self.taps = [
            np.arange(count)[:, None] * s - p + np.arange(k) * d
            for count, s, p, k, d in zip(
                result.shape[-rank:], self.stride, self.padding, self.size, self.gap, strict=True
            )
        ]

    def reduce(self, x: Array, start: Any, combine: Rule) -> Array:
        ones = (1,) * self.lead
        pads = [(0, 0)] * self.lead + [
            (p, max(int(taps[-1, -1]) + 1 - n, 0))
            for p, taps, n in zip(self.padding, self.taps, x.shape[self.lead :], strict=True)
        ]
        size, stride, gap = ones + self.size, ones + self.stride, ones + self.gap
        return lax.reduce_window(x, start, combine, size, stride, pads, window_dilation=gap)


def _max_by_gather(x: Array, taps: list[np.ndarray]) -> list[Array]:
    """Each window's maximum and its flat position, from each axis's (window, tap) positions."""
    rank = len(taps)
    lead, sizes = x.shape[:-rank], x.shape[-rank:]
    flat, inside = np.zeros((1, 1), int), np.ones((1, 1), bool)
    for n, positions in zip(sizes, taps, strict=True):
        windows, tap = len(flat) * len(positions), positions[None, :, None, :]
        flat = (flat[:, None, :, None] * n + tap.clip(0, n - 1)).reshape(windows, -1)
        inside = (inside[:, None, :, None] & (tap >= 0) & (tap < n)).reshape(windows, -1)
    x = x.reshape(*lead, math.prod(sizes))
    seen = jnp.where(inside, x[..., flat], lowest(x.dtype))
    # Torch keeps the first of equal numbers, but the last NaN. Padding never wins a tie.
    is_nan = jnp.isnan(seen)
    first = jnp.argmax(inside & (seen == seen.max(-1, keepdims=True)), -1)
    last_nan = flat.shape[1] - 1 - jnp.argmax(is_nan[..., ::-1], -1)
    best = jnp.where(is_nan.any(-1), last_nan, first)
    index = jnp.asarray(flat)[np.arange(len(flat)), best]
    shape = (*lead, *map(len, taps))
    return [jnp.take_along_axis(seen, best[..., None], -1).reshape(shape), index.reshape(shape)]


def _add_rules(rank: int) -> None:
    @table.rule(f"max_pool{rank}d")
    def max_pool(
        x: Array, size: Any, stride: Any = (), padding: Any = 0, gap: Any = 1, *_: Any, result: Any
    ) -> Array:
        windows = _Windows(x, result, rank, size, stride, padding, gap)
        # JAX has no gradient for a dilated window.
        if max(windows.gap) > 1 or not jnp.issubdtype(x.dtype, jnp.floating):
            return _max_by_gather(x, windows.taps)[0]
        return windows.reduce(x, -np.inf, lax.max)

    @table.rule(f"max_pool{rank}d_with_indices")
    def max_pool_with_indices(
        x: Array, size: Any, stride: Any = (), padding: Any = 0, gap: Any = 1, *_: Any, result: Any
    ) -> list[Array]:
        return _max_by_gather(x, _Windows(x, result[0], rank, size, stride, padding, gap).taps)

    @table.rule(f"avg_pool{rank}d")
    def average_pool(
        x: Array,
        size: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil_mode: bool = False,
        count_padding: bool = True,
        divisor: int | None = None,
        *,
        result: Result,
    ) -> Array:
        windows = _Windows(x, result, rank, size, stride, padding, 1)
        margins = windows.padding if count_padding else (0,) * rank
        counts = [
            ((taps >= -margin) & (taps < n + margin)).sum(1, dtype=np.float32)
            for taps, margin, n in zip(windows.taps, margins, x.shape[-rank:], strict=True)
        ]
        count = divisor or functools.reduce(np.multiply.outer, counts)
        return windows.reduce(widen(x), 0.0, lax.add) / count

    @table.rule(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(x: Array, _: Any, *, result: Any) -> list[Array]:
        pairs = zip(x.shape[-rank:], result[0].shape[-rank:], strict=True)
        return _max_by_gather(x, [adaptive_taps(n, count) for n, count in pairs])


def adaptive_taps(n: int, count: int) -> np.ndarray:
    """The positions in each of `count` adaptive windows over `n`. Short windows end in -1s."""
    windows = [range(i * n // count, math.ceil((i + 1) * n / count)) for i in range(count)]
    longest = max(map(len, windows))
    return np.array([[*window, *[-1] * (longest - len(window))] for window in windows])


for _rank in (1, 2, 3):
    _add_rules(_rank)
