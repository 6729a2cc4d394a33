"""What transformations that quantize a pytree share: a quantizer and a key for each leaf."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from roundel.arrays import fusion, grid, noise
from roundel.arrays.blocking import Blocking
from roundel.arrays.qarray import QArray, encode
from roundel.arrays.quantize import Quantizer, QuantizerLike, as_quantizer, require_plain
from roundel.arrays.sharding import compiler_sharded, is_spread, layouts_of, sharding_of
from roundel.formats.base import is_integer
from roundel.formats.scaled import BFP
from roundel.optim.stacking import Axes, layer_shape
from roundel.rounding import Rounding, stochastic
from roundel.rules import Rules, RulesLike, as_rules, leaf_names

STATE_VERSION = 1
T = TypeVar("T")

FormatOrRules: TypeAlias = QuantizerLike | RulesLike[QuantizerLike | None]
"""One format for every leaf, or rules. A `Quantizer` brings its own rounding and axis, and so does
a function `f(x, *, key, axis)`."""
QuantizerRules: TypeAlias = Rules[Quantizer | None]


class _DefaultRounding:
    """Stands for `stochastic`. `optax.inject_hyperparams` would take a function for a schedule."""

    def __repr__(self) -> str:
        return "stochastic"


STOCHASTIC: Any = _DefaultRounding()


class NoiseState(NamedTuple):
    """Where a transformation stands in its stream of noise. Raw words, so that it can be saved."""

    key: Array
    steps: Array
    version: Array
    """The layout version of the state that holds this one."""

    @classmethod
    def start(cls, seed: int, stream: int) -> "NoiseState":
        """`stream` tells transformations apart, since their seeds are equal by default."""
        key = noise.fold(jax.random.key(seed), stream)
        return cls(key, jnp.zeros((), jnp.uint32), jnp.asarray(STATE_VERSION, jnp.int32))

    def advance(self) -> "NoiseState":
        return self._replace(steps=self.steps + jnp.uint32(1))

    def keys(self, leaves: int, purpose: int = 0) -> Array:
        """This step's keys, one row a leaf."""
        return noise.folds(noise.fold(noise.fold(self.key, self.steps), purpose), leaves)


def check_seed(seed: Any) -> None:
    if not is_integer(seed):
        raise TypeError(f"seed must be an integer, such as 0, not {seed!r}.")


def quantizer_rules(
    format_or_rules: FormatOrRules, rounding: Rounding, plain_for: str | None = None
) -> QuantizerRules:
    """Rules whose values are quantizers. Only a rule can say None; a missing format is an error.

    `plain_for` names a user that stores codes, which only a format and a rounding give.
    """
    require_static(rounding=rounding)
    rounding = stochastic if rounding is STOCHASTIC else rounding
    if format_or_rules is None:
        raise TypeError(
            "A format is needed, such as roundel.BFP(7). To leave some leaves in float, give "
            'rules, such as [("bias", None), ("*", roundel.BFP(7))].'
        )
    rules = as_rules(format_or_rules).map(
        lambda v: None if v is None else as_quantizer(v, rounding)
    )
    if plain_for:
        rules.map(lambda quantizer: require_plain(quantizer, plain_for))
    return rules


def require_static(**settings: Any) -> None:
    if arrays := [name for name, setting in settings.items() if isinstance(setting, jax.Array)]:
        raise TypeError(
            f"An array was given for {' and '.join(arrays)}, which must be known when compiling. "
            f"Under optax.inject_hyperparams, pass static_args={arrays}."
        )


def values_for(rules: Rules[T], tree: Any) -> list[T]:
    """Each leaf's value. `optax.tree.map_params` calls `init` with a tree that has no leaves."""
    names = leaf_names(tree)
    return rules.resolve(names) if names else []


def leaf_quantizers(
    rules: QuantizerRules, tree: Any, stacked: Sequence[Axes]
) -> list[Quantizer | None]:
    """Each leaf's quantizer, after checking that it can take that leaf's layers."""
    return _checked(values_for(rules, tree), tree, stacked)


def shadow_quantizers(
    narrow: QuantizerRules, wide: QuantizerRules, tree: Any, stacked: Sequence[Axes]
) -> list[tuple[Quantizer | None, Quantizer | None]]:
    """Each leaf's narrow and wide quantizers. A leaf with no narrow one has no shadow either."""
    narrows = leaf_quantizers(narrow, tree, stacked)
    wides = [n and w for n, w in zip(narrows, values_for(wide, tree), strict=True)]
    return list(zip(narrows, _checked(wides, tree, stacked), strict=True))


def _checked(
    quantizers: list[Quantizer | None], tree: Any, stacked: Sequence[Axes]
) -> list[Quantizer | None]:
    leaves = jax.tree.leaves(tree)
    for name, quantizer, leaf, axes in zip(
        leaf_names(tree), quantizers, leaves, stacked, strict=True
    ):
        try:
            if quantizer is not None:
                require_real(leaf, "A format")
                shape = layer_shape(grid.checked_array(leaf), axes)
                Blocking.of(quantizer.grid_format, shape, quantizer.axis)
        except (TypeError, ValueError) as error:
            message = f"Cannot quantize {name!r}. {error} The rule ({name!r}, None) leaves it out."
            raise (TypeError if isinstance(error, TypeError) else ValueError)(message) from None
    return quantizers


def encode_with(quantizer: Quantizer, x: Array, key: Array) -> QArray:
    return encode(x, quantizer.format, rounding=quantizer.rounding, key=key, axis=quantizer.axis)


@functools.partial(jax.jit, static_argnums=(0, 1))
def round_for(dtype: Any, quantizer: Quantizer, value: Array, key: Array) -> Array:
    """A float32 value on the quantizer's grid, in `dtype`."""
    if not quantizer.is_plain:
        return quantizer(value, key).astype(dtype)
    format, axis = quantizer.format, quantizer.axis
    layouts = layouts_of(jax.typeof(value))

    def rounded(value: Array, key: Array) -> Array:
        on_grid, scales, _ = grid.snap(value, format, quantizer.rounding, key, axis)
        return grid.values_of(on_grid, scales, format, axis, dtype)

    def scheduled(value: Array, key: Array) -> Array:
        return fusion.together(lambda: rounded(value, key), layouts)

    return compiler_sharded(scheduled, jax.typeof(value))(value, key)


def carrier(quantizer: Quantizer, dtype: Any) -> Any:
    """The dtype in which a TPU's kernel hands on values that are meant for `dtype`.

    That is bfloat16, to halve the traffic, where it holds every value of the format.
    """
    format = quantizer.format if quantizer.is_plain else None
    halves = isinstance(format, BFP) and format.exact_in_bfloat16 and dtype == jnp.float32
    return np.dtype(jnp.bfloat16 if halves and fusion.uses_kernels() else dtype)


def sharded_like(params: Any, state: Any) -> Any:
    """A new state, each array sharded like the parameter that has its shape and ends its path.

    Under jit, zeros do not depend on their parameter, so automatic axes would replicate them,
    and explicit ones would lose the devices.
    """
    spread = {path: x for path, x in jax.tree.leaves_with_path(params) if is_spread(x)}

    def fits(x: Array, owner: Array) -> bool:
        own = sharding_of(x)
        return x.shape == owner.shape and (own.mesh.empty or own.spec == sharding_of(owner).spec)

    def follow(path: Any, x: Any) -> Any:
        owners = [spread[path[n:]] for n in range(len(path) + 1) if path[n:] in spread]
        if owners and isinstance(x, jax.core.Tracer) and fits(x, owners[0]):
            # The choice is always x, but the compiler must lay it out beside the parameter.
            return jnp.where(jax.lax.optimization_barrier(False), owners[0].astype(x.dtype), x)
        return x

    return jax.tree.map_with_path(follow, state) if spread else state


def widen(tree: Any) -> Any:
    """Half-precision leaves in float32: in less, Adam's epsilon and decay rates are lost."""
    halves = (jnp.bfloat16, jnp.float16)
    return jax.tree.map(
        lambda x: x.astype(jnp.float32) if getattr(x, "dtype", None) in halves else x, tree
    )


def entries_for(params: Any, tree: Any) -> list[Any]:
    """What `tree` holds at the place of each parameter, be it None or a QArray."""
    structure: Any = jax.tree.structure(params)
    return list(structure.flatten_up_to(tree))


def unboxed(tree: Any) -> Any:
    """Without nnx's variables. `nnx.Optimizer` would turn a QArray inside one into a dict."""

    def is_box(node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    return jax.tree.map(lambda x: x.get_value() if is_box(x) else x, tree, is_leaf=is_box)


def require_real(tree: Any, who: str) -> None:
    for name, leaf in zip(leaf_names(tree), jax.tree.leaves(tree), strict=True):
        if jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.complexfloating):
            raise TypeError(
                f"{who} takes real numbers, and {repr(name) if name else 'the parameter'} is "
                "complex. Wrap the whole optimizer in optax.contrib.split_real_and_imaginary, "
                "which steps the two parts separately, as torch does."
            )


def require_params(params: Any, who: str) -> None:
    if params is None:
        raise ValueError(f"{who} needs the parameters. Call update(grads, state, params).")
