"""Arithmetic in float32 or wider, around buffers of any float dtype."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from roundel.optim.leafwise import require_real, sharded_like, widen


def in_float32(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Give `inner` widened gradients and parameters. In float16, an eps of 1e-8 would be 0."""
    inner = optax.with_extra_args_support(inner)

    def init(params: optax.Params) -> optax.OptState:
        return sharded_like(params, inner.init(widen(params)))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        updates = widen(updates)
        new_updates, new_state = inner.update(updates, state, widen(params), **extra)
        # Under x64 a variable hyperparameter is float64, and promotes what it touches.
        return optax.tree.cast_like(new_updates, updates), _cast_floats_like(new_state, state)

    return optax.GradientTransformationExtraArgs(init, update)


def for_real_params(inner: optax.GradientTransformation, who: str) -> optax.GradientTransformation:
    """optax gives a complex number one second moment, where torch gives one to each part."""

    def init(params: optax.Params) -> optax.OptState:
        require_real(params, who)
        return inner.init(params)

    return optax.GradientTransformation(init, inner.update)


def with_buffer_dtypes(
    inner: optax.GradientTransformation, **dtypes: DTypeLike | None
) -> optax.GradientTransformation:
    """Store the named fields of `inner`'s state in their own dtypes. None leaves one as it is."""

    def cast(state: Any, function: Callable[[str, Array], Array]) -> Any:
        fields = [name for name in state._fields if dtypes.get(name) is not None]
        return state._replace(
            **{n: jax.tree.map(lambda x, n=n: function(n, x), getattr(state, n)) for n in fields}
        )

    def store(name: str, x: Array) -> Array:
        require_real(x, "A buffer with a dtype")
        return narrow(name, x, dtypes[name])

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = inner.update(updates, cast(state, lambda _, x: widen(x)), params)
        return updates, cast(state, store)

    return optax.GradientTransformation(lambda params: cast(inner.init(params), store), update)


def narrow(field: str, x: Array, dtype: Any) -> Array:
    """A buffer in `dtype`. Finite values stay finite, and a second moment stays above zero."""
    limits = jnp.finfo(dtype)
    if limits.bits < 32:
        if field.startswith("nu"):
            # Beside a first moment that is not 0, a second one of 0 would divide by eps alone.
            x = jnp.where(x > 0, jnp.maximum(x, float(limits.smallest_subnormal)), x)
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, float(limits.min), float(limits.max)), x)
    return x.astype(dtype)


def check_dtypes(**dtypes: DTypeLike | None) -> None:
    """Refuse a buffer's dtype that is not a float of 16 bits or more."""
    for name, dtype in dtypes.items():
        if dtype is not None and not (
            jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits >= 16
        ):
            raise ValueError(
                f"{name} must be float16, bfloat16, float32 or float64, not {dtype!r}. "
                "For narrower state, use roundel.quantize_state."
            )


def update_if(
    condition: Array,
    inner: optax.GradientTransformationExtraArgs,
    updates: optax.Updates,
    state: optax.OptState,
    params: optax.Params | None,
    **extra: Any,
) -> tuple[optax.Updates, optax.OptState]:
    """One step of `inner`, or else zero updates and the same state."""
    if extra.get("as_params"):
        raise ValueError(
            "as_params cannot pass through accumulation or a loss scale, whose skipped steps give "
            "zeros. Apply the updates, or make with_shadow or on_grid the outermost wrapper."
        )
    return lax.cond(
        condition,
        lambda: in_float32(inner).update(updates, state, params, **extra),
        lambda: (optax.tree.zeros_like(widen(updates)), state),
    )


def _cast_floats_like(tree: Any, like: Any) -> Any:
    def one(new: Any, old: Any) -> Any:
        is_float = hasattr(old, "dtype") and jnp.issubdtype(old.dtype, jnp.floating)
        return jnp.asarray(new, old.dtype) if is_float else new

    return jax.tree.map(one, tree, like)
