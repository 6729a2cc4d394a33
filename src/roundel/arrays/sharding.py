"""Arrays on a mesh. Over explicit axes, sharding is part of an array's type and must be spelled
out; over automatic ones, the compiler carries it from inputs to results."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import NamedSharding

Layouts: TypeAlias = tuple[tuple[tuple[int, ...], jax.P], ...]
"""For each shape, how its arrays were sharded before `compiler_sharded` hid that."""


def compiler_sharded(function: Callable[..., Any], result: Any) -> Callable[..., Any]:
    """`function`, giving the sharding of `result`: an abstract array, or a pytree of shardings.

    Blocks may straddle shards, so the layout of what lies between is left to the compiler.
    """
    shardings = getattr(result, "sharding", result)
    mesh = jax.tree.leaves(shardings)[0].mesh
    if not mesh.explicit_axes:
        return function

    def within_mesh(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(
                function, axes=mesh.explicit_axes, out_sharding=shardings
            )
            return automatic(*args)

    return within_mesh


def layouts_of(*types: Any) -> Layouts:
    """Of those abstract arrays that tell all of their sharding."""
    meshes = ((x, x.sharding.mesh) for x in types)
    told = (x for x, mesh in meshes if mesh.explicit_axes and mesh.explicit_axes == mesh.axis_names)
    return tuple((x.shape, x.sharding.spec) for x in told)


def sharding_of(x: Any) -> NamedSharding:
    """What the type of `x` says: its mesh, which may be empty, and its explicit axes."""
    return jax.typeof(x).sharding


def is_spread(x: Any) -> bool:
    """Whether `x` is an array on several devices, and not one shard inside `shard_map`."""
    if not isinstance(x, jax.Array):
        return False
    mesh = sharding_of(x).mesh
    return any(mesh.shape[name] > 1 for name in (*mesh.auto_axes, *mesh.explicit_axes))


def carried_over(
    sharding: NamedSharding, sources: Sequence[int | None], shape: Sequence[int]
) -> NamedSharding:
    """For an array of `shape`, with each axis cut like its source axis, if that is even."""

    def cut(source: int | None, length: int) -> Any:
        names = None if source is None else sharding.spec[source]
        pieces = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))
        return None if length % pieces else names

    return NamedSharding(sharding.mesh, jax.P(*map(cut, sources, shape)))


def outermost(axes: Sequence[int], shape: Sequence[int]) -> int | None:
    """Of axes that are read as one, the only one whose shards are unbroken stretches of it."""
    return next((axis for axis in axes if shape[axis] > 1), None)
