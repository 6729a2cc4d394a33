"""What a compressed-tensors checkpoint says of activations, read back to be written again."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pydantic

from roundel.arrays.qarray import QArray
from roundel.export.layers import is_in_block
from roundel.export.layout import Layout
from roundel.export.schemes import INPUTS, KV_CACHE, Activations

_CACHE_SCALE = re.compile(r"(.+)\.[kv]_scale")


class _Arguments(pydantic.BaseModel, frozen=True):
    """Those that decide the arithmetic."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str = "tensor"
    group_size: int | None = None
    dynamic: bool | str = False


class _Group(pydantic.BaseModel):
    targets: list[str]
    input_activations: _Arguments | None = None
    output_activations: None = None


class _Description(pydantic.BaseModel):
    config_groups: dict[str, _Group]
    kv_cache_scheme: _Arguments | None = None


_KINDS = {_Arguments.model_validate(each.arguments): kind for kind, each in INPUTS.items()}


def read_activations(
    description: Mapping[str, Any],
    tensors: Mapping[str, np.ndarray | QArray],
    layout: Layout = Layout(),  # noqa: B008 (immutable)
) -> tuple[Activations, dict[str, np.ndarray | QArray]]:
    """The activations that a checkpoint has rounded, and its tensors without their scales.

    Args:
      description: the `quantization_config` of its `config.json`.
      tensors: its tensors, with each quantized weight as a `QArray`.
      layout: gives the modules' names, where they are not the tensors'.
    """
    try:
        config = _Description.model_validate(description)
    except pydantic.ValidationError as error:
        place = ".".join(map(str, ("quantization_config", *error.errors()[0]["loc"])))
        raise ValueError(f"Its {place} is not supported.") from None
    rest, inputs, scales = dict(tensors), {}, {}
    for name in (name for name, tensor in tensors.items() if isinstance(tensor, QArray)):
        module = name.removesuffix(".weight")
        module_name = layout.module_names.get(module, module)
        arguments = _arguments_of(module_name, config.config_groups.values())
        if arguments is None:
            continue
        if arguments not in _KINDS:
            raise ValueError(f"No scheme here rounds inputs as {module} does ({arguments}).")
        inputs[name] = _KINDS[arguments]
        if INPUTS[inputs[name]].largest is not None:
            scales[name] = 1 / _taken(rest, f"{module}.input_global_scale")

    cached: tuple[str, ...] = ()
    if config.kv_cache_scheme is not None:
        if config.kv_cache_scheme != _Arguments.model_validate(KV_CACHE.arguments):
            raise ValueError(f"No scheme here has its KV cache ({config.kv_cache_scheme}).")
        found = filter(None, map(_CACHE_SCALE.fullmatch, tensors))
        cached = tuple(dict.fromkeys(match[1] for match in found))
        scales |= {name: _taken(rest, name) for name in Activations(kv_cache=cached).cache_scales}
    return Activations(inputs, cached, scales), rest


def _arguments_of(module: str, groups: Iterable[_Group]) -> _Arguments | None:
    """As in the package, a name comes before a pattern, and that before a class."""
    by_target = {target: group.input_activations for group in groups for target in group.targets}
    if module in by_target:
        return by_target[module]
    for target in sorted(target for target in by_target if target.startswith("re:")):
        try:
            if re.match(target.removeprefix("re:"), module):
                return by_target[target]
        except re.error as error:
            raise ValueError(f"Its target {target!r} is no regular expression: {error}.") from None
    return by_target.get("Linear") if is_in_block(f"{module}.weight") else None


def _taken(tensors: dict[str, np.ndarray | QArray], name: str) -> float:
    scale = tensors.pop(name, None)
    if not isinstance(scale, np.ndarray) or scale.size != 1 or not 0 < scale.item() < np.inf:
        raise ValueError(f"{name} is missing, or is not one positive number.")
    return float(scale.item())
