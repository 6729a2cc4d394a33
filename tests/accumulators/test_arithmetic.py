"""Each kind of step against exact fractions, on values that span their types' ranges."""

import os

import ml_dtypes
import numpy as np
import pytest

import roundel as rd
from tests.accumulators import oracle
from tests.accumulators.oracle import exact_step, fixed, floating, fused_step

SUMS = int(os.environ.get("SUMS", 96))
DTYPES = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "e4m3-bias8-finite": ml_dtypes.float8_e4m3fnuz,
}
CUT32, CUT22, HALF = floating(8, 23, "trunc"), floating(8, 13, "trunc"), floating(5, 10)
# The accumulator, its inputs, the terms in a step, and the oracle's step.
CASES = [
    ("v100", "float16", 4, fused_step(CUT32, 23, -14)),
    ("a100-float16", "float16", 8, fused_step(HALF, 24, -14, -20, sum_least=-14)),
    ("ada", "fp8_e5m2", 16, fused_step(CUT22, 13, -14, -132)),
    ("h100", "fp8_e4m3", 32, fused_step(CUT22, 13, -6, -133)),
    ("h100", "bfloat16", 16, fused_step(CUT32, 25, -126, -133)),
    ("b200", "fp8_e4m3", 32, fused_step(CUT32, 25, -6, -133)),
    ("h100-sync", "fp8_e5m2", 32, oracle.mma_sync_step),
    ("mi100", "float16", 4, exact_step(oracle.FLOAT32)),
    ("mi250", "float16", 4, oracle.cdna2_step(-14)),
    ("mi300", "float16", 8, oracle.cdna3_step(-14)),
    ("mi300", "e4m3-bias8-finite", 16, oracle.cdna3_step(-7, fp8=True)),
    ("float32", "float32", 1, exact_step(oracle.FLOAT32)),
    ("bfloat16-down", "bfloat16", 1, exact_step(floating(8, 7, "down"))),
    ("float16-saturate-away-terms3", "fp8_e5m2", 3, exact_step(floating(5, 10, "away", True))),
    ("e8m20-terms2-align40", "float32", 2, fused_step(floating(8, 20), 40, -126)),
    ("e6m9-products=e7m4-trunc", "float16", 1, exact_step(floating(6, 9), floating(7, 4, "trunc"))),
    ("fixed40.14-terms2", "float16", 2, exact_step(fixed(40, 14))),
    ("fixed32.20-down-wrap", "float16", 1, exact_step(fixed(32, 20, "down", wrap=True))),
    ("fixed12.2-trunc-wrap", "fp8_e4m3", 1, exact_step(fixed(12, 2, "trunc", wrap=True))),
]


def operands(format, length, seed=0):
    """Each sum has a size and a spread of its own. Some terms are zero, and some cancel."""
    rng, limits = np.random.default_rng(seed), ml_dtypes.finfo(DTYPES[format])
    low, high = np.log2([float(limits.smallest_subnormal), float(limits.max)])
    centre = rng.uniform(low, high, (2, SUMS, 1)) * rng.choice([0.1, 0.55, 1], (SUMS, 1))
    spread = rng.choice([0, 2, 12], (SUMS, 1)) * rng.normal(size=(2, SUMS, length))
    x = rng.uniform(-1, 1, spread.shape) * 2 ** np.clip(centre + spread, low, high)
    a, b = (x * (rng.random(x.shape) > 0.1)).astype(DTYPES[format]).astype(np.float32)
    a[::4, 1], b[::4, 1] = -a[::4, 0], b[::4, 0]
    return a, b


def marked(accumulator, format, *rest):
    marks = [pytest.mark.optimized] * (accumulator in ("h100", "float32"))
    return pytest.param(accumulator, format, *rest, id=f"{format}@{accumulator}", marks=marks)


@pytest.mark.parametrize(("accumulator", "format", "terms", "step"), [marked(*x) for x in CASES])
def test_steps_equal_exact_fractions(accumulator, format, terms, step):
    a, b = operands(format, 3 * terms + 1)
    expected = [oracle.dot(step, terms, *pair) for pair in zip(a, b, strict=True)]
    if format in ("float16", "bfloat16"):
        a, b, format = a.astype(DTYPES[format]), b.astype(DTYPES[format]), None
    ours = rd.multiply_add(a[:, None, :], b[:, :, None], accumulator=accumulator, format=format)
    oracle.assert_same(np.ravel(ours), expected)
