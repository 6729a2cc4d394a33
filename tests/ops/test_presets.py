"""The published recipes and their parts, against their formulas in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

import roundel as rd
from tests.arrays.oracle import blockwise, cast
from tests.ops.test_products import KEY, MATMUL, normal, value_and_grads

FLOAT = rd.Pass(None, None)


def products(recipe, x, w, g, key=KEY):
    def dot(x, w):
        return rd.dot_general(x, w, MATMUL, recipe=recipe, key=key)

    return value_and_grads(dot, x, w, g)


def assert_products(got, want):
    for mine, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5 * np.abs(theirs).max())


def uneven(seed, *shape):
    return normal(seed, *shape) * np.exp(normal(seed + 9, shape[0], 1))


def test_fp8_block_follows_deepseek():
    def q(x, block):
        def one(values):
            scale = np.abs(values).max() / np.float32(448)
            return cast(values / scale, float8_e4m3fn) * scale

        return blockwise(x, block, one)

    x, w, g = uneven(0, 130, 256), uneven(1, 256, 130), uneven(2, 130, 130)
    features, tokens, tiles = (1, 128), (128, 1), q(w, (128, 128))
    want = q(x, features) @ tiles, q(g, features) @ tiles.T, q(x, tokens).T @ q(g, tokens)
    assert_products(products("fp8-block", x, w, g), want)


def test_bitnet_follows_its_formulas_and_leaves_attention_alone():
    x, w, g = uneven(0, 5, 24), normal(1, 24, 7), normal(2, 5, 7)
    gamma, delta = np.abs(w).mean(), np.abs(x).max(1, keepdims=True) / np.float32(127)
    qx, qw = delta * np.rint(x / delta), gamma * np.clip(np.rint(w / gamma), -1, 1)
    assert_products(products("bitnet", x, w, g), (qx @ qw, g @ qw.T, qx.T @ g))
    scores = rd.quantize_matmuls(lambda p, x: (x @ p["w"], x @ x.T), "bitnet")({"w": w}, x)
    assert_products(scores, (qx @ qw, x @ x.T))


def test_headroom_is_the_three_quarter_rule():
    def one(values):
        scale = 2.0 ** (np.floor(np.log2(np.abs(values).max())) - 2)
        return 4 / 3 * scale * cast(np.float32(0.75) * values / scale, float4_e2m1fn)

    x = uneven(0, 9, 70)
    np.testing.assert_allclose(
        rd.Headroom("mxfp4", rd.nearest)(x), blockwise(x, (1, 32), one), 1e-6
    )


def test_eden_keeps_nearest_codes_and_draws_scales_around_the_corrected_ones():
    x, target = uneven(0, 6, 256), np.float32(6 / (0.93 * 17 / 16))
    tensor = np.abs(x).max() / (target * np.float32(255.99))
    blocks = x.reshape(6, 2, 8, 16)
    scale = cast(np.abs(blocks).max(-1, keepdims=True) / (target * tensor), float8_e4m3fn)
    z = blocks / (scale * tensor)
    q = cast(z, float4_e2m1fn)
    ideal = scale * (z * z).sum((2, 3), keepdims=True) / (z * q).sum((2, 3), keepdims=True)
    step = 2.0 ** (np.floor(np.log2(ideal)) - 3)

    draws = jax.vmap(rd.Eden(), (None, 0))(x, jax.random.split(KEY, 200))
    draws = np.reshape(draws, (-1, *blocks.shape)) / tensor
    drawn = (draws * q).sum(-1, keepdims=True) / (q * q).sum(-1, keepdims=True)
    np.testing.assert_allclose(draws, drawn * q, 1e-5)
    np.testing.assert_allclose(drawn / step, np.rint(drawn / step), atol=1e-3)
    assert (np.abs(drawn - ideal) < step).all()
    assert (np.abs(drawn.mean(0) - ideal) < 0.15 * step).all()


@pytest.mark.parametrize(("name", "error"), [("mxfp4-sr", 28.3), ("quartet2", 9.73)])
def test_gradient_quantizers_have_the_published_error_and_no_slope(name, error):
    x = normal(0, 1024, 256)
    rounded = np.asarray(rd.ops.names.parse_recipe(name).input_grad.left(x, KEY))
    assert 1e3 * np.mean((rounded - x) ** 2) == pytest.approx(error, rel=0.015)
    assert (x * rounded).sum() / (x * x).sum() == pytest.approx(1, abs=2e-3)


def four_over_six(x):
    tensor = np.abs(x).max() / np.float32(6 * 256)

    def one(values):
        scales = [tensor * cast(np.abs(values).max() / (t * tensor), float8_e4m3fn) for t in (6, 4)]
        tries = [cast(values / scale, float4_e2m1fn) * scale for scale in scales]
        return min(tries, key=lambda rounded: np.square(rounded - values).sum())

    return blockwise(x, (1, 16), one)


@pytest.mark.parametrize(
    ("name", "forward"),
    [("quartet2", four_over_six), ("mxfp4-sr", lambda x: cast(x, bfloat16))],
)
def test_the_mean_gradient_is_that_of_the_forward_pass(name, forward):
    x, w, g = normal(0, 128, 16), normal(1, 16, 128), normal(2, 128, 128)
    qx, qw, count = forward(x), forward(w.T).T, 64
    y, *draws = jax.vmap(lambda key: products(name, x, w, g, key))(jax.random.split(KEY, count))
    assert_products([y[0]], [qx @ qw])
    for drawn, want in zip(map(np.asarray, draws), (g @ qw.T, qx.T @ g), strict=True):
        of_one, of_mean = np.square(drawn - want).mean(), np.square(drawn.mean(0) - want).mean()
        assert 0.01 < of_one / np.square(want).mean() < 0.07
        assert of_mean < 1.25 * of_one / count


def test_hbfp4_boosted_is_wider_at_the_ends_of_the_model_and_of_the_run():
    def model(params, *inputs):
        return [x @ w for x, w in zip(inputs, params, strict=True)]

    weights, inputs = [normal(seed, 8, 8) for seed in range(3)], [np.eye(8, dtype="float32")] * 3
    state = rd.init_quantizers(model, "hbfp4-boosted", total_steps=1000)(weights, *inputs)
    run = jax.jit(rd.quantize_matmuls(model, "hbfp4-boosted"))
    for step, widths in (989, (5, 3, 5)), (990, (5, 5, 5)):
        now = state._replace(step=jnp.float32(step))
        results = run(weights, *inputs, rounding_key=KEY, quantizer_state=now)
        for w, rounded, bits in zip(weights, results, widths, strict=True):
            unit = 2.0 ** (np.floor(np.log2(np.abs(w).max())) + 1 - bits)
            assert (rounded % unit == 0).all()
            assert (rounded % (2 * unit)).any()
            assert (np.abs(rounded - w) < unit).all()


def test_fresh_signs_come_before_the_matrix_and_change_with_the_key():
    def nothing(x, *, key, axis):
        jax.debug.callback(lambda x: seen.append(np.array(x)), x)
        return x

    seen, x, w = [], np.eye(16, dtype=np.float32), normal(0, 16, 3)
    recipe = rd.Recipe(rd.Pass(nothing, None, 16, fresh_signs=True), FLOAT, FLOAT)
    for key in jax.random.split(KEY):
        assert_products([rd.dot_general(x, w, MATMUL, recipe=recipe, key=key)], [w])
    jax.effects_barrier()
    first, second = (4 * matrix * scipy.linalg.hadamard(16) for matrix in seen)
    for signs in first, second:
        np.testing.assert_array_equal(signs, np.sign(signs[:, :1]).repeat(16, 1))
    assert (first != second).any()


def test_a_rotation_joins_batch_and_length_rather_than_pad():
    def record(x, *, key, axis):
        shapes.append((x.shape, axis))
        return x

    def dot(x, w):
        return rd.dot_general(x, w, (((2,), (0,)), ((), ())), recipe=recipe)

    shapes, recipe = [], rd.Recipe(FLOAT, FLOAT, rd.Pass(record, None, hadamard=8))
    x, w, g = normal(0, 4, 6, 3), normal(1, 3, 5), normal(2, 4, 6, 5)
    assert_products(value_and_grads(dot, x, w, g), value_and_grads(jnp.dot, x, w, g))
    assert set(shapes) == {((4, 6, 5), (0, 1))}


@pytest.mark.parametrize("size", [0, 4])
def test_a_masked_gradient_stops_where_the_rotated_operand_clips(size):
    masked = rd.Quantizer("fixed4.2", gradient="masked")
    recipe = rd.Recipe(rd.Pass(masked, None, size), FLOAT, FLOAT)
    x, w, g = 2 * normal(0, 5, 4), normal(1, 4, 3), normal(2, 5, 3)
    matrix = rd.ops.hadamard.hadamard_matrix(size) if size else np.eye(4)
    codes = np.rint(4 * x @ matrix)
    inside = (codes >= -8) & (codes <= 7)
    assert 0 < inside.mean() < 1
    want = (g @ w.T @ matrix * inside) @ matrix.T, x.T @ g
    assert_products(products(recipe, x, w, g)[1:], want)


def signs(x, *, key, axis):
    return jnp.sign(x) * jnp.abs(x).mean(axis, keepdims=True)


def dithered(x, *, key, axis):
    return jnp.floor(x + jax.random.uniform(key, x.shape))


def test_a_function_gets_each_pass_s_axis_and_a_straight_gradient():
    x, w, g = normal(0, 5, 4), normal(1, 4, 3), normal(2, 5, 3)
    by_column, by_row = (np.sign(w) * np.abs(w).mean(axis, keepdims=True) for axis in (0, 1))
    recipe = rd.Recipe(rd.Pass(None, signs), rd.Pass(None, signs))
    assert_products(products(recipe, x, w, g, None), (x @ by_column, g @ by_row.T, x.T @ g))


def test_a_function_gets_the_key_or_is_told_that_there_is_none():
    recipe, x, w = rd.Recipe(rd.Pass(dithered, None)), jnp.full((400, 1), 0.25), jnp.ones((1, 1))
    assert rd.dot_general(x, w, MATMUL, recipe=recipe, key=KEY).mean() == pytest.approx(0.25, 0.3)
    with pytest.raises(TypeError, match="dithered got key=None"):
        rd.dot_general(x, w, MATMUL, recipe=recipe)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rd.Pass(None, rd.stochastic), r"f\(x, \*, key, axis\)"),
        (lambda: rd.encode(jnp.ones(3), signs), "format"),
        (lambda: rd.Pass("fp8_e4m3", None, fresh_signs=True), "hadamard=n"),
        (lambda: rd.Pass(None, "reuse", requantize=True), "Leave out requantize"),
        (lambda: rd.Recipe(rd.Pass("int8", None, requantize=True)), "for the backward"),
        (lambda: rd.Headroom("fp8_e4m3"), "with scales"),
        (lambda: rd.Eden(24), "multiple of 16"),
    ],
)
def test_bad_parts_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_an_accumulator_gets_bare_codes_in_the_pass_that_has_it_alone():
    def q(x):
        scale = np.abs(x).max() / np.float32(127)
        return np.rint(x / scale), scale

    x, w, g = normal(0, 3, 8), normal(1, 8, 8), normal(2, 3, 8)
    (qx, sx), (qw, sw), (qg, sg) = map(q, (x, w, g))
    int8 = rd.Int(8, None, full_range=False, scale_dtype="float32")
    wrapping = rd.Accumulator(rd.FixedPoint(12, 0), overflow="wrap")
    recipe = rd.Recipe(rd.Pass(int8, int8), rd.Pass(int8, "reuse", accumulator=wrapping))
    wrapped = (qg @ qw.T + 2048) % 4096 - 2048
    assert (wrapped != qg @ qw.T).any()
    want = qx @ qw * sx * sw, wrapped * sg * sw, qx.T @ g * sx
    assert_products(products(recipe, x, w, g), want)


def test_a_name_gives_every_pass_and_phase_its_accumulator():
    phases = rd.ops.names.as_phases("hbfp4-boosted@h100")
    recipes = [recipe for rules in phases.recipes for _, recipe in rules.pairs]
    assert {str(recipe) for recipe in recipes} == {"hbfp4@h100", "hbfp6@h100"}
    assert {str(each.accumulator) for recipe in recipes for each in recipe.passes} == {"h100"}


@pytest.mark.parametrize("format", ["nvfp4-channel", rd.NVFP4(None), "int8", "mxfp4"])
def test_an_accumulator_gets_every_level_of_scales(format):
    x, w = uneven(0, 3, 8), normal(1, 8, 4)
    recipe = rd.Recipe(rd.Pass(format, format, accumulator=rd.Accumulator()))
    want = rd.quantize(x, format) @ rd.quantize(w, format, axis=0)
    assert_products([rd.dot_general(x, w, MATMUL, recipe=recipe)], [want])
