"""Arrays stored as codes and scales."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jax.sharding import NamedSharding
from jaxtyping import Array, ArrayLike

from roundel.arrays import fusion, grid, packing
from roundel.arrays.blocking import Axis, Blocking, hashable_axis
from roundel.arrays.scales import Scales
from roundel.arrays.sharding import (
    carried_over,
    compiler_sharded,
    layouts_of,
    outermost,
    sharding_of,
)
from roundel.formats.base import Format
from roundel.formats.names import FormatLike, as_format
from roundel.formats.scaled import ScaledFormat, element_of
from roundel.rounding import Rounding, nearest, needs_noise

LAYOUT_VERSION = 1
PARTS = ("codes", "scale", "zero_point", "tensor_scale", "is_nan")


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=PARTS,
    meta_fields=("format", "item_shape", "dtype", "axis"),
)
@dataclasses.dataclass(frozen=True, eq=False)
class QArray:
    """An array as packed codes and scales: a pytree that `encode` makes and `decode` reads.

    Parts that a format has no use for are None.

    Attributes:
      codes: the elements' codes, packed.
      scale: the blocks' scales, as they are stored.
      zero_point: for each block, the element that stands for zero.
      tensor_scale: a float32 factor on every block's scale.
      is_nan: for a format whose scales and elements have no NaN: whether any value was NaN. The
        whole array then decodes to NaN.
      format: the format of the codes and scales.
      item_shape: the shape that `encode` saw. `jax.vmap(encode)` puts leading axes before it, which
        `scan` and `vmap` can take off.
      dtype: the dtype that `decode` gives.
      axis: where blocks lie, as for `quantize`.
    """

    codes: Array
    scale: Array | None
    zero_point: Array | None
    tensor_scale: Array | None
    is_nan: Array | None
    format: Format
    item_shape: tuple[int, ...]
    dtype: np.dtype
    axis: Axis

    @classmethod
    def from_elements(
        cls, on_grid: Array, scales: Scales | None, format: Format, axis: Axis, dtype: Any
    ) -> "QArray":
        """Pack float32 values of the format's element type, with their scales."""
        element = element_of(format)
        codes = packing.pack(element.to_codes(on_grid).astype(jnp.uint32), element.bits)
        scale_has_nan = isinstance(format, ScaledFormat) and format.scaling.has_nan
        is_nan = None if scale_has_nan or element.has_nan else jnp.isnan(on_grid).any()
        scale, zero_point, tensor = scales or (None, None, None)
        return cls(
            codes, scale, zero_point, tensor, is_nan, format, on_grid.shape, np.dtype(dtype), axis
        )

    @property
    def scales(self) -> Scales | None:
        if self.scale is None:
            return None
        return Scales(self.scale, self.zero_point, self.tensor_scale)

    @property
    def shape(self) -> tuple[int, ...]:
        packed = packing.packed_shape(self.item_shape, self.format.bits)
        stacked = self.codes.ndim - len(packed)
        if stacked < 0 or self.codes.shape[stacked:] != packed:
            raise ValueError(
                f"Codes of shape {self.codes.shape} do not hold a {self.format} array of shape "
                f"{self.item_shape}. To scan or map over an axis, encode with jax.vmap over it."
            )
        return (*self.codes.shape[:stacked], *self.item_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of all parts together."""
        return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(self))

    def __repr__(self) -> str:
        return f"QArray({self.format}, {self.dtype}{list(self.item_shape)}, axis={self.axis})"


def encode(
    x: ArrayLike,
    format: FormatLike,
    *,
    rounding: Rounding = nearest,
    key: Any = None,
    axis: Axis = -1,
) -> QArray:
    """Store `x` in a format. It decodes to the bits that `quantize` gives for the same arguments.

    Args:
      x, format, rounding, key, axis: as for `quantize`.

    >>> encode(jnp.ones((64, 64)), "mxfp4").nbytes  # 4 bits a value and a byte a block
    2176
    """
    key = grid.checked_key(key, needs_noise(rounding))
    return _encode(grid.checked_array(x), key, as_format(format), rounding, hashable_axis(axis))


def decode(tree: Any) -> Any:
    """Replace each `QArray` in a pytree by its values; other leaves stay as they are.

    Args:
      tree: a `QArray`, or any pytree.

    >>> decode({"w": encode(jnp.array([0.3, -9.0]), "fixed4.2")})["w"].tolist()
    [0.25, -2.0]
    """
    return jax.tree.map(lambda x: _decode(x) if is_qarray(x) else x, tree, is_leaf=is_qarray)


def is_qarray(x: Any) -> bool:
    return isinstance(x, QArray)


def sharded_encoding(
    encoder: Callable[..., QArray], format: Format, axis: Axis, x: Array, key: Array | None
) -> QArray:
    """`encoder(x, key)`, with its codes and scales cut into shards where `x` is."""
    packed, blocking = (
        packing.packed_shape(x.shape, format.bits),
        Blocking.of(format, x.shape, axis),
    )
    codes = carried_over(sharding_of(x), _packed_axes(x.shape, len(packed)), packed)
    # From what decoding will give, so that encoding those values again gives the same type.
    values = _decoded_sharding(codes, x.shape)
    sources = [outermost(group, x.shape) for group in blocking.groups]
    scales, whole = carried_over(values, sources, blocking.counts), carried_over(values, (), ())
    fields: Any = (codes, scales, scales, whole, whole, format, x.shape, x.dtype, axis)
    layouts = layouts_of(jax.typeof(x))

    def scheduled(x: Array, key: Array | None) -> QArray:
        return fusion.together(lambda: encoder(x, key), layouts)

    return compiler_sharded(scheduled, QArray(*fields))(x, key)


def _packed_axes(shape: tuple[int, ...], rank: int) -> list[int | None]:
    """The axis of the values behind each of the codes'. Their last may pack several."""
    return [*range(rank - 1), outermost(range(rank - 1, len(shape)), shape)] if shape else [None]


def _decoded_sharding(codes: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    axes = _packed_axes(shape, len(codes.spec))
    return carried_over(
        codes, [axes.index(a) if a in axes else None for a in range(len(shape))], shape
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _encode(x: Array, key: Array | None, format: Format, rounding: Rounding, axis: Axis) -> QArray:
    def encoder(x: Array, key: Array | None) -> QArray:
        on_grid, scales, _ = grid.snap(x, format, rounding, key, axis)
        return QArray.from_elements(on_grid, scales, format, axis, x.dtype)

    return sharded_encoding(encoder, format, axis, x, key)


@jax.jit
def _decode(array: QArray) -> Array:
    if array.shape != array.item_shape:
        return jax.vmap(_decode)(array)
    sharding = _decoded_sharding(sharding_of(array.codes), array.shape)
    layouts = layouts_of(jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding))

    def scheduled(array: QArray) -> Array:
        return fusion.together(lambda: _values(array), layouts)

    return compiler_sharded(scheduled, sharding)(array)


def _values(array: QArray) -> Array:
    element = element_of(array.format)
    codes = packing.unpack(array.codes, element.bits, array.item_shape)
    on_grid = element.from_codes(codes).astype(jnp.float32)
    if array.is_nan is not None:
        on_grid = jnp.where(array.is_nan, jnp.nan, on_grid)
    return grid.values_of(on_grid, array.scales, array.format, array.axis, array.dtype)


def _layout(array: QArray) -> str:
    blocking = Blocking.of(array.format, array.item_shape, array.axis)
    return f"v{LAYOUT_VERSION} {array.format} {array.item_shape} {blocking.groups} {blocking.sizes}"


def _to_state(array: QArray) -> dict[str, Any]:
    parts = {name: getattr(array, name) for name in PARTS}
    return {"layout": _layout(array), **{n: part for n, part in parts.items() if part is not None}}


def _from_state(target: QArray, state: dict[str, Any]) -> QArray:
    saved = state.get("layout", "a plain array") if isinstance(state, dict) else "a plain array"
    if saved != _layout(target):
        raise ValueError(
            f"The checkpoint holds [{saved}] where [{_layout(target)}] is expected. "
            "Restore it with the formats that it was saved with."
        )
    parts: dict[str, Any] = {name: state.get(name) for name in PARTS}
    return dataclasses.replace(target, **parts)


serialization.register_serialization_state(QArray, _to_state, _from_state)
