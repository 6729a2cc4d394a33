"""Recipes by name."""

import re
from collections.abc import Callable

from roundel.formats.names import check_name_length, parse_format
from roundel.ops.recipe import Recipe
from roundel.spelling import did_you_mean

PRESETS: dict[str, Callable[[], Recipe]] = {
    "hbfp8": lambda: Recipe.hbfp(7),
    "hbfp6": lambda: Recipe.hbfp(5),
    "hbfp4": lambda: Recipe.hbfp(3),
    "mxfp8": Recipe.mxfp8,
    "mxfp6": Recipe.mxfp6,
    "mxfp4": Recipe.mxfp4,
    "nvfp4": Recipe.nvfp4,
    "fp8": Recipe.fp8,
    "int8": Recipe.int8,
    "fixed-point": Recipe.fixed_point,
    "weights-only": Recipe.weights_only,
}


def parse_recipe(name: str) -> Recipe:
    """A preset (`hbfpN` at any width), `weights:FORMAT`, or any format's name for every operand.

    >>> parse_recipe("HBFP6") == Recipe.hbfp(5), str(parse_recipe("weights:mxfp4"))
    (True, 'weights:mxfp4')
    """
    check_name_length(name)
    key = name.strip().lower()
    if preset := PRESETS.get(key.replace("_", "-")):
        return preset()
    if match := re.fullmatch(r"hbfp(\d+)", key):
        return Recipe.hbfp(int(match[1]) - 1)
    if key.startswith("weights:"):
        return Recipe.weights_only(key.removeprefix("weights:"))
    try:
        return Recipe.uniform(parse_format(key))
    except ValueError as error:
        hint = did_you_mean(key, PRESETS) or f" Those are {', '.join(PRESETS)}."
        raise ValueError(f"{name!r} is no preset.{hint} Nor is it a format: {error}") from None


def as_recipe(recipe: Recipe | str) -> Recipe:
    """A recipe, from itself or from its name."""
    if isinstance(recipe, str):
        return parse_recipe(recipe)
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"A Recipe is needed, such as roundel.Recipe.hbfp(), the name 'mxfp8' or "
            f"Recipe.uniform(format), not {recipe!r}."
        )
    return recipe
