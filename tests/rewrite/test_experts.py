"""Experts, ragged or in an einsum, against a Python loop of plain quantized dots."""

import functools
import itertools
from contextlib import nullcontext

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax

import roundel as rd
from roundel.ops.ragged import windows
from tests.rewrite.reference import RECIPE, assert_close, normal, value_and_grads

# A tensor's scale, tiles, runs along the tokens and a rotation of them: all that could cross.
TENSOR, TILES, RUNS = rd.Scaled("fp4_e2m1"), rd.BFP(3, (2, 2)), rd.BFP(3, 4)
CROSSING = rd.Recipe(rd.Pass(TENSOR, TENSOR), rd.Pass(TILES, TILES), rd.Pass(RUNS, RUNS, 4))
SIZES = np.array([1, 1e-3, 30], "f")
W, X = normal(0, 3, 4, 6) * SIZES[:, None, None], normal(1, 3, 5, 4) * SIZES[:, None, None]


def dot(x, w, recipe=CROSSING):
    return rd.dot_general(x, w, (((x.ndim - 1,), (0,)), ((), ())), recipe=recipe)


def looped(w, x, sizes, recipe=CROSSING):
    bounds = itertools.pairwise([0, *np.cumsum(sizes)])
    parts = [dot(x[a:b], w[e], recipe) for e, (a, b) in enumerate(bounds) if b > a]
    return jnp.concatenate([*parts, jnp.zeros((len(x) - sum(sizes), w.shape[2]))])


def ragged(w, x, sizes):
    return lax.ragged_dot(x, w, sizes)


def assert_alike(got, want):
    """Row by row, since the experts differ in size by far more than the tolerance."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        size = np.abs(b).max(-1, keepdims=True) + 1e-30
        np.testing.assert_allclose(a / size, b / size, atol=1e-5, strict=True)


def test_a_ragged_dot_equals_a_loop_over_its_experts():
    # One expert in each window, one with no tokens, and rows that belong to none.
    sizes, x = np.array([5, 0, 60]), normal(1, 72, 4) * np.repeat([1e-3, 1], [5, 67])[:, None]
    x, quantized = x.astype("f"), rd.quantize_matmuls(ragged, CROSSING)
    assert windows(72, 3) == [32, 72]
    assert_alike(
        value_and_grads(quantized, W, x, sizes=sizes), value_and_grads(looped, W, x, sizes=sizes)
    )


@functools.cache
def compiled():
    return jax.jit(rd.quantize_matmuls(ragged, rd.Recipe(rd.Pass(rd.BFP(3, None), None))))


@hypothesis.given(st.lists(st.integers(0, 72), min_size=3, max_size=3))
def test_one_program_serves_any_group_sizes(ends):
    x, ends = normal(1, 72, 4) * 2 ** np.arange(72, dtype="f")[:, None], sorted(ends)
    want = np.zeros((72, 6), "f")
    for w, (a, b) in zip(W, itertools.pairwise([0, *ends]), strict=True):
        if b > a:
            step = 2 ** (np.floor(np.log2(np.abs(x[a:b]).max())) - 2)
            want[a:b] = np.round(x[a:b] / step).clip(-7, 7) * step @ w
    assert_alike(compiled()(W, x, np.diff([0, *ends])), want)


def general(numbers, ragged, group):
    numbers = lax.RaggedDotDimensionNumbers(numbers, [ragged], group)
    product = lambda rhs, lhs, sizes: lax.ragged_dot_general(lhs, rhs, sizes, numbers)  # noqa: E731
    return jax.jit(rd.quantize_matmuls(product, CROSSING))


def test_a_ragged_contracted_axis_gives_each_group_a_matrix():
    x, y = X.reshape(15, 4), normal(2, 15, 6)
    got = general((((0,), (0,)), ((), ())), 0, [])(y, x, np.array([5, 5, 5]))
    assert_alike(got, jax.vmap(dot)(X.mT, y.reshape(3, 5, 6)))


def test_axes_in_any_order_and_a_row_of_sizes_for_each_batch():
    x, sizes = X[:2], np.array([[2, 0, 3], [0, 5, 0]])
    w = np.stack([W, W[::-1]])
    got = general((((0,), (2,)), ((1,), (0,))), 2, [3])(
        w.transpose(0, 3, 2, 1), x.transpose(2, 0, 1), sizes
    )
    assert_alike(got, jax.jit(lambda: jnp.stack(list(map(looped, w, x, sizes))))())


EINSUMS = {
    "ecd,edf->ecf": (X, lambda w, x: jnp.stack([dot(x[e], w[e]) for e in range(3)])),
    "td,edf->tef": (X[0], lambda w, x: jnp.stack([dot(x, w[e]) for e in range(3)], 1)),
}


@pytest.mark.parametrize("formula", EINSUMS)
def test_experts_in_an_einsum_equal_a_loop(formula):
    x, loop = EINSUMS[formula]
    quantized = rd.quantize_matmuls(lambda w, x: jnp.einsum(formula, x, w), CROSSING)
    assert_alike(value_and_grads(quantized, W, x), value_and_grads(loop, W, x))


def dense_mixture(p, x):
    return jnp.einsum("tef,efd->td", jnp.einsum("td,edf->tef", x, p["up"]) + p["bias"], p["down"])


MIXTURE = {"up": W, "down": W.mT, "bias": np.zeros((3, 6), "f")}


def test_a_sum_over_experts_keeps_their_scales_apart():
    def loop(p, x):
        return sum(dot(dot(x, p["up"][e]), p["down"][e]) for e in range(3))

    got = jax.jit(rd.quantize_matmuls(dense_mixture, CROSSING))(MIXTURE, X[0])
    assert_alike(got, jax.jit(loop)(MIXTURE, X[0]))


def test_heads_are_not_experts():
    def projections(p, x):
        return jnp.einsum("thk,hkd->td", jnp.einsum("td,dhk->thk", x, p["q"]), p["out"])

    params = {"q": normal(0, 4, 2, 3), "out": normal(1, 2, 3, 4)}
    assert rd.stacked_axes(projections, params, X[0]) == {"q": (), "out": ()}
    assert rd.stacked_axes(dense_mixture, MIXTURE, X[0]) == dict.fromkeys(MIXTURE, (0,))


def test_a_function_that_takes_its_own_gradient_has_the_same_experts():
    def loss(w, x):
        y = lax.ragged_dot(x.reshape(15, 4), w, np.array([5, 5, 5]))
        return jnp.sum((y.reshape(3, 5, 6) + x @ w) * normal(3, 3, 5, 6))

    inside = rd.quantize_matmuls(jax.grad(loss, (0, 1)), CROSSING)
    outside = jax.grad(rd.quantize_matmuls(loss, CROSSING), (0, 1))
    assert_alike(jax.jit(inside)(W, X), jax.jit(outside)(W, X))


def test_each_expert_has_its_own_noise():
    recipe = rd.Recipe.weights_only("fixed8.0", rd.stochastic)
    quantized = jax.jit(rd.quantize_matmuls(ragged, recipe))
    w, sizes = np.full((2, 1, 256), 0.5, "f"), np.array([1, 1])
    first, second = quantized(w, np.ones((2, 1), "f"), sizes, rounding_key=jax.random.key(0))
    assert 0.35 < np.mean(first != second) < 0.65


def test_each_expert_has_its_own_state_which_rests_while_it_has_no_tokens():
    args = X.reshape(15, 4), np.array([5, 0, 10])
    state = rd.init_quantizers(ragged, "fp8-delayed")(W, *args)
    quantized = rd.quantize_matmuls(ragged, "fp8-delayed")
    step = jax.grad(lambda state: quantized(W, *args, quantizer_state=state).sum())
    memories = jax.jit(lambda state: state.update(step(state)))(state).sites["params"]
    (input,) = (memory for name, memory in memories.items() if name.startswith("input:"))
    np.testing.assert_array_equal(input.scale, [abs(X[0]).max(), 0, abs(X[1:]).max()])


def test_statistics_count_tokens_and_not_padding():
    x = np.resize(np.array([0.1, 0.5, 1, 9], "f"), (72, 4))
    step = rd.watch_matmuls(lambda *args: ragged(*args).sum(), "fixed4.2")
    *_, statistics = jax.jit(step)(W, x, np.array([5, 0, 60]))
    for array in ("input", "weight_grad/input"):
        found = statistics["params", array]
        assert (found.amax, found.saturated, found.flushed) == pytest.approx((9, 0.25, 0.25))
    assert statistics["params", "input_grad/cotangent"].amax == 1


def test_a_ragged_dot_works_in_shard_map_and_on_explicit_axes():
    x, sizes = X[:2].reshape(10, 4), np.array([2, 0, 3])
    want = value_and_grads(
        lambda w, x: jnp.vstack([looped(w, h, sizes, RECIPE) for h in (x[:5], x[5:])]), W, x
    )
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        specs = (jax.P(), jax.P("data"))
        sharded = jax.shard_map(
            lambda w, x: ragged(w, x, sizes), in_specs=specs, out_specs=specs[1]
        )
        got = value_and_grads(rd.quantize_matmuls(sharded, RECIPE), *jax.device_put((W, x), specs))
        stack = jax.device_put(W[:2], jax.P("data")), jax.device_put(X[:2], jax.P("data"))
        result = jax.jit(rd.quantize_matmuls(lambda w, x: x @ w, CROSSING))(*stack)
    assert_close(got, want)
    assert result.sharding.spec[0] == "data"
    assert_alike(result, jax.vmap(dot)(X[:2], W[:2]))


def test_stacked_says_where_the_experts_are():
    def down(p, x):
        return jnp.einsum("ecd,edf->cf", x, p["w"])

    got = jax.jit(rd.quantize_matmuls(down, CROSSING, stacked={"w": 0}))({"w": W}, X)
    assert_alike(got, jax.vmap(dot)(X, W).sum(0))
    shared = jax.jit(rd.quantize_matmuls(lambda w, x: x @ w, CROSSING, stacked={}))(W, X)
    assert_alike(shared, rd.dot_general(X, W, (((2,), (1,)), ((0,), (0,))), recipe=CROSSING))
    merged = rd.quantize_matmuls(lambda w, x: x @ w.reshape(12, 6), "fp8", stacked={"*": 0})
    with pytest.raises(ValueError, match="merges the stacked axes"):
        merged(W, np.ones(12, "f"))


def test_what_a_ragged_dot_cannot_do_is_refused():
    sizes = np.array([1, 1, 3])
    with pytest.raises(ValueError, match="padded with zeros"):
        jax.jit(rd.quantize_matmuls(ragged, rd.Recipe.uniform(rd.Codebook([-1, 1]))))(
            W, X[0], sizes
        )
    with pytest.raises(ValueError, match="cannot be rotated"):
        rd.learn_rotation(
            lambda w, x: ragged(w, x[0], sizes)[None],
            W,
            X,
            X @ W,
            "int8",
            key=jax.random.key(0),
            batch_size=1,
        )


def test_the_report_measures_a_ragged_dot_in_a_scan():
    def model(stack, x):
        def layer(x, w):
            return ragged(w, x, jnp.bincount((x[:, 0] > 0).astype(int), length=3)), None

        return lax.scan(layer, x, stack)[0]

    (row,) = rd.report_matmuls(model, "fixed16.3")(normal(0, 2, 3, 4, 4), X[0]).rows
    assert row.flops == 2 * 2 * 5 * 4 * 4
    # Steps of 1/8 leave an error of 1/8 / √12 on weights of size 1: 28.9 dB.
    assert row.statistics["input_grad/weight"].snr_db == pytest.approx(28.9, abs=1.5)


def by_mean(x, *, key, axis):
    return jnp.sign(x) * jnp.abs(x).mean(axis, keepdims=True)


def dithered_in_eights(x, *, key, axis):
    return jnp.floor(x.reshape(-1, 8) + jax.random.uniform(key, (x.size // 8, 8))).reshape(x.shape)


@pytest.mark.parametrize(
    ("forward", "weight_grad", "is_refused"),
    [
        (rd.Pass("ternary", None), None, True),
        (rd.Pass(by_mean, "ternary"), by_mean, True),
        (rd.Pass(by_mean, "ternary"), dithered_in_eights, False),
    ],
)
def test_a_mean_over_a_ragged_dot_s_tokens_is_refused(forward, weight_grad, is_refused):
    recipe = rd.Recipe(forward, weight_grad=rd.Pass(weight_grad, "reuse"))
    quantized = rd.quantize_matmuls(lambda w, x: ragged(w, x, np.array([1, 1, 6])), recipe)

    def sharded(w, x):
        keyed = functools.partial(quantized, rounding_key=jax.random.key(0))
        return jax.shard_map(keyed, in_specs=jax.P(), out_specs=jax.P())(w, x)

    refusal = pytest.raises(ValueError, match="as in a mean over them")
    with jax.set_mesh(jax.make_mesh((2,), ("data",))), refusal if is_refused else nullcontext():
        assert jax.eval_shape(sharded, W, normal(0, 8, 4)).shape == (8, 6)


def test_shards_that_route_differently_agree_on_each_expert_s_amax():
    specs = jax.P(), jax.P("data"), jax.P("data")

    def loss(*args):
        return jax.shard_map(ragged, in_specs=specs, out_specs=specs[1])(*args).sum()

    x, sizes = np.float32([1, 2, 3, 40, 50, 60]).repeat(4).reshape(6, 4), np.r_[1, 1, 1, 2, 1, 0]
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        args = jax.device_put((W, x, sizes), specs)
        state = rd.init_quantizers(loss, "fp8-delayed")(*args)
        quantized = rd.quantize_matmuls(loss, "fp8-delayed")
        step = jax.grad(lambda state, args: quantized(*args, quantizer_state=state))
        state = jax.jit(lambda state, args: state.update(step(state, args)))(state, args)
    np.testing.assert_array_equal(state.sites["params"]["input:amax1024"].scale, [50, 60, 3])


@pytest.mark.parametrize("chosen", [np.array([2, 0, 0, 1, 1]), np.array(1)])
def test_matrices_that_data_picks_are_stacked_and_cannot_learn_steps(chosen):
    def picking(p, x, chosen):
        return x[:, None] @ (2 * p["w"][chosen])

    assert rd.stacked_axes(picking, {"w": W}, X[0], chosen) == {"w": (0,)}
    with pytest.raises(ValueError, match="the data picks its matrices"):
        rd.init_quantizers(picking, "lsq4")({"w": W}, X[0], chosen)


@pytest.mark.parametrize("stacked", [None, {"*": 0}])
def test_a_matrix_that_is_repeated_for_the_batch_is_one_weight(stacked):
    def repeated(stack, x):
        return lax.map(lambda w: x @ jnp.broadcast_to(w, (3, 4, 6)), stack)

    recipe = rd.Recipe(CROSSING.forward)
    got = jax.jit(rd.quantize_matmuls(repeated, recipe, stacked=stacked))(W[:2], X)
    assert_alike(got, jax.jit(lambda: jnp.stack([dot(X, w, recipe) for w in W[:2]]))())
    with pytest.raises(ValueError, match="repeated for each batch entry"):
        rd.init_quantizers(repeated, "lsq4")(W, X)


def test_stacked_kernels_of_one_convolution_are_refused():
    def convolve(w, x):
        return lax.conv(x, w, (1,), "SAME")

    def shape_under(fn):
        quantized = rd.quantize_matmuls(fn, "fp8", stacked={"*": 0})
        return jax.eval_shape(quantized, normal(0, 2, 3, 5, 2), X).shape

    assert shape_under(lambda w, x: lax.map(lambda one: convolve(one, x), w)) == (2, 3, 3, 4)
    with pytest.raises(ValueError, match="One convolution takes all"):
        shape_under(jax.vmap(convolve, (0, None)))
