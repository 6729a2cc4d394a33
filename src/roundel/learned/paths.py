"""A model as a row of blocks, and the two paths through it: the float one and the quantized one."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from roundel.arrays.qarray import decode
from roundel.learned.block import BlockFunction, Flat
from roundel.learned.config import RoundingConfig
from roundel.learned.fit import Fit
from roundel.learned.heads import NO_HEAD, Head, Objective
from roundel.learned.layers import Layer
from roundel.learned.planning import Survey, plan
from roundel.learned.samples import Samples, mask_tree
from roundel.learned.streams import Stream


class Block(NamedTuple):
    """A part of a model, called as `apply(params, x, *side_inputs)`.

    Blocks that have the same `apply` and shapes share a compilation.

    Attributes:
      apply: a pure function.
      params: any pytree.
      side_inputs: further arguments. An array has the samples on axis 0, or else one entry there.
    """

    apply: Callable[..., Any]
    params: Any
    side_inputs: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True)
class Model:
    """A planned model. It holds no parameters: a block is loaded each time that it is asked for."""

    fits: dict[str, Fit]
    block_named: Callable[[str], Block]
    config: RoundingConfig
    head: Callable[[], Head] | None = None
    head_layers: tuple[Layer, ...] = ()
    """Those that a backward pass is to measure."""
    head_batch_size: int | None = None
    """For a head whose outputs are too large for a whole batch."""

    @classmethod
    def planned(
        cls,
        blocks: Mapping[str, Block] | Sequence[Block],
        samples: Samples,
        batch_size: int,
        format_or_rules: Any,
        recipe: Any,
        config: RoundingConfig,
        head: Head | None = None,
        route: Callable[..., Any] | None = None,
    ) -> tuple["Model", dict[str, Survey]]:
        """Check the arguments of `learn_blocks`, and trace each block. `route` is its `model`."""
        keys = {str(k): k for k in (blocks if isinstance(blocks, Mapping) else range(len(blocks)))}
        if not keys:
            raise ValueError("blocks must hold one at least.")

        def block_named(name: str) -> Block:
            return Block(*blocks[keys[name]])  # type: ignore[index]

        surveys = surveyed(list(keys), block_named, samples, batch_size, route)
        for survey in surveys.values():
            mask_tree(samples.mask, survey.output)
        if head is not None:
            _check_head(head, samples, batch_size, [*surveys.values()][-1].output)
        fits = plan({f"{name}/": x for name, x in surveys.items()}, format_or_rules, recipe, config)
        by_name = {name: fits[f"{name}/"] for name in surveys}
        return cls(by_name, block_named, config, head and (lambda: head)), surveys

    @property
    def has_head(self) -> bool:
        return self.head is not None

    @property
    def precision(self) -> str:
        return next(iter(self.fits.values())).precision

    def loaded(self, name: str) -> tuple[Flat, tuple[Any, ...]]:
        """A block's parameters, on the device, and its side inputs."""
        block = self.block_named(name)
        return jax.device_put(self.fits[name].block.flatten(block.params)), block.side_inputs

    def loaded_head(self) -> tuple[Objective, Flat, tuple[Any, ...]]:
        head = NO_HEAD if self.head is None else self.head()
        spreads = next(iter(self.fits.values())).block.spreads
        function = dataclasses.replace(BlockFunction.of(head.apply, head.params), spreads=spreads)
        objective = Objective(function, None if head.gives == "logits" else self.config.losses())
        return objective, decode(jax.device_put(function.flatten(head.params))), head.side_inputs


def surveyed(
    names: list[str],
    block_named: Callable[[str], Block],
    samples: Samples,
    batch_size: int,
    route: Callable[..., Any] | None = None,
) -> dict[str, Survey]:
    """Each block, traced on one batch of the inputs that it will get."""
    surveys: dict[str, Survey] = {}

    def out_of_order(calls: list[str]) -> ValueError:
        return ValueError(
            f"The model ran {calls}, but the blocks are {names}. It must run each once, in that "
            "order."
        )

    def run(name: Any, x: PyTree) -> PyTree:
        name = str(name)
        if name in surveys or names[: len(surveys) + 1] != [*surveys, name]:
            raise out_of_order([*surveys, name])
        x = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), x)
        surveys[name] = _survey(f"block {name!r}", block_named(name), samples, batch_size, x)
        output = surveys[name].output
        return output if route is None else jax.tree.map(jnp.zeros_like, output)

    example = samples.example(batch_size).inputs
    if route is None:
        functools.reduce(lambda x, name: run(name, x), names, example)
    else:
        jax.eval_shape(lambda inputs: route(run, inputs), example)
    if len(surveys) < len(names):
        raise out_of_order(list(surveys))
    return surveys


class Paths(Protocol):
    def enter(self, name: str) -> tuple[Stream, PyTree]:
        """A block's inputs on the quantized path, and its outputs on the float one."""

    def leave(self, name: str, changed: Flat, key: Array) -> None:
        """Move past the block, whose quantized form has these new leaves."""


@dataclasses.dataclass
class Chain:
    """Each block's output is the next one's input, so each block is run once on each path."""

    model: Model
    exact: Stream
    quantized: Stream
    precision: str | None = None
    _entered: str | None = None

    def enter(self, name: str) -> tuple[Stream, PyTree]:
        if self._entered != name:
            function, (params, side_inputs) = self.model.fits[name].block, self.model.loaded(name)
            self.exact.advance(function.in_float, params, side_inputs, None, self.precision)
            self._entered = name
        return self.quantized, self.exact.x

    def leave(self, name: str, changed: Flat, key: Array) -> None:
        self.enter(name)
        function, (params, side_inputs) = self.model.fits[name].block, self.model.loaded(name)
        self.quantized.advance(function, params | changed, side_inputs, key, self.precision)


@dataclasses.dataclass
class Recomputed:
    """The model is run from its start, as far as the block in hand."""

    model: Model
    start: Stream
    route: Callable[..., Any]
    outputs: dict[str, PyTree]
    """The shapes of each block's."""
    done: dict[str, tuple[Flat, Array]] = dataclasses.field(default_factory=dict)

    def enter(self, name: str) -> tuple[Stream, PyTree]:
        loaded = {each: self.model.loaded(each) for each in [*self.done, name]}
        exact = {each: (params, None) for each, (params, _) in loaded.items()}
        quantized = {n: (loaded[n][0] | changed, key) for n, (changed, key) in self.done.items()}
        side_inputs = [own for _, own in loaded.values()]
        inputs = self._capture(exact | quantized, side_inputs, takes_output=False)
        stream = dataclasses.replace(self.start, x=inputs)
        return stream, self._capture(exact, side_inputs, takes_output=True)

    def leave(self, name: str, changed: Flat, key: Array) -> None:
        self.done[name] = changed, key

    def _capture(self, steps: dict[str, Any], side_inputs: list[Any], takes_output: bool) -> PyTree:
        """The input or the output of the last of `steps`. What follows it is dead code."""

        @jax.jit
        def captured(steps: dict[str, Any], batch: Samples) -> PyTree:
            seen: list[tuple[PyTree, PyTree]] = []

            def run(name: Any, x: PyTree) -> PyTree:
                if (name := str(name)) not in steps:
                    return jax.tree.map(jnp.zeros_like, self.outputs[name])
                function, (params, key) = self.model.fits[name].block, steps[name]
                function = function.in_float if key is None else function
                own = Samples(x, batch.side_inputs[len(seen)])
                seen.append((x, function.output(params, own, key, None)))
                return seen[-1][1]

            self.route(run, batch.inputs)
            return seen[-1][takes_output]

        return self.start.map(functools.partial(captured, steps), side_inputs, is_masked=False)


class Given(NamedTuple):
    """The path through one block whose targets are known."""

    stream: Stream
    targets: PyTree

    def enter(self, name: str) -> tuple[Stream, PyTree]:
        return self.stream, self.targets

    def leave(self, name: str, changed: Flat, key: Array) -> None:
        pass


def _survey(what: str, part: Block | Head, samples: Samples, size: int, x: PyTree) -> Survey:
    example = Samples.checked(samples.inputs, part.side_inputs).example(size)
    try:
        return Survey.of(part.apply, part.params, example._replace(inputs=x))
    except (TypeError, ValueError) as error:
        shapes = jax.tree.map(lambda leaf: list(leaf.shape), x)
        raise ValueError(f"The {what} fails on its input, {shapes}: {error}") from error


def _check_head(head: Head, samples: Samples, size: int, x: PyTree) -> None:
    if not isinstance(head, Head):
        raise TypeError(f"head must be a roundel.Head, not a {type(head).__name__}.")
    if head.gives not in ("logits", "features"):
        raise ValueError(f'A head gives "logits" or "features", not {head.gives!r}.')
    output = _survey("head", head, samples, size, x).output
    is_logits = len(getattr(output, "shape", ())) >= 2 and output.shape[-1] >= 2
    if head.gives == "logits" and not is_logits:
        raise ValueError(
            "Logits are one array, with the samples first and two classes or more last, but the "
            f'head gives {jax.tree.map(jnp.shape, output)}. For others, say gives="features".'
        )
