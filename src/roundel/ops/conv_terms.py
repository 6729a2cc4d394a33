"""A convolution's three passes as matrix products, whose factors are read where they lie.

Sums over a window take its positions in the kernel's order, and all the channels at each, as an
implicit matrix product over channels-last data does. The weight's gradient goes sample by sample.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from roundel.ops.accumulators.terms import Terms
from roundel.ops.product import FORWARD, INPUT_GRAD

_INPUT, _WEIGHT, _OUTPUT = range(3)
# For each pass: its two operands and its result.
_ROLES = ((_INPUT, _WEIGHT, _OUTPUT), (_OUTPUT, _WEIGHT, _INPUT), (_OUTPUT, _INPUT, _WEIGHT))


@dataclasses.dataclass(frozen=True)
class Windows:
    """The shapes of a convolution's input, weight and output, and its primitive's parameters.

    Each array is viewed as [group, first, *space, last]. That is [group, sample, *space, channel]
    for the input and the output, and [group, output channel, *space, input channel] for the weight.
    """

    shapes: tuple[tuple[int, ...], ...]
    window_strides: Sequence[int]
    padding: Sequence[tuple[int, int]]
    lhs_dilation: Sequence[int]
    rhs_dilation: Sequence[int]
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int

    def terms(self, stage: int) -> Terms:
        samples, *_, inputs = self._view_shape(_INPUT)
        outputs, *kernel, _ = self._view_shape(_WEIGHT)
        input, weight, output = (self._order(role) for role in range(3))
        sliding: tuple[tuple[int, ...], tuple[int, ...]]
        if stage == FORWARD:
            lengths, axes, sliding = (*kernel, inputs), (input[1:], weight[1:]), (input[1:-1], ())
        elif stage == INPUT_GRAD:
            lengths, axes = (*kernel, outputs), (output[1:], (*weight[1:-1], weight[0]))
            sliding = output[1:-1], ()
        else:
            lengths, axes = (samples, *self._view_shape(_OUTPUT)[1:-1]), (output[:-1], input[:-1])
            is_pointwise = {*kernel, *self.window_strides, *self.lhs_dilation} <= {1}
            sliding = (), () if is_pointwise and not np.any(self.padding) else input[1:-1]
        take = functools.partial(self._take, stage, lengths)
        arrange, finish = (functools.partial(f, stage) for f in (self._arrange, self._finish))
        return Terms(lengths, axes, arrange, take, finish, sliding)

    def _take(
        self, stage: int, lengths: tuple[int, ...], side: int, x: Array, positions: Array
    ) -> tuple[Array, Array | bool]:
        result = self._view_shape(_ROLES[stage][2])
        # A sum's rows and columns are the result's first axes and its last ones.
        cut = 1 if _ROLES[stage][2] == _WEIGHT else len(result) - 1
        free_shape = result[cut:] if side else result[:cut]
        term = [index[:, None] for index in jnp.unravel_index(positions, lengths)]
        free = jnp.unravel_index(jnp.arange(math.prod(free_shape))[None], free_shape)
        exists: Array | bool = True
        if (stage, side) == (FORWARD, 0):
            space, exists = self._places(_INPUT, free[1:], term[:-1])
            index = [free[0], *space, term[-1]]
        elif (stage, side) == (INPUT_GRAD, 0):
            space, exists = self._places(_OUTPUT, free[1:], term[:-1])
            index = [free[0], *space, term[-1]]
        elif stage == FORWARD:
            index = [*free, *term]
        elif stage == INPUT_GRAD:
            index = [term[-1], *term[:-1], *free]
        elif side == 0:
            index = [*term, *free]
        else:
            space, exists = self._places(_INPUT, term[1:], free[:-1])
            index = [term[0], *space, free[-1]]
        factors = x[:, *index].swapaxes(0, 1)
        return factors, exists if isinstance(exists, bool) else exists[:, None]

    def _places(
        self, role: int, others: Sequence[Array], taps: Sequence[Array]
    ) -> tuple[list[Array], Array | bool]:
        """Where the kernel's taps pair the other array's places with the input's or the output's.

        They pair where input · lhs dilation + padding = output · stride + tap · rhs dilation.
        """
        places: list[Array] = []
        exists: Array | bool = True
        for axis, (other, tap) in enumerate(zip(others, taps, strict=True)):
            stride, dilation = self.window_strides[axis], self.lhs_dilation[axis]
            offset = tap * self.rhs_dilation[axis] - self.padding[axis][0]
            if role == _INPUT:
                place, rest = jnp.divmod(other * stride + offset, dilation)
            else:
                place, rest = jnp.divmod(other * dilation - offset, stride)
            places.append(jnp.clip(place, 0, self._view_shape(role)[1 + axis] - 1))
            exists &= (rest == 0) & (place == places[-1])
        return places, exists

    @property
    def _groups(self) -> int:
        return self.feature_group_count * self.batch_group_count

    def _order(self, role: int) -> tuple[int, ...]:
        first, last, *space = self.dimension_numbers[role]
        return (first, *space, last)

    def _grouped_axis(self, role: int) -> int:
        """The place in `_order` of the axis that the groups divide."""
        is_first = role == _WEIGHT or (role == _INPUT and self.batch_group_count > 1)
        return 0 if is_first else len(self.shapes[role]) - 1

    def _view_shape(self, role: int) -> tuple[int, ...]:
        """Of one group."""
        shape = [self.shapes[role][axis] for axis in self._order(role)]
        shape[self._grouped_axis(role)] //= self._groups
        return tuple(shape)

    def _arrange(self, stage: int, side: int, x: Array) -> Array:
        role = _ROLES[stage][side]
        shape, axis = self._view_shape(role), self._grouped_axis(role)
        x = x.transpose(self._order(role)).reshape(*shape[:axis], self._groups, *shape[axis:])
        return jnp.moveaxis(x, axis, 0)

    def _finish(self, stage: int, sums: Array) -> Array:
        """The inverse of `_arrange`, for the result."""
        role = _ROLES[stage][2]
        x = jnp.moveaxis(sums.reshape(-1, *self._view_shape(role)), 0, self._grouped_axis(role))
        order = self._order(role)
        return x.reshape([self.shapes[role][axis] for axis in order]).transpose(np.argsort(order))
