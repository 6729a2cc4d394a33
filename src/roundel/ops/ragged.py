"""A function of one expert's tokens, run for each group of a ragged axis.

A group's length is known only at run time. So its rows are copied to the start of a window of
zeros, the shortest of a few that holds them. Blocks then begin at its first token and meet no other
expert's, whatever the format. Each window has a loop over the experts that need it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

_GROWTH = 3
"""Each window is this many times the last: fewer of them compile sooner, and waste more rows."""


class Share(NamedTuple):
    """An expert's part of each array of a pytree: its rows along `axis`, or one index of it."""

    axis: int
    ragged: bool = False

    def take(self, x: Array, expert: Array, rows: Array) -> Array:
        if self.ragged:
            return jnp.take(x, rows, self.axis, mode="fill", fill_value=0)
        return lax.dynamic_index_in_dim(x, expert, self.axis, keepdims=False)

    def put(self, x: Array, part: Array, expert: Array, rows: Array) -> Array:
        if self.ragged:
            place = x.at[(*[slice(None)] * self.axis, rows)]
            return place.set(part, mode="drop", indices_are_sorted=True, unique_indices=True)
        return lax.dynamic_update_index_in_dim(x, part, expert, self.axis)

    def blank(self, part: jax.ShapeDtypeStruct, experts: int, tokens: int) -> Array:
        """Zeros for all experts, from the type of one's part."""
        before, after = part.shape[: self.axis], part.shape[self.axis + self.ragged :]
        shape = (*before, tokens if self.ragged else experts, *after)
        zeros = jnp.zeros(shape, part.dtype)
        return lax.pcast(zeros, tuple(jax.typeof(part).manual_axis_type.varying), to="varying")


Trees: TypeAlias = tuple[PyTree, ...]


class Groups(NamedTuple):
    """A function of one expert, which takes and gives a tuple of pytrees, and their shares."""

    function: Callable[..., Trees]
    arguments: tuple[Share, ...]
    results: tuple[Share, ...]
    tokens: int
    """The length of the ragged axis."""


def windows(tokens: int, experts: int) -> list[int]:
    """The first has a quarter more rows than the mean expert has tokens, and the last has all.

    >>> windows(4096, 8), windows(4096, 64)
    ([640, 1920, 4096], [96, 288, 864, 4096])
    """
    lengths = [32 * max(1, -(-5 * tokens // (4 * 32 * max(experts, 1))))]
    while 2 * _GROWTH * lengths[-1] <= tokens:
        lengths.append(_GROWTH * lengths[-1])
    return [length for length in lengths if 2 * length <= tokens] + [tokens]


def filled_share(sizes: Int[Array, "... experts"], tokens: int) -> Array:
    """Of the rows in all the experts' windows, the share that are tokens."""
    lengths = jnp.array([0, *windows(tokens, sizes.shape[-1])])
    sizes = jnp.clip(sizes, 0, tokens)
    return sizes.sum() / jnp.maximum(lengths[jnp.searchsorted(lengths, sizes)].sum(), 1)


def _run(groups: Groups, sizes: Int[Array, " experts"], *arguments: PyTree) -> Trees:
    """The results of all experts. They are zero for one with no tokens, and in rows of none."""
    sizes, tokens = sizes.astype(jnp.int32), groups.tokens
    starts, by_size = jnp.cumsum(sizes) - sizes, jnp.argsort(sizes)

    def one(window: int, expert: Array) -> tuple[Trees, Array]:
        offsets = jnp.arange(window)
        # Rows past the array's end are read as zeros, and are not written.
        rows = offsets + jnp.where(offsets < sizes[expert], starts[expert], tokens)
        parts = _by_share(Share.take, groups.arguments, [arguments], expert, rows)
        return groups.function(*parts), rows

    def step(window: int, rank: Array, results: Trees) -> Trees:
        parts, rows = one(window, by_size[rank])
        return _by_share(Share.put, groups.results, [results, parts], by_size[rank], rows)

    types, _ = jax.eval_shape(functools.partial(one, tokens), jnp.int32(0))
    results = _by_share(Share.blank, groups.results, [types], len(sizes), tokens)
    done = jnp.sum(sizes <= 0)
    for window in windows(tokens, len(sizes)) if tokens else ():
        fitting = jnp.sum(jnp.minimum(sizes, tokens) <= window)
        results = lax.fori_loop(done, fitting, functools.partial(step, window), results)
        done = fitting
    return results


over_groups = jax.custom_vjp(_run, nondiff_argnums=(0,))
"""`over_groups(groups, sizes, *arguments)`, in reverse mode too."""


def _forward(groups: Groups, sizes: Array, *arguments: PyTree) -> tuple[Trees, Trees]:
    # Each expert is rounded again on the way back, with the same noise, so no window is saved.
    return over_groups(groups, sizes, *arguments), (sizes, *arguments)


def _backward(groups: Groups, saved: Trees, cotangents: Trees) -> Trees:
    sizes, *arguments = saved

    def pulled(*parts: PyTree) -> Trees:
        results, pull = jax.vjp(groups.function, *parts[: len(arguments)])
        return _floats(pull(jax.tree.map(_or_float0, results, parts[len(arguments) :])))

    shares = (*groups.arguments, *groups.results)
    transposed = Groups(pulled, shares, groups.arguments, groups.tokens)
    return None, *_run(transposed, sizes, *arguments, *_floats(cotangents))


over_groups.defvjp(_forward, _backward)


def _by_share(
    method: Callable[..., Array], shares: Sequence[Share], trees: Sequence[Trees], *rest: object
) -> Trees:
    """`method(share, *leaves, *rest)` at each leaf of each share's trees."""

    def of_share(share: Share, *own: PyTree) -> PyTree:
        return jax.tree.map(lambda *leaves: method(share, *leaves, *rest), *own)

    return tuple(of_share(*each) for each in zip(shares, *trees, strict=True))


def _floats(cotangents: Trees) -> Trees:
    """Keys and counts have no cotangent."""
    return jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, cotangents)


def _or_float0(result: Array, cotangent: Array | None) -> Array | np.ndarray:
    return np.zeros(result.shape, jax.dtypes.float0) if cotangent is None else cotangent
