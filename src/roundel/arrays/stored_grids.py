"""Quantizers that keep the scales of stored arrays, so that training starts from those values."""

import hashlib
import math
import re
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from roundel.arrays import grid, noise
from roundel.arrays.blocking import Axis
from roundel.arrays.qarray import QArray, is_qarray
from roundel.arrays.quantize import FLOAT32, GradientRule, Quantizer
from roundel.arrays.scales import Scales
from roundel.formats.base import Format
from roundel.rounding import Rounding, nearest
from roundel.rules import Rules, named_leaves


def grids_of(
    weights: PyTree, rounding: Rounding = nearest, gradient: GradientRule = "straight"
) -> Rules[Quantizer | None]:
    """Rules that round each leaf under the scales of its `QArray`, and leave other leaves alone.

    A format would fit new scales, and so move weights whose scales were searched for or learned.
    Under these rules the stored values stay as they are. They serve as the narrow format of
    `shadow`, `with_shadow` and `on_grid`, and in `encode_exactly`.

    Args:
      weights: a pytree with the paths of the parameters, such as learned rounding gives.
      rounding: a function from a position on the grid to an integer.
      gradient: as for `quantize`.

    >>> import roundel as rd
    >>> stored = {"w": rd.encode(jnp.array([-8.0, 3.0]), "int4-g2")}  # The scale is 1.
    >>> grids_of(stored).over(rd.decode(stored))["w"](jnp.array([2.2, 9.0])).tolist()
    [2.0, 7.0]
    """
    pairs: list[tuple[str | re.Pattern[str], Quantizer | None]] = [
        (re.compile(f"^{re.escape(name)}$"), StoredGrid(leaf, rounding, gradient))
        for name, leaf in named_leaves(weights, is_qarray).items()
        if is_qarray(leaf)
    ]
    if not pairs:
        raise ValueError("These weights hold no QArray. Give them as they are stored, not decoded.")
    return Rules([*pairs, ("*", None)])


class StoredGrid(Quantizer):
    """Rounds one array to the values that its stored scales allow. Other values saturate."""

    stored: QArray
    _digest: bytes

    def __init__(
        self, stored: QArray, rounding: Rounding = nearest, gradient: GradientRule = "straight"
    ) -> None:
        if isinstance(stored.codes, jax.core.Tracer):
            raise TypeError("Stored scales are constants of a step. Call grids_of outside jit.")
        super().__init__(stored.format, rounding, gradient)
        on_host = jax.tree.map(np.asarray, stored)
        scales = b"".join(part.tobytes() for part in jax.tree.leaves(on_host.scales))
        vars(self).update(stored=on_host, _digest=hashlib.sha256(scales).digest())

    @property
    def grid_format(self) -> Format:
        return FLOAT32  # `snap` gives values, since a stack of layers has no one set of scales.

    def snap(self, x: Array, key: Array | None, state: object = None) -> tuple[grid.Snapped, None]:
        format, axis = self.stored.format, self.stored.axis

        def rounded(
            x: Array, scales: Scales | None, key: Array | None, rounding: Rounding
        ) -> grid.Snapped:
            elements, _, saturated = grid.snap(x, format, rounding, key, axis, scales)
            values = grid.values_of(elements, scales, format, axis, jnp.float32)
            return grid.Snapped(values, None, saturated)

        def of_layer(x: Array, scales: Scales | None, key: Array | None) -> grid.Snapped:
            closest = rounded(x, scales, None, nearest)
            if self.rounding is nearest:
                return closest
            # A value over its scale can miss its element by a last bit, and must not move for that.
            stays = closest.elements.astype(x.dtype) == x
            moved = rounded(x, scales, key, self.rounding)
            return jax.tree.map(lambda a, b: jnp.where(stays, a, b), closest, moved)

        self._check_shape(x)
        layers = x.shape[: x.ndim - len(self.stored.item_shape)]
        if key is not None and layers:
            key = noise.folds(key, math.prod(layers)).reshape(*layers, 2)
        for _ in layers:
            of_layer = jax.vmap(of_layer)
        # XLA would spread constant scales over their blocks while compiling, very slowly.
        return of_layer(x, lax.optimization_barrier(self.stored.scales), key), None

    def encode(self, x: Array) -> QArray:
        """The codes that are nearest to `x`, with the stored scales."""
        self._check_shape(x)
        return _encode_like(x, self.stored)

    def along(self, axis: Axis) -> NoReturn:
        raise TypeError(
            "A stored grid fits one leaf in its own layout, so a recipe cannot place it. Give "
            "grids_of(weights) to a shadow, and a recipe that leaves the weights as they are."
        )

    def _check_shape(self, x: Array) -> None:
        if x.shape != self.stored.shape:
            raise ValueError(
                f"The stored scales are for the shape {self.stored.shape}, not {x.shape}. Give the "
                "whole leaf in its stored layout, and leave it out of `stacked`."
            )

    def _identity(self) -> tuple[object, ...]:
        stored = self.stored
        layout = stored.format, stored.shape, stored.item_shape, stored.axis
        return *layout, self._digest, self.rounding, self.gradient

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredGrid) and other._identity() == self._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"The grid of {self.stored}"


@jax.jit
def _encode_like(x: Array, like: QArray) -> QArray:
    if x.shape != like.item_shape:
        return jax.vmap(_encode_like)(x, like)
    elements = grid.snap(x, like.format, nearest, None, like.axis, like.scales).elements
    return QArray.from_elements(elements, like.scales, like.format, like.axis, x.dtype)
