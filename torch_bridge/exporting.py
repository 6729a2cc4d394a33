"""A torch module as a graph of operators that all have a JAX rule."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torch_bridge.operators.table import Rule, find_rule
from torch_bridge.recording import run_recorded
from torch_bridge.tensors import map_leaves

aten = torch.ops.aten
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DATA_DEPENDENT = (
    "depends on the values in a tensor, which a traced function cannot follow. Use masks and "
    "torch.where in its place, or convert the submodules around it."
)


class Flattened(torch.nn.Module):
    """A module that takes the tensors of a call, and gives its outputs and its layers' in lists.

    Attributes:
      seen: returns what else the last run gave: the output's `structure`, its leaves that are not
        tensors (`constants`, with None for a tensor), and the names of the `layers`.
    """

    def __init__(self, module: torch.nn.Module, call: Any) -> None:
        super().__init__()
        self.module = module
        # Export undoes what `forward` assigns to attributes, but cannot see into a closure.
        seen: dict[str, Any] = {}
        self.seen, self.call = lambda: seen, lambda: call

    def forward(self, *tensors: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        examples = filter(torch.is_tensor, jax.tree.leaves(self.call()))
        # Copies, since the module may write to its arguments.
        given = {id(example): x.clone() for example, x in zip(examples, tensors, strict=True)}
        args, kwargs = map_leaves(lambda x: given.get(id(x), x), self.call())
        output, layers = run_recorded(self.module, lambda: self.module(*args, **kwargs))
        leaves, structure = jax.tree.flatten(output)
        constants = [None if torch.is_tensor(x) else x for x in leaves]
        self.seen().update(structure=structure, constants=constants, layers=list(layers))
        outputs = list(filter(torch.is_tensor, leaves))
        if names := _custom_backward_passes(outputs):
            warnings.warn(
                f"Export leaves out the backward pass of {', '.join(names)}, so JAX differentiates "
                "the forward code. If that is not the same, use torch.library.custom_op, and give "
                "it a jax.custom_vjp in operators=.",
                stacklevel=1,
            )
        return outputs, list(layers.values())


def _custom_backward_passes(outputs: Sequence[torch.Tensor]) -> list[str]:
    """The name of each `torch.autograd.Function` that the outputs come through."""
    reached: set[Any] = set()
    pending: list[Any] = [y.grad_fn for y in outputs]
    while pending:
        if (step := pending.pop()) is not None and step not in reached:
            reached.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    kinds = {step._forward_cls for step in reached if hasattr(step, "_forward_cls")}
    # A custom operator's rule brings its own gradient.
    return sorted(kind.__name__ for kind in kinds if not kind.__name__.startswith("Generated"))


def export(
    module: Flattened, tensors: Sequence[torch.Tensor], rules: Mapping[str, Rule]
) -> ExportedProgram:
    """Export `module`, and have torch rewrite each operator without a rule in simpler ones."""
    with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
        # Torch warns about its own code: recurrent layers' weight lists, and a deprecated class.
        warnings.filterwarnings("ignore", message=".*_flat_weights.*")
        warnings.filterwarnings("ignore", message=".*LeafSpec.*")
        try:
            program = torch.export.export(module, tuple(tensors), strict=False)
        except GuardOnDataDependentSymNode as error:
            raise ValueError(f"A branch of the module {_DATA_DEPENDENT}") from error
        if any(_lacks_rule(node, rules) for node in program.graph.nodes):
            _detach_no_grad_regions(program)
            program = program.run_decompositions(_decompositions(rules))
    _check_supported(program, rules)
    return program


def last_users(graph: Graph, outputs: Sequence[Node]) -> dict[Node, Node | None]:
    """For each node that the outputs need, the last node to read it."""
    last_user: dict[Node, Node | None] = dict.fromkeys(outputs)
    for node in reversed(graph.nodes):
        if node in last_user:
            for source in node.all_input_nodes:
                last_user.setdefault(source, node)
    return last_user


def layer_of(node: Node) -> str:
    """The dotted name of the innermost submodule that ran `node`."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return paths[-1].partition(".")[2] if paths else ""


def _lacks_rule(node: Node, rules: Mapping[str, Rule]) -> bool:
    return node.op == "call_function" and find_rule(node.target, rules) is None


def _check_supported(program: ExportedProgram, rules: Mapping[str, Rule]) -> None:
    needed = last_users(program.graph, [program.graph.output_node()])
    missing: dict[str, str] = {}
    dynamic = []
    for node in filter(needed.__contains__, program.graph.nodes):
        where = f"{node.target}, in {layer_of(node) or 'the module itself'}"
        if node.meta.get("unbacked_bindings"):
            dynamic.append(f"The shape or the number from {where}, {_DATA_DEPENDENT}")
        elif _lacks_rule(node, rules) and not isinstance(node.meta.get("val"), _SYMBOLS):
            missing.setdefault(str(node.target), where)
    lines = dynamic[:1]
    if missing:
        example = f'module_to_jax(..., operators={{"{next(iter(missing))}": function}})'
        lines += ["These operators have no JAX rule:", *(f"  {x}" for x in missing.values())]
        lines.append(f"Give each one a function of JAX arrays: {example}.")
    if lines:
        raise ValueError("\n".join(lines))


def _decompositions(rules: Mapping[str, Rule]) -> dict[Any, Any]:
    table = dict(torch.export.default_decompositions().items())
    # Torch can rewrite these as well, but does not by default.
    extra = [aten.grid_sampler_2d, aten.col2im, aten.max_unpool2d, aten.max_unpool3d]
    table.update(torch._decomp.get_decompositions(extra))
    return {op: rewrite for op, rewrite in table.items() if find_rule(op, rules) is None}


def _detach_no_grad_regions(program: ExportedProgram) -> None:
    """Decomposing inlines `torch.no_grad()` regions, and would let gradients through them."""
    graph = program.graph
    for region in graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.wrap_with_set_grad_enabled
    ):
        grad_enabled, body = region.args[:2]
        if grad_enabled:
            continue
        inner = operator.attrgetter(body.target)(program.graph_module)
        output = inner.graph.output_node()
        with inner.graph.inserting_before(output):
            for result in output.all_input_nodes:
                detached = inner.graph.call_function(aten.detach.default, (result,))
                output.replace_input_with(result, detached)
        inner.recompile()
