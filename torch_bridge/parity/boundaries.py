"""Inputs on the boundaries of rounding, where an error in the last place changes the result.

Random inputs almost never lie there. These are found by bisection on the torch reference, so they
need no knowledge of a format's scales.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_bridge import reference

_ROWS = 48
"""A multiple of each checked tile's height."""
_PERIOD = 8
"""It divides each checked block's width, and the first two of so many values set the scale."""


def with_boundaries(x: Tensor, format: str) -> Tensor:
    """The matrix `x`, below rows that lie on either side of the format's boundaries.

    In half of those rows each element is next to a tie between two codes. In the others it is the
    block's scale, or its zero point, that is next to a tie.
    """
    largest_row = x[x.abs().amax(1).argmax(), None]

    def quantized(rows: Tensor) -> Tensor:
        # That row sets the scale of the whole tensor, where a format has one.
        return reference.quantize(torch.cat([rows, largest_row]), format)[:_ROWS]

    place = torch.arange(x.shape[1]) % _PERIOD
    is_top, is_bottom, is_inside = place == 0, place == 1, place > 1
    size = torch.exp2(torch.randint(-3, 7, (_ROWS, 1)).float())
    top, bottom = 1 + torch.rand(2, _ROWS, 1) / 4
    inside = 2 * torch.rand(_ROWS, x.shape[1]) - 1
    rows = size * torch.where(is_top, top, torch.where(is_bottom, -bottom, inside))
    start = quantized(rows)

    def code_moved(trial: Tensor) -> Tensor:
        return quantized(trial) != start

    def scale_moved(trial: Tensor) -> Tensor:
        return (code_moved(trial) & is_inside).any(1, keepdim=True)

    codes = _either_side(rows, torch.where(is_inside, size.copysign(rows), rows), code_moved)
    scales = _either_side(rows, torch.where(is_top, 2 * rows, rows), scale_moved)
    return torch.cat([*codes, *scales, x])


def tied_quotients(step: float) -> tuple[Tensor, Tensor]:
    """Numerators and a column of divisors, with quotients at and next to odd halves of `step`."""
    # With 12 bits, a divisor's product with a tie is exact.
    divisors = torch.randint(1 << 11, 1 << 12, (_ROWS, 1)) / (1 << 11)
    ties = divisors * step * (torch.arange(-64, 64) + 0.5)
    return torch.cat([ties.nextafter(0 * ties), ties, ties.nextafter(2 * ties)], 1), divisors


def _either_side(
    near: Tensor, far: Tensor, has_moved: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Between `near` and `far`, the last float that has not moved and the first that has."""
    # Floats of one sign are in the order of their bits.
    low, high = near.view(torch.int32), far.view(torch.int32)
    while (high - low > 1).any():
        middle = low + (high - low) // 2
        moved = has_moved(middle.view(torch.float32))
        low, high = torch.where(moved, low, middle), torch.where(moved, middle, high)
    return low.view(torch.float32), high.view(torch.float32)
