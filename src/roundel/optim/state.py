"""Any optimizer's state, stored between steps as codes."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from roundel.arrays.qarray import QArray
from roundel.formats.scaled import Int
from roundel.optim import leafwise
from roundel.optim.gradients import check_optimizer
from roundel.optim.hyperparams import map_nodes
from roundel.optim.leafwise import FormatOrRules, NoiseState
from roundel.optim.precision import in_float32
from roundel.optim.shadow import ShadowState
from roundel.optim.state_codes import Codes, RootCodes, decode_buffer, encode_buffer
from roundel.rounding import Rounding, stochastic

EIGHT_BITS = Int(8, 64, full_range=False, scale_dtype="float32")
_STREAM = 4

_SECOND_MOMENTS = ("nu", "nu_max", "sum_of_squares", "e_g", "e_x")
_SECOND_MOMENTS_OF = {
    "FactoredState": ("v_row", "v_col", "v"),
    "ScaleByAdanState": ("n",),
    "ScaleBySM3State": ("mu",),
}
_WEIGHTS_OF = {"GridState": ("wide",), "RunState": ("ema",)}


class QuantizedState(NamedTuple):
    inner: optax.OptState
    noise: NoiseState


class _Role(enum.Enum):
    KEPT = enum.auto()
    BUFFER = enum.auto()
    SECOND_MOMENT = enum.auto()


def quantize_state(
    optimizer: optax.GradientTransformation,
    format: FormatOrRules = EIGHT_BITS,
    rounding: Rounding = stochastic,
    seed: int = 0,
    *,
    second_moments: Sequence[str] = (),
) -> optax.GradientTransformationExtraArgs:
    """Keep the float arrays of `optimizer`'s state as codes, and decode them for each step.

    A step runs in float32, and only then are its new buffers rounded. A second moment is stored as
    its root and never rounds to zero, so a small one cannot blow a step up.

    Args:
      format: a format, or rules over paths in the state, which end in the buffer's name and the
        parameter's path, as in `nu/Dense_0/bias`. None in a rule leaves a buffer in float32.
      rounding: with any but a stochastic one, a moment stalls once its changes are below a step.
      second_moments: the names of such fields in states of your own. optax's are known.

    >>> state = quantize_state(optax.adam(1e-3)).init(jnp.ones((64, 64)))
    >>> round(sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 64**2, 2)
    2.13
    """
    inner = in_float32(check_optimizer(optimizer))
    rules = leafwise.quantizer_rules(format, rounding)
    leafwise.check_seed(seed)
    named = (second_moments,) if isinstance(second_moments, str) else tuple(second_moments)

    def store(state: Any, noise: NoiseState) -> QuantizedState:
        state = _shift_mean_squares(state, -1)
        leaves, structure = jax.tree.flatten(state, _is_stored)
        roles = jax.tree.leaves(_roles(state, named))
        chosen = [i for i, role in enumerate(roles) if role is not _Role.KEPT]
        buffers = [None if r is _Role.KEPT else x for r, x in zip(roles, leaves, strict=True)]
        quantizers = leafwise.leaf_quantizers(rules, jax.tree.unflatten(structure, buffers))
        for i, quantizer, key in zip(chosen, quantizers, noise.keys(len(chosen)), strict=True):
            if quantizer is not None:
                leaves[i] = encode_buffer(
                    quantizer, roles[i] is _Role.SECOND_MOMENT, leaves[i], key
                )
        return QuantizedState(jax.tree.unflatten(structure, leaves), noise.advance())

    def init(params: optax.Params) -> QuantizedState:
        state = inner.init(leafwise.unboxed(params))
        fields = {getattr(k, "name", None) for p, _ in jax.tree.leaves_with_path(state) for k in p}
        if missing := [name for name in named if name not in fields]:
            raise ValueError(f"second_moments names {missing}, which the optimizer's state lacks.")
        # Under jit, XLA would encode these zeros while compiling, at seconds for each megabyte.
        state = jax.tree.map(jax.lax.optimization_barrier, state)
        return store(state, NoiseState.start(seed, _STREAM))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        grads, params = leafwise.unboxed((updates, params))
        steps, inner_state = inner.update(grads, _load(state), params, **extra)
        updates = jax.tree.unflatten(jax.tree.structure(updates), jax.tree.leaves(steps))
        return updates, store(inner_state, state.noise)

    return optax.GradientTransformationExtraArgs(init, update)


def dequantize_state(state: optax.OptState) -> Any:
    """The state that the same optimizer would have without its `quantize_state` wrappers."""
    return map_nodes(lambda node: dequantize_state(_load(node)), state, QuantizedState)


def _load(state: QuantizedState) -> Any:
    def values(node: Any) -> Any:
        return node if isinstance(node, QuantizedState) else decode_buffer(node)

    kinds = Codes | RootCodes | QuantizedState
    return _shift_mean_squares(map_nodes(values, state.inner, kinds), 1)


def _is_stored(node: Any) -> bool:
    """Whether a node has a storage of its own, and so is left alone."""
    return isinstance(node, QArray | QuantizedState | ShadowState)


def _roles(tree: Any, named: tuple[str, ...], role: _Role = _Role.BUFFER) -> Any:
    """`tree` with each leaf replaced by its role."""

    def of_field(kind: str, field: str) -> _Role:
        if role is not _Role.BUFFER:
            return role
        if field in _WEIGHTS_OF.get(kind, ()):
            return _Role.KEPT
        squares = (*_SECOND_MOMENTS_OF.get(kind, _SECOND_MOMENTS), *named)
        return _Role.SECOND_MOMENT if field in squares else role

    def of_node(node: Any) -> Any:
        if _is_stored(node):
            return _Role.KEPT
        if hasattr(node, "_fields"):
            kind = type(node).__name__
            return [_roles(getattr(node, f), named, of_field(kind, f)) for f in node._fields]
        is_buffer = jnp.ndim(node) and jnp.issubdtype(node.dtype, jnp.floating)
        return role if is_buffer else _Role.KEPT

    return jax.tree.map(
        of_node,
        tree,
        is_leaf=lambda x: _is_stored(x) or (isinstance(x, tuple) and hasattr(x, "_fields")),
    )


def _shift_mean_squares(state: Any, sign: int) -> Any:
    """Centered RMSprop divides by the root of nu - mu², so that is what has to stay positive."""

    def is_centered(node: Any) -> bool:
        return type(node).__name__.startswith("ScaleByRStdDev")

    def shift(node: Any) -> Any:
        if not is_centered(node):
            return node
        nu = jax.tree.map(lambda nu, mu: jnp.maximum(nu + sign * mu * mu, 0), node.nu, node.mu)
        return node._replace(nu=nu)

    return jax.tree.map(shift, state, is_leaf=lambda x: is_centered(x) or _is_stored(x))
