from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import roundel as rd
from tests.learned.toys import (
    HELD_OUT,
    INPUTS,
    KEY,
    PARAMS,
    PLAIN,
    TARGETS,
    error,
    layer,
    learn,
    nearest,
    normal,
    same_bits,
)


@pytest.mark.parametrize("format", ["int3-g16", "bfp3", "fixed4.3", "mxfp4", "nvfp4"])
def test_every_kind_of_format_beats_nearest_on_held_out_inputs(format):
    learned, history = learn(format)
    assert learned["w"].format == rd.parse_format(format)
    assert learned["bias"] is PARAMS["bias"]
    assert error(learned) < 0.85 * error(nearest(format))
    # The scores are those of the stored bits, on the first two batches.
    assert float(history.final_score) == pytest.approx(error(learned, INPUTS[:16]), rel=1e-4)
    assert history.nearest_score == pytest.approx(error(nearest(format), INPUTS[:16]), rel=1e-4)


def test_the_history_tells_which_steps_were_scored():
    _, history = learn()
    assert np.isfinite(history.loss).tolist() == [True] * 60
    assert (np.flatnonzero(np.isfinite(history.score)) + 1).tolist() == [50, 60]
    assert history.final_score == history.score[history.final_step - 1] == np.nanmin(history.score)


def test_the_key_alone_decides_the_bits():
    assert same_bits(learn(), learn(key=jax.random.PRNGKey(0)))
    assert not same_bits(learn()[0], learn(key=jax.random.key(1))[0])


def test_it_runs_under_jit_and_vmap():
    fit = jax.jit(jax.vmap(lambda key, params: learn(key=key, params=params), (0, None)))
    learned, history = fit(jnp.stack([KEY, jax.random.key(1)]), PARAMS)
    assert learned["w"].shape == (2, 32, 32)
    np.testing.assert_allclose(history.final_score[0], learn()[1].final_score, rtol=0.05)


@pytest.mark.parametrize("start", ["nearest", "gptq"])
def test_data_fed_in_parts_gives_the_same_bits(start, monkeypatch):
    whole = learn(config=replace(PLAIN, start=start))
    loop, sizes = rd.learned.samples._loop, []

    def watched(*args):
        sizes.append(sum(x.nbytes for x in jax.tree.leaves(args[3])))
        return loop(*args)

    monkeypatch.setattr(rd.learned.samples, "_loop", watched)
    assert same_bits(whole, learn(config=replace(PLAIN, start=start, device_bytes=50_000)))
    assert len(sizes) >= 20
    assert max(sizes) <= 50_000 < INPUTS.nbytes + TARGETS.nbytes


@pytest.mark.parametrize("name", ["autoround", "brevitas_llm_scales", "brevitas_vision"])
def test_presets_beat_nearest(name):
    format = "int3-g16-asym" if name == "autoround" else "int3-g16"
    learned, _ = learn(format, rd.RoundingConfig.preset(name))
    assert error(learned) < 0.9 * error(nearest(format))
    moved = not np.array_equal(learned["w"].scale, nearest(format)["w"].scale)
    assert moved == (name != "brevitas_vision")


def test_a_run_that_goes_wrong_returns_its_start_unless_told_not_to():
    uphill = replace(PLAIN, offsets=rd.Tuning('sign_sgd {"maximize": true}'), scales=None)
    learned, history = learn(config=uphill)
    assert same_bits(learned, nearest("int3-g16"))
    assert history.final_step == 0
    learned, history = learn(config=replace(uphill, keep_best=False))
    assert error(learned) > 2 * error(nearest("int3-g16"))
    assert history.final_step == 60


def test_zero_steps_is_nearest_rounding():
    learned, history = learn(config=replace(PLAIN, steps=0))
    assert same_bits(learned, nearest("int3-g16"))
    assert history.loss.shape == (0,)


@pytest.mark.parametrize("format", ["int3-g16", "mxfp4", "nvfp4"])
def test_zero_and_tiny_groups_stay_finite(format):
    weight = PARAMS["w"] * np.float32([0, 1e-7, 1e-30, *[1] * 29])
    learned, history = learn(format, params=PARAMS | {"w": weight})
    assert history.skipped_steps == 0
    assert history.final_score < history.nearest_score
    assert np.abs(rd.decode(learned["w"])[:, :3]).max() < 1e-4


def test_a_nan_sample_skips_only_its_own_steps():
    targets = TARGETS.copy()
    targets[20] = np.nan
    learned, history = learn(targets=targets)
    assert history.skipped_steps == np.isnan(history.loss).sum() == 15
    assert error(learned) < error(nearest("int3-g16"))


def test_a_nan_loss_is_an_error():
    with pytest.raises(ValueError, match="The loss is nan"):
        learn(targets=TARGETS * np.nan)
    no_slope = replace(PLAIN, loss=lambda guess, truth: jnp.sqrt(0 * guess).sum())
    with pytest.raises(ValueError, match="None of the 60 steps"):
        learn(config=no_slope)


@pytest.mark.parametrize(
    ("precision", "size"), [("bfloat16", 1), ("float16", 1e-3), ("float16", 6e3)]
)
def test_mixed_precision_is_as_good_as_float32(precision, size):
    """Unscaled, float16 would flush the small gradients; scaled, the large ones overflow."""
    size = np.float32(size)
    params = PARAMS | {"bias": 0 * PARAMS["bias"]}
    learned, history = learn(
        config=replace(PLAIN, precision=precision),
        params=params,
        inputs=INPUTS * size / 10 ** (size < 1),
    )
    _, exact = learn(params=params, inputs=INPUTS * size / 10 ** (size < 1))
    assert (history.skipped_steps > 0) == (size > 1)
    assert history.loss[0] != exact.loss[0]
    assert history.final_score < 1.25 * exact.final_score
    assert error(learned, truth=params) < 0.7 * error(nearest("int3-g16"))


def test_pytrees_side_inputs_and_padding():
    def apply(params, x, gain, shared):
        hidden = layer(params, x["tokens"]) * gain[:, None, None] + shared
        return {"hidden": hidden, "ids": x["ids"]}

    mask = np.arange(8) < np.random.default_rng(0).integers(2, 9, (32, 1))
    ids, sides = np.ones((32, 8), np.int32), (1 + normal(5, 32) ** 2, normal(6, 1, 8, 32))
    config = replace(PLAIN, start="gptq", loss=("token_mse", "mse"))

    def fit(filler, mask):
        x = {"tokens": np.where(real[..., None], INPUTS, filler), "ids": ids}
        options = {"key": KEY, "config": config, "side_inputs": sides, "mask": mask}
        return rd.learn_rounding(apply, PARAMS, x, apply(PARAMS, x, *sides), "int3-g16", **options)

    real = mask
    first, second = fit(0, mask), fit(100 * normal(7, 32, 8, 32), mask)
    assert same_bits(first, second)
    assert not same_bits(first[0], fit(100 * normal(7, 32, 8, 32), np.ones_like(mask))[0])
    assert error(first[0]) < 0.7 * error(nearest("int3-g16"))


def test_a_users_loss_optimizer_and_selection():
    config = replace(
        PLAIN,
        loss=lambda guess, truth: jnp.abs(guess - truth).mean(),
        offsets=rd.Tuning(optax.adam(0.01)),
        scales=None,
        params=rd.Tuning(optax.adam, 0.05, "cosine", leaves="bias"),
    )
    params = jax.device_put(PARAMS)
    learned, _ = learn(config=config, params=params, targets=TARGETS + 1)
    assert same_bits(params, PARAMS)  # The loop uses up its own buffers, not the caller's.
    np.testing.assert_allclose(learned["bias"], PARAMS["bias"] + 1, atol=0.1)
    assert same_bits(learned["w"].scale, nearest("int3-g16")["w"].scale)


def test_with_quantized_activations_it_aims_at_what_quantize_matmuls_runs():
    deployed = jax.jit(rd.quantize_matmuls(layer, "mxfp4"))
    learned, history = learn("int3-g16", recipe="mxfp4")

    def deployed_error(params, x):
        return np.mean(np.square(deployed(params, x) - layer(PARAMS, x)))

    assert float(history.final_score) == pytest.approx(
        deployed_error(learned, INPUTS[:16]), rel=1e-4
    )
    assert deployed_error(learned, HELD_OUT) < deployed_error(nearest("int3-g16"), HELD_OUT)


def test_a_block_may_bring_its_own_recipe():
    apply, config = rd.quantize_matmuls(layer, "mxfp8"), replace(PLAIN, start="gptq")
    learned, history = rd.learn_rounding(
        apply, PARAMS, INPUTS, TARGETS, "mxfp4", key=KEY, config=config
    )
    assert learned["w"].axis == 0
    assert history.final_score <= history.start_score < 0.5 * history.nearest_score


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": TARGETS[:5]}, "targets has the shape .* hold 32 samples"),
        ({"targets": TARGETS[..., :3]}, r"gives \[8, 8, 32\], but the targets are \[8, 8, 3\]"),
        ({"targets": {"y": TARGETS}}, "structure"),
        ({"inputs": INPUTS[:0]}, "no samples"),
        ({"mask": np.ones((32, 7))}, "does not lead"),
        ({"side_inputs": (np.ones((8, 16)),)}, "first axis of 1"),
        ({"side_inputs": np.ones(32)}, "tuple"),
        ({"format": [("kernel", "int4"), ("*", None)]}, "matches nothing"),
        ({"format": [("bias", "int4"), ("*", None)]}, "nothing to quantize"),
        ({"format": [("bias", None)]}, "No rule covers 'w'"),
        ({"format": rd.Quantizer("int4", rd.down)}, "rounding is learned"),
        ({"config": {"steps": 3}}, "RoundingConfig"),
        (
            {"config": replace(PLAIN, params=rd.Tuning("sgd", 1, leaves="norm"))},
            "selects nothing by 'norm'",
        ),
        ({"config": replace(PLAIN, offsets=None), "format": "fixed4.3"}, "tunes nothing"),
        ({"config": replace(PLAIN, loss=lambda guess, truth: guess)}, "scalar"),
        ({"key": 0}, "random key"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        learn(**options)


def test_a_block_with_nothing_to_quantize():
    with pytest.raises(ValueError, match="nothing to quantize"):
        rd.learn_rounding(lambda p, x: x + p["bias"], PARAMS, INPUTS, INPUTS, "int4", key=KEY)
    learned, history = learn([("*", None)])
    assert learned is PARAMS
    assert history.loss.shape == (0,)


def test_a_weight_that_is_also_looked_up_is_named():
    def tied(params, ids):
        return jnp.take(params["e"], ids, axis=0) @ params["w"] @ params["e"].T

    def learn_tied(params, ids):
        config = replace(PLAIN, steps=0)
        return rd.learn_rounding(
            tied, params, ids, tied(params, ids), "int3-g16", key=KEY, config=config
        )

    params = {"e": jnp.ones((8, 16)), "w": jnp.ones((16, 16))}
    with pytest.warns(UserWarning, match="also reads 'e' outside"):
        _, history = jax.eval_shape(learn_tied, params, jnp.arange(8))
    assert list(history.tied) == ["e"]
