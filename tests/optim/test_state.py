from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import roundel as rd
from tests.optim.trajectories import assert_close, assert_same, normal, run

W, G = normal(4, 64), normal(20, 4, 64, seed=1)


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def stored_formats(state):
    leaves = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, rd.QArray))
    return [str(x.format) if isinstance(x, rd.QArray) else None for x in leaves if x.ndim]


@pytest.mark.parametrize("shape", [(256, 256), (3, 3, 64, 10), (1000, 3), (65, 65)])
def test_eight_bit_adam_takes_at_most_2_2_bytes_a_weight(shape):
    state = jax.eval_shape(rd.quantize_state(rd.adam()).init, np.zeros(shape, np.float32))
    assert 2 < nbytes(state) / np.prod(shape) <= 2.2


@pytest.mark.parametrize(
    "tx",
    [
        rd.adamw(0.01, amsgrad=True),
        rd.sgd(0.01, 0.9, combined_steps=2),
        optax.adagrad(0.01),
        optax.adan(0.01),
        optax.sm3(0.01),
        optax.adafactor(0.01, min_dim_size_to_factor=2),
    ],
)
def test_any_optimizer_keeps_its_trajectory(tx):
    exact, coded = run(tx, W, G)[0][-1], run(rd.quantize_state(tx), W, G)[0][-1]
    assert 0 < np.linalg.norm(coded - exact) < 0.05 * np.linalg.norm(exact - W)


@pytest.mark.parametrize(
    ("format", "rounding"),
    [
        ("int8-g64-absmax-f32", rd.stochastic),
        ("int8-g64", rd.nearest),
        ("bfp8", rd.nearest),
        ("mxfp4", rd.stochastic),
    ],
)
def test_a_tiny_second_moment_does_not_blow_a_step_up(format, rounding):
    grads = np.zeros((30, 64), np.float32)
    grads[:, 0], grads[0, 1:] = 1, np.geomspace(1e-6, 1, 63)
    path, _ = run(rd.quantize_state(optax.adam(1.0), format, rounding), 0 * grads[0], grads)
    steps = np.abs(np.diff(path, axis=0))
    # At worst the first moment rounds up by one code while the second rounds down by one.
    assert steps.max() < (2 if "8" in format else 4)
    assert steps[:, grads[0] <= 1e-3].max() < 1.1 or "8" not in format


@pytest.mark.parametrize("format", ["bfp8", "mxfp8", "nvfp4", "int8-g64", "int8-asym-bf16"])
def test_a_slowly_growing_moment_is_not_clipped_to_a_stall(format):
    grads = np.full((1000, 1024), 1e-4, np.float32)
    _, state = run(rd.quantize_state(rd.adam(), format), grads[0], grads)
    nu = optax.tree.get(rd.dequantize_state(state), "nu")
    assert np.mean(nu) / 1e-8 == pytest.approx(1 - 0.999**1000, rel=0.25)


def test_centered_rmsprop_keeps_a_positive_variance():
    tx, grads = rd.rmsprop(0.01, 0.5, centered=True), 1 + 0.02 * G
    exact, coded = run(tx, W, grads)[0][-1], run(rd.quantize_state(tx), W, grads)[0][-1]
    assert np.linalg.norm(coded - exact) < 0.2 * np.linalg.norm(exact - W)


def test_rules_choose_by_buffer_and_by_parameter():
    params, grads = {"bias": W[0], "kernel": W}, {"bias": G[:, 0], "kernel": G}
    rules = [("bias", None), ("nu", "bfloat16"), ("*", "mxfp8")]
    path, state = run(rd.quantize_state(rd.adam(), rules), params, grads)
    assert stored_formats(state.inner) == [None, "mxfp8_e4m3", None, "bfloat16"]
    assert_close(path["bias"], run(rd.adam(), W[0], G[:, 0])[0], atol=1e-7)


def test_variables_and_other_wrappers_storage_are_left_alone():
    inner = rd.with_shadow(rd.sgd(rd.variable(0.1), 0.9), "bfp8", [("*", None)])
    state = rd.quantize_state(optax.chain(rd.bfp_shadow(), inner), "mxfp4").init(W)
    state = rd.set_hyperparams(state, learning_rate=0.3)
    assert stored_formats(state).count("mxfp4") == 1
    assert rd.narrow_params(W, state).shape == W.shape
    assert optax.tree.get(state, "learning_rate") == np.float32(0.3)


def test_dequantized_state_fits_the_bare_optimizer():
    tx = optax.chain(optax.identity(), rd.quantize_state(rd.adam(), "float32"))
    bare = run(optax.chain(optax.identity(), rd.adam()), W, G)[1]
    assert_close(rd.dequantize_state(run(tx, W, G)[1]), bare)


def test_noise_differs_by_leaf_step_and_seed():
    def traces(seed):
        tx = rd.quantize_state(optax.trace(0.0), "fixed8.0", seed=seed)
        update, state, found = jax.jit(tx.update), tx.init([W, W]), []
        for _ in range(2):
            state = update([0 * W + 0.5] * 2, state)[1]
            found += rd.dequantize_state(state).trace
        return found

    found = traces(0) + traces(1)
    assert len({np.asarray(trace).tobytes() for trace in found}) == 8
    assert np.mean(found) == pytest.approx(0.5, abs=0.04)


def test_a_second_moment_of_ones_own_can_be_named():
    class Mine(NamedTuple):
        squares: jax.Array

    w = jnp.array([1.0, 1e-4])
    tx = optax.GradientTransformation(lambda _: Mine(w * w), lambda g, state, _: (g, Mine(g)))
    plain, named = (rd.quantize_state(tx, second_moments=names) for names in ([], ["squares"]))
    assert rd.dequantize_state(plain.init(w)).squares[1] == 0
    assert rd.dequantize_state(named.init(w)).squares[1] > 0
    with pytest.raises(ValueError, match="square'"):
        rd.quantize_state(tx, second_moments="square").init(w)


def test_bfloat16_weights_learn_by_stochastic_rounding_with_no_float32_copy():
    w, grads = jnp.ones(1024, jnp.bfloat16), np.ones((200, 1024), jnp.bfloat16)
    tx = rd.quantize_state(rd.adam(1e-3), "bfloat16")
    path, state = run(rd.on_grid(tx, "bfloat16"), w, grads)
    assert path.dtype == jnp.bfloat16
    assert np.float32(path[-1]).mean() == pytest.approx(0.8, abs=0.005)
    assert nbytes(state) < 4.1 * w.size
    assert_same(run(rd.on_grid(tx, "bfloat16", rd.nearest), w, grads)[0][-1], w)
