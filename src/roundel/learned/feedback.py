"""GPTQ's error feedback: round one input at a time, and let later inputs make up for its error."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from roundel.learned.weights import Weight

_ROWS_AT_ONCE = 64


class Feedback(NamedTuple):
    """A Hessian, factored. With U the upper Cholesky factor of its inverse, the best amends for an
    error at j take the share U[j, k] / U[j, j] of it from each later k, and leave 1 / U[j, j]² of
    its square to pay."""

    order: Array
    """Of falling diagonal, so that what matters most has the most left to make up for it."""
    shares: Float[Array, "later earlier"]
    costs: Array

    @classmethod
    def of(cls, hessian: Array, damping: Array) -> "Feedback":
        """`damping` is added to the diagonal. Shares and costs are in `order`."""
        order = jnp.argsort(-jnp.diagonal(hessian))
        damped = (hessian + jnp.diag(damping))[order][:, order]
        # Factoring the reversed matrix gives U's inverse, with no need to invert the Hessian.
        inverse = jnp.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
        upper = jax.scipy.linalg.solve_triangular(inverse, jnp.eye(len(order), dtype=jnp.float32))
        shares = jnp.triu(upper / jnp.diagonal(upper)[:, None], 1).T
        return cls(order, shares, jnp.square(jnp.diagonal(inverse)))

    def unsorted(self, x: Array) -> Array:
        """From `order` back to the Hessian's own."""
        return x[jnp.argsort(self.order)]


def compensate(weight: Weight, values: Array, scale: Array, zero: Array, shares: Array) -> Array:
    """Each row of `values` as it stands when its turn to be rounded comes."""
    inputs, outputs = values.shape
    height = min(_ROWS_AT_ONCE, inputs)
    spare = -inputs % height
    shares = jnp.pad(shares, (0, spare))

    def in_bands(x: Array, fill: float) -> Array:
        return jnp.pad(x, ((0, spare), (0, 0)), constant_values=fill).reshape(-1, height, outputs)

    def one_band(errors: Array, entry: tuple[Array, ...]) -> tuple[Array, Array]:
        first, rows, scale, zero = entry
        share = lax.dynamic_slice_in_dim(shares, first, height)
        within = lax.dynamic_slice_in_dim(share, first, height, axis=1)
        new_errors, rows = round_in_turn(weight, rows - share @ errors, scale, zero, within)
        return lax.dynamic_update_slice_in_dim(errors, new_errors, first, 0), rows

    firsts = jnp.arange(0, inputs, height)
    bands = firsts, in_bands(values, 0), in_bands(scale, 1), in_bands(zero, 0)
    _, shifted = lax.scan(one_band, jnp.zeros((inputs + spare, outputs), jnp.float32), bands)
    return shifted.reshape(-1, outputs)[:inputs]


def round_in_turn(
    weight: Weight, rows: Array, scale: Array, zero: Array, shares: Array
) -> tuple[Array, Array]:
    """Round a few rows, one a step. Gives each one's error, and the row as it stood at its turn."""

    def one_input(errors: Array, entry: tuple[Array, ...]) -> tuple[Array, Array]:
        index, share, row, scale, zero = entry
        # Not a product: a step then needs no call to a library for matrices.
        row -= (share[:, None] * errors).sum(0)
        return errors.at[index].set(row - weight.rounded(row, scale, zero)), row

    entries = (jnp.arange(len(rows)), shares, rows, scale, zero)
    return lax.scan(one_input, jnp.zeros_like(rows), entries)
