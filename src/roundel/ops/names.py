"""Recipes by name."""

import re
from collections.abc import Callable

from roundel.formats.names import check_name_length, parse_format
from roundel.ops.phases import Phases
from roundel.ops.recipe import Recipe
from roundel.rules import as_rules
from roundel.spelling import did_you_mean

PRESETS: dict[str, Callable[[], Recipe]] = {
    "hbfp8": lambda: Recipe.hbfp(7),
    "hbfp6": lambda: Recipe.hbfp(5),
    "hbfp4": lambda: Recipe.hbfp(3),
    "mxfp8": Recipe.mxfp8,
    "mxfp6": Recipe.mxfp6,
    "mxfp4": Recipe.mxfp4,
    "mxfp4-sr": Recipe.mxfp4_sr,
    "nvfp4": Recipe.nvfp4,
    "quartet2": Recipe.quartet2,
    "fp8": Recipe.fp8,
    "fp8-delayed": Recipe.fp8_delayed,
    "fp8-block": Recipe.fp8_block,
    "int8": Recipe.int8,
    "fixed-point": Recipe.fixed_point,
    "weights-only": Recipe.weights_only,
    "bitnet": Recipe.bitnet,
    "lsq4": lambda: Recipe.lsq(4),
    "lsq3": lambda: Recipe.lsq(3),
    "lsq2": lambda: Recipe.lsq(2),
}
PHASED_PRESETS: dict[str, Callable[[], Phases]] = {"hbfp4-boosted": Phases.boosted}
"""Those that treat layers and steps apart, and so stand for a whole model's rules."""


def parse_recipe(name: str) -> Recipe:
    """A preset (`hbfpN` and `lsqN` at any width), `weights:FORMAT`, or a format for all operands.

    `@ACCUMULATOR` may follow, as in `fp8@h100`.

    >>> parse_recipe("HBFP6") == Recipe.hbfp(5), str(parse_recipe("weights:mxfp4"))
    (True, 'weights:mxfp4')
    """
    check_name_length(name)
    key = name.strip().lower()
    if "@" in key:
        recipe, _, accumulator = key.partition("@")
        return parse_recipe(recipe).with_accumulator(accumulator)
    if preset := PRESETS.get(key.replace("_", "-")):
        return preset()
    if match := re.fullmatch(r"hbfp(\d+)", key):
        return Recipe.hbfp(int(match[1]) - 1)
    if match := re.fullmatch(r"lsq(\d+)", key):
        return Recipe.lsq(int(match[1]))
    if as_phases(key):
        raise ValueError(
            f"{name!r} changes by layer and by step, so it is no single recipe. Give it to "
            "quantize_matmuls in place of the rules."
        )
    if key.startswith("weights:"):
        return Recipe.weights_only(key.removeprefix("weights:"))
    try:
        return Recipe.uniform(parse_format(key))
    except ValueError as error:
        names = [*PRESETS, *PHASED_PRESETS]
        hint = did_you_mean(key, names) or f" Those are {', '.join(names)}."
        raise ValueError(f"{name!r} is no preset.{hint} Nor is it a format: {error}") from None


def as_phases(value: object) -> Phases | None:
    """Phases, from themselves or from their name. None for anything else."""
    if isinstance(value, str):
        name, at, accumulator = value.strip().lower().partition("@")
        if not (preset := PHASED_PRESETS.get(name.replace("_", "-"))):
            return None
        return with_accumulator(preset(), accumulator) if at else preset()
    return value if isinstance(value, Phases) else None


def with_accumulator(phases: Phases, accumulator: str) -> Phases:
    """Every recipe of every phase, with this accumulator."""

    def summed(recipe: Recipe | str | None) -> Recipe | str | None:
        return None if recipe is None else as_recipe(recipe).with_accumulator(accumulator)

    rules = (as_rules(each).map(summed) for each in phases.recipes)
    return Phases(dict(zip(phases.starts, rules, strict=True)))


def as_recipe(recipe: Recipe | str) -> Recipe:
    """A recipe, from itself or from its name."""
    if isinstance(recipe, str):
        return parse_recipe(recipe)
    if isinstance(recipe, Phases):
        raise TypeError(
            "Phases go to quantize_matmuls, around the rules and not inside them. Elsewhere, give "
            "one of their `recipes`."
        )
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"A Recipe is needed, such as roundel.Recipe.hbfp(), the name 'mxfp8' or "
            f"Recipe.uniform(format), not {recipe!r}."
        )
    return recipe
