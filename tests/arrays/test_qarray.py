import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import serialization
from hypothesis import given, settings
from hypothesis import strategies as st

import roundel as rd
from tests.formats.test_formats import FORMATS

X = np.random.default_rng(0).standard_normal((64, 128), np.float32)


def bits_of(x):
    return np.asarray(x).reshape(-1).view(np.uint8)


@settings(max_examples=30)
@given(
    FORMATS,
    st.sampled_from([(3, 37), (), (5,), (2, 3, 8), (0, 4)]),
    st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16]),
    st.sampled_from([rd.nearest, rd.stochastic, rd.down]),
)
def test_decode_gives_the_bits_of_quantize(format, shape, dtype, rounding):
    x = np.resize(np.append([-0.0, 6e4, -1e-6, -np.inf], X), shape).astype(dtype)
    options = dict(rounding=rounding, key=jax.random.key(0))
    stored, expected = rd.encode(x, format, **options), rd.quantize(x, format, **options)
    assert (stored.shape, stored.dtype) == (expected.shape, expected.dtype) == (shape, dtype)
    assert stored.codes.nbytes == -(-x.size * format.bits // 8)
    np.testing.assert_array_equal(bits_of(rd.decode(stored)), bits_of(expected))


@pytest.mark.parametrize(
    ("format", "bits_a_value", "extra_bytes"),
    [
        ("mxfp4", 4.25, 0),
        ("mxfp6_e3m2", 6.25, 0),
        ("nvfp4", 4.5, 4),
        ("int3-g64", 3.25, 0),
        ("int4-g64-asym", 4.375, 0),
        ("bfp16-t32", 16 + 8 / 1024, 0),
        ("fixed5.2", 5, 1),
    ],
)
def test_size(format, bits_a_value, extra_bytes):
    stored = jax.eval_shape(lambda x: rd.encode(x, format), X)
    assert stored.nbytes == X.size * bits_a_value / 8 + extra_bytes


@pytest.mark.parametrize(
    ("format", "marked"),
    [("fixed8.4", 64), ("fp4_e2m1", 64), ("fp8_e4m3", 1), ("int4-g16", 16), ("nvfp4", 16)],
)
def test_codes_never_hide_a_nan(format, marked):
    x = np.where(np.arange(64) == 3, np.nan, X[0, :64])
    assert np.isnan(rd.decode(rd.encode(x, format))).sum() == marked


def test_end_codes_of_the_e8m0_scale():
    stored = rd.encode(np.float32([[4, 0], [4, 0]]), "mxfp4")
    stored = dataclasses.replace(stored, scale=jnp.uint8([[0], [255]]))
    np.testing.assert_array_equal(rd.decode(stored), [[2.0**-125, 0], [np.nan, np.nan]])


def test_stacked_layers_can_be_scanned():
    layers = X.reshape(4, 16, 128)
    stacked = jax.vmap(lambda w: rd.encode(w, "nvfp4"))(layers)
    expected = [rd.quantize(w, "nvfp4") for w in layers]
    assert stacked.shape == layers.shape
    np.testing.assert_array_equal(rd.decode(stacked), expected)
    np.testing.assert_array_equal(jax.lax.map(rd.decode, stacked), expected)
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        jax.lax.map(rd.decode, rd.encode(layers, "bfp8"))


@pytest.fixture(scope="module")
def tree():
    weight = rd.encode(X.astype(jnp.bfloat16), "int3-t8x4-asym-bf16", axis=(1, 0))
    return {"layer": [weight, X.T], "scalar": rd.encode(1.3, "fixed5.2")}


def test_files_round_trip(tree, tmp_path):
    rd.save(tmp_path / "weights", tree)
    loaded = rd.load(tmp_path / "weights", like=rd.decode(tree))
    assert jax.tree.structure(loaded) == jax.tree.structure(tree)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, tree)
    assert list(rd.load(tmp_path / "weights")) == ["layer/0", "layer/1", "scalar"]
    assert [path.name for path in tmp_path.iterdir()] == ["weights"]


def test_bad_files(tree, tmp_path):
    path = tmp_path / "weights"
    rd.save(path, tree)
    with pytest.raises(TypeError, match="'name' is a str"):
        rd.save(path, {"name": "text"})
    with pytest.raises(ValueError, match=r"Missing: \['other'\]"):
        rd.load(path, like={"other": 0})
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match="damaged"):
        rd.load(path)
    safetensors.numpy.save_file({}, path, {"roundel": json.dumps({"version": 99})})
    with pytest.raises(ValueError, match="Upgrade"):
        rd.load(path)


def test_flax_refuses_codes_of_another_format():
    saved = serialization.to_bytes(rd.encode(X, "bfp8"))
    with pytest.raises(ValueError, match=r"bfp8.*mxfp8_e4m3"):
        serialization.from_bytes(rd.encode(X, "mxfp8"), saved)


def test_saving_refuses_what_cannot_be_loaded_and_names_the_users_path(tmp_path):
    with pytest.raises(TypeError, match="could not read"):
        rd.save(tmp_path / "weights", {"w": np.ones(2, jnp.float8_e4m3fn)})
    with pytest.raises(FileNotFoundError) as caught:
        rd.save(tmp_path / "missing" / "weights", {"w": np.ones(2)})
    assert caught.value.filename == str(tmp_path / "missing" / "weights")
