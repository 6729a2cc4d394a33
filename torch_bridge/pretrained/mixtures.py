"""Blocks in a form that converts well: experts as batched products, recurrences in short chunks."""

import copy
import functools
import math

import torch


def expert_modules(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The modules that hold a layer's experts, as transformers' interface for them marks them."""
    return {name: each for name, each in model.named_modules() if hasattr(each, "_apply_gate")}


def expert_stacks(model: torch.nn.Module) -> list[str]:
    """The names of the parameters that hold one matrix for each expert."""
    return [name for name, x in model.named_parameters() if x.ndim == 3 and "experts." in name]


def with_masked_experts(block: torch.nn.Module) -> torch.nn.Module:
    """A block with the same parameters and results, whose shapes do not depend on the routing."""
    for path, experts in expert_modules(block).items():
        masked = copy.copy(experts)
        masked.forward = functools.partial(_masked_forward, masked)
        block = replaced(block, path, masked)
    return block


def chunk_options(block: torch.nn.Module, length: int) -> dict[str, int]:
    """Arguments that change no result of a gated delta rule, and shorten its traced program.

    Tracing unrolls a step for each token of a chunk, and one for each chunk. Their sum is least
    for chunks of √length tokens.
    """
    has_delta_rule = any("GatedDeltaNet" in type(each).__name__ for each in block.modules())
    return {"chunk_size": math.isqrt(length)} if has_delta_rule else {}


def replaced(module: torch.nn.Module, path: str, new: torch.nn.Module) -> torch.nn.Module:
    """A module like `module`, with its submodules but for the one at `path`."""
    name, _, rest = path.partition(".")
    clone = copy.copy(module)
    child = replaced(module.get_submodule(name), rest, new) if rest else new
    clone._modules = {**module._modules, name: child}
    return clone


def _masked_forward(
    experts: torch.nn.Module, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Every expert runs on every token, and gets zeros for those that were not sent to it.

    So each expert's Hessian is that of its own tokens. A ragged dot would do less work on a TPU,
    but elsewhere XLA runs it as such a product, over as many copies of a token as it has experts.

    Args:
      experts: the module with the stacks.
      hidden: [tokens, width].
      chosen: each token's experts, [tokens, k].
      weights: the router's weight for each of those, [tokens, k].
    """
    count = len(experts.get_parameter("down_proj"))
    is_chosen = chosen == torch.arange(count)[:, None, None]  # [experts, tokens, k]
    is_sent = is_chosen.any(-1, keepdim=True)
    share = (is_chosen * weights).sum(-1, keepdim=True)

    def project(name: str, x: torch.Tensor) -> torch.Tensor:
        equation = "eti,eio->eto" if experts.is_transposed else "eti,eoi->eto"
        y = torch.einsum(equation, x * is_sent, getattr(experts, name))
        return y + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else y

    if getattr(experts, "has_gate", True):
        inner = experts._apply_gate(project("gate_up_proj", hidden))  # type: ignore[operator]
    else:
        inner = experts.act_fn(project("up_proj", hidden))  # type: ignore[operator]
    return (project("down_proj", inner) * share).sum(0)
