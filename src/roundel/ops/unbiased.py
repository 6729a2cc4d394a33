"""Quantizers for gradients, whose mean over the noise is the value itself."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import grid
from roundel.arrays.blocking import Axis, Blocking
from roundel.arrays.quantize import Quantizer
from roundel.arrays.scales import fit_scales
from roundel.formats.names import FormatLike
from roundel.formats.scaled import ScaledFormat
from roundel.rounding import Rounding, stochastic


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Headroom(Quantizer):
    """Keeps the format's scales s, but rounds `factor`·x: the value is s·round(factor·x/s)/factor.

    Under MXFP4's floor rule x/s reaches 8, and what clips at 6 is biased. Three quarters of it
    never clips (Tseng, Yu and Park, arXiv 2502.20586).

    >>> import jax
    >>> Headroom("mxfp4")(jnp.array([7.9, 4.0]), jax.random.key(0)).tolist()
    [8.0, 4.0]
    """

    factor: float

    def __init__(
        self,
        format: FormatLike,
        rounding: Rounding = stochastic,
        *,
        factor: float = 0.75,
        axis: Axis = -1,
    ) -> None:
        super().__init__(format, rounding, axis=axis)
        if not isinstance(self.format, ScaledFormat):
            raise ValueError(f"Headroom needs a format with scales, not {self.format}.")
        if not 0 < factor <= 1:
            raise ValueError(f"factor must be above 0 and at most 1, not {factor!r}.")
        vars(self).update(factor=float(factor))

    def snap(self, x: Array, key: Array | None, state: object = None) -> tuple[grid.Snapped, Array]:
        assert isinstance(self.format, ScaledFormat)
        x = lax.stop_gradient(x).astype(jnp.float32)
        scales = fit_scales(self.format, x, Blocking.of(self.format, x.shape, self.axis))
        snapped = grid.snap(x * self.factor, self.format, self.rounding, key, self.axis, scales)
        return snapped, jnp.full([1] * x.ndim, 1 / self.factor, jnp.float32)
