"""Torch modules as pure JAX functions."""

import copy
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.custom_derivatives import SymbolicZero

from torch_bridge.faults import Fault, find_faults
from torch_bridge.interpreter import evaluate
from torch_bridge.mismatches import raise_mismatches
from torch_bridge.operators import RULES
from torch_bridge.operators.table import Rule, describe, rule_name
from torch_bridge.program import named_arguments, tensor_arguments, trace
from torch_bridge.tensors import is_array, map_leaves, on_host, to_jax, to_torch

Arrays = Mapping[str, Any]


def module_to_jax(
    module: torch.nn.Module,
    example_args: Sequence[Any] | torch.Tensor,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    operators: Mapping[Any, Rule] | None = None,
    device: jax.Device | None = None,
    check: bool | None = None,
) -> tuple["JaxFunction", dict[str, jax.Array]]:
    """Turn a module into `(apply, params)`, where `apply(params, *args, **kwargs)` is pure JAX.

    Args:
      module: it is read as it stands, training mode included, and is not changed.
      example_args: a call's positional arguments. They fix shapes, dtypes and non-tensor values.
      example_kwargs: the same, for keyword arguments.
      operators: more rules, or other ones: a function of JAX arrays for each torch operator.
      device: where `params` go. By default, where `to_jax` puts them.
      check: whether to run the exported graph against the module, in torch, over two calls. A wrong
        output is an error. Wrong gradients or state give a warning, and an error when they are
        asked for. By default the check is made if the call's tensors fit in 4 GiB.

    Returns:
      `apply`, and a flat dict with the names and layouts of `module.named_parameters()`.

    >>> apply, params = module_to_jax(torch.nn.Linear(3, 2), (torch.zeros(5, 3),))
    >>> params["weight"].shape, jax.jit(apply)(params, jnp.ones((5, 3))).shape
    ((2, 3), (5, 2))
    """
    apply, params = convert(module, example_args, example_kwargs, operators, device, check)
    if fault := apply._fault("output"):
        raise ValueError(fault.message)
    if apply._faults:
        warnings.warn("\n".join(fault.message for fault in apply._faults), stacklevel=2)
    return apply, params


def convert(
    module: torch.nn.Module,
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None,
    operators: Mapping[Any, Rule] | None = None,
    device: jax.Device | None = None,
    check: bool | None = None,
) -> tuple["JaxFunction", dict[str, jax.Array]]:
    """`module_to_jax`, which leaves it to the caller to report what the check found."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
    if any(
        isinstance(m, torch.jit.ScriptModule) or hasattr(m, "_orig_mod") for m in module.modules()
    ):
        raise TypeError("Convert the module as it was before torch.jit or torch.compile.")
    rules = RULES | {rule_name(op): rule for op, rule in (operators or {}).items()}
    params = to_jax(dict(module.named_parameters()), device)
    home = next((p.device for p in module.parameters()), None)
    example = to_torch((as_arguments(args), dict(kwargs or {})), home)
    return JaxFunction(module, example, rules, check), params


class JaxFunction:
    """The `apply` of `module_to_jax`. It keeps no link to the module.

    Attributes:
      buffers: the module's buffers when it was converted, by name.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        example: Any,
        rules: Mapping[str, Rule],
        check: bool | None = False,
    ) -> None:
        self.__name__ = type(module).__name__
        # Copies, so that a tensor given twice is not taken for one argument.
        example = map_leaves(_fresh, example)
        self._program, constants = trace(module, example, rules)
        self._rules, self._constants = rules, on_host(constants)
        tensors = tensor_arguments(example)
        self._fixed = {k: x for k, x in named_arguments(*example).items() if k not in tensors}
        parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers())
        self.buffers = on_host(buffers)
        self._expected = {
            "parameters": jax.tree.map(describe, parameters),
            "buffers": jax.tree.map(describe, buffers),
            "arguments": jax.tree.map(describe, tensors),
        }
        self._faults = find_faults(module, example, self._program, constants, rules, check)

    def __call__(
        self, params: Arrays, /, *args: Any, dropout_key: jax.Array | None = None, **kwargs: Any
    ) -> Any:
        """The module's output. A module with active dropout needs `dropout_key`."""
        return self._run({}, params, self.buffers, args, kwargs, dropout_key)[0]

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
        if fault := self._fault("state"):
            raise ValueError(fault.message)
        updates = self._program.updates
        output, updated = self._run(updates, params, buffers, args, kwargs, dropout_key)
        return output, {**buffers, **updated}

    def with_layers(
        self, params: Arrays, /, *args: Any, dropout_key: jax.Array | None = None, **kwargs: Any
    ) -> tuple[Any, dict[str, jax.Array]]:
        """The output, and the first array that each submodule returns, by the submodule's name."""
        return self._run(self._program.layers, params, self.buffers, args, kwargs, dropout_key)

    def _fault(self, stage: str) -> Fault | None:
        return next((fault for fault in self._faults if fault.stage == stage), None)

    def _run(
        self,
        extra: Mapping[str, torch.fx.Node],
        params: Arrays,
        buffers: Arrays,
        args: Any,
        kwargs: Any,
        key: jax.Array | None,
    ) -> tuple[Any, dict[str, Any]]:
        program = self._program
        values = {
            **self._checked("parameters", params),
            **self._checked("buffers", buffers),
            **self._checked("arguments", self._without_fixed(named_arguments(args, kwargs))),
            **self._constants,
        }
        inputs = [values[source] for source in program.sources]
        nodes = [*program.outputs, *extra.values()]
        results = evaluate(program.graph, inputs, nodes, self._rules, key)
        if fault := self._fault("gradient"):
            suspects = [jnp.asarray(values[name]) for name in fault.names]
            results = [_guarded(fault.message, y, suspects) for y in results]
        rest = iter(results)
        leaves = [next(rest) if x is None else x for x in program.other_leaves]
        return program.structure.unflatten(leaves), dict(zip(extra, rest, strict=True))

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


def unguarded(function: JaxFunction) -> tuple[JaxFunction, list[Fault]]:
    """A function that refuses nothing, so that its errors can be measured, and its known faults."""
    willing = copy.copy(function)
    willing._faults = []
    return willing, function._faults


def as_arguments(args: Any) -> tuple[Any, ...]:
    """A tuple of positional arguments, from a sequence of them or from the only one."""
    return tuple(args) if isinstance(args, tuple | list) else (args,)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guarded(message: str, result: jax.Array, suspects: list[jax.Array]) -> jax.Array:
    """`result`, which raises `message` if it is differentiated with respect to a suspect."""
    return result


@functools.partial(_guarded.defjvp, symbolic_zeros=True)
def _guarded_tangent(message: str, primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    if not all(isinstance(tangent, SymbolicZero) for tangent in tangents[1]):
        raise ValueError(message)
    return primals[0], tangents[0]


@torch.inference_mode(False)
def _fresh(x: Any) -> Any:
    if not torch.is_tensor(x):
        return x
    fresh = x.detach().clone(memory_format=torch.contiguous_format)
    return fresh.requires_grad_(fresh.is_floating_point())
