"""The format that is put together from its three parts."""

import dataclasses

from roundel.formats.elements import Element
from roundel.formats.scaled.base import SizedByElement, element_of
from roundel.formats.scalings.protocol import Block, Scaling


@dataclasses.dataclass(frozen=True)
class BlockScaled(SizedByElement):
    """Any element type, in any block, under any `Scaling`. `register_format` gives it a name.

    Args:
      element: a format with no scale, or its name.
      block: a run length, a pair for tiles, "channel" for the whole axis, or None for the tensor.
      scaling: the rule that fits and stores each block's scale.
    """

    element: Element | str
    block: Block
    scaling: Scaling

    def __post_init__(self) -> None:
        self._check_element()
        self._check_block()
        if not isinstance(self.scaling, Scaling):
            raise TypeError(
                "BlockScaled's scaling must be an instance of a subclass of roundel.Scaling, "
                f"not {self.scaling!r}."
            )
        self._check()
        self.scaling.check(element_of(self), self.block)
