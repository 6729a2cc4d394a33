"""The JAX side of a comparison: a function, a converted module, or a flax model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

from roundel.rules import path_name
from torch_bridge.modules import JaxFunction
from torch_bridge.weights.links import Layouts, Linker
from torch_bridge.weights.names import Address, Names, Renamer, address
from torch_bridge.weights.sides import FlaxSide, TorchSide

# Torch layers that keep channels on axis 1, where flax's keep them last.
_CHANNELS_FIRST = (
    torch.nn.modules.conv._ConvNd,
    torch.nn.modules.batchnorm._NormBase,
    torch.nn.GroupNorm,
)


@dataclasses.dataclass(frozen=True)
class Counterpart:
    """What a comparison needs of the JAX side.

    Attributes:
      params: what is differentiated, apart from the arguments.
      run: from `(params, args, kwargs)` to the output and the layers' outputs, by torch's names.
      named_gradients: from gradients for `params` to a dict in torch's names and layouts. None if
        there is no telling which is which.
    """

    params: Any
    run: Callable[[Any, Any, Any], tuple[Any, dict[str, Any]]]
    named_gradients: Callable[[Any], Mapping[str, Any]] | None


def of_function(function: Callable[..., Any], params: Any) -> Counterpart:
    """For `function(params, *args)`, or `function(*args)` if there are no params."""
    if isinstance(function, JaxFunction):
        if params is None:
            raise ValueError("A converted module needs its parameters. Pass params=.")
        return Counterpart(params, lambda p, a, k: function.with_layers(p, *a, **k), dict)
    if params is None:
        return Counterpart({}, lambda _, a, k: (function(*a, **k), {}), None)
    return Counterpart(params, lambda p, a, k: (function(p, *a, **k), {}), dict)


def of_flax(
    model: Any,
    variables: Any,
    module: torch.nn.Module,
    names: Names | None,
    layouts: Layouts,
    channels_last: bool,
) -> Counterpart:
    """For an nnx module, or a linen one with its variables."""
    if isinstance(model, nnx.Module) != (variables is None):
        raise ValueError("Pass params= with a linen module's variables; an nnx module has its own.")
    torch_side, flax_side = TorchSide(module, None), FlaxSide(variables or model)
    links = Linker(torch_side, flax_side, names, layouts).links
    leaves = {place: leaf.value for place, leaf in flax_side.leaves.items()}
    rename = Renamer(names)
    layers = {
        name: (rename(name), channels_last and isinstance(layer, _CHANNELS_FIRST))
        for name, layer in module.named_modules()
        if isinstance(layer, torch.nn.MultiheadAttention)
        or (any(True for _ in layer.parameters()) and not any(True for _ in layer.children()))
        if not isinstance(layer, torch.nn.RNNBase | torch.nn.RNNCellBase)
    }

    def run(params: Any, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if channels_last:
            args, kwargs = jax.tree.map(lambda x: _move_axis(x, 1, -1), (args, kwargs))
        filled = flax_side.rebuilt([params.get(place, old) for place, old in leaves.items()])
        output, calls = _run_flax(model, filled, args, kwargs)
        recorded = {}
        for name, (place, is_moved) in layers.items():
            for count, value in enumerate(calls.get(place or ("",), {}).values(), 1):
                called = name if count == 1 else f"{name}#{count}"
                recorded[called] = _move_axis(value, -1, 1) if is_moved else value
        if channels_last:
            output = jax.tree.map(lambda y: _move_axis(y, -1, 1), output)
        return output, recorded

    def named_gradients(gradients: Mapping[Address, Any]) -> dict[str, np.ndarray]:
        named: dict[str, np.ndarray] = {}
        for link in links:
            if link.place in gradients:
                name = torch_side.first_name[link.name]
                gradient = np.asarray(gradients[link.place])
                zeros = np.zeros(torch_side.tensors[name].shape, gradient.dtype)
                view = link.view(named.setdefault(name, zeros))
                view += gradient.reshape(view.shape)
        return named

    trained = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    params = {link.place: leaves[link.place] for link in links if link.name in trained}
    return Counterpart(params, run, named_gradients)


def _run_flax(
    model: Any, filled: Any, args: Any, kwargs: Any
) -> tuple[Any, dict[Address, dict[Any, jax.Array]]]:
    """The output, and for each submodule the first array of each of its calls."""
    if isinstance(model, nnx.Module):
        capture = nnx.capture(filled, nnx.Intermediate, method_outputs=nnx.Intermediate)
        output, captured = capture(*args, **kwargs)
        captured = nnx.to_pure_dict(captured)
    else:
        variables = filled if "params" in filled else {"params": filled}
        output, state = model.apply(
            variables, *args, **kwargs, capture_intermediates=True, mutable=True
        )
        captured = state["intermediates"]
    calls: dict[Address, dict[Any, jax.Array]] = {}
    for path, value in jax.tree.leaves_with_path(captured):
        layer, is_call, rest = path_name(path).partition("__call__/")
        if is_call:
            calls.setdefault(address(layer), {}).setdefault(rest.partition("/")[0], value)
    return output, calls


def _move_axis(x: Any, source: int, destination: int) -> Any:
    return jnp.moveaxis(x, source, destination) if getattr(x, "ndim", 0) > 2 else x
