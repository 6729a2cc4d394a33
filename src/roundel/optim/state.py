"""Any optimizer's state, stored between steps as codes."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from roundel.arrays.qarray import QArray
from roundel.arrays.quantize import Quantizer
from roundel.formats.scaled import Int
from roundel.optim import leafwise
from roundel.optim.gradients import check_optimizer
from roundel.optim.hyperparams import find_nodes, map_nodes
from roundel.optim.leafwise import STOCHASTIC, FormatOrRules, NoiseState, QuantizerRules
from roundel.optim.like_leaves import map_leaves
from roundel.optim.precision import in_float32
from roundel.optim.shadow import ShadowState
from roundel.optim.stacking import Stack, StackedLike, Stacking, decode_stored
from roundel.optim.state_codes import Buffer, encode_buffer
from roundel.optim.state_roles import Role, roles_of
from roundel.rounding import Rounding
from roundel.rules import leaf_names

EIGHT_BITS = Int(8, 64, full_range=False, scale_dtype="float32")
_STREAM = 4

# Our own states' weights, which other functions read as they are.
_WEIGHTS_OF = {"GridState": ("wide",), "RunState": ("ema",)}
# These compute the weights anew from sums of gradients, so a sum's error is the weights' error.
_DUAL_AVERAGING = {"COCOBState": "cocob", "MadgradState": "madgrad"}


class QuantizedState(NamedTuple):
    inner: optax.OptState
    noise: NoiseState


def quantize_state(
    optimizer: optax.GradientTransformation,
    format: FormatOrRules = EIGHT_BITS,
    rounding: Rounding = STOCHASTIC,
    seed: int = 0,
    *,
    second_moments: Sequence[str] = (),
    stacked: StackedLike = None,
) -> optax.GradientTransformationExtraArgs:
    """Keep the moments in `optimizer`'s state as codes, and decode them for each step.

    A step runs in float32, and only then are its new buffers rounded. A second moment is stored as
    its root and never rounds to zero, so a small one cannot blow a step up. Copies of the weights,
    and arrays that mirror no parameter, are not rounded. `init` traces one update to tell which
    buffer is which.

    Args:
      optimizer: an optax optimizer.
      format: a format, or rules over paths in the state, which end in the buffer's name and the
        parameter's path, as in `nu/Dense_0/bias`. None in a rule leaves a buffer in float32.
      rounding: with any but a stochastic one, a moment stalls once its changes are below a step.
      seed: seeds the rounding noise, which differs by leaf and by step.
      second_moments: the names of fields to store as second moments, whatever the trace shows.
      stacked: as in `shadow`, over the parameters' paths. A buffer is stacked as its parameter is.

    >>> state = quantize_state(optax.adam(1e-3)).init(jnp.ones((64, 64)))
    >>> round(sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 64**2, 2)
    2.13
    """
    inner = in_float32(check_optimizer(optimizer))
    rules = leafwise.quantizer_rules(format, rounding, plain_for="quantize_state")
    stacking = Stacking.of(stacked)
    leafwise.check_seed(seed)
    named = (second_moments,) if isinstance(second_moments, str) else tuple(second_moments)

    def store(state: Any, before: Any, params: Any, noise: NoiseState) -> QuantizedState:
        leaves, structure = jax.tree.flatten(_shift_mean_squares(state, -1), _is_stored)
        buffers = _buffers(state)
        places = [i for i, buffer in enumerate(buffers) if buffer is not None]
        named_buffers = jax.tree.unflatten(structure, buffers)
        values, axes = [leaves[i] for i in places], stacking.over_buffers(params, named_buffers)
        quantizers = leafwise.leaf_quantizers(rules, named_buffers, axes)
        # Scalars are not rounded, so neither is a stack of them.
        quantizers = [
            q if x.ndim > len(a) else None for q, x, a in zip(quantizers, values, axes, strict=True)
        ]

        # A buffer that was stored before says what it is, so most steps need no tracing.
        roles = [_stored_role(node) for node in jax.tree.leaves(before, _is_stored)]
        if any(q and roles[i] is None for i, q in zip(places, quantizers, strict=True)):
            roles = _find_roles(inner, params, state, named)
        chosen = _heeding_rules(rules, leaf_names(named_buffers), [roles[i] for i in places])

        plans = [(q, role) if q else None for q, role in zip(quantizers, chosen, strict=True)]
        axes = [() if role is Role.EXACT else a for role, a in zip(chosen, axes, strict=True)]
        stored = map_leaves(_encode, plans, values, noise.keys(len(places)), stacked=axes)
        for i, buffer in zip(places, stored, strict=True):
            leaves[i] = leaves[i] if buffer is None else buffer
        return QuantizedState(jax.tree.unflatten(structure, leaves), noise.advance())

    def init(params: optax.Params) -> QuantizedState:
        if isinstance(params, optax.LookaheadParams):
            raise TypeError(
                "quantize_state cannot wrap optax.lookahead, whose updates are not like its "
                "gradients. Put it inside: optax.lookahead(quantize_state(tx), ...)."
            )
        params = leafwise.unboxed(params)
        state = inner.init(params)
        fields = {name for path, _ in jax.tree.leaves_with_path(state) for name in _fields(path)}
        # optax.tree.map_params passes a tree with no leaves, which leaves the fields empty.
        missing = [name for name in named if name not in fields]
        if missing and jax.tree.leaves(params):
            raise ValueError(f"second_moments names {missing}, which the optimizer's state lacks.")
        # Under jit, XLA would encode these zeros while compiling, at seconds for each megabyte.
        state = jax.tree.map(jax.lax.optimization_barrier, state)
        noise = NoiseState.start(seed, _STREAM)
        if not jax.tree.leaves(params):
            return QuantizedState(state, noise.advance())
        return store(state, state, params, noise)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        _refuse_dual_averaging(state.inner)
        grads, params = leafwise.unboxed((updates, params))
        like = grads if params is None else params

        def step(state: QuantizedState) -> tuple[list[Array], QuantizedState]:
            steps, inner_state = inner.update(grads, _load(state), params, **extra)
            return jax.tree.leaves(steps), store(inner_state, state.inner, like, state.noise)

        steps, new_state = stacking.in_place(step, state)
        return jax.tree.unflatten(jax.tree.structure(updates), steps), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def dequantize_state(state: optax.OptState) -> Any:
    """The state that the same optimizer would have without its `quantize_state` wrappers.

    Args:
      state: an optimizer's state, with `quantize_state` anywhere in it.
    """
    return map_nodes(lambda node: dequantize_state(_load(node)), state, QuantizedState)


def _encode(plan: tuple[Quantizer, Role], buffer: Array, key: Array) -> Buffer:
    return encode_buffer(*plan, buffer, key)


def _stored_role(node: Any) -> Role | None:
    return getattr(node.layers if isinstance(node, Stack) else node, "role", None)


def _load(state: QuantizedState) -> Any:
    nodes, structure = jax.tree.flatten(state.inner, _is_stored)
    decoders = [decode_stored if _stored_role(node) else None for node in nodes]
    found = map_leaves(operator.call, decoders, nodes)
    values = [node if x is None else x for node, x in zip(nodes, found, strict=True)]
    return _shift_mean_squares(jax.tree.unflatten(structure, values), 1)


def _is_stored(node: Any) -> bool:
    """Whether a node has a storage of its own, and so is left alone."""
    return isinstance(node, QArray | Buffer | Stack | QuantizedState | ShadowState)


def _buffers(tree: Any) -> list[Any]:
    """The leaves of a state, with None for those that rules do not see."""

    def of_node(node: Any) -> list[Any]:
        if _is_stored(node):
            return [None]
        if not _is_named_tuple(node):
            return [node if jnp.ndim(node) and jnp.issubdtype(node.dtype, jnp.inexact) else None]
        weights = _WEIGHTS_OF.get(type(node).__name__, ())
        fields = zip(node._fields, node, strict=True)
        return [None if f in weights else x for f, child in fields for x in _buffers(child)]

    nodes = jax.tree.leaves(tree, lambda x: _is_stored(x) or _is_named_tuple(x))
    return [buffer for node in nodes for buffer in of_node(node)]


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _fields(path: Sequence[Any]) -> list[str]:
    return [key.name for key in path if isinstance(key, jax.tree_util.GetAttrKey)]


def _find_roles(
    optimizer: optax.GradientTransformation, params: Any, state: Any, named: tuple[str, ...]
) -> list[Role | None]:
    """The role of each leaf of `state`, or None for a node with a storage of its own."""
    traced = roles_of(optimizer, params)
    if traced is None:
        if not named:
            warnings.warn(
                "quantize_state cannot trace this optimizer's update without its extra arguments, "
                "so it takes only fields named nu for second moments, and rounds every buffer. "
                "Name the second moments in second_moments=.",
                stacklevel=5,
            )
        traced, named = [Role.MOMENTUM] * len(jax.tree.leaves(state)), (*named, "nu")

    def chosen(path: Sequence[Any], role: Any) -> Role | None:
        if _is_stored(role):
            return None
        return Role.SECOND_MOMENT if set(named) & set(_fields(path)) else role

    roles = jax.tree.unflatten(jax.tree.structure(state), traced)
    return [chosen(*entry) for entry in jax.tree.leaves_with_path(roles, _is_stored)]


def _heeding_rules(rules: QuantizerRules, names: list[str], roles: list[Any]) -> list[Any]:
    """A rule that decides only buffers that would be spared, such as `z`, asks to round them."""
    deciders = [rules.first_match(name) for name in names]
    general: set[int | None] = {
        i for i, role in zip(deciders, roles, strict=True) if role is not Role.EXACT
    }
    general.update(i for i, (pattern, _) in enumerate(rules.pairs) if pattern == "*")
    return [r if i in general else Role.MOMENTUM for i, r in zip(deciders, roles, strict=True)]


def _refuse_dual_averaging(state: Any) -> None:
    """In `update` and not in `init`, so that a saved state can be opened and dequantized."""
    for node in jax.tree.leaves(state, lambda x: type(x).__name__ in _DUAL_AVERAGING):
        formats = [codes.format for codes in find_nodes(node, QArray)]
        if any(format.bits < 16 or format.exact_in_bfloat16 for format in formats):
            raise ValueError(
                f"quantize_state cannot narrow {_DUAL_AVERAGING[type(node).__name__]}: it computes "
                "the weights from its buffers, so their rounding errors stop it converging. Use it "
                "without quantize_state; dequantize_state converts a state that you have."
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
