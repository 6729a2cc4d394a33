"""Runs an exported torch graph on JAX arrays."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.fx import Graph, Node, map_arg

from torch_bridge.exporting import last_users, layer_of
from torch_bridge.integers import held_arguments
from torch_bridge.operators.table import Rule, describe, find_rule

# Where and how a tensor is stored is JAX's business.
_STORAGE_OPTIONS = {"device", "layout", "memory_format", "non_blocking", "pin_memory"}


def evaluate(
    graph: Graph,
    inputs: Sequence[Any],
    outputs: Sequence[Node],
    rules: Mapping[str, Rule],
    key: jax.Array | None,
) -> list[Any]:
    """The values of `outputs`, given one input for each placeholder. Nothing else is computed."""
    last_user = last_users(graph, outputs)
    placeholders = graph.find_nodes(op="placeholder")
    values = {
        node: _as_recorded(x, _recorded(node))
        for node, x in zip(placeholders, inputs, strict=True)
        if node in last_user
    }
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for index, node in enumerate(graph.nodes):
            if node.op != "call_function" or node not in last_user:
                continue
            layer = layer_of(node)
            try:
                with jax.named_scope(layer) if layer else contextlib.nullcontext():
                    values[node] = _call(node, values, rules, key, index)
            except (TypeError, ValueError) as error:
                error.add_note(f"While running {node.target} of {layer or 'the module'} in JAX.")
                raise
            for source in node.all_input_nodes:
                if last_user[source] is node:
                    del values[source]
    return [values[node] for node in outputs]


def _call(
    node: Node, values: Mapping[Node, Any], rules: Mapping[str, Rule], key: Any, index: int
) -> Any:
    rule = find_rule(node.target, rules)
    assert rule is not None  # Export has checked.
    args, options = map_arg(held_arguments(node), values.__getitem__)
    kwargs: dict[str, Any] = {k: v for k, v in options.items() if k not in _STORAGE_OPTIONS}
    recorded, wanted = _recorded(node), _keyword_only(rule)
    if "result" in wanted:
        kwargs["result"] = recorded
    if "traced" in wanted:
        kwargs["traced"] = node.all_input_nodes[0].meta["val"]
    if "key" in wanted:
        kwargs["key"] = None if key is None else jax.random.fold_in(key, index)
    return _as_recorded(rule(*args, **kwargs), recorded)


def _keyword_only(rule: Rule) -> set[str]:
    if not inspect.isfunction(rule):
        return set()
    parameters = inspect.signature(rule).parameters.values()
    return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}


def _recorded(node: Node) -> Any:
    value = node.meta.get("val")
    if isinstance(value, tuple | list):
        return [describe(x) if isinstance(x, torch.Tensor) else None for x in value]
    return describe(value) if isinstance(value, torch.Tensor) else None


def _as_recorded(value: Any, recorded: Any) -> Any:
    """Give a result the dtype that torch gave it, so that no rule has to know torch's promotion."""
    if recorded is None or value is None:
        return value
    if isinstance(recorded, list):
        return [_as_recorded(*pair) for pair in zip(value, recorded, strict=True)]
    if jnp.shape(value) != recorded.shape:
        raise ValueError(f"The rule gave shape {jnp.shape(value)}, and torch {recorded.shape}.")
    return jnp.asarray(value, recorded.dtype)
