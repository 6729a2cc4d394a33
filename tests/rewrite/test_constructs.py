"""Each model takes its product as an argument: plain for the rewrite, hand-quantized to compare."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import roundel as rd
from tests.golden import array, cases
from tests.rewrite.reference import (
    RECIPE,
    assert_close,
    by_hand,
    matmul,
    normal,
    snap,
    value_and_grads,
)

PARAMS = {"a": normal(0, 4, 4), "b": normal(1, 4, 4), "stack": normal(2, 3, 4, 4)}
X = normal(3, 6, 4)
MESH = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))


def plain(dot, p, x):
    return dot(jnp.tanh(dot(x, p["a"])), p["b"])


def jitted(dot, p, x):
    return jax.jit(lambda p, x: jax.jit(dot)(jax.nn.relu(dot(x, p["a"])), p["b"]))(p, x)


def jitted_with_shardings(dot, p, x):
    rows = jax.NamedSharding(MESH, P("data"))
    return jax.jit(dot, in_shardings=(rows, None), out_shardings=rows)(x, p["a"])


def scanned(dot, p, x):
    def step(h, w):
        return jnp.tanh(dot(h, w)), dot(h, p["a"])

    last, each = lax.scan(step, x, p["stack"], reverse=True, unroll=2)
    return last + each[1]


def counted(dot, p, x):
    return lax.fori_loop(0, 3, lambda i, h: jnp.tanh(dot(h, p["stack"][i])), x)


def branched(dot, p, x):
    def either(flag):
        return lax.cond(flag, lambda: dot(x, p["a"]), lambda: jnp.sin(dot(x, p["b"])))

    return either(x[0, 0] > 0) + 2 * either(x[0, 0] < 0)


def rematerialised(dot, p, x):
    policy = jax.checkpoint_policies.dots_saveable
    return jax.checkpoint(functools.partial(plain, dot), policy=policy)(p, x)


def mapped(dot, p, x):
    return jax.vmap(lambda w: jax.vmap(lambda row: dot(row, w))(x))(p["stack"])


def sharded(dot, p, x, check_vma=True):
    def shard(w, x):
        return jax.nn.relu(dot(x, lax.pcast(w, "data", to="varying")))

    specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
    return jax.shard_map(shard, mesh=MESH, check_vma=check_vma, **specs)(p["a"], x)


def nested(dot, p, x):
    @jax.checkpoint
    def step(h, w):
        return lax.cond(h.sum() > -99, jax.jit(dot), lambda h, w: h, h, w), None

    return lax.scan(step, x, p["stack"])[0]


CONSTRUCTS = [plain, jitted, jitted_with_shardings, scanned, counted, branched, rematerialised]
CONSTRUCTS += [mapped, sharded, functools.partial(sharded, check_vma=False), nested]


@pytest.mark.parametrize("model", CONSTRUCTS)
def test_values_and_gradients_equal_the_hand_quantized_model(model):
    original = functools.partial(model, jnp.matmul)
    got = value_and_grads(rd.quantize_matmuls(original, RECIPE), PARAMS, X)
    assert_close(got, value_and_grads(functools.partial(model, matmul), PARAMS, X))


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.vmap(f, (None, 0))])
def test_while_loops_with_products_in_the_body_and_the_test(wrap):
    def model(dot, p, x):
        def goes_on(state):
            return (state[0] < 4) & (jnp.abs(dot(state[1], p["b"])).max() < 9)

        return lax.while_loop(goes_on, lambda s: (s[0] + 1, dot(s[1], p["a"])), (0, x))

    got = jax.jit(rd.quantize_matmuls(wrap(functools.partial(model, jnp.matmul)), RECIPE))
    want = jax.jit(wrap(functools.partial(model, matmul)))(PARAMS, X)
    assert_close(got(PARAMS, X), want)
    assert np.max(want[0]) > 0


def doubled_vjp(x, w):
    @jax.custom_vjp
    def f(x, w):
        return x @ w

    f.defvjp(lambda x, w: (f(x, w), (x, w)), lambda r, c: (2 * (c @ r[1].T), 2 * (r[0].T @ c)))
    return f(x, w)


def doubled_jvp(x, w):
    @jax.custom_jvp
    def f(x, w):
        return x @ w

    f.defjvp(lambda p, t: (f(*p), (2 * t[0]) @ p[1] + p[0] @ (2 * t[1])))
    return f(x, w)


@pytest.mark.parametrize("dot", [doubled_vjp, doubled_jvp])
@pytest.mark.parametrize("model", [plain, scanned, sharded])
def test_custom_rules_are_kept_and_their_products_follow_the_backward_passes(dot, model):
    doubled = jax.custom_vjp(lambda x: x)
    doubled.defvjp(lambda x: (x, None), lambda _, c: (2 * c,))
    reference = functools.partial(model, lambda x, w: matmul(doubled(x), doubled(w)))
    quantized = rd.quantize_matmuls(functools.partial(model, dot), RECIPE)
    want = value_and_grads(reference, PARAMS, X)
    assert_close(value_and_grads(quantized, PARAMS, X), want)
    assert_close(jax.jit(quantized)(PARAMS, X), want[0])


def test_a_custom_rule_with_closures_integers_and_unused_results():
    def model(p, x, scale):
        @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
        def f(sign, x, w, shift):
            return sign * (x @ w) * scale + shift, x.argmax(), x

        def backward(sign, saved, c):
            return None, saved.T @ c[0], None

        f.defvjp(lambda sign, x, w, shift: (f(sign, x, w, shift), x), backward)
        return f(-1, x, p["a"], jnp.int32(3))[0]

    y, (grads,) = value_and_grads(lambda p: rd.quantize_matmuls(model, RECIPE)(p, X, 2.0), PARAMS)
    assert_close(y, 3 - 2 * matmul(X, PARAMS["a"]))
    assert_close(grads["a"], snap(X, "x_dw").T @ snap(normal(99, 6, 4), "c_dw"))


only_in_vjp = jax.custom_vjp(lambda x, w: x)
only_in_vjp.defvjp(lambda x, w: (x, w), lambda w, c: (c @ w, None))
only_in_jvp = jax.custom_jvp(lambda x, w: x)
only_in_jvp.defjvp(lambda p, t: (only_in_jvp(*p), t[0] @ p[1].T))


@pytest.mark.parametrize("project", [only_in_vjp, only_in_jvp])
def test_a_product_that_only_a_rule_holds_is_quantized_and_listed(project):
    model = jax.jit(lambda p, x: project(x, p["a"]))
    _, (_, dx) = value_and_grads(rd.quantize_matmuls(model, {"a": RECIPE}), PARAMS, X)
    assert_close(dx, matmul(normal(99, 6, 4), PARAMS["a"]))
    (row,) = rd.report_matmuls(model, RECIPE)(PARAMS, jax.ShapeDtypeStruct(X.shape, X.dtype)).rows
    assert (row.path, row.quantized) == ("a", True)


def test_a_rule_that_raises_does_not_stop_the_forward_pass():
    forward_only = jax.custom_jvp(lambda x: x)
    forward_only.defjvp(lambda p, t: 1 / 0)
    quantized = rd.quantize_matmuls(lambda p, x: forward_only(x) @ p["a"], RECIPE)
    assert_close(jax.jit(quantized)(PARAMS, X), matmul(X, PARAMS["a"]))


@pytest.mark.parametrize("model", [plain, scanned, rematerialised, jitted])
def test_a_function_that_calls_grad_itself(model):
    def gradients(dot, p, x):
        return jax.grad(lambda p, x: jnp.sin(model(dot, p, x)).sum(), (0, 1))(p, x)

    quantized = rd.quantize_matmuls(functools.partial(gradients, jnp.matmul), RECIPE)
    want = jax.jit(functools.partial(gradients, matmul))(PARAMS, X)
    assert_close(jax.jit(quantized)(PARAMS, X), want)


@pytest.mark.parametrize("recipe", ["weights:int3-g2", "fp8", rd.Recipe.hbfp(3, 2, rd.nearest)])
def test_grad_inside_equals_grad_outside_with_rules_and_reused_copies(recipe):
    def loss(p, x):
        for name in "ab":
            x = jnp.tanh(x @ p[name])
        return x.sum()

    rules = {"a": recipe, "b": None}
    inside = jax.jit(rd.quantize_matmuls(jax.grad(loss, (0, 1)), rules))(PARAMS, X)
    assert_close(inside, jax.jit(jax.grad(rd.quantize_matmuls(loss, rules), (0, 1)))(PARAMS, X))


def test_grad_inside_tells_the_two_gradients_of_a_product_without_weights_apart():
    def gradient(dot, p, x):
        return jax.grad(lambda x: jnp.sin(dot(jnp.tanh(x), jnp.cos(x))).sum())(x)

    quantized = jax.jit(rd.quantize_matmuls(functools.partial(gradient, jnp.matmul), RECIPE))
    assert_close(quantized(PARAMS, X[:4]), jax.jit(functools.partial(gradient, matmul))({}, X[:4]))


def test_weights_keep_their_rules_through_training_steps():
    def train(first, p, x):
        def step(p, _):
            grads = jax.grad(lambda p: jnp.sin(jnp.tanh(first(x, p["a"])) @ p["b"]).sum())(p)
            return jax.tree.map(lambda w, g: w - 0.1 * g, p, grads), None

        return lax.scan(step, p, length=2)[0]

    quantized = rd.quantize_matmuls(functools.partial(train, jnp.matmul), {"a": RECIPE, "b": None})
    assert_close(
        jax.jit(quantized)(PARAMS, X), jax.jit(functools.partial(train, matmul))(PARAMS, X)
    )


def test_a_gradient_penalty_can_be_trained():
    def penalty(p, x):
        return jnp.square(jax.grad(lambda x: plain(jnp.matmul, p, x).sum())(x)).sum()

    exact = jax.jit(jax.grad(penalty))(PARAMS, X)["a"]
    got = jax.jit(jax.grad(rd.quantize_matmuls(penalty, "fixed24.12")))(PARAMS, X)["a"]
    assert 0 < np.linalg.norm(got - exact) < 1e-2 * np.linalg.norm(exact)


@pytest.mark.parametrize("inner_grad", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions(groups, inner_grad):
    def conv(x, w):
        layout = ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(x, w, (2,), "SAME", None, (2,), layout, groups)

    def wrap(f):
        return (lambda w, x: value_and_grads(f, w, x)) if inner_grad else f

    w, x = normal(0, 3, 4 // groups, 6), normal(1, 2, 7, 4)
    quantized = rd.quantize_matmuls(wrap(lambda w, x: conv(x, w)), RECIPE)
    got = jax.jit(quantized)(w, x) if inner_grad else value_and_grads(quantized, w, x)
    assert_close(got, value_and_grads(lambda w, x: by_hand(conv)(x, w), w, x))


@pytest.mark.parametrize("spec", ["oi,bi->bo", "ih,bh->ib", "bi,bi->b"])
def test_an_einsum_with_the_weight_on_the_left(spec):
    def product(x, w):
        return jnp.einsum(spec, w, x)

    got = value_and_grads(rd.quantize_matmuls(lambda w, x: product(x, w), RECIPE), X, 2 * X)
    assert_close(got, value_and_grads(lambda w, x: by_hand(product)(x, w), X, 2 * X))


@pytest.mark.parametrize("case", cases("hbfp", "layer/"))
def test_layers_equal_the_emulator(case):
    def layer(w, x):
        return x @ w.T if x.ndim == 2 else lax.conv(x, w, (1, 1), "SAME")

    quantized = rd.quantize_matmuls(layer, rd.Recipe.shared(rd.HBFP(**case["settings"])))
    w, x, cotangent = (array(case["inputs"][name]) for name in ("w", "x", "cotangent"))
    y, pull = jax.vjp(quantized, w, x)
    for got, name in zip((y, *pull(cotangent)), ("y", "dw", "dx"), strict=True):
        np.testing.assert_allclose(got, array(case["expected"][name]), rtol=1e-6)


@pytest.mark.parametrize("quantized_first", [False, True])
def test_the_original_is_untouched_whichever_is_traced_first(quantized_first):
    original = jax.jit(lambda p, x: x @ p["a"])
    calls = [(original, X @ PARAMS["a"])]
    calls += [(rd.quantize_matmuls(original, RECIPE), matmul(X, PARAMS["a"]))]
    for fn, want in 2 * (calls[::-1] if quantized_first else calls):
        assert_close(fn(PARAMS, X), want)


def test_transformations_around_the_result():
    def around(fn):
        inner = jax.vmap(jax.checkpoint(fn), (None, 0))
        return lambda p, x: lax.scan(lambda h, _: (inner(p, h), None), x, length=2)[0]

    quantized = rd.quantize_matmuls(functools.partial(plain, jnp.matmul), RECIPE)
    want = value_and_grads(around(functools.partial(plain, matmul)), PARAMS, X[:, None])
    assert_close(value_and_grads(around(quantized), PARAMS, X[:, None]), want)
