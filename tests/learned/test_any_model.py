"""The two-sided solver and the whole-model stage, on models that are no flat decoders.

A weight that fell back to nearest rounding would be warned of, and warnings are errors here.
"""

from dataclasses import replace

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import roundel as rd
from roundel.learned.planning import Survey, plan
from roundel.learned.samples import Samples
from roundel.learned.taps import tapped
from tests.learned.toys import KEY, Disk, correlated, normal, same_bits

FORMAT, WIDTH = "int3-g8", 8
SOLVED = rd.RoundingConfig.preset("yaqa", model_steps=0, batch_size=16, precision="float32")
TUNED = replace(SOLVED, model_steps=12)
X = correlated(0, 64, 6, WIDTH) + normal(1, 64, 6, WIDTH) / 8
MIXING = correlated(3, WIDTH, WIDTH)
"""It makes some directions of the output count most, which only the Fisher matrix shows."""

STACK = normal(2, 2, WIDTH, WIDTH) / 2
FLAT, NESTED = {"a": STACK[0], "b": STACK[1]}, {"layers": [{"w": STACK}]}
EXPERTS = {"w": normal(4, 3, WIDTH, WIDTH)}


def step(x, w):
    return jnp.tanh(x @ w), None


def flat(params, x):
    return step(step(x, params["a"])[0], params["b"])[0] @ MIXING


def scanned(params, x):
    return jax.lax.scan(jax.checkpoint(step), x, params["layers"][0]["w"])[0] @ MIXING


def route(x):
    """No token goes to the last of the three experts."""
    return (x[..., 0] > 0).astype(int)


def masked_experts(params, x):
    outputs = jnp.einsum("std,edf->stef", x, params["w"])
    return (outputs * jax.nn.one_hot(route(x), 3)[..., None]).sum(2) @ MIXING


def ragged_experts(params, x):
    rows, experts = jnp.asarray(x).reshape(-1, WIDTH), route(x).ravel()
    order = jnp.argsort(experts)
    outputs = jax.lax.ragged_dot(rows[order], params["w"], jnp.bincount(experts, length=3))
    return outputs[jnp.argsort(order)].reshape(x.shape) @ MIXING


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (3, 2), kernel_dilation=(1, 2))(x.reshape(-1, 3, 4, 4))
        x = nn.Conv(6, (2, 2), strides=2, feature_group_count=2)(jnp.tanh(x))
        return nn.Conv(6, (2, 2), feature_group_count=6)(jnp.tanh(x))


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.remat(nn.MultiHeadAttention)(2)(nn.Conv(WIDTH, (3,))(x)) @ MIXING


def from_flax(module):
    shapes = jax.eval_shape(module.init, KEY, X)
    seeds = iter(range(100))
    return module.apply, jax.tree.map(lambda x: normal(next(seeds), *x.shape) / 4, shapes)


def learn(apply, params, config, rules=FORMAT, **options):
    y = jax.jit(apply)(params, X)
    return rd.learn_rounding(apply, params, X, y, rules, key=KEY, config=config, **options)


def error(apply, params, learned, recipe=None):
    deployed = rd.quantize_matmuls(apply, recipe) if recipe else apply
    missed = jax.jit(lambda ours: deployed(rd.decode(ours), X) - apply(params, X))(learned)
    return float(np.square(missed).mean())


@pytest.mark.parametrize(
    ("apply", "params", "stacks"),
    [
        (*from_flax(Convolutions()), [(), (2,), (6,)]),
        (*from_flax(Attention()), [()] * 5),
        (scanned, NESTED, [(2,)]),
        (masked_experts, EXPERTS, [(3,)]),
        (ragged_experts, EXPERTS, [(3,)]),
    ],
    ids=["convolutions", "attention", "scan", "masked", "ragged"],
)
def test_each_matrix_meets_its_own_inputs_and_output_gradients(apply, params, stacks):
    """H and G are sums over those rows, and so is the weight's gradient, Σ x gᵀ."""
    batch = Samples(X[:4])
    fit = plan({"": Survey.of(apply, params, batch)}, FORMAT, None, SOLVED)[""]
    assert [layer.stack for layer in fit.layers] == stacks
    assert all(layer.outputs is not None for layer in fit.layers)

    @jax.jit
    def both(params):
        parts = fit.block, fit.layers, lambda layer, x, g: {"gradient": x.T @ g}
        sums = tapped(*parts, fit.block.flatten(params), batch, lambda y: [y], precision=None).sums
        ours = {x.name: x.from_matrices(sums[x.name]["gradient"]) for x in fit.layers}
        true = jax.grad(lambda params: jnp.square(apply(params, batch.inputs)).sum() / 2)(params)
        return ours, {name: fit.block.flatten(true)[name] for name in ours}

    chex.assert_trees_all_close(*both(params), atol=1e-5, rtol=1e-4)


def test_nested_params_under_scan_and_checkpoint_are_rounded_as_flat_ones():
    config = replace(SOLVED, solver_steps=0)  # ADMM amplifies a sum's last bit into other codes.
    together, history = learn(scanned, NESTED, config)
    apart, _ = learn(jax.checkpoint(flat), FLAT, config)  # So that its layers are not aimed either.
    expected = list(rd.decode(apart).values())
    np.testing.assert_allclose(rd.decode(together)["layers"][0]["w"], expected, rtol=1e-6)
    assert history.final_score < history.nearest_score / 3


@pytest.mark.parametrize(
    ("apply", "params", "recipe"),
    [(scanned, NESTED, None), (*from_flax(Attention()), rd.Recipe(rd.Pass("int8-channel", None)))],
    ids=["scan", "attention with quantized activations"],
)
def test_each_stage_lowers_the_error_and_the_history_says_so(apply, params, recipe):
    learned, history = learn(apply, params, replace(TUNED, score_batches=4), recipe=recipe)
    np.testing.assert_allclose(error(apply, params, learned, recipe), history.final_score, 0.02)
    assert history.final_score < 0.95 * history.start_score
    assert history.start_score < history.nearest_score / 3


def test_an_expert_that_no_token_reaches_leans_on_the_others_tokens():
    learned, history = learn(ragged_experts, EXPERTS, SOLVED)
    assert history.final_score < history.nearest_score / 3
    unused = EXPERTS["w"][2]
    ours, plain = rd.decode(learned)["w"][2], rd.quantize(unused, FORMAT, axis=0)
    assert np.square(X @ (ours - unused)).sum() < np.square(X @ (plain - unused)).sum() / 2


def test_what_the_stages_cannot_help_is_named():
    def apply(params, x):
        return (0 * x) @ params["idle"] + x * params["gain"]

    params = {"idle": STACK[0], "gain": STACK[1, 0]}
    rules = [("gain", rd.Quantizer("mxfp4")), ("*", "mxfp4")]
    with pytest.warns(UserWarning) as caught:
        learn(apply, params, TUNED, rules)
    gain, idle, stage = (str(each.message) for each in caught)
    assert "'gain' to nearest" in gain and "no one product" in gain
    assert "'idle' to nearest" in idle and "all zero" in idle
    assert "whole-model stage is left out" in stage


def classifier(params, x):
    return 8 * x.mean(1) @ params["out"]


HEAD = rd.Head(classifier, {"out": normal(5, WIDTH, 5)})
BLOCKS = [rd.Block(scanned, NESTED)] * 2


def learn_blocks(config=TUNED, **options):
    results = rd.learn_blocks(BLOCKS, X, FORMAT, key=KEY, config=config, head=HEAD, **options)
    return [result.params for result in results]


def test_blocks_are_aimed_at_their_heads_distribution():
    @jax.jit
    def log_probabilities(first, second):
        hidden = scanned(rd.decode(second), scanned(rd.decode(first), X))
        return jax.nn.log_softmax(classifier(HEAD.params, hidden))

    def divergence(blocks):
        wanted = np.asarray(log_probabilities(NESTED, NESTED))
        return (np.exp(wanted) * (wanted - log_probabilities(*blocks))).sum(-1).mean()

    nearest = [{"layers": [{"w": rd.encode(STACK, FORMAT, axis=1)}]}] * 2
    tuned, solved = divergence(learn_blocks()), divergence(learn_blocks(SOLVED))
    assert tuned < solved < divergence(nearest) / 3


# In the probe, between the blocks, and in the whole-model stage.
@pytest.mark.parametrize("room", [3, 5, 8])
def test_blocks_resume_from_a_store_to_the_same_bits(tmp_path, room):
    store = Disk(tmp_path, room)
    with pytest.raises(OSError, match="No space"):
        learn_blocks(store=store)
    store.room = 100
    assert same_bits(learn_blocks(store=store), learn_blocks())
    assert 100 - store.room == (12 if room == 3 else 12 - room), "finished work was done again"


def test_a_stored_weight_is_refused_once_its_rule_leaves_it_in_float():
    store = {}
    learn_blocks(SOLVED, store=store)
    rules = [("0/layers", None), ("*", FORMAT)]
    with pytest.raises(ValueError, match=r"stored block '0'.* another format"):
        rd.learn_blocks(BLOCKS, X, rules, key=KEY, config=SOLVED, head=HEAD, store=store)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": lambda run, x: run(1, run(0, x))}, "form a chain"),
        ({"config": rd.RoundingConfig()}, "read the head"),
        ({"finished": {"0": NESTED}}, "Resume by store"),
        ({"head": HEAD._replace(apply=lambda params, x: x.sum((1, 2)))}, "Logits are one array"),
    ],
)
def test_stages_that_cannot_run_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        rd.learn_blocks(BLOCKS, X, FORMAT, key=KEY, **{"config": TUNED, "head": HEAD} | options)


@pytest.mark.parametrize(("layout", "tokens"), [("NHWC", 12), ("NCHW", 0)])
def test_a_convolution_is_aimed_only_if_its_channels_come_last(layout, tokens):
    def apply(params, x):
        numbers = layout, "HWIO", layout
        return x + jax.lax.conv_general_dilated(x, params["w"], (1, 1), "SAME", None, None, numbers)

    # As many channels as columns, so that either layout has 12 rows of 4.
    batch = Samples(normal(0, *({"H": 3}.get(axis, 4) for axis in layout)))
    survey = Survey.of(apply, {"w": normal(1, 3, 3, 4, 4)}, batch)
    (layer,) = plan({"": survey}, "int3-g4", None, SOLVED)[""].layers
    assert layer.tokens == tokens
