"""A torch decoder as a `LanguageModel`, with every part checked against torch.

No family is named here: two runs of the model show what its parts are and how it calls them.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import torch

from roundel.learned.paths import Block
from roundel.llm.model import LanguageModel
from torch_bridge.pretrained import running
from torch_bridge.pretrained.ends import WHOLE, Head, ends_of
from torch_bridge.pretrained.functions import (
    TOLERANCE,
    Apply,
    converted,
    error_of,
    read,
    token_errors,
)
from torch_bridge.pretrained.running import Call
from torch_bridge.pretrained.source import Source, reads_images


def language_model(source: Source, length: int) -> LanguageModel:
    """The model for windows of `length` tokens."""
    first, second = np.random.default_rng(0).integers(source.vocabulary, size=(2, 1, length))
    shared = length // 2
    second[:, :shared] = first[:, :shared]

    survey = _Survey(source)
    early_logits = survey.run(first)[:, :shared].clone()
    if not early_logits.isfinite().all():
        raise ValueError("The head gives NaN or infinity, so the model is damaged.")
    converter = _Converter(source, survey.calls, running.embed(source, second))
    logits = running.run(source, second, converter.visit)
    changes = token_errors(early_logits.numpy(), logits[:, :shared])
    # In a mixture, rounding can send a token to another expert, which changes those after it.
    if not (changes.min() if source.layout.experts else changes.max()) <= TOLERANCE:
        raise source.unsupported("its tokens see later ones, so it is not causal")
    head = converter.head(*survey.head(), logits)
    embed = functools.partial(running.embed, source)
    return LanguageModel(embed, converter.blocks, head, ends_of(source, survey.after, first))


class _Blocks(Mapping[str, Block]):
    """Reads a block's weights each time that it is asked for."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.applies: dict[str, Apply] = {}

    def __getitem__(self, name: str) -> Block:
        return Block(self.applies[name], self.params(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.applies)

    def __len__(self) -> int:
        return len(self.applies)

    def params(self, name: str) -> dict[str, jax.Array]:
        own = dict(self.source.blocks[name].named_parameters())
        return read(self.source, {leaf: f"{name}.{leaf}" for leaf in own})


class _Survey:
    """A first run: what else each block is given, and which layers follow the last one."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.calls: dict[str, tuple[Any, Any]] = {}
        self.path = path = source.stack.rpartition(".")[0]
        self.decoder = source.model.get_submodule(path)
        # A vision-language model keeps its decoder and its vision tower in one body.
        self.body = path.partition(".")[0] if reads_images(source.model.config) else path
        self.after: list[str] = []
        self.output_type: Any = None

    def run(self, tokens: np.ndarray) -> torch.Tensor:
        order: list[str] = []

        def visit(name: str, call: Call, output: torch.Tensor) -> None:
            if not output.isfinite().all():
                raise ValueError(f"{name} gives NaN or infinity, so the model is damaged.")
            order.append(name)
            self.calls[name] = call.args, call.kwargs
            self.after.clear()

        hooks = [
            child.register_forward_hook(lambda *_, name=name: self.after.append(name))
            for name, child in self.decoder.named_children()
        ]
        body = self.source.model.get_submodule(self.body)
        hooks.append(body.register_forward_hook(self._note_output))
        try:
            logits = running.run(self.source, tokens, visit)
        finally:
            for hook in hooks:
                hook.remove()
        if order != list(self.source.blocks) or not self.body:
            raise self.source.unsupported("no decoder in it runs each block once, in order")
        return logits

    def head(self) -> tuple[Head, dict[str, str]]:
        """The head, and the model's name for each of its parameters."""
        layers = {name: self.decoder.get_submodule(name) for name in self.after}
        head = Head(self.source.model, self.body, layers, self.output_type)
        names = {
            leaf: leaf.replace(f"{WHOLE}{self.body}.", f"{self.path}.", 1)
            for leaf, _ in head.named_parameters()
        }
        return head, {leaf: name.removeprefix(WHOLE) for leaf, name in names.items()}

    def _note_output(self, body: Any, inputs: Any, output: Any) -> None:
        self.output_type = type(output)


class _Converter:
    """A second run, on other tokens: each block gets a function that agrees with it."""

    def __init__(self, source: Source, calls: Mapping[str, Any], embedded: np.ndarray) -> None:
        self.source, self.calls, self.hidden = source, calls, torch.from_numpy(embedded)
        self.blocks = _Blocks(source)
        self.kinds: list[tuple[Any, Apply]] = []

    def visit(self, name: str, call: Call, output: torch.Tensor) -> None:
        if not _equal(call.hidden, self.hidden):
            raise self.source.unsupported(f"the input of {name} is not the last layer's output")
        if not _equal((call.args, call.kwargs), self.calls[name]):
            raise self.source.unsupported(f"{name} is given more of the text than hidden states")
        block = self.source.blocks[name]
        case = block, call, self.blocks.params(name), output
        kind = (_make(block), call.args, call.kwargs)
        alike = (apply for other, apply in self.kinds if _equal(kind, other))
        apply = next((each for each in alike if error_of(each, *case) <= TOLERANCE), None)
        if apply is None:
            apply = converted(self.source, name, *case)
            self.kinds.append((kind, apply))
        self.blocks.applies[name], self.hidden = apply, output.clone()

    def head(
        self, head: Head, names: Mapping[str, str], logits: torch.Tensor
    ) -> Callable[[], Block]:
        source, call = self.source, Call(self.hidden, (), {})
        with source.holding(running.in_float32(source, list(names.values()))):
            apply = converted(source, "the head", head, call, read(source, names), logits)
        return lambda: Block(apply, read(source, names))


def _make(block: torch.nn.Module) -> list[Any]:
    """All that can be seen of a block, but for its weights' values and its place."""
    return [
        (
            name,
            type(module),
            {k: v for k, v in vars(module).items() if _is_plain(v) and k != "layer_idx"},
            {k: str(x.shape) for k, x in module.named_parameters(recurse=False)},
            dict(module.named_buffers(recurse=False)),
        )
        for name, module in block.named_modules()
    ]


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float | str)


def _equal(first: Any, second: Any) -> bool:
    (ours, structure), (theirs, other) = jax.tree.flatten(first), jax.tree.flatten(second)
    return structure == other and all(  # type: ignore[operator]
        torch.is_tensor(y) and x.equal(y) if torch.is_tensor(x) else type(x) is type(y) and x == y
        for x, y in zip(ours, theirs, strict=True)
    )
