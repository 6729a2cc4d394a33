"""Values that a model marks with `checkpoint_name`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

import roundel as rd
from roundel.arrays.quantize import as_quantizer
from tests.rewrite.reference import RECIPE, assert_close, matmul, normal, value_and_grads
from tests.rewrite.test_patterns import scan

STACK, X = normal(0, 2, 4, 4), normal(1, 4, 4)


def model(p, x):
    return scan(lambda x, w: checkpoint_name(x + x @ w, "residual"), x, p["layers"])


def by_hand(first, second, dot=jnp.matmul):
    def unrolled(p, x):
        x = first(x + dot(x, p["layers"][0]))
        return second(x + dot(x, p["layers"][1]))

    return value_and_grads(unrolled, {"layers": STACK}, X)


def under(rules):
    return value_and_grads(rd.quantize_matmuls(model, rules), {"layers": STACK}, X)


QUANTIZERS = [
    ("mxfp4", rd.Quantizer("mxfp4")),
    (rd.Quantizer(rd.BFP(3, 2), axis=0, gradient=rd.BFP(2, 2)),) * 2,
    (rd.Quantizer("fixed4.2", gradient="masked"),) * 2,
]


@pytest.mark.parametrize(("value", "quantizer"), QUANTIZERS)
def test_a_rule_gives_a_marked_value_its_quantizer(value, quantizer):
    assert_close(under([("residual", value), ("*", None)]), by_hand(quantizer, quantizer))


def test_a_marked_value_is_rounded_only_where_a_rule_names_it():
    want = by_hand(jnp.asarray, rd.Quantizer("fixed8.1"), matmul)
    assert_close(under([("residual@1", "fixed8.1"), ("*", RECIPE)]), want)


def test_a_weight_of_the_same_name_keeps_its_pattern():
    def layer(p, x):
        return checkpoint_name(x @ p["up"], "up")

    def labels(rules):
        report = rd.report_matmuls(layer, rules)({"up": X}, jax.ShapeDtypeStruct((4, 4), "f"))
        return [row.recipe for row in report.rows if row.quantized]

    assert labels([("up", "fp8")]) == ["fp8"]
    assert labels([("up (value)", "mxfp4"), ("*", None)]) == ["mxfp4"]
    with pytest.raises(TypeError, match=r"NAME \(value\)"):
        labels([("up", rd.Quantizer("mxfp4"))])
    with pytest.raises(ValueError, match="is one value"):
        labels([("up (value)", RECIPE), ("*", None)])


def test_a_checkpoint_policy_still_finds_the_name():
    policy = jax.checkpoint_policies.save_only_these_names("residual")
    quantized = rd.quantize_matmuls(
        jax.checkpoint(lambda w, x: jnp.sin(checkpoint_name(x @ w, "residual")), policy=policy),
        [("residual", "fixed8.1"), ("*", None)],
    )
    saved = jax.jit(lambda w, x: jax.tree.leaves(jax.vjp(quantized, w, x)[1]))(STACK[0], X)
    assert any(np.array_equal(x, np.round(X @ STACK[0] * 2) / 2) for x in saved)


def test_a_marked_value_has_state_and_statistics():
    def loss(p, x):
        return model(p, x).sum()

    params, rules = {"layers": STACK}, [("residual", rd.Delayed("fp8_e4m3")), ("*", None)]
    state = rd.init_quantizers(loss, rules)(params, X)
    step = jax.jit(rd.watch_matmuls(loss, rules))
    _, (_, seen), statistics = step(params, X, quantizer_state=state)
    (memory,) = state.update(seen).sites["residual"].values()
    found = statistics["residual (value)", "input"]
    assert found.amax[0] == pytest.approx(abs(X + X @ STACK[0]).max())
    np.testing.assert_array_equal(memory.scale, found.amax)
    assert (found.snr_db < 50).all()


def marked(x):
    return checkpoint_name(x, "value")


@pytest.mark.parametrize("gradient", ["masked", "fixed8.1"])
def test_a_gradient_that_the_function_makes_itself_cannot_be_rounded(gradient):
    custom = jax.custom_jvp(marked)
    custom.defjvps(lambda tangent, *_: tangent)
    for fn in jax.grad(lambda x: jax.jit(marked)(x).sum()), custom:
        jax.eval_shape(rd.quantize_matmuls(fn, [("value", "fixed8.1")]), X)
        rules = [("value", rd.Quantizer("fixed8.1", gradient=gradient))]
        with pytest.raises(ValueError, match="makes the gradient of value"):
            rd.quantize_matmuls(fn, rules)(X)


class Halving(rd.Quantizer):
    def snap(self, x, key, state=None):
        return super().snap(x, key)[0], jnp.full([1] * x.ndim, 0.5)


def test_a_marked_value_keeps_a_quantizer_s_own_rounding_and_axis():
    def centred(x, *, key, axis):
        return x - x.mean(axis, keepdims=True)

    for quantizer, want in [
        (Halving("fixed8.0", gradient="fixed8.1"), np.round(X) / 2),
        (as_quantizer(centred).along(0), X - X.mean(0)),
    ]:
        assert_close(rd.quantize_matmuls(marked, [("value", quantizer)])(X), want)
