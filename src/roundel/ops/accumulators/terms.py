"""An operation's pass as a stack of matrix products, read a few terms at a time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array

from roundel.arrays.blocking import Blocking


class Terms(NamedTuple):
    """The sums Σₖ left[k, b, m] · right[k, b, n], in the order of k."""

    lengths: tuple[int, ...]
    """k counts through axes of these lengths, the last one fastest."""
    axes: tuple[tuple[int, ...], tuple[int, ...]]
    """For each operand, its own axis for each of those."""
    arrange: Callable[[int, Array], Array]
    """arrange(side, x) lays an operand out for `take`, once, outside the loop."""
    take: Callable[[int, Array, Array], tuple[Array, Array | bool]]
    """take(side, x, k) gives x's factors as [len(k), b, m or n], and whether each term exists.
    Where one does not, as in a convolution's padding, it gives the nearest that does."""
    finish: Callable[[Array], Array]
    """From [b, m, n] to the result's own layout."""
    sliding: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    """For each operand, the axes along which the terms start elsewhere for each sum."""

    @property
    def length(self) -> int:
        return math.prod(self.lengths)

    def run(self, side: int, blocking: Blocking) -> int:
        """An r such that each r terms, counted from the first, lie in one block. 0 if all do."""
        cut = zip(blocking.groups, blocking.sizes, blocking.view, strict=True)
        runs = [
            self._run(side, [a for a in group if blocking.shape[a] > 1], size, blocking.shape)
            for group, size, whole in cut
            if size < whole
        ]
        return math.gcd(*(run for run in runs if run < self.length))

    def _run(self, side: int, group: list[int], size: int, shape: Sequence[int]) -> int:
        """For one side of the blocks: `size` entries of the axes in `group`, read as one."""
        lengths = {a: n for a, n in zip(self.axes[side], self.lengths, strict=True) if n > 1}
        outer, inner = list(lengths), 1
        while outer and outer[-1] not in group:
            inner *= lengths[outer.pop()]
        # The stretch over which the sum walks through the group in the group's own order.
        stretch, is_whole = 1, True
        while is_whole and outer and outer[-1:] == group[-1:]:
            if (axis := outer[-1]) in self.sliding[side]:
                break
            stretch, is_whole = stretch * lengths[axis], lengths[axis] == shape[axis]
            outer, group = outer[:-1], group[:-1]
        starts_once = is_whole and not outer and not group
        return inner * (size if starts_once else math.gcd(size, stretch))


@runtime_checkable
class Summable(Protocol):
    """A `Bilinear` that can take an accumulator."""

    def terms(self, stage: int, left: Sequence[int], right: Sequence[int]) -> Terms:
        """For a pass's operands of these shapes."""

    def compute(self, stage: int, left: Array, right: Array) -> Array: ...

    def onto_result(self, stage: int, side: int, scale: Array) -> Array | None: ...
