"""The two roundings of one weight under a shadow in a chain: both are of `param + offset`.

On a TPU, `narrow_params` and `update` each ask for one kernel that does both. Within a step they
give it the same operands, so XLA runs it once, and the weights are read once.
"""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

from roundel.arrays import fusion, grid
from roundel.arrays.backends import cpu
from roundel.arrays.blocking import Blocking
from roundel.arrays.quantize import Quantizer
from roundel.arrays.scales import fit_scales
from roundel.formats.scaled import ScaledFormat
from roundel.optim.leafwise import carrier, round_for, widen

Pair: TypeAlias = tuple[Quantizer, Any]
"""The narrow quantizer, and the wide one or None."""
Weight: TypeAlias = tuple[Array, Array]
"""A parameter and its offset."""


@functools.partial(jax.jit, static_argnums=0)
def narrow_value(pair: Pair, weight: Weight, narrow_key: Array, wide_key: Array) -> Array:
    param, offset = weight
    if _share_a_kernel(pair):
        return _both(pair, widen(param), offset, narrow_key, wide_key)[0].astype(param.dtype)
    return _of_sum(pair[0], widen(param), offset, narrow_key).astype(param.dtype)


@functools.partial(jax.jit, static_argnums=0)
def next_offset(pair: Pair, weight: Weight, narrow_key: Array, wide_key: Array) -> Array:
    param, offset = weight
    if _share_a_kernel(pair):
        return _both(pair, param, offset, narrow_key, wide_key)[1]
    return _of_sum(pair[1], param, offset, wide_key) - param


def _is_plain(quantizer: Quantizer | None) -> bool:
    return type(quantizer) is Quantizer and quantizer.gradient == "straight"


def _share_a_kernel(pair: Pair) -> bool:
    return all(map(_is_plain, pair)) and fusion.uses_kernels()


def _of_sum(quantizer: Quantizer, param: Array, offset: Array, key: Array) -> Array:
    is_scaled = isinstance(quantizer.grid_format, ScaledFormat)
    if _is_plain(quantizer) and is_scaled and cpu.suits_cpu_loops(param):
        return _adding_twice(quantizer, param, offset, key)
    return quantizer(param + offset, key)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _adding_twice(quantizer: Any, param: Array, offset: Array, key: Array) -> Array:
    """Once for the blocks' maxima and once to round, so that a CPU never stores the sum."""
    format, axis = quantizer.format, quantizer.axis
    scales = fit_scales(format, param + cpu.again(offset), Blocking.of(format, param.shape, axis))
    elements = grid.snap(param + offset, format, quantizer.rounding, key, axis, scales).elements
    return grid.values_of(elements, scales, format, axis, param.dtype)


@_adding_twice.defjvp
def _pass_tangents(quantizer: Quantizer, primals: Any, tangents: Any) -> Any:
    return _adding_twice(quantizer, *primals), tangents[0] + tangents[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _both(pair: Pair, param: Array, offset: Array, *keys: Array) -> tuple[Array, Array]:
    dtype = carrier(pair[0], jnp.float32)

    def step(offset: Array) -> tuple[Array, Array]:
        value = param + offset
        wide = round_for(value.dtype, pair[1], value, keys[1])
        return round_for(dtype, pair[0], value, keys[0]), wide - param

    narrow, offset = fusion.in_place(step, offset)
    return widen(narrow), offset


@_both.defjvp
def _straight_through(pair: Pair, primals: Any, tangents: Any) -> Any:
    return _both(pair, *primals), (tangents[0] + tangents[1], tangents[1])
