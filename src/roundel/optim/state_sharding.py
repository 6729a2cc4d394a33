"""What `optax.tree.map_params` needs to carry the parameters' shardings over to codes."""

from typing import Any

import jax
import optax
from jax.sharding import NamedSharding

from roundel.arrays.qarray import QArray
from roundel.arrays.sharding import carried_over
from roundel.optim.stacking import Stack, stacked_first
from roundel.optim.state_codes import Buffer


def is_buffer(node: Any) -> bool:
    """An `is_leaf` for what a state holds in one parameter's place: codes, or nothing.

    Args:
      node: any node of an optimizer's state.
    """
    return node is None or isinstance(node, Buffer | QArray | Stack | optax.MaskedNode)


def buffer_sharding(buffer: Any, sharding: NamedSharding) -> Any:
    """A sharding for each array of `buffer`, given that of its parameter.

    Codes and scales have shapes of their own. Each axis is cut as the parameter's axis of that
    number is, if the cut is even. A `Stack` has its layers in front, and is cut accordingly.

    Args:
      buffer: what a state holds in one parameter's place, such as a `QArray`.
      sharding: that parameter's sharding.
    """
    stacked = buffer.axes if isinstance(buffer, Stack) else ()

    def of_part(part: jax.Array) -> NamedSharding:
        order = stacked_first(stacked, part.ndim + len(stacked))[: part.ndim]
        sources = [axis if axis < len(sharding.spec) else None for axis in order]
        return carried_over(sharding, sources, part.shape)

    return jax.tree.map(of_part, buffer)
