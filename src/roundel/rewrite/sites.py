"""One product of a traced function, and how to compute it under a recipe."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import conv_general_dilated_p, dot_general_p
from jaxtyping import Array

from roundel.formats.base import Format
from roundel.ops.bilinear import FORWARD, Bilinear
from roundel.ops.conv import Convolution
from roundel.ops.dot import Dot
from roundel.ops.experts import Experts
from roundel.ops.product import product_like
from roundel.ops.recipe import Recipe
from roundel.ops.slots import Slot
from roundel.ops.values import ForValue, Identity
from roundel.rewrite.each_expert import each_expert, site_of_one
from roundel.rewrite.origins import Weight, shape_of
from roundel.rewrite.patterns import Directory

RECOMPUTED = "rematted_computation"
"""The scope in which JAX runs a checkpointed function again."""
_OTHER_PRODUCTS = re.compile(r"(^|_)(sp)?(dot|matmul|rnn)(_|$)|^call_(exported|tf)$")


def is_plain_product(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive in (dot_general_p, conv_general_dilated_p)


def is_ragged(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "ragged_dot_general" and eqn.params["group_offset"] is None


def is_readable_product(eqn: core.JaxprEqn) -> bool:
    """Whether it is a product whose first two operands a recipe can round."""
    return is_plain_product(eqn) or is_ragged(eqn)


def is_mark(eqn: core.JaxprEqn) -> bool:
    """Whether it is a float array's `checkpoint_name`."""
    return eqn.primitive.name == "name" and _is(eqn.invars[0], jnp.floating)


def is_product(eqn: core.JaxprEqn) -> bool:
    """Ragged, sparse and fused products count too, and calls to code that cannot be read."""
    return is_plain_product(eqn) or _OTHER_PRODUCTS.search(eqn.primitive.name) is not None


def scopes_in(stack: Sequence[Any]) -> list[str]:
    """The scopes of a name stack that the model named, not JAX."""
    names = [entry.name for entry in stack if type(entry).__name__ == "Scope"]
    return [n for n in names if n and "->" not in n and n not in (RECOMPUTED, "checkpoint")]


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A product: the equation that computes it, and what its operands are.

    A marked value is a site too, as the product of itself and 1.
    """

    eqn: core.JaxprEqn
    number: int
    """Tells its noise from that of every other site."""
    names: tuple[str, ...]
    """What rules match: the paths of its weight's leaves, or else its scope."""
    weight: Weight
    """The leaves of `params` behind the weight operand; none in attention's products."""
    weight_side: int
    """Which operand a recipe treats as the weight: 0 for lhs, 1 for rhs."""
    repeats: int
    """How often it runs: the lengths of the scans around it, times the number of shards."""
    stage: int = FORWARD
    """The pass that it computes, where the function holds its own backward products."""
    origin: "Site | None" = None
    """The forward site whose gradient a backward site computes."""
    cotangent_side: int = 0
    """Which operand of a backward site is the cotangent."""
    loops: tuple[int, ...] = ()
    """The lengths of the scans around it, outermost first."""
    layer_loops: tuple[int, ...] = ()
    """The places in `loops` of the scans over layers: those that step through stacked weights."""
    first_layer: tuple[int, ...] = ()
    """The layer that runs first. A scan may go in reverse."""
    roles: tuple[str, ...] = ()
    """In attention, what lhs and rhs are: "q" and "k", or "p" and "v", in either order."""
    has_two_weights: bool = False
    """Whether both operands come from `params`."""
    has_own_gradient: bool = False
    """Whether the function differentiates a marked value itself, or by a custom rule."""
    split: Experts | None = None
    """How it falls into one dot for each expert, if it holds several or is ragged."""
    group_sizes: Array | None = None
    """A ragged dot's third operand, which the interpreter fills in when it gets there."""
    directory: Directory = dataclasses.field(default_factory=Directory, repr=False)
    """The sites of the whole function, among which it has its label."""

    @property
    def layers(self) -> tuple[int, ...]:
        """How many layers each scan over layers has."""
        return tuple(self.loops[place] for place in self.layer_loops)

    @functools.cached_property
    def path(self) -> str:
        """The names as one pattern."""
        return self.directory.path(self)

    @functools.cached_property
    def label(self) -> str:
        """The pattern for this site and no other, but for gradients that follow it."""
        return self.directory.label(self)

    def pattern(self, layer: Sequence[int] = ()) -> str:
        """The pattern for one layer of this site: an index for each of `layers`."""
        return self.label + ("@" + ",".join(map(str, layer)) if len(layer) else "")

    @property
    def is_mark(self) -> bool:
        """Whether it is no product, but a value that the model marks with `checkpoint_name`."""
        return is_mark(self.eqn)

    @property
    def experts(self) -> tuple[int, ...]:
        """How many experts lie along each of their axes. State has these axes after `loops`."""
        return self.split.counts(*map(shape_of, self.eqn.invars)) if self.split else ()

    @property
    def token_axes(self) -> tuple[int | None, ...]:
        """A ragged dot's ragged axis in one expert's input, weight and result, if they have it."""
        assert self.split is not None
        *operands, result = self.split.token_axes
        return (*self.ordered(operands), result)

    @functools.cached_property
    def one_expert(self) -> "Site":
        """The plain dot of one expert with all the tokens; without experts, the site itself."""
        if self.split is None:
            return self
        shapes = self.split.shapes_of_one(*map(shape_of, self.eqn.invars))
        return site_of_one(self, *map(jax.ShapeDtypeStruct, shapes, (jnp.float32,) * 2))

    @property
    def result(self) -> jax.core.ShapedArray:
        """The type of its result."""
        return self.eqn.outvars[0].aval  # type: ignore[return-value]

    @property
    def stored(self) -> Format | None:
        """The weight's format, if it comes straight from the codes of `QArray`s."""
        formats = [view.stored for view in self.weight]
        return formats[0] if formats and None not in formats else None

    @property
    def is_integer(self) -> bool:
        operands = self.eqn.invars[:2]
        return is_readable_product(self.eqn) and not any(_is(v, jnp.inexact) for v in operands)

    @property
    def obstacle(self) -> str | None:
        """Why no recipe can apply, if none can."""
        if not (is_readable_product(self.eqn) or self.is_mark):
            return f"inside {self.eqn.primitive.name}"
        for var in self.eqn.invars:
            dtype = var.aval.dtype  # type: ignore[attr-defined]
            if _is(var, jnp.complexfloating) or dtype == jnp.float64:
                return f"in {dtype}"
        return None

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the input, the weight and the result."""
        operands = [shape_of(var) for var in self.eqn.invars[:2]]
        return (*self.ordered((*operands, (), ())[:2]), shape_of(self.eqn.outvars[0]))

    def contracted(self, side: int) -> tuple[int, ...]:
        """The summed axes of lhs (0) or rhs (1). A kernel's are space, then input channels."""
        if self.eqn.primitive is not conv_general_dilated_p:
            return tuple(map(int, dot_numbers(self.eqn)[0][side]))
        numbers = self.eqn.params["dimension_numbers"]
        return (*numbers[side][2:], numbers[side][1])

    @property
    def flops(self) -> int:
        """Two for each multiply-add, over all repeats."""
        return self.repeats * _flops(self.eqn)

    @property
    def operation(self) -> Bilinear:
        if self.is_mark:
            return Identity.of_rank(len(self.shapes[0]))
        if is_ragged(self.eqn):
            return self.one_expert.operation
        lhs, rhs = (shape_of(var) for var in self.eqn.invars)
        if self.eqn.primitive is conv_general_dilated_p:
            return Convolution.of(lhs, rhs, self.eqn.params)
        numbers = self.eqn.params["dimension_numbers"]
        return Dot.of(len(lhs), len(rhs), numbers, ("lhs", "rhs")[self.weight_side])

    def ordered(self, pair: Sequence[Any]) -> tuple[Any, Any]:
        """(lhs, rhs) as (input, weight), or the other way round."""
        return pair[1 - self.weight_side], pair[self.weight_side]

    def plain(self, lhs: Array, rhs: Array) -> Array:
        """The product as the function wrote it."""
        operands = (lhs, rhs, self.group_sizes)[: len(self.eqn.invars)]
        return self.eqn.primitive.bind(*operands, **self.eqn.params)

    def quantized(
        self, lhs: Array, rhs: Array, recipe: Recipe, key: Any = None, slot: Slot | None = None
    ) -> Any:
        """The product under a recipe, in the dtype and sharding that the function asked for."""

        def one(site: Site, lhs: Array, rhs: Array, key: Any, slot: Slot | None) -> Array:
            operands, operation = site.ordered((lhs, rhs)), site.operation
            if isinstance(operation, Identity) and isinstance(recipe, ForValue):
                operation = dataclasses.replace(operation, axis=recipe.axis)
            return product_like(site.result, operation, recipe, *operands, key, slot)

        found = each_expert(one, self, as_float(lhs), as_float(rhs), key, slot)
        if not self.is_mark:
            return found
        # A checkpoint policy that saves this name then saves the rounded value.
        if isinstance(found, tuple):
            return self.plain(found[0], rhs), found[1]
        return self.plain(found, rhs)


def dot_numbers(eqn: core.JaxprEqn) -> lax.DotDimensionNumbers:
    """Of a dot, ragged or not."""
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    return ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]


def as_float(x: Any) -> Array:
    """Integers and 8-bit floats can be operands too."""
    x = jnp.asarray(x)
    return x if x.dtype in (jnp.bfloat16, jnp.float16) else x.astype(jnp.float32)


def _is(var: Any, kind: Any) -> bool:
    return jnp.issubdtype(var.aval.dtype, kind)


def _flops(eqn: core.JaxprEqn) -> int:
    """For a product that cannot be quantized, as far as the equation shows them."""
    numbers = eqn.params.get("ragged_dot_dimension_numbers")
    if eqn.primitive is conv_general_dilated_p:
        kernel = shape_of(eqn.invars[1])
        summed = [kernel[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:]]
        # The zeros that a transposed convolution puts between its inputs cost nothing.
        depth = math.prod(summed) / math.prod(eqn.params["lhs_dilation"])
    elif eqn.primitive is dot_general_p or numbers is not None:
        contracted = dot_numbers(eqn)[0][0]
        depth = math.prod(shape_of(eqn.invars[0])[axis] for axis in contracted)
        if numbers and numbers.lhs_ragged_dimensions[0] in contracted:
            depth /= max(1, shape_of(eqn.invars[2])[-1])  # The groups share the sum's terms.
    else:
        return sum(_flops(e) for inner in core.jaxprs_in_params(eqn.params) for e in inner.eqns)
    return round(2 * depth * math.prod(shape_of(eqn.outvars[0])))
