"""From a call with any arguments (plain values, `QArray`s, nnx objects) to a jaxpr, and back."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.extend import core

from roundel.arrays.qarray import decode, is_qarray
from roundel.formats.base import Format
from roundel.optim.stacking import StackedLike, Stacking
from roundel.rules import path_name


@dataclasses.dataclass(frozen=True)
class Input:
    """One array that the traced function takes."""

    value: Any
    name: str | None
    """Its path in `params`; None for the other arguments."""
    stored: Format | None
    """The format of the `QArray` that it was decoded from."""


@dataclasses.dataclass(frozen=True)
class Traced:
    """One call. The jaxpr gives the result's arrays, then those of the nnx state that changed."""

    jaxpr: core.ClosedJaxpr
    inputs: list[Input]
    rebuild: Callable[[Sequence[Any]], tuple[Any, Any]]
    """From the jaxpr's outputs to (result, changed state)."""
    nodes: list[Any]
    stacked: dict[str, tuple[int, ...]] | None = None
    """Each leaf's axes of layers and experts, if the caller has given them."""

    @property
    def values(self) -> list[Any]:
        return [each.value for each in self.inputs]

    def finish(self, outputs: Sequence[Any]) -> Any:
        """The function's result. The caller's nnx objects change as the function changed them."""
        result, changed = self.rebuild(outputs)
        for index, state in changed.items():
            if isinstance(state, nnx.Variable):
                self.nodes[index].update_from_state(state)
            else:
                nnx.update(self.nodes[index], state)
        return result


def trace(
    fn: Callable[..., Any], params: Any, args: Any, kwargs: Any, stacked: StackedLike = None
) -> Traced:
    """Trace `fn(params, *args, **kwargs)`. Whatever is not an array reaches `fn` as it is."""
    fn, params, args = unbound(fn, params, args)
    leaves, treedef = jax.tree.flatten_with_path((params, args, kwargs), _is_node_or_qarray)
    places = [place for place, (_, leaf) in enumerate(leaves) if _is_node(leaf)]
    nodes = [leaves[place][1] for place in places]
    # One split for all, so that variables shared between arguments stay shared.
    graph, state = nnx.split(nodes, graph=True)
    others = [None if _is_node(leaf) else leaf for _, leaf in leaves]
    arrays, fill = _take_arrays((others, state))

    def name_of(path: Any) -> str | None:
        in_state, index, *inner = path
        argument, *outer = leaves[places[index.key] if in_state.idx else index.idx][0]
        return (path_name((*outer, *inner)) or "params") if argument.idx == 0 else None

    inputs = [
        Input(_decoded(x), name_of(path), x.format if is_qarray(x) else None) for path, x in arrays
    ]
    rebuilders = []

    def flat(*values: Any) -> list[Any]:
        filled, inner_state = fill(values)
        copies = nnx.merge(graph, inner_state)
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(inner_state)}
        for place, copy in zip(places, copies, strict=True):
            filled[place] = copy
        inner_params, inner_args, inner_kwargs = jax.tree.unflatten(treedef, filled)
        result = fn(inner_params, *inner_args, **inner_kwargs)
        outputs, rebuild = _take_arrays((result, _changes(copies, before)), is_leaf=None)
        rebuilders.append(rebuild)
        return [value for _, value in outputs]

    jaxpr = jax.make_jaxpr(flat)(*(each.value for each in inputs))
    return Traced(jaxpr, inputs, rebuilders[0], nodes, _stacked_axes(stacked, inputs))


def _stacked_axes(stacked: StackedLike, inputs: list[Input]) -> dict[str, tuple[int, ...]] | None:
    if stacked is None:
        return None
    leaves = {x.name: np.broadcast_to(0, x.value.shape) for x in inputs if x.name is not None}
    stacking = Stacking.of(stacked)
    if list(leaves) == ["params"]:  # A bare array, which has no path for an optimizer.
        return {"params": stacking.over(leaves["params"])[0]}
    return dict(zip(sorted(leaves), stacking.over(leaves), strict=True))


def unbound(fn: Callable[..., Any], params: Any, args: Any) -> tuple[Callable[..., Any], Any, Any]:
    """An nnx module, or a method of one, brings its own weights. They become the first argument."""
    if not isinstance(module := getattr(fn, "__self__", fn), nnx.Module):
        return fn, params, args
    method = type(module).__call__ if fn is module else fn.__func__  # type: ignore[attr-defined]
    return method, module, (params, *args)


def _changes(nodes: list[Any], before: dict[Any, list[Any]]) -> Any:
    """The state that is new, or holds other arrays than before."""
    return nnx.from_flat_state(
        (path, x)
        for path, x in nnx.to_flat_state(nnx.state(nodes, graph=True))
        if list(map(id, jax.tree.leaves(x))) != list(map(id, before.get(path, ())))
    )


def _take_arrays(
    tree: Any, is_leaf: Callable[[Any], bool] | None = is_qarray
) -> tuple[list[tuple[Any, Any]], Callable[[Sequence[Any]], Any]]:
    """A tree's arrays with their paths, and a function that puts others in their places."""
    leaves, treedef = jax.tree.flatten_with_path(tree, is_leaf)
    count = len(leaves)
    rest = {i: leaf for i, (_, leaf) in enumerate(leaves) if not _is_array(leaf)}

    def fill(values: Sequence[Any]) -> Any:
        remaining = iter(values)
        merged = [rest[i] if i in rest else next(remaining) for i in range(count)]
        return jax.tree.unflatten(treedef, merged)

    return [pair for i, pair in enumerate(leaves) if i not in rest], fill


def _decoded(x: Any) -> Any:
    if is_qarray(x) and isinstance(x.codes, jax.ShapeDtypeStruct):
        return jax.eval_shape(decode, x)
    return decode(x) if is_qarray(x) else x


def _is_array(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return x.dtype.kind not in "OSU"
    return isinstance(x, jax.Array | jax.ShapeDtypeStruct) or is_qarray(x)


def _is_node(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _is_node_or_qarray(x: Any) -> bool:
    return _is_node(x) or is_qarray(x)
