"""A module's state as one packed file, and back."""

import dataclasses
import os
from collections.abc import Mapping
from typing import TypeVar

import jax
import numpy as np
import torch

from roundel.arrays import files
from roundel.arrays.qarray import QArray, decode
from torch_bridge.mismatches import raise_mismatches
from torch_bridge.tensors import numpy_dtype, to_numpy, to_torch

Module = TypeVar("Module", bound=torch.nn.Module)


def load_quantized(module: Module, path: str | os.PathLike[str]) -> Module:
    """Give a module the weights in a file that `quantize_module` wrote, and return it.

    Args:
      module: an instance of the class that was quantized, with any values. It is changed in place,
        unless the file does not fit it.
      path: the packed file. `roundel.load(path)` gives its codes and scales.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"The module comes first, and then the path, not a {type(module).__name__}."
        )
    stored = files.load(path)
    state = state_of(module)
    raise_mismatches(
        f"{path} does not fit this {type(module).__name__}",
        {name: x.shape for name, x in state.items()},
        {name: x.shape for name, x in stored.items()},
        hint="Build the module as it was when it was quantized.",
    )
    assign(module, stored)
    return module


def state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The entries of the state dict, with a tied tensor once, under its first name."""
    state: dict[int, tuple[str, torch.Tensor]] = {}
    for name, x in module.state_dict(keep_vars=True).items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(
                f"{name} is a {type(x).__name__}, but a packed file holds only tensors."
            )
        if x.is_meta:
            raise ValueError(f"{name} is on the meta device. Build the module on a real one.")
        state.setdefault(id(x), (name, x))
    return dict(state.values())


def assign(module: torch.nn.Module, values: Mapping[str, QArray | jax.Array | np.ndarray]) -> None:
    """Write values into the module's tensors, decoding one weight at a time."""
    state = state_of(module)
    with torch.no_grad():
        for name, value in values.items():
            state[name].copy_(to_torch(decode(value)))


def in_dtype_of(tensor: torch.Tensor, weight: QArray) -> QArray:
    """The same codes, which decode to the tensor's dtype unless that is wider than float32."""
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return dataclasses.replace(weight, dtype=numpy_dtype(tensor.dtype)) if is_half else weight


def save(
    path: str | os.PathLike[str], module: torch.nn.Module, weights: Mapping[str, QArray]
) -> None:
    """Write the quantized weights, and the module's other parameters and buffers as they are."""
    state = state_of(module)
    files.save(path, {n: weights[n] if n in weights else to_numpy(x) for n, x in state.items()})
