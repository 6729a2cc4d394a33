"""One pass of a product, summed by an accumulator."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import grid, noise
from roundel.arrays.backends import cpu
from roundel.arrays.blocking import Blocking
from roundel.arrays.maxima import magnitudes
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
    in_float32 = operation.compute(stage, *(copy.values.astype(jnp.float32) for copy in copies))
    if left.codes.size == 0 or right.codes.size == 0:
        return in_float32, jnp.float32(0)

    terms = operation.terms(stage, left.codes.shape, right.codes.shape)
    in_float32 += 0 if start is None else terms.finish(start)
    copies, start = lax.stop_gradient((copies, start))
    (first, first_scale), (second, second_scale) = (
        _side(operation, stage, terms, side, copies) for side in (0, 1)
    )
    plan = plan_for(accumulator, (first.kind, second.kind), terms.length)
    sides = _arranged(terms, 0, first), _arranged(terms, 1, second)
    sums, overflowed = Loop(plan, terms, sides, key).sums(start, watched)
    result = _with_non_finite(operation, stage, first, second, terms.finish(sums))
    scales = [scale for scale in (first_scale, second_scale) if scale is not None]
    result = times_scales(result, scales)
    if accumulator.result is not None:
        result = accumulator.result(result, None if key is None else noise.fold(key, 2**31 - 1))
    share = jnp.mean(overflowed, dtype=jnp.float32)
    return _standing_for(result, in_float32), share


def _side(
    operation: Summable, stage: int, terms: Terms, side: int, copies: tuple[Copy, Copy]
) -> tuple[Side, Array | None]:
    """An operand as the loop takes it, and the scale that is left to multiply the result."""
    copy, other = copies[side], copies[1 - side]
    codes, format = copy.codes, copy.format
    element = NAMED_FLOATS[codes.dtype.name] if format is None else element_of(format)
    scales, kind = copy.block_scale, Operand(element)
    if scales is not None:
        assert isinstance(format, ScaledFormat)
        run = terms.run(side, Blocking.of(format, codes.shape, copy.axis))
        has_finer_scales = type(format.scaling).within is not Scaling.within
        kind = Operand(element, "float", run, has_finer_scales)
        if format.scaling.is_power_of_two:
            kind = kind._replace(scales="power of two")
        elif isinstance(format.scaling, TwoLevelScaling) and copy.scale is not None:
            kind = kind._replace(scales="e4m3")
    outer = None if copy.scale is None else operation.onto_result(stage, side, copy.scale)
    if copy.scale is not None and outer is None:  # A reused copy's channels cross this pass's.
        sizes = [1 if n > 1 else m for n, m in zip(copy.scale.shape, codes.shape, strict=True)]
        channels = Blocking(codes.shape, tuple((a,) for a in range(codes.ndim)), tuple(sizes))
        scales = copy.scale if scales is None else scales * copy.scale
        kind = kind._replace(scales="float", run=math.gcd(kind.run, terms.run(side, channels)))
    if kind.run == 1 and other.format is None:  # Beside a float, a kernel would dequantize it.
        return Side(copy.values.astype(jnp.float32), None, Operand(NAMED_FLOATS["float32"])), None
    if kind.run == 1 and any(terms.sliding):  # No other cut of the operand would fit every window.
        kind = kind._replace(run=0, is_uneven=True)
    if scales is not None:
        scales = jnp.broadcast_to(scales.astype(jnp.float32), codes.shape)
    return Side(codes.astype(jnp.float32), scales, kind), outer


def _arranged(terms: Terms, side: int, operand: Side) -> Side:
    """With zeros for infinities and NaN, which the loop's integers cannot hold."""

    def arranged(x: Array) -> Array:
        return terms.arrange(side, jnp.where(jnp.isfinite(x), x, 0))

    elements, scales = jax.tree.map(arranged, operand[:2])
    return Side(elements, scales, operand.kind)


def _with_non_finite(
    operation: Summable, stage: int, left: Side, right: Side, result: Array
) -> Array:
    """Where a sum has an infinite or NaN operand, the products of those alone decide it."""

    def mark(x: Array) -> Array:
        is_zero = magnitudes(x) == 0
        return jnp.where(jnp.isfinite(x), jnp.where(is_zero, 0, jnp.copysign(1.0, x)), x)

    def marks(side: Side) -> Array:
        return mark(side.elements) * (1 if side.scales is None else mark(side.scales))

    def corrected() -> Array:
        beyond = operation.compute(stage, marks(left), marks(right))
        return jnp.where(jnp.isfinite(beyond), result, beyond)

    if result.size <= cpu.WORTH_A_KERNEL:  # A test would take longer to compile than it saves.
        return corrected()
    arrays = [x for side in (left, right) for x in side[:2] if x is not None]
    is_finite = functools.reduce(jnp.logical_and, [jnp.isfinite(x).all() for x in arrays])
    return lax.cond(is_finite, lambda: result, corrected)


@jax.custom_jvp
def _standing_for(result: Array, exact_result: Array) -> Array:
    """`result`, with the derivative of the other, which is computed for nothing else."""
    return result


_standing_for.defjvp(lambda primals, tangents: (_standing_for(*primals), tangents[1]))
