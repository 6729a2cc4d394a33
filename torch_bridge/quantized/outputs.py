"""Which of a module's outputs are to be kept, and whether its samples can be taken one by one."""

import warnings
from collections.abc import Mapping
from typing import Literal

import jax
import torch

from roundel.rules import named_leaves
from roundel.spelling import did_you_mean
from torch_bridge.quantized.batches import Calibration, Key, as_call
from torch_bridge.sandbox import attributes_restored
from torch_bridge.tensors import map_leaves

Gives = Literal["logits", "features"]
_TOLERANCE = 1e-2
"""Of an output's norm. It is far above float32's rounding, also with a GPU's TF32 products."""


def chosen_outputs(
    module: torch.nn.Module, data: Calibration, output: Key | None
) -> dict[str, torch.Size]:
    """The shapes of the outputs to keep, by path. Batching must not change those outputs."""
    count = min(2, len(next(iter(data.tensors.values()))))
    try:
        together = _outputs(module, data.rows(0, count))
    except (TypeError, RuntimeError) as error:
        error.add_note(
            "While calling the module on a batch. A tuple is its arguments and a dict its "
            "keywords, so leave out labels: (x for x, _ in loader)."
        )
        raise
    per_sample = [path for path, x in together.items() if x.shape[:1] == (count,)]
    if output is None:
        paths = ["logits"] if "logits" in per_sample else per_sample
    else:
        paths = [path for path in per_sample if f"{path}/".startswith(f"{output}/")]
    if not paths:
        shapes = {path or "the output": tuple(x.shape) for path, x in together.items()}
        asked = "" if output is None else f" under {output!r}"
        raise ValueError(
            f"The module gives no floats with the samples on axis 0{asked}. For {count} samples, "
            f"it gives {shapes}.{did_you_mean(str(output), per_sample) if asked else ''}"
        )
    alone = _outputs(module, data.rows(count - 1, count))
    if not all(_agree(together[path][-1:], alone[path]) for path in paths):
        raise ValueError(
            "A sample's output is not finite, or depends on the others in its batch. The samples "
            "must lie on axis 0: build torch's sequence layers with batch_first=True."
        )
    _check_padding(module, data, paths)
    return {path: together[path].shape for path in paths}


def kind_of(outputs: Mapping[str, torch.Size], gives: Gives | None) -> Gives:
    """Whether the outputs are logits. A regression's are not, and an image's lie on axis 1."""
    (path, shape), *others = outputs.items()
    has_classes = not others and len(shape) > 1 and shape[-1] > 1
    if gives == "logits" and not has_classes:
        raise ValueError(
            "Logits are one output with the classes on its last axis, but the module gives "
            f"{ {path: tuple(shape) for path, shape in outputs.items()} }. Name it with output=."
        )
    return gives or (
        "logits" if path == "logits" and has_classes and len(shape) < 4 else "features"
    )


def by_path(output: object) -> dict[str, object]:
    """The leaves of an output, in torch or in JAX, under paths such as `hidden_states/0`."""
    return named_leaves(dict(output) if isinstance(output, Mapping) else output)


def _check_padding(module: torch.nn.Module, data: Calibration, paths: list[str]) -> None:
    if data.shortest is None:
        return
    index, given = data.shortest
    plain, padded = _outputs(module, given), _outputs(module, data.rows(index, index + 1))
    for path in paths:
        truth, found = plain[path], padded[path][tuple(map(slice, plain[path].shape))]
        if data.mask is not None and padded[path].shape[1:2] == data.mask.shape[1:]:
            kept = data.mask[index, : truth.shape[1]]
            truth, found = truth[:, kept], found[:, kept]
        if not _agree(found, truth):
            warnings.warn(
                "The batches differ in size, and are padded with zeros to the largest. That "
                "changes this module's output, so it is calibrated on inputs unlike yours. Give it "
                "a mask, or batches of one size.",
                stacklevel=5,
            )
            return


def _outputs(module: torch.nn.Module, arguments: Mapping[Key, object]) -> dict[str, torch.Tensor]:
    device = next(module.parameters()).device
    # Copies, since a module may write to its arguments.
    args, kwargs = map_leaves(
        lambda x: x.to(device, copy=True) if torch.is_tensor(x) else x, as_call(arguments)
    )
    # With gradients off, torch's encoders take a path that drops padded positions.
    with attributes_restored(module), torch.enable_grad():
        leaves = by_path(module(*args, **kwargs))
    floats = {p: x for p, x in leaves.items() if torch.is_tensor(x) and x.is_floating_point()}
    return jax.tree.map(lambda x: x.detach().cpu(), floats)


def _agree(found: torch.Tensor, truth: torch.Tensor) -> bool:
    return found.shape == truth.shape and bool((found - truth).norm() <= _TOLERANCE * truth.norm())
