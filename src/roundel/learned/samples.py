"""Calibration data: its checks, its batches, and compiled loops over it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from roundel.arrays import noise
from roundel.rules import path_name


class Samples(NamedTuple):
    """Pytrees with samples on axis 0. A leaf with one entry there, or a scalar, serves them all."""

    inputs: Any
    side_inputs: tuple[Any, ...] = ()
    targets: Any = None
    mask: Any = None
    """None, or a tree like `targets` with an array or None at each leaf."""

    @classmethod
    def checked(
        cls, inputs: Any, side_inputs: Any = (), targets: Any = None, mask: Any = None
    ) -> "Samples":
        if not isinstance(side_inputs, tuple | list):
            raise TypeError("side_inputs is a tuple of further arguments. Write side_inputs=(x,).")
        samples = jax.tree.map(_as_array, cls(inputs, tuple(side_inputs), targets, mask))
        first = next(iter(jax.tree.leaves(samples.inputs)), np.zeros(()))
        if not first.ndim or not len(first):
            raise ValueError("There are no samples. Give inputs that have them on axis 0.")
        for path, leaf in jax.tree.leaves_with_path(samples):
            may_serve_all = path[0].name in ("side_inputs", "mask")
            if leaf.shape[:1] not in [(len(first),), *([(), (1,)] if may_serve_all else [])]:
                raise ValueError(
                    f"{path_name(path)} has the shape {leaf.shape}, but the inputs hold "
                    f"{len(first)} samples. Put the same samples on axis 0 of each array; what "
                    "they all share goes in side_inputs, with a first axis of 1."
                )
        if targets is None or mask is None:
            return samples
        return samples._replace(mask=mask_tree(samples.mask, samples.targets))

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.inputs)[0])

    @property
    def arguments(self) -> tuple[Any, ...]:
        return (self.inputs, *self.side_inputs)

    def take(self, index: Any) -> "Samples":
        return jax.tree.map(lambda x: x[index] if self._has_rows(x) else x, self)

    def example(self, batch_size: int) -> "Samples":
        """The shapes and dtypes of one batch."""

        def like(x: Array) -> jax.ShapeDtypeStruct:
            shape = (batch_size, *x.shape[1:]) if self._has_rows(x) else x.shape
            return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(x.dtype))

        return jax.tree.map(like, self)

    def _has_rows(self, x: Array) -> bool:
        return x.shape[:1] == (self.size,)


def floats(tree: PyTree) -> list[Array]:
    """The leaves that can have a gradient."""
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]


def with_floats(tree: PyTree, leaves: Sequence[Array]) -> PyTree:
    """`tree`, with these in place of its first `floats`."""
    rest = iter(leaves)
    return jax.tree.map(lambda x: next(rest, x) if floats(x) else x, tree)


def spread(batch: Array) -> Array:
    """Under `jit`, share a batch's samples among this process's devices, if they divide evenly."""
    devices = jax.local_devices()
    if len(devices) == 1 or len(batch) % len(devices):
        return batch
    mesh = jax.sharding.Mesh(np.array(devices), ("samples",))
    return lax.with_sharding_constraint(batch, jax.NamedSharding(mesh, jax.P("samples")))


def in_order(count: int, batch_size: int) -> np.ndarray:
    """Batches that cover every sample. The last is filled up from the start."""
    return (np.arange(-(-count // batch_size) * batch_size) % count).reshape(-1, batch_size)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def at_random(key: Array, count: int, batch_size: int, steps: int, replace: bool) -> Array:
    """A batch for each step: independent draws, or else shuffled passes over the samples."""
    if replace:
        drawn = (noise.uniform(key, (steps, batch_size)) * count).astype(jnp.int32)
        return jnp.minimum(drawn, count - 1)
    batches = count // batch_size
    passes = jnp.argsort(noise.uniform(key, (-(-steps // batches), count)))
    return passes[:, : batches * batch_size].reshape(-1, batch_size)[:steps]


def fold(
    body: Callable[..., Any], carry: Any, context: Any, samples: Samples, order: Any, limit: int
) -> Any:
    """Run `carry = body(carry, context, batch, step)` for each row of `order`, in a compiled loop.

    Host arrays of more than `limit` bytes reach the device in parts, a run of batches at a time.
    `body` must hash by value to share a compilation, and `carry` is used up.
    """
    on_host = sum(x.nbytes for x in jax.tree.leaves(samples) if isinstance(x, np.ndarray))
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((carry, samples, order)))
    steps, batch_size = order.shape
    if traced or on_host <= limit:
        return _loop(body, carry, context, samples, order, 0, steps)
    length = min(steps, max(1, limit * samples.size // (on_host * batch_size)))
    order, places = np.asarray(order), in_order(length * batch_size, batch_size)
    for first in range(0, steps, length):
        # Every part has one shape, so that the loop compiles once.
        part = samples.take(np.resize(order[first : first + length], places.size))
        carry = _loop(body, carry, context, part, places, first, min(length, steps - first))
        jax.block_until_ready(carry)  # Or the next parts would queue up on the device.
    return carry


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _loop(
    body: Any, carry: Any, context: Any, samples: Samples, order: Array, first: int, length: int
) -> Any:
    def step(index: Array, carry: Any) -> Any:
        return body(carry, context, samples.take(order[index]), first + index)

    return lax.fori_loop(0, length, step, carry)


def _as_array(x: Any) -> Any:
    if isinstance(x, jax.Array | np.ndarray):
        return x
    if not isinstance(x, int | float | np.generic):
        raise TypeError(
            f"Calibration data is made of JAX or NumPy arrays, not {type(x).__name__}. Convert it, "
            "or close over it in the block's function."
        )
    return np.asarray(x)


def mask_tree(mask: Any, targets: Any) -> Any:
    """A mask or None for each target, after checking that they fit."""

    def checked(target: Array, mask: Any) -> Any:
        if mask is not None and mask.shape[1:] != target.shape[1 : mask.ndim]:
            raise ValueError(
                f"A mask of shape {mask.shape} does not lead a target of shape {target.shape}. "
                "Give it the target's first axes, or give a tree like the targets, with None "
                "where nothing is padding."
            )
        return mask

    if mask is None or isinstance(mask, jax.Array | np.ndarray):
        return jax.tree.map(lambda target: checked(target, mask), targets)
    return jax.tree.map(checked, targets, mask)
