"""Backward products that a function holds itself: in its custom rules, or from its own `jax.grad`.

Each is paired with the forward product that it differentiates, and follows that one's recipe.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend import source_info_util
from jax.extend.core.primitives import conv_general_dilated_p
from jaxtyping import Array

from roundel.arrays import noise
from roundel.ops.bilinear import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from roundel.ops.placing import earlier, operand_at, prepare
from roundel.ops.recipe import Operand, Pass, Recipe
from roundel.ops.slots import Slot
from roundel.rewrite import probes
from roundel.rewrite.origins import Flow, Origin, is_weight, shape_of
from roundel.rewrite.sites import RECOMPUTED, Site, as_float, is_ragged, scopes_in


def recognise(
    site: Site,
    origins: Sequence[Origin],
    stack: Sequence[Any],
    before: Sequence[Site],
    forward_rule: Sequence[Site],
) -> Site:
    """The site as a backward one, if it is; then its `weight_side` is not the cotangent's."""
    marks = [s.name for s in stack if s.name in ("transpose", RECOMPUTED)]
    in_rule = Flow.COTANGENT in origins
    if not in_rule and (forward_rule or marks[-1:] != ["transpose"]):
        return site
    origin = _counterpart(site, forward_rule if in_rule else before, before)
    if origin is None:
        return site
    convolves = site.eqn.primitive is conv_general_dilated_p
    shapes = [shape_of(var) for var in (*site.eqn.invars, *site.eqn.outvars)]
    if in_rule:
        other = 1 - origins.index(Flow.COTANGENT)
    elif any(map(is_weight, origins[:2])):
        other = int(is_weight(origins[1]))
    elif convolves:
        other = int(shapes[2] != origin.shapes[1])
    elif is_ragged(site.eqn):  # Here JAX puts the input before the cotangent.
        other = int(len(shapes[1]) > len(shapes[0]))
    else:  # JAX puts the cotangent first; a rule that a person wrote may not.
        other = int(shapes[0] == origin.shapes[2] or shapes[1] != origin.shapes[2])
    if origin.weight:
        by_weight = is_weight(origins[other])
    else:
        is_input = site.eqn.invars[other] is origin.ordered(origin.eqn.invars)[0]
        by_weight = shapes[other] == origin.shapes[1] and not is_input
    # A scan's transpose may slice no weight, and still be over the same layers.
    stacked = origin if origin.loops == site.loops else site
    return dataclasses.replace(
        site,
        layer_loops=stacked.layer_loops,
        names=origin.names,
        weight=origin.weight,
        weight_side=1 if convolves else other,
        stage=INPUT_GRAD if by_weight else WEIGHT_GRAD,
        origin=origin,
        cotangent_side=1 - other,
    )


def restated(
    site: Site, lhs: Array, rhs: Array, recipe: Recipe, key: Any
) -> tuple[Array, Array, Pass]:
    """The backward pass of `recipe` as a forward pass of this site, and its two operands."""
    if any(quantizer.gradient == "masked" for quantizer in recipe.quantizers):
        raise ValueError(
            f"The function holds its own backward product at {site.path}, which {recipe} could "
            "not mask. Take the gradient outside quantize_matmuls, or give the site another recipe."
        )
    spec = recipe.passes[site.stage]
    firsts = [operand_at(recipe, earlier(2 * site.stage + side)) for side in (0, 1)]
    operands = [lhs, rhs]
    fresh: list[Operand] = [None, None]
    sides = (site.cotangent_side, 1 - site.cotangent_side)
    for side, operand, first in zip(sides, (spec.left, spec.right), firsts, strict=True):
        if operand != "reuse":
            fresh[side] = operand
        requantized = spec.requantize and side != site.cotangent_side
        if first is not None and (operand == "reuse" or requantized):
            operands[side] = _earlier_copy(site, side, first, operands[side], key)
    left, right = site.ordered(fresh)
    return (
        operands[0],
        operands[1],
        dataclasses.replace(spec, left=left, right=right, requantize=False),
    )


def quantized(
    site: Site, lhs: Array, rhs: Array, recipe: Recipe, key: Any, slot: Slot | None = None
) -> Any:
    """A backward site's product, under the pass of `recipe` that it stands for."""
    left, right, spec = restated(site, lhs, rhs, recipe, key)
    # Differentiated once more, it rounds its own cotangent and keeps these operands.
    again = Pass(recipe.input_grad.left, None if spec.hadamard else "reuse")
    if spec.is_exact and again.is_exact:
        return probes.in_float(site, left.astype(lhs.dtype), right.astype(rhs.dtype), slot)
    if slot is None or slot.watcher is None:
        return site.quantized(left, right, Recipe(spec, again, again), key)
    # Its own backward passes are none of the recipe's three.
    slot = Slot(probe=lax.stop_gradient(slot.probe), watcher=slot.watcher)
    result, note = site.quantized(left, right, Recipe(spec, again, again), key, slot)
    return result, probes.restaged(site, note)


def _earlier_copy(site: Site, side: int, quantizer: Operand, x: Array, key: Any) -> Array:
    """The pass that made the copy summed over the axes that this product keeps."""
    stage = INPUT_GRAD if side == site.weight_side else WEIGHT_GRAD
    key = None if key is None else noise.fold(key, 2**16)
    return prepare(site.operation, stage, Pass(None, quantizer), [as_float(x)] * 2, key)[1]


def _counterpart(site: Site, candidates: Sequence[Site], before: Sequence[Site]) -> Site | None:
    """A gradient has the arrays of its product, in other roles.

    JAX keeps no link between the two. Of several such products, take the one with the same scope,
    source line and operand, then go by order: gradients come last layer first.
    """

    def sizes(each: Site) -> list[int]:
        return sorted(math.prod(shape) for shape in each.shapes)

    def source(each: Site) -> tuple[list[str], str]:
        info = each.eqn.source_info
        return scopes_in(info.name_stack.stack), source_info_util.summarize(info)

    def likeness(each: Site) -> tuple[int, ...]:
        shared = any(mine is theirs for mine in site.eqn.invars for theirs in each.eqn.invars)
        same = [a == b for a, b in zip(source(each), source(site), strict=True)]
        return *same, shared, -served[each.names]

    served = collections.Counter(each.names for each in before if each.stage == WEIGHT_GRAD)
    alike = [
        each
        for each in reversed(candidates)
        if each.stage == FORWARD
        and each.eqn.primitive is site.eqn.primitive
        and sizes(each) == sizes(site)
        and (not site.weight or each.names == site.names)
    ]
    return max(alike, key=likeness, default=None)
