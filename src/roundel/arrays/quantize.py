"""Quantizers: a format, a rounding and a rule for the gradient."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self, TypeAlias, cast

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
RoundingFunction: TypeAlias = Callable[..., Array]
FLOAT32 = as_format("float32")


@dataclasses.dataclass(frozen=True, init=False)
class Quantizer:
    """`quantize`'s settings as one hashable value, called as `quantizer(x, key)`.

    Args:
      format, rounding, gradient, axis: as for `quantize`.

    >>> Quantizer("fixed4.2")(jnp.array([0.3, 9.0])).tolist()
    [0.25, 1.75]
    """

    format: Format
    rounding: Rounding
    gradient: "Literal['straight', 'masked'] | Quantizer"
    axis: Axis
    spans: ClassVar[Literal["blocks", "runs", "channel"]] = "blocks"
    """Which `axis` a product gives it: that of its format's blocks, the contracted axes that runs
    lie along, or all that are summed."""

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
                gradient = as_quantizer(gradient, rounding).along(axis)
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

    @property
    def takes_key(self) -> bool:
        """Whether a key may change its result."""
        backward = isinstance(self.gradient, Quantizer) and self.gradient.takes_key
        return backward or self.needs_key

    @property
    def grid_format(self) -> Format:
        """The format of what `snap` returns."""
        return self.format

    @property
    def is_plain(self) -> bool:
        """Whether the format and the rounding say all that it does."""
        return type(self).snap is Quantizer.snap

    def snap(
        self, x: Array, key: Array | None, state: object = None
    ) -> tuple[grid.Snapped, Array | None]:
        """`x` on the grid, and a gain for the tensor or each channel that multiplies its values.

        A subclass that chooses scales in its own way overrides this, and so works in recipes.
        """
        return grid.snap(x, self.format, self.rounding, key, self.axis), None

    def along(self, axis: Axis) -> Self:
        """The same quantizer, with its blocks on other axes."""
        moved = copy.copy(self)
        object.__setattr__(moved, "axis", hashable_axis(axis))
        return moved

    def straight(self) -> Self:
        """The same quantizer, with a gradient that passes as it is."""
        changed = copy.copy(self)
        object.__setattr__(changed, "gradient", "straight")
        return changed

    def __call__(self, x: ArrayLike, key: Any = None) -> Array:
        random = self.needs_key or (self.takes_key and key is not None)
        return _quantize(self, grid.checked_array(x), grid.checked_key(key, random))

    def __eq__(self, other: object) -> bool:
        # With a subclass's own attributes too, or jit would run one's program for another.
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((self.grid_format, self.rounding, self.gradient, self.axis))


def require_plain(quantizer: Quantizer | None, user: str) -> None:
    """For code that reads a quantizer's settings and never calls it."""
    require_usual_call(quantizer, user)
    if quantizer is not None and not quantizer.is_plain:
        raise TypeError(
            f"{quantizer} rounds in its own way, but {user} works on codes and scales. Give a "
            "format, or a plain Quantizer."
        )


def require_usual_call(quantizer: Quantizer | None, user: str) -> None:
    """For code that runs a quantizer's `snap` and never calls it."""
    if quantizer is not None and type(quantizer).__call__ is not Quantizer.__call__:
        raise TypeError(
            f"{type(quantizer).__name__} has its own __call__, which {user} would not run: it "
            "reads only the format and the rounding. Give a plain Quantizer, with a rounding "
            "function of your own if you need one."
        )


class FunctionQuantizer(Quantizer):
    """A function `f(x, *, key, axis)` as a quantizer, with a straight-through gradient.

    `x` is float32, and `key` is a JAX key, or None if the caller gave none. In a product, `axis`
    is the contracted axis, or a tuple where there are several.
    """

    function: RoundingFunction
    spans = "runs"

    def __init__(self, function: RoundingFunction, axis: Axis = -1) -> None:
        try:
            inspect.signature(function).bind(None, key=None, axis=axis)
        except TypeError:
            raise TypeError(
                f"A function that stands for a quantizer is called as f(x, *, key, axis), which "
                f"{function!r} does not take. A rounding goes in Quantizer(format, rounding)."
            ) from None
        settings = {"rounding": nearest, "gradient": "straight", "axis": hashable_axis(axis)}
        vars(self).update(settings, function=function)

    @property
    def format(self) -> Format:
        raise TypeError(f"{self} has no format, and so no codes. Give a format in its place.")

    @property
    def grid_format(self) -> Format:
        return FLOAT32

    @property
    def takes_key(self) -> bool:
        return True

    def snap(self, x: Array, key: Array | None, state: object = None) -> tuple[grid.Snapped, None]:
        x = jax.lax.stop_gradient(x).astype(jnp.float32)
        typed = None if key is None else jax.random.wrap_key_data(key, impl="threefry2x32")
        axis = self.axis[0] if isinstance(self.axis, tuple) and len(self.axis) == 1 else self.axis
        try:
            values = jnp.asarray(self.function(x, key=typed, axis=axis), jnp.float32)
        except TypeError as error:
            if key is None:
                error.add_note(f"{self} got key=None. If it rounds at random, pass a key.")
            raise
        if values.shape != x.shape:
            raise ValueError(f"{self} made shape {values.shape} of {x.shape}. Keep the shape.")
        return grid.Snapped(values, None, jnp.zeros(x.shape, bool)), None

    def __repr__(self) -> str:
        return f"The function {getattr(self.function, '__name__', self.function)}"


def as_quantizer(value: "QuantizerLike", rounding: Rounding = nearest) -> Quantizer:
    """A quantizer from itself, a function `f(x, *, key, axis)`, or a format and `rounding`."""
    if isinstance(value, Quantizer):
        return value
    if callable(value) and not isinstance(value, type | Format):
        return FunctionQuantizer(value)
    return Quantizer(cast(FormatLike, value), rounding)  # It refuses a class.


QuantizerLike: TypeAlias = Quantizer | RoundingFunction | FormatLike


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
    format, axis = quantizer.grid_format, quantizer.axis
    (elements, scales, saturated), gain = quantizer.snap(x, key)
    if gain is None:
        return grid.values_of(elements, scales, format, axis, x.dtype), saturated
    values = grid.values_of(elements, scales, format, axis, jnp.float32) * gain
    return grid.values_of(values, None, FLOAT32, axis, x.dtype), saturated


def _part(settings: _Settings, x: Array, key: Array | None, index: int) -> Array:
    quantizer, layouts = settings
    if not quantizer.is_plain:  # A TPU's kernels take only the formats' own arithmetic.
        return _forward(quantizer, x, key)[index]
    return fusion.together(lambda: _forward(quantizer, x, key)[index], layouts)


def _value(settings: _Settings, x: Array, key: Array | None) -> Array:
    return _part(settings, x, key, 0)


# Custom rules, because x + stop_gradient(q - x) is not q when x is large or infinite.
_with_passed_tangent = jax.custom_jvp(_value, nondiff_argnums=(0,))
_with_rounded_cotangent = jax.custom_vjp(_value, nondiff_argnums=(0,))


@_with_passed_tangent.defjvp
def _pass_tangent(settings: _Settings, primals: Any, tangents: Any) -> tuple[Array, Array]:
    tangent = tangents[0]
    if settings[0].gradient == "masked":
        x, key = primals
        tangent = jnp.where(_part(settings, x, key, 1), 0, tangent)
    return _with_passed_tangent(settings, *primals), tangent


def _save_key(settings: _Settings, x: Array, key: Array | None) -> tuple[Array, Array | None]:
    return _with_rounded_cotangent(settings, x, key), key


def _round_cotangent(settings: Any, key: Array | None, cotangent: Array) -> tuple[Array, None]:
    return settings[0].gradient(cotangent, None if key is None else noise.fold(key, 1)), None


_with_rounded_cotangent.defvjp(_save_key, _round_cotangent)
