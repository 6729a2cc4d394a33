"""Hybrid block floating point: its quantizer, its layers and its shadow optimizer."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_bridge.reference.rounding import Rounding, nearest

Quantize: TypeAlias = Callable[[Tensor], Tensor]


def hbfp(x: Tensor, mantissa_bits: int, tile: int = 24, rounding: Rounding = nearest) -> Tensor:
    """Quantize square tiles of `x`, viewed as (first axis, all the rest).

    Args:
      x: a float tensor.
      mantissa_bits: the bits of a magnitude. The sign is not counted.
      tile: the side of a square. With 0, the whole tensor is one block.
      rounding: a function from a tensor of positions on the grid to integers.

    >>> hbfp(torch.tensor([1.0, 0.3]), mantissa_bits=3).tolist()
    [0.875, 0.25]
    """
    if x.numel() == 0:
        return x.clone()
    matrix = x.float().reshape(x.shape[0] if x.dim() else 1, -1)
    rows, columns = matrix.shape
    height, width = (min(tile, rows), min(tile, columns)) if tile else (rows, columns)
    if rows % height or columns % width:
        matrix = functional.pad(matrix, (0, -columns % width, 0, -rows % height))
    tiles = matrix.reshape(-1, height, matrix.shape[1] // width, width)
    amax = tiles.abs().amax(dim=3, keepdim=True).amax(dim=1, keepdim=True)
    # In float32, log2 of a value just above a power of two can round to a whole number.
    exponent = torch.ceil(torch.log2((amax + 1e-8).double()))
    step = torch.exp2(exponent - mantissa_bits).float()
    largest = 2**mantissa_bits - 1
    values = rounding(tiles / step).clamp_(-largest, largest).mul_(step)
    return values.reshape(matrix.shape)[:rows, :columns].reshape(x.shape).to(x.dtype)


class _RoundValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, quantize: Quantize) -> Tensor:
        return quantize(x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return cotangent, None


class _RoundCotangent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, quantize: Quantize) -> Tensor:
        ctx.quantize = quantize
        # An alias that is no view, so that an in-place activation may follow.
        return y.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return ctx.quantize(cotangent), None


def hbfp_product(
    product: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor, quantize: Quantize
) -> Tensor:
    """`product` of the quantized operands. Both gradients come from the quantized cotangent.

    Args:
      product: a function of the input and the weight, such as `torch.nn.functional.linear`.
      x, weight: its operands.
      quantize: a function that rounds a tensor, for both operands and the cotangent.
    """
    y = product(_RoundValue.apply(x, quantize), _RoundValue.apply(weight, quantize))
    return _RoundCotangent.apply(y, quantize)


class _Quantizing(nn.Module):
    def __init__(
        self,
        *args: Any,
        mantissa_bits: int = 7,
        tile: int = 24,
        rounding: Rounding = nearest,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.quantize = functools.partial(
            hbfp, mantissa_bits=mantissa_bits, tile=tile, rounding=rounding
        )


class HBFPLinear(_Quantizing, nn.Linear):
    """`nn.Linear` with an HBFP product and a float bias.

    Args:
      *args, **kwargs: those of `nn.Linear`.
      mantissa_bits, tile, rounding: as for `hbfp`.
    """

    def forward(self, x: Tensor) -> Tensor:
        y = hbfp_product(functional.linear, x, self.weight, self.quantize)
        return y if self.bias is None else y + self.bias


class HBFPConv2d(_Quantizing, nn.Conv2d):
    """`nn.Conv2d` with an HBFP product and a float bias.

    Args:
      *args, **kwargs: those of `nn.Conv2d`.
      mantissa_bits, tile, rounding: as for `hbfp`.
    """

    def forward(self, x: Tensor) -> Tensor:
        convolve = functools.partial(self._conv_forward, bias=None)
        y = hbfp_product(convolve, x, self.weight, self.quantize)
        return y if self.bias is None else y + self.bias[:, None, None]


class ShadowOptimizer:
    """Steps any torch optimizer from wide weights, and leaves narrow ones in the model.

    The wide weights are in `wide_weights`, keyed by parameter. Parameters with no gradient are left
    alone.

    Args:
      optimizer: the torch optimizer.
      narrow, wide: quantizers, such as `functools.partial(hbfp, mantissa_bits=7)`.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, narrow: Quantize, wide: Quantize) -> None:
        self.optimizer, self.narrow, self.wide = optimizer, narrow, wide
        self.wide_weights: dict[Tensor, Tensor] = {}

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    @torch.no_grad()
    def step(self) -> None:
        groups = self.optimizer.param_groups
        trained = [p for group in groups for p in group["params"] if p.grad is not None]
        for p in trained:
            p.copy_(self.wide_weights[p] if p in self.wide_weights else self.wide(p))
        self.optimizer.step()
        for p in trained:
            self.wide_weights[p] = self.wide(p)
            p.copy_(self.narrow(p))
