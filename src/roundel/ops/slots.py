"""What a product is handed beside its operands: its quantizers' state, and a probe.

A backward pass has no results but gradients. So whatever it learns leaves as the slot's cotangent.
"""

import dataclasses
from typing import TYPE_CHECKING, Protocol

import jax
from jaxtyping import Array, Float

if TYPE_CHECKING:
    from roundel.ops.operands import Copy
    from roundel.ops.passes import Pass
    from roundel.ops.product import Bilinear
    from roundel.ops.stateful import Memory


class Watcher(Protocol):
    """Sums up what passes through a product, as vectors of one length. It is hashable."""

    def operand(self, x: Array, rounded: Array | None, saturated: Array | None) -> Array:
        """`x` is what the quantizer got, after any rotation. None stands for one left in float."""

    def result(
        self,
        operation: "Bilinear",
        stage: int,
        spec: "Pass",
        operands: "tuple[Copy, Copy]",
        result: Array,
        key: Array | None,
    ) -> Array:
        """`result` is in float32, and `key` is the one that its sums had."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slot:
    """One product's state and probe."""

    memories: "dict[str, Memory]" = dataclasses.field(default_factory=dict)
    """Under each use's `memory_name`. It may hold those of the site's other recipes too."""
    probe: Float[Array, "3 3 n"] | None = None
    """Its cotangent holds the watcher's vectors: for each pass, those of the left operand, the
    right one and the result. A copy that is reused has zeros."""
    watcher: Watcher | None = dataclasses.field(default=None, metadata={"static": True})
