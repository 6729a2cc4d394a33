"""The settings of learned rounding."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from roundel.configs import Config
from roundel.learned.losses import Loss, asks_for
from roundel.learned.names import Named, as_named, split_name
from roundel.learned.presets import PRESETS
from roundel.learned.relaxations import Fractional, Relaxation
from roundel.learned.tuning import Tuning
from roundel.nesting import limited_nesting
from roundel.spelling import did_you_mean, plain_name

TARGETS = ("offsets", "scales", "clipping", "ranges", "params")
MOST_STEPS = 10**7
"""A stage draws all of its batches before its first step."""
_BY_NAME = ("optimizer", "schedule", "loss", "relaxation")


Tunings = Tuning | tuple[Tuning, ...] | None
_SIGN_DESCENT = Tuning()


@dataclasses.dataclass(frozen=True)
class RoundingConfig(Config):
    """The settings of learned rounding. docs/learned-settings.md has more on each.

    Args:
      steps: the steps of tuning for each block, after the start.
      batch_size: the samples in a step.
      start: the codes that tuning starts from: "nearest"; "search", with the best scale for each
        block; "gptq"; or "yaqa", the two-sided solver.
      damping: what GPTQ adds to the Hessian's diagonal, as a share of its mean.
      relaxation: how an offset steers a weight's rounding: a name, or a `Relaxation`.
      loss: a name or a function, or a list of them that is summed.
      offsets: how each weight's rounding is tuned: a `Tuning`, a tuple of them, or None for not at
        all. The next four take the same.
      scales: tunes a factor on each block's scale, which leaves its codes alone.
      clipping: tunes factors on each block's lowest and highest value. Scale and codes follow.
      ranges: tunes each block's range, in the weights' units. Scale and codes follow.
      params: tunes the leaves themselves: biases, norms, or the float weights under the codes.
      saturated_gradient: with "masked", a weight beyond the grid's ends gets no gradient. With
        "straight" it does.
      sampling: "shuffle" for shuffled passes over the samples, or "replace" for independent draws.
      keep_best: return the weights with the best score. If false, those of the last step.
      score_every, score_batches: how often the stored weights are scored, and on how many batches.
      precision: the dtype of the products' operands. "auto" is bfloat16 where the device has units
        for it, and otherwise float32.
      device_bytes: NumPy data above this size goes to the device in parts of at most this size.
      probe_size: for "yaqa", the rows that measure each layer's Fisher matrix, as a multiple of the
        weight's shorter side.
      model_steps: the steps of the whole-model stage, which tunes all blocks together.
      model_batch_size: the samples in each of those steps. By default it is `batch_size`.
      solver_steps: for "yaqa", the steps of ADMM that refine each layer's solution.

    >>> config = RoundingConfig.from_options(["preset=AutoRound", "offsets.optimizer.momentum=0.9"])
    >>> config.start, config.offsets.optimizer
    ('nearest', 'sign_sgd {"momentum": 0.9}')
    """

    steps: int = 200
    batch_size: int = 8
    start: Literal["nearest", "search", "gptq", "yaqa"] = "gptq"
    damping: float = 0.01
    relaxation: Any = "identity"
    loss: Any = "mse"
    offsets: Tunings = _SIGN_DESCENT
    scales: Tunings = _SIGN_DESCENT
    clipping: Tunings = None
    ranges: Tunings = None
    params: Tunings = None
    saturated_gradient: Literal["straight", "masked"] = "masked"
    sampling: Literal["shuffle", "replace"] = "shuffle"
    keep_best: bool = True
    score_every: int = 50
    score_batches: int = 2
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device_bytes: int = 2**28
    probe_size: int = 14
    model_steps: int = 0
    model_batch_size: int | None = None
    solver_steps: int = 40

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = ("batch_size", "score_every", "score_batches", "device_bytes", "probe_size")
        steps = ("steps", "model_steps", "solver_steps")
        bounds = dict.fromkeys((*counts, "model_batch_size"), 1) | dict.fromkeys(steps, 0)
        for name, least in bounds.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}.")
        for name in steps:
            if (value := getattr(self, name)) > MOST_STEPS:
                raise ValueError(f"{name} must be at most {MOST_STEPS:,}, not {value}.")
        if self.damping <= 0:
            raise ValueError(f"damping must be positive, not {self.damping}.")
        needs = {
            "damping": (self.start != "yaqa", 'is not read by start="yaqa", which has its own'),
            "probe_size": (self.start == "yaqa", 'needs start="yaqa"'),
            "solver_steps": (self.start == "yaqa", 'needs start="yaqa"'),
            "model_batch_size": (self.model_steps > 0, "needs model_steps"),
        }
        for name, (is_read, reason) in needs.items():
            if not is_read and getattr(self, name) != getattr(RoundingConfig, name):
                raise ValueError(f"{name} {reason}. Leave it out.")
        listed = self.loss if isinstance(self.loss, list | tuple) else [self.loss]
        object.__setattr__(self, "loss", tuple(as_named("loss", each) for each in listed))
        object.__setattr__(self, "relaxation", as_named("relaxation", self.relaxation))
        if not listed or not all(map(callable, self.losses())):
            raise ValueError(f"loss must be names or functions, one at least, not {listed!r}.")
        if not isinstance(self.relaxed(), Relaxation):
            raise ValueError(
                f"relaxation must be a name or a roundel.Relaxation, not {self.relaxation!r}."
            )
        regularised = any(asks_for(loss, "fractions") for loss in self.losses())
        if regularised and not self._is_fractional:
            raise ValueError(
                f"The relaxation {self.relaxation!r} has no soft fractions to regularise. Use "
                '"hard_sigmoid" or "sigmoid", or drop the regulariser.'
            )
        self.tunings()

    def relaxed(self) -> Relaxation:
        return _built(self.relaxation)

    def losses(self) -> tuple[Loss, ...]:
        return tuple(part for loss in self.loss for part in _as_tuple(_built(loss)))

    def tunings(self) -> list[tuple[str, Tuning]]:
        """Each `Tuning` with its learning rate filled in, after the name of what it tunes."""
        # Sign descent covers about half of these distances. Solved codes want little moving.
        is_solved = self.start in ("gptq", "yaqa")
        offsets = (0.3 if is_solved else 1) * (10 if self._is_fractional else 1)
        rates = {"offsets": f"{offsets}/steps", "scales": "0.1/steps", "clipping": "1/steps"}
        return [
            (kind, tuning.with_default_rate(rates.get(kind), kind))
            for kind in TARGETS
            for tuning in _as_tuple(getattr(self, kind))
        ]

    @property
    def _is_fractional(self) -> bool:
        return isinstance(self.relaxed(), Fractional)

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> Self:
        """Give "yaqa", "autoround", "brevitas_llm", "brevitas_llm_scales" or "brevitas_vision"."""
        return cls.from_dict({"preset": name}, **overrides)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any], **overrides: Any) -> Self:
        """As `Config.from_dict`. The key "preset" gives the settings that the others change."""
        own = {key: value for key, value in settings.items() if plain_name(key) != "preset"}
        names = [value for key, value in settings.items() if key not in own]
        name = plain_name(overrides.pop("preset", names[-1] if names else "default"))
        if name not in PRESETS:
            raise ValueError(
                f"Unknown preset {name!r}.{did_you_mean(name, PRESETS)} "
                f"The presets are {', '.join(PRESETS)}."
            )
        base = super().from_dict(PRESETS[name]).to_dict()
        return super().from_dict(_merged(_merged(base, own), overrides))

    @classmethod
    def from_options(
        cls, options: Iterable[str], file: str | os.PathLike[str] | None = None
    ) -> Self:
        """Read `key=value` words from a command line, on top of `file` if one is given.

        Dots reach inside a setting, and a value that starts with `{` or `[` is JSON.
        """
        pairs = [_option(word) for word in ([options] if isinstance(options, str) else options)]
        preset = {path[0]: value for path, value in pairs if path == ["preset"]}
        start = cls.from_dict(preset) if file is None else cls.from_file(file, **preset)
        settings = start.to_dict()
        for path, value in pairs:
            for key in reversed(path):
                value = {key: value}
            settings = settings if path == ["preset"] else _merged(settings, value)
        return super().from_dict(settings)

    def to_dict(self) -> dict[str, Any]:
        """The settings and their version. They fit JSON unless objects stand in for names."""
        return {"version": self.VERSION, **_written(self)}


def _written(value: Any) -> Any:
    if isinstance(value, Config):
        return {f.name: _written(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if type(value) is tuple:
        return _written(value[0]) if len(value) == 1 else [_written(item) for item in value]
    return value.to_dict() if isinstance(value, Named) else value


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Tables change key by key, but a new name starts from its own default options."""
    merged, seen = dict(base), set()
    for written, value in changes.items():
        key = plain_name(written)
        if key in seen:
            raise ValueError(f"The key {key!r} is given twice. Keep one.")
        seen.add(key)
        old = merged.get(key)
        if key in _BY_NAME and isinstance(old, str) and isinstance(value, Mapping):
            old = split_name(old)
        if isinstance(old, Mapping) and isinstance(value, Mapping) and "name" not in value:
            value = {**old, **value} if key in _BY_NAME else _merged(old, value)
        merged[key] = value
    return merged


def _option(word: str) -> tuple[list[str], Any]:
    key, equals, text = (part.strip() for part in word.partition("="))
    if not equals or not key:
        raise ValueError(f"Cannot read the option {word!r}. Write key=value, as in steps=100.")
    try:
        with limited_nesting(f"The value of {key}"):
            value = json.loads(text) if text.startswith(("{", "[")) else text
    except json.JSONDecodeError as error:
        raise ValueError(f"The value of {key} is not JSON ({error}): {text}") from None
    return [plain_name(part) for part in key.lstrip("-").split(".")], value


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return () if value is None else value if isinstance(value, tuple) else (value,)


def _built(value: Any) -> Any:
    return value.build() if isinstance(value, Named) else value
