"""Hyperparameters that are constants, schedules, or variables in the optimizer's state."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from roundel.spelling import did_you_mean

_Range: TypeAlias = tuple[str, Callable[[float], bool]]
_NOT_NEGATIVE: _Range = ("finite and not negative", lambda x: 0 <= x < math.inf)
_POSITIVE: _Range = ("finite and positive", lambda x: 0 < x < math.inf)
_BELOW_ONE: _Range = ("at least 0 and less than 1", lambda x: 0 <= x < 1)
_RANGES: dict[str, _Range] = {
    "b1": _BELOW_ONE,
    "b2": _BELOW_ONE,
    "decay": ("from 0 to 1", lambda x: 0 <= x <= 1),
    "loss_scale": _POSITIVE,
    "max_norm": ("positive", lambda x: x > 0),
    "max_weight_norm": ("0 or more", lambda x: x >= 0),
    "velocity_scaling": _POSITIVE,
}


@dataclasses.dataclass(frozen=True)
class Variable:
    """The first value of a hyperparameter that lives in the state."""

    initial: float


Hyperparam: TypeAlias = optax.ScalarOrSchedule | Variable


class _InjectedName(str):
    """A key that is saved as its text, but that a search for that text does not find.

    `optax.inject_hyperparams` holds the value under this name, and `optax.tree.get` wants only one.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _InjectedName) and str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class Hyperparams(NamedTuple):
    """Each variable's value. Constants and schedules are None, which holds no array."""

    values: dict[str, Array | None]


class OptimizerState(NamedTuple):
    version: dict[str, None]
    step: Array
    hyperparams: Hyperparams
    inner: optax.OptState


def version(number: int) -> dict[str, None]:
    """A layout's version as part of a tree's structure, which checkpoint readers compare."""
    return {f"v{number}": None}


def variable(initial: float) -> Variable:
    """Mark a hyperparameter as one that `set_hyperparams` can change, with no recompilation.

    Args:
      initial: its value in the state that `init` makes.

    >>> import roundel as rd
    >>> state = rd.sgd(rd.variable(0.5), momentum=0.9).init(jnp.ones(3))
    >>> state = rd.set_hyperparams(state, learning_rate=0.25)
    >>> float(optax.tree.get(state, "learning_rate"))
    0.25
    """
    if callable(initial) or isinstance(initial, Variable):
        raise TypeError("variable takes a number. Pass a schedule to the optimizer as it is.")
    return Variable(initial)


def set_hyperparams(state: optax.OptState, *, group: int | None = None, **values: Any) -> Any:
    """A copy of `state` with new values for variable hyperparameters, wherever they lie in it.

    Args:
      state: the state of any transformation that holds roundel's.
      group: the index of one rule of `param_groups`; all groups change by default.
      **values: new values, under the names of the optimizer's arguments.
    """
    if group is not None:
        return _set_in_group(state, str(group), values)
    holders = [_by_name(holder) for holder in find_nodes(state, Hyperparams)]
    for name, value in values.items():
        slots = [holder[name] for holder in holders if name in holder]
        if not slots:
            known = sorted({key for holder in holders for key in holder})
            raise ValueError(
                f"The state has no hyperparameter {name!r}.{did_you_mean(name, known)} "
                f"It has: {', '.join(known) or 'none'}."
            )
        if any(slot is None for slot in slots):
            raise ValueError(_explain_constant(name, some_vary=any(s is not None for s in slots)))
        if callable(value) or isinstance(value, Variable):
            raise TypeError(f"The new {name} must be a number, not {value!r}.")
        check_hyperparam(name, value)

    def changed(name: str, slot: Any) -> Any:
        if name not in values:
            return slot
        # A map keeps nnx's box, and full_like the dtype and sharding that jit compiled for.
        return jax.tree.map(lambda old: jnp.full_like(old, values[name]), slot)

    return map_nodes(
        lambda holder: Hyperparams({n: changed(n, slot) for n, slot in holder.values.items()}),
        state,
        Hyperparams,
    )


def with_hyperparams(
    build: Callable[..., optax.GradientTransformation], **settings: Hyperparam
) -> optax.GradientTransformationExtraArgs:
    """`build(**settings)`, with each schedule and variable replaced by its value at each step.

    Constants reach `build` as Python numbers, so it can leave out the work of those that are 0.
    """
    for name, setting in settings.items():
        check_hyperparam(name, setting)

    def current(stored: Hyperparams, step: Array) -> optax.GradientTransformationExtraArgs:
        return optax.with_extra_args_support(build(**current_values(settings, stored, step)))

    def init(params: optax.Params) -> OptimizerState:
        stored, step = store_variables(settings), jnp.zeros([], jnp.int32)
        return OptimizerState(version(1), step, stored, current(stored, step).init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        inner = current(state.hyperparams, state.step)
        updates, inner_state = inner.update(updates, state.inner, params, **extra)
        return updates, state._replace(step=optax.safe_increment(state.step), inner=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def store_variables(settings: Mapping[str, Hyperparam]) -> Hyperparams:
    values: dict[str, Array | None] = {}
    for name, setting in settings.items():
        if isinstance(setting, Variable):
            values[name] = jnp.array(setting.initial, float)
        else:
            values[_InjectedName(name) if isinstance(setting, jax.Array) else name] = None
    return Hyperparams(values)


def _by_name(stored: Hyperparams) -> dict[str, Any]:
    return {str(name): value for name, value in stored.values.items()}


def current_values(
    settings: Mapping[str, Hyperparam], stored: Hyperparams, step: Array
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    slots = _by_name(stored)
    for name, setting in settings.items():
        if isinstance(setting, Variable):
            values[name] = slots[name]
        elif slots[name] is not None:
            raise ValueError(_explain_constant(name))
        elif callable(setting):
            values[name] = jnp.asarray(setting(step), float)
        else:
            values[name] = float(setting) if isinstance(setting, numbers.Real) else setting
    return values


def check_hyperparam(name: str, setting: Any) -> None:
    """Refuse a value outside its range. Those of schedules and tracers are not known yet."""
    value = setting.initial if isinstance(setting, Variable) else setting
    if callable(value) or isinstance(value, jax.core.Tracer):
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Real | np.ndarray | jax.Array):
        raise TypeError(f"{name} must be a number, a schedule or a variable, not {value!r}.")
    words, holds = _RANGES.get(name, _NOT_NEGATIVE)
    if getattr(value, "ndim", 0) or not holds(float(value)):
        raise ValueError(f"{name} must be one number, {words}, not {value}.")


def is_zero(setting: Any) -> bool:
    """Whether a hyperparameter is the constant 0."""
    return isinstance(setting, numbers.Real) and setting == 0


def find_nodes(tree: Any, kind: Any) -> list[Any]:
    """The outermost nodes of a type."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def map_nodes(function: Callable[[Any], Any], tree: Any, kind: Any) -> Any:
    """`tree` with `function` applied to the outermost nodes of a type."""
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, kind) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )


def _set_in_group(state: optax.OptState, label: str, values: dict[str, Any]) -> Any:
    partitions = find_nodes(state, optax.PartitionState)
    if len(partitions) != 1 or label not in partitions[0].inner_states:
        labels = ", ".join(str(key) for part in partitions for key in part.inner_states)
        raise ValueError(
            f"group={label} does not name one group of the state. Its groups: {labels or 'none'}."
        )
    groups = dict(partitions[0].inner_states)
    groups[label] = set_hyperparams(groups[label], **values)
    return map_nodes(lambda _: optax.PartitionState(groups), state, optax.PartitionState)


def _explain_constant(name: str, some_vary: bool = False) -> str:
    choose = ", or choose a group in which it varies with group=" if some_vary else ""
    return (
        f"{name} is a constant or a schedule, so it is compiled into the step and cannot change. "
        f"Build the optimizer with {name}=roundel.variable(...){choose}."
    )
