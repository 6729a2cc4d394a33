"""The two paths through a model: the float one, and the one through finished blocks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from roundel.arrays.qarray import decode
from roundel.learned.block import BlockFunction
from roundel.learned.planning import Survey
from roundel.learned.samples import Samples, map_on_host


class Block(NamedTuple):
    """A part of a model, called as `apply(params, x, *side_inputs)`.

    Blocks that have the same `apply` and shapes share a compilation.
    """

    apply: Callable[..., Any]
    params: Any
    side_inputs: tuple[Any, ...] = ()


@dataclasses.dataclass
class Paths:
    """`enter` gives a block's quantized-path inputs and float outputs; `leave` moves past it."""

    names: Sequence[str]
    block_named: Callable[[str], Block]
    inputs: Any
    batch_size: int

    def _survey(self, name: str, x: Any) -> Survey:
        block = self.block_named(name)
        example = Samples.checked(self.inputs, block.side_inputs).example(self.batch_size)
        try:
            return Survey.of(block.apply, block.params, example._replace(inputs=x))
        except (TypeError, ValueError) as error:
            shapes = jax.tree.map(lambda leaf: list(leaf.shape), x)
            raise ValueError(f"The block {name!r} fails on its input, {shapes}: {error}") from error


class Chain(Paths):
    """Each block's output is the next one's input, so each block is run once on each path."""

    def survey(self) -> dict[str, Survey]:
        surveys, x = {}, Samples(self.inputs).example(self.batch_size).inputs
        for name in self.names:
            surveys[name] = self._survey(name, x)
            x = surveys[name].output
        self._float, self._float_is_past, self._quantized = self.inputs, "", self.inputs
        return surveys

    def enter(self, name: str, block: Block, function: BlockFunction) -> tuple[Any, Any]:
        if self._float_is_past != name:
            self._float = self._through(_in_float(function), block, block.params, self._float, None)
            self._float_is_past = name
        return self._quantized, self._float

    def leave(
        self, name: str, block: Block, function: BlockFunction, params: Any, key: Any
    ) -> None:
        self.enter(name, block, function)
        self._quantized = self._through(function, block, params, self._quantized, key)

    def _through(self, function: BlockFunction, block: Block, params: Any, x: Any, key: Any) -> Any:
        samples = Samples.checked(x, block.side_inputs)
        return outputs(function, function.flatten(params), samples, self.batch_size, key)


@dataclasses.dataclass
class Recomputed(Paths):
    """The model is run from its start, as far as the block in hand."""

    model: Callable[..., Any]
    done: dict[str, tuple[BlockFunction, Any, Any]] = dataclasses.field(default_factory=dict)

    def survey(self) -> dict[str, Survey]:
        surveys: dict[str, Survey] = {}

        def run(name: Any, x: Any) -> Any:
            name = str(name)
            if name in surveys or list(self.names[: len(surveys) + 1]) != [*surveys, name]:
                raise self._out_of_order([*surveys, name])
            surveys[name] = self._survey(name, jax.eval_shape(lambda: x))
            return jax.tree.map(jax.numpy.zeros_like, surveys[name].output)

        example = Samples(self.inputs).example(self.batch_size).inputs
        jax.eval_shape(lambda inputs: self.model(run, inputs), example)
        if len(surveys) < len(self.names):
            raise self._out_of_order(list(surveys))
        self._surveys = surveys
        return surveys

    def enter(self, name: str, block: Block, function: BlockFunction) -> tuple[Any, Any]:
        blocks = {each: self.block_named(each) for each in [*self.done, name]}
        floats = {n: (self._surveys[n].block, b.params, None) for n, b in blocks.items()}
        sides = [block.side_inputs for block in blocks.values()]
        inputs = self._capture({**self.done, name: floats[name]}, sides, 0)
        return inputs, self._capture(floats, sides, 1)

    def leave(
        self, name: str, block: Block, function: BlockFunction, params: Any, key: Any
    ) -> None:
        self.done[name] = (function, params, key)

    def _capture(self, steps: dict[str, Any], sides: list[Any], side: int) -> Any:
        """The input (0) or the output (1) of the last of `steps`. What follows it is dead code."""

        @jax.jit
        def captured(arrays: dict[str, Any], batch: Samples) -> Any:
            seen: list[tuple[Any, Any]] = []

            def run(name: Any, x: Any) -> Any:
                if (name := str(name)) not in steps:
                    return jax.tree.map(jax.numpy.zeros_like, self._surveys[name].output)
                flat, key = arrays[name]
                own = Samples(x, batch.side_inputs[len(seen)])
                seen.append((x, _output(steps[name][0], flat, own, key)))
                return seen[-1][1]

            self.model(run, batch.inputs)
            return seen[-1][side]

        arrays = {n: (f.flatten(params), key) for n, (f, params, key) in steps.items()}
        samples = Samples.checked(self.inputs, sides)
        return map_on_host(functools.partial(captured, arrays), samples, self.batch_size)

    def _out_of_order(self, calls: list[str]) -> ValueError:
        return ValueError(
            f"The model ran {calls}, but the blocks are {list(self.names)}. It must run each "
            "once, in that order."
        )


def outputs(function: BlockFunction, flat: Any, samples: Samples, batch_size: int, key: Any) -> Any:
    """A block's outputs for all samples, on the host."""
    decoded = decode(jax.device_put(flat))
    samples = Samples(samples.inputs, samples.side_inputs)
    return map_on_host(lambda batch: _output(function, decoded, batch, key), samples, batch_size)


@functools.partial(jax.jit, static_argnums=0)
def _output(function: BlockFunction, flat: Any, batch: Samples, key: Array | None) -> Any:
    return function(decode(flat), batch, key)


def _in_float(function: BlockFunction) -> BlockFunction:
    return dataclasses.replace(function, recipes=())
