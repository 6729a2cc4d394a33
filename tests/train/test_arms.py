"""Arms that have quantizer state, and those from a user's module."""

import sys

import pytest

from roundel.runs.checkpoints import Checkpoints
from roundel.train.arms import Arm
from roundel.train.experiment import Experiment, default_config
from roundel.train.loop import train_arm
from roundel.train.model import CONTEXT, Transformer
from roundel.train.text import Corpus

MODULE = """
import roundel as rd
stateful = rd.Recipe(rd.Pass(rd.Delayed("fp4_e2m1"), rd.LearnedStep(2)))
Mine = rd.Phases({0: stateful, 0.75: None})
NUMBER = 3
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_chip.py").write_text(MODULE)
    yield tmp_path / "my_chip.py"
    sys.modules.pop("my_chip", None)


def test_a_run_with_state_resumes_to_the_same_bits_unless_its_module_changed(module, tmp_path):
    corpus = Corpus.of("the quick brown fox jumps over the lazy dog\n" * 20, CONTEXT)
    experiment = Experiment(corpus, default_config(4), 0, 2, Transformer(width=4, depth=0))
    checkpoints, arm = Checkpoints(tmp_path, experiment.describe()), Arm.parse("my_chip:Mine")
    path, saved = tmp_path / "my_chip%3AMine.checkpoint", []
    whole = train_arm(experiment, arm, checkpoints, lambda _: saved.append(path.read_bytes()))
    path.write_bytes(saved[1])
    assert train_arm(experiment, arm, checkpoints).train_losses == whole.train_losses

    module.write_text(MODULE.replace("0.75", "0.5"))
    with pytest.raises(ValueError, match="module of my_chip:Mine has changed"):
        train_arm(experiment, Arm.parse("my_chip:Mine"), checkpoints)


@pytest.mark.parametrize("name", ["my_chip:mine", "my_chip:NUMBER", "no_chip:Mine", "my_chip:"])
def test_a_name_that_gives_no_recipe_is_refused(module, name):
    with pytest.raises(ValueError, match="write my_module:RECIPE"):
        Arm.parse(name)


def test_an_accumulator_keeps_the_shadow_of_an_hbfp_arm():
    arm = Arm.parse("HBFP6@H100")
    assert (arm.name, arm.narrow) == ("hbfp6@h100", Arm.parse("hbfp6").narrow)
