"""Parts of a torch decoder as JAX functions, and how closely those must agree with torch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.modules import JaxFunction
from torch_bridge.operators import RULES
from torch_bridge.pretrained.mixtures import chunk_options, expert_stacks, with_masked_experts
from torch_bridge.pretrained.running import Call, hidden_of
from torch_bridge.pretrained.source import Source
from torch_bridge.tensors import on_host, to_numpy

Params = Mapping[str, Any]
Apply = Callable[[Params, Any], jax.Array]

TOLERANCE = 1e-3
"""Of each token's output, by its norm. Rounding in float32 gives up to about 1e-5."""
_REROUTED = 0.01
"""The share of tokens that rounding may send to another expert, where a router nearly ties."""


def converted(
    source: Source,
    name: str,
    module: torch.nn.Module,
    call: Call,
    params: Params,
    output: torch.Tensor,
) -> Apply:
    """`apply(params, x)` for a part that gave `output` in torch. It is refused if they differ."""
    try:
        apply = _as_apply(module, call)
        error = error_of(apply, module, call, params, output)
    except (AttributeError, RuntimeError, TypeError, ValueError) as cause:
        said = " ".join(str(cause).split()[:60]).rstrip(".")
        raise source.unsupported(f"{name} cannot be converted to JAX ({said})") from cause
    if not error <= TOLERANCE:
        raise source.unsupported(f"in JAX, {name} differs from torch by {error:.2g}")
    return apply


def error_of(
    apply: Apply, module: torch.nn.Module, call: Call, params: Params, output: torch.Tensor
) -> float:
    """The largest error of any token, so that one huge activation cannot hide the others'."""
    with jax.default_matmul_precision("highest"):
        errors = token_errors(np.asarray(apply(params, call.hidden.numpy())), output)
    share = 1 - _REROUTED if expert_stacks(module) else 1.0
    return float(errors.quantile(share, interpolation="lower"))


def token_errors(ours: np.ndarray, theirs: torch.Tensor) -> torch.Tensor:
    """The norm of each token's difference, as a share of its own."""
    return (torch.tensor(ours) - theirs).norm(dim=-1) / (theirs.norm(dim=-1) + 1e-30)


def read(source: Source, names: Mapping[str, str]) -> dict[str, jax.Array]:
    """Float32 arrays on the device, for the model's name of each leaf."""
    return {
        leaf: jax.device_put(to_numpy(source.tensor(name)).astype(np.float32))
        for leaf, name in names.items()
    }


def _as_apply(module: torch.nn.Module, call: Call) -> Apply:
    """`apply(params, hidden)` for any batch size, with a block's masks and rotary tables inside."""
    options = call.kwargs | chunk_options(module, call.hidden.shape[1])
    example = ((call.hidden, *call.args), options)
    function = JaxFunction(with_masked_experts(module), example, RULES)
    args, kwargs = on_host((call.args, options))

    # Traced once for each batch size, however many blocks and programs it serves.
    @functools.partial(jax.jit, inline=True)
    def apply(params: Params, hidden: jax.Array) -> jax.Array:
        # The weights are not mapped, so each of their products stays one matmul.
        return jax.vmap(lambda x: hidden_of(function(params, x[None], *args, **kwargs))[0])(hidden)

    return apply
