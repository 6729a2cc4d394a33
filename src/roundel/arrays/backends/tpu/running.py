"""Running a function with its marked work in kernels, on one device or on each shard."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jaxtyping import Array

from roundel.arrays.backends import choice
from roundel.arrays.backends.tpu import graph, regions
from roundel.arrays.backends.tpu.deferred import defer
from roundel.arrays.backends.tpu.graph import Node, Value
from roundel.arrays.backends.tpu.kernel import Kernel
from roundel.arrays.backends.tpu.marks import Mark
from roundel.arrays.backends.tpu.pieces import Grain, Pieces
from roundel.arrays.backends.tpu.regions import Region
from roundel.arrays.sharding import Layouts, outermost

# Below either, a kernel's pieces would be mostly padding, and XLA's copies cost little.
_LEAST_VALUES, _LEAST_OCCUPANCY = 2**14, 1 / 8


def marked(mark: Mark, x: Array) -> Array:
    """The mark's result, recorded for a kernel if one suits it."""
    pieces = Pieces.of(mark.shape, [mark.grain])
    if pieces and math.prod(mark.shape) >= _LEAST_VALUES and pieces.occupancy >= _LEAST_OCCUPANCY:
        return defer(mark, x)[0]
    return mark.plain(x)[0]


def in_kernels(step: Callable[[Any], tuple[Any, Any]], state: Any, layouts: Layouts) -> Any:
    """`step(state)`, which gives a result and the next state."""
    interpret = choice.current() == "interpret"
    with choice.recording():
        traced, shapes = jax.make_jaxpr(step, return_shape=True)(state)
    arrays = jax.tree.leaves(state)
    inputs = [Value(aval, array=x) for aval, x in zip(traced.in_avals, arrays, strict=True)]
    results, effects = graph.opened(traced, inputs)
    next_state = results[len(jax.tree.leaves(shapes[0])) :]
    replaces = dict(zip(next_state, inputs, strict=True)) if len(next_state) == len(inputs) else {}
    runner = _Runner(replaces, dict(layouts), interpret)
    runner.compute([*results, *(x for node in effects for x in node.operands)], effects)
    return jax.tree.unflatten(jax.tree.structure(shapes), [value.array for value in results])


@dataclasses.dataclass(frozen=True)
class _Runner:
    replaces: Mapping[Value, Value]
    specs: Mapping[tuple[int, ...], jax.P]
    interpret: bool

    def compute(self, targets: Sequence[Value], effects: Sequence[Node] = ()) -> None:
        """First the inputs of the last kernels, then those kernels, then what XLA does after."""
        _, roots = _walk_back(targets, lambda value: value.home is not None)
        chosen = _merged(map(Region.behind, roots))
        makers = {place[0]: (region, place) for region in chosen for place in region.computed}
        nodes, wanted = _walk_back(targets, makers.__contains__)
        if chosen:
            self.compute([value for region in chosen for value, _ in region.inputs])
        outputs: dict[int, list[regions.Place]] = {id(region): [] for region in chosen}
        for region, place in (makers[value] for value in wanted if value.array is None):
            outputs[id(region)].append(place)
        for region in chosen:
            if places := outputs[id(region)]:
                self._run(region, places)
        for node in sorted({*nodes, *effects}, key=lambda node: node.order):
            if not node.has_run:
                node.run()

    def _run(self, region: Region, outputs: Sequence[regions.Place]) -> None:
        kernel = region.kernel(outputs, self.replaces, self.interpret)
        operands = [regions.operand(place) for place in region.inputs]
        spec = self.specs.get(region.shape)
        results = _on_shards(kernel, spec, operands) if spec else defer(kernel, *operands)
        for (value, _), array in zip(outputs, results, strict=True):
            value.array = array


def _walk_back(
    targets: Iterable[Value], stops: Callable[[Value], bool]
) -> tuple[list[Node], list[Value]]:
    """The nodes that `targets` still need, and the values at which the walk stopped."""
    nodes: dict[Node, None] = {}  # Sets, in a fixed order.
    ends: dict[Value, None] = {}
    pending = list(targets)[::-1]
    while pending:
        value = pending.pop()
        if value.array is not None or value.node is None:
            continue
        if stops(value):
            ends[value] = None
        elif value.node not in nodes:
            nodes[value.node] = None
            pending += value.node.operands
    return list(nodes), list(ends)


def _merged(candidates: Iterable[Region]) -> list[Region]:
    merged: list[Region] = []
    for region in candidates:
        merged = [earlier for earlier in merged if not region.absorb(earlier)] + [region]
    return merged


def _on_shards(kernel: Kernel, spec: jax.P, operands: Sequence[Array]) -> Sequence[Array]:
    """The kernel on each shard, unless a block straddles two."""
    mesh, shape = jax.sharding.get_abstract_mesh(), kernel.shape
    cuts = [math.prod(mesh.shape[name] for name in jax.tree.leaves(names)) for names in spec]
    local = tuple(length // cut for length, cut in zip(shape, cuts, strict=True))
    for group, size in {side for grain in kernel.grains for side in zip(*grain, strict=True)}:
        cut_axes = [axis for axis in group if cuts[axis] > 1]
        length = math.prod(local[axis] for axis in group)
        if cut_axes and (cut_axes != [outermost(group, shape)] or length % size):
            return kernel.plain(*operands)

    def spec_of(grain: Grain, counts: Sequence[int]) -> jax.P:
        axes = [outermost(group, shape) for group in grain.groups]
        cut = [axis is not None and n > 1 for axis, n in zip(axes, counts, strict=True)]
        return jax.P(*(spec[a] if is_cut else None for a, is_cut in zip(axes, cut, strict=True)))

    inputs = zip(kernel.inputs, operands, strict=True)
    return jax.shard_map(
        lambda *shards: defer(dataclasses.replace(kernel, shape=local), *shards),
        in_specs=tuple(spec_of(slot.grain, x.shape) for slot, x in inputs),
        out_specs=[spec_of(slot.grain, slot.grain.counts(shape)) for slot in kernel.results],
        check_vma=False,
    )(*operands)
