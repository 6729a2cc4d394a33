"""Published block formats, against their formulas in NumPy and their published errors."""

import math

import jax
import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2

import roundel as rd
from tests.arrays.oracle import blockwise, cast

F32 = np.float32
NF4 = F32(
    [-1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0,
     0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1]
)  # fmt: skip


def maxima(values, run):
    """Each element's run's largest magnitude."""
    return blockwise(values, (1, run), lambda part: np.abs(part).max())


def nf4(x):
    def one(values):
        amax = np.abs(values).max()
        return amax * NF4[np.abs(values[..., None] / (amax or 1) - NF4).argmin(-1)]

    return blockwise(x, (1, 64), one)


def microexponents(m):
    def one(values):
        e = math.frexp(np.abs(values).max())[1] - 1
        step = 2.0 ** (e - (maxima(values, 2) < 2.0**e) - m + 1)
        return np.clip(np.rint(values / step), 1 - 2**m, 2**m - 1) * step

    return lambda x: blockwise(x, (1, 16), one)


def hif4(x):
    def one(values):
        ideal = float(bfloat16(np.abs(values).max() * F32(bfloat16(1 / 7))))
        fraction, exponent = math.frexp(ideal)
        scale = np.clip(math.ldexp(round(fraction * 8), exponent - 3), 2.0**-48, 49152)
        u = np.abs(values) * F32(bfloat16(1 / scale))
        a = 1 * (maxima(u, 8) >= 4)
        b = 1 * (maxima(u, 4) / 2.0**a >= 2)
        k = np.minimum(np.rint(4 * u / 2.0 ** (a + b)), 7)
        return np.sign(values) * k / 4 * 2.0 ** (a + b) * scale

    return blockwise(x, (1, 64), one)


def nv(target, ceiling, *other_targets):
    def whole(x):
        g = np.abs(x).max() / F32(target * ceiling)

        def under(values, t):
            scale = cast(np.abs(values).max() / (F32(t) * g), float8_e4m3fn) * g
            return cast(values / (scale or 1), float4_e2m1fn) * scale

        def one(values):
            options = [under(values, t) for t in (target, *other_targets)]
            return min(options, key=lambda option: np.square(option - values, dtype=float).sum())

        return blockwise(x, (1, 16), one)

    return whole


def ternary(x):
    gamma = max(np.abs(x).mean(), F32(1e-5))
    return gamma * np.clip(np.rint(x / gamma), -1, 1)


def bitnet_int8(x):
    delta = np.maximum(np.abs(x).max(-1, keepdims=True), F32(1e-5)) / F32(127)
    return delta * np.clip(np.rint(x / delta), -128, 127)


def small_scales(x):
    def one(values):
        scale = cast(max(np.abs(values).max() / F32(4), 2.0**-16), float8_e5m2)
        return cast(values / scale, float4_e2m1fn) * scale

    return blockwise(x, (1, 16), one)


# Each name's definition, its bits a value, and its published mean squared error, times 1000.
FORMATS = {
    "nf4": (nf4, 4.5, 8.46),
    "mx4": (microexponents(2), 4, 26.9),
    "mx6": (microexponents(4), 6, 1.48),
    "mx9": (microexponents(7), 9, None),
    "hif4": (hif4, 4.5, 6.90),
    "nvfp4-4over6": (nv(6, 256, 4), 4.5, 7.57),
    "nvfp4-subscales-target6.072-ceiling255.99": (nv(6.072, 255.99), 4.5, None),
    "ternary": (ternary, 2, None),
    "bitnet_int8": (bitnet_int8, 8 + 32 / 512, None),
    "fp4_e2m1-scaled-g16-target4-by-fp8_e5m2": (small_scales, 4.5, None),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_follows_its_definition(name):
    (definition, bits, _), random = FORMATS[name], np.random.default_rng(0)
    # Short last blocks, rows of every size, one of zeros, and then values that are not finite.
    x = F32(random.standard_t(3, (40, 75)) * 2.0 ** -np.arange(-4, 36)[:, None])
    x[5] = 0
    spoilt = x.copy()
    spoilt[0, 0], spoilt[1, 0] = np.inf, np.nan

    @jax.jit
    def run(x):
        return rd.quantize(x.T, name, axis=0).T, rd.decode(rd.encode(x, name))

    quantized, decoded = jax.device_get(run(x))
    np.testing.assert_allclose(quantized, definition(x), rtol=1e-6 if name == "ternary" else 0)
    np.testing.assert_allclose(decoded, quantized, rtol=1e-6 if name == "ternary" else 0)
    assert np.isnan(jax.device_get(run(spoilt)))[:, :2, :16].all()
    stored = jax.eval_shape(lambda x: rd.encode(x, name), np.ones((512, 512), F32))
    assert 8 * stored.nbytes / 512**2 == pytest.approx(bits, abs=1e-3)
    assert str(stored.format) == name


@pytest.mark.optimized
def test_errors_on_gaussian_data_are_the_published_ones():
    x = np.random.default_rng(0).standard_normal((1024, 1024), F32)
    published = {name: error for name, (_, _, error) in FORMATS.items() if error}
    errors = {
        name: 1000 * np.mean(np.square(np.asarray(rd.quantize(x, name)) - x)) for name in published
    }
    assert errors == pytest.approx(published, rel=0.005)


def test_bitnets_floor_holds_for_a_tiny_tensor():
    x = F32([[9e-6, -6e-6, 4e-6, 0]])
    np.testing.assert_array_equal(rd.quantize(x, "ternary"), F32([[1e-5, -1e-5, 0, 0]]))


def test_a_mean_is_right_at_both_ends_of_float32():
    x = F32([[3, -3, 2, 0]]) * F32([[2.0**126], [2.0**-126]])
    result = rd.quantize(x, "fixed2.0-sym-scaled-g4-absmean")
    np.testing.assert_array_equal(result, np.sign(x) * np.abs(x[:, 2:3]))


@pytest.mark.parametrize("name", ["nf4", "ternary", "bitnet_int8"])
def test_a_published_format_with_another_type_of_scale_has_a_name(name):
    format = rd.parse_format(f"{name}-g32-bf16")
    assert rd.parse_format(str(format)) == format and format.scale_dtype == "bfloat16"


def test_stochastic_rounding_to_hif4_has_no_bias_from_its_reciprocal():
    x = np.tile(F32([10.5, *[1.5] * 63]), (2000, 1))  # The scale is 1.5, and these are on the grid.
    result = rd.quantize(x, "hif4", rounding=rd.stochastic, key=jax.random.key(0))
    np.testing.assert_array_equal(result, x)


@pytest.mark.parametrize("name", ["mx4", "hif4"])
def test_nested_runs_follow_axes_that_are_read_as_one(name):
    x = np.random.default_rng(0).standard_cauchy((5, 2, 15)).astype(F32)
    expected = FORMATS[name][0](x.transpose(1, 2, 0).reshape(2, 75)).reshape(2, 15, 5)
    np.testing.assert_array_equal(rd.quantize(x, name, axis=(2, 0)), expected.transpose(2, 0, 1))
    for shape in (), (1,), (0, 3), (3, 0):
        back = jax.eval_shape(lambda x: rd.decode(rd.encode(x, name)), np.ones(shape, F32))
        assert back.shape == shape


def test_a_scales_type_may_be_one_of_jaxs():
    assert rd.Int(4, 16, scale_dtype=float8_e4m3fn) == rd.parse_format("int4-g16-by-fp8_e4m3")


def test_a_scale_with_no_code_for_nan_does_not_hide_one():
    stored = rd.encode(F32([1, np.inf, 2, 3]), "int4-g2-absmax-by-fp6_e3m2")
    assert np.isnan(rd.decode(stored)).all()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mx4-t16", "runs of one to eight pairs"),
        ("hif4-g128", "runs of 8, 16"),
        ("int4-by-binary8p4uf", "Use a signed type"),
        ("int4-by-mxfp4", "a format with no scale"),
        ("int4-by-e8m15", "at most 16 bits"),
        ("nvfp4-ceiling449", "from 1 to 448"),
        ("nvfp4-4over6-subscales", "does not apply"),
    ],
)
def test_impossible_scalings_say_why(name, message):
    with pytest.raises(ValueError, match=message):
        rd.parse_format(name)
