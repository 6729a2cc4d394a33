import dataclasses
import functools

import chex
import jax
import numpy as np
import pytest

import roundel as rd
from roundel.learned.block import BlockFunction
from roundel.llm.corruption import corrupted
from roundel.llm.pipeline import plan, quantize_model
from roundel.llm.settings import Settings
from tests.learned.toys import Disk
from tests.llm import toy_model as toy

FORMAT = "int3-g8"
MODEL, TOKENS, HELD_OUT = toy.build(), toy.windows(64), toy.windows(64, seed=2)
# Another function, so that it gets no program that was traced for one device.
SPREAD = toy.build(functools.partial(toy.sequential))
SOLVE = Settings(model_steps=0, precision="float32")
ALL_STAGES = Settings(model_steps=48, precision="float32")

FEW_STEPS, FEW_TOKENS = dataclasses.replace(ALL_STAGES, model_steps=16), TOKENS[:16]


@pytest.fixture
def one_device(monkeypatch):
    """Spreading batches costs compile time. The tests of resuming and of shares do spread them."""
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])


def divergence(settings, format=FORMAT):
    weights = quantize_model(MODEL, TOKENS, None, format, settings).weights
    return float(toy.divergence(MODEL, weights, HELD_OUT))


@pytest.fixture(scope="module")
def unbroken():
    return quantize_model(MODEL, FEW_TOKENS, HELD_OUT, FORMAT, FEW_STEPS)


def test_each_stage_lowers_the_divergence_on_unseen_text(one_device):
    solved = divergence(SOLVE)
    assert solved < 0.7 * divergence(Settings.preset("nearest"))
    assert divergence(ALL_STAGES) < solved


def test_corrupted_windows_are_the_text_cut_elsewhere_with_a_few_other_tokens():
    text = np.arange(40 * 50).reshape(40, 50)
    windows = corrupted(text, 100, 0.15, 10**6, np.random.default_rng(0))
    starts = np.median((windows - np.arange(50)) % text.size, axis=1)
    kept = windows == (starts[:, None] + np.arange(50)) % text.size
    assert 0.8 < kept.mean() < 0.9 and windows.max() < 10**6
    assert len(set(starts % 50)) > 30 and len(set(starts // 50)) == 40
    text[:, 0] = 7  # A start token keeps its place.
    assert set(corrupted(text, 100, 0.15, 10**6, np.random.default_rng(0))[:, 0]) == {7}


def test_nearest_is_plain_encoding_and_needs_no_data():
    result = quantize_model(MODEL, None, None, FORMAT, Settings.preset("nearest"), length=4)
    expected = {
        f"{name}/{leaf}": rd.quantize(w, FORMAT)
        for name, block in MODEL.blocks.items()
        for leaf, w in block.params.items()
    }
    chex.assert_trees_all_equal(rd.decode(result.weights), expected)
    assert set(plan(MODEL, 4, FORMAT)) == set(expected)


@pytest.mark.optimized
def test_the_errors_are_those_of_the_returned_weights(unbroken):
    assert not [note for note in unbroken.notes if note.startswith("Warning")]
    exact = ours = plain = MODEL.embed(HELD_OUT)
    run = jax.jit(toy.sequential)
    for name, (_, params, _) in MODEL.blocks.items():
        exact = run(params, exact)
        ours = run({k: rd.decode(unbroken.weights[f"{name}/{k}"]) for k in params}, ours)
        plain = run({k: rd.quantize(w, FORMAT) for k, w in params.items()}, plain)
        norms = [np.linalg.norm(x, axis=-1) for x in (ours - exact, plain - exact, exact)]
        expected = [np.mean((each / norms[2]) ** 2) for each in norms[:2]]
        np.testing.assert_allclose(unbroken.errors[name], expected, rtol=1e-4)


# In the probe, before each block is stored, and early and late in the whole-model stage.
@pytest.mark.parametrize("room", [3, 4, 5, 6, 9, 13])
@pytest.mark.optimized
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(unbroken, tmp_path, room):
    store, shown = Disk(tmp_path, room), []
    with pytest.raises(OSError, match="No space"):
        quantize_model(MODEL, FEW_TOKENS, None, FORMAT, FEW_STEPS, store=store)
    store.room = 100
    resumed = quantize_model(
        MODEL, FEW_TOKENS, None, FORMAT, FEW_STEPS, store=store, progress=lambda *a: shown.append(a)
    )
    chex.assert_trees_all_equal(dict(resumed.weights), unbroken.weights)
    assert 100 - store.room == (14 if room == 3 else 14 - room), "finished work was done again"
    assert not resumed.notes, "the whole-model stage was not kept"
    assert sorted(store) == ["block-0", "block-1", "scales"]
    _, done, totals = zip(*shown, strict=True)
    assert list(done) == sorted(done) and len(set(totals)) == 1
    assert done[-1] == pytest.approx(totals[0])


def test_a_skipped_block_stays_and_the_next_is_tuned(one_device):
    rules = [("layers.0", None), ("*", FORMAT)]
    result = quantize_model(MODEL, TOKENS, HELD_OUT, rules, FEW_STEPS)
    assert {name.split("/")[0] for name in result.weights} == {"layers.1"}
    assert result.errors["layers.0"] == (0, 0)
    assert result.errors["layers.1"][0] < result.errors["layers.1"][1]


def test_a_blocks_nvfp4_weights_share_the_largest_tensor_scale(one_device):
    result = quantize_model(MODEL, TOKENS, None, "nvfp4", dataclasses.replace(SOLVE, model_steps=4))
    for name, (_, params, _) in MODEL.blocks.items():
        (scale,) = {float(result.weights[f"{name}/{leaf}"].tensor_scale) for leaf in params}
        assert scale == pytest.approx(max(np.abs(w).max() for w in params.values()) / 2688)
    assert "left out: it tunes scales of 16 bits" in result.notes[0]


def test_a_whole_model_stage_that_would_not_fit_is_announced_first(one_device):
    events, settings = [], dataclasses.replace(SOLVE, model_steps=4, memory_gib=1e-6)
    result = quantize_model(
        MODEL,
        TOKENS,
        None,
        FORMAT,
        settings,
        notify=events.append,
        progress=lambda *a: events.append(a),
    )
    assert result.notes == events[:1] and "left out: it needs about" in events[0]
    without = quantize_model(MODEL, TOKENS, None, FORMAT, SOLVE)
    chex.assert_trees_all_equal(result.weights, without.weights)


def test_each_device_gets_its_share_of_a_batch(monkeypatch):
    output, shares = BlockFunction.output, set()

    def spy(*args, **options):
        y = output(*args, **options)
        shares.add(tuple(len(shard.data) for shard in y.addressable_shards))
        return y

    monkeypatch.setattr(BlockFunction, "output", spy)
    quantize_model(SPREAD, TOKENS, None, FORMAT, dataclasses.replace(SOLVE, batch_size=3))
    assert shares == {(1, 1, 1, 1)}


def test_a_short_batch_on_one_device_gives_the_same_weights():
    def errors(batch_size):
        settings = dataclasses.replace(SOLVE, batch_size=batch_size, scrambled=0)
        return quantize_model(SPREAD, TOKENS[:5], TOKENS[:5], FORMAT, settings).errors

    # Five windows are a spread batch and a short one, or one batch that does not spread.
    chex.assert_trees_all_close(errors(4), errors(8), rtol=1e-3)


@pytest.mark.parametrize("format", ["int2-g8", "int3-g8-asym", "mxfp4"])
def test_other_grids_beat_nearest_rounding(format, one_device):
    errors = quantize_model(MODEL, TOKENS, HELD_OUT, format, SOLVE).errors
    assert all(learned < 0.8 * nearest for learned, nearest in errors.values())


def test_a_model_that_gives_nan_is_refused_by_name(one_device):
    model = toy.build()
    model.blocks["layers.1"].params["up"][0, 0] = np.nan
    with pytest.raises(ValueError, match=r"layers\.1 gives NaN"):
        quantize_model(model, TOKENS, None, FORMAT, SOLVE)


@pytest.mark.parametrize(
    ("preset", "changes", "message"),
    [
        ("quick", {}, "The presets are"),
        ("nearest", {"model_steps": 3}, "takes no steps"),
        ("nearest", {"seed": 3}, "reads no data"),
        ("fast", {"memory_gib": 3}, "which has no steps"),
        ("default", {"batch_size": 0}, "batch_size must be at least 1"),
        ("default", {"model_step": 1}, "Did you mean 'model_steps'"),
        ("best", {"memory_gib": 0}, "must be positive"),
    ],
)
def test_bad_settings_are_refused(preset, changes, message):
    with pytest.raises(ValueError, match=message):
        Settings.preset(preset, **changes)


def test_degenerate_text_and_a_result_worse_than_nearest_are_warned_of(one_device):
    store = {}
    early = quantize_model(MODEL, np.ones_like(TOKENS), None, FORMAT, SOLVE, store=store).notes
    assert len(early) == 1 and "text is degenerate" in early[0]
    store["block-0"] = store["block-1"]
    late = quantize_model(MODEL, TOKENS, HELD_OUT, FORMAT, SOLVE, store=store).notes
    assert len(late) == 1 and "worse than nearest rounding" in late[0]
