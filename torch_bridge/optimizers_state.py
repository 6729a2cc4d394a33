"""Moving buffers, step counts and hyperparameters between torch's state and roundel's."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
import torch

from roundel.optim.gradients import AccumulatorState
from roundel.optim.hyperparams import Hyperparams, OptimizerState, find_nodes, map_nodes
from roundel.optim.leafwise import widen
from roundel.optim.precision import narrow
from roundel.optim.state import dequantize_state
from roundel.optim.velocity import CombinedState, VelocityState
from torch_bridge.optimizers_description import RENAMED
from torch_bridge.tensors import to_jax, to_torch

_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
_MOMENTUM = {"trace": "momentum_buffer"}
# Torch's name for each field that holds a buffer.
_BUFFERS: dict[type, dict[str, str]] = {
    optax.ScaleByAdamState: _MOMENTS,
    optax.ScaleByAmsgradState: {**_MOMENTS, "nu_max": "max_exp_avg_sq"},
    optax.ScaleByRmsState: {"nu": "square_avg"},
    optax.ScaleByRStdDevState: {"nu": "square_avg", "mu": "grad_avg"},
    optax.TraceState: _MOMENTUM,
    VelocityState: _MOMENTUM,
    CombinedState: _MOMENTUM,
}
_HOLDERS = tuple(_BUFFERS)


def steps_taken(saved: Mapping[str, Any]) -> int:
    """A parameter's step count. SGD keeps none, and only tells its first step from the others."""
    return int(saved.get("step", saved.get("momentum_buffer") is not None))


def load(
    state: optax.OptState,
    optimizer: torch.optim.Optimizer,
    described: dict[str, Any],
    members: list[dict[str, Any]],
) -> optax.OptState:
    """A fresh `state`, filled with what torch holds."""
    saved = {name: optimizer.state.get(p, {}) for group in members for name, p in group.items()}
    settings = {n: g for g, group in zip(described["groups"], members, strict=True) for n in group}

    def fill(holder: Any, steps: int) -> Any:
        fields: dict[str, Any] = {}
        for field, key in _BUFFERS[type(holder)].items():
            fields[field] = buffers = dict(getattr(holder, field))
            for name in _names(holder):
                if saved[name].get(key) is not None:
                    rate = settings[name]["learning_rate"]["value"]
                    unit = _unit(holder, described, rate)
                    value = widen(to_jax(saved[name][key])) * unit
                    buffers[name] = narrow(field, value, buffers[name].dtype)
        if "count" in holder._fields:
            fields["count"] = jnp.full_like(holder.count, steps)
        if "started" in holder._fields:
            fields["started"] = jnp.array(steps > 0)
        return holder._replace(**fields)

    def fill_all(node: OptimizerState) -> OptimizerState:
        names = [name for holder in find_nodes(node, _HOLDERS) for name in _names(holder)]
        steps = steps_taken(saved[names[0]]) if names else 0
        inner = map_nodes(lambda holder: fill(holder, steps), node.inner, _HOLDERS)
        return node._replace(step=jnp.full_like(node.step, steps), inner=inner)

    return map_nodes(fill_all, state, OptimizerState)


def store(
    state: optax.OptState,
    optimizer: Any,
    described: dict[str, Any],
    members: list[dict[str, Any]],
) -> None:
    """Write `state` into the torch optimizer, once all of it is known to fit."""
    state = dequantize_state(state)
    pending = [
        node.micro_step
        for kind in (AccumulatorState, CombinedState)
        for node in find_nodes(state, kind)
    ]
    pending += [node.mini_step for node in find_nodes(state, optax.MultiStepsState)]
    if any(pending):
        raise ValueError("The state holds accumulated gradients. Finish this update first.")
    partition = next(iter(find_nodes(state, optax.PartitionState)), None)
    parts = [
        state if partition is None else partition.inner_states.get(str(index))
        for index in range(len(members))
    ]
    new_state, variables = {}, list(map(_variables, parts))
    for group, named, part, changed in zip(
        optimizer.param_groups, members, parts, variables, strict=True
    ):
        for name, parameter in named.items():
            new_state[parameter] = _torch_state(part, name, parameter, described, group, changed)
    optimizer.state.update(new_state)
    for group, changed in zip(optimizer.param_groups, variables, strict=True):
        for key in group:
            names = RENAMED.get(key, (key,))
            if len(names) > 1:
                group[key] = tuple(map(_merge, group[key], map(changed.get, names)))
            elif names[0] in changed:
                group[key] = _merge(group[key], changed[names[0]])
    if hasattr(optimizer, "loss_scaling"):
        optimizer.loss_scaling = _merge(optimizer.loss_scaling, _variables(state).get("loss_scale"))


def _torch_state(
    part: Any,
    name: str,
    parameter: torch.Tensor,
    described: dict[str, Any],
    group: dict[str, Any],
    changed: dict[str, Any],
) -> dict[str, Any]:
    """One parameter's entry in `optimizer.state`."""
    kind, found, entry = described["kind"], set(), {}
    for node in find_nodes(part, OptimizerState):
        for holder in find_nodes(node, _HOLDERS):
            if name not in _names(holder):
                continue
            found |= set(_BUFFERS[type(holder)].values())
            if not getattr(holder, "started", True):
                continue
            unit = _unit(holder, described, changed.get("learning_rate", float(group["lr"])))
            for field, key in _BUFFERS[type(holder)].items():
                entry[key] = to_torch(widen(getattr(holder, field)[name]) / unit).to(parameter)
                if entry[key].shape != parameter.shape:
                    raise ValueError(f"The state of {name!r} has another shape than the module's.")
            if kind != "sgd":
                on_device = group.get("capturable") or group.get("fused")
                device = parameter.device if on_device else "cpu"
                entry["step"] = torch.tensor(float(node.step), device=device)
    needed = {"sgd": set(), "rmsprop": {"square_avg"}}.get(kind, set(_MOMENTS.values()))
    optional = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}
    needed |= {key for option, key in optional.items() if group.get(option)}
    if not needed <= found <= needed | {"momentum_buffer"}:
        raise ValueError(
            f"For {name!r}, this {kind} needs the buffers {sorted(needed)}, but the state has "
            f"{sorted(found)}. Pass a state that came from optimizer_to_optax of a like optimizer."
        )
    return entry


def _names(holder: Any) -> list[str]:
    """The parameters that a holder has buffers for."""
    buffers = getattr(holder, next(iter(_BUFFERS[type(holder)])))
    return [name for name, x in buffers.items() if not isinstance(x, optax.MaskedNode)]


def _unit(holder: Any, described: dict[str, Any], learning_rate: Any) -> Any:
    """Our buffer over torch's."""
    if isinstance(holder, optax.TraceState) and described["options"].get("tf_variant"):
        return -float(learning_rate) or 1.0
    return float(getattr(holder, "trace_scale", 1.0))


def _variables(state: Any) -> dict[str, np.ndarray]:
    holders = find_nodes(state, Hyperparams)
    return {n: np.asarray(x) for h in holders for n, x in h.values.items() if x is not None}


def _merge(old: Any, new: np.ndarray | None) -> Any:
    """The new value. One that has not changed keeps the digits that float32 could not hold."""
    if new is None or (old is not None and new.dtype.type(float(old)) == new):
        return old
    return old.fill_(float(new)) if isinstance(old, torch.Tensor) else float(new)
