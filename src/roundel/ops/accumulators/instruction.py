"""a @ b + c on bare elements, as a matrix instruction takes them: for checking against hardware."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from roundel.arrays import grid
from roundel.arrays.quantize import quantize
from roundel.formats.base import Format
from roundel.formats.names import FormatLike, as_format
from roundel.formats.scaled import ScaledFormat
from roundel.ops.accumulators.accumulator import Accumulator
from roundel.ops.accumulators.names import as_accumulator
from roundel.ops.accumulators.passes import summed
from roundel.ops.accumulators.registers import FixedSum
from roundel.ops.dot import Dot
from roundel.ops.operands import Copy
from roundel.ops.product import FORWARD

_STACKED = Dot.of(3, 3, (((2,), (1,)), ((0,), (0,))))


def multiply_add(
    a: Float[ArrayLike, "*batch m k"],
    b: Float[ArrayLike, "*batch k n"],
    c: Float[ArrayLike, "*#batch #m #n"] = 0.0,
    *,
    accumulator: Accumulator | str,
    format: FormatLike | tuple[FormatLike, FormatLike] | None = None,
    key: Array | None = None,
) -> Float[Array, "*batch m n"]:
    """a @ b + c in float32, with the sums starting from `c`, as in a matrix instruction.

    Args:
      a, b: the matrices to multiply.
      c: where each sum starts. It is rounded to the accumulator's format, or starts its promoted
        total.
      accumulator: an `Accumulator`, or its name.
      format: the element type that `a` and `b` are first rounded to, or a pair of them. By default
        it is their dtype.
      key: a JAX random key, which stochastic rounding needs.

    >>> a = jnp.full((1, 4), 2.0**-12, jnp.float16)
    >>> [multiply_add(a, a.T, 1.0, accumulator=unit).item() - 1 for unit in ("v100", "h100")]
    [0.0, 2.384185791015625e-07]
    """
    a, b, c = (grid.checked_array(x) for x in (a, b, c))
    if min(a.ndim, b.ndim) < 2 or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"a and b are [..., m, k] and [..., k, n] with the same leading axes, not {a.shape} "
            f"and {b.shape}."
        )
    left, right = format if isinstance(format, tuple) else (format, format)
    elements = _element(left, a), _element(right, b)
    return _multiply_add(as_accumulator(accumulator), elements, a, b, c, key)


def _element(format: FormatLike | None, x: Array) -> Format:
    element = as_format(x.dtype.name if format is None else format)
    if isinstance(element, ScaledFormat):
        raise ValueError(
            f"multiply_add takes bare elements, and {element} has scales. Use roundel.dot_general "
            "with a recipe that has this format and the accumulator."
        )
    return element


@functools.partial(jax.jit, static_argnums=(0, 1))
def _multiply_add(
    accumulator: Accumulator,
    elements: tuple[Format, Format],
    a: Array,
    b: Array,
    c: Array,
    key: Array | None,
) -> Array:
    shape = (*a.shape[:-1], b.shape[-1])
    c = jnp.broadcast_to(c.astype(jnp.float32), shape)
    if not (accumulator.promote or isinstance(accumulator.format, FixedSum)):
        c = _rounded(c, accumulator.format)
    if a.size == 0 or b.size == 0:
        return c
    left, right = (
        Copy(_rounded(x, element).reshape(-1, *x.shape[-2:]), format=element)
        for x, element in zip((a, b), elements, strict=True)
    )
    is_finite = jnp.isfinite(c)
    start = jnp.where(is_finite, c, 0).reshape(-1, *shape[-2:])
    result = summed(accumulator, _STACKED, FORWARD, left, right, key, start).reshape(shape)
    return jnp.where(is_finite, result, result + c)


def _rounded(x: Array, format: Format) -> Array:
    wide = x.astype(jnp.float32)
    return wide if format == as_format(x.dtype.name) else quantize(wide, format)
