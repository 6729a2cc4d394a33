"""What keeps a site from following a recipe."""

import functools

import jax
import numpy as np

from roundel.arrays.quantize import FunctionQuantizer, Quantizer
from roundel.formats.elements import FixedPoint, Float
from roundel.ops.conv import Convolution
from roundel.ops.recipe import Operand, Recipe
from roundel.ops.stateful import LearnedStep, StatefulQuantizer
from roundel.rewrite.sites import Site, is_ragged


def refusal(recipe: Recipe, site: Site) -> str | None:
    """Why the site cannot follow the recipe, if it cannot."""
    if site.obstacle:
        return f"It is computed {site.obstacle}, which cannot be quantized."
    if is_ragged(site.eqn) and not any(map(_keeps_zero, _summed_over_tokens(recipe, site))):
        return (
            "An expert's tokens are padded with zeros, and this recipe rounds zero to something "
            "else in both operands of a sum over tokens. Give one of them a format with a zero."
        )
    # The forward site stands for its gradients, whose groups lie on other axes.
    if isinstance(operation := (site.origin or site).operation, Convolution):
        try:
            operation.check(recipe)
        except ValueError as error:
            return str(error)
    return None


def _summed_over_tokens(recipe: Recipe, site: Site) -> list[Operand]:
    """The quantizers of the pass that contracts a ragged dot's ragged axis."""
    split = (site.origin or site).split
    if split is not None and split.ragged in split.contracted:
        return [recipe.forward.left, recipe.forward.right]
    own = recipe.weight_grad.left, recipe.weight_grad.right
    earlier = recipe.input_grad.left, recipe.forward.left
    return [first if x == "reuse" else x for x, first in zip(own, earlier, strict=True)]


@functools.lru_cache(maxsize=256)
def _keeps_zero(quantizer: Operand) -> bool:
    if not isinstance(quantizer, Quantizer):
        return True
    if isinstance(quantizer, StatefulQuantizer):
        return not (isinstance(quantizer, LearnedStep) and quantizer.bits == 2)
    element = getattr(quantizer.grid_format, "element", quantizer.grid_format)
    if not isinstance(quantizer, FunctionQuantizer) and isinstance(element, FixedPoint | Float):
        return True
    with jax.ensure_compile_time_eval():
        return not quantizer(np.eye(2, dtype=np.float32), jax.random.key(0))[0, 1]


def rounds_only_weights(recipe: Recipe) -> bool:
    weights = (recipe.forward.right, recipe.input_grad.right)
    is_summed = any(each.accumulator for each in recipe.passes)
    return not is_summed and len(recipe.quantizers) == sum(
        isinstance(w, Quantizer) for w in weights
    )
