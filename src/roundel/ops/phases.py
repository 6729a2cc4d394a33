"""Recipes that change at given steps."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from roundel.formats.base import is_integer
from roundel.ops.recipe import Recipe
from roundel.rules import RulesLike

RecipeOrRules: TypeAlias = Recipe | str | RulesLike[Recipe | str | None] | None
LAST_STEP = 2**24
"""A state counts its steps in float32, so that it can be differentiated as a whole."""


@dataclasses.dataclass(frozen=True, init=False)
class Phases:
    """A recipe, rules or None for each stretch of a run, under the step at which that begins.

    All phases are compiled into one program.

    Args:
      phases: a dict by each phase's first step. An integer counts steps from 0. A float is a share
        of the `total_steps` that `init_quantizers` is given.

    >>> Phases({0: "nvfp4", 0.9: "mxfp8"}).first_steps(total_steps=1000)
    [0, 900]
    """

    starts: tuple[int | float, ...]
    recipes: tuple[RecipeOrRules, ...]

    def __init__(self, phases: Mapping[int | float, RecipeOrRules]) -> None:
        if not isinstance(phases, Mapping) or len(phases) < 2 or next(iter(phases)) != 0:
            raise ValueError(
                "Phases takes a dict of two or more, of which the first begins at step 0, as in "
                'Phases({0: "nvfp4", 900: "mxfp8"}).'
            )
        for start in phases:
            is_step = is_integer(start) and 0 <= start <= LAST_STEP
            if not is_step and not (isinstance(start, float) and 0 <= start < 1):
                raise ValueError(
                    f"A phase begins at a step up to {LAST_STEP}, or at a share of the run that is "
                    f"below 1.0, not at {start!r}."
                )
        vars(self).update(starts=tuple(phases), recipes=tuple(phases.values()))
        for kind in int, float:
            _require_order([start for start in phases if isinstance(start, kind)])

    @classmethod
    def boosted(cls, tile: int = 8, last: float = 0.01) -> "Phases":
        """Accuracy Boosters: HBFP4, but HBFP6 in the first and the last layer, and everywhere in
        the `last` share of the run. A tile of 8 is a block of 64."""
        if not 0 < last < 1:
            raise ValueError(f"last is a share of the run, above 0 and below 1, not {last!r}.")
        narrow, wide = Recipe.hbfp(3, tile), Recipe.hbfp(5, tile)
        return cls({0: [("@first", wide), ("@last", wide), ("*", narrow)], 1 - last: wide})

    def first_steps(self, total_steps: int | None = None) -> list[int]:
        """The step at which each phase begins. A share is rounded down, but not to step 0."""

        def step_of(start: int | float) -> int:
            if not isinstance(start, float) or not start:
                return int(start)
            if total_steps is None or not is_integer(total_steps) or total_steps < 1:
                raise ValueError(
                    f"A phase begins at {start:.1%} of the run, so give init_quantizers the run's "
                    f"total_steps, not {total_steps!r}."
                )
            # 0.29 * 100 is 28.999..., and means 29.
            return max(1, math.floor(round(start * total_steps, 6)))

        steps = [step_of(start) for start in self.starts]
        _require_order(steps)
        if steps[-1] > LAST_STEP:
            raise ValueError(f"A phase can begin at step {LAST_STEP} at most, not {steps[-1]}.")
        return steps


def _require_order(starts: Sequence[int | float]) -> None:
    if list(starts) != sorted(set(starts)):
        raise ValueError(f"Each phase must begin after the one before, but they begin at {starts}.")
