"""Quantizers for gradients, whose mean over the noise is the value itself."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import grid
from roundel.arrays.blocking import Axis, Blocking
from roundel.arrays.blocks import ArrayBlocks
from roundel.arrays.quantize import Quantizer
from roundel.arrays.scales import Units, fit_scales
from roundel.formats.base import is_integer
from roundel.formats.names import FormatLike, as_format
from roundel.formats.scaled import BFP, NVFP4, ScaledFormat
from roundel.rounding import Rounding, stochastic

_BLOCK, _E4M3 = 16, as_format("fp8_e4m3")


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Headroom(Quantizer):
    """Keeps the format's scales s, but rounds `factor`·x: the value is s·round(factor·x/s)/factor.

    Under MXFP4's floor rule x/s reaches 8, and what clips at 6 is biased. Three quarters of it
    never clips.

    Args:
      format: a scaled format, or its name.
      rounding, axis: as for `quantize`.
      factor: what the values are multiplied by before they are rounded, and divided by afterwards.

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


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Eden(Quantizer):
    """MS-EDEN, of Quartet II: NVFP4 with nearest elements, whose scales make up for the bias.

    With z a value in units of its scale and q = round(z), each `run` of values has the correction
    κ = Σz² / Σzq. Its blocks' scales s become κ·s, rounded stochastically. That is unbiased over
    random rotations, so give the pass `hadamard=run, fresh_signs=True`.

    Args:
      run: how many values share a correction.
      axis: where blocks lie, as for `quantize`.
    """

    run: int

    def __init__(self, run: int = 128, *, axis: Axis = -1) -> None:
        if not is_integer(run) or run < _BLOCK or run % _BLOCK:
            raise ValueError(f"run must be a multiple of {_BLOCK}, not {run!r}.")
        # A ceiling of 256, and not 448, leaves κ room to raise a scale.
        format = NVFP4(_BLOCK, subnormal_scales=True, target=6 / (0.93 * 17 / 16), ceiling=255.99)
        super().__init__(format, axis=axis)
        vars(self).update(run=int(run))

    @property
    def needs_key(self) -> bool:
        return True

    def snap(self, x: Array, key: Array | None, state: object = None) -> tuple[grid.Snapped, None]:
        format, x = self.format, lax.stop_gradient(x).astype(jnp.float32)
        assert isinstance(format, ScaledFormat)
        blocking, scaling = Blocking.of(format, x.shape, self.axis), format.scaling
        scales = fit_scales(format, x, blocking)
        scale = scaling.values(scales.block)
        scale = jnp.where(scale == 0, 1, scale)
        scales = scales._replace(block=scaling.store(scale))
        snapped = grid.snap(x, format, self.rounding, None, self.axis, scales)

        z = Units(format, blocking, scales).into(x)
        runs = ArrayBlocks(Blocking.of(BFP(1, self.run), x.shape, self.axis), x)
        squares, products = runs.sum(z * z), runs.sum(z * snapped.elements)
        # A block that is NaN stays so by its own scale, and leaves its neighbours as they are.
        correction = jnp.where(products > 0, squares / products, 1)
        _, blocks_of_runs = runs.nested(_BLOCK)
        corrected = scale * blocks_of_runs.spread(correction)
        drawn = grid.snap(corrected, _E4M3, stochastic, key, -1).elements
        return snapped._replace(scales=scales._replace(block=scaling.store(drawn))), None
