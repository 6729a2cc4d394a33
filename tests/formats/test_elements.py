"""Codebooks, posits, logarithmic numbers and P3109, against their definitions at every code."""

import math
from fractions import Fraction

import gfloat
import jax
import numpy as np
import pytest
from gfloat.formats import format_info_p3109

import roundel as rd

KEY = jax.random.key(0)


def around(points):
    """Each point, and the float on either side of it."""
    points = np.float32(points)
    x = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return x[(np.abs(x) >= 2.0**-120) | (x == 0)]


def exercised(format, x, *roundings):
    """The value of each code, the code of each value, and `x` under each rounding."""

    @jax.jit
    def run(codes, x):
        values = format.from_codes(codes)
        return (
            values,
            format.to_codes(values),
            [rd.quantize(x, format, rounding=r) for r in roundings],
        )

    return jax.device_get(run(np.arange(2**format.bits, dtype=np.uint32), x))


def posit(code, bits, es):
    """From the bit string, as the standard reads it."""
    if code in (0, 2 ** (bits - 1)):
        return math.nan if code else 0.0
    if code > 2 ** (bits - 1):
        return -posit(2**bits - code, bits, es)
    text = f"{code:0{bits - 1}b}"
    run = len(text) - len(text.lstrip(text[0]))
    k, rest = run - 1 if text[0] == "1" else -run, text[run + 1 :]
    e, fraction = int("0" + rest[:es].ljust(es, "0"), 2), rest[es:]
    return 2.0 ** (k * 2**es + e) * (1 + int("0" + fraction, 2) / 2 ** len(fraction))


@pytest.mark.parametrize(("bits", "es"), [(8, 2), (6, 0), (3, 1), (16, 1)])
def test_posits_round_as_their_bit_strings_do(bits, es):
    format = rd.Posit(bits, es)
    expected = np.array([posit(code, bits, es) for code in range(2**bits)])
    sizes = expected[: 2 ** (bits - 1)]
    ties = np.array([posit(2 * code + 1, bits + 1, es) for code in range(1, len(sizes) - 1)])
    x = around([*sizes, *ties, 1e-30, 1e30])
    x = np.concatenate([x, -x])
    values, codes, (nearest, truncated) = exercised(format, x, rd.nearest, rd.toward_zero)

    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(codes, np.arange(2**bits))
    assert (format.smallest, format.max) == (sizes[1], sizes[-1])
    lower, upper = (1 + np.searchsorted(ties, np.abs(x), side) for side in ("left", "right"))
    even = np.where(lower % 2, upper, lower)
    np.testing.assert_array_equal(nearest, np.sign(x) * sizes[even])
    inner = np.searchsorted(sizes, np.abs(x), "right") - 1
    np.testing.assert_array_equal(truncated, np.sign(x) * sizes[inner])


MODES = {rd.nearest: gfloat.RoundMode.TiesToEven, rd.down: gfloat.RoundMode.TowardNegative}


@pytest.mark.parametrize(
    "name",
    [
        "binary8p4se",
        "binary8p1se",
        "binary8p3sf",
        "binary6p5se-saturate",
        "binary8p4ue",
        "binary4p2uf",
    ],
)
def test_p3109_equals_gfloat(name):
    format = rd.parse_format(name)
    domain = gfloat.Domain.Extended if format.extended else gfloat.Domain.Finite
    sign = gfloat.types.Signedness.Signed if format.signed else gfloat.types.Signedness.Unsigned
    info = format_info_p3109(format.bits, format.precision, sign, domain)
    expected = np.array([gfloat.decode_float(info, code).fval for code in range(2**format.bits)])
    grid = np.sort(expected[np.isfinite(expected)])
    x = around([*grid, *(grid[1:] + grid[:-1]) / 2, *(grid[-1] * np.linspace(1, 2, 17))])
    values, codes, results = exercised(format, x, *MODES)

    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(codes, np.arange(2**format.bits))
    assert (format.min, format.max, str(format)) == (grid[0], grid[-1], name)
    for result, mode in zip(results, MODES.values(), strict=True):
        saturate = format.overflow == "saturate"
        rounded = [gfloat.round_float(info, float(value), mode, saturate) for value in x]
        np.testing.assert_array_equal(result, rounded, err_msg=str(mode))


def test_an_unsigned_type_takes_negative_values_to_zero():
    x = np.float32([-1, -1e30, -np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(rd.decode(rd.encode(x, "binary8p4ue")), [0, 0, 0, np.inf, np.nan])


@pytest.mark.parametrize(("bits", "frac_bits"), [(8, 3), (5, 0)])
def test_logarithmic_numbers_round_their_logarithms(bits, frac_bits):
    half, steps = 2 ** (bits - 2), 2**frac_bits
    x = np.float32(np.random.default_rng(0).standard_cauchy(4000) ** 5)
    values, codes, (nearest,) = exercised(rd.Logarithmic(bits, frac_bits), x, rd.nearest)

    logarithms = np.array([*range(half), *range(-half, 0)])
    sizes = np.float32(2 ** (logarithms / steps))
    expected = np.concatenate([sizes, -sizes])
    expected[[half, 3 * half]] = 0, np.nan
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(codes, np.arange(2**bits))
    rounded = np.clip(np.rint(np.log2(np.abs(x, dtype=float)) * steps), -half, half - 1)
    size = np.where(rounded == -half, 0, 2 ** (rounded / steps))
    np.testing.assert_array_equal(nearest, np.float32(np.sign(x) * size))


@pytest.mark.parametrize("length", [2, 5, 100])
def test_a_codebook_gives_the_nearest_value_and_the_one_below(length):
    table = np.float32(np.random.default_rng(length).standard_normal(length))
    grid = np.sort(table).astype(float)
    x = around([*grid, *(grid[1:] + grid[:-1]) / 2, -9, 9, 1e-30, -1e-30])
    values, codes, (nearest, below) = exercised(rd.Codebook(table), x, rd.nearest, rd.down)

    np.testing.assert_array_equal(values[:length], table)
    np.testing.assert_array_equal(codes[:length], np.arange(length))
    assert np.isnan(values[length:]).all() and np.isin(nearest, table).all()
    least = np.abs(x[:, None] - grid).min(1)
    np.testing.assert_allclose(np.abs(nearest.astype(float) - x), least, rtol=2e-7)
    np.testing.assert_array_equal(below, grid[np.maximum(np.searchsorted(grid, x, "right") - 1, 0)])


def test_a_codebook_of_a_floats_values_rounds_as_the_float_does():
    sizes = np.float32([0.5, 1, 1.5, 2, 3, 4, 6])
    x = np.float32([*around(np.arange(-8, 8, 0.125)), np.inf, -np.inf, np.nan])

    def both(format):
        roundings = rd.nearest, rd.nearest_away, rd.toward_zero
        masked = jax.grad(lambda x: rd.quantize(x, format, gradient="masked").sum())
        return jax.jit(
            lambda x: [rd.quantize(x, format, rounding=r) for r in roundings] + [masked(x)]
        )(x)

    np.testing.assert_array_equal(both(rd.Codebook([0, *sizes, *-sizes])), both("fp4_e2m1"))


@pytest.mark.parametrize(
    ("format", "value", "neighbours"),
    [
        (rd.Codebook([-3, -1, 2, 7]), -0.25, (-1, 2)),
        (rd.Posit(4), 40.0, (16, 256)),
        (rd.Posit(4), -(2.0**-10), (-(2.0**-8), 0)),
        (rd.Logarithmic(4, 0), 1.4, (1, 2)),
    ],
    ids=str,
)
def test_stochastic_rounding_takes_its_odds_from_the_values(format, value, neighbours):
    x = np.repeat(np.float32([[value], *np.reshape(neighbours, (2, 1))]), 40_000, 1)
    result = np.asarray(rd.quantize(x, format, rounding=rd.stochastic, key=KEY))
    low, high = neighbours
    assert set(result[0]) == {low, high} and (result[1:] == x[1:]).all()
    odds = (Fraction(value) - Fraction(low)) / Fraction(high - low)
    assert np.mean(result[0] == high) == pytest.approx(float(odds), abs=0.01)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rd.Codebook([1.0]), "2 to 65536"),
        (lambda: rd.Codebook([[1, 2]]), "not the shape"),
        (lambda: rd.Codebook([0, 1, np.nan]), "finite and differ"),
        (lambda: rd.Codebook([1, 1 + 1e-9]), "finite and differ"),
        (lambda: rd.Codebook([-3e38, 3e38]), "half of float32's range"),
        (lambda: rd.Posit(32), "from 3 to 24"),
        (lambda: rd.Posit(16, 3), "es must be from 0 to 2"),
        (lambda: rd.Logarithmic(16, 3), "from 8 to 14"),
        (lambda: rd.P3109(8, 1, signed=False), "fits float32"),
        (lambda: rd.P3109(8, 3, extended=False, overflow="inf"), "one of 'nan', 'saturate'"),
    ],
)
def test_impossible_elements_say_why(build, message):
    with pytest.raises(ValueError, match=message):
        build()
