"""One training run, step by step, in torch and in JAX."""

import copy
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import optax
import torch

from torch_bridge.modules import as_arguments, module_to_jax
from torch_bridge.optimizers import optimizer_to_optax
from torch_bridge.parity.devices import pick_devices
from torch_bridge.parity.report import ParityReport, check_tolerance, differences
from torch_bridge.recording import plain


class _Loss(torch.nn.Module):
    def __init__(self, loss: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, output: Any, target: Any) -> torch.Tensor:
        return self.loss(output, target)


def compare_training(
    module: torch.nn.Module,
    optimizer: Any,
    loss: Callable[[Any, Any], torch.Tensor],
    batches: Iterable[tuple[Any, Any]],
    *,
    apply: Callable[..., Any] | None = None,
    transformation: optax.GradientTransformation | None = None,
    tolerance: float = 1e-4,
    device: str | None = None,
) -> ParityReport:
    """Train copies on both sides, and compare the loss, parameters and buffers at each step.

    Args:
      module: the torch model.
      optimizer: its optimizer. With `transformation`, anything that has `zero_grad` and `step`.
      loss: a torch function of the module's output and the target. It is converted for JAX.
      batches: one (input, target) pair for each step, all of one shape. An input may be a tuple.
      apply: the JAX model, `apply(params, *inputs)`, with params by torch's names. By default the
        module is converted, and its buffers are followed too.
      transformation: the JAX optimizer. By default `optimizer` is converted, with its state.
      tolerance: as in `compare`.
      device: as in `compare`.
    """
    check_tolerance(tolerance)
    devices, batches = pick_devices(device), iter(batches)
    first = next(batches, None)
    if not isinstance(first, tuple | list) or len(first) != 2:
        raise ValueError(
            "batches must give an (input, target) pair for each step, and at least one."
        )
    originals = list(module.parameters())
    module, optimizer, torch_loss = copy.deepcopy((module, optimizer, _Loss(loss)))
    _copy_hooks(originals, module.parameters())
    module.to(devices.torch_device), torch_loss.to(devices.torch_device)
    if isinstance(optimizer, torch.optim.Optimizer):
        optimizer.load_state_dict(optimizer.state_dict())  # Moves its state to the parameters.
    inputs, target = devices.on_torch(tuple(first))
    with torch.no_grad():
        output = plain(copy.deepcopy(module)(*as_arguments(inputs)))
    jax_loss, loss_params = module_to_jax(torch_loss, (output, target), device=devices.jax_device)
    if apply is None:
        converted = module_to_jax(module, inputs)[0]
        forward, buffers = converted.with_buffers, converted.buffers
    else:
        forward, buffers = lambda params, _, *inputs: (apply(params, *inputs), {}), {}
    params = devices.on_jax(dict(module.named_parameters()))
    if transformation is None:
        transformation, state = optimizer_to_optax(optimizer, module)
    else:
        state = transformation.init(params)

    @jax.jit
    def jax_step(params: Any, buffers: Any, state: Any, inputs: Any, target: Any) -> Any:
        def objective(params: Any) -> Any:
            output, updated = forward(params, buffers, *as_arguments(inputs))
            return jax_loss(loss_params, output, target), updated

        (value, updated), gradients = jax.value_and_grad(objective, has_aux=True)(params)
        updates, state = transformation.update(gradients, state, params)
        return value, optax.apply_updates(params, updates), updated, state

    rows = []
    buffers, state = devices.on_jax((buffers, state))
    with devices.full_precision(), torch.enable_grad():
        for step, batch in enumerate(itertools.chain([first], batches), 1):
            got, params, buffers, state = jax_step(params, buffers, state, *devices.on_jax(batch))
            inputs, target = devices.on_torch(tuple(batch))
            optimizer.zero_grad()
            value = torch_loss(plain(module(*as_arguments(inputs))), target)
            value.backward()
            optimizer.step()
            expected = {"loss": value, **dict(module.named_parameters())}
            expected |= {name: module.get_buffer(name) for name in buffers}
            rows += differences(
                f"step {step}", expected, {"loss": got, **params, **buffers}, tolerance
            )
    return ParityReport(tuple(rows), tolerance, str(devices))


def _copy_hooks(originals: Iterable[torch.Tensor], copies: Iterable[torch.Tensor]) -> None:
    """A deep copy of a parameter lacks them, and would train as JAX does but torch does not."""
    for original, copied in zip(originals, copies, strict=True):
        for hook in (original._backward_hooks or {}).values():
            copied.register_hook(hook)
        for hook in (original._post_accumulate_grad_hooks or {}).values():
            copied.register_post_accumulate_grad_hook(hook)
