"""`stacked=`: the oracle is the same optimizer on a tree with a leaf for each layer."""

import re

import jax
import numpy as np
import optax
import pytest
from flax import serialization

import roundel as rd
from tests.meshes import KINDS, bits, on
from tests.optim.trajectories import assert_close, assert_same, normal

# Layers in front, layers in the middle with experts in front, stacked scalars, and no stack.
SHAPES = {"bias": (3, 8), "experts": (2, 4, 2, 8), "gain": (2,), "head": (4, 8)}
STACKED = {"experts": (0, -2), "bias": 0, "gain": 0}
AXES = {"bias": (0,), "experts": (0, 2), "gain": (0,), "head": ()}
TILES, NEAREST = rd.BFP(3, (4, 4)), rd.nearest


def uneven(seed):
    """Each layer is a hundred times smaller than the one before."""

    def leaf(name):
        shape = SHAPES[name]
        counts = [n if axis in AXES[name] else 1 for axis, n in enumerate(shape)]
        sizes = 0.01 ** np.arange(np.prod(counts)).reshape(counts)
        return (normal(*shape, seed=seed) * sizes).astype(np.float32)

    return {name: leaf(name) for name in SHAPES}


def unstacked(tree):
    def layers(name):
        x, axes = np.asarray(tree[name]), AXES[name]
        x = np.moveaxis(x, axes, range(len(axes)))
        return [np.asarray(x[index]) for index in np.ndindex(x.shape[: len(axes)])]

    return {name: layers(name) for name in tree}


def two_steps(tx, params, grads, read):
    def step(carry, _):
        params, state = carry
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    def whole(params):
        (params, state), _ = jax.lax.scan(step, (params, tx.init(params)), length=2)
        return read(params, state)

    return jax.jit(whole)(params)


def both_widths(params, state):
    return rd.narrow_params(params, state), rd.wide_params(params, state)


def weights(params, state):
    return [params]


def moments(params, state):
    return rd.dequantize_state(state)[0][1:]


# Rates and decays are powers of two, so that fusing a product with a sum changes no bit.
SGD = optax.sgd(0.25)
CASES = {
    "bfp_shadow": (
        lambda **o: optax.chain(rd.bfp_shadow(3, 7, (4, 4), NEAREST, **o), SGD),
        both_widths,
    ),
    "with_shadow": (
        lambda **o: rd.with_shadow(SGD, TILES, "nvfp4", NEAREST, **o),
        both_widths,
    ),
    "quantize_gradients": (lambda **o: rd.quantize_gradients(TILES, NEAREST, **o), weights),
    "quantize_state": (
        lambda **o: rd.quantize_state(optax.adam(0.25, 0.5, 0.5), rounding=NEAREST, **o),
        moments,
    ),
    "fixed_point_sgd": (
        lambda **o: rd.fixed_point_sgd(0.25, TILES, 0.5, rounding=NEAREST, **o),
        weights,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_stacked_layers_get_the_bits_of_separate_ones(name):
    build, read = CASES[name]
    params, grads = uneven(0), uneven(1)
    found = two_steps(build(stacked=STACKED), params, grads, read)
    expected = two_steps(build(), unstacked(params), unstacked(grads), read)
    assert_same([unstacked(tree) for tree in found], list(expected))
    assert all(np.any(layer) for tree in found for layer in tree["bias"])


def test_lamb_has_a_trust_ratio_for_each_layer():
    params, grads = uneven(0), uneven(1)
    [found] = two_steps(rd.lamb(0.1, stacked=STACKED), params, grads, weights)
    [expected] = two_steps(rd.lamb(0.1), unstacked(params), unstacked(grads), weights)
    assert_close(unstacked(found), expected, atol=0)


def test_each_layer_has_its_own_noise():
    tx, halves = rd.quantize_gradients("fixed4.0", stacked={"*": (0, 1)}), np.full((2, 2, 64), 0.5)
    rounded, _ = jax.jit(lambda x: tx.update(x, tx.init(x)))(halves)
    assert len(np.unique(rounded.reshape(4, 64), axis=0)) == 4
    assert abs(rounded.mean() - 0.5) < 0.1


def stacks(state):
    nodes = jax.tree.leaves_with_path(state, rd.is_buffer)
    return {rd.rules.path_name(path): x.axes for path, x in nodes if hasattr(x, "axes")}


def test_buffers_of_other_shapes_than_their_parameter_keep_its_layers():
    params, stacked = {"w": np.ones((8, 2, 16), np.float32)}, {"w": 1}
    factored = optax.scale_by_factored_rms(min_dim_size_to_factor=8)
    state = jax.eval_shape(rd.quantize_state(factored, stacked=stacked).init, params)
    assert stacks(state) == {"inner/v_row/w": (1,), "inner/v_col/w": (0,)}
    state = jax.eval_shape(rd.quantize_state(optax.scale_by_lbfgs(3), stacked=stacked).init, params)
    assert stacks(state)["inner/diff_updates_memory/w"] == (2,)


def test_a_whole_path_wins_and_one_argument_serves_each_group():
    ones = np.ones((2, 8), np.float32)
    params = {"bias": ones, "layers": {"bias": ones}, "other": ones}
    tx = rd.with_shadow(SGD, TILES, TILES, stacked={"bias": (), "layers/bias": 0, "other": 1})
    state = jax.eval_shape(rd.param_groups([("other", None), ("*", tx)]).init, params)
    assert list(stacks(state).items()) == [("inner_states/1/inner_state/wide/layers/bias", (0,))]


@pytest.mark.parametrize(
    ("stacked", "error", "message"),
    [
        (0, TypeError, "maps paths to axes"),
        ("bias", TypeError, "maps paths to axes"),
        ({"bias": True}, TypeError, "True is no axis"),
        ({"bais": 0}, ValueError, "Did you mean 'bias'"),
        ({"*": 0, "b*": 1}, ValueError, "narrower pattern first"),
        ({"gain": 1}, ValueError, "'gain' the axes (1,), but its shape is (2,)"),
        ({"bias": (0, -2)}, ValueError, "at most once"),
    ],
)
def test_bad_axes_are_refused(stacked, error, message):
    for build, _ in CASES.values():
        with pytest.raises(error, match=re.escape(message)):
            jax.eval_shape(build(stacked=stacked).init, uneven(0))


def test_a_quantizers_axis_is_one_of_a_layer():
    tx = rd.quantize_gradients(rd.Quantizer("mxfp4", axis=1), stacked={"*": 0})
    with pytest.raises(ValueError, match="rank 1"):
        tx.init(uneven(0)["bias"])


def stored(**options):
    inner = rd.quantize_state(optax.sgd(0.25, 0.5), **options)
    return rd.with_shadow(inner, TILES, rd.BFP(7, (4, 4)), **options)


def test_checkpoints_keep_their_stacking_and_an_older_one_is_stored_anew():
    params = {"bias": uneven(0)["bias"]}
    before, after = stored(), stored(stacked={"bias": 0})
    old = jax.jit(before.init)(params)
    _, state = jax.jit(after.update)(params, old, params)
    like = jax.eval_shape(after.init, params)
    assert jax.tree.structure(state) == jax.tree.structure(like)
    assert bits(serialization.from_bytes(like, serialization.to_bytes(state))) == bits(state)
    with pytest.raises(ValueError, match="the stacked= that it was saved with"):
        serialization.from_bytes(like, serialization.to_bytes(old))


@jax.jit
def first_step(w):
    tx, params = stored(stacked={"w": 1}), {"w": w}
    return tx.update(params, tx.init(params), params)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stacked_axis_may_be_sharded(kind):
    spread = on(kind, (2, 2), normal(8, 2, 4), "rows", "columns")
    updates, state = first_step(spread)
    assert bits((updates, state)) == bits(first_step(normal(8, 2, 4)))
    wanted = rd.buffer_sharding(state.wide["w"], spread.sharding).layers.codes
    assert wanted.spec == jax.P("columns", "rows", None)
    assert state.wide["w"].layers.codes.sharding.is_equivalent_to(wanted, 3)
