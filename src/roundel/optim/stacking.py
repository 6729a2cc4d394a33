"""Leaves that hold several layers or experts, each of which is rounded as an array of its own."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from roundel.arrays import fusion, noise
from roundel.arrays.qarray import QArray, decode
from roundel.arrays.sharding import carried_over, sharding_of
from roundel.formats.base import is_integer
from roundel.optim.state_codes import Buffer, decode_buffer
from roundel.rules import Pattern, Rules, RulesLike, leaf_names, matches
from roundel.spelling import did_you_mean

Axes: TypeAlias = tuple[int, ...]
StackedLike: TypeAlias = RulesLike[int | Sequence[int] | None] | None
"""From a path or a pattern to the axes along which its leaves are stacked."""

_EXAMPLE = '{"experts": (0, 1), "layers": 0}'


@dataclasses.dataclass(frozen=True)
class Stacking:
    """A checked `stacked=` argument. A leaf's whole path wins, and then the first pattern."""

    pairs: tuple[tuple[Pattern, Axes], ...] = ()

    @classmethod
    def of(cls, stacked: StackedLike) -> "Stacking":
        if not isinstance(stacked, Rules | Mapping | list | tuple | None):
            raise TypeError(f"stacked maps paths to axes, as in {_EXAMPLE}. It is {stacked!r}.")
        if not stacked:
            return cls()
        rules = stacked if isinstance(stacked, Rules) else Rules(stacked)
        return cls(rules.map(_as_axes).pairs)

    def axes_of(self, name: str, leaf: Array) -> Axes:
        """The leaf's stacked axes, in order and not negative."""
        index, rank = self._decider(name), jnp.ndim(leaf)
        given = () if index is None else self.pairs[index][1]
        axes = sorted({axis % rank for axis in given if -rank <= axis < rank})
        if len(axes) != len(given):
            raise ValueError(
                f"stacked gives {name!r} the axes {given}, but its shape is {jnp.shape(leaf)}. "
                f"Name each of its axes at most once, or put {name!r}: () in stacked."
            )
        return tuple(axes)

    def over(self, tree: PyTree) -> list[Axes]:
        """Each leaf's stacked axes, after checking that no entry is idle."""
        leaves = jax.tree.leaves(tree)
        if not (self.pairs and leaves):
            return [()] * len(leaves)
        # One argument should serve each group of optax.multi_transform, which masks the others.
        self._check_used(leaf_names(tree, lambda x: x is None or isinstance(x, optax.MaskedNode)))
        return list(map(self.axes_of, leaf_names(tree), leaves))

    def over_buffers(self, params: PyTree, buffers: PyTree) -> list[Axes]:
        """Each buffer's stacked axes: those of the parameter whose path ends its own."""
        shapes = map(jnp.shape, jax.tree.leaves(params))
        owners = dict(
            zip(leaf_names(params), zip(shapes, self.over(params), strict=True), strict=True)
        )

        def axes_of(name: str, buffer: Array) -> Axes:
            segments = name.split("/")
            endings = ("/".join(segments[start:]) for start in range(len(segments) + 1))
            owner = next((owners[ending] for ending in endings if ending in owners), None)
            return () if owner is None else _axes_in_buffer(*owner, buffer.shape)

        return list(map(axes_of, leaf_names(buffers), jax.tree.leaves(buffers)))

    def in_place(self, step: Callable[[Any], tuple[Any, Any]], state: PyTree) -> tuple[Any, Any]:
        """`fusion.in_place`, which cannot see into `vmap`: there, each leaf makes its kernels."""
        is_stacked = any(axes for _, axes in self.pairs)
        return step(state) if is_stacked else fusion.in_place(step, state)

    @functools.cached_property
    def _positions(self) -> dict[Pattern, int]:
        return {pattern: index for index, (pattern, _) in enumerate(self.pairs)}

    def _decider(self, name: str) -> int | None:
        if name in self._positions:
            return self._positions[name]
        return next((i for i, pair in enumerate(self.pairs) if matches(pair[0], name)), None)

    def _check_used(self, names: Sequence[str]) -> None:
        used = set(map(self._decider, names))
        for index, (pattern, axes) in enumerate(self.pairs):
            if index in used or not axes:
                continue
            if any(matches(pattern, name) for name in names):
                raise ValueError(
                    f"In stacked, other entries take every leaf that {pattern!r} matches. "
                    f"Put the narrower pattern first, as in {_EXAMPLE}."
                )
            segments = {segment for name in names for segment in name.split("/")}
            raise ValueError(
                f"In stacked, {pattern!r} matches no parameter."
                f"{did_you_mean(str(pattern), segments | set(names))} "
                f"The paths begin: {', '.join(map(repr, names[:4]))}."
            )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Stack:
    """A stacked leaf as it is stored: each layer's codes and scales, with the layers in front."""

    layers: QArray | Buffer
    axes: Axes = dataclasses.field(metadata={"static": True})
    """Where the leaf itself has the layers."""

    @property
    def shape(self) -> tuple[int, ...]:
        assert isinstance(self.layers, QArray)
        held = self.layers.shape
        order = stacked_first(self.axes, len(held))
        return tuple(held[order.index(axis)] for axis in range(len(held)))


def decode_stored(stored: Stack | QArray | Buffer | Array) -> Array:
    """The values of whatever a state holds in a leaf's place."""
    if isinstance(stored, Stack):
        return _put_back(decode_stored(stored.layers), stored.axes)
    return decode_buffer(stored) if isinstance(stored, Buffer) else decode(stored)


def layer_shape(leaf: Array, axes: Axes) -> tuple[int, ...]:
    """The shape of one layer."""
    return tuple(length for axis, length in enumerate(jnp.shape(leaf)) if axis not in axes)


def stacked_first(axes: Axes, rank: int) -> list[int]:
    """A leaf's axes in the order in which a `Stack` holds them."""
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def by_layer(function: Callable[..., PyTree], axes: Axes, leaf: PyTree, *keys: Array) -> PyTree:
    """`function(layer, *keys)` for each layer of `leaf`, with keys of the layer's own.

    Arrays in the result are stacked as the leaf is, and codes become a `Stack`.
    """
    if not axes:
        return function(leaf, *keys)
    layers = jax.tree.map(lambda x: jnp.moveaxis(x, axes, range(len(axes))), leaf)
    like = jax.tree.leaves(layers)[0]
    for _ in axes:
        function = jax.vmap(function)
    results = function(layers, *(_layer_keys(key, like, len(axes)) for key in keys))

    def is_codes(node: object) -> bool:
        return isinstance(node, QArray | Buffer)

    return jax.tree.map(
        lambda x: Stack(x, axes) if is_codes(x) else _put_back(x, axes), results, is_leaf=is_codes
    )


def _put_back(layers: Array, axes: Axes) -> Array:
    return jnp.moveaxis(layers, range(len(axes)), axes)


def _layer_keys(key: Array, layers: Array, depth: int) -> Array:
    """A key for each index of the first `depth` axes, sharded as they are, which `vmap` needs."""
    counts = layers.shape[:depth]
    keys = noise.folds(key, math.prod(counts)).reshape(*counts, 2)
    sharding = carried_over(sharding_of(layers), [*range(depth), None], keys.shape)
    return jax.reshard(keys, sharding) if any(sharding.spec) else keys


def _as_axes(given: int | Sequence[int] | None) -> Axes:
    axes: Any = () if given is None else given if isinstance(given, tuple | list) else (given,)
    if not all(map(is_integer, axes)):
        raise TypeError(f"stacked maps paths to axes, as in {_EXAMPLE}. {given!r} is no axis.")
    return tuple(map(int, axes))


def _axes_in_buffer(shape: tuple[int, ...], axes: Axes, held: tuple[int, ...]) -> Axes:
    """Where a buffer of shape `held` has the stacked axes of its parameter."""
    added = len(held) - len(shape)
    if added >= 0 and held[added:] == shape:  # L-BFGS puts its history in front.
        return tuple(axis + added for axis in axes)
    for lost in reversed(range(len(shape))):  # Adafactor averages one axis away.
        if lost not in axes and held == shape[:lost] + shape[lost + 1 :]:
            return tuple(axis - (axis > lost) for axis in axes)
    return ()
