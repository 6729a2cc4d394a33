"""Quantizers, HBFP layers and the shadow optimizer in plain torch, as oracles for the JAX code."""

from torch_bridge.reference.formats import quantize
from torch_bridge.reference.hybrid import (
    HBFPConv2d,
    HBFPLinear,
    ShadowOptimizer,
    hbfp,
    hbfp_product,
)
from torch_bridge.reference.rounding import nearest, stochastic

__all__ = [
    "HBFPConv2d",
    "HBFPLinear",
    "ShadowOptimizer",
    "hbfp",
    "hbfp_product",
    "nearest",
    "quantize",
    "stochastic",
]
