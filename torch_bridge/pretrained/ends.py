"""What comes before a decoder's first block and after its last, as torch modules of their own."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jaxtyping import Array, ArrayLike

from roundel.llm.model import Ends
from torch_bridge.pretrained import running
from torch_bridge.pretrained.functions import converted
from torch_bridge.pretrained.mixtures import replaced
from torch_bridge.pretrained.running import Call
from torch_bridge.pretrained.source import Source

WHOLE = "whole."
"""What the parameters' names start with, in the modules here."""


class Head(torch.nn.Module):
    """From the last block's output to logits. The model's own code scales or caps them.

    Args:
      model: the whole model.
      path: its submodule that gives the last hidden states.
      last_layers: those that this submodule runs after its blocks.
      output_type: what that submodule returns.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        path: str,
        last_layers: Mapping[str, torch.nn.Module],
        output_type: type,
    ) -> None:
        super().__init__()
        self.whole = replaced(model, path, _Tail(last_layers, output_type))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.whole(inputs_embeds=hidden, use_cache=False).logits


class _Tail(torch.nn.Module):
    """Stands in for the decoder, and takes its embeddings for the last block's output."""

    def __init__(self, layers: Mapping[str, torch.nn.Module], output_type: type) -> None:
        super().__init__()
        self.output_type = output_type
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *_: object, inputs_embeds: torch.Tensor, **__: object) -> Any:
        for layer in self.children():
            inputs_embeds = layer(inputs_embeds)
        return self.output_type(last_hidden_state=inputs_embeds)


class _Front(torch.nn.Module):
    """From tokens to the first block's input: the decoder, with no blocks and no last layers."""

    def __init__(self, source: Source, last_layers: Sequence[str]) -> None:
        super().__init__()
        path, _, stack = source.stack.rpartition(".")
        self.whole = replaced(source.model.get_submodule(path), stack, torch.nn.ModuleList())
        for name in last_layers:
            self.whole = replaced(self.whole, name, torch.nn.Identity())

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.whole(input_ids=tokens, use_cache=False).last_hidden_state


def ends_of(source: Source, last_layers: Sequence[str], tokens: np.ndarray) -> Ends | None:
    """None if the head is no plain linear layer. `tokens` is one window, to check against torch."""
    model = source.model
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(embedding, torch.nn.Embedding) or not isinstance(head, torch.nn.Linear):
        return None
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    # Most runs leave the embedding alone, and need not pay for converting it.
    front = functools.cache(lambda: _embedder(source, last_layers, names[embedding], tokens))
    return Ends(
        embedding=names[embedding],
        head=names[head],
        head_leaf=WHOLE + names[head],
        tied=names[head] not in source.saved_names,
        table=lambda: source.tensor(names[embedding]).float().numpy(),
        embed_with=lambda table, tokens: front()(table, tokens),
    )


def _embedder(
    source: Source, last_layers: Sequence[str], table_name: str, tokens: np.ndarray
) -> Callable[[ArrayLike, ArrayLike], Array]:
    front, path = _Front(source, last_layers), source.stack.rpartition(".")[0]
    names = {leaf: f"{path}.{leaf.removeprefix(WHOLE)}" for leaf, _ in front.named_parameters()}
    (table_leaf,) = (leaf for leaf, name in names.items() if name == table_name)
    expected = torch.from_numpy(running.embed(source, tokens))
    held = running.in_float32(source, list(names.values()))
    params = {leaf: held[name].numpy() for leaf, name in names.items()}
    # The first call may come while JAX traces, and the check needs values.
    with source.holding(held), jax.ensure_compile_time_eval():
        call = Call(torch.from_numpy(tokens), (), {})
        apply = converted(source, "the embedding", front, call, params, expected)
    del params[table_leaf]
    return lambda table, tokens: apply({**params, table_leaf: table}, tokens)
