"""Operators on NaN, infinities, scalars, empty axes and mixed dtypes, against torch."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from torch_bridge import module_to_jax, to_jax

NAN, INF = torch.nan, torch.inf
INPUTS = {
    "odd": torch.tensor([[NAN, INF, -INF, -0.0], [1, NAN, NAN, -2.5], [-INF, -INF, 3, 2000]]),
    "scalar": torch.tensor(-1.5),
    "empty": torch.zeros(0, 4),
    "ints": torch.tensor([2000, -1, 2, 3]),
    "bytes": torch.tensor([0, 1, 200, 255], dtype=torch.uint8),
    "halves": torch.tensor([0.1, -0.2, 200, 1], dtype=torch.bfloat16),
}
ORDERS = (torch.sort, torch.cummax, torch.cummin, torch.median, torch.nanmedian, torch.max)
CASES = {
    "sign": ("odd", torch.sign),
    "roots": ("odd", lambda x: (x**0.5, x**-0.5)),
    "clamp": ("odd", lambda x: x.clamp(min=x[0])),
    "narrow float": ("odd", lambda x: x.to(torch.float8_e4m3fn).float()),
    "large number": ("odd", lambda x: (x * 2**40, x < 2**40)),
    "orders": ("odd", lambda x: [f(x, 1)[0] for f in ORDERS]),
    "top": ("odd", lambda x: x.bfloat16().topk(2)[0]),
    "pooled maximum": ("odd", lambda x: F.max_pool1d(x, 3, 1, 1, return_indices=True)),
    "adaptive mean": ("odd", lambda x: F.adaptive_avg_pool1d(torch.cat([x, x[:, :1]], 1), 3)),
    "scattered maximum": (
        "odd",
        lambda x: x.scatter_reduce(1, torch.tensor([[2], [0], [0]]), x, "amax", include_self=False),
    ),
    "scalar orders": ("scalar", lambda x: [tuple(f(x, 0)) for f in ORDERS]),
    "scalar axis": ("scalar", lambda x: (x.cumsum(0), x.softmax(-1), x.flip(0))),
    "scalar gather": ("scalar", lambda x: x.gather(0, torch.tensor([0, 0]))),
    "wrapping cast": ("scalar", lambda x: x.to(torch.uint8)),
    "empty": ("empty", lambda x: (F.group_norm(x, 2), F.adaptive_avg_pool1d(x, 3), x.median())),
    "powers": ("ints", lambda x: (x**3.0, (-1) ** x, x ** -x.abs())),
    "bytes with a scalar": ("bytes", lambda x: (x == torch.tensor(-1), x.clamp(-1, 2.5))),
    "bytes with shorts": ("bytes", lambda x: torch.add(x.short(), x, alpha=2)),
    "halves with a scalar": ("halves", lambda x: (x == torch.tensor(0.1), x % 0.1)),
}


class Corners(torch.nn.Module):
    def forward(self, inputs):
        return {name: function(inputs[kind]) for name, (kind, function) in CASES.items()}


@pytest.fixture(scope="module")
def sides():
    apply, params = module_to_jax(Corners(), (INPUTS,))
    return to_jax(Corners()(INPUTS)), jax.jit(apply)(params, to_jax(INPUTS))


@pytest.mark.parametrize("name", CASES)
def test_corner_matches_torch(sides, name):
    for expected, got in zip(*(jax.tree.leaves(side[name]) for side in sides), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(np.float64(got), np.float64(expected), rtol=1e-6)
