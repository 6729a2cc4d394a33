"""What a product is handed beside its operands: its quantizers' state, and a probe.

A backward pass has no results but gradients. So whatever it learns leaves as the slot's cotangent.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

if TYPE_CHECKING:
    from roundel.ops.stateful import Memory


class Watcher(Protocol):
    """Sums up what passes through a product, as vectors of one length. It is hashable."""

    def operand(self, x: Array, rounded: Array | None, saturated: Array | None) -> Array:
        """`x` is what the quantizer got, after any rotation. None stands for one left in float."""

    def result(self, result: Array, overflowed: Array | None) -> Array:
        """`result` has its own dtype. With an accumulator, `overflowed` is a share of its sums."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slot:
    """One product's state and probe."""

    memories: "dict[str, Memory]" = dataclasses.field(default_factory=dict)
    """Under each use's `memory_name`. It may hold those of the site's other recipes too."""
    probe: Float[Array, "3 3 n"] | None = None
    """A place for the watcher's vectors: for each pass, those of the left operand, the right one
    and the result. The forward pass's come back as a note beside the result, and the others as the
    probe's cotangent. A copy that is reused has zeros."""
    watcher: Watcher | None = dataclasses.field(default=None, metadata={"static": True})

    def filled(self, rows: Mapping[int, Sequence[Array | None]]) -> Array | None:
        """An array like the probe, with these passes' vectors and zeros elsewhere."""
        if self.watcher is None or self.probe is None:
            return None
        zero = jnp.zeros_like(self.probe[0, 0])
        table = [rows.get(stage, [None] * 3) for stage in range(3)]
        return jnp.array([[zero if vector is None else vector for vector in row] for row in table])
