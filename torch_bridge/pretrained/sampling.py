"""Sampling from a torch decoder, a token at a time for many windows at once."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import DynamicLayer

from torch_bridge.pretrained.source import Source


class CannotWrite(ValueError):
    def __init__(self, source: Source, reason: str) -> None:
        super().__init__(
            f"{source.files.name} cannot write text here: {reason}. Give --calibration."
        )
        self.reason = reason


def sample(
    source: Source, tokens: torch.Tensor, draws: torch.Tensor, advance: Callable[[int], None]
) -> np.ndarray:
    """Fill each place of `tokens` that holds -1, by the uniform draw for that place."""
    caches: dict[str, transformers.Cache] = {}
    for place in range(1, tokens.shape[1]):
        with _fast_attention(tokens.device):
            output = source.model(input_ids=tokens[:, place - 1 : place], use_cache=True, **caches)
        # A model takes its cache by the name it returns it under, which varies with transformers.
        caches = {name: x for name, x in output.items() if isinstance(x, transformers.Cache)}
        if not caches:
            raise CannotWrite(source, "it keeps no cache of keys and values")
        if place == 1:
            for cache in caches.values():
                _reserve(cache, tokens.shape[1])
        cumulative = output.logits[:, -1].float().softmax(-1).cumsum_(-1)
        drawn = torch.searchsorted(cumulative, draws[:, place, None] * cumulative[:, -1:])[:, 0]
        drawn = drawn.clamp(max=cumulative.shape[1] - 1)  # After a NaN, which is reported below.
        tokens[:, place] = torch.where(tokens[:, place] < 0, drawn, tokens[:, place])
        advance(len(tokens))
    if not cumulative.isfinite().all():
        raise CannotWrite(source, "it gives NaN or infinity")
    return tokens.cpu().numpy()


def _fast_attention(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if device.type == "cuda":
        # All but cuDNN's, which builds a plan for each new length.
        kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        return sdpa_kernel(kernels)
    return _GroupedQueries() if device.type == "cpu" else contextlib.nullcontext()


def _reserve(cache: transformers.Cache, length: int) -> None:
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = _ReservedLayer(layer, length)


class _ReservedLayer(DynamicLayer):
    """Keys and values that grow in place. Transformers' own are copied whole at each step."""

    def __init__(self, first: DynamicLayer, length: int) -> None:
        super().__init__()
        self.__dict__.update(vars(first))
        self.room = [
            torch.nn.functional.pad(x, (0, 0, 0, length - x.shape[-2]))
            for x in (first.keys, first.values)
        ]

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.get_seq_length()
        stop = start + keys.shape[-2]
        for room, new in zip(self.room, (keys, values), strict=True):
            room[..., start:stop, :] = new
        self.keys, self.values = (room[..., :stop, :] for room in self.room)
        return self.keys, self.values


class _GroupedQueries(TorchFunctionMode):
    """Has the heads that share keys attend as one head with several queries, which is the same.

    In bfloat16 on a CPU, that is about four times as fast for three heads a group.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = kwargs or {}
        is_grouped = func is scaled_dot_product_attention and options.get("enable_gqa")
        if not is_grouped or options.get("is_causal") or options.get("attn_mask") is not None:
            return func(*args, **options)
        queries, keys, *others = args
        grouped = queries.reshape(*keys.shape[:2], -1, queries.shape[-1])
        return func(grouped, keys, *others, **options).reshape(*queries.shape[:-1], -1)
