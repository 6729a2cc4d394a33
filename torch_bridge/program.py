"""One call of a module as a pure graph, with a name for each tensor that goes in or comes out."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from roundel.rules import path_name
from torch_bridge.exporting import export
from torch_bridge.gradients import custom_backward_passes
from torch_bridge.operators.table import Rule
from torch_bridge.recording import run_recorded
from torch_bridge.sandbox import attributes_restored, random_state_restored
from torch_bridge.tensors import map_leaves


@dataclasses.dataclass(frozen=True)
class Program:
    """What export made of a call.

    Attributes:
      graph: operators that all have a rule, and write to nothing.
      sources: for each placeholder, the name of a parameter, a buffer, an argument or a constant.
      outputs: the tensors of the output.
      layers: each submodule's first output.
      updates: the new value of each buffer that the call writes to.
      structure: the output's containers.
      other_leaves: the output's leaves, with None for a tensor.
      written_parameters: the parameters that the call writes to.
      custom_backward_passes: the `torch.autograd.Function`s, of which only `forward` is here.
    """

    graph: Graph
    sources: list[str]
    outputs: list[Node]
    layers: dict[str, Node]
    updates: dict[str, Node]
    structure: Any
    other_leaves: list[Any]
    written_parameters: list[str]
    custom_backward_passes: list[str]


def trace(
    module: torch.nn.Module, example: Any, rules: Mapping[str, Rule]
) -> tuple[Program, dict[str, torch.Tensor]]:
    """The program for `example`, which is `(args, kwargs)`, and its constants by name."""
    arguments = tensor_arguments(example)
    flattened = _Flattened(module, example)
    with attributes_restored((module, example)), random_state_restored():
        exported = export(flattened, list(arguments.values()), rules)
    # A tied tensor has several paths, and goes by the first.
    first = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
    name_of = {path: first[id(x)] for path, x in _state(flattened).items()}
    sources: list[str] = []
    constants: dict[str, Any] = {}
    argument_names = iter(arguments)
    for spec in exported.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            sources.append(next(argument_names))
        elif spec.target in name_of:
            sources.append(name_of[spec.target])
        else:
            sources.append(f"constant {spec.target}")
            constants[sources[-1]] = exported.constants[str(spec.target)]
    results: Any = exported.graph.output_node().args[0]
    specs = list(zip(exported.graph_signature.output_specs, results, strict=True))
    returned = (node for spec, node in specs if spec.kind == OutputKind.USER_OUTPUT)
    source_of = dict(zip(exported.graph.find_nodes(op="placeholder"), sources, strict=True))
    written = [spec.target for spec, _ in specs if spec.kind == OutputKind.PARAMETER_MUTATION]
    seen = flattened.seen()
    program = Program(
        exported.graph,
        sources,
        outputs=[next(returned) for leaf in seen["other_leaves"] if leaf is None],
        layers={name: next(returned) for name in seen["layers"]},
        updates={
            name: node
            for name, node in zip(seen["buffers"], returned, strict=True)
            if source_of.get(_original(node)) != name
        },
        structure=seen["structure"],
        other_leaves=seen["other_leaves"],
        written_parameters=[name_of[str(path)] for path in written],
        custom_backward_passes=seen["custom_backward_passes"],
    )
    return program, constants


def named_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves of a call, under names such as `argument 0` and `argument mask`."""
    leaves = jax.tree.leaves_with_path((args, kwargs))
    return {f"argument {path_name(path[1:])}": leaf for path, leaf in leaves}


def tensor_arguments(call: Any) -> dict[str, torch.Tensor]:
    """The tensors among the `named_arguments` of `(args, kwargs)`."""
    return {name: x for name, x in named_arguments(*call).items() if torch.is_tensor(x)}


def with_tensors(call: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """`call` with copies of `tensors` for its own, since a module may write to its arguments."""
    pairs = zip(tensor_arguments(call).values(), tensors, strict=True)
    given = {id(example): x.clone() for example, x in pairs}
    return map_leaves(lambda x: given.get(id(x), x), call)


class _Flattened(torch.nn.Module):
    """Takes the tensors of a call, and gives those of its output, its layers and its buffers.

    Attributes:
      seen: returns what else the last run showed.
    """

    def __init__(self, module: torch.nn.Module, call: Any) -> None:
        super().__init__()
        self.module = module
        # Export undoes what `forward` assigns to attributes, but cannot see into a closure.
        seen: dict[str, Any] = {}
        self.seen, self.call = lambda: seen, lambda: call
        self.ids = {name: id(x) for name, x in _state(module).items()}

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = with_tensors(self.call(), tensors)
        with attributes_restored(self.module):
            before = _copy_buffers(self.module)
            state = _state(self.module)
            with _TracingRepairs({real: state[name] for name, real in self.ids.items()}):
                output, layers = run_recorded(self.module, lambda: self.module(*args, **kwargs))
            after = dict(self.module.named_buffers(remove_duplicate=False))
        # However the call wrote to a buffer, its name now leads to the new value.
        kept = [
            name for name, x in before.items() if name in after and after[name].shape == x.shape
        ]
        leaves, structure = jax.tree.flatten(output)
        outputs = list(filter(torch.is_tensor, leaves))
        self.seen().update(
            structure=structure,
            other_leaves=[None if torch.is_tensor(x) else x for x in leaves],
            layers=list(layers),
            buffers=kept,
            custom_backward_passes=custom_backward_passes(outputs),
        )
        return [*outputs, *layers.values(), *(after[name] for name in kept)]


def _state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, under each of their names."""
    named = (module.named_parameters, module.named_buffers)
    return {name: x for each in named for name, x in each(remove_duplicate=False)}


def _copy_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Give the module copies to write to. Export fails on a write to an input with two names."""
    copies = {id(x): x.clone() for x in module.buffers()}
    for layer in module.modules():
        layer._buffers.update({name: copies.get(id(x), x) for name, x in layer._buffers.items()})
    return dict(module.named_buffers())


def _original(node: Node) -> Node:
    """What `node` is a plain copy of, or else itself."""
    return node.all_input_nodes[0] if node.target is torch.ops.aten.clone.default else node


class _TracingRepairs(TorchFunctionMode):
    """Spells, in ways that export can follow, what it would lose."""

    def __init__(self, stand_ins: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.stand_ins = stand_ins

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A parameter or buffer that is reached through a list or a closure would be a constant.
        args, kwargs = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda x: self.stand_ins.get(id(x), x), (args, kwargs or {})
        )
        data: Any = torch.Tensor.data
        if func == data.__get__:
            return args[0].detach()
        if func == data.__set__:
            old, new = args
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise ValueError(
                    "forward assigns another shape or dtype to a tensor's .data, which export "
                    "cannot follow. Assign the new tensor itself."
                )
            old.detach().copy_(new.detach())
            return None
        # Only the forward code of an autograd.Function runs with forward-mode gradients off.
        if func is torch._C._set_grad_enabled and not torch._C._is_fwd_grad_enabled():
            # Export has not seen it turn gradients off, and would never see them come back on.
            with torch._C.DisableTorchFunction():
                return func(*args)
        return func(*args, **kwargs)
