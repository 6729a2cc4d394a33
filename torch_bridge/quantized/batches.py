"""A module's calibration batches, joined into samples of one shape."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch

from roundel.spelling import did_you_mean

Key: TypeAlias = int | str
"""An argument's position, or its keyword."""
Batch: TypeAlias = torch.Tensor | tuple[object, ...] | list[object] | Mapping[str, object]
Call: TypeAlias = tuple[tuple[object, ...], dict[str, Any]]

_MASK, _INVERTED = "attention_mask", "padding_mask"
"""Transformers' mask is zero at padding. Torch's `src_key_padding_mask` and its like are true."""


@dataclasses.dataclass(frozen=True)
class Calibration:
    """All samples, padded to the largest.

    Attributes:
      arguments: the module's arguments. A tensor has the samples on axis 0.
      mask: [samples, length], false at padding. None if there is no padding along axis 1.
      shortest: the smallest of the samples that were padded here, as its index and as it was given.
    """

    arguments: dict[Key, object]
    mask: torch.Tensor | None
    shortest: tuple[int, dict[Key, object]] | None

    @property
    def tensors(self) -> dict[Key, torch.Tensor]:
        return _tensors(self.arguments)

    def rows(self, start: int, stop: int) -> dict[Key, object]:
        return _rows(self.arguments, start, stop)


def as_call(arguments: Mapping[Key, object]) -> Call:
    positional = tuple(x for key, x in arguments.items() if isinstance(key, int))
    return positional, {key: x for key, x in arguments.items() if isinstance(key, str)}


def joined(batches: Iterable[Batch] | Batch, mask: Key | None) -> Calibration:
    """Check the batches, pad them to one shape, and find which positions are padding."""
    is_one = isinstance(batches, torch.Tensor | Mapping)
    listed: list[object] = [batches] if is_one else list(batches)
    calls = [_arguments(number, batch) for number, batch in enumerate(listed)]
    if not calls:
        raise ValueError(
            "There are no batches. Give a few of real inputs; an iterator is read once."
        )
    for number, call in enumerate(calls):
        _check_alike(number, call, calls[0])
    parts = {key: [_tensors(call)[key] for call in calls] for key in _tensors(calls[0])}
    tensors = {key: _padded(each, _is_inverted(key)) for key, each in parts.items()}
    uneven = [key for key, each in parts.items() if len({x.shape[1:] for x in each}) > 1]

    shortest = None
    if uneven:
        sizes = [x[0].numel() for x in parts[uneven[0]]]
        number = sizes.index(min(sizes))
        shortest = sum(map(len, parts[uneven[0]][:number])), _rows(calls[number], 0, 1)
    key = _mask_key(mask, tensors)
    if key is not None:
        kept = (tensors[key] != 0) != _is_inverted(key)
    elif longer := [k for k in uneven if len({x.shape[1] for x in parts[k]}) > 1]:
        kept = _padded([torch.ones(x.shape[:2], dtype=torch.bool) for x in parts[longer[0]]], False)
    else:
        kept = None
    return Calibration(calls[0] | tensors, kept, shortest)


def _arguments(number: int, batch: object) -> dict[Key, object]:
    if isinstance(batch, torch.Tensor):
        batch = (batch,)
    if not isinstance(batch, Mapping | tuple | list):
        raise TypeError(
            f"Batch {number} is a {type(batch).__name__}. Give a tensor, a tuple of the module's "
            "arguments, or a dict of its keywords."
        )
    arguments = dict(batch.items() if isinstance(batch, Mapping) else enumerate(batch))
    for key, value in arguments.items():
        if not isinstance(value, torch.Tensor | bool | int | float | str | None):
            raise TypeError(
                f"In batch {number}, argument {key!r} is a {type(value).__name__}. Give tensors "
                "(return_tensors='pt' for a tokenizer), or wrap the module in one that takes them."
            )
    shapes = {key: tuple(x.shape) for key, x in _tensors(arguments).items()}
    counts = {shape[:1] for shape in shapes.values()}
    if len(counts) != 1 or counts & {(), (0,)}:
        raise ValueError(
            f"The tensors of batch {number} have the shapes {shapes}. Each needs the same samples "
            "on axis 0. Keep what all samples share in a module that wraps yours."
        )
    return arguments


def _check_alike(number: int, call: dict[Key, object], first: dict[Key, object]) -> None:
    def described(arguments: dict[Key, object]) -> dict[Key, str]:
        return {
            key: f"{x.dtype} of rank {x.ndim}" if isinstance(x, torch.Tensor) else repr(x)
            for key, x in arguments.items()
        }

    if described(call) != described(first):
        raise ValueError(
            f"Batch {number} has {described(call)}, but the first has {described(first)}. Batches "
            "may differ only in their tensors' sizes and values."
        )


def _mask_key(given: Key | None, tensors: Mapping[Key, torch.Tensor]) -> Key | None:
    if given is None:
        usual = (key for key in tensors if key == _MASK or _is_inverted(key))
        return next((key for key in usual if tensors[key].ndim == 2), None)
    if given not in tensors or tensors[given].ndim != 2:
        hint = did_you_mean(str(given), [key for key in tensors if isinstance(key, str)])
        raise ValueError(
            f"mask={given!r} names no tensor of [samples, length] among the batches' "
            f"{list(tensors)}.{hint} Give the mask's position in a tuple, or its key in a dict."
        )
    return given


def _is_inverted(key: Key) -> bool:
    return str(key).endswith(_INVERTED)


def _padded(parts: list[torch.Tensor], with_true: bool) -> torch.Tensor:
    """All samples on the host, each padded at the end of every axis."""
    shape = [max(lengths) for lengths in zip(*(x.shape[1:] for x in parts), strict=True)]
    # An inverted mask of floats is added to the scores.
    fill = (-torch.inf if parts[0].is_floating_point() else 1) if with_true else 0
    whole = torch.full((sum(map(len, parts)), *shape), fill, dtype=parts[0].dtype)
    for place, part in zip(whole.split([len(x) for x in parts]), parts, strict=True):
        place[tuple(map(slice, part.shape))] = part.detach().cpu()
    return whole


def _rows(arguments: Mapping[Key, object], start: int, stop: int) -> dict[Key, object]:
    return {**arguments, **{key: x[start:stop] for key, x in _tensors(arguments).items()}}


def _tensors(arguments: Mapping[Key, object]) -> dict[Key, torch.Tensor]:
    return {key: x for key, x in arguments.items() if isinstance(x, torch.Tensor)}
