"""The small layers of mixtures and hybrids, which stay in floats unless a rule names them."""

import re
from typing import TypeVar

import torch

from roundel.rules import Pattern, Rules, matches
from torch_bridge.pretrained.source import Source

T = TypeVar("T")

_ROUTER = re.compile(r"(gate|router|\w+_gate)\.")
_NARROW = 8
"""A projection for gates has a side this many times shorter than the model's width, or more."""


def spare_small_layers(source: Source, rules: Rules[T | None]) -> tuple[Rules[T | None], list[str]]:
    """Rules that skip routers, short convolutions and gates' projections, and a note on those.

    They hold few weights, and steer all the others. A rule reaches one only if it names that very
    layer, as `mlp.gate` does, and not all that is around it, as `mlp` and `*` do.
    """
    spared = {}
    for name, kind in small_layers(source).items():
        index = rules.first_match(name)
        pattern, choice = ("*", None) if index is None else rules.pairs[index]
        if choice is not None and not _names(pattern, name):
            spared[name] = kind
    if not spared:
        return rules, []
    examples = {kind: name for name, kind in reversed(spared.items())}
    listed = "; ".join(f"{kind}, such as {name}" for kind, name in sorted(examples.items()))
    note = f"These small layers stay in floats unless a rule names them: {listed}."
    return Rules([*((f"/{name}", None) for name in spared), *rules.pairs]), [note]


def small_layers(source: Source) -> dict[str, str]:
    """What each such weight is, by its name."""
    width = source.model.get_input_embeddings().weight.shape[1]
    kinds = {}
    for path, module in source.model.get_submodule(source.stack).named_modules(prefix=source.stack):
        children = dict(module.named_children())
        has_convolution = any(isinstance(each, torch.nn.Conv1d) for each in children.values())
        for leaf, x in module.named_parameters():
            if x.ndim < 2 or not leaf.endswith("weight"):
                continue
            if "experts" in children and _ROUTER.match(leaf):
                kinds[f"{path}.{leaf}"] = "routers"
            elif isinstance(module, torch.nn.Conv1d):
                kinds[f"{path}.{leaf}"] = "short convolutions"
            elif has_convolution and x.ndim == 2 and min(x.shape) * _NARROW <= width:
                kinds[f"{path}.{leaf}"] = "gates' projections"
    return kinds


def _names(pattern: Pattern, name: str) -> bool:
    """Whether a pattern that matches a weight tells its layer from the layers beside it."""
    parent = name.rsplit(".", 2)[0]
    return not matches(pattern, f"{parent}.another.weight")
