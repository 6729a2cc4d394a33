"""Block formats from their definitions: NumPy, one block at a time, with no bit tricks."""

import math

import ml_dtypes
import numpy as np


def blockwise(x, block, function):
    """Apply `function` to each block of `x`; `block` has a size for every axis."""
    result = np.empty(x.shape, np.float32)
    for corner in np.ndindex(*[-(-n // size) for n, size in zip(x.shape, block, strict=True)]):
        where = tuple(slice(i * n, (i + 1) * n) for i, n in zip(corner, block, strict=True))
        result[where] = function(x[where])
    return result


def bfp(x, mantissa_bits, block, rounding=np.rint):
    def one(values):
        step = 2.0 ** (math.frexp(np.abs(values).max())[1] - mantissa_bits)
        top = 2**mantissa_bits - 1
        return np.clip(rounding(values.astype(float) / step), -top, top) * step

    return blockwise(x, block, one)


def integers(x, bits, block, rule, scale_dtype=np.float16):
    n = 2 ** (bits - 1)

    def stored(scale):
        return np.float32(np.float32(scale).astype(scale_dtype))

    def one(values):
        low, high = min(values.min(), np.float32(0)), max(values.max(), np.float32(0))
        if rule == "minmax":
            scale = stored((high - low) / np.float32(2 * n - 1))
            zero = np.rint(-low / scale)
            return (np.clip(np.rint(values / scale) + zero, 0, 2 * n - 1) - zero) * scale
        if rule == "absmax":
            scale = stored(max(high, -low) / np.float32(n - 1))
            return np.clip(np.rint(values / scale), 1 - n, n - 1) * scale
        scale = stored(-(low if -low > high else high) / n)
        return np.clip(np.rint(values / scale), -n, n - 1) * scale

    return blockwise(x, block, one)


def cast(x, dtype):
    """A saturating cast."""
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(np.float32).astype(dtype).astype(np.float32)


def microscaling(x, dtype, block, rule):
    largest = float(ml_dtypes.finfo(dtype).max)

    def one(values):
        amax = float(np.abs(values).max())
        if rule == "ceil":
            scale = 2.0 ** math.ceil(math.log2(amax / largest))
        else:
            scale = 2.0 ** (math.floor(math.log2(amax)) - math.floor(math.log2(largest)))
        return cast(values / scale, dtype) * scale

    return blockwise(x, block, one)


def nvfp4(x, block, lowest=2.0**-6):
    tensor = np.abs(x).max() / np.float32(6 * 448)

    def one(values):
        ratio = max(np.abs(values).max() / (6 * tensor), lowest)
        scale = tensor * cast(ratio, ml_dtypes.float8_e4m3fn)
        return cast(values / (scale or 1), ml_dtypes.float4_e2m1fn) * scale

    return blockwise(x, block, one)


def absmax(x, dtype, block):
    def one(values):
        scale = np.abs(values).max() / np.float32(ml_dtypes.finfo(dtype).max)
        return cast(values / scale, dtype) * scale

    return blockwise(x, block, one)
