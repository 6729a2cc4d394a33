import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import roundel as rd
from tests.arrays import oracle

INF, NAN = np.inf, np.nan
E4M3, E2M3 = ml_dtypes.float8_e4m3fn, ml_dtypes.float6_e2m3fn
# For each family: the format for a block, and its oracle.
FAMILIES = {
    "bfp": (lambda b: rd.BFP(4, b), lambda x, b: oracle.bfp(x, 4, b)),
    "mx": (lambda b: rd.MX("fp8_e4m3", b), lambda x, b: oracle.microscaling(x, E4M3, b, "floor")),
    "mx-ceil": (
        lambda b: rd.MX("fp6_e2m3", b, "ceil"),
        lambda x, b: oracle.microscaling(x, E2M3, b, "ceil"),
    ),
    "nvfp4": (rd.NVFP4, oracle.nvfp4),
    "fp8": (lambda b: rd.Scaled("fp8_e4m3", b), lambda x, b: oracle.absmax(x, E4M3, b)),
    "int": (lambda b: rd.Int(3, b), lambda x, b: oracle.integers(x, 3, b, "extreme")),
    "int-asym": (lambda b: rd.Int(4, b, False), lambda x, b: oracle.integers(x, 4, b, "minmax")),
    "int-absmax": (
        lambda b: rd.Int(8, b, full_range=False, scale_dtype=jnp.bfloat16),
        lambda x, b: oracle.integers(x, 8, b, "absmax", ml_dtypes.bfloat16),
    ),
}
SCALED = ["bfp8", "hbfp8-t32", "mxfp4", "nvfp4-g32", "int4-g32", "int4-g32-asym", "fp4-scaled-g32"]


def spread(seed, shape):
    rng = np.random.default_rng(seed)
    return np.float32(rng.standard_normal(shape) * 2.0 ** rng.integers(-4, 4, shape))


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=6)
@given(data=st.data())
def test_any_rank_axis_and_block_equals_the_definition(family, data):
    shape = data.draw(st.lists(st.sampled_from([7, 1, 12, 37]), min_size=1, max_size=3))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    block = data.draw(st.sampled_from([5, (3, 4), "channel", None]))
    sizes = list(shape) if block is None else [1] * len(shape)
    if isinstance(block, tuple):
        sizes[axis % len(shape) - 1], sizes[axis] = block
    elif block is not None:
        sizes[axis] = shape[axis] if block == "channel" else block
    (build, reference), x = FAMILIES[family], spread(data.draw(st.integers(0, 99)), shape)
    np.testing.assert_array_equal(rd.quantize(x, build(block), axis=axis), reference(x, sizes))


def test_axes_can_be_merged_and_paired():
    x = spread(0, (3, 4, 5))
    moved = x.transpose(1, 2, 0)
    runs = oracle.bfp(moved.reshape(4, 15), 3, (1, 4)).reshape(moved.shape).transpose(2, 0, 1)
    np.testing.assert_array_equal(rd.quantize(x, rd.BFP(3, 4), axis=(2, 0)), runs)
    tiles = rd.quantize(x, rd.BFP(3, (2, 3)), axis=(2, 0))
    np.testing.assert_array_equal(tiles, oracle.bfp(x, 3, (3, 1, 2)))


@pytest.mark.parametrize(
    ("format", "x", "expected"),
    [
        ("e5m10", [2.0**-25, 3 * 2.0**-25], [0, 2.0**-23]),
        ("fp8_e4m3", [1e4, -1e4, INF, NAN], [448, -448, 448, NAN]),
        ("fixed8.0", [INF, -INF, 3e9, NAN], [127, -128, 127, NAN]),
        ("mxfp8_e4m3", [1000, 1], [896, 1]),
        ("mxfp8_e4m3-ceil", [1000, 1], [1024, 1]),
        ("mxfp4", [5.5, 0.5], [6, 0.5]),
        ("mxfp4", [2.0**-125, 2.0**-126], [2.0**-125, 2.0**-126]),
        ("bfp4", [7.75, 2.5], [7, 2]),
        ("bfp8", [2.0**127, -(2.0**121)], [2.0**127, -(2.0**121)]),
        ("bfp8-tensor", [2.0**127, 2.0**120], [2.0**127, 0]),
        ("bfp8", [[1024] * 33, [2.0**-10] * 33], [[1024] * 33, [2.0**-10] * 33]),
        ("int8-tensor-absmax-f32", [41 * 127, 143.5], [41 * 127, 41 * 4]),
        ("int4", [1, -1, 0.5], [1, -0.875, 0.5]),
        ("bfp4-t32", 7.75, 7),
        ("hbfp4", 1.0, 0.875),
        ("nvfp4", np.zeros((0, 3)), np.zeros((0, 3))),
    ],
)
def test_known_values(format, x, expected):
    np.testing.assert_array_equal(
        rd.quantize(np.float32(x), format), np.float32(expected), strict=True
    )


@pytest.mark.parametrize("format", SCALED)
def test_nan_and_infinity_mark_their_block_alone(format):
    # Large, because XLA's float maximum keeps NaN only in small arrays.
    x = spread(0, (96, 1024))
    x[0, 5], x[32, 40], x[64, 70], x[:, 96:128] = NAN, INF, -INF, 0
    expected = np.zeros(x.shape, bool)
    for i in (0, 32, 64):
        expected[i : i + (32 if format.startswith("hbfp") else 1), i : i + 32] = True
    result = np.asarray(rd.quantize(x, format))
    np.testing.assert_array_equal(np.isnan(result), expected)
    np.testing.assert_array_equal(result[:, 96:128], 0)


@pytest.mark.parametrize(
    "format", ["int4-g32", "int4-g32-asym", "nvfp4", "mxfp4-ceil", "e6m2-saturate"]
)
def test_float16_extremes_stay_finite(format):
    x = np.float16([[0] * 32, [1e-7] * 32, [65504, -65504] * 16])
    y, grad = jax.jit(lambda x: jax.jvp(rd.Quantizer(format), (x,), (jnp.ones_like(x),)))(x)
    assert y.dtype == jnp.float16
    assert np.isfinite(y).all()
    np.testing.assert_array_equal(grad, 1)


def test_a_cast_never_leaves_the_range():
    assert rd.quantize(jnp.bfloat16(1000), rd.FixedPoint(16, 8)) == 127.5


@pytest.mark.parametrize("format", ["bfp5-t4", "fixed6.2-sym", "fp8_e4m3", "mxfp6_e3m2"])
def test_idempotent_and_odd(format):
    x = spread(1, (50, 50))
    once = rd.quantize(x, format)
    np.testing.assert_array_equal(rd.quantize(once, format), once)
    np.testing.assert_array_equal(rd.quantize(-x, format), -once)


def test_the_compiler_keeps_the_rounding():
    assert jax.jit(lambda x: x - rd.quantize(x, "bfloat16"))(1 + 2.0**-9) == 2.0**-9


def test_straight_through_keeps_large_values_exact():
    value, grad = jax.vmap(jax.value_and_grad(rd.Quantizer("fp4_e2m1")))(jnp.array([1e9, INF]))
    assert (value.tolist(), grad.tolist()) == ([6, 6], [1, 1])


def test_masked_gradient_in_a_block():
    quantizer = rd.Quantizer("mxfp8", gradient="masked")
    assert jax.grad(lambda x: quantizer(x).sum())(jnp.array([1000.0, 1.0])).tolist() == [0, 1]


def test_backward_noise_is_not_the_forward_noise():
    half = jnp.full(4096, 0.5)
    quantizer = rd.Quantizer("fixed8.0", rd.stochastic, gradient=rd.FixedPoint(8, 0))
    y, pull = jax.vjp(functools.partial(quantizer, key=jax.random.key(0)), half)
    assert abs(np.corrcoef(y, pull(half)[0])[0, 1]) < 0.06


def test_vmap_and_scan_equal_a_loop():
    x, keys = spread(2, (3, 5, 9)), jax.random.split(jax.random.key(0), 3)
    quantizer = rd.Quantizer("nvfp4", rd.stochastic)
    expected = np.stack([quantizer(*each) for each in zip(x, keys, strict=True)])
    np.testing.assert_array_equal(jax.vmap(quantizer)(x, keys), expected)
    np.testing.assert_array_equal(jax.lax.map(lambda each: quantizer(*each), (x, keys)), expected)


@pytest.mark.parametrize("format", ["int4-g4-asym", "nvfp4", "e5m2", "bfp8"])
def test_strict_promotion_and_x64_change_nothing(format):
    x, options = spread(3, (2, 8)), dict(rounding=rd.stochastic, key=jax.random.key(0))
    expected = rd.quantize(x, format, **options)
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        result = rd.decode(rd.encode(x, format, **options))
    np.testing.assert_array_equal(result, expected, strict=True)
    with jax.numpy_dtype_promotion("strict"):
        np.testing.assert_array_equal(rd.decode(rd.encode(x, format, **options)), expected)


@pytest.mark.parametrize("function", [rd.quantize, rd.encode])
@pytest.mark.parametrize(
    ("x", "format", "options", "message"),
    [
        ([1, 2], "bfp8", {}, "not int32. Convert it"),
        ([1.0], None, {}, "A format is needed"),
        ([1.0], rd.BFP, {}, "A format is needed"),
        ([1.0], "bfp8", {"rounding": rd.stochastic}, "needs a key"),
        ([1.0], "bfp8", {"rounding": rd.stochastic, "key": 0}, "jax.random.key"),
        ([1.0], "bfp8", {"rounding": "nearest"}, "must be a function"),
        ([1.0], "bfp8", {"axis": 1}, "rank 1"),
        ([1.0], "fixed8.4", {"axis": 1}, "rank 1"),
        ([[1.0]], "bfp8", {"axis": (1, -1)}, "twice"),
        ([[1.0]], "hbfp8", {"axis": 0}, "Transpose the array"),
    ],
)
def test_bad_input(function, x, format, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(x, format, **options)


def test_the_backward_format_can_be_a_name():
    by_name = rd.Quantizer("fixed8.4", gradient="fixed8.6")
    assert by_name == rd.Quantizer("fixed8.4", gradient=rd.FixedPoint(8, 6))
    with pytest.raises(ValueError, match='"straight", "masked"'):
        rd.Quantizer("fixed8.4", gradient="mask")


def test_a_pytree_is_not_taken_for_an_array():
    for tree in {"w": jnp.ones(2)}, jax.eval_shape(lambda: rd.encode(jnp.ones(2), "int4")):
        with pytest.raises(TypeError, match="One array is needed"):
            rd.quantize(tree, "bfp8")
