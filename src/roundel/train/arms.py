"""The arms of a comparison: how each one multiplies, and how it stores weights and state."""

import dataclasses
import re

import optax

from roundel.formats.scaled import BFP
from roundel.ops.names import parse_recipe
from roundel.ops.recipe import Recipe
from roundel.optim.grid import on_grid, with_shadow
from roundel.optim.run_config import RunConfig
from roundel.optim.state import quantize_state
from roundel.spelling import did_you_mean

BASELINE = "float32"
MODIFIERS = ("no-shadow", "state8")
TILE = 32
_WIDE_BITS = 15


@dataclasses.dataclass(frozen=True)
class Arm:
    """`recipe` is None in float32. Weights stay in float32 unless there is a `narrow` format."""

    name: str
    recipe: Recipe | None
    narrow: BFP | None
    shadowed: bool
    small_state: bool

    @classmethod
    def parse(cls, name: str) -> "Arm":
        """A recipe's name, then any modifiers, as in `hbfp6+no-shadow`."""
        base, *modifiers = (part.strip() for part in name.lower().split("+"))
        base = BASELINE if base == "fp32" else base
        for modifier in modifiers:
            if modifier not in MODIFIERS:
                hint = did_you_mean(modifier, MODIFIERS)
                raise ValueError(
                    f"Unknown modifier {modifier!r} in {name!r}.{hint} "
                    f"There are: {', '.join(MODIFIERS)}."
                )
        recipe = None if base == BASELINE else parse_recipe(base)
        hybrid = re.fullmatch(r"hbfp(\d+)", base)
        if "no-shadow" in modifiers and not hybrid:
            raise ValueError(f"Only hbfp presets have a shadow. Drop it from {name!r}.")
        narrow = BFP(int(hybrid[1]) - 1, (TILE, TILE)) if hybrid else None
        name = "+".join([base, *sorted(set(modifiers))])
        return cls(name, recipe, narrow, "no-shadow" not in modifiers, "state8" in modifiers)

    def optimizer(self, config: RunConfig, seed: int) -> optax.GradientTransformation:
        def shrink(inner: optax.GradientTransformation) -> optax.GradientTransformation:
            return quantize_state(inner, seed=seed)

        inner = config.optimizer(shrink if self.small_state else None)
        if self.narrow is None:
            return inner
        if not self.shadowed:
            return on_grid(inner, self.narrow, seed=seed)
        wide = BFP(max(_WIDE_BITS, self.narrow.mantissa_bits), self.narrow.block)
        return with_shadow(inner, self.narrow, wide, seed=seed)
