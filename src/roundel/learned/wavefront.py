"""Passing rounding errors on to later inputs and to later outputs, in few sequential steps.

The columns are cut into 16 strips, and the rows into bands. Each strip is rounded by GPTQ, toward a
target that takes in what the earlier strips missed in the same rows. So a tile, which is one band
of one strip, waits only for the tiles above it and to its left, and an antidiagonal is rounded at
once. That takes `inputs + 15 * band height` steps, where strip after strip takes `16 * inputs`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from roundel.learned.feedback import round_in_turn
from roundel.learned.weights import Weight

_STRIPS = 16
_TALLEST_BAND = 64


def compensate_both_ways(
    weight: Weight,
    values: Float[Array, "inputs outputs"],
    scale: Float[Array, "inputs outputs"],
    zero: Float[Array, "inputs outputs"],
    row_shares: Float[Array, "inputs inputs"],
    column_shares: Float[Array, "outputs outputs"],
) -> Float[Array, "inputs outputs"]:
    """Each value as it stands when its turn to be rounded comes. Shares are `Feedback`'s."""
    inputs, outputs = values.shape
    height, width = _band_height(inputs), -(-outputs // _STRIPS)
    bands, strips = -(-inputs // height), -(-outputs // width)
    spare_rows, spare_columns = -inputs % height, -outputs % width
    each_strip = jnp.arange(strips)

    def tiled(x: Array, fill: float) -> Float[Array, "strips bands height width"]:
        x = jnp.pad(x, ((0, spare_rows), (0, spare_columns)), constant_values=fill)
        return x.reshape(bands, height, strips, width).transpose(2, 0, 1, 3)

    tiles = tiled(values, 0), tiled(scale, 1), tiled(zero, 0)
    from_above = jnp.pad(row_shares, (0, spare_rows)).reshape(bands, height, -1)
    within_band = jnp.einsum("bibj->bij", from_above.reshape(bands, height, bands, height))
    column_shares = jnp.pad(column_shares, (0, spare_columns))
    from_left = column_shares.reshape(strips, width, -1).mT
    miss_to_debt = _unshared(column_shares, width)

    def one_wave(carry: tuple[Array, Array], wave: Array) -> tuple[tuple[Array, Array], Array]:
        # `errors` has every tile's rounding errors. `debts` has, for each strip, what the earlier
        # strips left to be made up in the band that it is about to round.
        errors, debts = carry
        # A strip that has not begun, or has ended, is past the last band: its result is dropped.
        band = jnp.where(wave < each_strip, bands, wave - each_strip)
        values, scale, zero = (x[each_strip, band] for x in tiles)

        target = values - debts.reshape(strips, height, -1) @ from_left
        rows = target - from_above[band] @ errors.reshape(strips, -1, width)
        round_tiles = jax.vmap(functools.partial(round_in_turn, weight))
        new_errors, shifted = round_tiles(rows, scale, zero, within_band[band])

        errors = errors.at[each_strip, band].set(new_errors, mode="drop")
        new_debts = (target - weight.rounded(shifted, scale, zero)) @ miss_to_debt
        is_own = jnp.eye(strips, dtype=bool)[:, None, :, None]
        debts = jnp.where(is_own, new_debts[:, :, None], debts)
        # Each band moves on to the next strip, and a new one enters the first.
        return (errors, jnp.concatenate([no_debts[:1], debts[:-1]])), shifted

    no_debts = jnp.zeros((strips, height, strips, width), jnp.float32)
    waves = jnp.arange(bands + strips - 1)
    _, by_wave = lax.scan(one_wave, (jnp.zeros_like(tiles[0]), no_debts), waves)
    by_band = by_wave[jnp.arange(bands)[:, None] + each_strip, each_strip]
    return by_band.swapaxes(1, 2).reshape(bands * height, -1)[:inputs, :outputs]


def _band_height(inputs: int) -> int:
    """Tall bands make efficient products, but the last strip starts 15 bands late.

    With 64 bands or more, that wait adds less than a quarter to the steps.
    """
    largest_power_of_two = 1 << (max(inputs // 64, 1).bit_length() - 1)
    return min(largest_power_of_two, _TALLEST_BAND)


def _unshared(shares: Array, width: int) -> Float[Array, "strips width width"]:
    """For each strip, the matrix that takes a row's misses to the errors that `shares` apply to.

    The shares suppose that a column took from all before it, but those of one strip take nothing
    from each other. With D the strip's own block of the shares, a miss m counts as (I + D)⁻¹ m.
    """
    strips = len(shares) // width
    own = jnp.einsum("rirj->rij", shares.reshape(strips, width, strips, width))
    identity = jnp.broadcast_to(jnp.eye(width, dtype=jnp.float32), own.shape)
    return jax.scipy.linalg.solve_triangular(own, identity, lower=True, unit_diagonal=True).mT
