"""Transformations that keep weights or gradients on a format's grid."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from roundel.arrays.quantize import Quantizer, require_usual_call
from roundel.optim import leafwise
from roundel.optim.gradients import check_optimizer
from roundel.optim.leafwise import STOCHASTIC, FormatOrRules, NoiseState, QuantizerRules, widen
from roundel.optim.like_leaves import map_leaves
from roundel.optim.stacking import StackedLike, Stacking, decode_stored
from roundel.rounding import Rounding
from roundel.rules import as_rules

_GRADIENT_STREAM, _WEIGHT_STREAM = 1, 2
_NARROW, _WIDE = 0, 1


class GridState(NamedTuple):
    """The state of `with_shadow` and `on_grid`."""

    inner: optax.OptState
    wide: Any
    """Like the parameters: a QArray, a Stack, a float32 array, or None where there is no shadow."""
    noise: NoiseState


class _Landing(NamedTuple):
    """How one leaf's new value is rounded: for the parameters, and for a shadow of codes."""

    narrow: Quantizer
    dtype: Any
    wide: Quantizer | None

    def __call__(self, value: Array, narrow_key: Array, wide_key: Array) -> tuple[Array, Any]:
        codes = self.wide and leafwise.encode_with(self.wide, value, wide_key)
        return leafwise.round_for(self.dtype, self.narrow, value, narrow_key), codes


def quantize_gradients(
    format: FormatOrRules,
    rounding: Rounding = STOCHASTIC,
    seed: int = 0,
    *,
    stacked: StackedLike = None,
) -> optax.GradientTransformationExtraArgs:
    """Round whatever comes down the chain. Put it before a loss scale is removed, not after.

    Args:
      format: the gradients' format, or rules.
      rounding, seed, stacked: as for `shadow`.

    >>> import roundel as rd
    >>> tx, grads = quantize_gradients("fixed4.2", rd.nearest), jnp.array([0.3, 5.0])
    >>> tx.update(grads, tx.init(grads))[0].tolist()
    [0.25, 1.75]
    """
    rules, stacking = leafwise.quantizer_rules(format, rounding), Stacking.of(stacked)
    leafwise.check_seed(seed)

    def init(params: optax.Params) -> NoiseState:
        leafwise.leaf_quantizers(rules, params, stacking.over(params))
        return NoiseState.start(seed, _GRADIENT_STREAM)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, NoiseState]:
        leaves, structure = jax.tree.flatten(updates)
        axes = stacking.over(updates)
        quantizers = leafwise.leaf_quantizers(rules, updates, axes)
        found = map_leaves(operator.call, quantizers, leaves, state.keys(len(leaves)), stacked=axes)
        rounded = [x if new is None else new for x, new in zip(leaves, found, strict=True)]
        return jax.tree.unflatten(structure, rounded), state.advance()

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))


def on_grid(
    optimizer: optax.GradientTransformation,
    format: FormatOrRules,
    rounding: Rounding = STOCHASTIC,
    seed: int = 0,
    *,
    stacked: StackedLike = None,
) -> optax.GradientTransformationExtraArgs:
    """`with_shadow` with no shadow: round the parameters after each of `optimizer`'s steps.

    With nearest rounding, an update of less than half a step is lost.

    Args:
      optimizer: any optax transformation.
      format: the parameters' format, or rules.
      rounding, seed, stacked: as for `shadow`.
    """
    return owning_the_step("on_grid", optimizer, format, None, rounding, seed, stacked)


def owning_the_step(
    who: str,
    optimizer: optax.GradientTransformation,
    narrow: FormatOrRules,
    wide_rules: QuantizerRules | None,
    rounding: Rounding,
    seed: int,
    stacked: StackedLike,
) -> optax.GradientTransformationExtraArgs:
    """`with_shadow`, or `on_grid` if there are no `wide_rules`. `who` is its name in errors."""
    inner = check_optimizer(optimizer)
    narrow_rules = leafwise.quantizer_rules(narrow, rounding)
    narrow_rules.map(lambda quantizer: require_usual_call(quantizer, who))
    stacking = Stacking.of(stacked)
    leafwise.check_seed(seed)

    def landings(params: Any) -> list[_Landing | None]:
        """Each leaf's; None for one that is left in float."""
        rules = as_rules([("*", None)]) if wide_rules is None else wide_rules
        pairs = leafwise.shadow_quantizers(narrow_rules, rules, params, stacking.over(params))
        dtypes = map(jnp.result_type, jax.tree.leaves(params))
        return [
            _Landing(narrow, leafwise.carrier(narrow, dtype), wide) if narrow else None
            for (narrow, wide), dtype in zip(pairs, dtypes, strict=True)
        ]

    def store(values: Any, plans: list[_Landing | None], codes: list[Any]) -> Any:
        def keep(plan: _Landing | None, value: Array, codes: Any) -> Any:
            # A state that shares a buffer with the parameters cannot be donated with them.
            return jnp.copy(value) if plan and plan.wide is None else codes

        if wide_rules is None:
            return None
        leaves, structure = jax.tree.flatten(leafwise.unboxed(values))
        return jax.tree.unflatten(structure, map(keep, plans, leaves, codes))

    def init(params: optax.Params) -> GridState:
        plans, values = landings(params), widen(params)
        noise = NoiseState.start(seed, _WEIGHT_STREAM)
        wides, keys = [plan and plan.wide for plan in plans], noise.keys(len(plans), _WIDE)
        leaves, axes = jax.tree.leaves(values), stacking.over(params)
        codes = map_leaves(leafwise.encode_with, wides, leaves, keys, stacked=axes)
        wide = store(values, plans, codes)
        inner_state = leafwise.sharded_like(params, inner.init(read_wide(params, wide)))
        return GridState(inner_state, wide, noise.advance())

    def update(
        grads: Any, state: Any, params: Any = None, *, as_params: bool = False, **extra: Any
    ) -> tuple[Any, GridState]:
        leafwise.require_params(params, who)
        plans, axes = landings(params), stacking.over(params)

        def step(state: GridState) -> tuple[list[Array], GridState]:
            """Each leaf's narrow value; for one left in float, its new value or its step."""
            start = read_wide(params, state.wide)
            steps, inner_state = inner.update(widen(grads), state.inner, start, **extra)
            values = optax.apply_updates(start, steps)
            keys = (state.noise.keys(len(plans), purpose) for purpose in (_NARROW, _WIDE))
            landed = map_leaves(operator.call, plans, jax.tree.leaves(values), *keys, stacked=axes)
            floats = jax.tree.leaves(values if as_params else steps)
            results = [pair[0] if pair else x for pair, x in zip(landed, floats, strict=True)]
            wide = store(values, plans, [pair and pair[1] for pair in landed])
            return results, GridState(inner_state, wide, state.noise.advance())

        def finish(plan: _Landing | None, param: Array, result: Array) -> Array:
            if as_params:
                return result.astype(jnp.result_type(param))
            # From the actual parameters, so that an earlier miss is not carried on.
            return result if plan is None else widen(result) - widen(param)

        results, new_state = stacking.in_place(step, state)
        leaves, structure = jax.tree.flatten(params)
        return jax.tree.unflatten(structure, map(finish, plans, leaves, results)), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def read_wide(params: Any, wide: Any) -> Any:
    """The float32 weights that the next step starts from."""
    if wide is None:
        return widen(params)
    leaves, structure = jax.tree.flatten(widen(params))
    stored = leafwise.entries_for(leafwise.unboxed(params), wide)
    values = map_leaves(
        operator.call, [None if x is None else decode_stored for x in stored], stored
    )
    return jax.tree.unflatten(
        structure, [x if v is None else v for x, v in zip(leaves, values, strict=True)]
    )
