"""Fourier transforms. Torch rewrites all of `torch.fft` as these three."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from torch_bridge.operators.table import Table

table = Table()

# Torch numbers its scalings: by 1, by 1/√n, and by 1/n. NumPy names them by direction.
_FORWARD = ("backward", "ortho", "forward")
_INVERSE = _FORWARD[::-1]


@table.rule("_fft_c2c")
def _complex_to_complex(x: Array, dims: Sequence[int], scaling: int, forward: bool) -> Array:
    transform, norms = (jnp.fft.fft, _FORWARD) if forward else (jnp.fft.ifft, _INVERSE)
    for dim in dims:
        x = transform(x, axis=dim, norm=norms[scaling])
    return x


@table.rule("_fft_r2c")
def _real_to_complex(x: Array, dims: Sequence[int], scaling: int, one_sided: bool) -> Array:
    *others, last = dims
    x = (jnp.fft.rfft if one_sided else jnp.fft.fft)(x, axis=last, norm=_FORWARD[scaling])
    return _complex_to_complex(x, others, scaling, forward=True)


@table.rule("_fft_c2r")
def _complex_to_real(x: Array, dims: Sequence[int], scaling: int, length: int) -> Array:
    *others, last = dims
    x = _complex_to_complex(x, others, scaling, forward=False)
    return jnp.fft.irfft(x, length, last, _INVERSE[scaling])
