"""Working on arrays whose sharding is part of their type, as under `jax.make_mesh`."""

from collections.abc import Callable
from typing import Any

import jax


def compiler_sharded(function: Callable[..., Any], result: Any) -> Callable[..., Any]:
    """`function`, giving the sharding of the abstract array `result`.

    Blocks may straddle shards, so the layout of what lies between is left to the compiler.
    """
    axes = result.sharding.mesh.explicit_axes
    if not axes:
        return function

    def within_mesh(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(result.sharding.mesh):
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=result.sharding)(*args)

    return within_mesh
