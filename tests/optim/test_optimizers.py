"""Recorded trajectories, and the IPU's arithmetic, which has none, as equations in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import roundel as rd
from tests import golden
from tests.optim.trajectories import arrays, assert_close, normal, run

W, G = normal(5), normal(12, 5, seed=1)
RATE, MOMENTUM, DECAY, LOSS_SCALE = 0.1, 0.8, 0.05, 128.0


def keywords(settings):
    renamed = {{"lr": "learning_rate", "alpha": "decay"}.get(k, k): v for k, v in settings.items()}
    return dict(zip(("b1", "b2"), renamed.pop("betas", ()), strict=False)) | renamed


@pytest.mark.parametrize("case", golden.cases("optimizers", "torch_"))
def test_torch_vectors(case):
    settings = keywords(case["settings"])
    rates = jnp.array(settings.pop("lr_per_step"))
    tx = getattr(rd, settings.pop("optimizer").lower())(lambda step: rates[step], **settings)
    path, _ = run(tx, arrays(case["inputs"]["params"]), arrays(case["inputs"]["grads"]))
    assert_close(path, arrays(case["expected"]), **case["tolerance"])


@pytest.mark.parametrize("case", golden.cases("optimizers", "poptorch_lamb"))
def test_lamb_vectors(case):
    defaults = case["name"].endswith("defaults")
    tx = rd.lamb() if defaults else rd.lamb(**keywords(case["settings"]))
    path, _ = run(tx, arrays(case["inputs"]["params"]), arrays(case["inputs"]["grads"]))
    assert_close(path, arrays(case["expected"]), **case["tolerance"])


@pytest.mark.parametrize(
    ("tx", "grads", "expected"),
    [
        (rd.rmsprop(1.0, eps=0.01), [0.1], -4.0),
        (rd.adam(1.0, amsgrad=True), [1.0, 0.0], 1 - 1.6697),
        (rd.adamw(1.0), [0.0], 0.99),
    ],
)
def test_places_where_optax_differs(tx, grads, expected):
    assert run(tx, 1.0, np.array(grads))[0][-1] == pytest.approx(expected, abs=1e-4)


def test_uncapped_lamb_is_optax_lamb():
    ours = rd.lamb(RATE, eps=1e-6, weight_decay=0, max_weight_norm=None)
    assert_close(run(ours, 1e6 * W, G)[0], run(optax.lamb(RATE), 1e6 * W, G)[0])


def test_stateless_ipu_sgd_dampens():
    w, expected = W.astype(float), []
    for g in G:
        w = (1 - RATE * 0.7 * DECAY) * w - RATE * 0.7 * g
        expected.append(w)
    path, state = run(rd.sgd(RATE, dampening=0.3, weight_decay=DECAY, dampen_first_step=True), W, G)
    assert_close(path, np.array(expected))
    assert all(leaf.ndim == 0 for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(("nesterov", "dampening"), [(False, 0.3), (True, 0.0)])
def test_separate_ipu_sgd(nesterov, dampening):
    w, v, expected = W.astype(float), 0, []
    for total in (LOSS_SCALE * G).reshape(4, 3, 5).sum(1):
        v = MOMENTUM * v + (1 - dampening) * DECAY * LOSS_SCALE * w
        v = v + (1 - dampening) / 3 * total
        ahead = total / 3 + LOSS_SCALE * DECAY * w + MOMENTUM * v
        w = w - RATE / LOSS_SCALE * (ahead if nesterov else v)
        expected.append(w)
    tx = rd.sgd(
        RATE,
        MOMENTUM,
        nesterov,
        dampening=dampening,
        weight_decay=DECAY,
        dampen_first_step=True,
        velocity_scaling=LOSS_SCALE,
    )
    tx = rd.accumulate_gradients(rd.static_loss_scale(tx, LOSS_SCALE), 3)
    path, state = run(tx, W, LOSS_SCALE * G)
    assert_close(path[2::3], np.array(expected))
    assert_close(optax.tree.get(state, "trace"), v, atol=1e-4)


@pytest.mark.parametrize(
    ("nesterov", "dampening", "mode"), [(False, 0.3, "mean"), (False, 0, "sum"), (True, 0, "mean")]
)
def test_combined_ipu_sgd(nesterov, dampening, mode):
    momenta, decays, scale = [0.8, 0.5, 0.5, 0.9], [0.05, 0.05, 0.2, 0.2], 64.0
    divisor = 3 if mode == "mean" else 1
    w, expected = W.astype(float), []
    c = (1 - dampening) * decays[0] * scale * w
    for batches, momentum, decay in zip(G.reshape(4, 3, 5), momenta, decays, strict=True):
        for g in batches:
            c = c + (1 - dampening) * scale / (LOSS_SCALE * divisor) * (LOSS_SCALE * g)
        ahead = scale * (batches.sum(0) / divisor + decay * w) + momentum * c
        expected += [w, w, w := w - RATE / scale * (ahead if nesterov else c)]
        c = momentum * c + (1 - dampening) * decay * scale * w
    tx = rd.sgd(
        RATE,
        rd.variable(momenta[0]),
        nesterov,
        dampening=dampening,
        weight_decay=lambda update: jnp.array(decays)[update],
        dampen_first_step=True,
        velocity_scaling=scale,
        combined_steps=3,
        combined_mode=mode,
    )
    tx = rd.static_loss_scale(tx, LOSS_SCALE)
    path, state = run(tx, W, LOSS_SCALE * G, momentum=np.repeat(momenta, 3))
    assert_close(path, np.array(expected))
    assert sum(leaf.shape == W.shape for leaf in jax.tree.leaves(state)) == 1 + nesterov


def test_combined_sgd_follows_torchs_first_step_and_a_mask():
    settings = {"dampening": 0.3, "weight_decay": DECAY, "mask": {"a": True, "b": False}}
    params, grads = {"a": W, "b": W}, {"a": G, "b": G}
    combined = rd.sgd(RATE, MOMENTUM, combined_steps=2, **settings)
    separate = rd.accumulate_gradients(rd.sgd(RATE, MOMENTUM, **settings), 2)
    assert_close(run(combined, params, grads)[0], run(separate, params, grads)[0])


@pytest.mark.parametrize("combined_steps", [None, 1])
def test_changing_the_velocity_scale_keeps_the_trajectory(combined_steps):
    tx = rd.sgd(RATE, MOMENTUM, velocity_scaling=rd.variable(1), combined_steps=combined_steps)
    path, _ = run(tx, W, G, velocity_scaling=np.repeat([1.0, 64.0, 3.0], 4))
    assert_close(path, run(optax.sgd(RATE, MOMENTUM), W, G)[0])


def test_velocity_scaling_saves_a_float16_velocity_from_underflow():
    def last(**settings):
        return run(rd.sgd(1e8, MOMENTUM, **settings), 0 * W, 1e-9 * G)[0][-1]

    assert_close(last(accumulator_dtype="float16", velocity_scaling=2**20), last(), atol=1e-3)
    assert np.abs(last(accumulator_dtype="float16") - last()).max() > 0.1


@pytest.mark.parametrize("centered", [False, True])
def test_tensorflow_rmsprop(centered):
    w, s, m, b, expected = W.astype(float), 1, 0, 0, []
    rates = np.repeat([0.1, 0.02], 6)
    for g, rate in zip(G, rates, strict=True):
        g = g + DECAY * w
        s, m = 0.9 * s + 0.1 * g**2, 0.9 * m + 0.1 * g
        b = MOMENTUM * b + rate * g / np.sqrt(s - centered * m**2 + 0.01)
        expected.append(w := w - b)
    settings = {"centered": centered, "momentum": MOMENTUM, "weight_decay": DECAY}
    tx = rd.rmsprop(rd.variable(0), 0.9, 0.01, tf_variant=True, **settings)
    assert_close(run(tx, W, G, learning_rate=rates)[0], np.array(expected))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_adamw_without_bias_correction_in_each_dtype(dtype):
    w, m, s, expected = W, 0, 0, []
    for g in G:
        m = (0.9 * np.float32(m) + 0.1 * g).astype(dtype)
        s = (0.999 * np.float32(s) + 0.001 * g**2).astype(np.float32)
        w = w - RATE * (np.float32(m) / (np.sqrt(s) + 1e-8) + 0.01 * w)
        expected.append(w)
    path, state = run(rd.adamw(RATE, bias_correction=False, mu_dtype=dtype), W, G)
    # Here a step reads the new moment before it is narrowed.
    assert_close(path, np.array(expected), atol=1e-6 if dtype == np.float32 else 1e-3)
    assert_close(np.float32(optax.tree.get(state, "mu")), np.float32(m))


@pytest.mark.parametrize(
    ("tx", "dtypes"),
    [
        (rd.sgd(momentum=0.9, accumulator_dtype="float16"), {"trace": "float16"}),
        (
            rd.adam(amsgrad=True, nu_dtype=jnp.bfloat16),
            {"mu": "float32", "nu": "bfloat16", "nu_max": "bfloat16"},
        ),
        (rd.lamb(mu_dtype=np.float16), {"mu": "float16", "nu": "float32"}),
        (
            rd.rmsprop(centered=True, momentum=0.9, nu_dtype="float16", mu_dtype="bfloat16"),
            {"mu": "bfloat16", "nu": "float16", "trace": "float32"},
        ),
    ],
)
def test_each_buffer_keeps_its_dtype(tx, dtypes):
    weights = jnp.zeros(3, jnp.bfloat16)
    updates, state = jax.eval_shape(lambda w: tx.update(w, tx.init(w), w), weights)
    assert updates.dtype == jnp.float32
    assert {name: optax.tree.get(state, name).dtype.name for name in dtypes} == dtypes


def test_half_precision_adam_survives_zero_tiny_and_huge_gradients():
    grads = np.array([[0, 1e-3, 3e4], [0, 0, 3e4]], np.float16)
    path, state = run(rd.adam(1.0, nu_dtype="float16"), np.zeros(3, np.float16), grads)
    assert path[-1, 0] == 0
    assert np.all((path[-1, 1:] < -1) & (path[-1, 1:] > -2.5))
    assert np.isfinite(optax.tree.get(state, "nu")).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rd.sgd(-1.0), "learning_rate"),
        (lambda: rd.sgd("1e-3"), "learning_rate must be a number"),
        (lambda: rd.sgd(nesterov=True), "nesterov needs momentum"),
        (lambda: rd.sgd(0.1, 0.9, True, dampening=0.1), "no dampening"),
        (lambda: rd.sgd(velocity_scaling=0), "velocity_scaling"),
        (lambda: rd.sgd(combined_steps=0), "combined_steps"),
        (lambda: rd.sgd(combined_mode="sum"), "needs combined_steps"),
        (lambda: rd.adam(b2=1.0), "b2"),
        (lambda: rd.adam(b1=(0.9, 0.99)), "b1 must be a number"),
        (lambda: rd.adamw(weight_decay=rd.variable(float("nan"))), "weight_decay"),
        (lambda: rd.adam(mu_dtype="int8"), "quantize_state"),
        (lambda: rd.rmsprop(decay=1.5), "decay"),
        (lambda: rd.lamb(max_weight_norm=-1), "max_weight_norm"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
