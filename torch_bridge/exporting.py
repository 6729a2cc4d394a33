"""A torch module as a graph of operators that all have a JAX rule."""

import operator
import traceback
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torch_bridge.operators.table import Rule, find_rule

aten = torch.ops.aten
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DATA_DEPENDENT = (
    "depends on the values in a tensor, which a traced function cannot follow. Use masks and "
    "torch.where in its place, or convert the submodules around it."
)


def export(
    module: torch.nn.Module, tensors: Sequence[torch.Tensor], rules: Mapping[str, Rule]
) -> ExportedProgram:
    """Export `module`, and have torch rewrite each operator without a rule in simpler ones."""
    with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
        # Torch warns about a deprecated class in its own code.
        warnings.filterwarnings("ignore", message=".*LeafSpec.*")
        try:
            program = torch.export.export(module, tuple(tensors), strict=False)
        except GuardOnDataDependentSymNode as error:
            raise ValueError(_explain_branch(module, error)) from error
        if any(_lacks_rule(node, rules) for node in program.graph.nodes):
            _detach_no_grad_regions(program)
            program = program.run_decompositions(_decompositions(rules))
    _mend_lstm_states(program.graph)
    _check_supported(program, rules)
    return program


def _mend_lstm_states(graph: Graph) -> None:
    """Torch 2.11 traces an LSTM's final states with an axis too many, if the batch exceeds 1."""
    for node in graph.find_nodes(op="call_function", target=aten.lstm.input):
        output, *states = node.meta["val"]
        if states[0].dim() == 3:
            continue
        node.meta["val"] = (output, *(state.squeeze(1) for state in states))
        for item in node.users:
            item.meta["val"] = node.meta["val"][item.args[1]]
            if item.args[1] and any(user.op != "output" for user in item.users):
                raise ValueError(
                    f"Torch {torch.__version__} traces an LSTM's final state with a wrong shape, "
                    "and this module computes with that state. Upgrade to torch 2.13."
                )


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


def _explain_branch(root: torch.nn.Module, error: Exception) -> str:
    """Names the innermost layer that was running when export needed a tensor's value."""
    paths = {id(layer): path.partition(".")[2] for path, layer in root.named_modules()}
    running = [
        (layer, frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if id(layer := frame.f_locals.get("self")) in paths
    ]
    if not running:
        return f"A branch of the module {_DATA_DEPENDENT}"
    layer, file, line = running[-1]
    where = f"{paths[id(layer)] or 'the module itself'} ({type(layer).__name__})"
    if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) and layer.momentum is None:
        return (
            f"With momentum=None, {where} reads its count of batches as a Python number, which a "
            "traced function cannot follow. Give it a momentum, or call module.eval()."
        )
    return f"A branch or a number in {where}, at {file}:{line}, {_DATA_DEPENDENT}"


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
