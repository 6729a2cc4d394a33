"""Stock layers, against the same layers with a hand-quantized product passed in."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import roundel as rd
from tests.rewrite.reference import RECIPE, assert_close, by_hand, matmul, normal, value_and_grads

X = normal(0, 3, 5, 4)


def hooks(quantized):
    def hooked(product):
        def call(x, w, *args, **kwargs):
            return by_hand(lambda x, w: product(x, w, *args, **kwargs))(x, w)

        return call if quantized else product

    return hooked(lax.dot_general), hooked(lax.conv_general_dilated)


class Linen(nn.Module):
    by_hand: bool = False

    @nn.compact
    def __call__(self, x, *, train):
        dot, conv = hooks(self.by_hand)
        x = nn.BatchNorm(not train)(nn.Conv(4, (3,), conv_general_dilated=conv)(x))
        x = nn.Dropout(0.5, deterministic=not train)(nn.relu(x))
        return nn.remat(nn.Dense)(2, dot_general=dot, name="head")(x)


class Net(nnx.Module):
    def __init__(self, by_hand=False):
        (dot, conv), rngs = hooks(by_hand), nnx.Rngs(0)
        fixed = {
            "kernel_init": lambda _, shape, dtype: jnp.asarray(normal(1, *shape)),
            "rngs": rngs,
        }
        self.conv = nnx.Conv(4, 4, (3,), conv_general_dilated=conv, **fixed)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(4, 4, dot_general=dot, **fixed)
        self.tied = self.head

    def __call__(self, x):
        return self.tied(self.head(self.dropout(self.norm(self.conv(x)))))


def arrays(model):
    return jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))


def test_linen_with_batch_norm_dropout_and_plain_keyword_arguments():
    variables = jax.jit(functools.partial(Linen().init, train=False))(jax.random.key(0), X)

    def outputs(apply, variables):
        y, state = apply(variables, X, train=True, rngs=jax.random.key(1), mutable=["batch_stats"])
        return jnp.concatenate([y.ravel(), *jax.tree.leaves(state)])

    quantized = rd.quantize_matmuls(Linen().apply, RECIPE)
    want = value_and_grads(functools.partial(outputs, Linen(by_hand=True).apply), variables)
    assert_close(value_and_grads(functools.partial(outputs, quantized), variables), want)


def test_nnx_trains_with_its_state_updates_and_shared_layers():
    def loss(model, x):
        return jnp.sin(model(x)).mean()

    def trained(model, loss, **key):
        optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
        gradient = functools.partial(nnx.grad(loss), x=X, **key)
        step = nnx.jit(lambda model, optimizer: optimizer.update(model, gradient(model)))
        for _ in range(2):
            step(model, optimizer)
        return model

    model = trained(Net(), rd.quantize_matmuls(loss, RECIPE), rounding_key=jax.random.key(0))
    assert_close(arrays(model), arrays(trained(Net(by_hand=True), loss)))
    assert model.dropout.rngs.count[...] == 2
    assert model.tied is model.head


@pytest.mark.parametrize("pick", [lambda model: model, lambda model: model.__call__])
def test_an_nnx_module_is_its_own_params_and_changes_without_jit(pick):
    model, reference = Net(), Net(by_hand=True)
    quantized = rd.quantize_matmuls(pick(model), {"conv": RECIPE, "head/kernel": RECIPE})
    for _ in range(2):
        assert_close(quantized(X), nnx.jit(Net.__call__)(reference, X))
    assert_close(arrays(model), arrays(reference))


def test_nnx_split_and_merge_under_plain_jax():
    graph, params, rest = nnx.split(Net(), nnx.Param, ...)

    def apply(graph, params, rest):
        return nnx.merge(graph, params, rest, copy=True)(X)

    rules = {"conv": RECIPE, "head": RECIPE}
    got = jax.jit(rd.quantize_matmuls(functools.partial(apply, graph), rules))(params, rest)
    assert_close(got, nnx.jit(Net.__call__)(Net(by_hand=True), X))


def test_nnx_state_that_is_new_or_lies_in_other_arguments():
    def apply(model, x, *, rngs, calls):
        calls[...] += 1
        model.seen = nnx.Intermediate(y := model(x))
        return y + rngs.normal(())

    model, rngs, calls = nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nnx.Rngs(1), nnx.Variable(jnp.int32(0))
    quantized = rd.quantize_matmuls(apply, RECIPE)
    first, second = (quantized(model, X, rngs=rngs, calls=calls) for _ in range(2))
    assert not np.allclose(first, second)
    assert calls[...] == 2
    assert_close(model.seen.get_value(), matmul(X, model.kernel[...]))


def test_nnx_weights_that_are_qarrays():
    model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    codes = rd.encode(model.kernel[...], "int4-g4", axis=0)
    model.kernel = nnx.Param(codes)
    assert_close(rd.quantize_matmuls(model, None)(X), jnp.dot(X, rd.decode(codes)))
    assert isinstance(model.kernel.get_value(), rd.QArray)


def test_a_report_leaves_an_nnx_model_as_it_was():
    model = nnx.Sequential(nnx.BatchNorm(4, rngs=nnx.Rngs(0)), nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
    before = arrays(model)
    (row,) = rd.report_matmuls(model, "fixed8.4", gradients=False)(X).rows
    assert (row.path, list(row.statistics)) == ("layers/1/kernel", ["input", "weight", "output"])
    assert_close(arrays(model), before)


class Tied(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(7, 4, name="embed")
        x = embed(tokens) + self.param("position", nn.initializers.zeros, (1, 5, 4))
        x = nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm()(x))
        x = nn.RNN(nn.OptimizedLSTMCell(4, name="lstm"))(nn.WeightNorm(nn.Dense(4, name="d"))(x))
        return embed.attend(x)


def test_the_names_of_linen_sites():
    tokens = jax.ShapeDtypeStruct((1, 5), jnp.int32)
    variables = jax.eval_shape(Tied().init, jax.random.key(0), tokens)
    rules = [("attention/activations", None), ("embed", "mxfp8"), ("*", "hbfp8")]
    rows = rd.report_matmuls(Tied().apply, rules)(variables, tokens).rows
    assert [(row.path.removeprefix("params/"), row.recipe) for row in rows] == [
        *((f"attention/{name}/kernel", "hbfp8") for name in ("query", "key", "value")),
        *[(f"Tied/attention/{roles}", "float: by rule") for roles in ("{q,k}", "{p,v}")],
        ("attention/out/kernel", "hbfp8"),
        ("d/kernel", "hbfp8"),
        ("lstm/{hi,hf,hg,ho}/kernel", "hbfp8"),
        ("lstm/{ii,if,ig,io}/kernel", "hbfp8"),
        ("embed/embedding", "mxfp8"),
    ]


def test_attention_without_scopes_is_named_after_its_module():
    def build():
        layers = [nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0)) for _ in range(2)]
        return nnx.Sequential(*layers)

    rows = rd.report_matmuls(nnx.eval_shape(build), "weights-only")(X).rows
    floats = [row.path for row in rows if not row.quantized]
    assert floats == [f"layers/{i}/attention/{r}" for i in "01" for r in ("{q,k}", "{p,v}")]


def test_a_linen_module_is_not_the_function():
    with pytest.raises(TypeError, match=r"Pass model\.apply"):
        rd.quantize_matmuls(nn.Dense(2), "fp8")
