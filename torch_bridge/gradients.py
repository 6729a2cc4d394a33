"""Torch's gradients as a training loop gets them, with every hook and custom backward pass."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction


class Tape(TorchFunctionMode):
    """Run a forward pass inside it, and then ask it for gradients. No tensor's `grad` changes.

    A reentrant checkpoint needs a whole `backward()`, which writes to every leaf that took part,
    and hides some of them from the graph. So the tape notes each leaf that an operator is given.
    """

    def __init__(self) -> None:
        super().__init__()
        self._leaves: set[torch.Tensor] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for x in torch.utils._pytree.tree_leaves((args, kwargs)):
            if torch.is_tensor(x) and x.requires_grad and x.is_leaf:
                self._leaves.add(x)
        return func(*args, **(kwargs or {}))

    def gradients(
        self,
        outputs: Sequence[torch.Tensor],
        cotangents: Sequence[torch.Tensor],
        sources: Mapping[str, torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        """The gradient of the outputs' products with their cotangents, for each source."""
        pairs = [(y, c) for y, c in zip(outputs, cotangents, strict=True) if y.requires_grad]
        in_graph = [step.variable for step in _steps(outputs) if hasattr(step, "variable")]
        saved = {x: x.grad for x in (*self._leaves, *in_graph, *sources.values()) if x.is_leaf}
        try:
            for x in saved:
                x.grad = None
            if pairs:
                # Part of the graph may be the user's, or serve the module's next call.
                ends, seeds = zip(*pairs, strict=True)
                torch.autograd.backward(ends, seeds, retain_graph=True)
            return {
                name: torch.zeros_like(x) if x.grad is None else x.grad.to_dense()
                for name, x in sources.items()
            }
        finally:
            for x, grad in saved.items():
                x.grad = grad


def random_cotangents(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Normal noise like each output, the same each time."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(y.shape, generator=generator).to(y) for y in outputs]


def custom_backward_passes(outputs: Sequence[torch.Tensor]) -> list[str]:
    """The name of each `torch.autograd.Function` that the outputs come through."""
    kinds = {step._forward_cls for step in _steps(outputs) if hasattr(step, "_forward_cls")}
    # A checkpoint's is the gradient of its forward code. A custom operator's rule brings its own.
    names = (kind.__name__ for kind in kinds - {CheckpointFunction})
    return sorted(name for name in names if not name.startswith("Generated"))


def _steps(outputs: Sequence[torch.Tensor]) -> set[Any]:
    """The nodes of the outputs' backward graph."""
    reached: set[Any] = set()
    pending: list[Any] = [y.grad_fn for y in outputs]
    while pending:
        if (step := pending.pop()) is not None and step not in reached:
            reached.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    return reached
