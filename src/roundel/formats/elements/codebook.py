"""Elements that are a list of values."""

import dataclasses
import zlib
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from roundel.formats.elements.protocol import Element
from roundel.formats.elements.tables import MOST_BITS, Table, looked_up


@dataclasses.dataclass(frozen=True)
class Codebook(Element):
    """Any 2 to 65,536 different values, rounded to float32. A code is an index into them.

    Values beyond the range saturate. A tie goes to the value that is an even count of steps from
    zero, or from the smallest positive value if there is no zero.

    Args:
      values: the numbers that a code can stand for.

    >>> import roundel as rd
    >>> rd.quantize([0.4, -3.0, 8.0], rd.Scaled(Codebook([-1, -0.25, 0, 0.25, 1]), 64)).tolist()
    [0.0, -2.0, 8.0]
    """

    values: Sequence[float] | ArrayLike

    def __post_init__(self) -> None:
        with np.errstate(over="ignore"):
            values = np.asarray(self.values, np.float32) + np.float32(0)
        if values.ndim != 1 or not 2 <= len(values) <= 2**MOST_BITS:
            raise ValueError(
                f"A Codebook takes a list of 2 to {2**MOST_BITS} numbers, not the shape "
                f"{values.shape}."
            )
        if not np.isfinite(values).all() or len(np.unique(values)) < len(values):
            raise ValueError("A Codebook's values must be finite and differ, in float32.")
        Table.of(values)
        self._set("values", tuple(values.tolist()))

    @property
    def bits(self) -> int:
        return (np.size(self.values) - 1).bit_length()

    def from_codes(self, codes: Array) -> Array:
        return looked_up(self._listed(), codes.astype(jnp.int32))

    def _listed(self) -> np.ndarray:
        values = np.asarray(self.values, np.float32)
        return np.pad(values, (0, 2**self.bits - len(values)), constant_values=np.nan)

    def __str__(self) -> str:
        checksum = zlib.crc32(self._listed().astype("<f4").tobytes())
        return self._registered_name() or f"codebook{self.bits}_{checksum:08x}"
