"""Changes of dtype: casts, promotion, and views of the same bits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.typing import DTypeLike

from torch_bridge.integers import X64_HINT
from torch_bridge.operators.table import Result, Table, describe
from torch_bridge.tensors import numpy_dtype

table = Table()


def cast(x: Any, dtype: DTypeLike) -> Any:
    """An array or a number in `dtype`, with torch's answer where that is not JAX's."""
    x, dtype = x if isinstance(x, Array) else np.asarray(x), jnp.dtype(dtype)
    if x.dtype == dtype:
        return x
    if dtype == jnp.bool:
        return x != 0
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        x = x.real if jnp.iscomplexobj(x) else x
    with np.errstate(all="ignore"):
        if dtype == jnp.float8_e4m3fn:
            return _saturated(x.astype(jnp.float32)).astype(dtype)
        if jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4:
            x = x.astype(jnp.int32)  # Torch wraps a float that is out of range, and JAX clips it.
        return x.astype(dtype)


@jax.custom_jvp
def _saturated(x: Array) -> Array:
    """Clipped to E4M3's range as part of a cast, so the gradient passes."""
    largest = float(jnp.finfo(jnp.float8_e4m3fn).max)
    return jnp.clip(x, -largest, largest)


_saturated.defjvps(lambda tangent, *_: tangent)


def common_dtype(x: Any, y: Any) -> np.dtype:
    """The dtype that torch gives two operands, in which a scalar counts for less than an array."""

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Array):
            return value
        return torch.empty(value.shape, dtype=getattr(torch, value.dtype.name), device="meta")

    dtype = numpy_dtype(torch.result_type(stand_in(x), stand_in(y)))
    return jnp.dtype(jax.dtypes.canonicalize_dtype(dtype))


@table.rule("to", "_to_copy", "type_as")
def _to(x: Array, *_: Any, result: Result, **__: Any) -> Array:
    return cast(x, result.dtype)


@table.rule("view.dtype")
def _view_bits(x: Array, dtype: torch.dtype, *, traced: torch.Tensor) -> Array:
    for kind in (traced.dtype, dtype):
        if describe(torch.empty((), dtype=kind)).dtype != numpy_dtype(kind):
            raise ValueError(f"A view of the bits of {kind} needs all of them. {X64_HINT}")
    return x.view(numpy_dtype(dtype))
