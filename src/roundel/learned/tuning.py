"""An optimizer and a schedule for one kind of variable."""

import dataclasses
import re
import sys
from collections.abc import Callable
from typing import Any

import optax

from roundel.configs import Config
from roundel.learned.names import Named, as_named, coerce
from roundel.rules import matches


@dataclasses.dataclass(frozen=True)
class Tuning(Config):
    """How one kind of variable is tuned.

    Attributes:
      optimizer: a name, a function of the learning rate, or a finished optax transformation.
      learning_rate: a positive number, or text such as "0.3/steps". None suits sign descent on
        offsets, scales or clipping, and is the only choice for a finished transformation.
      schedule: a name, or a function from the step to a factor on the learning rate. None is
        "linear", from 1 to 0; a finished transformation then runs as it is.
      leaves: the parameters that this applies to: patterns, or a predicate of a leaf's path.
    """

    optimizer: Any = "sign_sgd"
    learning_rate: str | float | None = None
    schedule: Any = None
    leaves: Any = "*"

    def __post_init__(self) -> None:
        super().__post_init__()
        for kind in ("optimizer", "schedule"):
            object.__setattr__(self, kind, as_named(kind, getattr(self, kind)))
        if not callable(self.leaves):
            listed = self.leaves if isinstance(self.leaves, list | tuple) else [self.leaves]
            if not listed or not all(isinstance(each, str | re.Pattern) for each in listed):
                raise ValueError(f"leaves must be patterns or a predicate, not {self.leaves!r}.")
            object.__setattr__(self, "leaves", tuple(listed))
        if self._is_finished and self.learning_rate is not None:
            raise ValueError(
                "A finished optimizer has its own learning rate. Leave learning_rate out, or "
                "pass the optimizer's factory, such as optax.adam."
            )
        if not self._is_finished and not _builds(self.optimizer):
            raise ValueError(f"optimizer must be a name or optax's, not {self.optimizer!r}.")
        if self.schedule is not None and not _builds(self.schedule):
            raise ValueError(f"schedule must be a name or a function, not {self.schedule!r}.")
        rate = self._peak_rate(1)
        if isinstance(self.learning_rate, str) and "/" not in self.learning_rate:
            object.__setattr__(self, "learning_rate", rate)
        for named in (self.optimizer, self.schedule):
            if isinstance(named, Named):
                named.build(1)

    def selects(self, name: str) -> bool:
        if callable(self.leaves):
            return bool(self.leaves(name))
        return any(matches(pattern, name) for pattern in self.leaves)

    def with_default_rate(self, rate: str | None, kind: str) -> "Tuning":
        if self._is_finished or self.learning_rate is not None:
            return self
        if rate is None:
            raise ValueError(f"Give the tuning of {kind} a learning_rate, in the weights' units.")
        return dataclasses.replace(self, learning_rate=rate)

    def at_step(self, step: Any, steps: int) -> optax.GradientTransformation:
        """The optimizer for one step. Its state does not hold the schedule, so skips do not lag."""
        default = as_named("schedule", "constant" if self._is_finished else "linear")
        schedule = self.schedule or default
        factor = (schedule.build(max(steps, 1)) if isinstance(schedule, Named) else schedule)(step)
        if self._is_finished:
            return optax.chain(self.optimizer, optax.scale(factor))
        factory = self.optimizer.build if isinstance(self.optimizer, Named) else self.optimizer
        return factory(self._peak_rate(steps) * factor)

    @property
    def _is_finished(self) -> bool:
        return isinstance(self.optimizer, optax.GradientTransformation)

    def _peak_rate(self, steps: int) -> float:
        written = "1/steps" if self.learning_rate is None else str(self.learning_rate)
        number, per_step = re.subn(r"/\s*steps$", "", written.lower())
        rate = coerce(number)
        if type(rate) not in (int, float) or not 0 < rate <= sys.float_info.max:
            raise ValueError(
                'learning_rate must be a positive number, or text such as "0.3/steps", '
                f"not {self.learning_rate!r}."
            )
        return float(rate / max(steps, 1) if per_step else rate)


def _builds(value: Named | Callable[..., Any]) -> bool:
    return isinstance(value, Named) or callable(value)
