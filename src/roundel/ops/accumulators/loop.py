"""The loops over a sum's terms: over promotions, over chunks that are read at once, over steps."""

import dataclasses
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from roundel.arrays import exact, noise
from roundel.arrays.backends import cpu
from roundel.ops.accumulators.addends import NO_EXPONENT, Factor, Products, split
from roundel.ops.accumulators.plan import Operand, Plan
from roundel.ops.accumulators.steps import Running
from roundel.ops.accumulators.terms import Terms

_CHUNK = 256
"""Terms that are read and taken apart at once. It bounds the memory."""
_COLUMNS = 64
"""A step's factors for this many columns stay in a CPU's first cache, which doubles the speed."""
_TF32_MASK = ~(2**13 - 1)
_Total: TypeAlias = tuple[Array, Array | None]
_Ahead: TypeAlias = tuple[Running, tuple[Factor, Factor]]


class Side(NamedTuple):
    """An operand's float32 elements, and the scales that `kind` describes, in the same shape."""

    elements: Array
    scales: Array | None
    kind: Operand


@dataclasses.dataclass(frozen=True)
class Loop:
    """Sums are held as [tiles of columns, batch, rows, columns in a tile]."""

    plan: Plan
    terms: Terms
    sides: tuple[Side, Side]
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
            running = self._interval(Running(register.holding(zeros), carry[1]), first, interval)
            partial = register.value(running.content)
            if self.plan.scales_at == "promotion":
                partial = partial * self._scales(first)
            return carry[0] + partial, running.overflowed

        if self.plan.interval:
            total, overflowed = lax.fori_loop(0, -(-length // interval), promote, (total, never))
        else:
            content, overflowed = self._interval(Running(register.holding(total), never), 0, length)
            total = register.value(content)
        overflowed = ~jnp.isfinite(total) | (False if overflowed is None else overflowed)
        return _untiled(total, right.shape[-1]), _untiled(overflowed, right.shape[-1])

    def _interval(self, running: Running, first: Array | int, length: int) -> Running:
        """Add up to `length` terms, from the term `first` on."""
        terms = self.plan.step.terms
        steps = -(-length // terms)
        chunks = -(-steps // max(1, _CHUNK // terms))
        chunk = -(-steps // chunks) * terms
        end = jnp.minimum(first + length, self.terms.length)

        def add_chunk(number: Array, running: Running) -> Running:
            return self._chunk(running, first + number * chunk, chunk, end)

        return lax.fori_loop(0, chunks, add_chunk, running)

    def _chunk(self, running: Running, first: Array, length: int, end: Array) -> Running:
        step, positions = self.plan.step, first + jnp.arange(length)
        left, right = (self._factors(side, positions, end) for side in (0, 1))

        def by_step(x: Array) -> Array:
            return x.reshape(-1, step.terms, *x.shape[1:])

        # What one row of a tile reads in a step lies together in memory.
        left = Factor(*(jnp.moveaxis(by_step(x[:, None]), 1, -1) for x in left))
        right = Factor(*(jnp.moveaxis(by_step(self._tiled(x)), 1, -2) for x in right))

        def factors_of(number: Array | int) -> tuple[Factor, Factor]:
            return jax.tree.map(
                lambda x: lax.dynamic_index_in_dim(x, number, 0, False), (left, right)
            )

        # Each step slices for the next. With a slice fused into it, a CPU's loop is not vectorized.
        def add_step(number: Array, carry: _Ahead) -> _Ahead:
            running, (a, b) = carry
            pairs = [(_term(a, place, -1), _term(b, place, -2)) for place in range(step.terms)]
            key = None if self.key is None else noise.fold(self.key, first + number * step.terms)
            content, overflowed = step(running.content, Products(pairs, self.plan.grids), key)
            flags = running.overflowed
            running = Running(content, None if flags is None else flags | overflowed)
            return running, factors_of(number + 1)

        # A step of zeros could still cut the sum, so none is taken. If XLA knew that there is
        # just one step, it would drop the loop, and take the factors apart anew for each sum.
        count = cpu.barrier(-(-jnp.clip(end - first, 0, length) // step.terms))
        return lax.fori_loop(0, count, add_step, (running, factors_of(0)))[0]

    def _factors(self, side: int, positions: Array, end: Array) -> Factor:
        (elements, scales, kind), plan = self.sides[side], self.plan
        value = self._take(side, elements, positions, end)
        if plan.reads_tf32:
            value = exact.from_bits(exact.to_bits(value) & _TF32_MASK)
        min_exponent = plan.grids[side].min_exponent
        if scales is None or plan.scales_at == "promotion":
            return Factor(value, *split(value, min_exponent))
        scale = self._take(side, scales, positions, end)
        if plan.scales_at == "blocks":
            return Factor(value, *split(scale, -6 if kind.scales == "e4m3" else -127))
        if kind.scales != "power of two":
            return Factor(value * scale, *split(value * scale, min_exponent))
        significand, exponent = split(value, min_exponent)
        sign, power = split(scale)
        return Factor(value, significand * sign, jnp.maximum(exponent + power, NO_EXPONENT))

    def _scales(self, position: Array) -> Array:
        """The product of the two operands' scales at one term."""
        product = jnp.float32(1)
        for side, (_, scales, _) in enumerate(self.sides):
            if scales is not None:
                scale = _finite(self.terms.take(side, scales, position[None])[0])
                product *= self._tiled(scale)[0, :, :, None, :] if side else scale[0, :, :, None]
        return product

    def _take(self, side: int, x: Array, positions: Array, end: Array | int = 1) -> Array:
        factors, exists = self.terms.take(side, x, jnp.minimum(positions, end - 1))
        return jnp.where(exists & (positions < end)[:, None, None], _finite(factors), 0)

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


def _term(factors: Factor, place: int, axis: int) -> Factor:
    return Factor(*(lax.slice_in_dim(x, place, place + 1, axis=axis % x.ndim) for x in factors))


def _finite(x: Array) -> Array:
    """Infinities and NaN are the caller's to deal with."""
    return jnp.where(jnp.isfinite(x), x, 0)
