"""Encoding a buffer that changes by a small part of itself at each step.

`encode` would not do. It may clip a block's largest value, and it rounds scales to nearest. Either
takes a step's small growth away again, so a second moment stalls, and Adam's steps grow instead.
"""

import dataclasses
import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

from roundel.arrays import grid, noise
from roundel.arrays.blocking import Axis, Blocking
from roundel.arrays.blocks import ArrayBlocks
from roundel.arrays.qarray import QArray, decode, sharded_encoding
from roundel.arrays.quantize import Quantizer
from roundel.arrays.scales import Scales
from roundel.formats.elements import Element
from roundel.formats.elements.protocol import holds_zero
from roundel.formats.scaled import Scaled, ScaledFormat, element_of
from roundel.optim.state_roles import Role
from roundel.rounding import Rounding, needs_noise


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Codes:
    """A buffer as it is stored."""

    codes: QArray
    role = Role.MOMENTUM


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RootCodes:
    """A second moment, stored as its square root, which needs half of the range."""

    root: QArray
    role = Role.SECOND_MOMENT


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Exact:
    """A buffer that is spared its rule's quantizer. A checkpoint may still hold it as codes."""

    values: Array
    quantizer: Quantizer = dataclasses.field(metadata={"static": True})
    role = Role.EXACT


Buffer: TypeAlias = Codes | RootCodes | Exact


def encode_buffer(quantizer: Quantizer, role: Role, x: Array, key: Array) -> Buffer:
    if role is Role.EXACT:
        return Exact(x, quantizer)
    is_second_moment = role is Role.SECOND_MOMENT
    stored = encode_codes(quantizer, is_second_moment, x, key)
    return RootCodes(stored) if is_second_moment else Codes(stored)


@functools.partial(jax.jit, static_argnums=(0, 1))
def encode_codes(quantizer: Quantizer, is_second_moment: bool, x: Array, key: Array) -> QArray:
    axis = _unpadded_axis(quantizer, x.shape)
    encoder = functools.partial(_encode, quantizer, is_second_moment, axis)
    return sharded_encoding(encoder, quantizer.format, axis, x, key)


def _encode(quantizer: Quantizer, is_second_moment: bool, axis: Axis, x: Array, key: Any) -> QArray:
    format, dtype = quantizer.format, x.dtype
    x, rounding = x.astype(jnp.float32), quantizer.rounding
    if is_second_moment:
        x, rounding = jnp.copysign(jnp.sqrt(jnp.abs(x)), x), _never_to_zero(rounding)
    unrounded, scales, stored_scales = format, None, None
    if isinstance(format, ScaledFormat):
        blocking = Blocking.of(format, x.shape, axis)
        unrounded, scales, stored_scales = _fit(format, x, blocking, quantizer.rounding, key)
    on_grid = grid.snap(x, unrounded, rounding, key, axis, scales).elements
    if is_second_moment and not holds_zero(element_of(format)):
        values = grid.values_of(on_grid, scales, unrounded, axis, jnp.float32)
        crossed = jnp.where(x < 0, values > 0, values < 0)
        on_grid = jnp.where(crossed, _across_zero(element_of(format), on_grid), on_grid)
    return QArray.from_elements(on_grid, stored_scales, format, axis, dtype)


def decode_buffer(stored: Buffer) -> Array:
    if isinstance(stored, Exact):
        return stored.values
    if isinstance(stored, Codes):
        return decode(stored.codes)
    root = decode(stored.root)
    return root * jnp.abs(root)


def _fit(
    format: ScaledFormat, x: Array, blocking: Blocking, rounding: Rounding, key: Array
) -> tuple[ScaledFormat, Scales, Scales]:
    """The format and scales to round the elements under, and the scales to store."""

    def round_to(scales: Array, kind: Element) -> Array:
        return grid.snap(scales, kind, rounding, noise.fold(key, 1), -1).elements

    stored, wide = format.scaling.fit_state(x, format.element, ArrayBlocks(blocking, x), round_to)
    if wide is None:
        return format, stored, stored
    return Scaled(format.element, format.block), wide, stored


def _never_to_zero(rounding: Rounding) -> Rounding:
    def rounded(position: Array, noise: Array) -> Array:
        integer = rounding(position, noise=noise) if needs_noise(rounding) else rounding(position)
        return jnp.where(integer == 0, jnp.sign(position), integer)

    return rounded


def _across_zero(element: Element, on_grid: Array) -> Array:
    """The nearest element of the other sign. A root that fell past zero would make Adam NaN."""
    zeros = jnp.zeros_like(on_grid)
    return jnp.where(on_grid < 0, element.round(zeros, jnp.ceil), element.round(zeros, jnp.floor))


def _unpadded_axis(quantizer: Quantizer, shape: tuple[int, ...]) -> Axis:
    """Runs go on across rows where a row would end in a short one, with a scale of its own."""
    block = getattr(quantizer.format, "block", None)
    if quantizer.axis == -1 and isinstance(block, int) and shape[-1] % block:
        return tuple(range(len(shape)))
    return quantizer.axis
