import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import roundel as rd
from tests import golden
from tests.optim.trajectories import arrays, assert_close, normal, run

SHORT = {"n_epochs": 4, "init_lr": 0.1, "batch_per_epoch": 2}


@pytest.mark.parametrize("case", golden.cases("optimizers", "evit_lr"))
def test_schedule_vectors(case):
    settings, expected = dict(case["settings"]), case["expected"]
    if "warmup_steps" in settings:
        epoch = {"batch_per_epoch": settings.pop("warmup_steps"), "warmup_epochs": 1}
        settings |= {"n_epochs": 1, "lr_schedule_name": "constant", **epoch}
    if case["name"].endswith("beyond_run"):
        # The original takes a restart that it never reaches.
        with pytest.raises(ValueError, match="restart_epochs"):
            rd.RunConfig(**settings)
        del settings["restart_epochs"]
    config, rates = rd.RunConfig(**settings), np.array(expected["lr"])
    if case["name"].endswith("past_end"):
        rates[config.total_steps :] = 0  # The original climbs again.
    with jax.enable_x64():
        steps = np.arange(len(rates))
        assert_close(jax.jit(config.learning_rate)(steps), rates, **case["tolerance"])
        if "progress" in expected:
            progress = np.array(expected["progress"])
            assert_close(jax.jit(config.progress)(steps), progress, **case["tolerance"])


@pytest.mark.parametrize("case", golden.cases("optimizers", "evit_epoch"))
def test_epoch_vectors(case):
    config = rd.RunConfig(init_lr=1, batch_per_epoch=7, **case["settings"])
    starts = [7 * epoch for epoch in case["inputs"]["epoch"]]
    assert case["expected"] == {
        "label": [config.epoch_label(start + 6) for start in starts],
        "remaining_before": [config.remaining_epochs(start) for start in starts],
        "remaining_after": [config.remaining_epochs(start + 7) for start in starts],
    }


@pytest.mark.parametrize("case", golden.cases("optimizers", "evit_full_step"))
def test_full_step_vectors(case):
    config = rd.RunConfig(**case["settings"])
    tx, params = config.optimizer(), arrays(case["inputs"]["params"])

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), {"params": params, "ema": config.evaluation_params(params, state)}

    _, path = jax.lax.scan(step, (params, tx.init(params)), arrays(case["inputs"]["grads"]))
    expected = {name: arrays(values) for name, values in case["expected"].items()}
    assert_close(path, expected, **case["tolerance"])


def test_a_skipped_step_still_advances_the_schedule_and_the_ema():
    config = rd.RunConfig(
        **SHORT,
        optimizer_name="SGD",
        optimizer_params={"momentum": 0},
        grad_clip=1,
        ema_decay=0.5,
        ema_warmup_steps=0,
    )
    tx = config.optimizer(lambda inner: rd.static_loss_scale(inner, 8))
    path, state = run(tx, 0.0, np.array([80, np.inf, 4], np.float32))
    last = -0.1 - 0.5 * 0.05 * (1 + np.cos(np.pi / 4))
    assert_close(path, np.array([-0.1, -0.1, last]))
    assert_close(state.ema, (-0.075 + last) / 2)
    assert state.step == 3


def test_decay_exemptions_find_flax_names():
    params = {"BatchNorm_0": {"scale": 1.0}, "Dense_0": {"bias": 1.0, "kernel": 1.0}}
    config = rd.RunConfig(**SHORT, weight_decay=1, no_wd_keys=["norm", "dense_0.bias", "scale"])
    path, _ = run(config.optimizer(), params, jax.tree.map(lambda _: np.zeros(1), params))
    assert_close([leaf[0] for leaf in jax.tree.leaves(path)], [1, 1, 0.9])
    with pytest.raises(ValueError, match=r"no_wd_keys has 'bais'.*Did you mean 'bias'"):
        dataclasses.replace(config, no_wd_keys="bais").optimizer().init(params)


def test_overrides_reach_the_optimizer_and_no_other():
    w, grads = normal(3), normal(4, 3, seed=1)
    plain = rd.RunConfig(**SHORT, lr_schedule_name="constant", optimizer_name="adam")
    overrides = {"betas": [0.5, 0.6], "eps": "1e-2", "amsgrad": True}
    changed = dataclasses.replace(plain, optimizer_params=overrides)
    for config, tx in [
        (changed, rd.adam(0.1, 0.5, 0.6, 0.01, amsgrad=True)),
        (plain, rd.adam(0.1)),
    ]:
        assert_close(run(config.optimizer(), w, grads)[0], run(tx, w, grads)[0])


def test_the_ema_covers_other_state_and_can_be_donated():
    config = rd.RunConfig(**SHORT, ema_decay=0.9, ema_warmup_steps=3)
    average = config.update_ema({"mean": 1.0, "seen": 1}, {"mean": 0.0, "seen": 7}, 3)
    assert_close(average, {"mean": 0.9 * (1 - np.exp(-1)), "seen": 7})
    tx, w = config.optimizer(), jnp.ones(3)
    jax.jit(lambda w, state: tx.update(w, state, w), donate_argnums=(0, 1))(w, tx.init(w))
    assert w.is_deleted()


def test_batch_norm_is_reset_before_each_size():
    layer, asked = linen.BatchNorm(use_running_average=True), []
    variables = layer.init(jax.random.key(0), np.zeros((1, 1), np.float32))

    def batches(size, batch_size):
        asked.append((size, batch_size))
        return (np.full((batch_size, size, 1), size + i, np.float32) for i in itertools.count())

    reset = {"reset_bn": True, "reset_bn_size": 5, "reset_bn_batch_size": 4}
    config = rd.RunConfig(**SHORT, **reset, eval_image_size=[2, 3])
    means = {s: v["batch_stats"]["mean"] for s, v in config.evaluations(layer, variables, batches)}
    assert_close(means, {2: 2.2, 3: 3.2})
    assert list(rd.RunConfig(**SHORT).evaluations(layer, variables, batches)) == [(None, variables)]
    assert asked == [(2, 4), (3, 4)]


def test_a_file_as_people_write_it(tmp_path):
    text = "n_epochs: 4\ninit_lr: 1e-1\nweight_decay: 0\nno_wd_keys:\noptimizer_name: AdamW\n"
    (tmp_path / "run.yaml").write_text(text + "optimizer_params: {}\neval_image_size: null\n")
    config = rd.RunConfig.from_file(tmp_path / "run.yaml", batch_per_epoch=2)
    assert config == rd.RunConfig(**SHORT) == rd.RunConfig.from_dict(config.to_dict())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_epochs": True}, "n_epochs must be a whole number"),
        ({"n_epochs": 0}, "n_epochs must be positive"),
        ({"warmup_lr": -1}, "warmup_lr"),
        ({"ema_decay": 1}, "ema_decay"),
        ({"restart_epochs": [4]}, r"below n_epochs \(4\)"),
        ({"restart_epochs": [2, 2]}, "distinct"),
        ({"restart_epochs": 2, "lr_schedule_name": "constant"}, "needs the cosine"),
        ({"optimizer_params": {"momentum": 0.9}}, "adamw has no use for momentum"),
        ({"optimizer_params": {"beta": [0, 0]}}, "Did you mean 'betas'"),
        ({"optimizer_params": {"betas": [1, 0]}}, "b1"),
        ({"warmup_epoch": 1}, "Did you mean 'warmup_epochs'"),
        ({"batch_per_epoch": None}, "batch_per_epoch is not set"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        rd.RunConfig.from_dict(SHORT | settings).optimizer()


def test_decay_exemptions_may_name_frozen_parameters():
    params = {"norm": 1.0, "kernel": 1.0}
    config = rd.RunConfig(**SHORT, weight_decay=1, no_wd_keys=["norm"])
    tx = config.optimizer(lambda inner: rd.param_groups([("norm", None), ("*", inner)]))
    path, _ = run(tx, params, jax.tree.map(lambda _: np.zeros(1), params))
    assert_close([path["norm"][0], path["kernel"][0]], [1, 0.9])
