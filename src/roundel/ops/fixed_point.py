"""Fixed-point arithmetic and flax layers, as in elastic-ai.creator: a float result, rounded once.

Each takes a format, or a `Quantizer`, whose `gradient` can be a format for the backward pass.
Inputs and partial sums are not rounded, and gradients pass even where a result saturated.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import linen
from jax import lax
from jaxtyping import Array, ArrayLike

from roundel.arrays import exact, noise
from roundel.arrays.backends import cpu
from roundel.arrays.quantize import Quantizer
from roundel.formats.names import FormatLike

__all__ = ["BatchNorm", "Conv", "Dense", "add", "divide", "matmul", "multiply", "sigmoid"]

QuantizerLike: TypeAlias = FormatLike | Quantizer


def add(a: ArrayLike, b: ArrayLike, format: QuantizerLike, key: Any = None) -> Array:
    """a + b, rounded to `format`.

    Args:
      a, b: arrays or numbers, which broadcast.
      format: a format, its name, or a `Quantizer`, which also chooses the rounding and the
        gradient.
      key: a JAX random key, which stochastic rounding needs, in either pass.

    >>> add(jnp.array([0.25, 1.5]), 0.3, "fixed4.2").tolist()
    [0.5, 1.75]
    """
    return _rounded(jnp.add, format, key, a, b)


def multiply(a: ArrayLike, b: ArrayLike, format: QuantizerLike, key: Any = None) -> Array:
    """a · b, rounded to `format`.

    Args:
      a, b, format, key: as for `add`.
    """
    return _rounded(jnp.multiply, format, key, a, b)


def divide(a: ArrayLike, b: ArrayLike, format: QuantizerLike, key: Any = None) -> Array:
    """a / b, rounded to `format`. Dividing by zero saturates, and 0 / 0 is NaN.

    Args:
      a, b, format, key: as for `add`.
    """

    def quotient(a: Array, b: Array) -> Array:
        a, b = jnp.broadcast_arrays(a, b)
        # XLA would multiply by the reciprocal of a broadcast divisor, which moves ties.
        quotient = a / cpu.barrier(b)
        return _corrected(quotient, a, b) if a.dtype == jnp.float32 else quotient

    return _rounded(quotient, format, key, a, b)


@jax.custom_jvp
def _corrected(quotient: Array, a: Array, b: Array) -> Array:
    return exact.corrected(quotient, a, b)


_corrected.defjvp(lambda primals, tangents: (_corrected(*primals), tangents[0]))


def matmul(a: ArrayLike, b: ArrayLike, format: QuantizerLike, key: Any = None) -> Array:
    """a @ b, summed in float32 and rounded to `format`.

    Args:
      a, b: as for `jnp.matmul`.
      format, key: as for `add`.
    """
    return _rounded(lambda a, b: jnp.matmul(a, b, precision="highest"), format, key, a, b)


def sigmoid(x: ArrayLike, format: QuantizerLike, key: Any = None) -> Array:
    """The logistic function, rounded to `format`.

    Args:
      x: an array or a number.
      format, key: as for `add`.
    """
    return _rounded(jax.nn.sigmoid, format, key, x)


def _rounded(operation: Callable[..., Array], format: QuantizerLike, key: Any, *xs: Any) -> Array:
    dtype = jnp.result_type(*xs, 1.0)
    result = operation(*(jnp.asarray(x, jnp.promote_types(dtype, jnp.float32)) for x in xs))
    return _as_quantizer(format)(result, key).astype(dtype)


def _as_quantizer(format: QuantizerLike, gradient: Any = "straight") -> Quantizer:
    return format if isinstance(format, Quantizer) else Quantizer(format, gradient=gradient)


class _Rounded(linen.Module, kw_only=True):
    """Rounds the parameters and the output of the flax layer that follows it in a class's bases."""

    format: QuantizerLike
    param_format: QuantizerLike
    bias_format: QuantizerLike | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        if self.bias_format is not None and not self.use_bias:
            raise ValueError("bias_format is given, but use_bias is false. Remove one of the two.")
        return self._round(_as_quantizer(self.format), super().__call__(*args, **kwargs))

    @linen.nowrap
    def param(self, name: str, init_fn: Any, *args: Any, **kwargs: Any) -> Any:
        own = self.bias_format if name == "bias" else None
        quantizer = _as_quantizer(self.param_format if own is None else own, "masked")

        def init_on_grid(key: Array, *args: Any, **kwargs: Any) -> Any:
            initial = init_fn(key, *args, **kwargs)
            return jax.tree.map(lambda x: quantizer(x, noise.fold(key, 0)), initial)

        return self._round(quantizer, super().param(name, init_on_grid, *args, **kwargs))

    @linen.nowrap
    def _round(self, quantizer: Quantizer, x: Array) -> Array:
        return quantizer(x, self.make_rng("rounding") if quantizer.needs_key else None)


class Dense(_Rounded, linen.Dense):
    """`flax.linen.Dense` with its parameters and output on a grid.

    Parameters start on the grid and are rounded whenever they are read. So `fixed_point_sgd` trains
    them with no float copy, and under any other optimizer they are float master weights.

    Attributes:
      precision: flax's argument. The default keeps float32 products in float32 on an accelerator.
      format: the output's. Stochastic rounding draws on the random stream "rounding".
      param_format: the parameters'. Unless it is a `Quantizer`, their gradient is zero where they
        are out of range.
      bias_format: the bias's, if it differs.

    >>> layer, x = Dense(1, format="fixed8.2", param_format="fixed8.4"), jnp.ones(3)
    >>> (4 * layer.apply(layer.init(jax.random.key(0), x), x)).item().is_integer()
    True
    """

    precision: Any = lax.Precision.HIGHEST


class Conv(_Rounded, linen.Conv):
    """`flax.linen.Conv`, in any number of dimensions, with the formats of `Dense`.

    Args:
      precision, format, param_format, bias_format: as for `Dense`.
    """

    precision: Any = lax.Precision.HIGHEST


class BatchNorm(_Rounded, linen.BatchNorm):
    """`flax.linen.BatchNorm` with the formats of `Dense`, and torch's momentum.

    The scale and the bias are rounded, and the running statistics are not.

    Args:
      momentum: the share of the running statistics that a step keeps. 0.9 is torch's 0.1.
      format, param_format, bias_format: as for `Dense`.
    """

    momentum: float = 0.9
