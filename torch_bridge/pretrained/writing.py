"""Calibration text that the model writes itself."""

from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np
import torch
import transformers

from roundel.llm.calibration import adds_start_token
from torch_bridge.pretrained.source import Source

_BATCH_TOKENS = 12_000
"""Bounds the key-value cache."""
_LARGEST_IN_FLOAT32 = 2 * 10**9
"""Most CPUs are fastest in float32, but a larger model is left in its own dtype, on the disk."""


def write_windows(
    source: Source,
    count: int,
    length: int,
    seed: int,
    store: MutableMapping[str, Any],
    progress: Callable[[str, float, float], None],
) -> np.ndarray:
    """`count` windows sampled at temperature 1. Batches that `store` has are not sampled again."""
    batches = np.array_split(np.arange(count), min(count, -(-count * length // _BATCH_TOKENS)))
    keys = [f"text-{index}" for index in range(len(batches))]
    wanted = {key: rows for key, rows in zip(keys, batches, strict=True) if key not in store}
    total, done = length * sum(map(len, wanted.values())), 0

    def advance(tokens: int) -> None:
        nonlocal done
        done += tokens
        progress("Writing calibration text", done, total)

    dtype = torch.float32 if source.size <= _LARGEST_IN_FLOAT32 else source.dtype
    names = source.parameters() if wanted else []
    with source.holding({name: source.tensor(name).to(dtype) for name in names}), torch.no_grad():
        for key, rows in wanted.items():
            draws = np.stack(
                [np.random.default_rng([seed, row]).random(length + 1) for row in rows]
            )
            tokens = _sample(source, torch.from_numpy(draws), advance)
            # Unless the tokenizer always adds it, half of the windows lose the opening token.
            drops = rows[:, None] % 2 * (not adds_start_token(source.files.tokenizer))
            windows = np.where(drops, tokens[:, 1:], tokens[:, :-1])
            store[key] = {"tokens": windows.astype(np.int32)}
    return np.concatenate([store[key]["tokens"] for key in keys])


def _sample(source: Source, draws: torch.Tensor, advance: Callable[[int], None]) -> np.ndarray:
    """One token for each uniform draw, from the start of a document if a token marks that."""
    model, vocabulary = source.model, source.vocabulary
    marks = [getattr(model.config, f"{kind}_token_id", None) for kind in ("bos", "eos")]
    tokens = (draws * vocabulary).long()
    if known := [mark for mark in marks if isinstance(mark, int) and 0 <= mark < vocabulary]:
        tokens[:, 0] = known[0]
    cache: dict[str, Any] = {}
    for place in range(1, tokens.shape[1]):
        output = model(input_ids=tokens[:, place - 1 : place], use_cache=True, **cache)
        # A model takes its cache by the name it returns it under, which varies with transformers.
        cache = {name: x for name, x in output.items() if isinstance(x, transformers.Cache)}
        if not cache:
            raise ValueError(f"{source.files.name} cannot write text here. Give --calibration.")
        shares = output.logits[:, -1].float().softmax(-1).cumsum(-1)
        drawn = torch.searchsorted(shares, draws[:, place, None].float() * shares[:, -1:])
        tokens[:, place] = drawn[:, 0]
        advance(len(tokens))
    return tokens.numpy()
