"""Optimizers, schedules, losses and relaxations by name, with their options."""

import dataclasses
import inspect
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import optax

from roundel.learned import losses, relaxations
from roundel.optim.sign_and_cayley import cayley_sgd, sign_sgd
from roundel.spelling import did_you_mean

Kind: TypeAlias = Literal["optimizer", "schedule", "loss", "relaxation"]


def _linear(
    steps: int, start_factor: float = 1.0, end_factor: float = 0.0, total_iters: int | None = None
) -> optax.Schedule:
    return optax.linear_schedule(start_factor, end_factor, total_iters or steps)


def _cosine(steps: int, end_factor: float = 0.0, total_iters: int | None = None) -> optax.Schedule:
    return optax.cosine_decay_schedule(1.0, total_iters or steps, end_factor)


_FROM_OPTAX = "adadelta adagrad adam adamax adamw lamb lion nadam radam rmsprop sgd"
_FACTORIES: dict[str, dict[str, Any]] = {
    "optimizer": {
        "sign_sgd": sign_sgd,
        "cayley_sgd": cayley_sgd,
        **{name: getattr(optax, name) for name in _FROM_OPTAX.split()},
    },
    "schedule": {
        "constant": lambda steps: optax.constant_schedule(1.0),
        "linear": _linear,
        "cosine": _cosine,
    },
    "loss": {
        "mse": losses.SquaredError,
        "token_mse": losses.TokenError,
        "regulariser": losses.Regulariser,
        "regularised_mse": losses.regularised_error,
    },
    "relaxation": {
        "identity": relaxations.Identity,
        "sigmoid": relaxations.Sigmoid,
        "hard_sigmoid": relaxations.HardSigmoid,
    },
}


def register_name(kind: Kind, name: str, factory: Callable[..., Any]) -> None:
    """Let a `RoundingConfig` refer to `factory` by `name`. Options become its keyword arguments.

    Args:
      kind: "optimizer", "schedule", "loss" or "relaxation".
      name: a new name of letters, digits, _ and -.
      factory: builds the object. An optimizer's first takes the learning rate, and a schedule's the
        number of steps.
    """
    if kind not in _FACTORIES:
        raise ValueError(f"kind must be one of {', '.join(_FACTORIES)}, not {kind!r}.")
    if not callable(factory) or not re.fullmatch(r"[\w-]+", name):
        raise ValueError("Give a name of letters, digits, _ and -, and a function that builds it.")
    if taken := _find(kind, name):
        raise ValueError(f"There is already the {kind} {taken!r}. Choose another name.")
    _FACTORIES[kind][name] = factory


@dataclasses.dataclass(frozen=True)
class Named:
    """A registered name with its options, which are kept as JSON so that they hash."""

    kind: Kind
    name: str
    options: str = "{}"

    def build(self, *leading: Any) -> Any:
        factory, options = _FACTORIES[self.kind][self.name], json.loads(self.options)
        known = inspect.signature(factory).parameters
        try:
            for name in options.keys() & known.keys():
                _check_like(known[name].default, name, options[name])
            return factory(*leading, **options)
        except (TypeError, OverflowError) as error:
            raise ValueError(
                f"The {self.kind} {self.name!r} cannot take {self.options}: {error}. "
                f"Its options are: {', '.join(list(known)[len(leading) :]) or 'none'}."
            ) from None

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **json.loads(self.options)}

    def __repr__(self) -> str:
        return repr(self.name if self.options == "{}" else f"{self.name} {self.options}")


def as_named(kind: Kind, value: Any) -> Any:
    """Read `name`, `name {JSON}` or `{"name": name, **options}`. An object stays as it is."""
    if not isinstance(value, str | Mapping):
        return value
    options = dict(split_name(value))
    written = options.pop("name", None)
    if not isinstance(written, str):
        raise ValueError(f'The {kind} {value!r} needs a "name".')
    name = _find(kind, written)
    if name is None:
        raise ValueError(
            f"Unknown {kind} {written!r}.{did_you_mean(written.lower(), _FACTORIES[kind])} The "
            f"names are {', '.join(_FACTORIES[kind])}; roundel.register_name adds more."
        )
    try:
        return Named(kind, name, json.dumps(coerce(options), sort_keys=True))
    except TypeError as error:
        raise ValueError(
            f"The options of {name!r} must be plain values ({error}). Pass the {kind} itself."
        ) from None


def split_name(value: str | Mapping[str, Any]) -> Mapping[str, Any]:
    """Any spelling of a name with its options, as one mapping."""
    if isinstance(value, Mapping):
        return value
    name, text = re.findall(r"^\s*([\w-]*)\s*(.*)$", value, re.DOTALL)[0]
    try:
        options = json.loads(text or "{}")
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise ValueError(
            f"Cannot read {value!r}. Write a name and then its options as a JSON object, as in "
            'adam {"b1": 0.8}.'
        )
    return {"name": name, **options} if name else options


def coerce(value: Any) -> Any:
    """Turn text that spells a number, a boolean or none into one, inside lists and mappings too.

    >>> coerce({"a": ["-1", "1e-3", "TRUE", "None", "inf"], "b": "007"})
    {'a': [-1, 0.001, True, None, inf], 'b': '007'}
    """
    if isinstance(value, Mapping):
        return {key: coerce(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [coerce(item) for item in value]
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if re.fullmatch(r"[+-]?(0|[1-9][0-9]*)", word):
        return int(word)
    if re.fullmatch(r"[+-]?(inf|((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?)", word):
        return float(word)
    return {"true": True, "false": False, "none": None, "null": None}.get(word, value)


def _check_like(default: Any, name: str, value: Any) -> None:
    """Most factories check nothing, and would fail on a wrong type only once they are traced."""
    if isinstance(default, bool) and not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false")
    if isinstance(default, float) and (type(value) not in (int, float) or not math.isfinite(value)):
        raise TypeError(f"{name} must be a finite number")


def _find(kind: str, written: str) -> str | None:
    def plain(name: str) -> str:
        name = re.sub("[-_]", "", name.strip().lower()).replace("regulariz", "regularis")
        return name.removesuffix("lr") if kind == "schedule" else name

    return next((name for name in _FACTORIES[kind] if plain(name) == plain(written)), None)
