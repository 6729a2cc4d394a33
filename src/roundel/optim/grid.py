"""Transformations that keep weights or gradients on a format's grid."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from roundel.arrays.qarray import decode
from roundel.optim import leafwise
from roundel.optim.gradients import check_optimizer
from roundel.optim.leafwise import STOCHASTIC, FormatOrRules, NoiseState, QuantizerRules, widen
from roundel.rounding import Rounding

_GRADIENT_STREAM, _WEIGHT_STREAM = 1, 2
_NARROW, _WIDE = 0, 1


class GridState(NamedTuple):
    """The state of `with_shadow` and `on_grid`."""

    inner: optax.OptState
    wide: Any
    """Like the parameters: a QArray, a float32 array, or None where there is no shadow."""
    noise: NoiseState


def quantize_gradients(
    format: FormatOrRules, rounding: Rounding = STOCHASTIC, seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Round whatever comes down the chain. Put it before a loss scale is removed, not after.

    >>> import roundel as rd
    >>> tx, grads = quantize_gradients("fixed4.2", rd.nearest), jnp.array([0.3, 5.0])
    >>> tx.update(grads, tx.init(grads))[0].tolist()
    [0.25, 1.75]
    """
    rules = leafwise.quantizer_rules(format, rounding)
    leafwise.check_seed(seed)

    def init(params: optax.Params) -> NoiseState:
        leafwise.leaf_quantizers(rules, params)
        return NoiseState.start(seed, _GRADIENT_STREAM)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, NoiseState]:
        leaves, structure = jax.tree.flatten(updates)
        each = zip(
            leafwise.leaf_quantizers(rules, updates), leaves, state.keys(len(leaves)), strict=True
        )
        rounded = [x if quantizer is None else quantizer(x, key) for quantizer, x, key in each]
        return jax.tree.unflatten(structure, rounded), state.advance()

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))


def with_shadow(
    optimizer: optax.GradientTransformation,
    narrow: FormatOrRules,
    wide: FormatOrRules,
    rounding: Rounding = STOCHASTIC,
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Step `optimizer` from wide weights, held as codes, and land the parameters on a narrow grid.

    With v the optimizer's float32 step from the wide weights, wide becomes W(v) and the parameters
    become N(v). Weight decay and trust ratios read the wide weights. Updates are float32.

    A leaf whose narrow rule is None gets the optimizer's own update. One whose wide rule is None
    has a float32 shadow. `update(..., as_params=True)` returns the new parameters in place of
    updates, for grids so wide that p + (q - p) is not q.
    """
    wide_rules = leafwise.quantizer_rules(wide, rounding, plain_for="with_shadow")
    return _owning_the_step("with_shadow", optimizer, narrow, wide_rules, rounding, seed)


def on_grid(
    optimizer: optax.GradientTransformation,
    format: FormatOrRules,
    rounding: Rounding = STOCHASTIC,
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """`with_shadow` with no shadow: round the parameters after each of `optimizer`'s steps.

    With nearest rounding, an update of less than half a step is lost.
    """
    return _owning_the_step("on_grid", optimizer, format, None, rounding, seed)


def _owning_the_step(
    who: str,
    optimizer: optax.GradientTransformation,
    narrow: FormatOrRules,
    wide_rules: QuantizerRules | None,
    rounding: Rounding,
    seed: int,
) -> optax.GradientTransformationExtraArgs:
    inner = check_optimizer(optimizer)
    narrow_rules = leafwise.quantizer_rules(narrow, rounding, plain_for=who)
    leafwise.check_seed(seed)

    def store(values: Any, noise: NoiseState) -> Any:
        def keep(pair: Any, key: Any, value: Any) -> Any:
            narrow, wide = pair
            if narrow is None:
                return None
            # A state that shares a buffer with the parameters cannot be donated with them.
            return jnp.copy(value) if wide is None else leafwise.encode_with(wide, value, key)

        if wide_rules is None:
            return None
        pairs = leafwise.shadow_quantizers(narrow_rules, wide_rules, values)
        leaves, structure = jax.tree.flatten(leafwise.unboxed(values))
        return jax.tree.unflatten(
            structure, map(keep, pairs, noise.keys(len(leaves), _WIDE), leaves)
        )

    def init(params: optax.Params) -> GridState:
        leafwise.leaf_quantizers(narrow_rules, params)
        noise = NoiseState.start(seed, _WEIGHT_STREAM)
        wide = store(widen(params), noise)
        inner_state = leafwise.sharded_like(params, inner.init(read_wide(params, wide)))
        return GridState(inner_state, wide, noise.advance())

    def update(
        grads: Any, state: Any, params: Any = None, *, as_params: bool = False, **extra: Any
    ) -> tuple[Any, GridState]:
        leafwise.require_params(params, who)
        start = read_wide(params, state.wide)
        steps, inner_state = inner.update(widen(grads), state.inner, start, **extra)
        values = optax.apply_updates(start, steps)

        def land(quantizer: Any, key: Any, param: Any, value: Any, step: Any) -> Any:
            if quantizer is None:
                return value.astype(param.dtype) if as_params else step
            target = leafwise.round_for(param, quantizer, value, key)
            # From the actual parameters, so that an earlier miss is not carried on.
            return target if as_params else widen(target) - widen(param)

        quantizers = leafwise.leaf_quantizers(narrow_rules, params)
        keys = state.noise.keys(len(quantizers), _NARROW)
        updates = map(land, quantizers, keys, *map(jax.tree.leaves, (params, values, steps)))
        new_state = GridState(inner_state, store(values, state.noise), state.noise.advance())
        return jax.tree.unflatten(jax.tree.structure(params), updates), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def read_wide(params: Any, wide: Any) -> Any:
    """The float32 weights that the next step starts from."""
    if wide is None:
        return widen(params)
    leaves, structure = jax.tree.flatten(widen(params))
    stored = leafwise.entries_for(leafwise.unboxed(params), wide)
    return jax.tree.unflatten(
        structure, [x if s is None else decode(s) for x, s in zip(leaves, stored, strict=True)]
    )
