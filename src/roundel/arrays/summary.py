"""A format in a few figures."""

from typing import NamedTuple

import jax
import numpy as np

from roundel.arrays.qarray import decode, encode
from roundel.formats.base import Format
from roundel.formats.scaled import element_of

GAUSSIAN_SHAPE = (384, 768)
"""Whole blocks for every usual size."""


class Summary(NamedTuple):
    smallest: float
    """The smallest positive element, before any scale."""
    largest: float
    bits_per_value: float
    """Measured from the stored array, scales included."""
    relative_error: float
    """The root mean square of nearest rounding's error on standard normal data."""


def summarize(format: Format) -> Summary:
    x = np.random.default_rng(0).standard_normal(GAUSSIAN_SHAPE, np.float32)
    stored, element = encode(x, format), element_of(format)
    error = np.linalg.norm(jax.device_get(decode(stored)) - x) / np.linalg.norm(x)
    return Summary(element.smallest, element.max, 8 * stored.nbytes / x.size, float(error))
