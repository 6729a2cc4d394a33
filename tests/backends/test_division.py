"""An accelerator's quotients are a few places off. NumPy's are correctly rounded."""

import jax
import numpy as np
import pytest

import roundel as rd
from roundel.arrays import exact


def pairs():
    rng = np.random.default_rng(0)
    a, b = rng.integers(2**23, 255 * 2**23, (2, 100_000), np.int32).view(np.float32)
    # Quotients at and beside a power of two, where a guess can fall in the next binade.
    near = (b[:30_000].view(np.int32) + rng.integers(-2, 3, 30_000, np.int32)).view(np.float32)
    a, b = np.concatenate([a, near]), np.concatenate([b, b[:30_000]])
    a = a * rng.choice(np.float32([-1, 1]), a.size)
    with np.errstate(all="ignore"):
        kept = (np.abs(a / b) > 2.0**-125) & (np.abs(a / b) < 2.0**127) & (np.abs(a) >= 2.0**-126)
    return a[kept], b[kept]


@pytest.mark.optimized
def test_a_quotient_is_corrected_from_its_remainder():
    a, b = pairs()
    for places in range(-4, 5):
        guess = ((a / b).view(np.int32) + places).view(np.float32)
        np.testing.assert_array_equal(jax.jit(exact.corrected)(guess, a, b), a / b)


def test_special_quotients_are_left_alone():
    values = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 3, 3e38, 2e-38])
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        quotients = a / b
    np.testing.assert_array_equal(exact.corrected(quotients, a, b), quotients)


@pytest.mark.optimized
def test_the_plain_path_survives_a_reciprocal():
    a = np.arange(1, 5000, dtype=np.float32)
    with rd.schedule("plain"):
        np.testing.assert_array_equal(jax.jit(lambda a: exact.divide(a, 7.0))(a), a / np.float32(7))
