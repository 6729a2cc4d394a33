"""PyTorch weights, modules and optimizers in JAX, and checks that they agree."""

import importlib.util
from typing import TYPE_CHECKING, Any

from roundel.spelling import extra_hint

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(extra_hint("torch_bridge needs PyTorch", "torch"), name="torch")

from torch_bridge import reference
from torch_bridge.modules import module_to_jax
from torch_bridge.optimizers import optimizer_from_optax, optimizer_to_optax
from torch_bridge.optimizers_description import describe_optimizer
from torch_bridge.parity.compare import compare
from torch_bridge.parity.report import ParityReport
from torch_bridge.parity.training import compare_training
from torch_bridge.quantized.files import load_quantized
from torch_bridge.quantized.module import QuantizedModule, quantize_module
from torch_bridge.tensors import to_jax, to_torch
from torch_bridge.weights.files import read_state_dict, write_state_dict
from torch_bridge.weights.transfer import weights_to_flax, weights_to_torch

if TYPE_CHECKING:
    from torch_bridge.pretrained.quantize import quantize_pretrained as quantize_pretrained
    from torch_bridge.pretrained.reexport import export_pretrained as export_pretrained
    from torch_bridge.pretrained.results import read_quantized as read_quantized

_FOR_LANGUAGE_MODELS = {
    "export_pretrained": "reexport",
    "quantize_pretrained": "quantize",
    "read_quantized": "results",
}


def __getattr__(name: str) -> Any:
    # These need the llm extra, so they are loaded on first use, and `import *` leaves them out.
    if name not in _FOR_LANGUAGE_MODELS:
        raise AttributeError(f"module 'torch_bridge' has no attribute {name!r}")
    module = importlib.import_module(f"torch_bridge.pretrained.{_FOR_LANGUAGE_MODELS[name]}")
    return getattr(module, name)


__all__ = [
    "ParityReport",
    "QuantizedModule",
    "compare",
    "compare_training",
    "describe_optimizer",
    "load_quantized",
    "module_to_jax",
    "optimizer_from_optax",
    "optimizer_to_optax",
    "quantize_module",
    "read_state_dict",
    "reference",
    "to_jax",
    "to_torch",
    "weights_to_flax",
    "weights_to_torch",
    "write_state_dict",
]
