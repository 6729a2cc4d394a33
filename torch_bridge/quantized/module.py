"""One call that quantizes any torch module."""

import collections
import copy
import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Generic

import jax
import jax.numpy as jnp
import numpy as np
import torch

from roundel.arrays.qarray import QArray
from roundel.arrays.quantize import Quantizer
from roundel.formats.names import FormatLike, require_name
from roundel.learned.config import RoundingConfig
from roundel.learned.heads import Head
from roundel.learned.many_blocks import learn_blocks
from roundel.learned.planning import Survey, checked_config, plan
from roundel.learned.samples import Samples
from roundel.rules import Rules, RulesLike, as_rules
from roundel.runs.progress import Progress
from torch_bridge.modules import module_to_jax
from torch_bridge.operators.table import Rule
from torch_bridge.quantized import files
from torch_bridge.quantized.batches import Batch, Calibration, Key, as_call, joined
from torch_bridge.quantized.chain import Chain, OfOneSample
from torch_bridge.quantized.cutting import Arrays
from torch_bridge.quantized.files import Module
from torch_bridge.quantized.outputs import Gives, by_path, chosen_outputs, kind_of
from torch_bridge.tensors import on_host

Choice = FormatLike | Quantizer | None
SKIPPED = "a rule skips it"
NO_PRODUCT = "it is no weight of a matmul or a convolution that the output needs"


@dataclasses.dataclass(frozen=True)
class QuantizedModule(Generic[Module]):
    """What `quantize_module` gives. Printing it tells what was quantized, and what was not.

    Attributes:
      module: a copy of the module, whose weights have the quantized values.
      weights: their codes and scales, by the names of `named_parameters()`.
      floats: for each other parameter, why it was left as it is.
    """

    module: Module
    weights: dict[str, QArray]
    floats: dict[str, str]

    def __str__(self) -> str:
        size = sum(weight.size for weight in self.weights.values())
        bits = 8 * sum(weight.nbytes for weight in self.weights.values()) / size
        rest = {name: self.module.get_parameter(name) for name in self.floats}
        left = sum(x.numel() for x in rest.values())
        lines = [
            f"Quantized: {len(self.weights)} tensors with {size:,} weights, at {bits:.2f} bits.",
            f"In floats: {len(rest)} tensors with {left:,} values.",
        ]
        # Vectors are biases and norms, as everyone expects.
        lines += [f"  {n} {list(x.shape)}: {self.floats[n]}" for n, x in rest.items() if x.ndim > 1]
        return "\n".join(lines)


def quantize_module(
    module: Module,
    batches: Iterable[Batch] | Batch,
    format: Choice | RulesLike[Choice] = "int4-g64",
    *,
    out: str | os.PathLike[str] | None = None,
    mask: Key | None = None,
    output: Key | None = None,
    gives: Gives | None = None,
    config: RoundingConfig | None = None,
    seed: int = 0,
    operators: Mapping[object, Rule] | None = None,
    quiet: bool = False,
) -> QuantizedModule[Module]:
    """Quantize a module's weights so that its output on inputs like `batches` changes least.

    Args:
      module: it is calibrated in evaluation mode, and is not changed.
      batches: each is a tensor, a tuple of the module's arguments, or a dict of its keywords, with
        the samples on axis 0. Those that differ in length are padded at the end.
      format: a format for every matmul and convolution weight, or rules over the names of
        `named_parameters()`, as for `learn_rounding`.
      out: a packed file to write, which `load_quantized` reads.
      mask: the position or the keyword of an argument that is zero at padding. `attention_mask`
        and torch's `src_key_padding_mask` are found without it.
      output: the index or the key of the output that matters. By default that is `logits` if there
        is one, and otherwise all that are floats.
      gives: "logits" keeps the KL divergence over the output's last axis low, and "features" its
        squared error. By default, only an output under the key `logits` is taken for logits.
      config: the settings. By default, `RoundingConfig.preset("yaqa")`.
      seed: the same one gives the same bits.
      operators: more rules for torch's operators, as for `module_to_jax`.
      quiet: show no progress.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
    if gives not in ("logits", "features", None):
        raise ValueError(f'gives must be "logits" or "features", not {gives!r}.')
    if not list(module.parameters()):
        raise ValueError(f"{type(module).__name__} has no parameters to quantize.")
    config = checked_config(RoundingConfig.preset("yaqa") if config is None else config)
    aims_at_output = config.start == "yaqa" or config.model_steps > 0
    if gives is not None and not aims_at_output:
        raise ValueError(
            'Only start="yaqa" and model_steps read `gives`. Set one, or leave it out.'
        )
    rules, data = as_rules(format), _in_float32(joined(batches, mask))
    files.state_of(module)
    if out is not None and (Path(out).is_dir() or not Path(out).parent.is_dir()):
        raise ValueError(f"out={os.fspath(out)!r} must name a file in a folder that exists.")

    with Progress(quiet) as progress:
        progress.step(f"Converting {type(module).__name__}")
        model, params, outputs = _in_jax(module, data, output, operators)
        kind = kind_of(outputs, gives)
        inputs = list(on_host(data.tensors).values())
        quantizers = _quantizers(model, params, inputs, rules, config)
        for name, quantizer in quantizers.items() if out is not None else ():
            require_name(quantizer.format, name)
        chain = Chain(model, params, inputs, on_host(data.mask), quantizers)
        head = Head(*chain.head, gives=kind) if aims_at_output else None
        learned = _learned(chain, head, config, seed, progress)

    state = files.state_of(module)
    weights = {
        n: files.in_dtype_of(state[n], x) for n, x in learned.items() if isinstance(x, QArray)
    }
    # A config may tune other parameters too.
    others = {n: x for n, x in learned.items() if not isinstance(x, QArray)}
    tuned = {n: x for n, x in others.items() if not np.array_equal(x, params[n])}
    quantized = copy.deepcopy(module)
    files.assign(quantized, weights | tuned)
    if out is not None:
        files.save(out, quantized, weights)
    floats = {name: _why_float(name, rules) for name in params if name not in weights}
    return QuantizedModule(quantized, weights, floats)


def _in_float32(data: Calibration) -> Calibration:
    def widened(arguments: dict[Key, object]) -> dict[Key, object]:
        return {
            key: x.float() if isinstance(x, torch.Tensor) and x.is_floating_point() else x
            for key, x in arguments.items()
        }

    shortest = data.shortest and (data.shortest[0], widened(data.shortest[1]))
    return Calibration(widened(data.arguments), data.mask, shortest)


def _in_jax(
    module: torch.nn.Module,
    data: Calibration,
    output: Key | None,
    operators: Mapping[object, Rule] | None,
) -> tuple[OfOneSample, dict[str, np.ndarray], dict[str, torch.Size]]:
    """The module in float32 as a function of one sample, its parameters, and its outputs."""
    module = copy.deepcopy(module).float().eval()
    chosen, example = chosen_outputs(module, data, output), data.rows(0, 1)
    apply, params = module_to_jax(module, *as_call(example), operators=operators)
    keys = list(data.tensors)

    def model(params: Mapping[str, jax.Array], inputs: Arrays) -> Arrays:
        args, kwargs = as_call(example | dict(zip(keys, inputs, strict=True)))
        outputs = by_path(apply(params, *args, **kwargs))
        return [jnp.asarray(outputs[path]) for path in chosen]

    return model, {name: np.asarray(x) for name, x in params.items()}, chosen


def _quantizers(
    model: OfOneSample,
    params: dict[str, np.ndarray],
    inputs: list[np.ndarray],
    rules: Rules[Choice],
    config: RoundingConfig,
) -> dict[str, Quantizer]:
    """Each weight's format and axis, by the rules and the whole model's products."""
    survey = Survey.of(model, params, Samples(inputs).example(1))
    weights = plan({"": survey}, rules, None, config)[""].weights
    if not weights:
        raise ValueError("The rules skip every weight, so there is nothing to quantize.")
    return {weight.name: Quantizer(weight.format, axis=weight.axis) for weight in weights}


def _learned(
    chain: Chain, head: Head | None, config: RoundingConfig, seed: int, progress: Progress
) -> dict[str, QArray | np.ndarray]:
    """The blocks' parameters after the fit, on the host."""
    store = _Watched(progress, len(chain.blocks))
    learned: dict[str, QArray | np.ndarray] = {}
    warned: dict[str, type[Warning]] = {}

    def keep(message: Warning | str, category: type[Warning], *where: object) -> None:
        warned[chain.with_names(str(message), store.done)] = category

    progress.step(f"Quantizing {len(chain.blocks)} blocks")
    with warnings.catch_warnings(action="always", category=UserWarning):
        warnings.showwarning = keep  # type: ignore[assignment]
        results = learn_blocks(
            chain.blocks,
            chain.start,
            chain.rules,
            key=jax.random.key(seed),
            config=config,
            mask=chain.mask,
            head=head,
            store=store,
        )
        for names, result in zip(chain.names, results, strict=True):
            learned |= dict(zip(names, jax.device_get(result.params), strict=True))
    for message, category in warned.items():
        warnings.warn(message, category, stacklevel=3)
    return learned


class _Watched(collections.UserDict[str, dict[str, object]]):
    """The store of `learn_blocks`, which shows each block as it is finished."""

    def __init__(self, progress: Progress, blocks: int) -> None:
        super().__init__()
        self.progress, self.blocks, self.done = progress, blocks, 0

    def __setitem__(self, key: str, value: dict[str, object]) -> None:
        is_new = key not in self
        super().__setitem__(key, value)
        if key.startswith("block-"):
            self.done += 1
            self.progress("Solving", self.done, self.blocks)
        elif is_new and self.done == self.blocks:
            self.progress.step("Tuning the whole module")


def _why_float(name: str, rules: Rules[Choice]) -> str:
    index = rules.first_match(name)
    return SKIPPED if index is not None and rules.pairs[index][1] is None else NO_PRODUCT
