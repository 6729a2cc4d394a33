"""A torch module as a graph of operators that all have a JAX rule."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from torch_bridge.operators.table import Rule, find_rule
from torch_bridge.recording import run_recorded

aten = torch.ops.aten


class Flattened(torch.nn.Module):
    """A module that takes a list of tensors, and gives its outputs and its layers' as two lists."""

    def __init__(self, module: torch.nn.Module, example: Any) -> None:
        super().__init__()
        self.module = module
        leaves, structure = jax.tree.flatten(example)
        # Export undoes what `forward` assigns to attributes, but cannot see into a closure.
        seen: dict[str, Any] = {}
        self.seen = lambda: seen
        self.rebuild = lambda tensors: structure.unflatten(fill_tensors(leaves, tensors))

    def forward(self, *tensors: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        output, layers = run_recorded(self.module, *self.rebuild(tensors))
        leaves, structure = jax.tree.flatten(output)
        constants = [None if isinstance(x, torch.Tensor) else x for x in leaves]
        self.seen().update(structure=structure, constants=constants, layers=list(layers))
        return [x for x in leaves if isinstance(x, torch.Tensor)], list(layers.values())


def fill_tensors(leaves: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """`leaves`, with `values` in turn in the places of tensors and of None."""
    rest = iter(values)
    return [next(rest) if x is None or isinstance(x, torch.Tensor) else x for x in leaves]


def export(
    module: Flattened, tensors: Sequence[torch.Tensor], rules: Mapping[str, Rule]
) -> ExportedProgram:
    """Export `module`, and have torch rewrite each operator without a rule in simpler ones."""
    with warnings.catch_warnings(), torch.inference_mode(False), torch.enable_grad():
        # Torch warns about its own code: recurrent layers' weight lists, and a deprecated class.
        warnings.filterwarnings("ignore", message=".*_flat_weights.*")
        warnings.filterwarnings("ignore", message=".*LeafSpec.*")
        # Copies, so that a tensor given twice is not taken for one argument.
        copies = [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]
        program = torch.export.export(module, tuple(copies), strict=False)
        if _unsupported(program, rules):
            _detach_no_grad_regions(program)
            program = program.run_decompositions(_decompositions(rules))
    if missing := _unsupported(program, rules):
        listed = "".join(f"\n  {name}, in {layer}" for name, layer in missing.items())
        raise ValueError(
            f"These operators have no JAX rule:{listed}\nGive each one a function of JAX arrays: "
            f'module_to_jax(..., operators={{"{next(iter(missing))}": function}}).'
        )
    return program


def layer_of(node: Node) -> str:
    """The dotted name of the innermost submodule that ran `node`."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return paths[-1].partition(".")[2] if paths else ""


def _unsupported(program: ExportedProgram, rules: Mapping[str, Rule]) -> dict[str, str]:
    missing: dict[str, str] = {}
    for node in program.graph.nodes:
        if node.op == "call_function" and find_rule(node.target, rules) is None:
            missing.setdefault(str(node.target), layer_of(node) or "the module's own forward")
    return missing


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
            output.args = torch.fx.map_arg(
                output.args, lambda x, g=inner.graph: g.call_function(aten.detach.default, (x,))
            )
        inner.recompile()
