"""Scanned layers against unrolled ones, and the axes along which a model stacks them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import roundel as rd
from tests.rewrite.reference import RECIPE, assert_close, matmul, normal, value_and_grads
from tests.rewrite.test_experts import CROSSING, assert_alike, dot
from tests.rewrite.test_patterns import LOOPS, scan

STACK, X = normal(0, 3, 4, 4), normal(1, 4, 4)


def test_each_layer_of_a_scan_follows_its_own_rule():
    stack = STACK * np.array([1, 1e-3, 1e2], "f")[:, None, None]
    rules = [("@first", RECIPE), ("params@-1:", None), ("*", CROSSING)]
    got = value_and_grads(rd.quantize_matmuls(LOOPS["scan"], rules), stack, X)
    assert_alike(got, value_and_grads(lambda w, x: dot(matmul(x, w[0]), w[1]) @ w[2], stack, X))


@jax.custom_vjp
def with_rule(x, w):
    return x @ w


with_rule.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, c: (c @ saved[1].T, saved[0].T @ c))
MODELS = {
    "counter": LOOPS["counter"],
    "around time steps": LOOPS["around time steps"],
    "checkpoint": lambda w, x: scan(jax.checkpoint(jnp.matmul), x, w),
    "custom rule": lambda w, x: scan(with_rule, x, w),
    "reverse": lambda w, x: scan(jnp.matmul, x, w[::-1], reverse=True),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_the_last_layer_stays_in_float_however_the_loop_is_written(model):
    got = value_and_grads(rd.quantize_matmuls(model, [("@last", None), ("*", RECIPE)]), STACK, X)
    want = value_and_grads(lambda w, x: matmul(matmul(x, w[0]), w[1]) @ w[2], STACK, X)
    assert_close(got, want)


def test_layers_with_different_recipes_keep_their_state_and_statistics():
    def loss(w, x):
        return LOOPS["scan"](w, x).sum()

    rules = [("@0", "fixed4.2"), ("@1", "fp8-delayed"), ("*", None)]
    state = rd.init_quantizers(loss, rules)(STACK, X)
    step = jax.jit(rd.watch_matmuls(loss, rules))
    _, (_, seen), statistics = step(STACK, X, quantizer_state=state)
    memories = state.update(seen).sites["params"]
    (weight,) = (memory for name, memory in memories.items() if name.startswith("weight:"))
    np.testing.assert_array_equal(weight.scale, [0, abs(STACK[1]).max(), 0])
    found = statistics["params", "weight"]
    np.testing.assert_array_equal(found.amax, abs(STACK).max((1, 2)))
    assert found.snr_db[0] < found.snr_db[1]
    assert np.isnan(found.snr_db[2])


STACKS = {
    "scan": (LOOPS["scan"], (0,)),
    "counter": (LOOPS["counter"], (0,)),
    "transposed and cast": (
        lambda w, x: scan(jnp.add, x[:3], w.astype("f2").swapaxes(0, 2).mT),
        (2,),
    ),
    "in two parts": (lambda w, x: scan(jnp.add, scan(jnp.add, x, w[:2]), w[2:]), (0,)),
    "nested": (lambda w, x: scan(lambda x, w: scan(jnp.add, x, w), x, w), (0, 1)),
    "unrolled": (lambda w, x: x + w[0] + w[1] + w[2], (0,)),
    "one index of many": (lambda w, x: x + w[0] + w.sum(0), ()),
    "vmap": (jax.vmap(jnp.matmul, (0, None)), (0,)),
    "ragged": (lambda w, x: lax.ragged_dot(x, w, jnp.array([1, 1, 2])), (0,)),
    "picked by data": (lambda w, x: x @ w[x[0, :3].argmax()], (0,)),
    "shared by all steps": (
        lambda w, x: scan(lambda y, x: y + x @ w.reshape(4, 12), jnp.zeros(12), x),
        (),
    ),
}


@pytest.mark.parametrize(("model", "axes"), STACKS.values(), ids=STACKS)
def test_stacked_axes_are_found_in_the_trace(model, axes):
    params = {"w": STACK, "unused": STACK, "count": np.arange(3)}
    assert rd.stacked_axes(lambda p, x: model(p["w"], x), params, X) == {"w": axes, "unused": ()}


def test_stacked_axes_of_flax_models():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(4)(x), None

    model = nn.scan(Layer, variable_axes={"params": 1}, split_rngs={"params": True}, length=3)()
    params = jax.eval_shape(model.init, jax.random.key(0), X, None)
    want = {"params/Dense_0/bias": (1,), "params/Dense_0/kernel": (1,)}
    assert rd.stacked_axes(model.apply, params, X, None) == want

    layers = nnx.eval_shape(nnx.vmap(lambda _: nnx.Linear(4, 4, rngs=nnx.Rngs(0))), X)
    run = nnx.scan(lambda layer, x: layer(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    assert rd.stacked_axes(run, layers, X) == {"bias": (0,), "kernel": (0,)}
