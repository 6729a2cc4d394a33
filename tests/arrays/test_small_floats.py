"""Every code point, every midpoint, and the floats on either side of each."""

import gfloat
import jax
import ml_dtypes
import numpy as np
import pytest

import roundel as rd

DTYPES = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3": ml_dtypes.float8_e4m3,
    "e3m4": ml_dtypes.float8_e3m4,
    "e4m3-fn-nan": ml_dtypes.float8_e4m3fn,
    "fp6_e2m3": ml_dtypes.float6_e2m3fn,
    "fp6_e3m2": ml_dtypes.float6_e3m2fn,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
}
MODES = {
    rd.nearest: gfloat.RoundMode.TiesToEven,
    rd.nearest_away: gfloat.RoundMode.TiesToAway,
    rd.toward_zero: gfloat.RoundMode.TowardZero,
    rd.down: gfloat.RoundMode.TowardNegative,
}


def probes(points):
    points = np.unique(np.abs(points[np.isfinite(points)]).astype(float))
    points = np.append(points, [2 * points[-1] - points[-2], 1e38])
    with np.errstate(over="ignore"):
        exact = np.concatenate([points, (points[1:] + points[:-1]) / 2]).astype(np.float32)
    around = [np.nextafter(exact, np.float32(toward)) for toward in (0, np.inf)]
    positive = np.concatenate([exact, *around, np.float32([np.inf, np.nan])])
    return np.concatenate([positive, -positive])


def every_value(dtype):
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=f"u{np.dtype(dtype).itemsize}")
    with np.errstate(invalid="ignore"):
        return codes.view(dtype).astype(np.float32)


@pytest.mark.parametrize("name", DTYPES)
def test_nearest_equals_a_cast(name):
    x = probes(every_value(DTYPES[name]))
    with np.errstate(all="ignore"):
        expected = np.where(np.isnan(x), np.nan, x.astype(DTYPES[name]).astype(np.float32))
    np.testing.assert_array_equal(rd.quantize(x, name), expected)


@pytest.mark.parametrize("name", DTYPES)
def test_codes_are_the_standard_ones(name):
    values, bits = every_value(DTYPES[name]), rd.parse_format(name).bits
    stored = rd.encode(values, name)
    stream = np.unpackbits(np.asarray(stored.codes).view(np.uint8), bitorder="little")
    codes = stream.reshape(-1, bits) @ (1 << np.arange(bits))
    numbers = ~np.isnan(values)
    np.testing.assert_array_equal(codes[numbers], np.arange(2**bits)[numbers])
    np.testing.assert_array_equal(rd.decode(stored), values)


@pytest.mark.parametrize(
    "format",
    [
        *map(rd.parse_format, ["fp8_e4m3", "fp8_e5m2", "fp4_e2m1", "e5m2", "e4m3-bias11"]),
        rd.Float(3, 2, bias=-2, specials="none"),
        rd.Float(3, 0, specials="none"),
    ],
    ids=str,
)
def test_each_rounding_equals_gfloat(format):
    ieee = format.specials == "ieee"
    info = gfloat.FormatInfo(
        "oracle",
        format.bits,
        format.mantissa_bits + 1,
        bias=format.bias,
        is_signed=True,
        domain=gfloat.Domain.Extended if ieee else gfloat.Domain.Finite,
        has_nz=True,
        num_high_nans=2**format.mantissa_bits - 1 if ieee else int(format.specials == "nan"),
        has_subnormals=True,
        is_twos_complement=False,
    )
    assert (format.max, format.smallest) == (info.max, info.smallest)
    x = probes(np.array([gfloat.decode_float(info, code).fval for code in range(2**format.bits)]))
    x = x[(np.abs(x) >= 2.0**-126) | (x == 0)]  # Float32's own subnormals count as zero.
    results = jax.jit(lambda x: [rd.quantize(x, format, rounding=r) for r in MODES])(x)
    for result, mode in zip(results, MODES.values(), strict=True):
        saturate = format.overflow == "saturate"
        expected = [gfloat.round_float(info, float(value), mode, saturate) for value in x]
        np.testing.assert_array_equal(result, expected, err_msg=str(mode))


def test_without_subnormals_the_gap_above_zero_is_one_step():
    format, x = rd.Float(4, 3, subnormals=False), 2.0**-6 * np.float32([0.4, 0.5, 0.6, -0.9, 1.13])
    expected = 2.0**-6 * np.float32([0, 0, 1, -1, 1.125])
    np.testing.assert_array_equal(rd.quantize(x, format), expected)
    np.testing.assert_array_equal(rd.decode(rd.encode(x, format)), expected)


def test_float32_is_the_identity():
    x = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    x = x[~np.isnan(x)]
    for result in rd.quantize(x, "float32"), rd.decode(rd.encode(x, "float32")):
        np.testing.assert_array_equal(np.asarray(result).view(np.uint32), x.view(np.uint32))
