"""Codes and scales for values that lie on a format's grid already.

`encode` fits scales anew, which need not give those that the values were made with. But a block's
extreme is its scale times one of a few elements, so trying each element finds a scale that fits.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from roundel.arrays import grid
from roundel.arrays.blocking import Axis, Blocking
from roundel.arrays.blocks import ArrayBlocks
from roundel.arrays.qarray import QArray, decode, encode, is_qarray
from roundel.arrays.quantize import Quantizer, QuantizerLike, as_quantizer, require_plain
from roundel.arrays.scales import Scales, fit_scales
from roundel.arrays.stored_grids import StoredGrid
from roundel.formats import float32
from roundel.formats.base import Format, NotProvidedError
from roundel.formats.scaled import ScaledFormat
from roundel.rounding import nearest
from roundel.rules import RulesLike, as_rules, named_leaves

_SLACK = 2.0**-21
"""How far a value may be from the grid, as a share of the array's amax. `optax.apply_updates`
computes p + (q - p), which can miss q by its last bits."""


class _Found(NamedTuple):
    scales: Scales
    errors: Array
    """Each block's largest distance from the grid."""


def encode_exactly(
    params: PyTree, format: QuantizerLike | RulesLike[QuantizerLike | None]
) -> PyTree:
    """Store weights that are on their formats' grids, such as `narrow_params` gives, unchanged.

    A weight that the format would move is an error. It cannot run under `jit`.

    Args:
      params: a pytree of arrays. A `QArray` in it stays as it is.
      format: the narrow format that they were trained in, or its rules, such as `grids_of` gives.

    Returns:
      `params`, with a `QArray` for each leaf that has a format.

    >>> x = jnp.array([0.75, -0.25, 1.25, 0.5])  # Multiples of 1/4, though int4 would fit 5/32.
    >>> decode(encode_exactly(x, "int4-g4")).tolist()
    [0.75, -0.25, 1.25, 0.5]
    """
    leaves = named_leaves(params, is_qarray)
    choices = as_rules(format).resolve(list(leaves))
    stored = [
        x if choice is None or is_qarray(x) else _stored(name, x, as_quantizer(choice))
        for (name, x), choice in zip(leaves.items(), choices, strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(params, is_qarray), stored)


def recovered(x: Array, format: Format, axis: Axis) -> QArray:
    """`x` under the scales that move it least, among those that its blocks' extremes suggest."""
    if not isinstance(format, ScaledFormat):
        return encode(x, format, axis=axis)
    found = _search(x, None, format, axis)
    if found.scales.tensor is not None and found.errors.any():
        found = _with_tensor_scale(x, format, axis, found)
    return _encode_under(x, found.scales, format, axis)


def _stored(name: str, x: Array, quantizer: Quantizer) -> QArray:
    x = grid.checked_array(x)
    if isinstance(quantizer, StoredGrid):
        array = quantizer.encode(x)
    else:
        require_plain(quantizer, "encode_exactly")
        array = recovered(x, quantizer.format, quantizer.axis)
    if share := float(_share_moved(x, array)):
        raise ValueError(
            f"{name or 'The array'} is not on the grid of {array.format}: storing it would move "
            f"{share:.1%} of its values. Give the narrow weights in float32, as narrow_params "
            "returns them, with the rules that they were trained under."
        )
    return array


@jax.jit
def _share_moved(x: Array, array: QArray) -> Array:
    x, values = x.astype(jnp.float32), decode(array).astype(jnp.float32)
    return jnp.mean(~(jnp.abs(values - x) <= _SLACK * jnp.abs(x).max(initial=0)))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _encode_under(x: Array, scales: Scales, format: Format, axis: Axis) -> QArray:
    elements = grid.snap(x, format, nearest, None, axis, scales).elements
    return QArray.from_elements(elements, scales, format, axis, x.dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _search(x: Array, tensor: Array | None, format: ScaledFormat, axis: Axis) -> _Found:
    """The best scale for each block, under the tensor's scale if one is given."""
    values, blocking = x.astype(jnp.float32), Blocking.of(format, x.shape, axis)
    blocks = ArrayBlocks(blocking, values)

    def tried(scales: Scales) -> _Found:
        elements = grid.snap(values, format, nearest, None, axis, scales).elements
        decoded = grid.values_of(elements, scales, format, axis, x.dtype).astype(jnp.float32)
        return _Found(scales, jnp.nan_to_num(blocks.amax(decoded - values), nan=jnp.inf))

    fitted = fit_scales(format, values, blocking)
    fitted = fitted if tensor is None else fitted._replace(tensor=tensor)
    count, candidate = _candidates(values, format, blocks, fitted)
    if not count:
        return tried(fitted)

    def step(state: tuple[Array, _Found]) -> tuple[Array, _Found]:
        index, best = state
        new = tried(candidate(index))
        wins = new.errors < best.errors
        # The tensor's scale is no block's, and is the same in both.
        chosen = jax.tree.map(lambda a, b: jnp.where(wins, a, b) if a.ndim else b, new, best)
        return index + 1, chosen

    def is_open(state: tuple[Array, _Found]) -> Array:
        return (state[0] < count) & state[1].errors.any()

    return lax.while_loop(is_open, step, (jnp.int32(0), tried(fitted)))[1]


def _candidates(
    x: Array, format: ScaledFormat, blocks: ArrayBlocks, fitted: Scales
) -> tuple[int, Callable[[Array], Scales]]:
    """How many other scales each block may have, and a function that gives them by number."""
    scaling, element = format.scaling, format.element
    if scaling.is_power_of_two:
        # The fitted scale is the finest that might do, and only clipping can fail it.
        doubled = scaling.multiplied(fitted.block, jnp.float32(2))
        return 1, lambda _: fitted._replace(block=doubled)
    if element.bits > 8 or not _is_one_number(format, fitted):
        return 0, lambda _: fitted
    # A float32 scale times an element was rounded, so the quotient can be off by a last bit.
    nudges = jnp.array([0, 1, -1] if fitted.block.dtype == jnp.float32 else [0])
    if fitted.zero_point is None:
        sizes, levels = blocks.extreme(x), _by_magnitude(format)
    else:
        above, below = blocks.range(x)
        sizes, levels = above + below, jnp.arange(2**element.bits - 1, 0, -1, dtype=jnp.float32)
    may_be_negative = (scaling.values(fitted.block) < 0).any()

    def candidate(index: Array) -> Scales:
        level = levels[index // len(nudges)] * (1 if fitted.tensor is None else fitted.tensor)
        scale = _nudged(blocks.divide(sizes, level), nudges[index % len(nudges)])
        stored = scaling.store(jnp.where(may_be_negative, scale, jnp.abs(scale)))
        if fitted.zero_point is None:
            return fitted._replace(block=stored)
        zero = jnp.round(blocks.divide(below, scaling.values(stored))) + element.min
        zero = jnp.clip(jnp.nan_to_num(zero), element.min, element.max)
        return Scales(stored, zero.astype(fitted.zero_point.dtype), fitted.tensor)

    return len(levels) * len(nudges), candidate


def _is_one_number(format: ScaledFormat, fitted: Scales) -> bool:
    """Whether what a block stores is one scale, which `store` can make."""
    like = jax.ShapeDtypeStruct(fitted.block.shape, jnp.float32)
    try:
        stored = jax.eval_shape(format.scaling.store, like)
    except NotProvidedError:
        return False
    return bool((stored.shape, stored.dtype) == (fitted.block.shape, fitted.block.dtype))


def _by_magnitude(format: ScaledFormat) -> Array:
    """The elements, largest first."""
    element = format.element
    levels = jnp.nan_to_num(element.from_codes(jnp.arange(2**element.bits, dtype=jnp.uint32)))
    return levels[jnp.argsort(-jnp.abs(levels))]


def _with_tensor_scale(x: Array, format: ScaledFormat, axis: Axis, first: _Found) -> _Found:
    """The search's best result under the first of the tensor's likely scales that fits."""
    amax = np.float32(jnp.abs(x).max())
    for tensor in _tensor_scales(amax, format, first.scales):
        if _search(x, tensor, format, axis).errors.max() <= _SLACK * amax:
            nearby = (_search(x, _nudged(tensor, n), format, axis) for n in (0, 1, -1, 2, -2))
            return min(nearby, key=lambda found: float(found.errors.sum()))
    return first


def _tensor_scales(amax: np.float32, format: ScaledFormat, fitted: Scales) -> Iterator[Array]:
    """The amax is the tensor's scale times an element times a block's scale.

    Powers of two move freely between these, so the top binade of each covers all cases.
    """
    assert fitted.tensor is not None
    yield fitted.tensor
    if fitted.block.dtype != jnp.uint8 or format.element.bits > 8:
        return
    scales = format.scaling.values(jnp.arange(256, dtype=jnp.uint8))
    for element in _top_binade(_by_magnitude(format)):
        for scale in _top_binade(scales):
            yield jnp.asarray(amax / (element * scale))


def _top_binade(values: Array) -> np.ndarray:
    sizes = np.unique(np.abs(np.nan_to_num(np.asarray(values))))[::-1]
    return sizes[sizes > sizes[0] / 2]


def _nudged(x: Array, last_bits: Array | int) -> Array:
    """The float32 that is so many steps further from zero."""
    return jnp.where(x == 0, x, lax.bitcast_convert_type(float32.to_bits(x) + last_bits, x.dtype))
