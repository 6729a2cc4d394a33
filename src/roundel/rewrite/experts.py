"""Which axes of a weight count experts or layers, as far as a trace shows it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax.extend import core
from jax.extend.core.primitives import conv_general_dilated_p, dot_general_p

from roundel.ops.bilinear import FORWARD, INPUT_GRAD
from roundel.ops.experts import Experts
from roundel.rewrite.origins import Flow, Origin, View, shape_of, views_of
from roundel.rewrite.sites import Site, dot_numbers, is_ragged


class Slice(NamedTuple):
    """One index that is taken of some axes of a leaf."""

    view: View
    """What is left."""
    axes: set[int]
    is_step: bool
    """Whether a loop takes each index in turn. Otherwise it is one that the model spells out."""


def scanned(eqn: core.JaxprEqn, sliced: Sequence[Origin]) -> list[Slice]:
    """What a scan takes of the weights among its sliced operands."""
    slices = []
    for view in (view for origin in sliced for view in views_of(origin)):
        layer = dataclasses.replace(view, axes=view.axes[1:])
        # A view cannot follow an axis of length one.
        is_only_layer = eqn.params["length"] == 1 and view.shape[:1] == (1,)
        slices.append(Slice(layer, {0} if is_only_layer else layer.dropped - view.dropped, True))
    return slices


def indexed(
    eqn: core.JaxprEqn, origins: Sequence[Origin], results: Sequence[Origin]
) -> list[Slice]:
    """What `w[i]` takes of a weight, for an `i` that no data decides."""
    if eqn.primitive.name not in ("slice", "dynamic_slice", "split"):
        return []
    if any(origin is not Flow.CONSTANT for origin in origins[1:]):
        return []
    is_step = not all(isinstance(index, core.Literal) for index in eqn.invars[1:])
    before = {view.name: view.dropped for view in views_of(origins[0])}
    views = (view for result in results for view in views_of(result))
    return [Slice(v, axes, is_step) for v in views if (axes := v.dropped - before[v.name])]


def split_of(
    site: Site, before: Sequence[Site], given: Mapping[str, Sequence[int]] | None
) -> Experts | None:
    """How a product falls into its experts' dots, if it has experts. `given` is `stacked=`."""
    eqn = site.eqn
    ranks = [len(shape_of(var)) for var in eqn.invars]
    if is_ragged(eqn):
        numbers = eqn.params["ragged_dot_dimension_numbers"]
        return Experts.of_ragged_dot(ranks[0], ranks[1], ranks[2], numbers)
    if eqn.primitive is conv_general_dilated_p and given and site.stage == FORWARD:
        _refuse_stacked_kernels(site, given)
    if eqn.primitive is not dot_general_p or not site.weight or (site.origin or site).roles:
        return None
    dot = Experts.of_dot(ranks[0], ranks[1], dot_numbers(eqn))
    if site.origin is not None:
        stacked = _as_forward(site, site.origin, dot)
    else:
        labels = (dot.lhs, dot.rhs)[site.weight_side]
        axes = _found_axes(site, before) if given is None else _given_axes(site, given)
        # As `vmap` does in a `cond`, a model may repeat one matrix for each batch entry.
        repeating = site.weight[0].repeating(site.shapes[1])
        stacked = tuple(labels[axis] for axis in axes if axis not in repeating)
    return dataclasses.replace(dot, stacked=stacked) if stacked else None


def leaf_axes(site: Site, view: View) -> set[int]:
    """The axes of a leaf along which a forward site has experts."""
    return set() if site.split is None else view.touched(site.split.axes_of(site.weight_side))


def _refuse_stacked_kernels(site: Site, given: Mapping[str, Sequence[int]]) -> None:
    for view in site.weight:
        if view.touched(range(len(view.axes))) & set(given[view.name]):
            raise ValueError(
                f"One convolution takes all that {view.name} stacks, as under vmap, so their "
                f"scales cannot be kept apart. Use lax.map, or put {view.name!r}: () in stacked."
            )


def _given_axes(site: Site, given: Mapping[str, Sequence[int]]) -> list[int]:
    """The weight's axes that run along its leaf's stacked ones."""
    view, batch = site.weight[0], dot_numbers(site.eqn)[1][site.weight_side]
    stacked, axes = set(given[view.name]), []
    # Experts that were cut, padded or gathered lie on an axis that the view could not follow.
    is_missing = bool(stacked - view.touched(range(len(view.axes))))
    for axis, runs in enumerate(view.axes):
        along = view.touched([axis])
        if along & stacked and along - stacked:
            raise ValueError(
                f"The model merges the stacked axes of {view.name} with others before its product, "
                "so their scales cannot be kept apart. Keep the axis, as in an einsum, or put "
                f"{view.name!r}: () in stacked."
            )
        if along & stacked or (runs is None and is_missing and axis in batch):
            axes.append(axis)
    return axes


def _found_axes(site: Site, before: Sequence[Site]) -> list[int]:
    """A weight's batch axes count experts, and so does the first axis of a stack of matrices."""
    side, view, shape = site.weight_side, site.weight[0], site.shapes[1]
    batch = list(map(int, dot_numbers(site.eqn)[1][side]))
    rest = [axis for axis in range(len(shape)) if axis not in batch and shape[axis] > 1]
    stacked = [axis for axis in batch if shape[axis] > 1]
    latest = next((each for each in reversed(before) if each.weight), None)
    while len(view.touched(rest)) > 2:
        first = min(view.touched(rest))
        axis = next((a for a in rest if view.leaf_axes([a]) == (first,)), None)
        is_summed = axis in site.contracted(side)
        alike = [a for a in rest if (a in site.contracted(side)) == is_summed]
        # Heads are summed over too, so this takes a product with as many experts just before.
        follows = latest is not None and axis is not None and shape[axis] in latest.experts
        if axis is None or len(alike) < 2 or (is_summed and not follows):
            break
        stacked.append(axis)
        rest.remove(axis)
    return stacked


def _as_forward(site: Site, origin: Site, dot: Experts) -> tuple[int, ...]:
    """A gradient has its product's experts: on axes of the same lengths, batch axes first."""
    assert site.stage != FORWARD
    lengths = dict(zip(dot.lhs + dot.rhs, sum(map(shape_of, site.eqn.invars), ()), strict=True))
    batch = [label for label in dot.output if label in dot.lhs and label in dot.rhs]
    # The experts' axis is one of the weight's, which is an operand here or else the result.
    of_weight = (dot.lhs, dot.rhs)[site.weight_side] if site.stage == INPUT_GRAD else dot.output
    stacked: list[int] = []
    for count in origin.experts:
        unused = (label for label in (*batch, *of_weight) if label not in stacked)
        stacked += [label for label in unused if lengths[label] == count][:1]
    return tuple(stacked)
