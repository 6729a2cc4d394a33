import dataclasses
import json
from typing import Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import roundel as rd
from roundel.configs import Config
from roundel.llm.settings import Settings
from tests.strategies import json_values


@dataclasses.dataclass(frozen=True)
class Inner(Config):
    betas: tuple[float, float] = (0.9, 0.999)


@dataclasses.dataclass(frozen=True)
class Outer(Config):
    rate: float
    steps: int = 1
    method: Literal["adam", "sign_sgd"] = "adam"
    keys: tuple[str, ...] = ()
    clip: float | None = 1.0
    shuffle: bool = False
    inner: Inner = dataclasses.field(default_factory=Inner)


EXPECTED = Outer(1e-3, 10, "sign_sgd", ("no",), None, True, Inner((0.0, 0.5)))
FILES = {
    "a.yaml": "# café\nRate: 1e-3\nsteps:\xa0010\nmethod: Sign-SGD\nkeys: [no]\nclip: ~\n"
    "shuffle: Yes\ninner:\n  betas: [0, .5]\n",
    "a.YML": "---\nrate: '0.001'\nsteps: 1e1\nmethod: sign_sgd\nkeys: no\nclip: None\n"
    "shuffle: true\ninner: {<<: {betas: [0, 0.5]}}\n---\n",
    "a.toml": 'version = 1\nrate = 1e-3\nsteps = 10.0\nmethod = "SIGN_SGD"\nkeys = ["no"]\n'
    'clip = "none"\nshuffle = true\n[inner]\nbetas = [0, 0.5]\n',
    "a.json": json.dumps(EXPECTED.to_dict(), indent=1),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\t\r")],
)
def test_files_as_people_save_them(tmp_path, name, encoding, newline):
    (tmp_path / name).write_bytes(FILES[name].replace("\n", newline).encode(encoding))
    assert Outer.from_file(tmp_path / name) == EXPECTED


def test_python_values_are_converted_too():
    config = Outer(rate=0, steps=np.int64(2**60 + 1), keys=None, inner={"betas": np.zeros(2)})
    assert (type(config.rate), config.steps, config.keys) == (float, 2**60 + 1, ())
    assert hash(config) == hash(dataclasses.replace(config))
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.rate = 1.0


def test_tables_in_a_list_are_read_like_one_alone():
    table = {"Learning-Rate": "1e-3", "version": 1}
    listed = rd.RoundingConfig(offsets=table, scales=[table, None])
    assert listed.scales == (listed.offsets, rd.Tuning())
    with pytest.raises(ValueError, match=r"In scales: Unknown key 'leafs'\. Did you mean 'leaves'"):
        rd.RoundingConfig(scales=[table, {"leafs": "*"}])
    with pytest.raises(ValueError, match="learning_rate must be"):
        rd.Tuning(learning_rate=True)


def test_overrides_win():
    assert Outer.from_dict({"RATE": 1}, rate=2).rate == 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "rate: 1\nstep: 2", "a.yaml: Unknown key 'step'. Did you mean 'steps'"),
        ("a.yaml", "rate: 1\ninner: {beta: 1}", "In inner: Unknown key 'beta'. Did you mean"),
        ("a.yaml", "rate: 1\nmethod: adma", "one of 'adam', 'sign_sgd', not 'adma'. Did you mean"),
        ("a.yaml", "rate: 1\nrate: 2", "'rate' is given twice"),
        ("a.json", '{"rate": 1, "rate": 2}', "'rate' is given twice"),
        ("a.toml", "rate = 1\nRate = 2", "'rate' is given twice"),
        ("a.toml", "rate = 1\nsteps = true", "steps must be a whole number, not True"),
        ("a.yaml", "rate: 1\nsteps: 1.5", "steps must be a whole number"),
        ("a.yaml", "rate: 0,001", "rate must be a finite number, not '0,001'"),
        ("a.yaml", "rate: nan", "rate must be a finite number"),
        ("a.yaml", "rate: 1\nclip: [1]", "clip must be a finite number or null"),
        ("a.yaml", "rate: 1\nshuffle: maybe", "true or false"),
        ("a.yaml", "rate: 1\ninner: {betas: [1]}", "betas must be a list of 2"),
        ("a.yaml", "rate: 1\ninner: 3", "inner must be a table"),
        ("a.yaml", "rate: 1\nversion: 2", "version 2"),
        ("a.yaml", "", "Give a value for rate"),
        ("a.yaml", "rate: 1\n---\nrate: 2", "several YAML documents"),
        ("a.yaml", "rate: [1", "not valid YAML.*line 1"),
        ("a.yaml", "rate: !!python/name:math.pi", "could not determine a constructor"),
        ("a.json", "[1]", "keys with their values"),
        ("a.ini", "rate = 1", r"must end in one of \.toml"),
    ],
)
def test_errors_name_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        Outer.from_file(tmp_path / name)


READERS = {rd.RunConfig: {"n_epochs": 4, "init_lr": 0.1}, rd.RoundingConfig: {}, Settings: {}}
VALUES = json_values(
    *("name", "optimizer", "schedule", "learning_rate", "leaves", "betas", "momentum", "eps", "b1"),
    *("adam", "sgd", "cosine", "sigmoid", "mse", "autoround", "none", "yes", "1e-3", "2/steps"),
)
KEYS = [
    (kind, key)
    for kind in READERS
    for key in ("version", "preset", *(field.name for field in dataclasses.fields(kind)))
]
OPTIONS = [
    f"{outer}.{inner}"
    for outer, inners in {
        "offsets": "optimizer schedule learning_rate leaves",
        "offsets.optimizer": "name momentum nesterov",
        "scales.schedule": "name total_iters",
        "relaxation": "name limit",
        "loss": "name",
    }.items()
    for inner in inners.split()
]


def assert_read_or_refused(read, *causes):
    """What is accepted is complete: it can be written, and read back as the same config."""
    try:
        config = read()
    except ValueError as error:
        assert any(cause in str(error) for cause in causes)
    else:
        written = config.to_dict()
        assert type(config).from_dict(json.loads(json.dumps(written))).to_dict() == written


@settings(max_examples=200)
@given(st.sampled_from(KEYS), VALUES)
def test_any_value_is_read_or_refused_by_name(place, value):
    kind, key = place
    causes = key, repr(value), "Nearest rounding", "fewer than 2**31", "model_steps"
    assert_read_or_refused(lambda: kind.from_dict(READERS[kind] | {key: value}), *causes)


@settings(max_examples=100)
@given(st.sampled_from(OPTIONS), VALUES)
def test_any_option_is_read_or_refused_by_name(key, value):
    word = f"{key}={value if isinstance(value, str) else json.dumps(value)}"
    causes = key.split(".")
    assert_read_or_refused(lambda: rd.RoundingConfig.from_options([word]), *causes)


SYNTAX = [*"[]{}:,=\"'#?-.|\n\t \0é", "&a ", "*a", "<<: ", "!!bool ", "!!int ", "!!set ", "---\n"]


@settings(max_examples=100)
@given(
    st.sampled_from(list(FILES)),
    st.integers(0, 120),
    st.integers(0, 20),
    st.lists(st.sampled_from(SYNTAX), max_size=4).map("".join).map(str.encode) | st.binary(),
)
def test_any_file_is_read_or_refused_by_name(tmp_path_factory, name, place, removed, added):
    path, whole = tmp_path_factory.getbasetemp() / name, FILES[name].encode()
    path.write_bytes(whole[:place] + added + whole[place + removed :])
    assert_read_or_refused(lambda: Outer.from_file(path), f"{name}: ")
