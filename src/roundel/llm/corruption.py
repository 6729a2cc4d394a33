"""Corrupted windows: new ones from the same text.

A block's solution fits its calibration tokens far better than any others, so these windows show
errors that the originals hide.
"""

import numpy as np

LIGHTLY, HEAVILY = 0.15, 0.8
"""The share of tokens that are drawn at random."""


def corrupted(
    tokens: np.ndarray, count: int, share: float, vocabulary: int, random: np.random.Generator
) -> np.ndarray:
    """`count` windows, cut at other places, with a share of their tokens drawn at random."""
    windows, length = tokens.shape
    starts = np.resize(random.permutation(windows), count) * length
    starts += random.integers(length, size=count)
    cut = tokens.ravel()[(starts[:, None] + np.arange(length)) % tokens.size]
    # Tokenizers number their common tokens first, and the square favours those.
    drawn = (random.random(cut.shape) ** 2 * vocabulary).astype(tokens.dtype)
    result = np.where(random.random(cut.shape) < share, drawn, cut)
    if windows > 1 and (tokens[:, 0] == tokens[0, 0]).all():  # The model's start token.
        result[:, 0] = tokens[0, 0]
    return result


def pieces_of(tokens: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """`count` prompts, each an eighth of a window long and cut at a random place."""
    whole = corrupted(tokens, count, 0.0, 1, random)
    return whole[:, : max(tokens.shape[1] // 8, 1)]
