"""A torch decoder as a `LanguageModel`, with every part checked against torch.

No family is named here: two runs of the model show what its parts are and how it calls them.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import torch

from roundel.learned.paths import Block
from roundel.llm.model import LanguageModel
from torch_bridge.modules import JaxFunction
from torch_bridge.operators import RULES
from torch_bridge.pretrained import running
from torch_bridge.pretrained.running import Call, hidden_of
from torch_bridge.pretrained.source import Source
from torch_bridge.tensors import on_host, to_numpy

Apply = Callable[[Any, Any], jax.Array]

TOLERANCE = 1e-3
"""Of each token's output, by its norm. Rounding in float32 gives up to about 1e-5."""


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
    if not _error(early_logits.numpy(), logits[:, :shared]) <= TOLERANCE:
        raise source.unsupported("its tokens see later ones, so it is not causal")
    head = converter.head(survey.head(), logits)
    return LanguageModel(functools.partial(running.embed, source), converter.blocks, head)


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
        return _read(self.source, {leaf: f"{name}.{leaf}" for leaf in own})


class _Survey:
    """A first run: what else each block is given, and which layers follow the last one."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.calls: dict[str, tuple[Any, Any]] = {}
        self.path = source.stack.rpartition(".")[0]
        self.decoder = source.model.get_submodule(self.path)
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
        hooks.append(self.decoder.register_forward_hook(self._note_output))
        try:
            logits = running.run(self.source, tokens, visit)
        finally:
            for hook in hooks:
                hook.remove()
        if order != list(self.source.blocks) or not self.path:
            raise self.source.unsupported("no decoder in it runs each block once, in order")
        return logits

    def head(self) -> torch.nn.Module:
        """The model around a decoder that only runs its last layers."""
        layers = {name: self.decoder.get_submodule(name) for name in self.after}
        return _Head(_replaced(self.source.model, self.path, _Tail(layers, self.output_type)))

    def _note_output(self, decoder: Any, inputs: Any, output: Any) -> None:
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
        block, params = self.source.blocks[name], self.blocks.params(name)
        kind = (_make(block), call.args, call.kwargs)
        alike = (apply for other, apply in self.kinds if _equal(kind, other))
        apply = next((a for a in alike if self._error(a, params, output) <= TOLERANCE), None)
        if apply is None:
            apply = self._converted(name, block, call, params, output)
            self.kinds.append((kind, apply))
        self.blocks.applies[name], self.hidden = apply, output.clone()

    def head(self, head: torch.nn.Module, logits: torch.Tensor) -> Callable[[], Block]:
        source = self.source
        names = {leaf: leaf.removeprefix("whole.") for leaf, _ in head.named_parameters()}
        with source.holding(running.in_float32(source, list(names.values()))):
            call = Call(self.hidden, (), {})
            apply = self._converted("the head", head, call, _read(source, names), logits)
        return lambda: Block(apply, _read(source, names))

    def _converted(self, name: str, module: Any, call: Call, params: Any, output: Any) -> Apply:
        try:
            apply = _as_apply(module, call)
            error = self._error(apply, params, output)
        except (AttributeError, RuntimeError, TypeError, ValueError) as cause:
            said = " ".join(str(cause).split()[:60]).rstrip(".")
            raise self.source.unsupported(f"{name} cannot be converted to JAX ({said})") from cause
        if not error <= TOLERANCE:
            raise self.source.unsupported(f"in JAX, {name} differs from torch by {error:.2g}")
        return apply

    def _error(self, apply: Apply, params: Any, output: torch.Tensor) -> float:
        with jax.default_matmul_precision("highest"):
            return _error(np.asarray(apply(params, self.hidden.numpy())), output)


class _Tail(torch.nn.Module):
    """Stands in for the decoder, and takes its embeddings for the last block's output."""

    def __init__(self, layers: Mapping[str, torch.nn.Module], output_type: Any) -> None:
        super().__init__()
        self.output_type = output_type
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *_: Any, inputs_embeds: torch.Tensor, **__: Any) -> Any:
        for layer in self.children():
            inputs_embeds = layer(inputs_embeds)
        return self.output_type(last_hidden_state=inputs_embeds)


class _Head(torch.nn.Module):
    """The model's own code does the rest, such as scaling or capping the logits."""

    def __init__(self, whole: torch.nn.Module) -> None:
        super().__init__()
        self.whole = whole

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.whole(inputs_embeds=hidden, use_cache=False).logits


def _as_apply(module: torch.nn.Module, call: Call) -> Apply:
    """`apply(params, hidden)` for any batch size, with a block's masks and rotary tables inside."""
    function = JaxFunction(module, ((call.hidden, *call.args), call.kwargs), RULES)
    args, kwargs = on_host((call.args, call.kwargs))

    # Traced once for each batch size, however many blocks and programs it serves.
    @functools.partial(jax.jit, inline=True)
    def apply(params: Any, hidden: jax.Array) -> jax.Array:
        # The weights are not mapped, so each of their products stays one matmul.
        return jax.vmap(lambda x: hidden_of(function(params, x[None], *args, **kwargs))[0])(hidden)

    return apply


def _replaced(module: Any, path: str, new: torch.nn.Module) -> torch.nn.Module:
    """A module like `module`, with its submodules but for the one at `path`."""
    name, _, rest = path.partition(".")
    clone = copy.copy(module)
    child = _replaced(getattr(module, name), rest, new) if rest else new
    clone._modules = {**module._modules, name: child}
    return clone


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


def _error(ours: np.ndarray, theirs: torch.Tensor) -> float:
    """The largest error of any token, so that one huge activation cannot hide the others'."""
    errors = (torch.tensor(ours) - theirs).norm(dim=-1) / (theirs.norm(dim=-1) + 1e-30)
    return float(errors.max())


def _read(source: Source, names: Mapping[str, str]) -> dict[str, jax.Array]:
    stored = {leaf: to_numpy(source.tensor(name)) for leaf, name in names.items()}
    return {leaf: jax.device_put(x.astype(np.float32)) for leaf, x in stored.items()}
