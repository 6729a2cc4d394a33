"""Shadow weights, in an optax chain or around an optimizer, and the weights to compute with."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx, struct
from jaxtyping import Array

from roundel.arrays.backends import cpu
from roundel.arrays.qarray import QArray
from roundel.formats.scaled import BFP, Block
from roundel.optim import leafwise, shadow_check, shadow_rounding
from roundel.optim.grid import GridState, owning_the_step
from roundel.optim.leafwise import STOCHASTIC, FormatOrRules, NoiseState, QuantizerRules, widen
from roundel.optim.like_leaves import map_leaves
from roundel.optim.stacking import Stack, StackedLike, Stacking, decode_stored
from roundel.rounding import Rounding
from roundel.rules import named_leaves

_STREAM = 3
_NARROW, _WIDE = 0, 1


@dataclasses.dataclass(frozen=True)
class _Formats:
    narrow: QuantizerRules
    wide: QuantizerRules
    stacking: Stacking


class ShadowState(struct.PyTreeNode):
    """The wide weights are `params + offset`. Leaves that are left out have no offset."""

    offset: Any
    noise: NoiseState
    formats: _Formats = struct.field(pytree_node=False)


def shadow(
    narrow: FormatOrRules,
    wide: FormatOrRules,
    rounding: Rounding = STOCHASTIC,
    seed: int = 0,
    *,
    stacked: StackedLike = None,
) -> optax.GradientTransformationExtraArgs:
    """Follow the parameters with weights on a wide grid, from any place in a chain.

    Updates pass through unchanged. With v = params + offset, each update rounds v to the wide
    format, and `narrow_params` rounds it to the narrow one: compute the loss with that.

    The rest of the chain sees `params`; for it to see the wide weights, or to hold them as codes,
    use `with_shadow`.

    Args:
      narrow: the format that the model computes with, or rules. None in a rule leaves a leaf alone.
      wide: the shadow's format, or rules. None in a rule keeps a leaf's shadow in float32.
      rounding: a function from a position on the grid to an integer, such as `stochastic`.
      seed: seeds the rounding noise, which differs by leaf and by step.
      stacked: the axes along which leaves hold several layers or experts, such as `{"layers": 0}`.
        Each of those is rounded as an array of its own, with its own blocks and scales.
    """
    formats = _Formats(
        leafwise.quantizer_rules(narrow, rounding),
        leafwise.quantizer_rules(wide, rounding),
        Stacking.of(stacked),
    )
    leafwise.check_seed(seed)

    def init(params: optax.Params) -> ShadowState:
        leaves, structure = jax.tree.flatten(params)
        axes = formats.stacking.over(params)
        pairs = leafwise.shadow_quantizers(formats.narrow, formats.wide, params, axes)
        followed = [x if narrow else None for (narrow, _), x in zip(pairs, leaves, strict=True)]
        if any(x is not None and jnp.result_type(x) != jnp.float32 for x in followed):
            warnings.warn(
                "Half-precision parameters lose small updates before a shadow in a chain sees "
                "them. Keep the parameters in float32, or use roundel.with_shadow.",
                stacklevel=2,
            )
        offset = jax.tree.map(jnp.zeros_like, widen(jax.tree.unflatten(structure, followed)))
        offset = leafwise.sharded_like(params, offset)
        return ShadowState(offset, NoiseState.start(seed, _STREAM), formats)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, ShadowState]:
        leafwise.require_params(params, "A shadow")

        # A state from another shadow takes this one's formats.
        own = state.formats if state.formats == formats else formats
        offsets = leafwise.entries_for(params, state.offset)
        pairs = zip(jax.tree.leaves(params), offsets, strict=True)
        followed = [param for param, offset in pairs if offset is not None]
        steps = shadow_check.check_update(own, state.noise.steps, updates, followed, offsets)

        leaves, structure = jax.tree.flatten(widen(params))
        axes = formats.stacking.over(params)
        quantizers = leafwise.shadow_quantizers(formats.narrow, formats.wide, params, axes)
        for index, (narrow, _) in enumerate(quantizers):
            if narrow is None or offsets[index] is None:
                offsets[index] = narrow and jnp.zeros_like(leaves[index])
        rounded = [pair if pair[1] else None for pair in quantizers]
        moved = map_leaves(
            shadow_rounding.next_offset,
            rounded,
            list(zip(leaves, offsets, strict=True)),
            *_keys(state, len(leaves)),
            stacked=axes,
        )
        offset = jax.tree.unflatten(
            structure,
            [old if new is None else new for old, new in zip(offsets, moved, strict=True)],
        )
        # The new offsets read the parameters, which the updates will overwrite.
        updates = _after(updates, moved)
        return updates, ShadowState(offset, state.noise._replace(steps=steps).advance(), own)

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))


def bfp_shadow(
    mantissa_bits: int = 7,
    wide_bits: int = 15,
    block: Block = (32, 32),
    rounding: Rounding = STOCHASTIC,
    seed: int = 0,
    *,
    stacked: StackedLike = None,
) -> optax.GradientTransformationExtraArgs:
    """`shadow` in block floating point. Neither width counts the sign.

    Args:
      mantissa_bits: the narrow format's, which the model computes with.
      wide_bits: the mantissa bits of the shadow's format.
      block: a run length, a pair for tiles, "channel" for the whole axis, or None for the tensor.
      rounding, seed, stacked: as for `shadow`.

    >>> tx = optax.chain(bfp_shadow(mantissa_bits=3), optax.adam(1e-3))
    >>> params = {"w": jnp.array([1.5, -0.25])}
    >>> narrow_params(params, tx.init(params))["w"].tolist()
    [1.5, -0.25]
    """
    leafwise.require_static(mantissa_bits=mantissa_bits, wide_bits=wide_bits, block=block)
    narrow, wide = BFP(mantissa_bits, block), BFP(wide_bits, block)
    if wide_bits < mantissa_bits:
        raise ValueError(
            f"wide_bits ({wide_bits}) is less than mantissa_bits ({mantissa_bits}). Raise it: "
            "the shadow has to hold the steps that the narrow weights cannot."
        )
    return shadow(narrow, wide, rounding, seed, stacked=stacked)


def with_shadow(
    optimizer: optax.GradientTransformation,
    narrow: FormatOrRules,
    wide: FormatOrRules,
    rounding: Rounding = STOCHASTIC,
    seed: int = 0,
    *,
    stacked: StackedLike = None,
) -> optax.GradientTransformationExtraArgs:
    """Step `optimizer` from wide weights, held as codes, and land the parameters on a narrow grid.

    With v the optimizer's float32 step from the wide weights, wide becomes W(v) and the parameters
    become N(v). Weight decay and trust ratios read the wide weights. Updates are float32.

    `update(..., as_params=True)` returns the new parameters in place of updates, for grids so wide
    that p + (q - p) is not q.

    Args:
      optimizer: any optax transformation.
      narrow: the parameters' format N, or rules. With None a leaf gets the optimizer's own update.
      wide: the shadow's format W, or rules. With None a leaf has a float32 shadow.
      rounding, seed, stacked: as for `shadow`.
    """
    wide_rules = leafwise.quantizer_rules(wide, rounding, plain_for="with_shadow's wide")
    return owning_the_step("with_shadow", optimizer, narrow, wide_rules, rounding, seed, stacked)


def narrow_params(params: Any, opt_state: optax.OptState) -> Any:
    """The weights to compute with, on the narrow grid, with a straight-through gradient.

    Under `with_shadow` and `on_grid` every step leaves the parameters narrow, so they are returned
    as they are.

    Args:
      params: a pytree, or a whole nnx or equinox model. The result shares every nnx variable that
        is not rounded, so calling it moves the model's own random streams and batch statistics.
      opt_state: the optimizer's state. The shadow may lie anywhere in it, and several may each
        follow their own leaves.
    """
    states = [state for state in _shadows(opt_state) if isinstance(state, ShadowState)]

    def narrowed(leaves: dict[str, Any]) -> dict[str, Any]:
        for state in states:
            shadow_check.note_read(state.formats, state.noise.steps)
            offsets = _offsets_for(leaves, state)
            names, wide = list(offsets), state.formats.wide
            narrows = state.formats.narrow.resolve(names)
            pairs = [n and (n, w) for n, w in zip(narrows, wide.resolve(names), strict=True)]
            weights = [(leaves[name], offsets[name]) for name in names]
            axes = [state.formats.stacking.axes_of(name, leaves[name]) for name in names]
            keys = _keys(state, len(names))
            found = map_leaves(shadow_rounding.narrow_value, pairs, weights, *keys, stacked=axes)
            leaves |= {name: x for name, x in zip(names, found, strict=True) if x is not None}
        return leaves

    return _with_new_leaves(narrowed, params)


def wide_params(params: Any, opt_state: optax.OptState) -> Any:
    """The shadow weights in float32, from either form. In a chain they hold the last step too.

    Args:
      params, opt_state: the parameters and the optimizer's state, as for `narrow_params`.
    """

    def widened(leaves: dict[str, Any]) -> dict[str, Any]:
        leaves = {name: widen(leaf) for name, leaf in leaves.items()}
        for state in _shadows(opt_state):
            chained = isinstance(state, ShadowState)
            stored = state.offset if isinstance(state, ShadowState) else state.wide
            for name, held in ({} if stored is None else _held_for(leaves, stored)).items():
                if held is not None:
                    leaves[name] = leaves[name] + held if chained else decode_stored(held)
        return leaves

    return _with_new_leaves(widened, params)


def _with_new_leaves(change: Callable[[dict[str, Any]], dict[str, Any]], tree: Any) -> Any:
    """`tree` with its named leaves changed. An nnx variable that is unchanged is not copied."""
    if isinstance(tree, nnx.Module):  # As a graph, so that tied weights stay tied.
        graph, variables = nnx.split(tree)
        return nnx.merge(graph, _with_new_leaves(change, variables))

    def shared(old: Any, new: Any) -> Any:
        pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
        return old if all(before is after for before, after in pairs) else new

    changed = jax.tree.unflatten(jax.tree.structure(tree), change(named_leaves(tree)).values())
    return jax.tree.map(shared, tree, changed, is_leaf=lambda x: isinstance(x, nnx.Variable))


def _offsets_for(leaves: dict[str, Any], state: ShadowState) -> dict[str, Any]:
    """The offset of each leaf that the optimizer was given; None if a rule leaves it out.

    The state also has None for what equinox filtered out, such as a function or a frozen array.
    """
    rules = state.formats.narrow

    def is_left_out(name: str) -> bool:
        index = rules.first_match(name)
        return index is not None and rules.pairs[index][1] is None

    held = _held_for(leaves, state.offset)
    return {name: x for name, x in held.items() if x is not None or is_left_out(name)}


def _after(updates: Any, offsets: list[Array | None]) -> Any:
    leaves, structure = jax.tree.flatten(updates)
    if len(leaves) != len(offsets):  # Some leaves have no gradient.
        return updates
    return jax.tree.unflatten(structure, map(cpu.after, leaves, offsets))


def _keys(state: ShadowState, leaves: int) -> list[Array]:
    return [state.noise.keys(leaves, purpose) for purpose in (_NARROW, _WIDE)]


def _shadows(opt_state: optax.OptState) -> list[ShadowState | GridState]:
    def is_shadow(node: Any) -> bool:
        return isinstance(node, ShadowState | GridState)

    nodes = jax.tree.leaves(leafwise.unboxed(opt_state), is_shadow)
    found = [node for node in nodes if is_shadow(node)]
    if not found:
        raise ValueError(
            "This optimizer state holds no shadow. Pass the state of an optimizer that has one, "
            "such as optax.chain(roundel.bfp_shadow(), roundel.adam(1e-3))."
        )
    return found


def _held_for(leaves: dict[str, Any], stored: Any) -> dict[str, Any]:
    """A state's entries by name: under `optax.multi_transform` it has only some of the leaves."""
    held = named_leaves(stored, lambda x: x is None or isinstance(x, QArray | Stack))
    for name, entry in held.items():
        if entry is not None and (name not in leaves or jnp.shape(leaves[name]) != entry.shape):
            raise ValueError(
                f"The shadow follows {name!r} with shape {entry.shape}, which these parameters "
                "lack. Pass the tree that the optimizer was initialised with."
            )
    return {name: entry for name, entry in held.items() if name in leaves}
