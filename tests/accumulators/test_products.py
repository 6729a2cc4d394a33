"""Accumulators in recipes: scales, gradients, overflow, transformations and memory."""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import roundel as rd
from roundel.ops.accumulators import summed_with_overflow
from roundel.ops.dot import Dot
from roundel.ops.operands import Copy
from tests import meshes
from tests.accumulators import oracle

NUMBERS = (((1,), (0,)), ((), ()))
CUT32, CUT22 = oracle.floating(8, 23, "trunc"), oracle.floating(8, 13, "trunc")
H100 = oracle.fused_step(CUT22, 13, -6, -133)


def dot(a, b, recipe, key=None):
    return rd.dot_general(a, b, NUMBERS, recipe=recipe, key=key)


def blocks(values, top, length, run, powers, seed):
    """Rows of elements whose every run reaches `top`, and a power of two for each element."""
    rng = np.random.default_rng(seed)
    elements = rng.choice(values, (4, length)) * rng.choice([-1, 1], (4, length))
    elements[:, ::run] = top
    return elements, np.repeat(2.0 ** rng.integers(*powers, (4, length // run)), run, 1)


E4M3 = [m * 2.0**e for m in range(8, 15) for e in range(-9, 6)]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def test_the_cases_that_tell_units_apart():
    a, b = np.full((1, 4), 2.0**-12, "f2"), np.tile(np.float16([2.0**-12, 2.0**-13]), (4, 1))
    for unit, extra in {"v100": [0, 0], "a100": [2**-22, 0], "h100": [2**-22, 2**-23]}.items():
        assert (rd.multiply_add(a, b, 1.0, accumulator=unit) - 1).tolist() == [extra]
    ones = np.ones((1, 32768), "f4")
    for unit, total in {"h100": 16384, "h100-promote128": 32768, "b200": 32768}.items():
        assert rd.multiply_add(ones, ones.T, accumulator=unit, format="fp8_e4m3") == total


def test_float_block_scales_multiply_promoted_sums():
    (a, a_scale), (b, b_scale) = (blocks(E4M3, 448, 128, 64, (-3, 3), seed) for seed in (0, 1))
    parts = [
        oracle.matmul(H100, 32, a[:, k : k + 64], b[:, k : k + 64].T)
        * np.float32(np.outer(a_scale[:, k], b_scale[:, k]))
        for k in (0, 64)
    ]
    ours = dot(np.float32(a * a_scale), np.float32(b * b_scale).T, "fp8_e4m3-scaled-g64@h100")
    oracle.assert_same(ours, parts[0] + parts[1])


def test_blackwell_adds_mx_exponents_to_each_product():
    (a, a_scale), (b, b_scale) = (blocks(E4M3, 448, 96, 32, (-4, 4), seed) for seed in (0, 1))
    a[:, 1::3] = 2.0**-9  # Subnormal under its scale, and so aligned as 2^-6 would be.

    def entry(i, j, c=Fraction(0)):
        for k in range(0, 96, 32):
            pairs = zip(*(map(Fraction, x[k : k + 32]) for x in (a[i], b[j])), strict=True)
            scale = Fraction(a_scale[i, k] * b_scale[j, k])
            terms = [(x * scale, e + oracle.exponent(scale)) for x, e in oracle.products(pairs, -6)]
            c = CUT32(oracle.aligned([*terms, (c, oracle.exponent(c))], 25)[0])
        return c

    ours = dot(np.float32(a * a_scale), np.float32(b * b_scale).T, "mxfp8_e4m3@b200")
    oracle.assert_same(ours, [[entry(i, j) for j in range(4)] for i in range(4)])


def test_blackwell_scales_exact_sums_of_sixteen_fp4_products():
    (a, a_scale), (b, b_scale) = (blocks(E2M1, 6, 128, 16, (-6, 8), seed) for seed in (0, 1))
    a_scale, b_scale = a_scale * 1.375, b_scale * 1.875
    a_scale[0, :16] = b_scale[0, :16] = 448  # The tensor's scale is then 1, or 4 for 4·b.

    def entry(i, j, c=Fraction(0)):
        for first in (0, 64):
            terms = [(c, oracle.exponent(c))]
            for k in range(first, first + 64, 16):
                x, y = Fraction(a_scale[i, k]), Fraction(b_scale[j, k])
                total = Fraction(a[i, k : k + 16] @ b[j, k : k + 16])
                terms.append((total * x * y, oracle.exponent(x) + oracle.exponent(y)))
            c = CUT32(oracle.aligned(terms, 35)[0])
        return 4 * c

    recipe = rd.Recipe.uniform("nvfp4").with_accumulator("b200")
    ours = dot(np.float32(a * a_scale), np.float32(4 * b * b_scale).T, recipe)
    oracle.assert_same(ours, [[entry(i, j) for j in range(4)] for i in range(4)])


@pytest.mark.parametrize("accumulator", ["fixed8.4", "bfloat16"])
def test_own_sums_take_block_scales_at_promotion_in_fixed_point_and_else_on_products(accumulator):
    elements = np.arange(8) / 4
    (a, a_scale), (b, b_scale) = (blocks(elements, 1.75, 16, 8, (-3, 3), seed) for seed in (0, 1))
    expected = oracle.matmul(
        oracle.exact_step(oracle.floating(8, 7)), 1, a * a_scale, (b * b_scale).T
    )
    if accumulator == "fixed8.4":
        step = oracle.exact_step(oracle.fixed(8, 4))
        expected = sum(
            oracle.matmul(step, 1, a[:, k : k + 8], b[:, k : k + 8].T)
            * np.outer(a_scale[:, k], b_scale[:, k])
            for k in (0, 8)
        )
    ours = dot(np.float32(a * a_scale), np.float32(b * b_scale).T, f"bfp4-g8@{accumulator}")
    oracle.assert_same(ours, expected)


def test_each_pass_has_its_own_accumulator_under_vmap_and_scan():
    """With enough columns for a CPU to cut them in tiles, and a short last one."""
    rng = np.random.default_rng(0)
    x, w, dy = (rng.integers(-8, 9, s).astype("f4") for s in [(2, 2, 3, 5), (5, 130), (3, 130)])
    names = ["int7-terms2", "int8-wrap", "int6-result=fixed4.-2"]
    passes = [rd.Pass("fixed5.0", "fixed5.0", accumulator=name) for name in names]

    def all_passes(_, x):
        y, pull = jax.vjp(lambda x, w: dot(x, w, rd.Recipe(*passes)), x, w)
        return None, (y, *pull(dy))

    y, dx, dw = jax.jit(jax.vmap(lambda xs: jax.lax.scan(all_passes, None, xs)[1]))(x)
    oracle.assert_same(y[1, 0], oracle.matmul(oracle.exact_step(oracle.fixed(7, 0)), 2, x[1, 0], w))
    oracle.assert_same(dx[0, 1], (dy @ w.T + 128) % 256 - 128)
    summed = oracle.matmul(oracle.exact_step(oracle.fixed(6, 0)), 1, x[1, 1].T, dy)
    oracle.assert_same(dw[1, 1], np.clip(np.round(summed / 4), -8, 7) * 4)


def test_a_convolution_sums_the_channels_at_each_tap_in_turn():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-8, 9, shape).astype("f4") for shape in [(1, 3, 4, 4), (2, 3, 2, 2)])
    ours = rd.conv_general_dilated(x, w, (1, 1), "SAME", recipe="fixed5.0@int6")
    padded = np.pad(x[0], [(0, 0), (0, 1), (0, 1)]).transpose(1, 2, 0)
    patches = np.array([padded[i : i + 2, j : j + 2].ravel() for i in range(4) for j in range(4)])
    step, kernel = oracle.exact_step(oracle.fixed(6, 0)), w.transpose(2, 3, 1, 0).reshape(12, 2)
    oracle.assert_same(ours.reshape(2, 16).T, oracle.matmul(step, 1, patches, kernel))


@pytest.mark.parametrize("recipe", ["bfp4-g8@fixed32.12", "int4-g8-f32@a100"])
def test_scales_that_slide_under_a_window_still_meet_their_products(recipe):
    """The weight's gradient, in which each tap meets the input's blocks at another offset."""
    rng = np.random.default_rng(0)
    x, dy = (rng.normal(size=(2, 2, 12)).astype("f4") * 2.0 ** (np.arange(12) // 4) for _ in "xy")
    x, dy, format = np.float32(x), np.float32(dy), recipe.partition("@")[0]
    summed = rd.Pass(format, format, accumulator=recipe.partition("@")[2])

    def gradient(spec):
        recipe = rd.Recipe(rd.Pass(format, None), weight_grad=spec)
        convolve = functools.partial(rd.conv_general_dilated, x, padding="SAME", recipe=recipe)
        return jax.vjp(lambda w: convolve(w, (1,)), jnp.ones((2, 2, 3)))[1](dy)[0]

    ours, in_float32 = jax.jit(lambda: (gradient(summed), gradient(rd.Pass(format, format))))()
    # The unit's integers lose up to half a step of the largest scales, in each of three sums.
    np.testing.assert_allclose(ours, in_float32, atol=1e-4 if "fixed" in recipe else 1.5)


def test_beside_a_float_a_copy_whose_blocks_cross_the_sum_is_dequantized():
    x, w, dy = np.random.default_rng(0).normal(size=(3, 8, 8)).astype("f4")
    recipe = rd.Recipe(rd.Pass(None, "int4-g4"), rd.Pass(None, "reuse", accumulator="a100"))
    ours = jax.jit(lambda x: jax.vjp(lambda x: dot(x, w, recipe), x)[1](dy)[0])(x)
    operands = dy, np.asarray(rd.quantize(w, "int4-g4", axis=0)).T
    in_tf32 = [(x.view("i4") & -(2**13)).view("f4") for x in operands]
    oracle.assert_same(ours, oracle.matmul(oracle.fused_step(CUT32, 24, -126), 4, *in_tf32))


def test_infinities_and_nan_follow_ieee_and_overflow_is_infinite():
    inf, big = np.inf, 2.0**100
    a = np.float32([[inf, 1], [inf, -inf], [np.nan, 1], [big, 1], [-big, 1], [2.0**-133, 0]])
    a, b = (x.astype(jnp.bfloat16) for x in (a, np.float32([[big, 0], [1, 1]])))
    ours = rd.multiply_add(a, b, accumulator="a100")
    expected = [[inf, np.nan], [np.nan, np.nan], [np.nan] * 2, [inf, 1], [-inf, 1], [2.0**-33, 0]]
    oracle.assert_same(ours, expected)


@pytest.mark.parametrize(("accumulator", "share"), [("int8-wrap", 0.5), ("e3m4", 0.75)])
def test_the_share_of_sums_that_overflowed_at_any_step(accumulator, share):
    a = jnp.float32([[100, 100, -100], [100, -100, 100], [1, 2, 3], [-128, -1, 0]])
    given = rd.parse_accumulator(accumulator), Dot.of(2, 2, NUMBERS), 0
    run = jax.jit(functools.partial(summed_with_overflow, *given))
    assert run(Copy(a), Copy(jnp.ones((3, 1))), None)[1] == share


def test_stochastic_sums_do_not_stall_and_need_a_key():
    a, b = np.ones((16, 1024), "f4"), np.ones((1024, 16), "f4")
    with pytest.raises(ValueError, match="needs a key"):
        dot(a, b, "fp8_e4m3@bfloat16-stochastic")
    sums = np.asarray(dot(a, b, "fp8_e4m3@bfloat16-stochastic", jax.random.key(0)))
    # To nearest, each would stall at 256.
    assert abs(sums.mean() - 1024) < 10 and 20 < sums.std(0).mean() < 50 and sums.std(1).all()


def test_the_derivative_of_a_sum_is_that_of_the_exact_product():
    b = jnp.arange(6.0).reshape(3, 2)
    total = jax.grad(lambda a: rd.multiply_add(a, b, a[:, :1], accumulator="e8m2").sum())
    assert jax.jit(total)(jnp.ones((1, 3))).tolist() == [[3, 5, 9]]


def test_memory_beyond_the_operands_does_not_grow_with_the_length():
    def spare_bytes(length):
        a, b = (jax.ShapeDtypeStruct(shape, "float16") for shape in [(96, length), (length, 96)])
        compiled = (
            jax.jit(functools.partial(rd.multiply_add, accumulator="v100")).lower(a, b).compile()
        )
        return compiled.memory_analysis().temp_size_in_bytes - 3 * 2 * 4 * 96 * length

    # Beyond three float32 copies of each operand. The steps' sums would take four times those.
    assert spare_bytes(2**14) < 20 * 4 * 96 * 96


def test_sharded_operands_give_the_same_bits():
    a, b = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("f4")
    sharded = (
        meshes.on("explicit", (2, 2), a, "rows"),
        meshes.on("explicit", (2, 2), b, None, "columns"),
    )
    expected = oracle.matmul(oracle.fused_step(CUT32, 23, -14), 4, a.astype("f2"), b.astype("f2"))
    oracle.assert_same(dot(*sharded, "float16@v100"), expected)
    specs = {
        "in_specs": (jax.P("rows"), jax.P(None, "columns")),
        "out_specs": jax.P("rows", "columns"),
    }
    by_shard = jax.shard_map(
        lambda a, b: dot(a, b, "float16@v100"), mesh=sharded[0].sharding.mesh, **specs
    )
    oracle.assert_same(jax.jit(by_shard)(*sharded), expected)
