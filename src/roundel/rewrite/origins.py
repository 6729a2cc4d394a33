"""Where each value of a jaxpr comes from: weights, activations, cotangents or constants."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from jax.extend import core

from roundel.formats.base import Format

Run: TypeAlias = tuple[int, int]
"""(length, stride) in the flattened leaf."""
Axis: TypeAlias = tuple[Run, ...] | None
"""The runs that an axis steps through, slowest first; None if it no longer follows the leaf."""


@dataclasses.dataclass(frozen=True)
class View:
    """A leaf of `params`, as some value of the jaxpr lays it out."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    stored: Format | None = None
    """The leaf's format, for as long as the value holds just what the leaf's codes stand for."""
    picked: frozenset[int] = dataclasses.field(default=frozenset(), compare=False)
    """The leaf's axes whose index comes from the data, as an expert's does from a router."""
    copies: int = dataclasses.field(default=1, compare=False)
    """How often broadcasting has repeated it."""

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...], stored: Format | None) -> "View":
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        runs = zip(shape, strides, strict=True)
        return cls(name, shape, tuple((run,) if run[0] > 1 else () for run in runs), stored)

    def leaf_axes(self, axes: Sequence[int]) -> tuple[int, ...] | None:
        """The leaf's axes that these axes cover, in order; None unless they cover whole axes."""
        runs = _runs([self.axes[axis] for axis in axes])
        own = View.whole(self.name, self.shape, None).axes
        found: list[int] = []
        while runs:
            span = runs[0][0] * runs[0][1]
            starts = (a for a, axis in enumerate(own) if axis and math.prod(axis[0]) == span)
            axis = next(starts, None)
            if axis is None or _coalesced(_take(runs, self.shape[axis])) != own[axis]:
                return None
            found.append(axis)
        return None if runs is None else tuple(found)

    def touched(self, axes: Iterable[int]) -> set[int]:
        """The leaf's axes along which these axes are known to move, in whole or in part."""
        runs = [run for axis in axes for run in self.axes[axis] or ()]
        own = View.whole(self.name, self.shape, None).axes
        return {
            index
            for index, axis in enumerate(own)
            for size, step in axis or ()
            if any(stride < size * step and step < length * stride for length, stride in runs)
        }

    @property
    def dropped(self) -> set[int]:
        """The leaf's axes of which the value holds just one index, as a layer does of a stack."""
        if None in self.axes:
            return set()
        long = {axis for axis, size in enumerate(self.shape) if size > 1}
        return long - self.touched(range(len(self.axes)))

    def repeating(self, shape: Sequence[int]) -> list[int]:
        """The axes along which a value of this shape only repeats the leaf."""
        lost = [axis for axis, runs in enumerate(self.axes) if runs is None]
        if math.prod(shape[axis] for axis in lost) == self.copies:
            return lost
        return [axis for axis in lost if shape[axis] == self.copies][:1]

    @property
    def is_matrix(self) -> bool:
        return sum(map(bool, self.axes)) >= 2


class Flow(enum.Enum):
    """Values that are no weights."""

    CONSTANT = enum.auto()
    ACTIVATION = enum.auto()
    UPDATE = enum.auto()
    """Made from a weight's gradient, in a function that takes training steps."""
    COTANGENT = enum.auto()
    """Made from an argument of a custom backward rule."""


Weight: TypeAlias = tuple[View, ...]
"""A value made of these leaves: one, unless several were joined or combined."""
Origin: TypeAlias = Flow | Weight

_UNCHANGED = {"convert_element_type", "copy", "copy_p", "device_put", "name", "pvary", "reshard"}
_UNCHANGED |= {"optimization_barrier", "sharding_constraint", "stop_gradient"}
_RESHAPES = {"reshape", "squeeze", "expand_dims"}
_PARTS = {"slice", "dynamic_slice", "split", "concatenate", "pad", "all_gather"}
_MASKS = {"mul", "div", "select_n"}


def is_weight(origin: Origin) -> bool:
    return isinstance(origin, tuple)


def views_of(origin: Origin) -> Weight:
    return origin if isinstance(origin, tuple) else ()


def rearranged(origin: Origin, change: Callable[[Sequence[Axis]], Sequence[Axis]]) -> Origin:
    """The same origin, with `change` applied to the axes of each view."""
    if not isinstance(origin, tuple):
        return origin
    return tuple(dataclasses.replace(view, axes=tuple(change(view.axes))) for view in origin)


def join(origins: Sequence[Origin]) -> Origin:
    """The origin of a value that may be any of these, or is made of them all."""
    for flow in (Flow.COTANGENT, Flow.UPDATE, Flow.ACTIVATION):
        if flow in origins:
            return flow
    return tuple(dict.fromkeys(v for origin in origins for v in views_of(origin))) or Flow.CONSTANT


def follow(eqn: core.JaxprEqn, origins: Sequence[Origin]) -> list[Origin]:
    """The origins of the results of an equation that holds no jaxpr."""
    name = eqn.primitive.name
    if name in _UNCHANGED and len(origins) == len(eqn.outvars):
        return list(origins)
    if not any(map(is_weight, origins)):
        return [join(origins)] * len(eqn.outvars)
    return [_result(eqn, origins, shape_of(var)) for var in eqn.outvars]


def shape_of(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def _result(eqn: core.JaxprEqn, origins: Sequence[Origin], shape: tuple[int, ...]) -> Origin:
    name, params, first = eqn.primitive.name, eqn.params, origins[0]
    shapes = [shape_of(var) for var in eqn.invars]
    if name == "transpose":
        return rearranged(first, lambda axes: [axes[a] for a in params["permutation"]])
    if name in _RESHAPES:
        order = params.get("dimensions") if name == "reshape" else None
        order = order or range(len(shapes[0]))
        return rearranged(first, lambda axes: _reshape([axes[a] for a in order], shape))
    if name == "broadcast_in_dim":
        return _broadcast(first, params["broadcast_dimensions"], shapes[0], shape)
    if name == "rev":
        return first
    if name in ("gather", "dynamic_slice") and join(origins[1:]) is Flow.ACTIVATION:
        first = _picked(first, params["slice_sizes"])
        origins = [first, *origins[1:]]
    if name == "gather":
        return _gather(params, first, shapes[0], shape)
    if name in _PARTS:
        sources = slice(None) if name == "concatenate" else slice(1)
        pairs = zip(origins[sources], shapes[sources], strict=True)
        return join([_resized(origin, old, shape) for origin, old in pairs])
    return _computed(name, origins, shapes, shape)


def _computed(
    name: str, origins: Sequence[Origin], shapes: Sequence[Any], shape: tuple[int, ...]
) -> Origin:
    """Arithmetic on weights gives a weight: one that is normalised, masked, merged or updated."""
    elementwise = all(old in (shape, ()) or len(old) == len(shape) for old in shapes)
    full = [o for o, old in zip(origins, shapes, strict=True) if old == shape and is_weight(o)]
    matrices = tuple(view for origin in full for view in views_of(origin) if view.is_matrix)
    joined = join(origins)
    if joined is Flow.COTANGENT or (joined is Flow.ACTIVATION and name not in _MASKS):
        return joined
    if isinstance(joined, Flow) and not matrices:
        return joined
    views = matrices or views_of(join(full or origins))
    lost: tuple[Axis, ...] = (None,) * len(shape)
    return tuple(
        dict.fromkeys(
            dataclasses.replace(v, axes=v.axes if full and elementwise else lost, stored=None)
            for v in views
        )
    )


def _broadcast(
    origin: Origin, places: Sequence[int], old: Sequence[int], new: Sequence[int]
) -> Origin:
    spread = rearranged(origin, lambda axes: _spread(dict(zip(places, axes, strict=True)), new))
    copies = math.prod(new) // max(math.prod(old), 1)
    views = (dataclasses.replace(view, copies=view.copies * copies) for view in views_of(spread))
    return tuple(views) or spread


def _picked(stack: Origin, sizes: Sequence[int]) -> Origin:
    """The stack, with a note of the axes from which a slice of these sizes takes one index."""
    single = [axis for axis, size in enumerate(sizes) if size == 1]
    views = (dataclasses.replace(v, picked=v.picked | v.touched(single)) for v in views_of(stack))
    return tuple(views) or stack


def _gather(params: Any, table: Origin, old: tuple[int, ...], shape: tuple[int, ...]) -> Origin:
    """Matrices picked from a stack are weights; rows picked from a table are activations."""
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(old)) if axis not in dropped]
    if not is_weight(table) or sum(size > 1 for size in sizes) < 2:
        return join([table, Flow.ACTIVATION])
    places = list(zip(numbers.offset_dims, kept, strict=True))
    return rearranged(
        _resized(table, old, sizes), lambda axes: _spread({p: axes[a] for p, a in places}, shape)
    )


def _resized(origin: Origin, old: Sequence[int], new: Sequence[int]) -> Origin:
    if len(old) != len(new):
        return rearranged(origin, lambda _: [None] * len(new))
    kept = [axis for axis in range(len(new)) if old[axis] == new[axis]]
    return rearranged(origin, lambda axes: _spread({axis: axes[axis] for axis in kept}, new))


def _spread(known: dict[int, Axis], shape: Sequence[int]) -> list[Axis]:
    return [() if size == 1 else known.get(axis) or None for axis, size in enumerate(shape)]


def _reshape(axes: Sequence[Axis], shape: Sequence[int]) -> list[Axis]:
    runs, wide = _runs(axes), [axis for axis in axes if axis != ()]
    if runs is not None:
        return [_take(runs, size) for size in shape]
    places = [axis for axis, size in enumerate(shape) if size != 1]
    # With some axes lost, only the coming and going of axes of length one can be followed.
    known = dict(zip(places, wide, strict=True)) if len(places) == len(wide) else {}
    fits = {p: a for p, a in known.items() if a and math.prod(n for n, _ in a) == shape[p]}
    return _spread(dict(fits), shape)


def _runs(axes: Sequence[Axis]) -> list[Run] | None:
    return None if None in axes else [run for axis in axes for run in axis or ()]


def _take(runs: list[Run], size: int) -> Axis:
    """Remove the first `size` steps from `runs`, splitting a run if need be."""
    taken = []
    runs[:] = _coalesced(tuple(runs)) or ()
    while size > 1 and runs:
        length, stride = runs.pop(0)
        if length > size and length % size == 0:
            runs.insert(0, (length // size, stride))
            length, stride = size, stride * (length // size)
        if length == 0 or size % length:
            runs.clear()
            return None
        taken.append((length, stride))
        size //= length
    return tuple(taken) if size == 1 else None


def _coalesced(axis: Axis) -> Axis:
    merged: list[Run] = []
    for length, stride in axis or ():
        if merged and merged[-1][1] == length * stride:
            length *= merged.pop()[0]
        merged.append((length, stride))
    return None if axis is None else tuple(merged)
