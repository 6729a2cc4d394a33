"""Runs a user's module, and then puts back whatever the run changed.

A deep copy would not do: it loses the hooks on tensors, and a closure still reaches the original.
"""

import contextlib
import copy
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_CONTAINERS = (dict, list, set, deque)
# How many objects that are no modules the search passes through: a cache, and its layers.
_DEPTH = 2


@contextlib.contextmanager
def attributes_restored(root: Any) -> Iterator[None]:
    """On exit, each attribute and container under `root` holds the objects that it held before."""
    saved = [(x, _items(x)) for x in _reachable(root) if isinstance(x, _CONTAINERS)]
    try:
        yield
    finally:
        for container, items in saved:
            if list(map(id, _items(container))) != list(map(id, items)):
                _refill(container, items)


@contextlib.contextmanager
def sandboxed(root: Any, device: torch.device | None = None) -> Iterator[None]:
    """Inside, the tensors under `root` have copies of their values, and no `grad`.

    On exit all is as it was, torch's random state included. Parameters and buffers are on `device`
    meanwhile, if one is given.
    """
    found = _reachable(root)
    tensors = [x for x in found if torch.is_tensor(x) and not x.is_inference()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(random_state_restored())
        stack.enter_context(attributes_restored(root))
        # A write would otherwise invalidate a backward pass that the user has yet to run.
        stack.enter_context(torch.autograd._unsafe_preserve_version_counter(tuple(tensors)))
        for x in found:
            if isinstance(x, torch.Generator):
                stack.callback(x.set_state, x.get_state())
            elif type(x) is np.ndarray and x.flags.writeable:
                stack.callback(np.copyto, x, x.copy())
        for x in tensors:
            stack.enter_context(_on_a_copy(x))
        _place([x for x in found if isinstance(x, torch.nn.Module)], device)
        yield


def random_state_restored() -> contextlib.AbstractContextManager[None]:
    """Torch's generators are restored on exit. CUDA is not started for this."""
    return torch.random.fork_rng(_started_gpus(), device_type="cuda")


def random_state() -> torch.Tensor:
    """The bytes of the generators that `random_state_restored` restores."""
    return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, _started_gpus())])


def _started_gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


@contextlib.contextmanager
def _on_a_copy(tensor: torch.Tensor) -> Iterator[None]:
    data, is_leaf, requires_grad = tensor.data, tensor.is_leaf, tensor.requires_grad
    grad = tensor.grad if is_leaf else None
    tensor.data = data.clone()
    if is_leaf:
        tensor.grad = None
    try:
        yield
    finally:
        if is_leaf and not tensor.is_leaf:
            tensor.detach_()  # An update in place has tied it to the run's graph.
        tensor.data = data
        if is_leaf:
            tensor.requires_grad, tensor.grad = requires_grad, grad


def _place(modules: list[torch.nn.Module], device: torch.device | None) -> None:
    """Move parameters and buffers, and replace those from inference mode, which take no `grad`."""
    copies: dict[int, Any] = {}
    for module in modules:
        slots: Any
        for slots in (module._parameters, module._buffers):
            for name, x in slots.items():
                if x is not None and x.is_inference():
                    slots[name] = x = copy.deepcopy(x, copies)
                if x is not None and device is not None:
                    x.data = x.data.to(device)


def _reachable(root: Any) -> list[Any]:
    """`root`, and what its attributes and containers hold, each once."""
    found: dict[int, Any] = {}
    pending = deque([(root, _DEPTH)])
    while pending:
        x, depth = pending.popleft()
        if id(x) in found:
            continue
        found[id(x)] = x
        if isinstance(x, (*_CONTAINERS, tuple)):
            pending += [(item, depth) for item in _items(x)]
        if isinstance(x, torch.nn.Module):
            pending.append((vars(x), _DEPTH))
        elif depth and _holds_model_state(x):
            pending.append((vars(x), depth - 1))
    return list(found.values())


def _holds_model_state(x: Any) -> bool:
    """Python's own objects, such as loggers and queues, belong to the whole program."""
    is_pythons = str(type(x).__module__).partition(".")[0] in sys.stdlib_module_names
    if is_pythons or isinstance(x, type | types.ModuleType | torch.Tensor):
        return isinstance(x, types.SimpleNamespace)
    return hasattr(x, "__dict__")


def _items(container: Any) -> list[Any]:
    """A container's elements. Those of a dict are its keys and values in turn."""
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
