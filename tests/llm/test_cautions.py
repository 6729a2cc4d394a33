"""The warnings about a run's text and its result."""

import numpy as np
import pytest

from roundel.llm import cautions
from roundel.train.text import builtin_text


def windows(text):
    return np.frombuffer(text.encode()[:4096], np.uint8).reshape(-1, 64)


@pytest.mark.parametrize(
    "text",
    [
        "a" * 4096,
        "The quick brown fox jumps over the lazy dog. " * 100,
        "".join(map(str, np.random.default_rng(0).integers(10, size=4096))),
    ],
    ids=["a letter", "a sentence", "digits"],
)
def test_degenerate_text_is_warned_of(text):
    assert "Warning: The calibration text is degenerate" in cautions.about_text(windows(text), 256)


@pytest.mark.parametrize("shape", [(64, 64), (1, 64), (16, 2), (1, 2)])
def test_prose_is_not_however_short(shape):
    assert cautions.about_text(windows(builtin_text())[: shape[0], : shape[1]], 256) is None


@pytest.mark.parametrize(
    ("last", "message"), [(0.3, "worse than nearest"), (np.nan, "NaN"), (0.2, None), (0.1, None)]
)
def test_the_last_blocks_error_decides(last, message):
    warning = cautions.about_errors({"first": (0.5, 0.1), "last": (last, 0.2)})
    assert message in warning if message else warning is None
