"""Two calls in a row, forward and backward, by a module or by its exported graph, all in torch."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import torch
from torch.fx import Node, map_arg
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_bridge.exporting import layer_of
from torch_bridge.gradients import Tape, random_cotangents
from torch_bridge.integers import held_arguments, held_tensor
from torch_bridge.program import Program, tensor_arguments, with_tensors
from torch_bridge.recording import plain
from torch_bridge.sandbox import random_state, random_state_restored, sandboxed

Tensors: TypeAlias = dict[str, torch.Tensor]

# The second call's cotangents are large, so that a hook which clips gradients shows.
_COTANGENT_SCALES = (1.0, 2.0**32)
# A prime, so that the rows of a matrix do not all start at the same sum.
_DIGEST_SIZE = 4099
# Torch has a derivative only for the form that writes in place.
_STAND_INS: dict[Any, Any] = {torch.ops.aten.copy.default: lambda x, *args: x.clone().copy_(*args)}


@dataclasses.dataclass(frozen=True)
class Trial:
    """The values that both sides start from, by name: one set of `arguments` for each call."""

    parameters: Tensors
    buffers: Tensors
    constants: Tensors
    arguments: list[Tensors]


class Seen(NamedTuple):
    """A digest of each tensor that one call gave. No gradients, if there is no backward pass."""

    outputs: Tensors
    gradients: Tensors
    buffers: Tensors


class ModuleRun:
    """The module's own calls, as far as torch can run them. The module is left as it was.

    Attributes:
      calls: what each call gave.
      error: why the next call failed, if one did.
      is_random: whether they drew from torch's generators.
      counters: the attributes that hold a number, which the second call changed again.
    """

    def __init__(self, module: torch.nn.Module, example: Any, trial: Trial) -> None:
        self.calls: list[Seen] = []
        self.error: Exception | None = None
        numbers = []
        with sandboxed((module, example)), torch.enable_grad(), _no_optimizer_steps():
            start = random_state()
            parameters: Tensors = dict(module.named_parameters())
            for name, x in parameters.items():
                x.data.copy_(trial.parameters[name])
                x.requires_grad_(is_inexact(x))

            def call(arguments: Tensors) -> tuple[Any, Tensors]:
                args, kwargs = with_tensors(
                    example, [arguments[k] for k in tensor_arguments(example)]
                )
                output = plain(module(*args, **kwargs))
                return output, dict(module.named_buffers(remove_duplicate=False))

            for arguments, scale in zip(trial.arguments, _COTANGENT_SCALES, strict=False):
                try:
                    self.calls.append(_observe(call, parameters, arguments, scale))
                except Exception as error:  # noqa: BLE001
                    self.error = error
                    break
                numbers.append(_numbers(module))
                _detach_buffers(module)
            self.is_random = not torch.equal(start, random_state())
        self.counters = (
            [k for k, x in numbers[-1].items() if numbers[0].get(k) != x] if numbers else []
        )


class GraphRun:
    """The same calls by the graph, with integers as wide as JAX has them.

    Attributes:
      calls: what each call gave.
      overflow: the first operator whose result did not fit JAX's integers, if any.
    """

    def __init__(self, program: Program, trial: Trial) -> None:
        self.calls: list[Seen] = []
        self.overflow: str | None = None
        with torch.inference_mode(False), torch.enable_grad(), random_state_restored():
            parameters, buffers = _leaves(trial.parameters), dict(trial.buffers)
            constants = {name: _ordinary(x) for name, x in trial.constants.items()}

            def call(arguments: Tensors) -> tuple[Any, Tensors]:
                state = {name: _ordinary(x) for name, x in buffers.items()}
                values = self._evaluate(program, parameters | state | constants | arguments)
                buffers.update({name: values[node] for name, node in program.updates.items()})
                return [values[node] for node in program.outputs], buffers

            for arguments, scale in zip(trial.arguments, _COTANGENT_SCALES, strict=False):
                self.calls.append(_observe(call, parameters, arguments, scale))

    def _evaluate(self, program: Program, inputs: Tensors) -> dict[Node, Any]:
        placeholders = program.graph.find_nodes(op="placeholder")
        values = {node: inputs[k] for node, k in zip(placeholders, program.sources, strict=True)}
        for node in program.graph.nodes:
            if node.op != "call_function":
                continue
            arguments = held_arguments(node, strict=False)
            args, kwargs = map_arg(arguments, values.__getitem__)
            result = _STAND_INS.get(node.target, node.target)(*args, **kwargs)
            values[node] = held_tensor(result) if torch.is_tensor(result) else result
            is_narrowed = torch.is_tensor(result) and not is_inexact(result)
            if values[node] is not result or (
                is_narrowed and arguments != (node.args, node.kwargs)
            ):
                self.overflow = (
                    self.overflow or f"{node.target} of {layer_of(node) or 'the module'}"
                )
        return values


def is_inexact(x: torch.Tensor) -> bool:
    """Whether `x` is of a dtype that has gradients."""
    return x.is_floating_point() or x.is_complex()


def _observe(
    call: Callable[[Tensors], tuple[Any, Tensors]],
    parameters: Tensors,
    arguments: Tensors,
    scale: float,
) -> Seen:
    arguments = _leaves(arguments)
    with Tape() as tape:
        output, buffers = call(arguments)
    outputs = list(filter(torch.is_tensor, jax.tree.leaves(output)))
    seen = Seen(_digests({str(i): y for i, y in enumerate(outputs)}), {}, _digests(buffers))
    floats = list(filter(is_inexact, outputs))
    cotangents = [scale * cotangent for cotangent in random_cotangents(floats)]
    sources = {name: x for name, x in (parameters | arguments).items() if x.requires_grad}
    try:
        return seen._replace(gradients=_digests(tape.gradients(floats, cotangents, sources)))
    except Exception:  # noqa: BLE001
        return seen  # A hook may raise anything, and an operator may have no derivative.


def _digests(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {name: _digest(x) for name, x in tensors.items()}


def _digest(x: torch.Tensor) -> torch.Tensor:
    """A few thousand sums that cover every element, so that no gradient has to be kept."""
    x = x.detach().to_dense().resolve_conj()
    flat = (torch.view_as_real(x) if x.is_complex() else x).reshape(-1)
    flat = flat.float() if flat.is_floating_point() and flat.itemsize < 4 else flat
    whole = len(flat) - len(flat) % _DIGEST_SIZE
    sums = [flat[:whole].reshape(-1, _DIGEST_SIZE).sum(0)] if whole else []
    return torch.cat([part.cpu().double() for part in (*sums, flat[whole:])])


def _ordinary(x: torch.Tensor) -> torch.Tensor:
    """`x` with no history, in a form that a backward pass can save."""
    return x.clone() if x.is_inference() else x.detach()


def _leaves(tensors: Tensors) -> Tensors:
    return {name: _ordinary(x).requires_grad_(is_inexact(x)) for name, x in tensors.items()}


def _detach_buffers(module: torch.nn.Module) -> None:
    """Each call's gradient is its own, as in JAX."""
    detached = {id(x): x.detach() for x in module.buffers() if x.grad_fn is not None}
    for layer in module.modules():
        layer._buffers.update({k: detached.get(id(x), x) for k, x in layer._buffers.items()})


def _numbers(module: torch.nn.Module) -> dict[str, str]:
    return {
        f"{path}.{name}".lstrip("."): repr(value)
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, int | float)
    }


@contextlib.contextmanager
def _no_optimizer_steps() -> Iterator[None]:
    """A backward hook may step an optimizer, whose state lies outside the sandbox."""

    def refuse(*_: Any) -> None:
        raise RuntimeError("It steps an optimizer.")

    with register_optimizer_step_pre_hook(refuse):
        yield
