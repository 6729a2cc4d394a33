"""Calibration text that the model writes itself, on torch's accelerator if it has one."""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch

from roundel.llm.calibration import adds_start_token
from roundel.llm.corruption import pieces_of
from roundel.llm.memory import usable_bytes
from torch_bridge.pretrained.sampling import CannotWrite, sample
from torch_bridge.pretrained.source import Source

_BATCH_TOKENS = 12_000
"""The most in one stored piece. A batch is one piece or several."""
_BATCH_BYTES = {"cpu": 2**30, "accelerator": 2**32}
"""For a batch's keys, values and logits. Fixed, since a batch's size can change its last bits."""
_LARGEST_IN_FLOAT32 = 2 * 10**9
"""Most CPUs are fastest in float32, but a larger model is left in its own dtype, on the disk."""
_CPU = torch.device("cpu")


def write_windows(
    source: Source,
    count: int,
    length: int,
    seed: int,
    store: MutableMapping[str, Any],
    progress: Callable[[str, float, float], None],
    prompts: np.ndarray | None = None,
) -> np.ndarray:
    """Windows of tokens, [count, length], sampled at temperature 1.

    Args:
      source: the model.
      count: how many windows.
      length: the tokens in each.
      seed: with a window's number, it gives that window's random numbers.
      store: keeps finished pieces, which are not sampled again. It serves one set of arguments.
      progress: told what is going on, and the tokens done and in all.
      prompts: [at most count, at most length]. The first windows begin with these tokens.
    """
    prompts = _checked_prompts(prompts, count, length, source.vocabulary)
    pieces = _pieces(count, length)
    if wanted := pieces.keys() - store.keys():
        device = _device(source, count, length)
        # A batch is sampled whole even if some of it is stored, and so gives the same bits again.
        batches = [b for b in _batches(source, device, count, length) if wanted.intersection(b)]
        total, done = length * sum(len(pieces[key]) for batch in batches for key in batch), 0

        def advance(tokens: int) -> None:
            nonlocal done
            done += tokens
            progress(f"Writing calibration text on the {device.type.upper()}", done, total)

        with _loaded(source, device), torch.no_grad():
            for batch in batches:
                rows = np.concatenate([pieces[key] for key in batch])
                windows = _windows(source, device, rows, length, seed, prompts, advance)
                for key in filter(wanted.__contains__, batch):
                    store[key] = {"tokens": windows[pieces[key] - rows[0]]}
    return np.concatenate([store[key]["tokens"] for key in pieces])


def write_more(
    source: Source,
    samples: np.ndarray,
    count: int,
    seed: int,
    store: MutableMapping[str, Any],
    progress: Callable[[str, float, float], None],
) -> np.ndarray:
    """`count` more windows for `samples`.

    A quarter of the larger number start freely, and bring in kinds of text that the samples lack.
    The others go on from a piece of a sample.
    """
    length = samples.shape[1]
    if needed_bytes(source, count, length) > usable_bytes():
        raise CannotWrite(source, "it does not fit in memory whole")
    free = min(count, max(count, len(samples)) // 4)
    prompts = pieces_of(samples, count - free, np.random.default_rng(seed))
    # With the same seed, the free windows would repeat samples that the model wrote.
    return write_windows(source, count, length, seed + 1, store, progress, prompts)


def needed_bytes(source: Source, count: int, length: int, device: torch.device = _CPU) -> int:
    """About what `write_windows` holds on a device: the weights, and its largest batch."""
    pieces, batch = _pieces(count, length), _batches(source, device, count, length)[0]
    windows = sum(len(pieces[key]) for key in batch)
    weights = {source.model.get_parameter(name) for name in source.parameters()}
    weight_bytes = sum(x.numel() for x in weights) * _dtype(source, device).itemsize
    return weight_bytes + windows * _window_bytes(source, device, length)


def _checked_prompts(
    prompts: np.ndarray | None, count: int, length: int, vocabulary: int
) -> np.ndarray:
    if prompts is None:
        return np.zeros((0, 1), np.int32)
    prompts = np.asarray(prompts)
    if prompts.ndim != 2 or len(prompts) > count or not 0 < prompts.shape[1] <= length:
        raise ValueError(
            f"The prompts have the shape {prompts.shape}. Give at most {count} rows of 1 to "
            f"{length} tokens."
        )
    if prompts.dtype.kind not in "iu" or ((prompts < 0) | (prompts >= vocabulary)).any():
        raise ValueError(f"The prompts must be token ids, from 0 to {vocabulary - 1}.")
    return prompts


def _pieces(count: int, length: int) -> dict[str, np.ndarray]:
    """The windows' numbers in each piece, by its key in the store."""
    parts = np.array_split(np.arange(count), min(count, -(-count * length // _BATCH_TOKENS)))
    return {f"text-{index}": rows for index, rows in enumerate(parts)}


def _batches(source: Source, device: torch.device, count: int, length: int) -> list[list[str]]:
    """The pieces that are sampled together. Each step reads all weights, so more is faster."""
    pieces = _pieces(count, length)
    keys, piece_bytes = list(pieces), len(pieces["text-0"]) * _window_bytes(source, device, length)
    size = max(1, _BATCH_BYTES["cpu" if device == _CPU else "accelerator"] // piece_bytes)
    return [keys[start : start + size] for start in range(0, len(keys), size)]


def _window_bytes(source: Source, device: torch.device, length: int) -> int:
    """A window's keys and values, and three float32 rows of logits or probabilities."""
    config = source.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    model_width = source.model.get_input_embeddings().weight.shape[1]
    head_width = getattr(config, "head_dim", None) or model_width // heads
    width = head_width * (getattr(config, "num_key_value_heads", None) or heads)
    cached = 2 * len(source.blocks) * length * width
    return cached * _dtype(source, device).itemsize + 12 * source.vocabulary


def _device(source: Source, count: int, length: int) -> torch.device:
    """Torch's accelerator, unless the model does not fit in what JAX has left of it."""
    if not torch.accelerator.is_available():
        return _CPU
    device = torch.device(str(torch.accelerator.current_accelerator()))
    memory = getattr(torch.get_device_module(device), "mem_get_info", None)
    # A fifth is spared for activations and the allocator's waste.
    fits = memory is None or needed_bytes(source, count, length, device) <= 0.8 * memory()[0]
    return device if fits else _CPU


def _dtype(source: Source, device: torch.device) -> torch.dtype:
    """The model's own, or float32 where that is faster. No weight is ever rounded."""
    has_units = source.dtype == torch.bfloat16 and _multiplies_bfloat16()
    is_own = device != _CPU or has_units or source.size > _LARGEST_IN_FLOAT32
    return source.dtype if is_own else torch.float32


def _multiplies_bfloat16() -> bool:
    """Whether the processor has instructions for it."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


@contextlib.contextmanager
def _loaded(source: Source, device: torch.device) -> Iterator[None]:
    """The model with all that text meets on the device, and a tied weight there once."""
    dtype, tensors = _dtype(source, device), dict[str, torch.Tensor]()
    first: dict[torch.Tensor, str] = {}
    for name in source.parameters():
        partner = first.setdefault(source.model.get_parameter(name), name)
        is_tied = name not in source.saved_names
        tensors[name] = tensors[partner] if is_tied else source.tensor(name).to(device, dtype)
    buffers = source.model.named_buffers(remove_duplicate=False)
    tensors |= {name: x.to(device) for name, x in buffers}
    try:
        with source.holding(tensors):
            yield
    finally:
        tensors.clear()
        if device != _CPU:
            torch.get_device_module(device).empty_cache()


def _windows(
    source: Source,
    device: torch.device,
    rows: np.ndarray,
    length: int,
    seed: int,
    prompts: np.ndarray,
    advance: Callable[[int], None],
) -> np.ndarray:
    """The windows with these numbers. Each starts from its prompt, or from a document's start."""
    draws = np.stack([np.random.default_rng([seed, row]).random(length + 1) for row in rows])
    given = np.full(draws.shape, -1)
    opening = _opening_token(source)
    given[:, 0] = draws[:, 0] * source.vocabulary if opening is None else opening
    has_prompt = rows < len(prompts)
    given[has_prompt, : prompts.shape[1]] = prompts[rows[has_prompt]]
    on_device = torch.from_numpy(given).to(device), torch.from_numpy(draws).float().to(device)
    tokens = sample(source, *on_device, advance)
    # Unless the tokenizer always adds it, half of the windows lose the opening token.
    drops = (rows % 2 == 1) & ~has_prompt & (not adds_start_token(source.files.tokenizer))
    return np.where(drops[:, None], tokens[:, 1:], tokens[:, :-1]).astype(np.int32)


def _opening_token(source: Source) -> int | None:
    config = source.model.config.get_text_config()
    marks = [getattr(config, f"{kind}_token_id", None) for kind in ("bos", "eos")]
    return next((x for x in marks if isinstance(x, int) and 0 <= x < source.vocabulary), None)
