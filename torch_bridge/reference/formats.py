"""Every format from its formula, in float64 where that is exact.

Only the fields that a format was built with are read: its range, its blocks and its scales are all
worked out again here.
"""

import math

import torch
from torch import Tensor

from roundel.formats.base import Format
from roundel.formats.elements import FixedPoint, Float
from roundel.formats.names import FormatLike, as_format
from roundel.formats.scaled import BFP, HBFP, MX, NVFP4, Int, Scaled, element_of
from torch_bridge.reference.hybrid import hbfp
from torch_bridge.reference.rounding import Rounding, nearest

_SMALLEST_NORMAL = torch.finfo(torch.float32).smallest_normal


def quantize(
    x: Tensor, format: FormatLike, *, rounding: Rounding = nearest, axis: int = -1
) -> Tensor:
    """What `roundel.quantize` should give.

    Overflow is as for rounding to nearest, whatever `rounding` is.

    Args:
      x: a float tensor.
      format: a built-in format, or its name.
      rounding: a function from a tensor of positions on the grid to integers.
      axis: runs lie along it, and tiles end at it.

    >>> quantize(torch.tensor([5.5, 0.6, -1.2]), "mxfp4").tolist()
    [6.0, 0.5, -1.0]
    """
    format, values = as_format(format), x.detach().double()
    if not _has_reference(format):
        raise ValueError(
            f"There is no torch reference for {format}. It covers Float and FixedPoint elements, "
            "alone or in BFP, HBFP, MX, NVFP4, Int and Scaled by amax, with 16- or 32-bit scales."
        )
    if isinstance(format, HBFP):
        if axis not in (-1, x.dim() - 1):
            raise ValueError("HBFP tiles (first axis, all the rest). Leave axis at its default.")
        return hbfp(x.detach(), format.mantissa_bits, format.tile, rounding)
    if isinstance(format, FixedPoint | Float):
        return _element(values, format, rounding).to(x.dtype)
    if x.numel() == 0:
        return x.detach().clone()
    assert isinstance(format, BFP | MX | NVFP4 | Int | Scaled)
    blocks = _block_numbers(x, format.group if isinstance(format, Int) else format.block, axis)
    amax = _block_max(values.abs(), blocks)
    if isinstance(format, BFP):
        y = _block_float(values, amax, format.mantissa_bits, rounding)
    elif isinstance(format, MX):
        y = _microscaled(values, amax, format, rounding)
    elif isinstance(format, Int):
        y = _integers(values, blocks, format, rounding)
    else:
        assert isinstance(format.element, FixedPoint | Float)
        if isinstance(format, NVFP4):
            scale = _nvfp4_scale(amax, format)
        else:
            target = (
                float(torch.tensor(format.target)) if format.target else _largest(format.element)
            )
            scale = _stored(_single(amax.clamp(min=format.least)) / target, format.scale_dtype)
        # A scale of zero leaves each value only its sign.
        y = scale * _element(_single(values / scale.where(scale != 0, 1)), format.element, rounding)
    return torch.where(amax.isfinite(), y, math.nan).float().to(x.dtype)


def _has_reference(format: Format) -> bool:
    return (
        isinstance(format, FixedPoint | Float | BFP | HBFP | MX | NVFP4 | Int | Scaled)
        and isinstance(element_of(format), FixedPoint | Float)
        and isinstance(getattr(format, "scale_dtype", ""), str)
        and getattr(format, "rule", "absmax") == "absmax"
    )


def _single(x: Tensor) -> Tensor:
    """Rounded as a float32 operation would round it."""
    return x.float().double()


def _floor_log2(x: Tensor) -> Tensor:
    return torch.frexp(x).exponent - 1


def _two_to(exponent: Tensor) -> Tensor:
    return torch.exp2(exponent.double())


def _block_numbers(x: Tensor, block: object, axis: int) -> Tensor:
    """For each element, the flat position of its block's first element."""
    sides = [1] * x.dim()
    if block is None or x.dim() == 0:
        sides = list(x.shape)
    elif isinstance(block, tuple):
        sides[axis % x.dim() - 1], sides[axis] = block
    else:
        sides[axis] = block if isinstance(block, int) else x.shape[axis]
    numbers = torch.arange(x.numel(), device=x.device).reshape(x.shape)
    for dim, side in enumerate(sides):
        starts = torch.arange(x.shape[dim], device=x.device) // side * side
        numbers = numbers.index_select(dim, starts)
    return numbers


def _block_max(values: Tensor, blocks: Tensor) -> Tensor:
    """For each element, the largest of 0 and its block's values."""
    flat = values.flatten()
    return torch.zeros_like(flat).scatter_reduce(0, blocks.flatten(), flat, "amax")[blocks]


def _largest(element: FixedPoint | Float) -> float:
    if isinstance(element, FixedPoint):
        return math.ldexp(2 ** (element.total_bits - 1) - 1, -element.frac_bits)
    assert element.bias is not None
    exponent, mantissa = 2**element.exponent_bits - 1, 2**element.mantissa_bits - 1
    if element.specials == "ieee" or (element.specials == "nan" and mantissa == 0):
        exponent -= 1
    elif element.specials == "nan":
        mantissa -= 1
    return math.ldexp(1 + mantissa / 2**element.mantissa_bits, exponent - element.bias)


def _element(x: Tensor, element: FixedPoint | Float, rounding: Rounding) -> Tensor:
    largest = _largest(element)
    if isinstance(element, FixedPoint):
        step = 2.0**-element.frac_bits
        lowest = -largest if element.symmetric else -largest - step
        return (rounding(x / step) * step).clamp(lowest, largest)
    assert element.bias is not None
    normal = 1 - element.bias
    steps = _two_to(_floor_log2(x).clamp(min=normal) - element.mantissa_bits)
    if not element.subnormals:
        steps = torch.where(x.abs() < 2.0**normal, 2.0**normal, steps)
    y = rounding(x / steps) * steps
    beyond = {"inf": math.inf, "nan": math.nan, "saturate": largest}[str(element.overflow)]
    return torch.where(y.abs() > largest, y.sign() * beyond, y)


def _block_float(x: Tensor, amax: Tensor, bits: int, rounding: Rounding) -> Tensor:
    step = _two_to(_floor_log2(amax) + 1 - bits)
    return rounding(x / step).clamp(1 - 2**bits, 2**bits - 1) * step


def _microscaled(x: Tensor, amax: Tensor, format: MX, rounding: Rounding) -> Tensor:
    assert isinstance(format.element, FixedPoint | Float)
    largest = _largest(format.element)
    if format.scale_rule == "floor":
        exponent = _floor_log2(amax) - math.floor(math.log2(largest))
    else:
        exponent = torch.ceil(torch.log2(amax / largest))
    scale = _two_to(exponent.clamp(-127, 127))
    return scale * _element(x / scale, format.element, rounding)


def _nvfp4_scale(amax: Tensor, format: NVFP4) -> Tensor:
    subnormal = format.subnormal_scales
    target, top = _single(torch.tensor([1, format.ceiling], dtype=torch.float64) * format.target)
    least = (512 if subnormal else 64) * _SMALLEST_NORMAL
    tensor = _single(amax.nan_to_num(0, 0).max() / top).clamp(min=least)
    block = (amax / _single(target * tensor)).float().clamp(0 if subnormal else 2**-6, 448)
    return _single(tensor * block.to(torch.float8_e4m3fn).double())


def _stored(scale: Tensor, dtype_name: str) -> Tensor:
    """A scale in its dtype, where it is neither zero nor infinite."""
    dtype = getattr(torch, dtype_name)
    info = torch.finfo(dtype)
    size = (
        scale.abs().float().clamp(max(info.smallest_normal * info.eps, _SMALLEST_NORMAL), info.max)
    )
    return torch.where(scale < 0, -size, size).to(dtype).double()


def _integers(x: Tensor, blocks: Tensor, format: Int, rounding: Rounding) -> Tensor:
    n = 2 ** (format.bits - 1)
    high, low = _block_max(x, blocks), -_block_max(-x, blocks)
    if not format.symmetric:
        scale = _stored(_single((high - low) / 2) / (n - 0.5), format.scale_dtype)
        zero = torch.round(_single(-low / scale)).clamp(0, 2 * n - 1)
        return scale * ((rounding(_single(x / scale)) + zero).clamp(0, 2 * n - 1) - zero)
    extreme = torch.where(-low > high, low, high)
    scale = _stored(
        -extreme / n if format.full_range else extreme.abs() / (n - 1), format.scale_dtype
    )
    return scale * rounding(_single(x / scale)).clamp(-n if format.full_range else 1 - n, n - 1)
