import itertools
import logging

import jax
import numpy as np
import pytest

import roundel as rd
from roundel.learned import stages
from roundel.learned.streams import Stream
from tests.learned.toys import INPUTS, KEY, PLAIN, layer, layer_params, normal, same_bits

BLOCKS = [rd.Block(layer, layer_params(seed)) for seed in (0, 10, 20)]


def learn(blocks=BLOCKS, format="int3-g16", **options):
    return rd.learn_blocks(blocks, INPUTS, format, key=KEY, config=PLAIN, **options)


def run_chain(all_params, x=INPUTS):
    for params in all_params:
        x = layer(jax.tree.map(np.asarray, rd.decode(params)), x)
    return x


@pytest.fixture
def fed(monkeypatch):
    """The samples that each block is fitted to."""
    seen, descend = [], stages.descend

    def spy(*args):
        seen.append(jax.tree.map(lambda x: x.copy(), args[2]))
        return descend(*args)

    monkeypatch.setattr(stages, "descend", spy)
    return seen


def test_each_block_is_fed_the_quantized_path_and_aimed_at_the_float_one(fed):
    learned = [result.params for result in learn()]
    assert len(fed) == 3
    for index, samples in enumerate(fed):
        assert isinstance(samples.inputs, np.ndarray)
        np.testing.assert_allclose(samples.inputs, run_chain(learned[:index]), atol=1e-5)
        floats = [block.params for block in BLOCKS[: index + 1]]
        np.testing.assert_allclose(samples.targets, run_chain(floats), atol=1e-5)


def test_like_blocks_compile_once_and_the_work_is_linear_in_depth(caplog, monkeypatch):
    passes, advance = [], Stream.advance
    monkeypatch.setattr(Stream, "advance", lambda *a: passes.append(1) or advance(*a))
    results = learn(BLOCKS * 3)
    list(itertools.islice(results, 2))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        assert len(list(results)) == 7
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0.0)
        assert "Compiling" in caplog.text
    assert len(passes) == 2 * 9 - 1


@pytest.mark.optimized
def test_a_resumed_run_gives_the_bits_of_an_unbroken_one(tmp_path):
    first, *rest = learn()
    rd.save(tmp_path / "0.safetensors", first.params)
    resumed = list(learn(finished={"0": rd.load(tmp_path / "0.safetensors")}))
    assert [result.name for result in resumed] == ["1", "2"]
    assert same_bits([r.params for r in resumed], [r.params for r in rest])


def test_a_skipped_block_is_untouched_and_feeds_the_next(fed):
    blocks = {"stem": BLOCKS[0], "head": BLOCKS[1]}
    stem, head = learn(blocks, [("stem", None), ("*", "int3-g16")])
    assert stem.params is BLOCKS[0].params
    assert head.history.final_score < head.history.nearest_score
    np.testing.assert_allclose(fed[1].inputs, run_chain([stem.params]), atol=1e-5)


def test_a_model_that_is_no_chain_is_run_from_its_start(fed):
    def model(run, x):
        first = run(0, x)
        return run(2, np.float32(0.5) * first - run(1, 2 * x + first))

    def third_input(all_params):
        first = run_chain(all_params[:1])
        return 0.5 * first - run_chain(all_params[1:2], 2 * INPUTS + first)

    learned = [result.params for result in learn(model=model)]
    floats = [block.params for block in BLOCKS]
    np.testing.assert_allclose(fed[2].inputs, third_input(learned), atol=1e-5)
    np.testing.assert_allclose(
        fed[2].targets, run_chain(floats[2:], third_input(floats)), atol=1e-5
    )


def test_both_ways_agree_on_a_chain_with_side_inputs_padding_and_held_out_samples(fed):
    def apply(params, x, gain, shared):
        return layer(params, x) * gain + shared

    sides, mask = (normal(3, 32, 1, 1), normal(4, 1, 8, 32)), normal(5, 32, 8) > -1
    blocks = [rd.Block(apply, block.params, sides) for block in BLOCKS[:2]]
    fast = list(learn(blocks, mask=mask, held_out=3))
    slow = list(learn(blocks, mask=mask, held_out=3, model=lambda run, x: run(1, run(0, x))))
    assert same_bits([r.params for r in fast], [r.params for r in slow])
    assert [samples.size for samples in fed] == [29] * 4

    guess = truth = INPUTS
    for block, result in zip(blocks, fast, strict=True):
        guess = np.asarray(apply(rd.decode(result.params), guess, *sides))
        truth = apply(block.params, truth, *sides)
        error, energy = (np.square(x[29:][mask[29:]]).sum() for x in (guess - truth, truth))
        assert result.error == pytest.approx(error / energy, rel=1e-4)
        assert result.error < result.nearest_error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": [("7/w", None), ("*", "int4")]}, "matches nothing"),
        ({"blocks": []}, "one at least"),
        ({"finished": {"9": {}}}, "finished"),
        ({"finished": {0: BLOCKS[0].params}}, "'w' is missing or has another format"),
        ({"held_out": 32}, "held_out"),
        ({"mask": np.ones((32, 5))}, "does not lead"),
        ({"model": lambda run, x: run(1, run(0, x))}, "must run each once"),
        ({"model": lambda run, x: run(0, run(0, x))}, "must run each once"),
        ({"blocks": [BLOCKS[0], (layer, {"w": normal(0, 3, 3), "bias": 0})]}, "block '1' fails"),
    ],
)
def test_mistakes_are_refused_before_any_tuning(options, message):
    with pytest.raises(ValueError, match=message):
        learn(**options)
