"""Functions from a position on a grid to an integer."""

from collections.abc import Callable
from typing import TypeAlias

import torch

Rounding: TypeAlias = Callable[[torch.Tensor], torch.Tensor]


def nearest(position: torch.Tensor) -> torch.Tensor:
    """Round to the nearest integer, ties to even.

    Args:
      position: where each value lies on the grid, whose points are the integers.
    """
    return torch.round(position)


def stochastic(position: torch.Tensor) -> torch.Tensor:
    """Round up with a probability equal to the fractional part, using torch's global generator.

    Args:
      position: as for `nearest`.
    """
    below = torch.floor(position)
    return below + (torch.rand_like(position) < position - below)
