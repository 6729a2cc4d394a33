import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import roundel as rd
from tests.golden import array, cases


def trajectory(tx, params, gradients):
    def step(carry, gradient):
        updates, state = tx.update(gradient, carry[1], carry[0])
        carry = optax.apply_updates(carry[0], updates), state
        return carry, carry

    return jax.jit(lambda p, g: jax.lax.scan(step, (p, tx.init(p)), g)[1])(params, gradients)


def orthonormal(seed, *shape):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=shape))[0].astype(np.float32)


@pytest.mark.parametrize("case", cases("learned-round", "sign_sgd/"))
def test_sign_sgd_matches_brevitas(case):
    options = {k: v for k, v in case["settings"].items() if k not in ("dtype", "lr", "schedule")}
    rate = case["settings"]["lr"]
    if "schedule" in case["settings"]:
        rate = optax.linear_schedule(rate, 0.0, case["settings"]["schedule"]["total_iters"])
    inputs, expected = case["inputs"], case["expected"]
    tx = rd.sign_sgd(rate, **options)
    params, states = trajectory(tx, array(inputs["param"]), array(inputs["grads"]))
    np.testing.assert_allclose(params, expected["params_after_step"], atol=1e-6)
    if "momentum_buffer" in expected:
        np.testing.assert_allclose(states.momentum, expected["momentum_buffer"], atol=1e-5)


@pytest.mark.parametrize("case", cases("learned-round", "cayley_sgd/"))
def test_cayley_sgd_matches_brevitas(case):
    tx, inputs = rd.cayley_sgd(case["settings"]["lr"]), case["inputs"]
    params, _ = trajectory(tx, array(inputs["param"]), array(inputs["grads"]))
    np.testing.assert_allclose(params, case["expected"]["params_after_step"], atol=1e-4)


@pytest.mark.parametrize("shape", [(16, 16), (16, 5), (5, 16), (3, 8, 8)])
def test_cayley_sgd_stays_orthonormal_over_a_long_run_at_a_high_rate(shape):
    wide = shape[-2] < shape[-1]
    start = orthonormal(0, *shape[::-1]).T if wide else orthonormal(0, *shape)
    gradients = np.random.default_rng(1).normal(size=(2000, *shape)).astype(np.float32)
    path = np.float64(trajectory(rd.cayley_sgd(1.5, momentum=0.9), start, gradients)[0])
    gram = path @ path.mT if wide else path.mT @ path
    assert np.abs(gram - np.eye(min(shape[-2:]))).max() < 1e-5
    assert np.abs(path[-1] - start).max() > 0.3


def test_cayley_sgd_finds_the_procrustes_solution_and_momentum_speeds_it_up():
    pull = np.random.default_rng(2).normal(size=(8, 3)).astype(np.float32)
    left, _, right = np.linalg.svd(pull, full_matrices=False)
    gradients = np.broadcast_to(-pull, (400, 8, 3))

    def distances(momentum):
        path, _ = trajectory(rd.cayley_sgd(0.005, momentum), orthonormal(3, 8, 3), gradients)
        return np.abs(path - left @ right).max((1, 2))

    plain, fast = distances(0.0), distances(0.9)
    assert fast[-1] < 1e-4
    assert fast[150] < plain[150] / 10


def test_both_take_injected_hyperparameters():
    x, gradients = orthonormal(0, 4, 4), orthonormal(1, 3, 4, 4)
    for factory in (rd.sign_sgd, rd.cayley_sgd):
        injected = optax.inject_hyperparams(factory)(learning_rate=0.1, momentum=0.5)
        expected = trajectory(factory(0.1, 0.5), x, gradients)[0]
        np.testing.assert_allclose(trajectory(injected, x, gradients)[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: rd.sign_sgd(-1.0), "learning_rate"),
        (lambda: rd.sign_sgd(float("nan")), "learning_rate"),
        (lambda: rd.sign_sgd(momentum=-0.1), "momentum"),
        (lambda: rd.sign_sgd(weight_decay=-0.1), "weight_decay"),
        (lambda: rd.sign_sgd(nesterov=True), "nesterov"),
        (lambda: rd.sign_sgd(momentum=0.9, dampening=0.1, nesterov=True), "nesterov"),
        (lambda: rd.sign_sgd(weight_decay=0.1).update(1.0, None), "needs the parameters"),
        (lambda: rd.cayley_sgd().init({"bias": jnp.ones(3)}), "bias"),
        (lambda: rd.cayley_sgd().init(jnp.eye(2, dtype=jnp.bfloat16)), "float32"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse()
