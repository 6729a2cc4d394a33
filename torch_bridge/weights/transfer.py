"""Weights from torch to flax and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torch_bridge.tensors import numpy_dtype, to_numpy, to_torch
from torch_bridge.weights.links import Layouts, Link, Linker
from torch_bridge.weights.names import Address, Names
from torch_bridge.weights.sides import FlaxSide, TorchSide, TorchWeights


def weights_to_flax(
    weights: TorchWeights,
    like: Any,
    *,
    names: Names | None = None,
    module: torch.nn.Module | None = None,
    layouts: Layouts = None,
) -> Any:
    """A copy of the flax model `like`, filled with torch's weights.

    Args:
      weights: a torch module, a state dict, or a path for `read_state_dict`.
      like: an nnx module, or linen variables. Abstract ones will do.
      names: flax paths for the torch paths that differ, as in `{"blocks.*.fc": "Block_*/Dense_0"}`.
      module: the torch module that a state dict or file came from, on any device. It tells which
        entries are tied, and how each layer lays out its weight.
      layouts: those layouts, stated: "out_in", "in_out", "transpose_kernel", or rules of them.

    >>> from flax import nnx
    >>> weights_to_flax(torch.nn.Linear(3, 2), nnx.Linear(3, 2, rngs=nnx.Rngs(0))).kernel.shape
    (3, 2)
    """
    torch_side, flax_side = TorchSide(weights, module), FlaxSide(like)
    links = Linker(torch_side, flax_side, names, layouts).links
    if any(tensor.is_meta for tensor in torch_side.tensors.values()):
        raise ValueError("Tensors on the meta device have no values. Pass that module as module=.")
    arrays = {name: to_numpy(tensor) for name, tensor in torch_side.tensors.items()}
    _check_ties(arrays, torch_side.first_name)
    return flax_side.filled(_read(links, arrays, flax_side))


def weights_to_torch(
    model: Any,
    like: TorchWeights,
    *,
    names: Names | None = None,
    module: torch.nn.Module | None = None,
    layouts: Layouts = None,
) -> dict[str, torch.Tensor]:
    """A state dict on the CPU with the entries of `like`, filled with a flax model's weights.

    What flax does not hold is copied from `like`: batch counts, entries left out by `names`, and
    how an unchanged LSTM bias splits in two.

    Args:
      model: an nnx module, or linen variables.
      like: a torch module, a state dict, or a path for `read_state_dict`.
      names, module, layouts: as for `weights_to_flax`.
    """
    torch_side, flax_side = TorchSide(like, module), FlaxSide(model)
    links = Linker(torch_side, flax_side, names, layouts).links
    _check_kept(links, torch_side)
    arrays = {
        name: np.zeros(x.shape, numpy_dtype(x.dtype)) if x.is_meta else to_numpy(x).copy()
        for name, x in torch_side.tensors.items()
    }
    old_sums = _read([link for link in links if link.summed], arrays, flax_side)
    written: set[Address] = set()
    for link in links:
        view = link.view(arrays[link.name])
        value = np.asarray(flax_side.leaves[link.place].value).reshape(view.shape)
        if link.summed:
            share = np.zeros_like(value) if link.place in written else value
            value = np.where(old_sums[link.place] == value, view, share)
        view[...] = value
        written.add(link.place)
    linked = {link.name: arrays[link.name] for link in links}
    _check_ties(linked, torch_side.first_name)
    arrays |= {torch_side.first_name[name]: array for name, array in linked.items()}
    tensors = to_torch({name: arrays[name] for name in set(torch_side.first_name.values())})
    return {name: tensors[torch_side.first_name[name]] for name in torch_side.tensors}


def _read(
    links: list[Link], arrays: Mapping[str, np.ndarray], flax_side: FlaxSide
) -> dict[Address, np.ndarray]:
    values: dict[Address, np.ndarray] = {}
    for link in links:
        leaf = flax_side.leaves[link.place].value
        value = link.view(arrays[link.name]).reshape(leaf.shape).astype(leaf.dtype, copy=False)
        is_second_term = link.summed and link.place in values
        values[link.place] = values[link.place] + value if is_second_term else value
    return values


def _check_kept(links: list[Link], torch_side: TorchSide) -> None:
    filled = {torch_side.first_name[link.name] for link in links}
    blank = [
        name
        for name, x in torch_side.tensors.items()
        if x.is_meta and torch_side.first_name[name] not in filled
        if not name.endswith("num_batches_tracked")
    ]
    if blank:
        raise ValueError(
            f"Flax does not hold {', '.join(blank)}, and on the meta device `like` has no values "
            "to keep. Pass the original weights as `like`, and the meta module as module=."
        )


def _check_ties(arrays: Mapping[str, np.ndarray], first_name: Mapping[str, str]) -> None:
    seen: dict[str, str] = {}
    for name, array in arrays.items():
        other = seen.setdefault(first_name[name], name)
        if other != name and array.tobytes() != arrays[other].tobytes():
            raise ValueError(
                f"{other} and {name} are tied in torch, but their values differ. Untie them in the "
                "torch module, or tie them in the other model."
            )
