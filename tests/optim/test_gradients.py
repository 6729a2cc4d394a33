import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import roundel as rd
from tests.optim.trajectories import assert_close, normal, run

W, G = normal(5), normal(8, 5, seed=1)


@pytest.mark.parametrize("max_norm", [0.5, 100.0, np.inf])
def test_one_factor_clips_all_tensors(max_norm):
    tx, grads = rd.clip_grad_norm(max_norm), {"a": G[0], "b": G[1:]}
    factor = min(1, max_norm / np.linalg.norm(G))
    expected = jax.tree.map(lambda g: factor * g, grads)
    assert_close(jax.jit(tx.update)(grads, tx.init(grads))[0], expected)


def test_clipping_takes_zeros_and_large_float16_gradients():
    grads = np.array([[3000, 4000], [0, 0]], np.float16)
    path, _ = run(rd.clip_grad_norm(1.0), np.zeros(2, np.float32), grads)
    assert_close(path, np.array([[0.6, 0.8]] * 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("mode", ["sum", "mean", "running_mean"])
def test_accumulators_follow_the_equations(mode, dtype):
    w, expected = W, []
    for batches in G.reshape(2, 4, 5):
        total = np.zeros(5, dtype)
        for k, g in enumerate(batches, 1):
            total = np.float32(total)
            total = (1 - 1 / k) * total + g / k if mode == "running_mean" else total + g
            total = total.astype(dtype)
        expected += [w, w, w, w := w - np.float32(total) / (4 if mode == "mean" else 1)]
    path, state = run(rd.accumulate_gradients(rd.sgd(1.0), 4, mode, dtype), W, G)
    assert_close(path, np.array(expected))
    assert state.accumulator.dtype == dtype
    assert state.inner.step == 2


def test_only_the_running_mean_holds_large_float16_gradients():
    def last(mode):
        tx = rd.accumulate_gradients(rd.sgd(1.0), 4, mode, "float16")
        return run(tx, 0.0, np.full(4, 4e4, np.float32))[0][-1]

    assert (last("running_mean"), last("mean")) == (-4e4, -np.inf)


def test_groups_take_their_own_optimizers():
    params = {"body": {"bias": W, "kernel": W}, "stem": W}
    tx = rd.param_groups([("stem", None), ("bias", rd.sgd(0.1)), ("*", rd.adamw(0.1))])
    path, _ = run(tx, params, jax.tree.map(lambda _: G, params))
    np.testing.assert_array_equal(path["stem"][-1], W)
    assert_close(path["body"]["bias"], W - 0.1 * G.cumsum(0))
    assert_close(path["body"]["kernel"], run(optax.adamw(0.1, weight_decay=0.01), W, G)[0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rd.clip_grad_norm(float("nan")), "max_norm"),
        (lambda: rd.accumulate_gradients(rd.sgd(), 2.5), "steps"),
        (lambda: rd.accumulate_gradients(rd.sgd(), 2, "average"), "running_mean"),
        (lambda: rd.accumulate_gradients(rd.sgd, 2), "An optax transformation is needed"),
        (lambda: rd.param_groups({"bais": None, "*": rd.sgd()}).init({"bias": W}), "mean 'bias'"),
        (lambda: rd.static_loss_scale(rd.sgd(), 0), "loss_scale"),
        (lambda: rd.dynamic_loss_scale(rd.sgd(), 2, min_scale=4), "min_scale"),
        (lambda: rd.dynamic_loss_scale(rd.sgd(), backoff_factor=2), "backoff_factor"),
        (lambda: rd.scale_loss(jnp.ones(()), rd.sgd().init(W)), "0 loss scales"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
