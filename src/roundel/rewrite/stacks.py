"""Finding the axes along which a model stacks its layers and experts."""

import collections
import posixpath
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import PyTree

from roundel.ops.bilinear import FORWARD
from roundel.rewrite import experts
from roundel.rewrite.origins import View
from roundel.rewrite.plan import plan_of
from roundel.rewrite.tracing import trace


def stacked_axes(
    fn: Callable[..., Any], params: PyTree, /, *args: object, **kwargs: object
) -> dict[str, tuple[int, ...]]:
    """For each float leaf of `params`, the axes that count layers or experts.

    It traces `fn(params, *args, **kwargs)`, and runs nothing. Pass the result as `stacked=` to a
    shadow or an optimizer, which then shares no scale between two layers or two experts.

    An axis counts layers if a loop steps along it, or if the model takes each of its indices. It
    counts experts if `quantize_matmuls` would give each index its own scales, or if it is the same
    axis of such a weight's sibling, as of the experts' biases.

    Args:
      fn: the model or its loss, as for `quantize_matmuls`.
      params: its first argument.
      *args, **kwargs: its other arguments.

    >>> import jax
    >>> def model(params, x):
    ...     x, _ = jax.lax.scan(lambda x, bias: (x + bias, None), x, params["biases"])
    ...     return x @ params["head"]
    >>> stacked_axes(model, {"biases": jnp.ones((3, 8)), "head": jnp.ones((8, 2))}, jnp.ones(8))
    {'biases': (0,), 'head': ()}
    """
    traced = trace(fn, params, args, kwargs)
    plan = plan_of(traced)
    shapes = {
        each.name: each.value.shape
        for each in traced.inputs
        if each.name is not None and jnp.issubdtype(each.value.dtype, jnp.inexact)
    }
    found = collections.defaultdict[str, set[int]](set)
    taken = collections.Counter[tuple[str, int]]()
    for view, axes, is_step in plan.slices:
        for axis in axes:
            taken[view.name, axis] += 1
            if is_step or taken[view.name, axis] >= view.shape[axis]:
                found[view.name].add(axis)
    uses = [(site, view) for site in plan.sites if site.stage == FORWARD for view in site.weight]
    others = shapes.keys() - {view.name for _, view in uses}
    for site, view in uses:
        of_experts = experts.leaf_axes(site, view) | view.picked
        found[view.name] |= of_experts | view.dropped
        for name in others if of_experts else ():
            found[name] |= {a for a in of_experts if _is_bias(name, shapes[name], view, a)}
    # A bare array has no path, though rules for products call it "params".
    is_bare = hasattr(params, "shape")
    return {"" if is_bare else name: tuple(sorted(found[name])) for name in shapes}


def _is_bias(name: str, shape: tuple[int, ...], weight: View, axis: int) -> bool:
    """Whether a leaf lies beside a weight, and holds a smaller array for each index of `axis`."""
    folders = {posixpath.dirname(each.replace(".", "/")) for each in (name, weight.name)}
    is_smaller = axis + 1 < len(shape) < len(weight.shape)
    return len(folders) == 1 and is_smaller and shape[: axis + 1] == weight.shape[: axis + 1]
