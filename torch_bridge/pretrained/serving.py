"""What `--scheme` and `--kv-cache` add to a run: rounded activations, and their static scales."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from compressed_tensors.quantization.lifecycle.initialize import is_cached_attention_module

from roundel.export.layers import Layer, input_groups
from roundel.export.schemes import (
    INPUTS,
    KV_CACHE,
    Activations,
    Operand,
    Scheme,
    parse_scheme,
    recipe_for,
    scheme_in_rule,
)
from roundel.llm.model import LanguageModel
from roundel.llm.pipeline import Quantized
from roundel.llm.ranges import largest_activations
from roundel.rules import Pattern, Rules
from torch_bridge.pretrained.exports import DEFAULT_FORMAT
from torch_bridge.pretrained.source import Source

_CACHE_NAMES = ("fp8", "fp8_e4m3", "fp8-e4m3")


class Serving:
    """A run's serving schemes. Where it has none, no step changes anything.

    Args:
      rules: the user's rules, whose values may name schemes.
      scheme: the scheme of the layers that no rule names.
      kv_cache: "fp8" or None.
      exports: the names of the run's exports.

    Attributes:
      rules: the same rules, with each scheme's weight format in its place.
      activations: what the checkpoint is to say of them. `plan` and `measure` fill it in.
      notes: what the user should know.
    """

    def __init__(
        self, rules: Rules[Any], scheme: str | None, kv_cache: str | None, exports: Collection[str]
    ) -> None:
        if kv_cache is not None and str(kv_cache).strip().lower() not in _CACHE_NAMES:
            raise ValueError(f"The KV cache can be quantized to fp8, and not to {kv_cache!r}.")
        pairs = [(pattern, scheme_in_rule(value) or value) for pattern, value in rules.pairs]
        if scheme is not None:
            pairs = [*_without_default(pairs), ("*", parse_scheme(scheme))]
        self._schemes = Rules(pairs).map(lambda x: x if isinstance(x, Scheme) else None)
        self.rules = Rules(pairs).map(lambda x: x.weights if isinstance(x, Scheme) else x)
        self.activations, self.notes = Activations(), []
        self._has_cache = kv_cache is not None
        self._inputs: dict[str, str] = {}
        self._cached: dict[str, str] = {}
        self._static: dict[str, tuple[str, Operand]] = {}
        """For each activation with a static scale: that scale's name, and how it is rounded."""

        if self._has_cache or any(each and each.inputs for _, each in self._schemes.pairs):
            if "compressed-tensors" not in exports:
                raise ValueError(
                    "Only compressed-tensors holds quantized activations or a quantized KV cache. "
                    "Add --export compressed-tensors, or quantize the weights alone."
                )
            self.notes += [
                f"The {name} export holds the weights alone: it runs with activations in floats."
                for name in exports
                if name != "compressed-tensors"
            ]

    @property
    def needs_text(self) -> bool:
        """Whether there are static scales, which are measured on the calibration text."""
        kinds = (each.inputs for _, each in self._schemes.pairs if each and each.inputs)
        return self._has_cache or any(INPUTS[kind].largest for kind in kinds)

    @property
    def recipe(self) -> list[tuple[str, Any]] | None:
        """For `quantize_model`."""
        return recipe_for(self._inputs, self._cached)

    def plan(self, source: Source, layers: Mapping[str, Layer]) -> None:
        """Find the activations to round, from the weights that will be, by "block/leaf"."""
        in_blocks = {path: layer for path, layer in layers.items() if "/" in path}
        deciding = set(map(self._schemes.first_match, in_blocks))
        for number, (pattern, scheme) in enumerate(self._schemes.pairs):
            if scheme and scheme.inputs and number not in deciding:
                raise ValueError(
                    f"Activations are quantized only in the blocks, where {pattern!r} matches no "
                    "quantized layer that earlier rules leave. Remove those, or give it a format "
                    "for weights alone, such as int8-channel."
                )
        saved_inputs = {}
        for path, layer in in_blocks.items():
            index = self._schemes.first_match(path)
            scheme = None if index is None else self._schemes.pairs[index][1]
            if scheme is None:
                continue
            _check_groups(path, layer, scheme)
            if scheme.inputs is not None:
                saved = source.saved_names[path.replace("/", ".")]
                self._inputs[path] = saved_inputs[saved] = scheme.inputs
                if INPUTS[scheme.inputs].largest is not None:
                    self._static[path] = saved, INPUTS[scheme.inputs]
        self._cached = _attention_modules(source) if self._has_cache else {}
        for block, module in self._cached.items():
            for role in "kv":
                self._static[f"{block}/{role}"] = f"{module}.{role}_scale", KV_CACHE
        self.activations = Activations(saved_inputs, tuple(self._cached.values()))

    def describe(self) -> dict[str, Any]:
        """For the report, and to tell this run from another."""
        inputs = {path.replace("/", "."): kind for path, kind in self._inputs.items()}
        if not (inputs or self._has_cache):
            return {}
        return {"activations": inputs, "kv_cache": "fp8" if self._has_cache else None}

    def measure(
        self,
        model: LanguageModel,
        result: Quantized,
        tokens: np.ndarray | None,
        progress: Callable[[str, float, float], None],
    ) -> None:
        """Set the static scales from the quantized model's activations."""
        if not self._static:
            return
        assert tokens is not None
        largest = largest_activations(
            model,
            result.weights,
            tokens,
            lambda done, total: progress("Measuring the activations' scales", done, total),
        )
        scales = {}
        for path, (name, operand) in self._static.items():
            if not math.isfinite(largest[path]):
                raise ValueError(f"{path} meets NaN or infinity, so the model is damaged.")
            scales[name] = operand.static_scale(largest[path])
        self.activations = self.activations._replace(scales=scales)


def _without_default(pairs: list[tuple[Pattern, Any]]) -> list[tuple[Pattern, Any]]:
    """The rules, less a last one for all other layers. That must not have been asked for."""
    *rest, (pattern, value) = pairs
    if pattern != "*":
        return pairs
    if value is not DEFAULT_FORMAT:
        raise ValueError(
            "A scheme has its own format for the weights. Remove --format, or --scheme. For other "
            "groups, give a name such as w4a16-g64, and for some layers a --rule."
        )
    return rest


def _check_groups(path: str, layer: Layer, scheme: Scheme) -> None:
    """The export would refuse these too, but its fix is for formats."""
    axis, group = input_groups(layer)
    name, width = path.replace("/", "."), layer.shape[axis]
    if width % group == 0:
        return
    if scheme.weights.startswith("int"):
        fix = f"Add a group that does to the scheme's name, as in w4a16-g{math.gcd(width, group)}"
    else:
        fix = "Use the scheme fp8, which has a scale for each channel"
    raise ValueError(
        f"{name} has {width} inputs, which the scheme's groups of {group} do not divide. {fix}, or "
        "give the layer a rule."
    )


def _attention_modules(source: Source) -> dict[str, str]:
    """For each block that caches keys and values, the checkpoint's name for its attention."""
    found = {}
    for block_name, block in source.blocks.items():
        for name, module in block.named_modules(prefix=block_name):
            projection = next((x for x in ("k_proj", "qkv_proj") if hasattr(module, x)), None)
            if projection and is_cached_attention_module(module):
                saved = source.saved_names[f"{name}.{projection}.weight"]
                found[block_name] = saved.removesuffix(f".{projection}.weight")
    if not found:
        raise ValueError(
            f"compressed-tensors cannot quantize the KV cache of {source.files.name}: it needs "
            "attention with a k_proj or a qkv_proj. Remove --kv-cache."
        )
    return found
