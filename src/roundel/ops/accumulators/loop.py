"""The loops over a sum's terms: over promotions, and over the steps between two of them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import exact, noise
from roundel.arrays.backends import cpu
from roundel.ops.accumulators.addends import NO_EXPONENT, Factor, Products, split
from roundel.ops.accumulators.plan import Operand, Plan
from roundel.ops.accumulators.registers import Content
from roundel.ops.accumulators.terms import Terms

_COLUMNS = 64
"""A step's factors for this many columns stay in a CPU's first cache, which doubles the speed."""
_TF32_MASK = ~(2**13 - 1)
_Total: TypeAlias = tuple[Array, Array | None]
_Running: TypeAlias = tuple[Content, Array | None]
"""The sums so far, and which have overflowed, if anyone asks."""
_Ahead: TypeAlias = tuple[Array, _Running, tuple[Factor, Factor]]


class Side(NamedTuple):
    """An operand's float32 elements, and the scales that `kind` describes, in one shape."""

    elements: Array
    scales: Array | None
    kind: Operand


@dataclasses.dataclass(frozen=True)
class Loop:
    """Sums are held as [tiles of columns, batch, rows, columns in a tile]."""

    plan: Plan
    terms: Terms
    sides: tuple[Side, Side]
    """As `terms.arrange` lays them out."""
    key: Array | None

    def sums(self, start: Array | None, watched: bool) -> tuple[Array, Array]:
        """The sums as [batch, rows, columns], and, if `watched`, which of them overflowed."""
        register, length = self.plan.step.register, self.terms.length
        left, right = (
            self._take(side, self.sides[side].elements, jnp.arange(1)) for side in (0, 1)
        )
        # Made from the operands, so that under shard_map they vary as those do.
        zeros = jnp.zeros_like(left[0, :, :, None] * self._tiled(right)[0, :, :, None, :])
        total = zeros if start is None else self._tiled(start.swapaxes(0, 1)).transpose(1, 2, 0, 3)
        # Flags double the work, and a sum that ends as an infinity needs none.
        never = jnp.zeros_like(zeros, bool) if watched and self.plan.hides_overflow else None
        interval = min(self.plan.interval or length, length)

        def promote(number: Array, carry: _Total) -> _Total:
            first = number * interval
            left, right = scales = self._scale(0, first, interval), self._scale(1, first, interval)
            empty = register.holding(zeros), carry[1]
            content, overflowed = self._interval(empty, first, interval, scales)
            scale = left[0, :, :, None] * self._tiled(right)[0, :, :, None, :]
            return carry[0] + register.value(content) * scale, overflowed

        if self.plan.interval:
            total, overflowed = lax.fori_loop(0, -(-length // interval), promote, (total, never))
        else:
            content, overflowed = self._interval((register.holding(total), never), 0, length)
            total = register.value(content)
        overflowed = ~jnp.isfinite(total) | (False if overflowed is None else overflowed)
        return _untiled(total, right.shape[-1]), _untiled(overflowed, right.shape[-1])

    def _interval(
        self,
        running: _Running,
        first: Array | int,
        length: int,
        later: Sequence[Array | int] = (1, 1),
    ) -> _Running:
        """Add up to `length` terms from `first` on. A promotion applies the scales `later`."""
        step, end = self.plan.step, jnp.minimum(first + length, self.terms.length)

        def factors_from(position: Array) -> tuple[Factor, Factor]:
            positions = position + jnp.arange(step.terms)
            left, right = (self._factors(side, positions, end, later[side]) for side in (0, 1))
            # What one row of a tile reads lies together in memory.
            left = Factor(*(jnp.moveaxis(x, 0, -1)[None] for x in left))
            return left, Factor(*(jnp.moveaxis(self._tiled(x), 0, -2) for x in right))

        # Each step reads the next one's factors. Otherwise XLA would fuse their reading into the
        # loop over the sums, which would then repeat it for each, and not be vectorized.
        def add_step(carry: _Ahead) -> _Ahead:
            position, (before, flags), flat = carry
            a, b = jax.tree.map(lambda x, like: x.reshape(like.shape), flat, factors)
            pairs = [(_term(a, place, -1), _term(b, place, -2)) for place in range(step.terms)]
            key = None if self.key is None else noise.fold(self.key, position)
            content, overflowed = step(before, Products(pairs, self.plan.grids), key)
            running = content, None if flags is None else flags | overflowed
            return position + step.terms, running, _flat(factors_from(position + step.terms))

        # XLA would also fuse them if it knew that there is just one step.
        position = cpu.barrier(jnp.int32(first))
        factors = factors_from(position)
        start = position, running, _flat(factors)
        return lax.while_loop(lambda carry: carry[0] < end, add_step, start)[1]

    def _factors(self, side: int, positions: Array, end: Array, later: Array | int) -> Factor:
        (elements, scales, kind), plan = self.sides[side], self.plan
        value = self._take(side, elements, positions, end)
        if plan.reads_tf32:
            value = exact.from_bits(exact.to_bits(value) & _TF32_MASK)
        min_exponent = plan.grids[side].min_exponent
        if scales is None or (plan.scales_at == "promotion" and not kind.is_uneven):
            return Factor(value, *split(value, min_exponent))
        scale = self._take(side, scales, positions, end)
        scale = scale / jnp.where(later == 0, 1, later) if plan.scales_at == "promotion" else scale
        if plan.scales_at == "blocks":
            return Factor(value, *split(scale, -6 if kind.scales == "e4m3" else -127))
        if kind.scales != "power of two":
            return Factor(value * scale, *split(value * scale, min_exponent))
        significand, exponent = split(value, min_exponent)
        sign, power = split(scale)
        return Factor(value * scale, significand * sign, jnp.maximum(exponent + power, NO_EXPONENT))

    def _scale(self, side: int, first: Array, length: int) -> Array:
        """What an operand's scales multiply the sum of these terms by, as [1, batch, rows]."""
        _, scales, kind = self.sides[side]
        if scales is None or self.plan.scales_at != "promotion":
            return jnp.ones((1, 1, 1), jnp.float32)
        if not kind.is_uneven:
            return self.terms.take(side, scales, first[None])[0]
        each = self._take(side, scales, first + jnp.arange(length), self.terms.length)
        return jnp.abs(each).max(0, keepdims=True)

    def _take(self, side: int, x: Array, positions: Array, end: Array | int = 1) -> Array:
        factors, exists = self.terms.take(side, x, jnp.minimum(positions, end - 1))
        return jnp.where(exists & (positions < end)[:, None, None], factors, 0)

    @staticmethod
    def _tiled(x: Array) -> Array:
        """From [k, batch, columns] to [k, tiles, batch, columns in a tile]."""
        columns = x.shape[-1]
        if columns < 2 * _COLUMNS or not cpu.is_chosen():
            return x[:, None]
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -columns % _COLUMNS)])
        return x.reshape(*x.shape[:2], -1, _COLUMNS).swapaxes(1, 2)


def _untiled(sums: Array, columns: int) -> Array:
    tiles, batch, rows, width = sums.shape
    return jnp.moveaxis(sums, 0, 2).reshape(batch, rows, tiles * width)[..., :columns]


def _flat(factors: tuple[Factor, Factor]) -> tuple[Factor, Factor]:
    """For a CPU, where XLA would otherwise choose a layout that undoes the tiles."""
    return jax.tree.map(jnp.ravel, factors) if cpu.is_chosen() else factors


def _term(factors: Factor, place: int, axis: int) -> Factor:
    return Factor(*(lax.slice_in_dim(x, place, place + 1, axis=axis % x.ndim) for x in factors))
