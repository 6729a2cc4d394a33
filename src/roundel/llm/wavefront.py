"""Passing rounding errors on to later inputs and to later outputs, in few sequential steps.

The columns are cut into 16 runs, and the rows into bands. Each run is rounded by GPTQ, toward a
target that takes in what the earlier runs missed in the same rows. So a tile, which is one band of
one run, waits only for the tiles above it and to its left, and those of an antidiagonal are rounded
together. That takes `inputs + 15 * band height` steps, where run after run takes `16 * inputs`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from roundel.learned.starts import round_in_turn, stored_values
from roundel.learned.weights import Weight

_RUNS = 16
_TALLEST_BAND = 64


def compensate_both_ways(
    weight: Weight,
    values: Float[Array, "inputs outputs"],
    scale: Float[Array, "inputs outputs"],
    zero: Float[Array, "inputs outputs"],
    row_shares: Float[Array, "inputs inputs"],
    column_shares: Float[Array, "outputs outputs"],
) -> Float[Array, "inputs outputs"]:
    """Each value as it stands when its turn to be rounded comes. Shares are `error_shares`'."""
    inputs, outputs = values.shape
    height, width = _band_height(inputs), -(-outputs // _RUNS)
    bands, runs = -(-inputs // height), -(-outputs // width)
    spare_rows, spare_columns = -inputs % height, -outputs % width
    each_run = jnp.arange(runs)

    def tiled(x: Array, fill: float) -> Float[Array, "runs bands height width"]:
        x = jnp.pad(x, ((0, spare_rows), (0, spare_columns)), constant_values=fill)
        return x.reshape(bands, height, runs, width).transpose(2, 0, 1, 3)

    tiles = tiled(values, 0), tiled(scale, 1), tiled(zero, 0)
    from_above = jnp.pad(row_shares, (0, spare_rows)).reshape(bands, height, -1)
    within_band = jnp.einsum("bibj->bij", from_above.reshape(bands, height, bands, height))
    column_shares = jnp.pad(column_shares, (0, spare_columns))
    from_left = column_shares.reshape(runs, width, -1).mT
    miss_to_debt = _unshared(column_shares, width)

    def one_wave(carry: tuple[Array, Array], wave: Array) -> tuple[tuple[Array, Array], Array]:
        # `errors` has every tile's rounding errors. `debts` has, for each run, what the earlier
        # runs left to be made up in the band that it is about to round.
        errors, debts = carry
        # A run that has not begun, or has ended, is past the last band: its result is dropped.
        band = jnp.where(wave < each_run, bands, wave - each_run)
        values, scale, zero = (x[each_run, band] for x in tiles)

        target = values - debts.reshape(runs, height, -1) @ from_left
        rows = target - from_above[band] @ errors.reshape(runs, -1, width)
        round_tiles = jax.vmap(functools.partial(round_in_turn, weight))
        new_errors, shifted = round_tiles(rows, scale, zero, within_band[band])

        errors = errors.at[each_run, band].set(new_errors, mode="drop")
        new_debts = (target - stored_values(weight, shifted, scale, zero)) @ miss_to_debt
        is_own = jnp.eye(runs, dtype=bool)[:, None, :, None]
        debts = jnp.where(is_own, new_debts[:, :, None], debts)
        # Each band moves on to the next run, and a new one enters the first.
        return (errors, jnp.concatenate([no_debts[:1], debts[:-1]])), shifted

    no_debts = jnp.zeros((runs, height, runs, width), jnp.float32)
    waves = jnp.arange(bands + runs - 1)
    _, by_wave = lax.scan(one_wave, (jnp.zeros_like(tiles[0]), no_debts), waves)
    by_band = by_wave[jnp.arange(bands)[:, None] + each_run, each_run]
    return by_band.swapaxes(1, 2).reshape(bands * height, -1)[:inputs, :outputs]


def _band_height(inputs: int) -> int:
    """Tall bands make efficient products, but the last run starts 15 bands late.

    With 64 bands or more, that wait adds less than a quarter to the steps.
    """
    largest_power_of_two = 1 << (max(inputs // 64, 1).bit_length() - 1)
    return min(largest_power_of_two, _TALLEST_BAND)


def _unshared(shares: Array, width: int) -> Float[Array, "runs width width"]:
    """For each run, the matrix that takes a row's misses to the errors that `shares` apply to.

    The shares suppose that a column took from all before it, but those of one run take nothing from
    each other. With D the run's own block of the shares, a miss m then counts as (I + D)⁻¹ m.
    """
    runs = len(shares) // width
    own = jnp.einsum("rirj->rij", shares.reshape(runs, width, runs, width))
    identity = jnp.broadcast_to(jnp.eye(width, dtype=jnp.float32), own.shape)
    return jax.scipy.linalg.solve_triangular(own, identity, lower=True, unit_diagonal=True).mT
