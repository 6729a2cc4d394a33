"""A list of steps on one array's elements and blocks, as one Pallas call."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend import core
from jaxtyping import Array

from roundel.arrays.backends.tpu import words
from roundel.arrays.backends.tpu.marks import Mark
from roundel.arrays.backends.tpu.pieces import Grain, Pieces


class Slot(NamedTuple):
    """The type of a value in a kernel."""

    grain: Grain
    dtype: np.dtype


class Step(NamedTuple):
    """One value: a mark or a primitive on earlier values, or a constant's bytes."""

    operation: Mark | core.Primitive | bytes
    params: tuple[tuple[str, Any], ...]
    operands: tuple[int, ...]
    slot: Slot


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Values are numbered: first the inputs, which may be broadcast, and then the steps.

    Like leaves give equal kernels, which JAX then traces and lowers once.
    """

    shape: tuple[int, ...]
    inputs: tuple[Slot, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    overwrites: tuple[tuple[int, int], ...]
    """Pairs of an input and the output that may take its buffer."""
    interpret: bool

    @property
    def grains(self) -> set[Grain]:
        return {step.operation.grain for step in self.steps if isinstance(step.operation, Mark)}

    @property
    def results(self) -> list[Slot]:
        return [self.steps[number - len(self.inputs)].slot for number in self.outputs]

    @property
    def _most_alive(self) -> int:
        """The most values with an entry for each element that later steps still need."""
        alive, most = set(self.outputs), 0
        slots = [*self.inputs, *(step.slot for step in self.steps)]
        for number, step in reversed(list(enumerate(self.steps, len(self.inputs)))):
            alive = (alive - {number}) | set(step.operands)
            most = max(most, sum(not slots[n].grain.is_blocks for n in alive))
        return most + 1

    def plain(self, *operands: Array) -> Sequence[Array]:
        varying = {axis for x in operands for axis in jax.typeof(x).manual_axis_type.varying}

        def whole(x: Array, slot: Slot) -> Array:
            # Inside shard_map, the operands of a primitive must all vary over the same axes.
            if missing := varying - jax.typeof(x).manual_axis_type.varying:
                x = lax.pcast(x, tuple(missing), to="varying")
            return jnp.broadcast_to(x, slot.grain.counts(self.shape))

        def run(step: Step, *values: Array) -> Array:
            if isinstance(step.operation, bytes):
                return whole(jnp.asarray(_constant(step)), step.slot)
            if isinstance(step.operation, Mark):
                return dataclasses.replace(step.operation, shape=self.shape).plain(*values)[0]
            if step.operation.name == "pvary":
                return values[0]
            return jax.tree.leaves(step.operation.bind(*values, **dict(step.params)))[0]

        return self._evaluate(run, list(map(whole, operands, self.inputs)))

    def tuned(self, on_tpu: bool, *operands: Array) -> Sequence[Array]:
        pieces = Pieces.of(self.shape, self.grains)
        if pieces is None or not (on_tpu or self.interpret):
            return self.plain(*operands)
        views = [pieces.gathered(x, s.grain) for x, s in zip(operands, self.inputs, strict=True)]
        shapes = [x.shape for x in views] + [pieces.counts(slot.grain) for slot in self.results]
        slots = [*self.inputs, *self.results]
        large = sum(map(functools.partial(_is_large, pieces), slots, shapes))
        # One piece of each large operand is on its way while another is in use.
        if (piece := pieces.piece(2 * large + self._most_alive)) is None:
            return self.plain(*operands)
        ports = [_Port(pieces, piece, *pair) for pair in zip(slots, shapes, strict=True)]
        reads, writes = ports[: len(views)], ports[len(views) :]

        def run(step: Step, *values: Array) -> Array:
            word = words.word(step.slot.dtype)
            if isinstance(step.operation, bytes):
                return jnp.full(_held(pieces, piece, step.slot.grain), _constant(step).astype(word))
            if isinstance(step.operation, Mark):
                return step.operation.on_piece(values[0], pieces).astype(word)
            return words.apply(step.operation, dict(step.params), *values)

        def body(*refs: Any) -> None:
            values = [port.load(ref[...]) for port, ref in zip(reads, refs, strict=False)]
            results = self._evaluate(run, values)
            for port, ref, x in zip(writes, refs[len(reads) :], results, strict=True):
                ref[...] = port.store(x)

        call = pl.pallas_call(
            body,
            out_shape=[port.in_memory for port in writes],
            grid=(pieces.view[0], *map(pl.cdiv, pieces.view[1:], piece)),
            in_specs=[port.spec for port in reads],
            out_specs=[port.spec for port in writes],
            input_output_aliases={
                i: o for i, o in self.overwrites if reads[i].in_memory == writes[o].in_memory
            },
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel",) * 3,
                # So that an activation function before a quantizer needs no pass of its own.
                allow_input_fusion=[port.is_large and not self.overwrites for port in reads],
            ),
            interpret=self.interpret,
            name="roundel",
        )
        results = call(*(port.send(x) for port, x in zip(reads, views, strict=True)))
        return [port.receive(x) for port, x in zip(writes, results, strict=True)]

    def _evaluate(self, run: Callable[..., Array], values: list[Array]) -> list[Array]:
        for step in self.steps:
            values.append(run(step, *(values[number] for number in step.operands)))
        return [values[number] for number in self.outputs]


@dataclasses.dataclass(frozen=True)
class _Port:
    """How one operand of `shape` (stack, rows, columns) enters or leaves a kernel.

    A large one is read where it lies. A small one's share of a piece would not fill a tile, so XLA
    first gives each piece a matrix of its own, in words, and turned as the kernel holds it.
    """

    pieces: Pieces
    piece: tuple[int, int]
    slot: Slot
    shape: tuple[int, ...]

    @property
    def is_large(self) -> bool:
        return _is_large(self.pieces, self.slot, self.shape)

    @property
    def _turned(self) -> bool:
        return _is_turned(self.pieces, self.slot.grain)

    @property
    def _share(self) -> list[int]:
        share = _entries(self.pieces, self.piece, self.slot.grain)
        lengths = zip(share, self.shape[1:], strict=True)
        return share if self.is_large else [n if length > 1 else 1 for n, length in lengths]

    @property
    def _grid(self) -> list[int]:
        return [self.shape[0], *map(pl.cdiv, self.shape[1:], self._share)]

    @property
    def _small_dtype(self) -> np.dtype:
        return words.word(np.int32 if self.slot.dtype == bool else self.slot.dtype)

    @property
    def in_memory(self) -> jax.ShapeDtypeStruct:
        if self.is_large:
            return _array_type(self.shape, words.in_memory(self.slot.dtype))
        share = self._share[::-1] if self._turned else self._share
        return _array_type((*self._grid, *share), self._small_dtype)

    @property
    def spec(self) -> pl.BlockSpec:
        def index(*place: Any) -> tuple[Any, ...]:
            own = (i if n > 1 else 0 for i, n in zip(place, self._grid, strict=True))
            return (*own,) if self.is_large else (*own, 0, 0)

        if self.is_large:
            return pl.BlockSpec((None, *self._share), index)
        return pl.BlockSpec((None, None, None, *self.in_memory.shape[3:]), index)

    def send(self, x: Array) -> Array:
        if self.is_large:
            return words.recast(x, self.in_memory.dtype)
        (stack, down, across), (rows, columns) = self._grid, self._share
        padding = [(0, 0), (0, down * rows - x.shape[1]), (0, across * columns - x.shape[2])]
        x = jnp.pad(x.astype(self._small_dtype), padding)
        x = x.reshape(stack, down, rows, across, columns)
        return x.transpose((0, 1, 3, 4, 2) if self._turned else (0, 1, 3, 2, 4))

    def load(self, x: Array) -> Array:
        if self.is_large:
            x = words.load(x, self.slot.dtype)
            x = x.T if self._turned else x
        x = jnp.broadcast_to(x, _held(self.pieces, self.piece, self.slot.grain))
        return x != 0 if self.slot.dtype == bool else x

    def store(self, x: Array) -> Array:
        x = x.astype(jnp.int32) if x.dtype == bool else x
        if self.is_large:
            return words.store(x.T if self._turned else x, self.slot.dtype)
        return x[: self.in_memory.shape[3], : self.in_memory.shape[4]]

    def receive(self, x: Array) -> Array:
        if self.is_large:
            x = words.recast(x, self.slot.dtype)
        else:
            (stack, down, _), (rows, _) = self._grid, self._share
            x = x.transpose((0, 1, 4, 2, 3) if self._turned else (0, 1, 3, 2, 4))
            x = x.reshape(stack, down * rows, -1)[:, : self.shape[1], : self.shape[2]]
        return self.pieces.scattered(x.astype(self.slot.dtype), self.slot.grain)


def _array_type(shape: tuple[int, ...], dtype: np.dtype) -> jax.ShapeDtypeStruct:
    # Inside shard_map, Pallas insists on being told of the mesh axes.
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.sharding.ManualAxisType())


def _constant(step: Step) -> np.ndarray:
    assert isinstance(step.operation, bytes)
    return np.frombuffer(step.operation, step.slot.dtype).reshape(())


def _is_large(pieces: Pieces, slot: Slot, shape: tuple[int, ...]) -> bool:
    return not slot.grain.is_blocks and shape[1:] == pieces.counts(slot.grain)[1:]


def _is_turned(pieces: Pieces, grain: Grain) -> bool:
    """Whether the kernel holds values of this grain transposed."""
    return pieces.entry(grain)[1] > 1 if grain.is_blocks else pieces.is_flipped


def _entries(pieces: Pieces, piece: tuple[int, int], grain: Grain) -> list[int]:
    return [length // size for length, size in zip(piece, pieces.entry(grain), strict=True)]


def _held(pieces: Pieces, piece: tuple[int, int], grain: Grain) -> list[int]:
    """The shape of a value of this grain in the kernel."""
    return _entries(pieces, piece, grain)[:: -1 if _is_turned(pieces, grain) else 1]
