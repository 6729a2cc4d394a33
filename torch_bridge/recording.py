"""What a torch module and each of its layers return, as plain pytrees."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch


def plain(output: Any) -> Any:
    """`output` in containers that JAX knows. An object of another kind becomes None."""
    if isinstance(output, Mapping):
        return {key: plain(value) for key, value in output.items()}
    if dataclasses.is_dataclass(output):
        return {f.name: plain(getattr(output, f.name)) for f in dataclasses.fields(output)}
    if isinstance(output, tuple | list):
        items = [plain(item) for item in output]
        if hasattr(output, "_fields"):
            return type(output)(*items)
        return items if isinstance(output, list) else tuple(items)
    return output if isinstance(output, torch.Tensor | bool | int | float) else None


def call_name(layer: str, earlier: Mapping[str, Any]) -> str:
    """`layer` for its first call, then `layer#2`, and so on."""
    name, count = layer, 1
    while name in earlier:
        count += 1
        name = f"{layer}#{count}"
    return name


def run_recorded(
    module: torch.nn.Module, run: Callable[[], Any]
) -> tuple[Any, dict[str, torch.Tensor]]:
    """What `run` returns, and the first tensor that each submodule returns, in running order."""
    layers: dict[str, torch.Tensor] = {}

    def record(name: str, layer: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, Mapping):
            output = list(output.values())
        tensors = [x for x in jax.tree.leaves(plain(output)) if isinstance(x, torch.Tensor)]
        if tensors:
            # The next layer may overwrite it in place.
            layers[call_name(name, layers)] = tensors[0].clone()

    hooks = [
        layer.register_forward_hook(functools.partial(record, name))
        for name, layer in module.named_modules()
        if name
    ]
    try:
        return plain(run()), layers
    finally:
        for hook in hooks:
            hook.remove()
