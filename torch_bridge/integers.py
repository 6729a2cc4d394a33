"""Torch's 64-bit integers, where JAX has only 32 bits."""

from typing import Any

import jax
import torch
from torch.fx import Node

X64_HINT = 'Keep to 32 bits, or set jax.config.update("jax_enable_x64", True).'
_INT32 = torch.iinfo(torch.int32)
# These only place a number or compare with it. A huge one is a sentinel, and int32's end serves.
_TAKE_SENTINELS = """
    clamp clamp_max clamp_min clip constant_pad_nd eq fill full full_like ge gt le lt masked_fill ne
    new_full pad scalar_tensor scatter where
"""


def held_arguments(node: Node, strict: bool = True) -> tuple[Any, Any]:
    """The node's `(args, kwargs)`, with each number as JAX can hold it.

    Integer arithmetic on one that it cannot hold is an error if `strict`.
    """
    if not any(map(_is_large, (*node.args, *node.kwargs.values()))):
        return node.args, node.kwargs
    target: Any = node.target
    schema = target._schema
    types = {argument.name: str(argument.type) for argument in schema.arguments}

    def held(name: str, value: Any) -> Any:
        is_operand = types[name] in ("Tensor", "number", "Optional[number]")
        if not is_operand or not _is_large(value):
            return value
        if _works_in_floats(node):
            return float(value)
        if jax.config.read("jax_enable_x64"):
            return value
        if schema.name.removeprefix("aten::") in _TAKE_SENTINELS.split():
            return min(max(value, _INT32.min), _INT32.max)
        if strict:
            raise ValueError(f"{value} does not fit JAX's 32-bit integers. {X64_HINT}")
        return value

    args = tuple(held(name, value) for name, value in zip(types, node.args, strict=False))
    return args, {name: held(name, value) for name, value in node.kwargs.items()}


def held_tensor(x: torch.Tensor) -> torch.Tensor:
    """`x` itself if JAX can hold its values, and otherwise what they wrap around to."""
    if x.dtype != torch.int64 or jax.config.read("jax_enable_x64"):
        return x
    wrapped = x.int().long()
    return x if torch.equal(wrapped, x) else wrapped


def _is_large(value: Any) -> bool:
    return isinstance(value, int) and not _INT32.min <= value <= _INT32.max


def _works_in_floats(node: Node) -> bool:
    values = [other.meta.get("val") for other in (node, *node.all_input_nodes)]
    dtypes = [x.dtype for x in values if torch.is_tensor(x)]
    # A comparison works in the dtype of its operands, and all else in that of its result.
    working = dtypes if dtypes[:1] == [torch.bool] else dtypes[:1]
    return any(dtype.is_floating_point or dtype.is_complex for dtype in working)
