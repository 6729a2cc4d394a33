"""The two ends of a transfer: a torch state dict and a flax model's variables."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
from flax import linen, nnx

from roundel.rules import leaf_names
from torch_bridge.tensors import is_array, to_torch
from torch_bridge.weights.files import read_state_dict
from torch_bridge.weights.names import Address, address

TorchWeights = torch.nn.Module | Mapping[str, Any] | str | os.PathLike[str]
_COLLECTIONS = ("params", "batch_stats")


class TorchSide:
    """A state dict, with what its module says about ties and layouts.

    Attributes:
      tensors: the entries, by name.
      first_name: for each entry, the first name of the tensor that it is tied to, or its own.
      layouts: "out_in" or "in_out", for each `weight` whose layer has a known class.
    """

    def __init__(self, source: TorchWeights, module: torch.nn.Module | None) -> None:
        if isinstance(source, torch.nn.Module):
            module = source if module is None else module
            source = source.state_dict(keep_vars=True)
        elif isinstance(source, str | os.PathLike):
            source = read_state_dict(source)
        if not isinstance(source, Mapping):
            raise TypeError(
                f"Torch weights are a module, a state dict or a path, not {type(source).__name__}."
            )
        for name, value in source.items():
            if not isinstance(value, torch.Tensor) and not is_array(value):
                raise TypeError(
                    f"The entry {name!r} is a {type(value).__name__}, not a tensor. If this is a "
                    "whole checkpoint, pass the state dict inside it."
                )
        self.tensors: dict[str, torch.Tensor] = to_torch(dict(source))
        self.first_name = _ties(self.tensors)
        self.layouts: dict[str, str] = {}
        if module is not None:
            self._read_module(module)

    def _read_module(self, module: torch.nn.Module) -> None:
        ties = _ties(module.state_dict(keep_vars=True))
        present: dict[str, str] = {}
        for name in self.tensors:
            if name in ties:
                present.setdefault(ties[name], name)
        for name, first in ties.items():
            if first in present:  # A file usually keeps one name of a tied tensor.
                self.tensors.setdefault(name, self.tensors[present[first]])
                self.first_name[name] = present[first]
        for path, layer in module.named_modules(remove_duplicate=False):
            name = f"{path}.weight".lstrip(".")
            # Hugging Face's Conv1D, which GPT-2 uses, is a linear layer stored the other way round.
            if getattr(layer, "transposed", False) is True or type(layer).__name__ == "Conv1D":
                self.layouts[name] = "in_out"
            elif isinstance(layer, torch.nn.Linear | torch.nn.modules.conv._ConvNd):
                self.layouts[name] = "out_in"


def _ties(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    first: dict[Any, str] = {}
    return {
        name: first.setdefault((x.data_ptr() or id(x), x.dtype, x.shape, x.stride()), name)
        for name, x in tensors.items()
    }


@dataclasses.dataclass
class FlaxLeaf:
    """One variable. Parameters and batch statistics are `required` to have a torch entry."""

    name: str
    value: Any
    required: bool
    layer: nnx.Module | None


class FlaxSide:
    """An nnx module, linen variables or any other pytree of arrays, with its leaves by address."""

    def __init__(self, model: Any) -> None:
        if isinstance(model, linen.Module):
            raise TypeError("A linen module holds no weights. Pass what its init returns.")
        self._graph: Any = None
        self.tree = model
        if isinstance(model, nnx.Module):
            self._graph, self.tree = nnx.split(model)
        names = leaf_names(self.tree)
        paths, required, layers = names, set(names), {}
        if self._graph is not None:
            required = set(leaf_names(nnx.state(model, (nnx.Param, nnx.BatchStat))))
            layers = {"/".join(map(str, path)): m for path, m in nnx.iter_modules(model)}
        elif isinstance(model, Mapping) and any(name in model for name in _COLLECTIONS):
            paths = [name.partition("/")[2] for name in names]
            required = {name for name in names if name.partition("/")[0] in _COLLECTIONS}
        self.leaves: dict[Address, FlaxLeaf] = {}
        for name, path, value in zip(names, paths, jax.tree.leaves(self.tree), strict=True):
            if not hasattr(value, "shape") and name in required:
                raise TypeError(
                    f"The flax leaf {name!r} is a {type(value).__name__}, not an array."
                )
            leaf = FlaxLeaf(name, value, name in required, layers.get(name.rpartition("/")[0]))
            other = self.leaves.setdefault(address(path), leaf)
            if other is not leaf:
                raise ValueError(f"{name} and {other.name} are one name to torch. Rename one.")

    def filled(self, values: Mapping[Address, np.ndarray]) -> Any:
        """A new model of the same kind, with `values` in their leaves' dtypes and shardings."""
        leaves = []
        for place, leaf in self.leaves.items():
            old = leaf.value
            if place in values:
                is_placed = getattr(old, "committed", True)
                sharding = getattr(old, "sharding", None) if is_placed else None
                old = jax.device_put(np.array(values[place], old.dtype, order="C"), sharding)
            leaves.append(old)
        return self.rebuilt(leaves)

    def rebuilt(self, leaves: list[Any]) -> Any:
        """A new model of the same kind, from one value for each of `self.leaves`."""
        tree = jax.tree.unflatten(jax.tree.structure(self.tree), leaves)
        return tree if self._graph is None else nnx.merge(self._graph, tree)
