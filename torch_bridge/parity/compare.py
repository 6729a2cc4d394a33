"""Outputs, layers and gradients of one call, in torch and in JAX."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import torch
from flax import linen, nnx

from roundel.rules import named_leaves
from torch_bridge.faults import Fault
from torch_bridge.gradients import Tape, random_cotangents
from torch_bridge.modules import JaxFunction, as_arguments, convert, unguarded
from torch_bridge.parity import counterparts
from torch_bridge.parity.counterparts import Counterpart
from torch_bridge.parity.devices import Devices, pick_devices
from torch_bridge.parity.report import (
    Difference,
    ParityReport,
    check_tolerance,
    differences,
    largest_magnitude,
)
from torch_bridge.program import named_arguments
from torch_bridge.recording import run_recorded
from torch_bridge.sandbox import sandboxed
from torch_bridge.tensors import is_array, map_leaves
from torch_bridge.weights.links import Layouts
from torch_bridge.weights.names import Names

# A gradient this far below the largest is rounding noise around a true zero.
_NOISE = 2.0**-20


def compare(
    torch_function: Callable[..., Any],
    jax_function: Callable[..., Any] | None,
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    params: Any = None,
    gradients: bool = True,
    tolerance: float = 1e-4,
    gradient_scale: Literal["own", "whole"] = "own",
    device: str | None = None,
    names: Names | None = None,
    layouts: Layouts = None,
    channels_last: bool = False,
) -> ParityReport:
    """Run both sides on the same arguments, and report each tensor's error. Neither is changed.

    Args:
      torch_function: a module, or any function of tensors.
      jax_function: a function, `module_to_jax`'s `apply`, or an nnx or linen module. With None,
        the torch module is converted.
      args: positional arguments, with tensors or arrays.
      kwargs: keyword arguments.
      params: the first argument of `jax_function`, by torch's names; or a linen module's variables.
      gradients: also compare the gradients, for parameters and float arguments, of a fixed random
        mix of the outputs.
      tolerance: the error allowed, as a share of each tensor's largest magnitude. 0 is equality.
      gradient_scale: what a gradient's error is a share of. "own" is that tensor's largest
        magnitude, unless it is zero but for rounding. "whole" is the largest in any gradient.
      device: "cpu", "cuda" or "tpu". By default, an accelerator if there is one.
      names: for a flax model, as in `weights_to_flax`.
      layouts: likewise.
      channels_last: the flax model takes and gives (batch, ..., channels), where torch has
        (batch, channels, ...).

    >>> compare(torch.tanh, jnp.tanh, [torch.randn(5)]).first_divergence is None
    True
    >>> print(compare(torch.abs, jnp.abs, [torch.zeros(5)]).first_divergence)
    gradient argument 0
    """
    check_tolerance(tolerance)
    if gradient_scale not in ("own", "whole"):
        raise ValueError(f'gradient_scale is "own" or "whole", not {gradient_scale!r}.')
    devices, call = pick_devices(device), (as_arguments(args), dict(kwargs or {}))
    is_flax = isinstance(jax_function, linen.Module | nnx.Module)
    if not is_flax and (names or layouts or channels_last):
        raise ValueError("names, layouts and channels_last apply to flax models only. Drop them.")
    if (jax_function is None or is_flax) and not isinstance(torch_function, torch.nn.Module):
        raise TypeError("A torch function that is no module needs a JAX function to compare with.")
    module: Any = torch_function
    if jax_function is None:
        jax_function, converted = convert(module, *call, check=True)
        params = converted if params is None else params
    faults: list[Fault] = []
    if isinstance(jax_function, JaxFunction):
        jax_function, faults = unguarded(jax_function)
    if is_flax:
        other = counterparts.of_flax(jax_function, params, module, names, layouts, channels_last)
    else:
        other = counterparts.of_function(jax_function, params)
    with devices.full_precision():
        with_params = other.named_gradients is not None
        expected, cotangents = _run_torch(torch_function, call, devices, gradients, with_params)
        got = _run_jax(other, call, cotangents, devices)
        buffers = _updated_buffers(jax_function, params, call, expected.buffers, devices)
    # A layer is compared only if the other side has one that answers to it.
    shared = {name: x for name, x in expected.layers.items() if name in got.layers}
    rows = differences("layer", shared, {name: got.layers[name] for name in shared}, tolerance)
    rows += differences("output", expected.outputs, got.outputs, tolerance)
    rows += differences("buffer", {k: expected.buffers[k] for k in buffers}, buffers, tolerance)
    if got.gradients:
        rows += _gradient_differences(expected.gradients, got.gradients, tolerance, gradient_scale)
    # The conversion's own check sees what one call may not: state, and a hook that is idle here.
    rows += [
        Difference("export", fault.stage, math.inf, math.inf, math.inf, False, fault.message)
        for fault in faults
        if fault.stage and (gradients or fault.stage != "gradient")
    ]
    return ParityReport(tuple(rows), tolerance, str(devices), gradient_scale)


@dataclasses.dataclass(frozen=True)
class _Results:
    outputs: dict[str, Any]
    layers: dict[str, Any]
    gradients: dict[str, Any]
    buffers: dict[str, Any] = dataclasses.field(default_factory=dict)


def _is_float(x: Any) -> bool:
    return torch.is_tensor(x) and x.is_floating_point()


def _run_torch(
    function: Any, call: Any, devices: Devices, gradients: bool, with_params: bool
) -> tuple[_Results, dict[str, torch.Tensor]]:
    # Any other function goes in an empty module, which has no layers and no state.
    module = function if isinstance(function, torch.nn.Module) else torch.nn.Module()
    # The module's own parameters take part, since copies would lack their hooks.
    with sandboxed((module, call), devices.torch_device), torch.set_grad_enabled(gradients):
        call = devices.on_torch(call)
        # Gradients are listed from the last layer to the first, as they are computed.
        params = dict(reversed(list(module.named_parameters()))) if with_params else {}
        sources = {**params, **named_arguments(*call)}
        sources = {name: x.requires_grad_() for name, x in sources.items() if _is_float(x)}
        args, kwargs = map_leaves(lambda x: x.clone() if _is_float(x) else x, call)
        tape = Tape()
        with tape if gradients else contextlib.nullcontext():
            output, layers = run_recorded(module, lambda: function(*args, **kwargs))
        outputs = named_leaves(output)
        # Copies, since an output may be a parameter or a buffer, which the sandbox will restore.
        copies = devices.on_torch(outputs)
        buffers = devices.on_torch(dict(module.named_buffers()))
        mixed = {name: y for name, y in outputs.items() if _is_float(y) and gradients and sources}
        cotangents = random_cotangents(mixed.values())
        found = tape.gradients(list(mixed.values()), cotangents, sources)
    return _Results(copies, layers, found, buffers), dict(zip(mixed, cotangents, strict=True))


def _run_jax(other: Counterpart, call: Any, cotangents: Any, devices: Devices) -> _Results:
    call, cotangents = devices.on_jax((call, cotangents))
    structure, arguments = jax.tree.structure(call), named_arguments(*call)
    arrays = {name: x for name, x in arguments.items() if is_array(x)}
    floats = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}

    def mix(params: Any, floats: Any, arrays: Any, cotangents: Any) -> tuple[Any, Any]:
        args, kwargs = jax.tree.unflatten(structure, (arguments | arrays | floats).values())
        output, layers = other.run(params, args, kwargs)
        outputs = named_leaves(output)
        alike = [k for k, c in cotangents.items() if k in outputs and outputs[k].shape == c.shape]
        return sum(((outputs[k] * cotangents[k]).sum() for k in alike), 0.0), (outputs, layers)

    inputs = (devices.on_jax(other.params), floats, arrays, cotangents)
    if not cotangents:
        outputs, layers = jax.jit(mix)(*inputs)[1]
        return _Results(outputs, layers, {})
    (by_param, by_input), (outputs, layers) = jax.jit(jax.grad(mix, (0, 1), has_aux=True))(*inputs)
    named = other.named_gradients(by_param) if other.named_gradients else {}
    return _Results(outputs, layers, {**named, **by_input})


def _updated_buffers(
    function: Any, params: Any, call: Any, expected: Mapping[str, Any], devices: Devices
) -> dict[str, Any]:
    """The buffers that a call of a converted module writes to, of those that torch has too."""
    written = function._program.updates if isinstance(function, JaxFunction) else {}
    if not (names := [name for name in written if name in expected]):
        return {}
    params, call = devices.on_jax((params, call))
    structure, arguments = jax.tree.structure(call), named_arguments(*call)

    def update(params: Any, arrays: Any) -> dict[str, Any]:
        args, kwargs = jax.tree.unflatten(structure, (arguments | arrays).values())
        buffers = function.with_buffers(params, function.buffers, *args, **kwargs)[1]
        return {name: buffers[name] for name in names}

    return jax.jit(update)(params, {k: x for k, x in arguments.items() if is_array(x)})


def _gradient_differences(
    expected: Mapping[str, Any], got: Mapping[str, Any], tolerance: float, scale: str
) -> list[Difference]:
    """The scale and the sizes choose each row's measure; the tolerance has no part in that."""
    sizes = {name: largest_magnitude(gradient) for name, gradient in expected.items()}
    largest = max(sizes.values(), default=0.0)

    def measured(row: Difference) -> Difference:
        if not largest or not 0 < row.absolute < math.inf:
            return row
        share = row.absolute / largest
        of_whole = dataclasses.replace(row, relative=share, ok=share <= tolerance)
        if scale == "whole":
            return dataclasses.replace(of_whole, note=f"{row.relative:.1e} of its own largest")
        if max(row.absolute, sizes[row.name]) <= _NOISE * largest:
            note = "zero but for rounding; relative to the whole gradient"
            return dataclasses.replace(of_whole, note=note)
        return row if row.ok else dataclasses.replace(row, note=f"{share:.1e} of the whole")

    return list(map(measured, differences("gradient", expected, got, tolerance)))
