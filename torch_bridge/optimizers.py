"""Hand a torch optimizer over to optax in mid-training, and take it back."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypeAlias

import jax
import optax
import torch

from roundel.optim import optimizers
from roundel.optim.gradients import accumulate_gradients, check_count, clip_grad_norm
from roundel.optim.hyperparams import Variable
from roundel.optim.loss_scale import dynamic_loss_scale, static_loss_scale
from roundel.optim.precision import in_float32
from torch_bridge import optimizers_state
from torch_bridge.optimizers_description import LossScaleMode, describe_optimizer, warn_once
from torch_bridge.tensors import to_jax, to_torch

_FROZEN = "frozen"
_Transformation: TypeAlias = optax.GradientTransformation


def optimizer_to_optax(
    optimizer: torch.optim.Optimizer,
    module: torch.nn.Module,
    *,
    variable: Collection[str] = (),
    accumulate: int = 1,
    reduction: Literal["mean", "sum"] = "mean",
    loss_scale: LossScaleMode = "internal",
    warn: bool = True,
) -> tuple[optax.GradientTransformationExtraArgs, optax.OptState]:
    """A transformation and a state that carry on where `optimizer` stands.

    They work on the flat dict of `module_to_jax`. Parameters that the optimizer lacks, or that
    need no gradient, are frozen. Group i of torch is `group=i` to `roundel.set_hyperparams`.

    Args:
      optimizer: SGD, Adam, AdamW or RMSprop, from torch or PopTorch, or PopTorch's LAMB.
      module: the module whose parameters it steps, which gives them their names.
      variable: hyperparameters to keep in the state, besides those that PopTorch's rules do.
      accumulate, reduction: the gradients in one update, and how they are joined. PopTorch
        keeps these in its options, not in the optimizer.
      loss_scale: with "internal", gradients come unscaled, and `loss_scaling` applies to the
        accumulator and the velocity. With "static" or "dynamic", they are those of
        `roundel.scale_loss`, so that the backward pass is scaled too.
      warn: whether to warn, once for each optimizer, of what is not carried over.

    >>> layer = torch.nn.Linear(1, 1, bias=False)
    >>> tx, state = optimizer_to_optax(torch.optim.SGD(layer.parameters(), 0.5), layer)
    >>> tx.update({"weight": jax.numpy.ones((1, 1))}, state)[0]["weight"].item()
    -0.5
    """
    check_count("accumulate", accumulate)
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction must be "mean" or "sum", not {reduction!r}.')
    described = describe_optimizer(optimizer, variable=variable, loss_scale=loss_scale, warn=warn)
    members = _members(optimizer, module)
    saved = {name: optimizer.state.get(p, {}) for group in members for name, p in group.items()}
    if warn:
        warn_once(optimizer, _notices(described, members, saved, loss_scale))

    groups: dict[str, _Transformation] = {_FROZEN: optax.set_to_zero()}
    for index, (group, names) in enumerate(zip(described["groups"], members, strict=True)):
        tx = _group_optimizer(described, group, accumulate, reduction)
        # Torch counts steps for each parameter, and optax for each transformation.
        steps = {name: str(optimizers_state.steps_taken(saved[name])) for name in names}
        if len(set(steps.values())) > 1:
            tx = optax.partition(dict.fromkeys(steps.values(), tx), _by_name(steps.get))
        groups[str(index)] = tx
    labels = {name: str(index) for index, group in enumerate(members) for name in group}
    tx = optax.partition(groups, _by_name(lambda name: labels.get(name, _FROZEN)))
    tx = _with_gradient_handling(tx, described, labels, accumulate, reduction, loss_scale)

    state = tx.init(to_jax(dict(module.named_parameters())))
    return tx, optimizers_state.load(state, optimizer, described, members)


def optimizer_from_optax(
    optimizer: torch.optim.Optimizer,
    module: torch.nn.Module,
    state: optax.OptState,
    params: Mapping[str, jax.Array] | None = None,
) -> None:
    """The way back: write the buffers, step counts and variables of `state` into `optimizer`.

    After an error, nothing has changed.

    Args:
      optimizer, module: those that `optimizer_to_optax` was given.
      state: the optax state. It may lie inside wrappers such as `quantize_state`.
      params: if given, they are copied into `module`.
    """
    weights = dict(module.named_parameters())
    new_weights = to_torch(dict(params or {}))
    for name, tensor in new_weights.items():
        if name not in weights or weights[name].shape != tensor.shape:
            raise ValueError(
                f"The module has no parameter {name!r} of shape {tuple(tensor.shape)}."
            )
    described = describe_optimizer(optimizer, warn=False)
    optimizers_state.store(state, optimizer, described, _members(optimizer, module))
    with torch.no_grad():
        for name, tensor in new_weights.items():
            weights[name].copy_(tensor)


def _members(optimizer: torch.optim.Optimizer, module: torch.nn.Module) -> list[dict[str, Any]]:
    """Each group's trained parameters, by name."""
    names = {parameter: name for name, parameter in module.named_parameters()}
    for index, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if parameter not in names:
                raise ValueError(
                    f"Group {index} has a tensor of shape {tuple(parameter.shape)} that is not a "
                    "parameter of the module. Pass a module that holds all that is optimized."
                )
            if parameter.is_complex():
                raise ValueError(f"{names[parameter]} is complex. Store it as a pair of reals.")
        if len(set(group["params"])) < len(group["params"]):
            raise ValueError(f"Group {index} lists a parameter twice. List each once.")
    return [
        {names[p]: p for p in group["params"] if p.requires_grad}
        for group in optimizer.param_groups
    ]


def _by_name(label_of: Callable[[str], Any]) -> Callable[[Any], Any]:
    return lambda tree: jax.tree.map_with_path(lambda path, _: label_of(path[0].key), tree)


def _setting(entry: dict[str, Any]) -> Any:
    value = math.inf if entry["value"] is None else entry["value"]
    return value if entry["constant"] else Variable(value)


def _group_optimizer(
    described: dict[str, Any], group: dict[str, Any], accumulate: int, reduction: str
) -> _Transformation:
    kind, options = described["kind"], dict(described["options"])
    for whole in ("gradient_dtype", "max_grad_norm", "mean"):
        del options[whole]
    settings = {name: _setting(entry) for name, entry in group.items()}
    if "decoupled_weight_decay" in settings:
        kind = "adamw" if settings.pop("decoupled_weight_decay") else "adam"
    if options.pop("combined", False):
        options.update(combined_steps=accumulate, combined_mode=reduction, accumulator_dtype=None)
    elif options.get("dampen_first_step"):
        settings["velocity_scaling"] = described["loss_scale"]["value"]
    ascend = [optax.scale(-1.0)] if settings.pop("maximize") else []
    return optax.chain(*ascend, getattr(optimizers, kind)(**settings, **options))


def _with_gradient_handling(
    tx: _Transformation,
    described: dict[str, Any],
    trained: Collection[str],
    accumulate: int,
    reduction: str,
    loss_scale: LossScaleMode,
) -> optax.GradientTransformationExtraArgs:
    """From the inside out: clip, unscale, accumulate."""
    options, scale = described["options"], described["loss_scale"]["value"]
    if options["max_grad_norm"] is not None:
        if options.get("combined") and accumulate > 1:
            raise ValueError(
                "max_grad_norm cannot be honoured: a combined accumulator never holds the "
                "gradient of an update. Set use_combined_accum=False."
            )
        clip = clip_grad_norm(options["max_grad_norm"])
        tx = optax.chain(optax.masked(clip, _by_name(trained.__contains__)), tx)
    if loss_scale == "static":
        tx = static_loss_scale(tx, _setting(described["loss_scale"]))
    elif loss_scale == "dynamic":
        tx = dynamic_loss_scale(tx, scale)
    dtype = options["gradient_dtype"]
    if options.get("combined") or (accumulate == 1 and dtype in (None, "float32")):
        return optax.with_extra_args_support(tx)
    mode: Any = options["mean"] if reduction == "mean" else "sum"
    if loss_scale != "internal":
        return accumulate_gradients(tx, accumulate, mode, dtype)
    tx = accumulate_gradients(optax.chain(optax.scale(1 / scale), tx), accumulate, mode, dtype)
    return in_float32(optax.chain(optax.scale(scale), tx))


def _notices(
    described: dict[str, Any],
    members: list[dict[str, Any]],
    saved: dict[str, Any],
    loss_scale: LossScaleMode,
) -> list[str]:
    options, notices = described["options"], []
    for group in members:
        unused = [name for name in group if not saved[name]]
        if 0 < len(unused) < len(group):
            notices.append(
                f"{', '.join(unused[:3])} had no gradient so far. Torch skips such a parameter; "
                "in JAX its gradient is zero, and it decays. To freeze it, clear requires_grad."
            )
    dtypes = {options["gradient_dtype"], options.get("accumulator_dtype")}
    if options.get("combined") and dtypes - {None, "float32"}:
        notices.append(
            "As in PopTorch, accum_type and velocity_accum_type do not apply to a combined "
            "accumulator."
        )
    half = any(p.dtype == torch.float16 for group in members for p in group.values())
    if half and loss_scale == "internal" and described["loss_scale"]["value"] != 1:
        notices.append(
            'The float16 backward pass is not scaled. Pass loss_scale="static", and differentiate '
            "roundel.scale_loss(loss, state)."
        )
    return notices
