"""A CPU's schedule: loops that fill whole vector registers, and fences between them."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from roundel.arrays.backends import choice
from roundel.arrays.blocking import Blocking

LANES = 8
"""The 32-bit words in a CPU's vector register."""
WORTH_A_KERNEL = 2**16
# XLA fuses a reduction up to this long with what feeds it. For a longer one it copies the array.
_LONGEST = 32
_STREAMS = 4


def is_chosen() -> bool:
    return choice.current() == "cpu"


def suits_cpu_loops(x: Array) -> bool:
    """Whether to arrange the work on `x` for a CPU's vector loops.

    That costs compile time, and cuts axes at places where shards need not end.
    """
    return x.size >= WORTH_A_KERNEL and is_uncut(x) and is_chosen()


def is_uncut(x: Array) -> bool:
    """On an explicit mesh, even of one device, JAX restricts reshapes and slices."""
    mesh = jax.typeof(x).sharding.mesh
    return mesh.size <= 1 and not mesh.explicit_axes


def fence(x: Array) -> Array:
    """`x`, as the end of a kernel if a reduction or fence gave it, or if a broadcast reads it.

    On a CPU, fusion ignores barriers, but it stops between a reduction and a broadcast. This is a
    broadcast and then a reduction.
    """
    if not is_chosen():
        return x
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    twice = lax.optimization_barrier(jnp.broadcast_to(bits, (2, *x.shape)))
    return lax.bitcast_convert_type(lax.reduce_or(twice, (0,)), x.dtype)


def computed_once(x: Array, shape: tuple[int, ...]) -> Array:
    """Keep XLA from redoing the arithmetic behind `x` for each element of an array of `shape`.

    That is one more kernel to compile, so it is left out where there is little to save.
    """
    return x if math.prod(shape) < max(WORTH_A_KERNEL, 4 * x.size) else fence(x)


def barrier(x: Array) -> Array:
    """`x`, hidden from the CPU's simplifier. On an accelerator a barrier would hold a copy."""
    return lax.optimization_barrier(x) if is_chosen() else x


def again(x: Array) -> Array:
    """`x`, as an operand that XLA takes for another, so that what is made of it is made again.

    XLA stores a sum that two kernels read. Adding twice costs less than that.
    """
    return x * barrier(jnp.ones((), x.dtype))


def after(x: Array, earlier: Array | None) -> Array:
    """`x`, once `earlier` is computed.

    XLA copies a donated array unless all that reads it must come before what overwrites it.
    """
    if not (isinstance(earlier, jax.core.Tracer) and suits_cpu_loops(earlier)):
        return x
    return jnp.where(barrier(jnp.array(False)), earlier.ravel()[0].astype(x.dtype), x)


def unseen(number: int) -> Array:
    """`number`, as an argument of the kernel that reads it, and not as a part of its code.

    XLA compiles equal kernels once, so leaves or layers of one shape then share theirs.
    """
    return barrier(_disguised(number))[0] if is_chosen() else jnp.uint32(number)


def row(tables: Any, number: int) -> Any:
    """Row `number` of each array in a pytree, by kernels that are the same for every number."""
    if not is_chosen():
        return jax.tree.map(lambda x: x[number], tables)
    return _row(tables, _disguised(number))


@jax.jit
def _row(tables: Any, disguised: Array) -> Any:
    number = lax.optimization_barrier(disguised)[0]
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, number, keepdims=False), tables)


def _disguised(number: int) -> Any:
    """XLA would build in a scalar, or a vector of equal values."""
    return np.array([number, ~np.uint32(number)], np.uint32)


def spread(per_block: Array, blocking: Blocking) -> Array:
    """A loop loads one scale a register only if blocks are 2^n wide, so cut them to that."""
    if blocking.counts[-1] > 1 and blocking.sizes[-1].bit_count() > 1:
        *outer, width = blocking.sizes
        piece = 1 if width % LANES else width & -width
        blocking = dataclasses.replace(blocking, sizes=(*outer, piece))
        per_block = jnp.repeat(per_block, width // piece, -1)[..., : blocking.counts[-1]]
    return blocking.expand(computed_once(per_block, blocking.shape))


def block_max(keys: Array, blocking: Blocking) -> Array:
    """Each block's largest non-negative integer, in about the time that reading them takes."""
    keys = blocking.viewed(keys)
    sides = [(axis, size) for axis, size in enumerate(blocking.sizes) if size > 1]
    keys = _of_runs(keys, *sides.pop()) if sides else keys
    for axis, size in reversed(sides):
        # The first loop takes in a few rows: memory is fastest with some streams, but not many.
        rows = math.gcd(size, _STREAMS)
        keys = _of_runs(lax.optimization_barrier(keys), axis, rows)
        keys = _of_runs(fence(keys), axis, size // rows)
    return keys


def _of_runs(keys: Array, axis: int, run: int) -> Array:
    """A short last run is reduced apart: padding would put a test before every load."""
    count, rest = divmod(keys.shape[axis], run)
    whole = lax.slice_in_dim(keys, 0, count * run, axis=axis)
    parts = [whole.reshape(*keys.shape[:axis], count, run, *keys.shape[axis + 1 :])]
    if rest:
        parts.append(jnp.expand_dims(lax.slice_in_dim(keys, count * run, None, axis=axis), axis))
    return jnp.concatenate([_of_axis(part, axis + 1) for part in parts], axis)


def _of_axis(keys: Array, axis: int) -> Array:
    length, lanes = keys.shape[axis], LANES if axis == keys.ndim - 1 else 1
    run = min(length // lanes, _LONGEST) * lanes
    if length > max(run, _LONGEST):
        return _of_axis(fence(_of_runs(keys, axis, run)), axis)
    if lanes > 1 and run == length:
        # Whole registers first. Left alone, the compiler fills each lane with a load of its own.
        keys = lax.optimization_barrier(keys.reshape(*keys.shape[:axis], -1, lanes).max(axis))
    return keys.max(axis)
