"""Signs that a run's text or its result is not to be trusted. Each gives a warning, or None."""

from collections.abc import Mapping

import numpy as np

from roundel.export.layers import WARNING

_PHRASE = 8
"""The length of the n-grams that are counted. In prose and in code, most occur only once."""
_LEAST_SHARE, _FEWEST_TOKENS = 0.2, 16


def about_text(tokens: np.ndarray, vocabulary: int) -> str | None:
    """Text that repeats itself leaves most directions of each layer's Hessian empty.

    The held-out errors do not show that, since they are measured on more of the same text.
    """
    kinds = len(np.unique(tokens))
    length = min(_PHRASE, tokens.shape[1])
    phrases = np.lib.stride_tricks.sliding_window_view(tokens, length, axis=1).reshape(-1, length)
    share = len(np.unique(phrases, axis=0)) / len(phrases)
    if kinds < min(_FEWEST_TOKENS, tokens.size / 8, vocabulary / 2):
        sign = f"its {tokens.size} tokens take only {kinds} of the model's {vocabulary} ids"
    elif share < _LEAST_SHARE:
        sign = f"{1 - share:.0%} of its runs of {length} tokens repeat an earlier one"
    else:
        return None
    return (
        f"{WARNING}The calibration text is degenerate: {sign}. On other text, the result may be "
        "worse than nearest rounding. Calibrate on more varied text."
    )


def about_errors(errors: Mapping[str, tuple[float, float]]) -> str | None:
    """The last block's error is the model's: an earlier one may be undone by later blocks."""
    ours, nearest = list(errors.values())[-1]
    if ours <= nearest and np.isfinite(ours):
        return None
    if not np.isfinite(ours):
        return f"{WARNING}The quantized model gives NaN or infinity. Choose a wider format."
    return (
        f"{WARNING}The result is worse than nearest rounding: its error after the last block is "
        f"{ours:.3g}, against {nearest:.3g}. Calibrate on more text, or on more varied text, or "
        "choose the preset nearest."
    )
