"""A module and its samples as the blocks, the head and the rules that `learn_blocks` takes."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from roundel.arrays.quantize import Quantizer
from roundel.learned.paths import Block
from roundel.rules import Pattern
from torch_bridge.quantized.cutting import Arrays, Function, Segment, cut

OfOneSample = Callable[[Mapping[str, jax.Array], Arrays], Arrays]


class Chain:
    """A block's parameters are a list, since equal blocks then share their compiled code.

    Args:
      model: gives the outputs of one sample, from inputs that have a batch axis of one.
      params: its parameters, on the host.
      inputs: its inputs, with the samples on axis 0.
      mask: [samples, length], false at padding.
      quantizers: the format and the axis of each weight.

    Attributes:
      blocks: the segments that have weights. The model's inputs are their side inputs.
      start: the first block's input, which only tells how many samples there are.
      mask: for `learn_blocks`. It keeps every sample, but given any mask, the statistics leave out
        the positions that no gradient reaches.
      head: the segment after them, which gives the outputs as one array, with zeros for padding.
      names: for each block, the names of its parameters.
      rules: `quantizers`, for the paths that the parameters have in `blocks`.
    """

    def __init__(
        self,
        model: OfOneSample,
        params: Mapping[str, np.ndarray],
        inputs: Sequence[np.ndarray],
        mask: np.ndarray | None,
        quantizers: Mapping[str, Quantizer],
    ) -> None:
        shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in params.items()}
        sample = [jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype) for x in inputs]
        segments, constants = cut(model, shapes, sample, quantizers)
        readers = collections.Counter(name for segment in segments for name in segment.params)
        values = {**constants, **params}

        def block_of(segment: Segment, is_head: bool) -> tuple[list[str], Block]:
            # What several blocks read, no one of them may tune.
            own = [
                n for n in segment.params if n in quantizers or (n in params and readers[n] == 1)
            ]
            is_own = tuple(name in own for name in segment.params)
            apply = _Batched(segment.function, is_own, segment is segments[0], is_head)
            fixed = [np.asarray(values[name])[None] for name in segment.params if name not in own]
            sides = (fixed, [inputs[position] for position in segment.inputs], mask)
            return own, Block(apply, [params[name] for name in own], sides)

        made = [block_of(segment, is_head=False) for segment in segments[:-1]]
        self.names, self.blocks = [own for own, _ in made], [block for _, block in made]
        self.start = [np.zeros((len(inputs[0]), 1), np.float32)]
        self.mask = None if mask is None else np.ones(len(mask), bool)
        self.head = block_of(segments[-1], is_head=True)[1]
        self.rules: list[tuple[Pattern, Quantizer | None]] = [
            (re.compile(f"^{number}/{place}$"), quantizers[name])
            for number, names in enumerate(self.names)
            for place, name in enumerate(names)
            if name in quantizers
        ]
        self.rules.append(("*", None))

    def with_names(self, message: str, block: int) -> str:
        """A message from the work on `block`, with parameters' names in place of their paths."""

        def name(path: re.Match[str]) -> str:
            return repr(self.names[int(path[1] or block)][int(path[2])])

        return re.sub(r"(?<!block )'(?:(\d+)/)?(\d+)'", name, message)


@dataclasses.dataclass(frozen=True)
class _Batched:
    """A segment, for any number of samples."""

    function: Function
    is_own: tuple[bool, ...]
    """For each of the segment's parameters, whether it is the block's, or is a side input."""
    is_first: bool
    is_head: bool

    def __call__(
        self, params: Arrays, x: Arrays, fixed: Arrays, inputs: Arrays, mask: jax.Array | None
    ) -> jax.Array | list[jax.Array]:
        own, others = iter(params), iter(fixed)
        values = [next(own) if is_own else next(others)[0] for is_own in self.is_own]

        def of_sample(x: Arrays, inputs: Arrays) -> list[jax.Array]:
            return self.function(values, [] if self.is_first else x, [i[None] for i in inputs])

        outputs = jax.vmap(of_sample)(x, inputs)
        if not self.is_head:
            # Padding keeps its values, but no gradient reaches it, so it enters no statistic.
            return [_unpadded(y, lax.stop_gradient(y), mask) for y in outputs]
        outputs = [_unpadded(y, jnp.zeros_like(y), mask)[:, 0] for y in outputs]
        if len(outputs) == 1 and outputs[0].ndim > 1:
            return outputs[0]
        return jnp.concatenate([y.reshape(len(y), -1) for y in outputs], axis=1)


def _unpadded(y: jax.Array, padding: jax.Array, mask: jax.Array | None) -> jax.Array:
    """`y` with `padding` where the mask is false, if a sample's is [length, ..., features].

    The sample's own batch axis of one may come before its length or after it.
    """
    axis = next((axis for axis in range(1, y.ndim - 1) if y.shape[axis] > 1), None)
    if mask is None or axis is None or y.shape[axis] != mask.shape[1]:
        return y
    others = [other for other in range(1, y.ndim) if other != axis]
    return jnp.where(jnp.expand_dims(mask, others), y, padding)
