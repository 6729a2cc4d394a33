"""The copies of an operand that a product's passes multiply."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import exact, fusion, grid, noise
from roundel.arrays.backends import cpu
from roundel.arrays.blocking import Blocking
from roundel.arrays.quantize import Quantizer
from roundel.arrays.scales import has_outer_scale, split_outer_scale
from roundel.arrays.sharding import Layouts
from roundel.ops.hadamard import rotate


class Use(NamedTuple):
    """What one pass does to one operand."""

    quantizer: Quantizer | None
    """With its axis placed."""
    hadamard: int
    runs: tuple[int, ...]
    stream: int
    """Its number among the product's streams of noise."""
    factored: bool = False
    """Whether a scale for the tensor or a channel is kept apart from the codes."""

    def rotated(self, x: Array) -> Array:
        return rotate(x, self.runs, self.hadamard) if self.hadamard and self.runs else x

    def key(self, keys: Array | None) -> Array | None:
        return None if keys is None else cpu.row(keys, self.stream)


class Copy(NamedTuple):
    """The values `codes * scale`. The codes are bfloat16 wherever that holds them exactly."""

    codes: Array
    scale: Array | None = None

    @property
    def values(self) -> Array:
        return self.codes if self.scale is None else self.codes.astype(jnp.float32) * self.scale


def stream_keys(key: Array | None) -> Array | None:
    """A key for each operand of each of a product's three passes."""
    return None if key is None else noise.folds(key, 6)


def can_be_narrow(quantizer: Quantizer) -> bool:
    return quantizer.format.exact_in_bfloat16 or has_outer_scale(quantizer.format)


def copies(x: Array, uses: Sequence[Use | None], keys: Array | None, layouts: Layouts) -> list[Any]:
    """A `Copy` for each use, or None for None. Those that round share their reading of `x`."""
    rounding = tuple(use for use in uses if use and use.quantizer)
    rounded = iter(_rounded(rounding, layouts, x, keys) if rounding else ())
    return [use and (next(rounded) if use.quantizer else Copy(use.rotated(x))) for use in uses]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _straight_through(
    uses: tuple[Use, ...], layouts: Layouts, x: Array, keys: Array | None
) -> list[Copy]:
    rounded = fusion.together(lambda: [_round(use, x, use.key(keys)) for use in uses], layouts)
    # Computed once and kept narrow, not fused into each product that reads it.
    return [copy._replace(codes=lax.optimization_barrier(copy.codes)) for copy in rounded]


_rounded = jax.jit(_straight_through, static_argnums=(0, 1))


@_straight_through.defjvp
def _pass_tangent(uses: tuple[Use, ...], layouts: Layouts, primals: Any, tangents: Any) -> Any:
    def tangent_of(use: Use, copy: Copy) -> Copy:
        tangent = use.rotated(tangents[0])
        if copy.scale is None:
            return Copy(tangent.astype(copy.codes.dtype))
        return Copy((tangent / copy.scale).astype(copy.codes.dtype), jnp.zeros_like(copy.scale))

    rounded = _straight_through(uses, layouts, *primals)
    return rounded, list(map(tangent_of, uses, rounded))


def _round(use: Use, x: Array, key: Array | None) -> Copy:
    assert use.quantizer is not None
    format, axis = use.quantizer.format, use.quantizer.axis
    elements, scales, _ = grid.snap(use.rotated(x), format, use.quantizer.rounding, key, axis)
    if use.factored and has_outer_scale(format) and x.size:
        blocking = Blocking.of(format, elements.shape, axis)
        codes, scale = split_outer_scale(format, blocking, elements, scales)
        # Zeros get the least scale, a power of two that a tangent could not be divided by.
        is_least = (jnp.abs(scale) < 2.0**-100) & (exact.to_bits(scale) & exact.MANTISSA_MASK == 0)
        codes = codes * jnp.where(is_least, scale, 1)
        return Copy(codes.astype(jnp.bfloat16), jnp.where(is_least, 1, scale))
    values = grid.values_of(elements, scales, format, axis, jnp.float32)
    return Copy(values.astype(jnp.bfloat16) if format.exact_in_bfloat16 else values)
