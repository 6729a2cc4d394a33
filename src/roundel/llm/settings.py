"""The settings for quantizing a language model, and their presets."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import jax

from roundel.configs import Config
from roundel.learned.config import MOST_STEPS, RoundingConfig
from roundel.learned.products import device_precision
from roundel.spelling import did_you_mean

PRESETS: dict[str, dict[str, Any]] = {
    "nearest": {"method": "nearest", "model_steps": 0},
    # Text that the model writes does the work of scrambled windows, and does it better.
    "fast": {
        "scrambled": 0,
        "written": 0.25,
        "probe_size": 7,
        "model_steps": 0,
        "solver_steps": 16,
    },
    "default": {"scrambled": 0, "written": 2, "probe_size": 21},
    "best": {
        "scrambled": 0,
        "written": 6,
        "probe_size": 42,
        "model_steps": 64,
        "solver_steps": 160,
    },
}
_FIRST_PRESETS: dict[str, dict[str, Any]] = {
    "fast": {"solver_steps": 0, "probe_size": 7, "model_steps": 0},
    "default": {"solver_steps": 0},
    "best": {"solver_steps": 0, "scrambled": 0.5, "probe_size": 28, "model_steps": 128},
}
"""Those of version 0.1.0, with which its unfinished runs go on."""


@dataclasses.dataclass(frozen=True)
class Settings(Config):
    """How a language model is quantized. docs/llm-accuracy.md explains the stages.

    Attributes:
      method: "learned" solves for each block's codes from its layers' statistics. "nearest"
        rounds plainly, and reads no data.
      seed: chooses the probe's noise and the corrupted windows.
      batch_size: the windows that pass through a block at once.
      probe_size: the tokens that measure what each layer's errors cost, over the model's width.
      scrambled: corrupted windows of mostly random tokens, as a share of the calibration's.
      model_steps: steps of Adam on all scales at once, against the float model's outputs.
      model_batch_size: the windows in each of those steps.
      precision: of the operands of matmuls. "auto" is bfloat16 where the device has units for it.
      memory_gib: the most that the whole-model stage may need. By default, 80% of the device's.
      written: more windows, which the model writes, as a share of the calibration's. Most go on
        from a piece of the calibration text. `quantize_pretrained` has them written.
      solver_steps: the steps of ADMM that refine each layer's codes and scales.

    >>> Settings.preset("Fast", seed=3).seed
    3
    """

    method: Literal["learned", "nearest"] = "learned"
    seed: int = 0
    batch_size: int = 4
    probe_size: int = 14
    scrambled: float = 0.25
    model_steps: int = 24
    model_batch_size: int = 2
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    memory_gib: float | None = None
    written: float = 0.0
    solver_steps: int = RoundingConfig.solver_steps

    def __post_init__(self) -> None:
        super().__post_init__()
        least = {"batch_size": 1, "probe_size": 1, "model_batch_size": 1, "seed": 0}
        least |= dict.fromkeys(("scrambled", "written", "model_steps", "solver_steps"), 0)
        for name, bound in least.items():
            if getattr(self, name) < bound:
                raise ValueError(f"{name} must be at least {bound}, not {getattr(self, name)}.")
        # Each of these sizes an array before the first step.
        most = {"batch_size": 4096, "model_batch_size": 4096, "scrambled": 64, "written": 64}
        most |= dict.fromkeys(("model_steps", "solver_steps"), MOST_STEPS)
        for name, bound in most.items():
            if getattr(self, name) > bound:
                raise ValueError(f"{name} must be at most {bound}, not {getattr(self, name)}.")
        if self.memory_gib is not None and self.memory_gib <= 0:
            raise ValueError(f"memory_gib must be positive, not {self.memory_gib}.")
        unread = "seed", "probe_size", "scrambled", "written", "solver_steps"
        if not self.needs_data and (self.model_steps or self._changed(*unread)):
            raise ValueError(
                "Nearest rounding takes no steps and reads no data. Choose the preset nearest, "
                f"and leave {', '.join(unread)} and model_steps as it has them."
            )
        if not self.model_steps and self._changed("model_batch_size", "memory_gib"):
            raise ValueError(
                "model_batch_size and memory_gib are for the whole-model stage, which has no "
                "steps. Remove them, or set model_steps."
            )

    def _changed(self, *names: str) -> bool:
        return any(getattr(self, name) != getattr(Settings, name) for name in names)

    def on_these_devices(self) -> Self:
        """With "auto" decided, and with batches that give each device as many windows."""
        names = ["batch_size", "model_batch_size"][: 1 + bool(self.model_steps)]
        devices = len(jax.local_devices())
        sizes: dict[str, Any] = {n: getattr(self, n) + -getattr(self, n) % devices for n in names}
        precision: Any = device_precision() if self.precision == "auto" else self.precision
        return dataclasses.replace(self, precision=precision, **sizes)

    def config(self) -> RoundingConfig:
        """The engine's settings. The others are about the text, and about this machine."""
        own = self.on_these_devices()
        names = "batch_size", "probe_size", "solver_steps", "model_steps", "precision"
        shared = {name: getattr(own, name) for name in names}
        size = own.model_batch_size if own.model_steps else None
        return RoundingConfig.preset("yaqa", **shared, model_batch_size=size)

    def written_windows(self, samples: int) -> int:
        """How many windows the model is to write for so many of calibration text."""
        return math.ceil(self.written * samples) if self.needs_data else 0

    @property
    def needs_data(self) -> bool:
        return self.method != "nearest"

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> Self:
        """Give "nearest", "fast", "default" or "best", with some settings changed."""
        plain = name.strip().lower()
        if plain not in PRESETS:
            raise ValueError(
                f"Unknown preset {name!r}.{did_you_mean(plain, PRESETS)} "
                f"The presets are {', '.join(PRESETS)}."
            )
        return cls.from_dict(PRESETS[plain], **overrides)

    def resumed(self, preset: str, changes: Mapping[str, Any], stored: object) -> Self:
        """These, unless `stored` are the settings that version 0.1.0 made of the same options."""
        first = _FIRST_PRESETS.get(preset.strip().lower())
        if first is None or not isinstance(stored, dict):
            return self
        earlier = self.from_dict(first | dict(changes))
        return earlier if stored.items() <= earlier.on_these_devices().to_dict().items() else self

    def where_unstored(self) -> dict[str, Any]:
        """What an unfinished run counts as having had, if it is older than a setting.

        The blocks that it has solved rest on its windows, but not on how the others are solved.
        """
        return {"written": 0.0, "solver_steps": self.solver_steps}
