"""The JAX side of a comparison: a function, a converted module, or a flax model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import linen, nnx
from jax.extend.core import get_opaque_trace_state

from torch_bridge.modules import JaxFunction
from torch_bridge.recording import call_name
from torch_bridge.weights.links import Layouts, Linker
from torch_bridge.weights.names import Address, Names, Renamer, address
from torch_bridge.weights.sides import FlaxSide, TorchSide

Record = Callable[[Sequence[Any], Any], Any]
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
        rename(name): (name, channels_last and isinstance(layer, _CHANNELS_FIRST))
        for name, layer in module.named_modules()
        if name and _means_the_same_in_flax(layer)
    }

    def run(params: Any, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        recorded: dict[str, Any] = {}
        outer = get_opaque_trace_state()

        def record(path: Sequence[Any], output: Any) -> Any:
            name, is_moved = layers.get(address("/".join(map(str, path))), (None, False))
            # A value cannot leave a scan or a remat.
            if name is not None and get_opaque_trace_state() == outer:
                first = jax.tree.leaves(output)[0]
                recorded[call_name(name, recorded)] = (
                    _move_axis(first, -1, 1) if is_moved else first
                )
            return output

        if channels_last:
            args, kwargs = jax.tree.map(lambda x: _move_axis(x, 1, -1), (args, kwargs))
        filled = flax_side.rebuilt([params.get(place, old) for place, old in leaves.items()])
        if isinstance(model, nnx.Module):
            output = _run_nnx(filled, args, kwargs, record)
        else:
            output = _run_linen(model, filled, args, kwargs, record)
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


def _means_the_same_in_flax(layer: torch.nn.Module) -> bool:
    """Layers with weights and no sublayers do. Of a container, the axes' order is not known."""
    if isinstance(layer, torch.nn.MultiheadAttention):
        return True
    is_recurrent = isinstance(layer, torch.nn.RNNBase | torch.nn.RNNCellBase)
    return bool(layer.state_dict()) and not list(layer.children()) and not is_recurrent


def _run_linen(model: Any, variables: Any, args: Any, kwargs: Any, record: Record) -> Any:
    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        output = method(*args, **kwargs)
        return record(context.module.path, output) if context.method_name == "__call__" else output

    variables = variables if "params" in variables else {"params": variables}
    with linen.intercept_methods(intercept):
        return model.apply(variables, *args, **kwargs, mutable=True)[0]


def _run_nnx(copy: Any, args: Any, kwargs: Any, record: Record) -> Any:
    """Changes the classes of `copy`'s layers. `nnx.capture` fails on a model that scans."""

    def recording(kind: Any, path: Sequence[Any]) -> type:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            return record(path, kind.__call__(self, *args, **kwargs))

        return type(kind.__name__, (kind,), {"__call__": call})

    for path, layer in list(nnx.iter_modules(copy)):
        if callable(layer):
            object.__setattr__(layer, "__class__", recording(type(layer), path))
    return copy(*args, **kwargs)


def _move_axis(x: Any, source: int, destination: int) -> Any:
    return jnp.moveaxis(x, source, destination) if getattr(x, "ndim", 0) > 2 else x
