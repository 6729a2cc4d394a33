"""Quantizers: a format, a rounding and a rule for the gradient."""

import dataclasses
import functools
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from roundel.arrays import fusion, grid, noise
from roundel.arrays.blocking import Axis, hashable_axis
from roundel.arrays.sharding import Layouts, compiler_sharded, layouts_of
from roundel.formats.base import Format
from roundel.formats.names import FormatLike, as_format
from roundel.rounding import Rounding, nearest, needs_noise

GradientRule: TypeAlias = "Literal['straight', 'masked'] | Quantizer | FormatLike"


@dataclasses.dataclass(frozen=True, init=False)
class Quantizer:
    """`quantize`'s settings as one hashable value, called as `quantizer(x, key)`.

    >>> Quantizer("fixed4.2")(jnp.array([0.3, 9.0])).tolist()
    [0.25, 1.75]
    """

    format: Format
    rounding: Rounding
    gradient: "Literal['straight', 'masked'] | Quantizer"
    axis: Axis

    def __init__(
        self,
        format: FormatLike,
        rounding: Rounding = nearest,
        gradient: GradientRule = "straight",
        axis: Axis = -1,
    ) -> None:
        needs_noise(rounding)
        axis = hashable_axis(axis)
        if not isinstance(gradient, Quantizer) and gradient not in ("straight", "masked"):
            try:
                gradient = Quantizer(gradient, rounding, axis=axis)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    'gradient must be "straight", "masked", or a format or Quantizer for the '
                    f"backward pass. {error}"
                ) from None
        object.__setattr__(self, "format", as_format(format))
        object.__setattr__(self, "rounding", rounding)
        object.__setattr__(self, "gradient", gradient)
        object.__setattr__(self, "axis", axis)

    @property
    def needs_key(self) -> bool:
        """Whether either pass rounds at random."""
        backward = isinstance(self.gradient, Quantizer) and self.gradient.needs_key
        return backward or needs_noise(self.rounding)

    def __call__(self, x: ArrayLike, key: Any = None) -> Array:
        return _quantize(self, grid.checked_array(x), grid.checked_key(key, self.needs_key))

    def __eq__(self, other: object) -> bool:
        # With a subclass's own attributes too, or jit would run one's program for another.
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((self.format, self.rounding, self.gradient, self.axis))


def require_plain(quantizer: Quantizer | None, user: str) -> None:
    """For code that reads a quantizer's settings and never calls it."""
    if quantizer is not None and type(quantizer).__call__ is not Quantizer.__call__:
        raise TypeError(
            f"{type(quantizer).__name__} has its own __call__, which {user} would not run: it "
            "reads only the format and the rounding. Give a plain Quantizer, with a rounding "
            "function of your own if you need one."
        )


def quantize(
    x: ArrayLike,
    format: FormatLike,
    *,
    rounding: Rounding = nearest,
    key: Any = None,
    axis: Axis = -1,
    gradient: GradientRule = "straight",
) -> Array:
    """Round `x` to a format. The result has the same shape and dtype.

    Args:
      x: a float32, bfloat16 or float16 array.
      format: a format, or its name.
      rounding: a function from a position on the grid to an integer.
      key: a JAX random key. Stochastic rounding needs one; the others have no use for it.
      axis: where blocks lie. Runs go along it, and a tuple of axes is read as one axis. Tiles
        cover it and the axis before it, or the two entries of a pair.
      gradient: "straight" passes the cotangent on; "masked" zeroes it where the rounded value
        was out of range; a `Quantizer` or a format rounds it (reverse mode only).

    >>> quantize(jnp.array([5.5, 0.6, -1.2]), "mxfp4").tolist()
    [6.0, 0.5, -1.0]
    """
    return Quantizer(format, rounding, gradient, axis)(x, key)


@functools.partial(jax.jit, static_argnums=0)
def _quantize(quantizer: Quantizer, x: Array, key: Array | None) -> Array:
    rounds_cotangent = isinstance(quantizer.gradient, Quantizer)
    rule: Any = _with_rounded_cotangent if rounds_cotangent else _with_passed_tangent
    settings = quantizer, layouts_of(jax.typeof(x))
    return compiler_sharded(functools.partial(rule, settings), jax.typeof(x))(x, key)


_Settings: TypeAlias = tuple[Quantizer, Layouts]


def _forward(quantizer: Quantizer, x: Array, key: Array | None) -> tuple[Array, Array]:
    format, axis = quantizer.format, quantizer.axis
    elements, scales, saturated = grid.snap(x, format, quantizer.rounding, key, axis)
    return grid.values_of(elements, scales, format, axis, x.dtype), saturated


def _value(settings: _Settings, x: Array, key: Array | None) -> Array:
    quantizer, layouts = settings
    return fusion.together(lambda: _forward(quantizer, x, key)[0], layouts)


# Custom rules, because x + stop_gradient(q - x) is not q when x is large or infinite.
_with_passed_tangent = jax.custom_jvp(_value, nondiff_argnums=(0,))
_with_rounded_cotangent = jax.custom_vjp(_value, nondiff_argnums=(0,))


@_with_passed_tangent.defjvp
def _pass_tangent(settings: _Settings, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (quantizer, layouts), tangent = settings, tangents[0]
    if quantizer.gradient == "masked":
        saturated = fusion.together(lambda: _forward(quantizer, *primals)[1], layouts)
        tangent = jnp.where(saturated, 0, tangent)
    return _with_passed_tangent(settings, *primals), tangent


def _save_key(settings: _Settings, x: Array, key: Array | None) -> tuple[Array, Array | None]:
    return _with_rounded_cotangent(settings, x, key), key


def _round_cotangent(settings: Any, key: Array | None, cotangent: Array) -> tuple[Array, None]:
    return settings[0].gradient(cotangent, None if key is None else noise.fold(key, 1)), None


_with_rounded_cotangent.defvjp(_save_key, _round_cotangent)
