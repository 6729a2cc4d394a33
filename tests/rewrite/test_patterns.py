"""Labels as patterns, layers of a scan, and a model's first and last layers."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax

import roundel as rd
from roundel.rewrite import choices
from roundel.rewrite.plan import plan_of
from roundel.rewrite.tracing import trace
from tests.rewrite.reference import normal

W, STACK, X = normal(0, 4, 4), normal(1, 3, 4, 4), normal(2, 4, 4)


def sites_of(fn, params, *args):
    return plan_of(trace(fn, params, args, {})).sites


def in_float(sites, *patterns):
    """The patterns of the sites and layers that these patterns keep from a recipe."""
    rules = choices.recipe_rules([*((pattern, None) for pattern in patterns), ("*", "fp8")])
    choices.check(rules, sites)
    return [
        site.pattern(layer)
        for site in sites
        for layer in np.ndindex(site.layers)
        if not choices.decide(rules, site, layer).quantized
    ]


def scan(step, x, stack, **options):
    return lax.scan(lambda x, w: (step(x, w), None), x, stack, **options)[0]


def awkward(p, x):
    x = x @ p["w"] @ p["block"]["w"] @ p["w"] @ p["odd[0]*"] @ p["at@1"] @ x.T @ x
    x = (x @ jnp.hstack([p["block"]["a"], p["block"]["b"]]))[:, :4]
    x = (x @ jnp.hstack([p["c"], p["block"]["d"]]))[:, :4]
    return scan(lambda x, w: jax.nn.softmax(x @ w @ x.T) @ x, x, p["stack"]).sum()


AWKWARD = dict.fromkeys(["w", "odd[0]*", "at@1", "c"], W)
AWKWARD |= {"block": dict.fromkeys("wabd", W), "stack": STACK}


def test_each_label_selects_its_site_alone():
    sites = sites_of(awkward, AWKWARD, X)
    assert [site.label for site in sites] == [
        *("/w #1", "block/w", "w #2", "odd[0]*", "at@1", "activations #1", "activations #2"),
        *("block/{a,b}", "c, block/d", "stack", "attention/{q,k}", "attention/{p,v}"),
    ]
    for site in sites:
        for layer in np.ndindex(site.layers):
            assert in_float(sites, site.pattern(layer)) == [site.pattern(layer)]


def test_a_gradient_has_a_label_and_otherwise_follows_its_product():
    def loss(p, x):
        return scan(jnp.matmul, x @ p["w"], p["stack"]).sum()

    sites = sites_of(jax.grad(loss), {"w": W, "stack": STACK}, X)
    assert in_float(sites, "w (weight_grad)") == ["w (weight_grad)"]
    following = ["stack@2", "stack (weight_grad)@2", "stack (input_grad)@2"]
    assert sorted(in_float(sites, "@last")) == sorted(following)


BOUND = st.none() | st.integers(-4, 4)


@hypothesis.given(BOUND, BOUND, st.integers(1, 3))
def test_layers_are_counted_as_python_counts(start, stop, step):
    sites = sites_of(lambda w, x: scan(jnp.matmul, x, w), STACK, X)
    pattern = f"params@{start}:{stop}:{step}".replace("None", "")
    want = [f"params@{layer}" for layer in range(3)[start:stop:step]]
    if want:
        assert in_float(sites, pattern) == want
    else:
        with pytest.raises(ValueError, match="params has 3 layers"):
            in_float(sites, pattern)


LOOPS = {
    "scan": lambda w, x: scan(jnp.matmul, x, w),
    "counter": lambda w, x: lax.fori_loop(0, 3, lambda i, x: x @ w[i], x),
    "in microbatches": lambda w, x: lax.map(lambda x: scan(jnp.matmul, x, w), x),
    "around time steps": lambda w, x: scan(lambda x, w: lax.map(lambda t: t @ w, x), x, w),
}


@pytest.mark.parametrize("model", LOOPS.values(), ids=LOOPS)
def test_only_scans_through_weights_have_layers(model):
    sites = sites_of(model, STACK, X)
    assert in_float(sites, "@first", "@last") == ["params@0", "params@2"]
    assert in_float(sites, "*@-2") == ["params@1"]


def test_first_and_last_go_by_the_order_of_the_run():
    def model(p, x):
        return scan(jnp.matmul, x.T @ x, p["stack"], reverse=True) @ p["head"] @ x

    sites = sites_of(model, {"stack": STACK, "head": W}, X)
    assert in_float(sites, "@first") == ["stack@2"]
    assert in_float(sites, "@last") == ["head"]
    assert in_float(sites, "stack@first") == ["stack@0"]
    assert in_float(sites_of(jnp.matmul, W, X), "@first", "@last") == ["params"]


def test_nested_scans_take_an_index_each():
    def model(w, x):
        return scan(lambda x, w: scan(jnp.matmul, x, w), x, w.reshape(2, 3, 4, 4))

    sites = sites_of(model, normal(0, 6, 4, 4), X)
    assert in_float(sites, "@1,1:") == ["params@1,1", "params@1,2"]
    assert in_float(sites, "*@0") == ["params@0,0", "params@0,1", "params@0,2"]


def test_layers_are_refused_where_there_are_none():
    with pytest.raises(ValueError, match="params is in none"):
        in_float(sites_of(jnp.matmul, W, X), "params@0")
    with pytest.raises(ValueError, match="only rules for products"):
        rd.Rules([("w@0", 1), ("*", 2)]).over({"w": W})
