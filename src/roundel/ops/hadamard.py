"""Orthogonal rotations that spread an outlier over its neighbours."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array


def hadamard_matrix(size: int) -> np.ndarray:
    """Sylvester's matrix for a power of two, made orthonormal, with a fixed random sign a row."""
    index = np.arange(size)
    matrix = (-1.0) ** np.bitwise_count(index[:, None] & index)
    # RandomState's stream is frozen, so the signs are the same with every NumPy.
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (size, 1))
    return np.asarray(signs * matrix / np.sqrt(size), np.float32)


def rotate(x: Array, axis: int, size: int) -> Array:
    """Rotate each run of `size` along `axis`, which is first padded with zeros to whole runs."""
    x = jnp.moveaxis(x.astype(jnp.float32), axis, -1)
    runs = -(-x.shape[-1] // size)
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, runs * size - x.shape[-1])])
    rotated = jnp.matmul(
        x.reshape(*x.shape[:-1], runs, size), hadamard_matrix(size), precision=lax.Precision.HIGHEST
    )
    return jnp.moveaxis(rotated.reshape(x.shape), -1, axis)
