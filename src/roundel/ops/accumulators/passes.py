"""One pass of a product, summed by an accumulator."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import exact, grid, noise
from roundel.arrays.blocking import Blocking
from roundel.formats.elements import NAMED_FLOATS
from roundel.formats.scaled import ScaledFormat, element_of
from roundel.formats.scalings.protocol import Scaling
from roundel.formats.scalings.two_level import TwoLevelScaling
from roundel.ops.accumulators.accumulator import Accumulator
from roundel.ops.accumulators.loop import Loop, Side
from roundel.ops.accumulators.plan import Operand, plan_for
from roundel.ops.accumulators.terms import Summable, Terms
from roundel.ops.operands import Copy, times_scales


def summed(
    accumulator: Accumulator,
    operation: object,
    stage: int,
    left: Copy,
    right: Copy,
    key: Array | None,
    start: Array | None = None,
) -> Array:
    """A pass's float32 result, from its two bare copies. Its derivative is the exact product's.

    `start`, as [batch, rows, columns], is what the sums begin with in place of zero.
    """
    return _summed(accumulator, operation, stage, (left, right), key, start, watched=False)[0]


def summed_with_overflow(
    accumulator: Accumulator,
    operation: object,
    stage: int,
    left: Copy,
    right: Copy,
    key: Array | None,
) -> tuple[Array, Array]:
    """`summed`, and the share of its sums in which a step or a product ever left its range."""
    return _summed(accumulator, operation, stage, (left, right), key, None, watched=True)


def _summed(
    accumulator: Accumulator,
    operation: object,
    stage: int,
    copies: tuple[Copy, Copy],
    key: Array | None,
    start: Array | None,
    watched: bool,
) -> tuple[Array, Array]:
    left, right = copies
    if not isinstance(operation, Summable):
        raise ValueError(
            f"{type(operation).__name__} takes no accumulator. Give it a recipe without "
            f"{accumulator}, by a rule."
        )
    key = grid.checked_key(key, accumulator.needs_key)
    key = None if key is None else noise.fold(key, stage)
    values = [copy.values.astype(jnp.float32) for copy in copies]
    if left.codes.size == 0 or right.codes.size == 0:
        return operation.compute(stage, *values), jnp.float32(0)

    terms = operation.terms(stage, left.codes.shape, right.codes.shape)
    copies = lax.stop_gradient(copies)
    (first, first_scale), (second, second_scale) = (
        _side(operation, stage, terms, side, copy) for side, copy in enumerate(copies)
    )
    plan = plan_for(accumulator, (first.kind, second.kind), terms.length)
    sums, overflowed = Loop(plan, terms, (first, second), key).sums(start, watched)
    result = _with_non_finite(operation, stage, first, second, terms.finish(sums))
    scales = [scale for scale in (first_scale, second_scale) if scale is not None]
    result = times_scales(result, scales)
    if accumulator.result is not None:
        result = accumulator.result(result, None if key is None else noise.fold(key, 2**31 - 1))
    share = jnp.mean(overflowed, dtype=jnp.float32)
    return _as_product(operation, stage, lax.stop_gradient(result), *values), share


def _side(
    operation: Summable, stage: int, terms: Terms, side: int, copy: Copy
) -> tuple[Side, Array | None]:
    """An operand as the loop takes it, and the scale that is left to multiply the result."""
    codes, format = copy.codes, copy.format
    element = NAMED_FLOATS[codes.dtype.name] if format is None else element_of(format)
    scales, kind = copy.block_scale, Operand(element)
    if scales is not None:
        assert isinstance(format, ScaledFormat)
        run = terms.run(side, Blocking.of(format, codes.shape, copy.axis))
        has_finer_scales = type(format.scaling).within is not Scaling.within
        kind = Operand(element, "float", 1 if has_finer_scales else run)
        if format.scaling.is_power_of_two:
            kind = kind._replace(scales="power of two")
        elif isinstance(format.scaling, TwoLevelScaling) and copy.scale is not None:
            kind = kind._replace(scales="e4m3")
    outer = None if copy.scale is None else operation.onto_result(stage, side, copy.scale)
    if copy.scale is not None and outer is None:  # A reused copy's channels cross this pass's.
        sizes = [1 if n > 1 else m for n, m in zip(copy.scale.shape, codes.shape, strict=True)]
        channels = Blocking(codes.shape, tuple((a,) for a in range(codes.ndim)), tuple(sizes))
        scales = copy.scale if scales is None else scales * copy.scale
        kind = Operand(element, "float", math.gcd(kind.run, terms.run(side, channels)))
    if scales is not None:
        scales = jnp.broadcast_to(scales.astype(jnp.float32), codes.shape)
    return Side(codes.astype(jnp.float32), scales, kind), outer


def _with_non_finite(
    operation: Summable, stage: int, left: Side, right: Side, result: Array
) -> Array:
    """The loop takes infinite and NaN operands for zero. Their products decide a sum alone."""

    def mark(x: Array) -> Array:
        is_zero = exact.to_bits(x) & exact.MAGNITUDE_MASK == 0
        return jnp.where(jnp.isfinite(x), jnp.where(is_zero, 0, jnp.copysign(1.0, x)), x)

    def marks(side: Side) -> Array:
        return mark(side.elements) * (1 if side.scales is None else mark(side.scales))

    def corrected() -> Array:
        beyond = operation.compute(stage, marks(left), marks(right))
        return jnp.where(jnp.isfinite(beyond), result, beyond)

    arrays = [x for side in (left, right) for x in side[:2] if x is not None]
    is_finite = functools.reduce(jnp.logical_and, [jnp.isfinite(x).all() for x in arrays])
    return lax.cond(is_finite, lambda: result, corrected)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _as_product(operation: Summable, stage: int, result: Array, left: Array, right: Array) -> Array:
    """`result`, with the derivative of the operands' exact product."""
    return result


@_as_product.defjvp
def _product_tangent(
    operation: Summable, stage: int, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    tangent = jax.jvp(functools.partial(operation.compute, stage), primals[1:], tangents[1:])[1]
    return _as_product(operation, stage, *primals), tangent
