"""Rankings, against models that are quantized in one place by hand."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import roundel as rd
from roundel.ops.names import PRESETS, as_phases
from roundel.rewrite.budgets import mixed
from roundel.rewrite.statistics import PASSES
from tests.rewrite.reference import RECIPE, by_hand, normal

X = normal(0, 4, 8)
PARAMS = {"stack": normal(1, 3, 8, 8) / 3, "head": normal(2, 8, 16) / 3}
LAYERS = ["stack@0", "stack@1", "stack@2", "head"]


@jax.custom_vjp
def dot_with_rule(x, w):
    return x @ w


dot_with_rule.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, c: (c @ r[1].T, r[0].T @ c))


def loss(p, x):
    x = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["stack"])[0]
    return jnp.sum(dot_with_rule(x, p["head"]) ** 2)


@functools.cache
def ranking():
    return rd.rank_matmuls(loss, RECIPE, wide="fixed16.10", budget=0.7)(PARAMS, X)


def with_gates(p, gates):
    """The same loss, unrolled. Each layer's gates scale the error of its three passes."""

    @jax.custom_vjp
    def product(gate, x, w):
        return x @ w + gate[0] * (by_hand(jnp.matmul)(x, w) - x @ w)

    def backward(saved, c):
        gate, *operands = saved
        exact, rounded = (jax.vjp(f, *operands)[1](c) for f in (jnp.matmul, by_hand(jnp.matmul)))
        return None, *(a + g * (b - a) for a, b, g in zip(exact, rounded, gate[1:], strict=True))

    product.defvjp(lambda *args: (product(*args), args), backward)
    x = X
    for gate, w in zip(gates, p["stack"], strict=False):
        x = jnp.tanh(product(gate, x, w))
    return jnp.sum(product(gates[-1], x, p["head"]) ** 2)


def test_each_effect_is_that_of_one_pass_of_one_layer():
    run = functools.partial(jax.jit(jax.value_and_grad(with_gates)), PARAMS)
    exact_loss, exact = jax.device_get(run(np.zeros((4, 3), "f")))
    assert len(ranking().effects) == 12
    for effect in ranking().effects:
        gates = np.zeros((4, 3), "f")
        gates[LAYERS.index(effect.layer), PASSES.index(effect.stage)] = 1
        (up, got), (down, _) = jax.device_get((run(gates), run(-gates)))
        errors = [
            2 * np.sum((got[n] - exact[n]) ** 2) / np.sum(got[n] ** 2 + exact[n] ** 2) for n in got
        ]
        assert effect.loss == pytest.approx((up + down) / 2 - exact_loss, abs=1e-5)
        sizes = [got[name].size for name in got]
        assert effect.gradient == pytest.approx(np.average(errors, weights=sizes), 1e-3, 1e-10)
        assert effect.share == pytest.approx((2 if effect.layer == "head" else 1) / 15)
    assert sum(effect.harm for effect in ranking().effects) == pytest.approx(1)


@pytest.mark.parametrize("budget", [0, 0.3, 0.7, 14 / 15, 1])
def test_the_rules_meet_the_budget_and_spend_it_on_the_worst(budget):
    found = ranking().with_budget(budget)
    like = jax.ShapeDtypeStruct(X.shape, X.dtype)
    rows = rd.report_matmuls(loss, found.rules)(PARAMS, like).rows
    recipes = {layer.label: layer.recipe for row in rows for layer in row.layers or [row]}

    def is_wide(effect):
        return recipes[effect.layer] == "fixed16.10" or effect.stage in recipes[effect.layer]

    narrow = [effect for effect in found.effects if not is_wide(effect)]
    share = sum(effect.share for effect in narrow)
    assert share == pytest.approx(found.narrow_share) and share >= budget - 1e-9
    assert all(effect.share > share - budget for effect in narrow if effect.harm)
    for spared, left in itertools.product(filter(is_wide, found.effects), narrow):
        assert left.share > spared.share or left.harm / left.share <= spared.harm / spared.share
    assert f"{share:.1%} of the FLOPs in six grids" in str(found)


def test_a_pass_that_reused_a_widened_copy_rounds_for_itself():
    fp8 = rd.Recipe.fp8()
    forward, cotangent = fp8.forward.left, fp8.input_grad.left
    want = rd.Recipe(rd.Pass(None, None), rd.Pass(cotangent, forward), rd.Pass("reuse", forward))
    assert mixed(fp8, None, [0]) == want
    assert mixed(fp8, RECIPE, [1]) == dataclasses.replace(
        fp8, input_grad=RECIPE.input_grad, weight_grad=rd.Pass(cotangent, "reuse")
    )


def test_any_two_presets_can_be_mixed():
    recipes = [make() for name, make in PRESETS.items() if as_phases(name) is None]
    for narrow, wide in itertools.product(recipes, [None, *recipes]):
        for stages in [0], [1], [2], [0, 1], [0, 2], [1, 2]:
            found, source = mixed(narrow, wide, stages), wide if 0 in stages else narrow
            assert (found.forward if found else rd.Pass(None, None)) == (
                source.forward if source else rd.Pass(None, None)
            )


def test_an_overflow_comes_first_and_what_cannot_be_narrow_is_left_out():
    def model(p, x):
        y = (1e6 * x) @ p["large"] / 1e6 + x @ p["small"]
        return jnp.mean(y**2) + jnp.sum(jnp.real(x.astype("complex64") @ p["small"][:, :1]))

    params = dict.fromkeys(["large", "small"], PARAMS["stack"][0])
    recipe = rd.Recipe(rd.Pass(rd.Float(5, 2, overflow="inf"), None))
    found = rd.rank_matmuls(model, recipe, budget=0.7)(params, X)
    assert (found.effects[0].layer, found.effects[0].harm) == ("large", np.inf)
    assert found.rules[0] == ("small #2", None)
    assert str(found.with_budget(0.9)).endswith("with 100.0% of the harm")
    with pytest.raises(ValueError, match=r"Only 94\.1% of the FLOPs"):
        found.with_budget(0.95)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="from 0 to 1, not 90"):
        rd.rank_matmuls(loss, "mxfp4", budget=90)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(rd.rank_matmuls(loss, "mxfp4"))(PARAMS, X)
    with pytest.raises(TypeError, match="scalar loss, but has the shape"):
        rd.rank_matmuls(lambda p, x: x @ p["head"], RECIPE)(PARAMS, X)


def test_a_weights_only_wide_recipe_rounds_no_activation():
    def model(p, x):
        return jnp.sum((jnp.tanh(x @ p["w"]) @ x.T) ** 2)

    rank = rd.rank_matmuls(model, "fixed8.2", wide="weights:fixed16.8", budget=8 / 9)
    (_, recipe), _ = rank({"w": PARAMS["stack"][0]}, X).rules
    assert sum(each.is_exact for each in recipe.passes) == 1
    assert {str(each.format) for each in recipe.quantizers} == {"fixed8.2"}
