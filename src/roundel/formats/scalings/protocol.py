"""What a scaling provides, and what it is given to work with."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.formats.base import NotProvidedError
from roundel.formats.elements import Element

Block: TypeAlias = int | tuple[int, int] | Literal["channel"] | None
"""Runs along an axis, tiles of two axes, the whole of an axis, or the whole tensor."""
RoundTo: TypeAlias = Callable[[Array, Element], Array]
"""Rounds values to an element type, with the caller's rounding."""


class Scales(NamedTuple):
    """A scaled array's scales, as they are stored.

    Args:
      block: one entry a block, of any dtype: a float, a code, or a word or a row of several fields.
      zero_point: for each block, the element that stands for zero, on a grid of even steps.
      tensor: a float32 scalar that multiplies every block's scale.
    """

    block: Array
    zero_point: Array | None = None
    tensor: Array | None = None


class Blocks(Protocol):
    """The blocks of one array. These are the only steps of a scaling that are not elementwise.

    Each back end has its own way to do them. A reduction gives one entry a block, and takes a
    short block at an edge for what it holds.
    """

    @property
    def size(self) -> int:
        """The most elements that a block has."""

    def amax(self, x: Array) -> Array:
        """The largest magnitude, or NaN."""

    def extreme(self, x: Array) -> Array:
        """The value of largest magnitude, the positive one in a tie."""

    def range(self, x: Array) -> tuple[Array, Array]:
        """How far the block goes above zero, and how far below."""

    def sum(self, x: Array) -> Array:
        """The sum. Of floats, its last bits can depend on the back end and the sharding."""

    def mean(self, x: Array) -> Array:
        """The sum over the number of elements. It is finite even where that sum is not."""

    def tensor_amax(self, amax: Array) -> Array:
        """The largest finite entry of `amax`. Learned rounding holds it still as it tunes."""

    def spread(self, per_block: Array) -> Array:
        """Give every element its block's entry."""

    def places(self) -> Array:
        """For blocks that are runs: each element's index in its run, as int32."""

    def nested(self, length: int) -> tuple["Blocks", "Blocks"]:
        """Cut runs in shorter ones. Gives those, and the present blocks over their entries."""

    def stacked(self, x: Array) -> Array:
        """Each block's elements along a new first axis. A short block is padded with zeros."""

    def unstacked(self, stacked: Array) -> Array:
        """The inverse of `stacked`."""

    def divide(self, numerator: Array, denominator: Array | float) -> Array:
        """A correctly rounded quotient, which `/` is not under jit. 0 over anything is 0."""


class Scaling(abc.ABC):
    """The base of a rule for blocks' scales. A subclass is hashable, as a frozen dataclass is.

    A value is (element - zero point) * `values` * `within` * the tensor's scale + `offsets`. A
    subclass needs `fit`; `values`, unless it stores plain floats; and `store`, if its scales are to
    be tuned.

    >>> import dataclasses, roundel as rd
    >>> @dataclasses.dataclass(frozen=True)
    ... class TwiceTheMean(Scaling):
    ...     def fit(self, x, element, blocks):
    ...         return Scales(2 * blocks.mean(abs(x)) / element.max)
    >>> rd.quantize([1.0, 1.0, 7.0], rd.BlockScaled("fp4_e2m1", 32, TwiceTheMean())).tolist()
    [1.0, 1.0, 6.0]
    """

    is_power_of_two = False
    """Whether every scale is one, so that scaling keeps a value's significant bits."""
    is_fine = False
    """Whether a stored scale can move by a percent, so that whole-model tuning may move it."""
    fits_range = False
    """Whether `fit` reads only each block's lowest and highest value, which is cheaper to tune."""
    fit_searches = False
    """Whether `fit` is too slow for each step of tuning, which then multiplies its first result."""

    @property
    def entry_shape(self) -> tuple[int, ...]:
        """The shape of one block's entry in `Scales.block`."""
        return ()

    @property
    def has_offset(self) -> bool:
        """Whether there are `offsets`. Such a scaling has no zero point."""
        return False

    @property
    def has_nan(self) -> bool:
        """Whether `fit` gives a block that is not finite a scale whose value is NaN."""
        return False

    @property
    def has_zero_point(self) -> bool:
        """Whether `fit` gives one, so that a scale follows the block's range and not its amax."""
        return False

    @abc.abstractmethod
    def fit(self, x: Array, element: Element, blocks: Blocks) -> Scales:
        """The scales of a float32 array."""

    def values(self, stored: Array) -> Array:
        """The float32 scale that each entry of `Scales.block` stands for."""
        if not jnp.issubdtype(stored.dtype, jnp.floating):
            raise NotProvidedError(self, "values", f"reading scales stored as {stored.dtype}")
        return stored.astype(jnp.float32)

    def store(self, scale: Array) -> Array:
        """The entry of `Scales.block` whose value is nearest to each float32 scale."""
        use = "tuning scales, unless by RoundingConfig(scales=None),"
        raise NotProvidedError(self, "store", use)

    def within(self, stored: Array, blocks: Blocks) -> Array | None:
        """Where parts of a block have scales of their own: each element's further factor."""
        return None

    def offsets(self, stored: Array, blocks: Blocks) -> Array | None:
        """What is added to each element once it is scaled. It need not be whole steps."""
        return None

    def check(self, element: Element, block: Block) -> None:  # noqa: B027 (optional)
        """Raise a ValueError for an element or a block that this scaling cannot serve."""

    def into(self, x: Array, scales: Scales, blocks: Blocks) -> Array:
        """x, less any offset, over its scale."""
        if (offsets := self.offsets(scales.block, blocks)) is not None:
            x = x - offsets
        return blocks.divide(x, self._of_elements(scales, blocks))

    def roughly_into(self, x: Array, scales: Scales, blocks: Blocks) -> Array:
        """`into` as the hardware does it. Stochastic rounding uses `into`, to stay unbiased."""
        return self.into(x, scales, blocks)

    def out_of(self, elements: Array, scales: Scales, blocks: Blocks) -> Array:
        """Elements times their scales, plus any offsets."""
        scaled = elements * self._of_elements(scales, blocks)
        offsets = self.offsets(scales.block, blocks)
        return scaled if offsets is None else scaled + offsets

    def multiplied(self, stored: Array, factor: Array) -> Array:
        """Each entry of `Scales.block`, for values that are about `factor` times as large."""
        return self.store(self.values(stored) * factor)

    def offsets_multiplied(self, stored: Array, factor: Array) -> Array:
        """`multiplied` for the offsets alone."""
        raise NotProvidedError(self, "offsets_multiplied", "tuning offsets")

    def search(
        self, x: Array, element: Element, blocks: Blocks, cost: Array | float, luck: Array | float
    ) -> Scales | None:
        """The scales with the least sum of `cost` times `search.expected_errors`, for the solver.

        With None, the solver tries `fit` on each of the `candidates`.
        """
        return None

    def candidates(self) -> Sequence[float]:
        """The factors on a block's range that a search for the best scale tries."""
        return (0.5, 2.0) if self.is_power_of_two else tuple(np.linspace(0.3, 1.5, 41))

    def fit_state(
        self, x: Array, element: Element, blocks: Blocks, round_to: RoundTo
    ) -> tuple[Scales, Scales | None]:
        """`fit` for an optimizer's buffer, which stalls if each step clips its growth away.

        Gives the scales to store and, if they were rounded by `round_to`, those from before.
        """
        return self.fit(x, element, blocks), None

    def factors_out(self, element: Element, block: Block) -> bool:
        """Whether values are bfloat16 numbers times one scale for the tensor or each channel."""
        return False

    def largest(self, element: Element) -> float:
        """A bound on the magnitude of any value."""
        return math.inf

    def _of_elements(self, scales: Scales, blocks: Blocks) -> Array:
        scale = blocks.spread(block_scales(self, scales))
        within = self.within(scales.block, blocks)
        return scale if within is None else scale * within


def block_scales(scaling: Scaling, scales: Scales) -> Array:
    """Each block's scale in float32, with the tensor's."""
    values = scaling.values(scales.block)
    return values if scales.tensor is None else values * scales.tensor


def is_narrow(element: Element) -> bool:
    """Whether bfloat16 holds the elements, and sums of their products stay well within float32."""
    if element.bits > 8 or not element.exact_in_bfloat16:
        return False
    return element.smallest >= 2.0**-32 and element.max <= 2.0**32
