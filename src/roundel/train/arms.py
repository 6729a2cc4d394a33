"""The arms of a comparison: how each one multiplies, and how it stores weights and state."""

import dataclasses
import hashlib
import pkgutil
import re
import sys
from pathlib import Path

import optax

from roundel.formats.scaled import BFP
from roundel.ops.names import as_phases, parse_recipe
from roundel.ops.phases import Phases, RecipeOrRules
from roundel.optim.grid import on_grid
from roundel.optim.run_config import RunConfig
from roundel.optim.shadow import with_shadow
from roundel.optim.state import quantize_state
from roundel.rewrite.state import rules_by_phase
from roundel.spelling import did_you_mean

BASELINE = "float32"
MODIFIERS = ("no-shadow", "state8")
TILE = 32
_WIDE_BITS = 15


@dataclasses.dataclass(frozen=True)
class Arm:
    """`recipe` is None in float32. Weights stay in float32 unless there is a `narrow` format."""

    name: str
    recipe: RecipeOrRules | Phases
    narrow: BFP | None
    shadowed: bool
    small_state: bool
    source_sha256: str | None = None
    """Of the user's module that holds the recipe, if one does."""

    @classmethod
    def parse(cls, name: str) -> "Arm":
        """A recipe's name or `module:NAME`, then any modifiers, as in `hbfp6+no-shadow`."""
        base, *modifiers = (part.strip() for part in name.split("+"))
        modifiers = [modifier.lower() for modifier in modifiers]
        for modifier in modifiers:
            if modifier not in MODIFIERS:
                hint = did_you_mean(modifier, MODIFIERS)
                raise ValueError(
                    f"Unknown modifier {modifier!r} in {name!r}.{hint} "
                    f"There are: {', '.join(MODIFIERS)}."
                )
        if ":" in base and not base.lower().startswith("weights:"):
            recipe, digest = _imported(base)
        else:
            base, digest = BASELINE if base.lower() == "fp32" else base.lower(), None
            recipe = None if base == BASELINE else as_phases(base) or parse_recipe(base)
        hybrid = re.fullmatch(r"hbfp(\d+)(@.*)?", base)
        if "no-shadow" in modifiers and not hybrid:
            raise ValueError(f"Only hbfp presets have a shadow. Drop it from {name!r}.")
        narrow = BFP(int(hybrid[1]) - 1, (TILE, TILE)) if hybrid else None
        name = "+".join([base, *sorted(set(modifiers))])
        return cls(
            name, recipe, narrow, "no-shadow" not in modifiers, "state8" in modifiers, digest
        )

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


def _imported(name: str) -> tuple[RecipeOrRules | Phases, str]:
    """The recipe, rules or phases that `module:NAME` names, and the checksum of the module."""
    if str(Path.cwd()) not in sys.path:  # As `python -m` would have it.
        sys.path.append(str(Path.cwd()))
    try:
        recipe = pkgutil.resolve_name(name)
        source = Path(sys.modules[name.partition(":")[0]].__file__ or "").read_bytes()
        if recipe is None:
            raise TypeError("It is None.")
        rules_by_phase(recipe)
    except (ImportError, AttributeError, TypeError, ValueError, OSError) as error:
        raise ValueError(
            f"{name} gives no recipe: {error}. For a Recipe, rules or Phases named RECIPE in "
            "./my_module.py, write my_module:RECIPE."
        ) from None
    return recipe, hashlib.sha256(source).hexdigest()
