"""A weight as a stack of matrices, each with a row for each input and a column for each output."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

from roundel.learned.weights import Start, Weight
from roundel.rewrite.origins import View
from roundel.rewrite.plan import is_quantized_already
from roundel.rewrite.sites import Site, is_plain_product

Result = TypeVar("Result")
Axes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layer:
    """Which of a weight's axes play which part. Each matrix of the stack has its own Hessian."""

    weight: Weight
    inputs: Axes = ()
    outputs: Axes | None = None
    """In the order of the product's result. None if that is not known, or not needed."""
    depths: Axes = ()
    """The axes of which a product takes one index, as each step of a scan does."""
    experts: Axes = ()
    groups: int = 1
    """Those of a convolution, which cut up its outputs."""
    rows: float = 0.0
    """How many input vectors each matrix meets in one sample, at the most."""
    tokens: int = 0
    """The same number, if those vectors are one for each of the block's output vectors."""
    shares_with: str | None = None
    """The first layer that has the same input, and so the same Hessian."""
    is_inline: bool = False
    """Whether it has one plain product, outside any loop, branch or checkpoint."""

    @classmethod
    def of(cls, weight: Weight, uses: Sequence[tuple[Site, View]]) -> "Layer":
        """Matrices are kept apart if all products lay them out alike, and else pooled."""
        found = {_laid_out(weight, site, view) for site, view in uses}
        if len(found) == 1 and (layer := found.pop()):
            return layer
        return cls(weight, weight.contracted or ())

    @property
    def name(self) -> str:
        return self.weight.name

    @property
    def stack(self) -> tuple[int, ...]:
        lengths = [self.weight.shape[axis] for axis in self.depths + self.experts]
        return (*lengths, self.groups) if self.groups > 1 else tuple(lengths)

    @property
    def shape(self) -> tuple[int, int]:
        """That of one matrix."""
        inputs = math.prod(self.weight.shape[axis] for axis in self.inputs)
        return inputs, math.prod(self.weight.shape) // max(inputs * math.prod(self.stack), 1)

    @property
    def order(self) -> Axes:
        """All of the weight's axes: the stack's, the inputs', and the outputs'."""
        known = self.depths + self.experts + self.inputs + (self.outputs or ())
        return (*known, *(axis for axis in range(len(self.weight.shape)) if axis not in known))

    def to_matrices(self, x: Array | float) -> Array:
        """From the weight's shape to [*stack, inputs, outputs]."""
        x = jnp.broadcast_to(x, self.weight.shape).transpose(self.order)
        if self.groups == 1:
            return x.reshape(*self.stack, *self.shape)
        return x.reshape(*self.stack[:-1], self.shape[0], self.groups, -1).swapaxes(-3, -2)

    def from_matrices(self, x: Array) -> Array:
        x = jnp.broadcast_to(x, (*self.stack, *self.shape))
        x = x if self.groups == 1 else x.swapaxes(-3, -2)
        x = x.reshape([self.weight.shape[axis] for axis in self.order])
        return x.transpose(np.argsort(self.order))

    def grids(self, start: Start) -> tuple[Array, Array]:
        """Each value's scale and zero point, as matrices."""

        def of_item(weight: Weight, start: Start) -> list[Array]:
            return [jnp.broadcast_to(x, weight.shape) for x in weight.soft_scales(start)]

        _, zero, scale = self.weight.by_item(of_item, start)
        return self.to_matrices(scale), self.to_matrices(zero)

    def each(self, function: Callable[..., Result], *arguments: object) -> Result:
        """`function` for each matrix, with that matrix's part of every argument."""
        for _ in self.stack:
            function = jax.vmap(function)
        return function(*arguments)


def opened(site: Site) -> Site:
    """A product that has its own recipe, as `roundel.dot_general`'s do, as a plain one."""
    if not is_quantized_already(site.eqn):
        return site
    # Any earlier product is a Hadamard transform.
    *_, product = filter(is_plain_product, _equations(site.eqn))
    return dataclasses.replace(site, eqn=product, weight_side=1)


def one_expert(site: Site, view: View) -> tuple[Site, View]:
    """One expert's product, and its view of the weight."""
    stacked = site.split.axes_of(site.weight_side) if site.split else ()
    axes = tuple(runs for axis, runs in enumerate(view.axes) if axis not in stacked)
    return site.one_expert, dataclasses.replace(view, axes=axes)


def _laid_out(weight: Weight, site: Site, view: View) -> Layer | None:
    """None unless the product shows the part of every axis."""
    stacked = site.split.axes_of(site.weight_side) if site.split else ()
    # An axis that follows none of the weight's only repeats it, as under vmap.
    experts = view.leaf_axes([axis for axis in stacked if view.axes[axis]])
    depths, groups = tuple(sorted(view.dropped)), site.eqn.params.get("feature_group_count", 1)
    site, view = one_expert(site, view)
    summed = site.contracted(site.weight_side)
    free = [axis for axis, runs in enumerate(view.axes) if runs and axis not in summed]
    inputs, outputs = view.leaf_axes(summed), view.leaf_axes(free)
    if experts is None or inputs is None or outputs is None or len(experts) > 1:
        return None
    if len(depths + experts + inputs + outputs) != sum(length > 1 for length in weight.shape):
        return None
    return Layer(weight, inputs, outputs, depths, experts, groups)


def _equations(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    yield eqn
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from _equations(inner)
