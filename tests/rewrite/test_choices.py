"""Rules, arguments of every kind, stored weights, and what cannot be quantized."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import roundel as rd
from roundel.ops.names import PRESETS
from tests.rewrite.reference import RECIPE, assert_close, matmul, normal, snap, value_and_grads

PARAMS, X = {"a": normal(0, 4, 4), "b": normal(1, 4, 4)}, normal(2, 4, 4)


def attends(p, x, first=jnp.matmul, middle=jnp.matmul, last=jnp.matmul):
    return last(middle(first(x, p["a"]), x.T), p["b"])


def layer(p, x):
    return x @ p["a"]


def labels(fn, rules, params, *args):
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args]
    return [(row.path, row.recipe) for row in rd.report_matmuls(fn, rules)(params, *shapes).rows]


@pytest.mark.parametrize(
    ("rules", "quantized"),
    [
        ([("activations", None), ("*", RECIPE)], ["first", "last"]),
        ({"activations": RECIPE, "*": None}, ["middle"]),
        (rd.Rules([("a", None), ("*", RECIPE)]), ["middle", "last"]),
    ],
)
def test_rules_choose_by_path(rules, quantized):
    want = value_and_grads(attends, PARAMS, X, **dict.fromkeys(quantized, matmul))
    assert_close(value_and_grads(rd.quantize_matmuls(attends, rules), PARAMS, X), want)


def test_every_preset_is_taken_by_name():
    for name, preset in PRESETS.items():
        assert labels(layer, name, PARAMS, X) == [("a", str(preset()))]


def test_weights_only_leaves_attention_and_cotangents_in_float():
    def rounded(x, w):
        return x @ (w + lax.stop_gradient(snap(w, "w") - w))

    quantized = rd.quantize_matmuls(attends, "weights:fixed16.3")
    want = value_and_grads(attends, PARAMS, X, first=rounded, last=rounded)
    assert_close(value_and_grads(quantized, PARAMS, X), want)


def test_a_tied_table_is_quantized_in_the_product_and_not_in_the_lookup():
    def model(table, dot=jnp.matmul):
        return dot(table[np.array([2, 0, 2])], table.T)

    want = value_and_grads(model, X, dot=matmul)
    assert_close(value_and_grads(rd.quantize_matmuls(model, RECIPE), X), want)


def test_arguments_and_results_that_are_not_arrays_pass_as_they_are():
    marker = object()

    def model(p, x, name, depth, *, activation, extra=None, params=None):
        """Its docstring stays."""
        for _ in range(depth * p["depth"]):
            x = activation(x @ p[name])
        return {"y": x, "name": name, "extra": extra, "params": params}

    quantized = rd.quantize_matmuls(model, RECIPE)
    got = quantized({**PARAMS, "depth": 1}, X, "b", 1, activation=abs, extra=marker, params=2)
    assert_close(got.pop("y"), abs(matmul(X, PARAMS["b"])))
    assert got == {"name": "b", "extra": marker, "params": 2}
    assert quantized.__doc__ == model.__doc__


@pytest.mark.parametrize("variadic", [False, True])
def test_the_signature_serves_jit(variadic):
    def fixed(p, x, name):
        return x @ p[name]

    model = (lambda p, x, name, *rest: fixed(p, x, name)) if variadic else fixed
    quantized = jax.jit(rd.quantize_matmuls(model, RECIPE), static_argnames="name")
    want = matmul(X, PARAMS["b"])
    assert_close(quantized(PARAMS, X, "b", rounding_key=jax.random.key(0)), want)
    assert_close(quantized(p=PARAMS, x=X, name="b"), want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "int8"])
def test_narrow_operands_keep_the_dtype_of_the_result(dtype):
    def model(w, x):
        return lax.dot(x, w, preferred_element_type=jnp.float16)

    w, x = PARAMS["a"].astype("float16" if dtype == "int8" else dtype), X.astype(dtype)
    want = matmul(x.astype("f"), w.astype("f")).astype(jnp.float16)
    assert_close(jax.jit(rd.quantize_matmuls(model, RECIPE))(w, x), want)


def test_explicit_shardings_are_kept():
    def model(w, x):
        return jnp.einsum("bi,io->bo", x, w, out_sharding=jax.P(None, "data"))

    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        w, x = jax.device_put(PARAMS["a"], jax.P()), jax.device_put(X, jax.P("data"))
        got = value_and_grads(rd.quantize_matmuls(model, RECIPE), w, x)
    assert got[0].sharding.spec == jax.P(None, "data")
    assert_close(got, value_and_grads(lambda w, x: matmul(x, w), PARAMS["a"], X))


def test_stored_weights_are_used_as_their_codes_say():
    params = {"a": rd.encode(PARAMS["a"], "int4-g4", axis=0), "b": PARAMS["b"]}
    weight, cotangent = rd.decode(params["a"]), normal(99, 4, 4)
    y, (dx,) = value_and_grads(lambda x: rd.quantize_matmuls(layer, RECIPE)(params, x), X)
    assert_close((y, dx), (snap(X, "x") @ weight, snap(cotangent, "c_dx") @ weight.T))
    for rules in (None, "weights:mxfp4"):
        assert_close(jax.jit(rd.quantize_matmuls(layer, rules))(params, X), X @ weight)
    assert labels(attends, "int8", params, X)[::2] == [
        ("a", "int8, codes in int4-g4"),
        ("b", "int8"),
    ]


def test_a_stack_of_stored_weights_can_be_scanned():
    def model(stack, x):
        return lax.scan(lambda x, w: (x @ w, None), x, stack)[0]

    stack = jax.vmap(lambda w: rd.encode(w, "fixed16.3"))(np.stack([PARAMS["a"], PARAMS["b"]]))
    want = matmul(matmul(X, PARAMS["a"]), PARAMS["b"])
    assert_close(jax.jit(rd.quantize_matmuls(model, RECIPE))(stack, X), want)


def test_integer_products_stay_exact_and_are_listed():
    params, x = {"a": np.full((4, 4), 1001, np.int32)}, np.full((4, 4), 999, np.int32)
    assert_close(rd.quantize_matmuls(layer, "mxfp4")(params, x), x @ params["a"])
    assert labels(layer, "mxfp4", params, x) == [("a", "exact: integers")]


def test_products_with_a_recipe_of_their_own_keep_it():
    inner = rd.quantize_matmuls(layer, RECIPE)
    got = value_and_grads(rd.quantize_matmuls(inner, "mxfp4"), PARAMS, X)
    assert_close(got, value_and_grads(lambda p, x: matmul(x, p["a"]), PARAMS, X))
    assert labels(inner, "mxfp4", PARAMS, X) == [("a", "its own recipe")]


def custom_batched(w, x):
    product = jax.custom_batching.custom_vmap(lambda w, x: x @ w)
    product.def_vmap(lambda size, batched, w, x: (x @ w, True))
    return product(w, x)


OBSTACLES = {
    "custom_linear_solve": jnp.linalg.solve,
    "custom_vmap_call": custom_batched,
    "complex64": lambda w, x: ((1j * x) @ w).imag,
}


@pytest.mark.parametrize(("name", "product"), OBSTACLES.items(), ids=OBSTACLES)
def test_what_cannot_be_quantized_is_an_error_until_a_rule_leaves_it_out(name, product):
    def model(p, x, dot=jnp.matmul):
        return dot(product(p["a"], x), p["b"])

    with pytest.raises(ValueError, match=rf"{name}.*\('a', None\)"):
        rd.quantize_matmuls(model, RECIPE)(PARAMS, X)
    rules = [("a", None), ("*", RECIPE)]
    want = jax.jit(lambda p, x: model(p, x, matmul))(PARAMS, X)
    assert_close(jax.jit(rd.quantize_matmuls(model, rules))(PARAMS, X), want)
    assert labels(model, rules, PARAMS, X) == [("a", "float: by rule"), ("b", "six grids")]


def test_float64_is_refused():
    with jax.enable_x64(), pytest.raises(ValueError, match="float64"):
        rd.quantize_matmuls(layer, RECIPE)(PARAMS, X.astype(float))


def joined(p, x):
    return x @ jnp.concatenate([p["a"], p["b"]], axis=1)


def grouped(p, x):
    kernel = p["a"].reshape(4, 2, 2)
    return lax.conv_general_dilated(x[None], kernel, (1,), "SAME", feature_group_count=2)


@pytest.mark.parametrize(
    ("fn", "rules", "message"),
    [
        (attends, {"activation": None, "*": "fp8"}, "Did you mean 'activations'"),
        (layer, {"b": None, "*": "fp8"}, "'b' matches nothing"),
        (attends, {"a": "fp8", "b": "fp8"}, "No rule covers 'activations'"),
        (joined, {"a": "fp8", "b": "int8"}, "joins {a,b} into one operand"),
        (lambda p, x: x @ PARAMS["a"], "weights-only", "not through a closure"),
        (lambda p, x: x @ PARAMS["a"], {"activations": None, "*": "fp8"}, "every product in float"),
        (layer, None, "nothing would be quantized"),
        (layer, "hbpf8", "mean 'hbfp8'. Nor"),
        (
            grouped,
            rd.Recipe(rd.Pass("fp8_e4m3", None, 2), *[rd.Pass(None, None)] * 2),
            "a .*groups",
        ),
    ],
)
def test_mistakes_are_named(fn, rules, message):
    with pytest.raises(ValueError, match=message):
        rd.quantize_matmuls(fn, rules)(PARAMS, X)


def test_arguments_of_the_wrong_kind_are_refused_at_once():
    with pytest.raises(TypeError, match="first argument is the function"):
        rd.quantize_matmuls(PARAMS, "fp8")
    with pytest.raises(TypeError, match=r"Recipe\.uniform"):
        rd.quantize_matmuls(layer, rd.BFP(7))
