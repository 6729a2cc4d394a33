"""Restoring quantized state, which roundel 0.1.0 stored in another way for some optimizers.

It knew second moments by their names, and rounded every other buffer plainly. The one key of a
saved buffer says how it was stored, so it can be decoded, and stored again as it is today.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import serialization

from roundel.arrays.qarray import PARTS, QArray
from roundel.arrays.quantize import Quantizer
from roundel.optim.stacking import Stack
from roundel.optim.state_codes import (
    Buffer,
    Codes,
    Exact,
    RootCodes,
    decode_buffer,
    encode_buffer,
    encode_codes,
)

_KINDS: dict[str, Any] = {"codes": Codes, "root": RootCodes, "values": Exact}


def restore_state(like: Any, stored: Any) -> Any:
    """`like`, such as `tx.init(params)`, filled from what orbax restores when given no target.

    Use it when orbax refuses a state of `quantize_state` for its structure. A buffer that was
    saved in another way is converted, as `flax.serialization` does by itself.

    Args:
      like: a state of the optimizer to go on with.
      stored: the tree that orbax restored.
    """

    def restored(path: Any, node: Any) -> Any:
        try:
            saved = functools.reduce(_child, path, stored)
        except (LookupError, TypeError):
            raise ValueError(
                f"The checkpoint has nothing at {jax.tree_util.keystr(path)}. Restore it with the "
                "optimizer that it was saved with."
            ) from None
        if isinstance(node, Buffer):
            return _converted(node, saved, _from_parts)
        return _from_parts(node, saved)

    return jax.tree.map_with_path(restored, like, is_leaf=lambda x: isinstance(x, Buffer))


def _child(tree: Any, key: Any) -> Any:
    name = jax.tree_util.keystr((key,), simple=True)
    return tree[int(name) if isinstance(tree, list | tuple) else name]


def _from_parts(like: Any, saved: Any) -> Any:
    if isinstance(like, QArray):
        parts = {n: _from_parts(getattr(like, n), saved.get(n)) for n in PARTS}
        return dataclasses.replace(like, **parts)
    expected, found = (getattr(x, "shape", None if x is None else ()) for x in (like, saved))
    if found != expected:
        raise ValueError(
            f"The checkpoint holds an array of shape {found} where {expected} is expected. "
            "Restore it with the parameters and formats that it was saved with."
        )
    return saved


def _content(buffer: Buffer) -> tuple[str, Any]:
    name = dataclasses.fields(buffer)[0].name
    return name, getattr(buffer, name)


def _converted(like: Any, saved: Any, read: Callable[[Any, Any], Any]) -> Buffer:
    name, content = _content(like)
    if not isinstance(saved, dict) or list(saved) not in ([name], ["codes"], ["root"]):
        raise ValueError(
            "The checkpoint does not hold codes where quantize_state keeps them. Restore it with "
            "the optimizer and the rules that it was saved with."
        )
    [(saved_name, entry)] = saved.items()
    if saved_name == name:
        return dataclasses.replace(like, **{name: read(content, entry)})

    is_exact = isinstance(like, Exact)
    quantizer = like.quantizer if is_exact else Quantizer(content.format, axis=content.axis)
    key = jax.random.PRNGKey(0)
    encode = functools.partial(encode_codes, quantizer, False)
    codes = read(jax.eval_shape(encode, content, key) if is_exact else content, entry)
    return encode_buffer(quantizer, like.role, decode_buffer(_KINDS[saved_name](codes)), key)


def _to_state_dict(buffer: Buffer) -> dict[str, Any]:
    name, content = _content(buffer)
    return {name: serialization.to_state_dict(content)}


def _stack_to_state_dict(stack: Stack) -> dict[str, Any]:
    return {"axes": str(stack.axes), "layers": serialization.to_state_dict(stack.layers)}


def _stack_from_state_dict(like: Stack, saved: Any) -> Stack:
    found = saved.get("axes", "()") if isinstance(saved, dict) else "()"
    if found != str(like.axes):
        raise ValueError(
            f"The checkpoint holds codes stacked along the axes {found} where {like.axes} are "
            "expected. Restore it with the stacked= that it was saved with, if any. This "
            "optimizer's update takes that state, and stores it anew."
        )
    return Stack(serialization.from_state_dict(like.layers, saved["layers"]), like.axes)


serialization.register_serialization_state(Stack, _stack_to_state_dict, _stack_from_state_dict)
for _kind in _KINDS.values():
    serialization.register_serialization_state(
        _kind, _to_state_dict, functools.partial(_converted, read=serialization.from_state_dict)
    )
