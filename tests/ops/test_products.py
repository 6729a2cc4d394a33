import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import roundel as rd
from roundel.ops.names import PRESETS, parse_recipe
from tests.arrays import oracle
from tests.golden import array, cases

MATMUL = (((1,), (0,)), ((), ()))
KEY = jax.random.key(0)
# Small whole numbers are on the grid of each of these, so they must change nothing.
LOSSLESS = [rd.Recipe.hbfp(7, tile=2), rd.Recipe.uniform(rd.BFP(11, 2))]


def value_and_grads(function, x, w, cotangent):
    def run(x, w, cotangent):
        y, pull = jax.vjp(function, x, w)
        return (y, *pull(cotangent))

    return jax.jit(run)(x, w, cotangent)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def assert_same_on_whole_numbers(plain, quantized, x_shape, w_shape):
    x, w = np.round(3 * normal(0, *x_shape)), np.round(3 * normal(1, *w_shape))
    cotangent = np.round(3 * normal(2, *jax.eval_shape(plain, x, w).shape))
    expected = value_and_grads(plain, x, w, cotangent)
    for got, want in zip(value_and_grads(quantized, x, w, cotangent), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3, strict=True)


@pytest.mark.parametrize("case", cases("hbfp", "layer/"))
def test_layers_equal_the_emulator(case):
    recipe = rd.Recipe.shared(rd.HBFP(**case["settings"]))

    def layer(x, w):
        if x.ndim == 2:
            return rd.dot_general(x, w, (((1,), (1,)), ((), ())), recipe=recipe)
        return rd.conv_general_dilated(x, w, (1, 1), [(1, 1), (1, 1)], recipe=recipe)

    results = value_and_grads(layer, *(array(case["inputs"][n]) for n in ("x", "w", "cotangent")))
    for got, name in zip(results, ("y", "dx", "dw"), strict=True):
        np.testing.assert_allclose(got, array(case["expected"][name]), rtol=1e-6)


def test_each_pass_blocks_the_originals_along_its_own_contraction():
    x, w, c = normal(0, 32, 32), normal(1, 32, 32), normal(2, 32, 32)
    x[3], w[5], c[7] = 1e3 * x[3], 1e3 * w[5], 1e3 * c[7]

    def product(a, b):
        return oracle.bfp(a, 3, (1, 32)).astype(float) @ oracle.bfp(b, 3, (32, 1))

    dot = functools.partial(rd.dot_general, dimension_numbers=MATMUL, recipe="bfp4")
    expected = product(x, w), product(c, w.T), product(x.T, c)
    for got, want in zip(value_and_grads(dot, x, w, c), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)


def test_hbfp_tiles_the_matrix_view_of_a_dot():
    x, w, c = normal(0, 3, 5, 6), normal(1, 6, 2, 5), normal(2, 3, 5, 2, 5)
    recipe = rd.Recipe.hbfp(3, tile=4, rounding=rd.nearest)
    dot = functools.partial(
        rd.dot_general, dimension_numbers=(((2,), (0,)), ((), ())), recipe=recipe
    )
    qx, qw, qc = (oracle.bfp(a.reshape(n, -1), 3, (4, 4)) for a, n in [(x, 15), (w, 6), (c, 15)])
    for got, want in zip(
        value_and_grads(dot, x, w, c), (qx @ qw, qc @ qw.T, qx.T @ qc), strict=True
    ):
        np.testing.assert_allclose(got.reshape(want.shape), want, rtol=1e-6)


@pytest.mark.parametrize(
    ("recipe", "forward", "input_grad", "weight_grad"),
    [
        (rd.Recipe.hbfp(3, 4, rd.nearest), "tiles", "tiles", "tiles"),
        (rd.Recipe.uniform(rd.BFP(3, 4)), "channels", "channels", "positions"),
    ],
)
@pytest.mark.unoptimized
def test_convolution_blocks(recipe, forward, input_grad, weight_grad):
    x, w, c = normal(0, 2, 5, 5, 8), normal(1, 3, 3, 8, 6), normal(2, 2, 5, 5, 6)
    blocks = {"tiles": (4, 4), "channels": (1, 4), "positions": (4, 1)}

    def q(a, kind):
        return oracle.bfp(a.reshape(-1, a.shape[-1]), 3, blocks[kind]).reshape(a.shape)

    layout = dict(window_strides=(1, 1), padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    plain = functools.partial(lax.conv_general_dilated, **layout)
    forward_w = q(w, "tiles" if forward == "tiles" else "positions")  # Along the input channels.
    expected = (
        plain(q(x, forward), forward_w),
        value_and_grads(plain, x, q(w, input_grad), q(c, input_grad))[1],
        value_and_grads(plain, q(x, weight_grad), w, q(c, weight_grad))[2],
    )
    conv = functools.partial(rd.conv_general_dilated, **layout, recipe=recipe)
    for got, want in zip(value_and_grads(conv, x, w, c), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.unoptimized
@settings(max_examples=12)
@given(st.data(), st.sampled_from(LOSSLESS), st.sampled_from(["lhs", "rhs"]))
def test_any_dimension_numbers(data, recipe, weight):
    batch, contracted, left, right = (
        list(names[: data.draw(st.integers(0, 2))]) for names in ("ab", "cd", "ef", "gh")
    )
    size = dict(zip("abcdefgh", [2, 3, 5, 2, 3, 1, 4, 2], strict=True))
    lhs = data.draw(st.permutations(batch + contracted + left))
    rhs = data.draw(st.permutations(batch + contracted + right))
    numbers = [
        [[side.index(n) for n in names] for side in (lhs, rhs)] for names in (contracted, batch)
    ]
    assert_same_on_whole_numbers(
        lambda x, w: lax.dot_general(x, w, numbers),
        lambda x, w: rd.dot_general(x, w, numbers, recipe=recipe, key=KEY, weight=weight),
        [size[n] for n in lhs],
        [size[n] for n in rhs],
    )


@pytest.mark.parametrize(
    ("w_shape", "options"),
    [
        ((6, 4, 3), dict(window_strides=(2,), padding="SAME", rhs_dilation=(2,))),
        ((6, 2, 3), dict(window_strides=(1,), padding="VALID", feature_group_count=2)),
        ((6, 4, 2), dict(window_strides=(1,), padding=[(2, -1)], lhs_dilation=(2,))),
        ((6, 4, 3), dict(window_strides=(1,), padding="SAME", batch_group_count=2)),
    ],
)
@pytest.mark.unoptimized
def test_any_convolution_geometry(w_shape, options):
    quantized = functools.partial(rd.conv_general_dilated, **options, recipe=LOSSLESS[0], key=KEY)
    plain = functools.partial(lax.conv_general_dilated, **options)
    assert_same_on_whole_numbers(plain, quantized, (2, 4, 9), w_shape)


@pytest.mark.unoptimized
def test_hadamard_leaves_exact_products_alone():
    each = rd.Pass("float32", "float32", hadamard=4)
    recipe = rd.Recipe(each, each, each)
    dot = functools.partial(rd.dot_general, dimension_numbers=MATMUL, recipe=recipe)
    assert_same_on_whole_numbers(jnp.matmul, dot, (5, 6), (6, 7))
    options = dict(window_strides=(1,), padding="SAME")
    conv = functools.partial(rd.conv_general_dilated, **options, recipe=recipe)
    plain = functools.partial(lax.conv_general_dilated, **options)
    assert_same_on_whole_numbers(plain, conv, (3, 5, 7), (6, 5, 3))
    with pytest.raises(ValueError, match="mix the groups"):
        conv(jnp.ones((1, 4, 3)), jnp.ones((2, 2, 1)), feature_group_count=2)


def test_hadamard_spreads_an_outlier():
    x = np.zeros((1, 16), np.float32)
    x[0, 3] = 4.0  # Beyond the format; rotated, it is sixteen entries of size 1.
    spread = rd.Recipe(rd.Pass("fixed4.2", None, hadamard=16), *[rd.Pass(None, None)] * 2)
    assert rd.dot_general(x, jnp.ones((16, 1)), MATMUL, recipe=spread) == 4
    assert rd.dot_general(x, jnp.ones((16, 1)), MATMUL, recipe="fixed4.2") == 1.75


PLAIN_PRESETS = [
    name
    for name, preset in PRESETS.items()
    if all(quantizer.is_plain for quantizer in preset().quantizers) and name != "bitnet"
]


@pytest.mark.parametrize("name", PLAIN_PRESETS)
@pytest.mark.unoptimized
def test_presets_approximate_all_three_products(name):
    x, w, c = normal(0, 32, 64), normal(1, 64, 16), 0.1 * normal(2, 32, 16)
    dot = functools.partial(rd.dot_general, dimension_numbers=MATMUL, recipe=name, key=KEY)
    results = zip(value_and_grads(dot, x, w, c), (x @ w, c @ w.T, x.T @ c), strict=True)
    errors = [np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in results]
    bits = min(quantizer.format.bits for quantizer in parse_recipe(name).quantizers)
    assert max(errors) < {4: 0.45, 6: 0.12, 8: 0.08, 16: 1e-3}[bits]
    assert min(errors[:2] if name == "weights-only" else errors) > 2.0**-bits / 4


@pytest.mark.parametrize(("recipe", "operand"), [(rd.Recipe.hbfp(7), "bf16"), ("int8-g2", "f32")])
@pytest.mark.parametrize("product", ["dot_general", "convolution"])
def test_bfloat16_units_are_used_where_they_are_exact(recipe, operand, product):
    def loss(x, w):
        if product == "convolution":
            return (rd.conv_general_dilated(x, w, (1,), "SAME", recipe=recipe, key=KEY) ** 2).sum()
        return (rd.dot_general(x[0], w[0], MATMUL, recipe=recipe, key=KEY) ** 2).sum()

    traced = jax.jit(jax.grad(loss, (0, 1))).trace(*[jnp.ones((4, 4, 4))] * 2)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    lines = [line for line in text.splitlines() if f"stablehlo.{product}" in line]
    assert len(lines) == 3
    assert all(f"x{operand}>) -> " in line and line.endswith("xf32>") for line in lines)
    assert operand == "bf16" or all("HIGHEST" in line for line in lines)


@pytest.fixture
def cpu_with_bfloat16(monkeypatch):
    """Any CPU can run that path. These tests have shapes of their own, so no trace is reused."""
    monkeypatch.setattr("roundel.ops.product.CPU_HAS_BFLOAT16", True)


@pytest.mark.usefixtures("cpu_with_bfloat16")
@pytest.mark.parametrize(
    "formula", ["mk,kn->nm", "km,nk->mn", "bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd", "bkm,bkn->bnm"]
)
@pytest.mark.parametrize("mapped", [None, 0, -1])
def test_bfloat16_dots_run_on_a_cpu_in_any_layout(formula, mapped):
    def einsum(dot):
        function = functools.partial(jnp.einsum, formula, _dot_general=dot)
        return function if mapped is None else jax.vmap(function, mapped, mapped)

    # Large enough for XLA to keep the dot in bfloat16.
    shapes = [[2 if n in "bh" else 40 for n in side] for side in formula.split("->")[0].split(",")]
    shapes = [{None: s, 0: [2, *s], -1: [*s, 2]}[mapped] for s in shapes]
    quantized = functools.partial(rd.dot_general, recipe="bfp8")
    assert_same_on_whole_numbers(einsum(lax.dot_general), einsum(quantized), *shapes)


@pytest.mark.usefixtures("cpu_with_bfloat16")
def test_bfloat16_convolutions_run_on_a_cpu():
    options = dict(
        window_strides=(2, 1), padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    quantized = functools.partial(rd.conv_general_dilated, **options, recipe="bfp8")
    plain = functools.partial(lax.conv_general_dilated, **options)
    assert_same_on_whole_numbers(plain, quantized, (4, 8, 8, 16), (3, 3, 16, 32))


@pytest.mark.unoptimized
def test_linen_layers_take_the_hooks():
    class Net(nn.Module):
        recipe: rd.Recipe | None

        @nn.compact
        def __call__(self, x):
            def hook(function):
                key = self.make_rng("rounding")
                return self.recipe and functools.partial(function, recipe=self.recipe, key=key)

            x = nn.Conv(4, (3,), conv_general_dilated=hook(rd.conv_general_dilated))(x)
            return nn.DenseGeneral(3, axis=(1, 2), dot_general=hook(rd.dot_general))(x)

    x = normal(0, 2, 5, 3)
    params = jax.jit(Net(None).init)(KEY, x)

    def gradient(recipe):
        def loss(p):
            return (Net(recipe).apply(p, x, rngs={"rounding": KEY}) ** 2).sum()

        return jax.jit(jax.grad(loss))(params)["params"]["Conv_0"]["kernel"]

    exact = gradient(None)
    assert 1e-4 < np.linalg.norm(gradient(rd.Recipe.hbfp()) - exact) / np.linalg.norm(exact) < 0.1


@pytest.mark.unoptimized
def test_nnx_layers_take_the_hooks():
    dot = functools.partial(rd.dot_general, recipe="bfp4")
    layer, x = nnx.Linear(8, 3, dot_general=dot, rngs=nnx.Rngs(0)), normal(0, 2, 8)
    expected = oracle.bfp(x, 3, (1, 8)) @ oracle.bfp(np.asarray(layer.kernel[...]), 3, (8, 1))
    np.testing.assert_allclose(layer(x), expected, rtol=1e-6)
    conv = functools.partial(rd.conv_general_dilated, recipe="bfp4")
    pointwise = nnx.Conv(8, 3, (1,), conv_general_dilated=conv, rngs=nnx.Rngs(0))
    pointwise.kernel[...] = layer.kernel[...][None]
    np.testing.assert_allclose(pointwise(x), expected, rtol=1e-6)


def test_vmap_keys_and_half_precision():
    x, w = normal(0, 4, 8).astype(jnp.bfloat16), normal(1, 8, 4).astype(jnp.bfloat16)

    @jax.jit
    def grad(key):
        return jax.grad(lambda w: rd.dot_general(x, w, MATMUL, recipe="hbfp4", key=key).sum())(w)

    keys = jax.random.split(KEY)
    both = jax.vmap(grad)(keys)
    assert both.dtype == jnp.bfloat16
    np.testing.assert_array_equal(both[1], grad(keys[1]))
    assert (both[0] != both[1]).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rd.dot_general(x, x, MATMUL, recipe=rd.Recipe.hbfp()), "needs a key"),
        (lambda x: rd.dot_general(x.astype(int), x, MATMUL, recipe="fp8"), "astype"),
        (lambda x: rd.dot_general(x, x, MATMUL, recipe=None), "Recipe is needed"),
        (lambda x: rd.dot_general(x, x, MATMUL, recipe="hbpf8"), "mean 'hbfp8'. Nor"),
        (lambda x: rd.dot_general(x, x, MATMUL, recipe="fp8", weight="left"), '"lhs" or "rhs"'),
        (lambda x: rd.Recipe(rd.Pass(None, None)), "quantizes nothing"),
        (lambda x: rd.Recipe(rd.Pass("reuse", "mxfp4")), "no earlier copy"),
        (lambda x: rd.Recipe(rd.Pass("mxfp4", "mxfp4", hadamard=4)), "shares no copies"),
        (lambda x: rd.Recipe(rd.BFP(7)), "Recipe.uniform"),
        (lambda x: rd.Pass(rd.Quantizer("mxfp4", axis=0), None), "chooses each quantizer's axis"),
        (lambda x: rd.Pass("mxfp4", None, hadamard=12), "power of two"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(jnp.ones((2, 2)))


@pytest.mark.unoptimized
def test_a_batch_sharded_over_an_explicit_mesh():
    x, w, c = normal(0, 8, 6), normal(1, 6, 4), normal(2, 8, 4)

    def layer(x, w):
        return rd.dot_general(rd.quantize(x, "bfp6-t8"), w, MATMUL, recipe="bfp4")

    expected = value_and_grads(layer, x, w, c)
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        x, c = jax.device_put((x, c), jax.P("data"))
        results = value_and_grads(layer, x, w, c)
    assert results[0].sharding.spec == jax.P("data", None)
    np.testing.assert_allclose(results[1], expected[1], rtol=1e-6)
    np.testing.assert_allclose(results[2], expected[2], rtol=1e-6)


def test_the_nvfp4_recipe_has_subnormal_block_scales():
    x = normal(0, 5, 32) * np.float32([[1], [2e-5], [8e-6], [1e-8], [0]])
    expected = oracle.nvfp4(x, (1, 16), lowest=0)
    assert (expected[1] != oracle.nvfp4(x, (1, 16))[1]).mean() > 0.5
    np.testing.assert_array_equal(rd.Recipe.nvfp4().forward.left(x), expected)


@pytest.mark.parametrize(
    "name", sorted({*PLAIN_PRESETS} - {"fixed-point", "weights-only", "fp8-block"})
)
def test_narrow_presets_multiply_in_bfloat16(name):
    def loss(x, w, kernel):
        y = rd.conv_general_dilated(x, kernel, (1,), "SAME", recipe=name, key=KEY)
        return rd.dot_general(y, w, (((2,), (0,)), ((), ())), recipe=name, key=KEY).sum()

    shapes = [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((2, 4, 8), (8, 3), (6, 4, 3))]
    with rd.schedule("plain"):
        traced = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).trace(*shapes)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [x for x in lines if "stablehlo.dot_general" in x or "stablehlo.convolution" in x]
    assert len(products) == 6
    assert not any("xf32>" in x.rpartition(" : ")[2].partition("->")[0] for x in products)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.unoptimized
def test_channel_scales_on_the_result_equal_those_on_the_operands(groups):
    def spread(seed, *shape):  # Each row and each channel has a size of its own.
        sizes = np.exp(2 * normal(seed + 9, shape[0], 1, 1) + 2 * normal(seed + 5, shape[1], 1))
        return normal(seed, *shape) * sizes

    def q(x, axis):
        return rd.quantize(x, "int8-channel-asym-f32", axis=axis)

    x, w, c = spread(0, 3, 4, 5), spread(1, 6, 4 // groups, 3), spread(2, 3, 6, 5)
    settings = {"window_strides": (1,), "padding": "SAME", "feature_group_count": groups}
    plain = functools.partial(lax.conv_general_dilated, **settings)
    expected = [
        plain(q(x, (1, 2)), q(w, (1, 2))),
        value_and_grads(plain, x, q(w, (0, 2)), q(c, (1, 2)))[1],
        value_and_grads(plain, q(x, (0, 2)), w, q(c, (0, 2)))[2],
    ]
    ours = functools.partial(rd.conv_general_dilated, **settings, recipe="int8-channel-asym-f32")
    for got, want in zip(value_and_grads(ours, x, w, c), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6 * np.abs(want).max())


@pytest.mark.parametrize(("left", "right"), [(2.0**-64, 2.0**-56), (2.0**118, 2.0**-40)])
def test_scales_leave_float32s_range_only_if_the_result_does(left, right):
    x, w = np.full((1, 256), left, np.float32), np.full((256, 1), right, np.float32)
    y = rd.dot_general(x, w, MATMUL, recipe="fp8")
    np.testing.assert_allclose(y, [[256 * left * right]], rtol=1e-6)


def test_an_empty_batch_has_no_scale_to_take_out():
    assert rd.dot_general(jnp.zeros((0, 8)), normal(0, 8, 4), MATMUL, recipe="int8").shape == (0, 4)


@pytest.mark.unoptimized
def test_second_derivatives_pass_a_weight_of_zeros():
    x, direction = normal(0, 4, 8), normal(1, 8, 3)
    gradient = jax.grad(lambda w: (rd.dot_general(x, w, MATMUL, recipe="int8") ** 2).sum() / 2)
    got = jax.jit(jax.grad(lambda w: (gradient(w) * direction).sum()))(jnp.zeros((8, 3)))
    np.testing.assert_allclose(got, x.T @ x @ direction, atol=0.3)
