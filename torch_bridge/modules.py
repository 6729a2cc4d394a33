"""Torch modules as pure JAX functions."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind

from roundel.rules import path_name
from torch_bridge.exporting import Flattened, export
from torch_bridge.interpreter import evaluate
from torch_bridge.mismatches import raise_mismatches
from torch_bridge.operators import RULES
from torch_bridge.operators.table import Rule, describe, rule_name
from torch_bridge.tensors import is_array, map_leaves, on_host, to_jax, to_torch

Arrays = Mapping[str, Any]


def module_to_jax(
    module: torch.nn.Module,
    example_args: Sequence[Any] | torch.Tensor,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    operators: Mapping[Any, Rule] | None = None,
    device: jax.Device | None = None,
) -> tuple["JaxFunction", dict[str, jax.Array]]:
    """Turn a module into `(apply, params)`, where `apply(params, *args, **kwargs)` is pure JAX.

    Args:
      module: it is read as it stands, training mode included, and is not changed.
      example_args: a call's positional arguments. They fix shapes, dtypes and non-tensor values.
      example_kwargs: the same, for keyword arguments.
      operators: more rules, or other ones: a function of JAX arrays for each torch operator.
      device: where `params` go. By default, where the module's are.

    Returns:
      `apply`, and a flat dict with the names and layouts of `module.named_parameters()`.

    >>> apply, params = module_to_jax(torch.nn.Linear(3, 2), (torch.zeros(5, 3),))
    >>> params["weight"].shape, jax.jit(apply)(params, jnp.ones((5, 3))).shape
    ((2, 3), (5, 2))
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
    if any(
        isinstance(m, torch.jit.ScriptModule) or hasattr(m, "_orig_mod") for m in module.modules()
    ):
        raise TypeError("Convert the module as it was before torch.jit or torch.compile.")
    rules = RULES | {rule_name(op): rule for op, rule in (operators or {}).items()}
    params = to_jax(dict(module.named_parameters()), device)
    home = next((p.device for p in module.parameters()), None)
    example = to_torch((as_arguments(example_args), dict(example_kwargs or {})), home)
    return JaxFunction(module, example, rules), params


class JaxFunction:
    """The `apply` of `module_to_jax`. It keeps no link to the module.

    Attributes:
      buffers: the module's buffers when it was converted, by name.
    """

    def __init__(self, module: torch.nn.Module, example: Any, rules: Mapping[str, Rule]) -> None:
        self.__name__ = type(module).__name__
        # Copies, so that a tensor given twice is not taken for one argument.
        example = map_leaves(_fresh, example)
        flattened = Flattened(module, example)
        arguments = named_arguments(*example)
        tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        program = export(flattened, list(tensors.values()), rules)
        self._rules, self._seen, self._graph = rules, flattened.seen(), program.graph
        self._fixed = {name: x for name, x in arguments.items() if name not in tensors}
        parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers())
        self.buffers = on_host(buffers)
        self._expected = {
            "parameters": jax.tree.map(describe, parameters),
            "buffers": jax.tree.map(describe, buffers),
            "arguments": jax.tree.map(describe, tensors),
        }
        # A tied tensor has several paths, and goes by the first.
        first = {id(x): name for name, x in (parameters | buffers).items()}
        name_of = {
            path: first[id(x)]
            for named in (flattened.named_parameters, flattened.named_buffers)
            for path, x in named(remove_duplicate=False)
        }
        self._constants: dict[str, np.ndarray] = {}
        self._sources: list[str] = []
        argument_names = iter(tensors)
        for spec in program.graph_signature.input_specs:
            if spec.kind == InputKind.USER_INPUT:
                self._sources.append(next(argument_names))
            elif spec.target in name_of:
                self._sources.append(name_of[spec.target])
            else:
                self._sources.append(f"constant {spec.target}")
                self._constants[self._sources[-1]] = on_host(program.constants[str(spec.target)])
        results: Any = program.graph.output_node().args[0]
        specs = list(zip(program.graph_signature.output_specs, results, strict=True))
        returned = [node for spec, node in specs if spec.kind == OutputKind.USER_OUTPUT]
        count = len(returned) - len(self._seen["layers"])
        self._outputs, self._layers = returned[:count], returned[count:]
        self._updates = {
            name_of[str(spec.target)]: node
            for spec, node in specs
            if spec.kind == OutputKind.BUFFER_MUTATION
        }

    def __call__(
        self, params: Arrays, /, *args: Any, dropout_key: jax.Array | None = None, **kwargs: Any
    ) -> Any:
        """The module's output. A module with active dropout needs `dropout_key`."""
        return self._run([], params, self.buffers, args, kwargs, dropout_key)[0]

    def with_buffers(
        self,
        params: Arrays,
        buffers: Arrays,
        /,
        *args: Any,
        dropout_key: jax.Array | None = None,
        **kwargs: Any,
    ) -> tuple[Any, dict[str, Any]]:
        """The output with the given buffers, and the buffers as the call leaves them."""
        nodes = list(self._updates.values())
        output, updated = self._run(nodes, params, buffers, args, kwargs, dropout_key)
        return output, {**buffers, **dict(zip(self._updates, updated, strict=True))}

    def with_layers(
        self, params: Arrays, /, *args: Any, dropout_key: jax.Array | None = None, **kwargs: Any
    ) -> tuple[Any, dict[str, jax.Array]]:
        """The output, and the first array that each submodule returns, by the submodule's name."""
        output, layers = self._run(self._layers, params, self.buffers, args, kwargs, dropout_key)
        return output, dict(zip(self._seen["layers"], layers, strict=True))

    def _run(
        self, extra: list[Any], params: Arrays, buffers: Arrays, args: Any, kwargs: Any, key: Any
    ) -> tuple[Any, list[Any]]:
        values = {
            **self._checked("parameters", params),
            **self._checked("buffers", buffers),
            **self._checked("arguments", self._without_fixed(named_arguments(args, kwargs))),
            **self._constants,
        }
        inputs = [values[source] for source in self._sources]
        results = evaluate(self._graph, inputs, self._outputs + extra, self._rules, key)
        rest = iter(results)
        leaves = [next(rest) if x is None else x for x in self._seen["constants"]]
        return self._seen["structure"].unflatten(leaves), list(rest)

    def _without_fixed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        for name, fixed in self._fixed.items():
            given = arguments.pop(name, fixed)
            if is_array(given) or given != fixed:
                raise ValueError(
                    f"{name} is fixed at {fixed!r}, since the example was not a tensor. Leave it "
                    "out of the call, or convert the module with a tensor in its place."
                )
        return arguments

    def _checked(self, kind: str, given: Arrays) -> Arrays:
        if not isinstance(given, Mapping):
            raise TypeError(f"The {kind} are a dict by name, not a {type(given).__name__}.")
        expected = self._expected[kind]
        for name, value in given.items():
            if not is_array(value) and not isinstance(value, int | float) and name in expected:
                raise TypeError(
                    f"{name} is a {type(value).__name__}, not an array. Convert tensors with "
                    "torch_bridge.to_jax, and quantized weights with roundel.decode."
                )
        raise_mismatches(
            f"The {kind} do not fit {self.__name__} as it was converted",
            {name: x.shape for name, x in expected.items()},
            {name: np.shape(x) if name in expected else () for name, x in given.items()},
            hint="Shapes are fixed by the example. For any batch size, convert with a batch of one "
            "and use jax.vmap."
            if kind == "arguments"
            else "",
        )
        for name, value in given.items():
            is_float = jnp.issubdtype(jnp.result_type(value), jnp.inexact)
            if is_float and not jnp.issubdtype(expected[name].dtype, jnp.inexact):
                raise TypeError(f"{name} holds floats, but its example was {expected[name].dtype}.")
        return given


def as_arguments(args: Any) -> tuple[Any, ...]:
    """A tuple of positional arguments, from a sequence of them or from the only one."""
    return tuple(args) if isinstance(args, tuple | list) else (args,)


def named_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves of a call, under names such as `argument 0` and `argument mask`."""
    leaves = jax.tree.leaves_with_path((args, kwargs))
    return {f"argument {path_name(path[1:])}": leaf for path, leaf in leaves}


@torch.inference_mode(False)
def _fresh(x: Any) -> Any:
    if not torch.is_tensor(x):
        return x
    copy = x.detach().clone(memory_format=torch.contiguous_format)
    return copy.requires_grad_(copy.is_floating_point())
