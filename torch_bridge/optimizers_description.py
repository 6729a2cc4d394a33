"""What a torch or PopTorch optimizer does, as plain data under roundel's argument names."""

import inspect
import math
import warnings
import weakref
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeAlias

import torch

from roundel.spelling import did_you_mean

LossScaleMode: TypeAlias = Literal["internal", "static", "dynamic"]

_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
_ADAM_SWITCHES = {"amsgrad": False, "maximize": False}
# A group's keys, with their defaults.
_GROUP_KEYS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 1e-3, "momentum": 0, "dampening": 0, "weight_decay": 0, "velocity_scaling": 1}
    | {"nesterov": False, "maximize": False},
    "adam": {**_ADAM, "weight_decay": 0, **_ADAM_SWITCHES, "decoupled_weight_decay": False},
    "adamw": {**_ADAM, "weight_decay": 0.01, **_ADAM_SWITCHES, "decoupled_weight_decay": True},
    "lamb": {**_ADAM, "weight_decay": 0.01, "max_weight_norm": 65500, "maximize": False},
    "rmsprop": {"lr": 0.01, "alpha": 0.99, "eps": 1e-8, "weight_decay": 0, "momentum": 0}
    | {"centered": False, "maximize": False},
}
RENAMED = {"lr": ("learning_rate",), "betas": ("b1", "b2"), "alpha": ("decay",)}

_FIRST, _SECOND = "first_order_momentum_accum_type", "second_order_momentum_accum_type"
_ADAM_EXTRAS = {
    "bias_correction": ("bias_correction", True),
    _FIRST: ("mu_dtype", None),
    _SECOND: ("nu_dtype", None),
}
# PopTorch's attributes of a whole optimizer, with our names for them and their defaults.
_EXTRAS: dict[str, dict[str, tuple[str, Any]]] = {
    "sgd": {
        "use_combined_accum": ("combined", False),
        "velocity_accum_type": ("accumulator_dtype", None),
    },
    "adam": _ADAM_EXTRAS,
    "adamw": _ADAM_EXTRAS,
    "lamb": _ADAM_EXTRAS,
    "rmsprop": {
        "use_tf_variant": ("tf_variant", False),
        _FIRST: ("nu_dtype", None),
        _SECOND: ("mu_dtype", None),
    },
}
_SHARED_EXTRAS = {
    "loss_scaling": ("loss_scale", 1.0),
    "accum_type": ("gradient_dtype", None),
    "max_grad_norm": ("max_grad_norm", math.inf),
}
# These choose one of torch's implementations, or are a scheduler's or torch's own records.
_NO_ARITHMETIC = {
    *("params", "param_names", "foreach", "fused", "capturable", "differentiable"),
    *("initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"),
    *("defaults", "state", "param_groups", "step", "variable_attrs"),
}
_warned: weakref.WeakKeyDictionary[torch.optim.Optimizer, set[str]] = weakref.WeakKeyDictionary()


def describe_optimizer(
    optimizer: torch.optim.Optimizer,
    *,
    variable: Collection[str] = (),
    loss_scale: LossScaleMode = "internal",
    warn: bool = True,
) -> dict[str, Any]:
    """An optimizer's kind, its fixed options, and each group's values, ready for JSON.

    The constant flags are PopTorch's. For a plain torch optimizer, the learning rate varies, and so
    does any other number that is not at its default, except the moments' decay rates.

    Args:
      optimizer, variable, loss_scale, warn: as for `optimizer_to_optax`.

    >>> described = describe_optimizer(torch.optim.AdamW([torch.zeros(1, requires_grad=True)]))
    >>> described["kind"], described["groups"][0]["weight_decay"]
    ('adamw', {'value': 0.01, 'constant': True})
    """
    if loss_scale not in ("internal", "static", "dynamic"):
        raise ValueError(f'loss_scale is "internal", "static" or "dynamic", not {loss_scale!r}.')
    kind, base = _classify(optimizer)
    variable = {variable} if isinstance(variable, str) else set(variable)
    keys, extras = _GROUP_KEYS[kind], _SHARED_EXTRAS | _EXTRAS[kind]
    _check_variables(variable, keys)
    notices = _find_strangers(optimizer, base, {*keys, *extras})

    def entries(values: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for key, default in keys.items():
            value = default if values.get(key) is None else values[key]
            constant = _is_constant(optimizer, key, value, default)
            names = RENAMED.get(key, (key,))
            for name, part in zip(names, value if len(names) > 1 else [value], strict=True):
                part = bool(part) if isinstance(default, bool) else _plain(part)
                found[name] = {"value": part, "constant": constant and not variable & {key, name}}
        return found

    options = {ours: _read_extra(optimizer, key, usual) for key, (ours, usual) in extras.items()}
    scale = entries({"loss_scaling": options.pop("loss_scale")}, {"loss_scaling": 1.0})
    scale["loss_scaling"]["constant"] &= loss_scale != "dynamic" and "loss_scale" not in variable
    defaults, *groups = (entries(g, keys) for g in (optimizer.defaults, *optimizer.param_groups))
    running = options["gradient_dtype"] == "float16" and not options.get("combined")
    options["mean"] = "running_mean" if running else "mean"
    if kind == "sgd":
        options["dampen_first_step"] = any(
            hasattr(optimizer, name) for name in ("variable_attrs", "use_combined_accum")
        )
        if options["dampen_first_step"] and not options["combined"]:
            notices += _drop_velocity_scaling([defaults, *groups])
    if kind in ("adam", "adamw"):
        kind = "adamw" if all(g["decoupled_weight_decay"]["value"] for g in groups) else "adam"
    if warn:
        warn_once(optimizer, notices)
    return {
        "version": 1,
        "kind": kind,
        "options": options,
        "loss_scale": scale["loss_scaling"],
        "defaults": defaults,
        "groups": groups,
    }


def warn_once(optimizer: torch.optim.Optimizer, notices: list[str]) -> None:
    seen = _warned.setdefault(optimizer, set())
    for notice in notices:
        if notice not in seen:
            warnings.warn(f"{notice} Pass warn=False to turn this warning off.", stacklevel=3)
            seen.add(notice)


def _classify(optimizer: Any) -> tuple[str, type]:
    """The nearest ancestor that we know. AdamW is a subclass of Adam, and so comes first."""
    known = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
    for ancestor in type(optimizer).__mro__:
        if ancestor in known or ancestor.__name__ == "LAMB":
            return ancestor.__name__.lower(), ancestor
    raise TypeError(
        f"{type(optimizer).__name__} cannot be converted. The optimizers that can are SGD, Adam, "
        "AdamW, RMSprop and PopTorch's LAMB; build any other with optax."
    )


def _check_variables(variable: set[str], keys: Mapping[str, Any]) -> None:
    numbers = [key for key, default in keys.items() if not isinstance(default, bool)]
    ours = [*(name for key in numbers for name in RENAMED.get(key, (key,))), "loss_scale"]
    for name in sorted(variable - {*numbers, *ours}):
        hint = did_you_mean(name, ours)
        raise ValueError(f"{name!r} cannot be a variable.{hint} These can: {', '.join(ours)}.")


def _find_strangers(optimizer: Any, base: Any, known: set[str]) -> list[str]:
    names = {key for holder in (vars(optimizer), *optimizer.param_groups) for key in holder}
    name = type(optimizer).__name__
    notices = [
        f"{name}'s attribute {key!r} is unknown, and has no effect in optax."
        for key in sorted(map(str, names - known - _NO_ARITHMETIC))
        if not key.startswith("_")
    ]
    if inspect.unwrap(type(optimizer).step) is not inspect.unwrap(base.step):
        notices.append(f"{name} has its own step, but is converted as a plain {base.__name__}.")
    if any(getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post")):
        notices.append(f"{name} has step hooks, which do not run in optax.")
    return notices


def _is_constant(optimizer: Any, key: str, value: Any, default: Any) -> bool:
    if isinstance(default, bool):
        return True
    if hasattr(optimizer, "variable_attrs"):
        return bool(optimizer.variable_attrs.isConstant(key))
    return key in ("betas", "alpha") or (key != "lr" and float(value) == default)


def _read_extra(optimizer: Any, key: str, default: Any) -> Any:
    values = {group[key] for group in optimizer.param_groups if key in group}
    if len(values) > 1:
        raise ValueError(f"{key} belongs to the whole optimizer. Give every group the same value.")
    value = getattr(optimizer, key, values.pop() if values else None)
    value = default if value is None else value
    if isinstance(default, float) and not value > 0:
        raise ValueError(f"{key} must be positive, not {value}.")
    return bool(value) if isinstance(default, bool) else _plain(value)


def _plain(value: Any) -> Any:
    """A value that JSON can hold. An infinite bound is None."""
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return None if value is None or value == math.inf else float(value)


def _drop_velocity_scaling(groups: list[dict[str, Any]]) -> list[str]:
    scalings = [group["velocity_scaling"] for group in groups]
    was_set = any(scaling["value"] != 1 for scaling in scalings)
    for scaling in scalings:
        scaling["value"] = 1.0
    return was_set * [
        "Without use_combined_accum, PopTorch scales the velocity by loss_scaling and not by "
        "velocity_scaling, and so does this conversion."
    ]
