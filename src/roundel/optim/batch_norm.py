"""Batch-norm statistics measured afresh, for flax's linen and nnx."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from roundel.optim.leafwise import widen


def reestimate_batch_norm(
    model: Any, variables: Any, batches: Iterable[Any], **options: Any
) -> Any:
    """`variables` with each batch-norm layer's mean and variance averaged over `batches`.

    The model runs as in evaluation, except that batch norm uses each batch's own statistics.
    Variances are biased, batches weigh by their size, and the spread between batches is not added.

    Args:
      model, variables: a linen module and its variables, or the two results of `nnx.split`.
      batches: the model's inputs, with samples on axis 0; a tuple is several arguments.
      **options: further arguments of the model that select evaluation, such as `train=False`.

    >>> layer, x = linen.BatchNorm(use_running_average=True), jnp.array([[1.0], [5.0]])
    >>> stats = reestimate_batch_norm(layer, layer.init(jax.random.key(0), x), [x])["batch_stats"]
    >>> stats["mean"].item(), stats["var"].item()
    (3.0, 4.0)
    """
    is_linen = isinstance(model, linen.Module)
    if not is_linen and not isinstance(model, nnx.GraphDef):
        raise TypeError(
            f"Pass a linen module and its variables, or *nnx.split(model), not {type(model)}."
        )
    measure = jax.jit(functools.partial(_in_linen if is_linen else _in_nnx, model, options))
    average: Any = None
    samples = 0
    for batch in batches:
        size = len(jax.tree.leaves(batch)[0])
        if size:
            measured = widen(measure(variables, *(batch if isinstance(batch, tuple) else (batch,))))
            samples += size
            average = _mix(measured if average is None else average, measured, size / samples)
    if not jax.tree.leaves(average):
        return variables
    if not is_linen:
        return nnx.merge_state(variables, average)
    return type(variables)({**variables, **average})


@jax.jit
def _mix(average: Any, new: Any, share: float) -> Any:
    return jax.tree.map(lambda a, n: a + (share * (n - a)).astype(a.dtype), average, new)


def _in_linen(model: linen.Module, options: dict[str, Any], variables: Any, *inputs: Any) -> Any:
    def use_batch(call: Any, args: tuple[Any, ...], kwargs: dict[str, Any], context: Any) -> Any:
        layer = context.module
        if isinstance(layer, linen.BatchNorm) and context.method_name == "__call__":
            x = widen(args[0] if args else kwargs["x"])
            features = {int(axis) % x.ndim for axis in jax.tree.leaves(layer.axis)}
            axes = tuple(axis for axis in range(x.ndim) if axis not in features)
            layer.put_variable("batch_stats", "mean", jnp.mean(x, axes, where=kwargs.get("mask")))
            layer.put_variable("batch_stats", "var", jnp.var(x, axes, where=kwargs.get("mask")))
        return call(*args, **kwargs)

    with linen.intercept_methods(use_batch):
        return model.apply(variables, *inputs, mutable=["batch_stats"], **options)[1]


def _in_nnx(graph: Any, options: dict[str, Any], state: Any, *inputs: Any) -> Any:
    model = nnx.merge(graph, state, copy=True)
    model.eval()
    layers = [layer for _, layer in nnx.iter_modules(model) if isinstance(layer, nnx.BatchNorm)]
    for layer in layers:
        layer.use_running_average, layer.momentum = False, 0.0
    model(*inputs, **options)
    return nnx.state(model, nnx.BatchStat)
