"""`rd.save` and `rd.load` give the same values back, or say why not."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import roundel as rd
from tests.strategies import json_values


@pytest.fixture(scope="module")
def weight():
    return rd.encode(np.arange(32, dtype="float32").reshape(4, 8), "int4-g4-asym")


@pytest.fixture(scope="module")
def saved(weight, tmp_path_factory):
    """A scratch path, and a good file's bytes, tensors and header."""
    path = tmp_path_factory.mktemp("files") / "weights"
    rd.save(path, {"w": weight, "b": np.ones(3, "float32")})
    with safetensors.safe_open(path, "numpy") as file:
        header = file.metadata()["roundel"]
    return path, path.read_bytes(), safetensors.numpy.load(path.read_bytes()), header


def test_64_bit_values_come_back(tmp_path):
    wide = {"int": [2**33 + 5], "unsigned": np.uint64([2**64 - 1]), "large": [1e300], "fine": [0.1]}
    narrow = {"count": [7], "halves": [0.5, np.nan], "swapped": np.array([1, 2], ">i4")}
    rd.save(tmp_path / "a", {name: np.array(x) for name, x in (wide | narrow).items()})
    loaded = rd.load(tmp_path / "a")
    for name, values in wide.items():
        np.testing.assert_array_equal(loaded[name], np.array(values), strict=True)
    for name, values in narrow.items():
        assert isinstance(loaded[name], jax.Array)
        np.testing.assert_array_equal(loaded[name], values)


def test_what_would_not_load_never_replaces_a_file(weight, tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"old")
    refused = {
        "complex128": {"w": np.ones(2, complex)},
        "int4": {"w": np.ones(2, jnp.int4)},
        "key_data": {"w": jax.random.key(0)},
        "'w:codes' is taken": {"w": weight, "w:codes": np.ones(2)},
        "'__metadata__' is taken": {"__metadata__": np.ones(2)},
        "would not load.*'w:scale'": {"w": dataclasses.replace(weight, scale=np.ones((1, 2)))},
    }
    for message, tree in refused.items():
        with pytest.raises((TypeError, ValueError), match=message):
            rd.save(path, tree)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "a").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        rd.save(tmp_path / "a", {"w": np.ones(2)})
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("name", ["w:codes", "w:scale", "w:zero_point", "b"])
def test_an_array_that_is_missing_or_misshapen_is_named(saved, name):
    path, _, tensors, header = saved
    others = {key: x for key, x in tensors.items() if key != name}
    changed = [others, others | {name: tensors[name], f"{name}2": tensors[name]}]
    if name != "b":
        changed += [others | {name: x} for x in (tensors[name][:1], tensors[name].astype("int32"))]
    for each in changed:
        safetensors.numpy.save_file(each, path, {"roundel": header})
        with pytest.raises(ValueError, match=f"damaged.*the array '{name}"):
            rd.load(path)


def assert_loads_or_names_the_file(path):
    try:
        loaded = rd.load(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        shapes = jax.tree.map(np.shape, jax.eval_shape(rd.decode, loaded))
        assert shapes == {name: leaf.shape for name, leaf in loaded.items()}


PLACES = ["version", "leaves", "leaves.b", "leaves.w"] + [
    f"leaves.w.{key}" for key in ("format", "shape", "dtype", "axis")
]


@settings(max_examples=100)
@given(st.sampled_from(["", *PLACES]), json_values("int8", "float64", "mxfp4", "int4-g4-asym"))
def test_any_header_loads_or_is_refused(saved, place, value):
    path, _, tensors, header = saved
    root = table = {"": json.loads(header)}
    *outer, key = ["", *filter(None, place.split("."))]
    for name in outer:
        table = table[name]
    table[key] = value
    safetensors.numpy.save_file(tensors, path, {"roundel": json.dumps(root[""])})
    assert_loads_or_names_the_file(path)


@settings(max_examples=100)
@given(st.integers(0, 500), st.integers(0, 3), st.binary(max_size=3))
def test_any_damage_loads_or_is_refused(saved, place, removed, added):
    path, whole, *_ = saved
    path.write_bytes(whole[:place] + added + whole[place + removed :])
    assert_loads_or_names_the_file(path)
