"""Attention's operands have the same names and the same rounding, however it is spelled."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import roundel as rd
from tests.rewrite.reference import RECIPE, assert_close, by_hand, normal, snap, value_and_grads
from tests.rewrite.test_patterns import sites_of

# [batch, tokens, heads, features]. A width of 1 makes the scale 1, wherever it is applied.
Q, K, V = normal(0, 2, 3, 2, 1), normal(1, 2, 5, 2, 1), normal(2, 2, 5, 2, 1)


def heads_first(attend):
    return lambda *qkv: attend(*(x.swapaxes(1, 2) for x in qkv)).swapaxes(1, 2)


def with_products(scores, mix):
    return heads_first(lambda q, k, v: mix(jax.nn.softmax(scores(q, k.mT)), v))


def online(q, k, v):
    """One key at a time, as a fused kernel goes."""

    def step(carry, kv):
        top, total, out = carry
        scores = q @ kv[0][..., None]
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        p, old = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        return (new_top, old * total + p, old * out + p @ kv[1][..., None, :]), None

    zeros = jnp.zeros_like(q)
    last, _ = lax.scan(step, (zeros, zeros, zeros), (jnp.moveaxis(k, 2, 0), jnp.moveaxis(v, 2, 0)))
    return last[2] / last[1]


def with_sink(q, k, v):
    scores = jnp.einsum("bkhd,bqhd->bhqk", k, q)
    p = jax.nn.softmax(jnp.concatenate([scores, jnp.zeros_like(scores[..., :1])], -1))
    return jnp.einsum("bhqk,bkhd->bqhd", p[..., :-1], v)


SPELLINGS = {
    "@": with_products(jnp.matmul, jnp.matmul),
    "transposed": heads_first(lambda q, k, v: (v.mT @ jax.nn.softmax(k @ q.mT, -2)).mT),
    "einsum": lambda q, k, v: jnp.einsum(
        "bhqk,bkhd->bqhd", jax.jit(jax.nn.softmax)(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v
    ),
    "linen": nn.dot_product_attention,
    "nnx": nnx.dot_product_attention,
    "jax.nn": jax.nn.dot_product_attention,
}


def quantized(attend, rules):
    return value_and_grads(
        lambda *qkv: rd.quantize_matmuls(lambda _, *qkv: attend(*qkv), rules)({}, *qkv), Q, K, V
    )


@pytest.fixture(scope="module")
def whole():
    return value_and_grads(with_products(by_hand(jnp.matmul), by_hand(jnp.matmul)), Q, K, V)


@pytest.mark.parametrize("attend", SPELLINGS.values(), ids=SPELLINGS)
def test_one_recipe_treats_every_spelling_alike(attend, whole):
    assert_close(quantized(attend, RECIPE), whole)


def straight(x):
    return x + lax.stop_gradient(snap(x, "w") - x)


@pytest.mark.parametrize("attend", [SPELLINGS["transposed"], heads_first(online), with_sink])
def test_only_keys_and_values_are_rounded(attend):
    rules = [("attention/k", "fixed16.3"), ("attention/v", "weights:fixed16.3"), ("*", None)]
    want = value_and_grads(lambda q, k, v: attend(q, straight(k), straight(v)), Q, K, V)
    assert_close(quantized(attend, rules), want)


def test_queries_and_keys_can_have_different_recipes():
    rules = [("attention/q", "weights:fp8_e4m3"), ("*", None)]
    with pytest.raises(ValueError, match="q is the input"):
        quantized(SPELLINGS["@"], rules)
    rotated = rd.Recipe(*[rd.Pass("mxfp4", "mxfp4", 2)] * 3)
    with pytest.raises(ValueError, match="Hadamard"):
        quantized(SPELLINGS["@"], [("attention/q", rotated), ("*", "fp8")])
    mixed = [("attention/k", "fp8"), ("*", "quartet2")]
    assert len(recipes(dict.fromkeys("abc", normal(0, 4, 4)), mixed)) == 5
    rules = [("attention/q", "fixed16.2"), ("attention/k", "fixed16.3"), ("*", None)]
    # Each backward pass follows the recipe of the operand that it reads.
    of_q, of_k = (rd.Pass(grid, grid) for grid in ("fixed16.2", "fixed16.3"))
    recipe = rd.Recipe(rd.Pass(of_q.left, of_k.right), of_k, of_q)

    def scores(q, k):
        return rd.dot_general(q, k, (((3,), (2,)), ((0, 1), (0, 1))), recipe=recipe)

    want = value_and_grads(with_products(scores, jnp.matmul), Q, K, V)
    assert_close(quantized(SPELLINGS["einsum"], rules), want)


def test_operands_have_their_names_in_the_first_argument_too():
    rules = [("attention/{k,v}", "fixed16.3"), ("*", None)]
    attend = SPELLINGS["transposed"]
    got = jax.jit(rd.quantize_matmuls(lambda qkv: attend(*qkv), rules))((Q, K, V))
    assert_close(got, jax.jit(attend)(Q, snap(K, "w"), snap(V, "w")))


def test_a_router_is_not_attention():
    def model(p, x):
        outputs = jnp.einsum("td,edf->tef", x, p["experts"])
        return jnp.einsum("te,tef->tf", jax.nn.softmax(x @ p["router"]), outputs)

    sites = sites_of(model, {"router": normal(0, 4, 3), "experts": normal(1, 3, 4, 4)}, X)
    assert not any(site.roles for site in sites)


def test_experts_around_an_exponential_are_not_attention():
    params = dict.fromkeys(["up", "down"], normal(0, 3, 4, 4))
    sites = sites_of(
        lambda p, x: jax.nn.softplus(x @ p["up"]) @ p["down"], params, normal(1, 3, 5, 4)
    )
    assert [(site.roles, site.experts) for site in sites] == [((), (3,))] * 2


X = normal(3, 5, 4)


def layer(p, x):
    q, k, v = (x @ w for w in jax.tree.leaves(p))
    return jax.nn.softmax(q @ k.T) @ v


def recipes(params, rules):
    report = rd.report_matmuls(layer, rules)(params, jax.ShapeDtypeStruct(X.shape, X.dtype))
    return [row.path for row in report.rows if row.quantized]


def test_patterns_for_weights_do_not_reach_the_operands():
    weights = dict.fromkeys("qkv", normal(0, 4, 4))
    assert recipes(weights, [("k", "fp8"), ("*", None)]) == ["k"]
    named = {"attention": weights}
    assert len(recipes(named, [("attention", "weights:mxfp4"), ("*", None)])) == 3
    with pytest.warns(UserWarning, match="activations/k"):
        assert recipes(named, [("attention/k", "fp8"), ("*", None)]) == ["attention/k"]
    assert recipes(named, {"activations/k": "fp8", "*": None}) == ["attention/activations/{q,k}"]


def test_the_torch_bridge_spells_it_alike(whole):
    torch, bridge = pytest.importorskip("torch"), pytest.importorskip("torch_bridge")

    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    example = tuple(torch.tensor(x.swapaxes(1, 2)) for x in (Q, K, V))
    apply, params = bridge.module_to_jax(Attention(), example)
    assert_close(quantized(heads_first(lambda *qkv: apply(params, *qkv)), RECIPE), whole)


def test_blocks_lie_along_features_in_keys_and_along_tokens_in_values():
    q, k, v = normal(0, 1, 3, 4, 4), normal(1, 1, 6, 2, 4), normal(2, 1, 6, 2, 4)  # Grouped heads.
    format = rd.BFP(2, 2)
    rules = [("attention/k", format), ("attention/v", str(format)), ("*", None)]
    got = rd.quantize_matmuls(lambda _, *qkv: jax.nn.dot_product_attention(*qkv), rules)
    rounded = rd.quantize(k, format, axis=3), rd.quantize(v, format, axis=1)
    assert_close(jax.jit(got)({}, q, k, v), jax.jit(jax.nn.dot_product_attention)(q, *rounded))


def test_learned_rounding_follows_rules_for_operands():
    weights = {name: normal(seed, 4, 4) for seed, name in enumerate("qkv")}
    block, x = jax.vmap(layer, (None, 0)), normal(5, 2, 5, 4)
    rules, config = [("attention/k", "fixed8.0"), ("*", None)], rd.RoundingConfig(steps=0)
    targets = jax.jit(block)(weights, x)
    learned, history = rd.learn_rounding(
        block, weights, x, targets, "fixed16.10", key=jax.random.key(0), recipe=rules, config=config
    )
    error = jnp.mean((jax.jit(rd.quantize_matmuls(block, rules))(learned, x) - targets) ** 2)
    assert float(history.final_score) == pytest.approx(float(error), rel=1e-4)


@pytest.mark.parametrize(
    ("pattern", "more"),
    [
        ("attention*", []),
        (re.compile("attention.*k"), []),
        ("attention_key, attention/v", ["attention/{p,v}"]),
    ],
)
def test_a_pattern_that_matches_a_weight_means_no_operand(pattern, more):
    weights = dict.fromkeys(["attention_key", "query", "value"], normal(0, 4, 4))
    assert recipes(weights, [(pattern, "fp8"), ("*", None)]) == ["attention_key", *more]


def test_a_weights_only_recipe_with_an_accumulator_rounds_no_keys():
    def model(p, x):
        return x @ p["w"], x @ x.T, jax.nn.softmax(x @ x.T) @ x

    recipe = rd.Recipe.weights_only("fixed16.0").with_accumulator(rd.Accumulator())
    w = normal(0, 4, 4)
    assert_close(
        jax.jit(rd.quantize_matmuls(model, recipe))({"w": w}, X), model({"w": w.round()}, X)
    )
