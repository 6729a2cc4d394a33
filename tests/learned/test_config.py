import dataclasses
import json

import optax
import pytest

import roundel as rd
from roundel.learned import names
from roundel.learned.losses import Regulariser, SquaredError
from roundel.learned.presets import PRESETS
from roundel.learned.relaxations import HardSigmoid, Sigmoid

Config, Tuning = rd.RoundingConfig, rd.Tuning


def rate_at(tuning, step, steps):
    tx = tuning.at_step(step, steps)
    return float(tx.update(-1.0, tx.init(0.0), 0.0)[0])


@pytest.mark.parametrize("name", PRESETS)
def test_presets_hash_and_survive_json(name):
    config = Config.preset(name.upper())
    again = Config.from_dict(json.loads(json.dumps(config.to_dict())))
    assert again == config
    assert hash(again) == hash(config)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.steps = 1


def test_presets_have_the_originals_settings():
    autoround = Config.preset("autoround", steps=50)
    assert [kind for kind, _ in autoround.tunings()] == ["offsets", "clipping"]
    assert rate_at(dict(autoround.tunings())["clipping"], 25, 50) == pytest.approx(0.01)
    llm = Config.preset("brevitas_llm")
    assert (llm.steps, llm.batch_size, llm.start, llm.scales) == (200, 8, "nearest", None)
    assert rate_at(llm.offsets, 0, 200) == pytest.approx(5e-3)
    vision = Config.preset("brevitas-vision")
    assert (vision.steps, vision.batch_size, vision.keep_best) == (1000, 1, False)
    assert vision.relaxed() == HardSigmoid()
    assert vision.losses() == (SquaredError(1), Regulariser())
    assert rate_at(vision.offsets, 999, 1000) == pytest.approx(1e-3, rel=1e-4)


WANTED = Config(
    steps=50,
    start="nearest",
    relaxation={"name": "sigmoid", "temperature": 0.5},
    loss=("mse", "regulariser"),
    offsets=Tuning({"name": "adam", "b1": 0.8}, 5e-3, "cosine"),
    scales=None,
    sampling="replace",
)
FILES = {
    "a.toml": """preset = "brevitas_llm"
steps = 50
relaxation = 'Sigmoid {"temperature": 0.5}'
loss = ["MSE", "regularizer"]
[offsets]
optimizer = { name = "Adam", b1 = 0.8 }
schedule = "CosineLR"
""",
    "a.yaml": """Preset: brevitas_llm
steps: 50
relaxation: {name: sigmoid, temperature: 5e-1}
loss: [mse, regulariser]
offsets:
  optimizer: 'adam {"b1": "0.8"}'
  schedule: cosine
""",
    "a.json": json.dumps(WANTED.to_dict()),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files(tmp_path, name, encoding):
    (tmp_path / name).write_text(FILES[name], encoding, newline="\r\n")
    assert Config.from_file(tmp_path / name) == WANTED


def test_command_line_options(tmp_path):
    options = [
        "--steps=50",
        "relaxation=SIGMOID",
        "relaxation.temperature=0.5",
        'loss=["mse", "regulariser"]',
        'offsets.optimizer=adam{"b1": 0.8}',
        "Offsets.Schedule = cosine",
        "preset=brevitas_llm",
    ]
    assert Config.from_options(options) == WANTED
    (tmp_path / "a.toml").write_text(FILES["a.toml"])
    changed = Config.from_options(["scales.learning-rate=2/steps", "steps=4"], tmp_path / "a.toml")
    assert changed == dataclasses.replace(WANTED, steps=4, scales=Tuning(learning_rate="2/steps"))
    assert Config.from_options(["scales=none"]).scales is None


def test_a_new_name_drops_the_old_names_options():
    config = Config.from_options(["preset=autoround", "relaxation=sigmoid"])
    assert config.relaxed() == Sigmoid()


@pytest.mark.parametrize(
    ("text", "value"),
    [("-1", -1), ("-0.5", -0.5), ("1e-3", 1e-3), ("²", "²"), ("007", "007"), ("fAlSe", False)],
)
def test_text_in_options_is_coerced(text, value):
    (coerced,) = names.coerce({"outer": {"items": [text]}})["outer"]["items"]
    assert (coerced, type(coerced)) == (value, type(value))


def test_a_schedules_own_length_is_kept_and_the_callers_mapping_is_untouched():
    schedule = {"name": "cosine", "total_iters": 10}
    assert rate_at(Tuning("sgd", 1.0, schedule), 5, 1000) == pytest.approx(0.5)
    assert rate_at(Tuning("sgd", 1.0, "cosine"), 500, 1000) == pytest.approx(0.5)
    assert schedule == {"name": "cosine", "total_iters": 10}


def test_objects_stand_in_for_names():
    assert rate_at(Tuning(optax.sgd(0.25)), 5, 10) == 0.25
    assert rate_at(Tuning(optax.sgd(0.25), schedule="linear"), 5, 10) == 0.125
    assert rate_at(Tuning(optax.sgd, 3.0, lambda step: 1 / step), 4, 10) == 0.75
    assert Config(relaxation=Sigmoid(2.0)).relaxed().temperature == 2.0


def test_users_add_names(monkeypatch):
    monkeypatch.setitem(names._FACTORIES, "schedule", dict(names._FACTORIES["schedule"]))
    rd.register_name("schedule", "geometric", lambda steps, ratio: lambda step: ratio**step)
    config = Config.from_options(['offsets.schedule=Geometric {"ratio": 0.5}'])
    assert rate_at(config.offsets, 3, 1) == 0.125
    with pytest.raises(ValueError, match="already"):
        rd.register_name("schedule", "GEOMETRIC", print)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("offsets.learning_rate=0", "positive"),
        ("offsets.learning_rate=nan", "positive"),
        ("offsets.learning_rate=-1/steps", "positive"),
        ("params.leaves=bias", "a learning_rate"),
        ('offsets.optimizer=adam {"b1": "n/a"}', "b1 must be a finite number"),
        ("offsets.optimizer.nesterov=no", "true or false"),
        ("steps=-1", "at least 0"),
        ("steps=1e9", "at most 10,000,000"),
        ("batch_size=0", "at least 1"),
        ("precision=int8", "one of"),
        ("loss=regulariser", "no soft fractions"),
        ("loss=[]", "one at least"),
        ("loss=mes", "Did you mean 'mse'"),
        ("offsets.optimizer=adam [1]", "JSON object"),
        ("offsets.optimizer={b1", "not JSON"),
        ("offsets.optimizer.beta=1", "Its options are: momentum, dampening"),
        ("offsets.optimizer.momentum=-1", "not negative"),
        ('relaxation=sigmoid{"temperature": 0}', "temperature"),
        ("preset=autorond", "Did you mean 'autoround'"),
        ("step=3", "Did you mean 'steps'"),
        ("steps", "key=value"),
        ("version=2", "version 2"),
    ],
)
def test_bad_settings_are_refused(option, message):
    with pytest.raises(ValueError, match=message):
        Config.from_options([option])


def test_a_learning_rate_beside_a_finished_optimizer_is_refused():
    with pytest.raises(ValueError, match="its own learning rate"):
        Tuning(optax.adam(1e-3), 0.1)
