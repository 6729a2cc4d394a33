"""The operations on blocks that a format's arithmetic is written in, under the chosen schedule.

The TPU's modules are imported only where they are used, since Pallas is slow to load.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jaxtyping import Array

from roundel.arrays.backends import choice, cpu, plain
from roundel.arrays.backends.cpu import computed_once as computed_once
from roundel.arrays.backends.cpu import fence as fence  # Released here too.
from roundel.arrays.backends.cpu import suits_cpu_loops as suits_cpu_loops
from roundel.arrays.blocking import Blocking
from roundel.arrays.sharding import Layouts

Result = TypeVar("Result")
State = TypeVar("State")


def block_max(keys: Array, blocking: Blocking) -> Array:
    """Each block's largest non-negative integer."""
    if choice.current() == "recording":
        from roundel.arrays.backends.tpu import marks, running

        return running.marked(marks.BlockMax.of(blocking), keys)
    if not cpu.is_chosen():
        return plain.block_max(keys, blocking)
    return cpu.block_max(keys, blocking) if suits_cpu_loops(keys) else blocking.max(keys)


def spread(per_block: Array, blocking: Blocking, like: Array) -> Array:
    """Give every element of `like` its block's entry."""
    if choice.current() == "recording":
        from roundel.arrays.backends.tpu import marks, running

        return running.marked(marks.Spread.of(blocking), per_block)
    if suits_cpu_loops(like):
        return cpu.spread(per_block, blocking)
    return blocking.expand(computed_once(per_block, blocking.shape))


def together(work: Callable[[], Result], layouts: Layouts = ()) -> Result:
    """`work()`, with its operations on blocks and the elementwise ones around them in one pass.

    XLA sees to that itself, except on a TPU. `layouts` says how arrays are sharded, where their
    types do not.
    """
    return in_place(lambda _: (work(), None), None, layouts)[0]


def in_place(
    step: Callable[[State], tuple[Result, Any]], state: State, layouts: Layouts = ()
) -> tuple[Result, Any]:
    """`together` for a step whose next state may take the buffers of `state`."""
    leaves = jax.tree.leaves(state)
    is_eager = leaves and not any(isinstance(x, jax.core.Tracer) for x in leaves)
    if not uses_kernels() or is_eager or _has_explicit_axes(leaves):
        return step(state)
    from roundel.arrays.backends.tpu import running

    return running.in_kernels(step, state, layouts)


def uses_kernels() -> bool:
    return choice.current() in ("tpu", "interpret")


def _has_explicit_axes(arrays: list[Array]) -> bool:
    """Then each array's own `together` makes its kernels, inside `compiler_sharded`."""
    meshes = [jax.typeof(x).sharding.mesh for x in arrays]
    return any(mesh.explicit_axes for mesh in (*meshes, jax.sharding.get_abstract_mesh()))
