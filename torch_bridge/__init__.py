"""PyTorch weights, modules and optimizers in JAX, and checks that they agree."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        'torch_bridge needs PyTorch: run pip install ".[torch]" in roundel\'s folder.', name="torch"
    )

from torch_bridge.modules import module_to_jax
from torch_bridge.tensors import to_jax, to_torch

__all__ = ["module_to_jax", "to_jax", "to_torch"]
