"""What keeps a site from following a recipe."""

from roundel.arrays.quantize import Quantizer
from roundel.ops.conv import Convolution
from roundel.ops.recipe import Recipe
from roundel.rewrite import padding
from roundel.rewrite.sites import Site, is_ragged


def refusal(recipe: Recipe, site: Site) -> str | None:
    """Why the site cannot follow the recipe, if it cannot."""
    if site.obstacle:
        return f"It is computed {site.obstacle}, which cannot be quantized."
    if is_ragged(site.eqn) and (harm := padding.harm(recipe, site.origin or site)):
        return f"An expert's tokens are padded with zeros, {harm}"
    # The forward site stands for its gradients, whose groups lie on other axes.
    if isinstance(operation := (site.origin or site).operation, Convolution):
        try:
            operation.check(recipe)
        except ValueError as error:
            return str(error)
    return None


def rounds_only_weights(recipe: Recipe) -> bool:
    return quantizes_only_weights(recipe) and not any(each.accumulator for each in recipe.passes)


def quantizes_only_weights(recipe: Recipe) -> bool:
    """Whether no other operand has a quantizer. It may round its sums too."""
    weights = (recipe.forward.right, recipe.input_grad.right)
    return len(recipe.quantizers) == sum(isinstance(each, Quantizer) for each in weights)
