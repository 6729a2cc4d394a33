"""What a release stored opens whole, and goes on as it did with that release."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import roundel as rd
from tests.optim.trajectories import assert_close, assert_same
from tests.released import stored

RELEASES = sorted(Path(__file__).parent.glob("v*"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def read(path):
    return serialization.msgpack_restore(path.read_bytes())


def test_arrays_decode_to_the_same_bits(release):
    arrays = rd.load(release / "arrays.safetensors")
    assert {name: arrays[name].axis for name in stored.ARRAYS} == stored.ARRAYS
    assert all(arrays[name].format == rd.parse_format(name) for name in stored.ARRAYS)
    assert_same(rd.decode(arrays), read(release / "expected.msgpack")["arrays"])


@pytest.mark.parametrize("name", stored.OPTIMIZERS)
@pytest.mark.optimized
def test_an_optimizer_takes_the_same_steps(release, name):
    shapes = jax.eval_shape(lambda: stored.start(name))
    like = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    checkpoint = serialization.from_bytes(like, (release / f"{name}.msgpack").read_bytes())
    # Flax checks neither shapes nor dtypes, nor that every stored entry was used.
    assert_same(jax.tree.map(np.zeros_like, checkpoint), like)
    assert_same(serialization.to_state_dict(checkpoint), read(release / f"{name}.msgpack"))
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same(checkpointer.restore(release / f"{name}.orbax", like), checkpoint)

    narrow, wide = stored.three_steps(name, checkpoint)[1]
    expected = read(release / "expected.msgpack")[name]
    assert_same(narrow, expected["0"])
    # A fused multiply-add can move a weight by one step of the wide grid.
    assert_close(wide, expected["1"], atol=2.0**-14)


def test_buffers_that_are_now_stored_in_another_way_are_converted(release):
    params, saved = {"kernel": stored.values(6, 10)}, read(release / "quantized.msgpack")
    like = jax.eval_shape(stored.QUANTIZED.init, params)
    state = serialization.from_state_dict(like, saved["state"])
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same(
            rd.restore_state(like, checkpointer.restore(release / "quantized.orbax")), state
        )

    def assert_near(actual, expected):  # Within half a step of int8, twice over for a root.
        assert_close(actual, expected, atol=np.abs(expected).max() / 127)

    values = serialization.to_state_dict(jax.jit(rd.dequantize_state)(state))
    jax.tree.map(assert_near, values, saved["values"])
    after = jax.eval_shape(stored.QUANTIZED.update, params, state, params)[1]
    assert jax.tree.structure(after) == jax.tree.structure(state) == jax.tree.structure(like)


@pytest.mark.parametrize(("name", "config"), stored.CONFIGS.items(), ids=list(stored.CONFIGS))
def test_a_config_keeps_every_setting(release, name, config):
    path = release / f"{name}.json"
    assert type(config).from_file(path) == config
    saved, written = json.loads(path.read_text()), json.loads(json.dumps(config.to_dict()))
    assert {key: written[key] for key in saved} == saved


@pytest.mark.optimized
def test_an_interrupted_training_run_resumes(release, tmp_path):
    shutil.copy(release / "hbfp8.checkpoint", tmp_path)
    taken = []
    history = stored.train(tmp_path, lambda history: taken.append(history.steps))
    assert taken == [3, 4]
    losses = [*history.train_losses, history.validation_loss]
    np.testing.assert_allclose(losses, read(release / "expected.msgpack")["losses"], rtol=1e-5)
