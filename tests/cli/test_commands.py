import functools
import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import roundel as rd
from roundel.cli import main
from roundel.llm.settings import Settings
from roundel.ops.names import PRESETS
from roundel.runs.checkpoints import Checkpoints
from roundel.train import loop, results
from roundel.train.arms import Arm
from roundel.train.experiment import Experiment
from roundel.train.model import Transformer

RELEASE = Path(__file__).parents[1] / "released/v0.1.0"
train_command = importlib.import_module("roundel.cli.train")


@pytest.fixture
def roundel(tmp_path, monkeypatch, capsys):
    """Run the command in a fresh folder, with a model small enough to compile at once."""
    monkeypatch.chdir(tmp_path)
    small = functools.partial(Experiment, model=Transformer(width=16, depth=0))
    monkeypatch.setattr(train_command, "Experiment", small)
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 40)

    def run(line, status=0):
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        printed = capsys.readouterr()
        assert exit.value.code == status, printed
        return printed.out + printed.err

    return run


def runs(folder):
    written = json.loads((folder / "results.json").read_text())
    return {run.pop("format"): run for run in written["runs"]}


class ThreeLeaves(Transformer):
    """Rounding each leaf and its moments costs seconds to compile with optimizations."""

    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(256, name="head")(nn.Embed(256, 16, name="bytes")(tokens))


@pytest.mark.optimized
def test_train_reports_each_format_and_resumes_to_the_same_bits(roundel, tmp_path, monkeypatch):
    small, compile, programs = functools.partial(Experiment, model=ThreeLeaves()), loop._compile, {}

    def compile_once(experiment, arm, *rest):
        return programs.setdefault(arm.name, compile(experiment, arm, *rest))

    monkeypatch.setattr(train_command, "Experiment", small)
    monkeypatch.setattr(loop, "_compile", compile_once)
    (tmp_path / "run.yaml").write_text(
        "n_epochs: 8\nbatch_per_epoch: 5\ninit_lr: 2e-2\nema_decay: .5"
    )
    line = "train text --config run.yaml --format HBFP8+state8 --no-statistics --out "
    printed = roundel(line + "whole")
    whole = runs(tmp_path / "whole")
    exact, narrow = whole["float32"], whole["hbfp8+state8"]
    assert f"{narrow['validation_loss']:.4f}" in printed
    assert exact["validation_loss"] < exact["train_losses"][0] / 2
    assert narrow["validation_loss"] != exact["validation_loss"]
    assert narrow["validation_loss"] == pytest.approx(exact["validation_loss"], rel=0.03)
    # Two moments and an EMA; then a byte each for the moments, and two for the shadow.
    assert exact["state_bytes_per_weight"] == pytest.approx(12, abs=0.05)
    assert narrow["state_bytes_per_weight"] == pytest.approx(8.2, abs=0.1)
    assert (tmp_path / "whole/curves.png").read_bytes().startswith(b"\x89PNG")

    save, saved = Checkpoints.save, []

    def save_and_stop_once(self, arm, *rest):
        save(self, arm, *rest)
        saved.append(arm)
        if len(saved) == 11:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", save_and_stop_once)
    assert "resumes" in roundel(line + "broken", 130)
    assert "seed was 0, and is now 1" in roundel(line + "broken --seed 1", 2)
    programs.clear()  # A resumed run compiles its own.
    roundel(line + "broken")
    assert len(saved) == 16
    for name, run in runs(tmp_path / "broken").items():
        assert run | {"seconds_per_step": 0} == whole[name] | {"seconds_per_step": 0}
    assert sorted(p.name for p in (tmp_path / "broken").iterdir()) == ["curves.png", "results.json"]


@pytest.mark.parametrize(
    ("rate", "reason"),
    [("1e30", "not finite was at head/kernel"), ("30", "grew most at head/kernel")],
)
def test_divergence_is_reported(roundel, tmp_path, rate, reason):
    (tmp_path / "run.toml").write_text(f"n_epochs = 5\ninit_lr = {rate}")
    printed = roundel("train text --config run.toml -f float32")
    assert "diverged at step" in printed and reason in printed
    run = runs(tmp_path / "roundel-train")["float32"]
    assert (run["diverged"], run["validation_loss"]) == (True, None)
    assert run["diverged_site"] == "head/kernel"
    assert (tmp_path / "roundel-train/layers-float32.png").read_bytes().startswith(b"\x89PNG")
    results.require_free(tmp_path / "roundel-train", ["float32"])


QUICK = "train text --steps 1 -f fp32 --out mine"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_restart_discards_a_damaged_checkpoint_and_nothing_of_the_users(roundel, tmp_path):
    mine, released = tmp_path / "mine", (RELEASE / "hbfp8.checkpoint").read_bytes()
    (mine / "orbax.checkpoint").mkdir(parents=True)
    (mine / "resnet.checkpoint").write_bytes(b"weights")
    (mine / "backup.checkpoint").write_bytes(released)
    theirs = contents(mine)
    (mine / "hbfp8.checkpoint").write_bytes(released[:-2000])
    assert "hbfp8.checkpoint is damaged" in roundel(QUICK, 2)
    assert "Read text as iso8859-15, starting 'the quick" in roundel(
        QUICK + " --restart --encoding iso8859-15 --no-statistics"
    )
    after = contents(mine)
    assert after.keys() - theirs.keys() == {"results.json", "curves.png"}
    assert theirs.items() <= after.items()
    results.require_free(mine)  # A later run may replace these results.


@pytest.mark.parametrize(
    "name", ["results.json", "curves.png", "layers-float32.png", "float32.checkpoint"]
)
@pytest.mark.parametrize("flag", ["", " --restart"])
def test_a_users_file_in_the_way_stops_the_run_before_it_starts(roundel, tmp_path, name, flag):
    mine = tmp_path / "mine"
    mine.mkdir()
    (mine / name).write_text('{"version": 1, "runs": []}')
    shutil.copy(RELEASE / "hbfp8.checkpoint", mine)
    before, printed = contents(mine), roundel(QUICK + flag, 2)
    assert f"{name} is in the way" in printed and "--restart" not in printed
    assert contents(mine) == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train missing", "Cannot read missing"),
        ("train .", "Cannot read ."),
        ("train run.toml", "too few"),
        ("train -f hbpf8", "mean 'hbfp8'? Nor"),
        ("train -f hbfp1", "from 1 to 24"),
        ("train -f hbfp8+noshadow", "Did you mean 'no-shadow'"),
        ("train -f mxfp8+no-shadow", "Only hbfp presets"),
        ("train --config run.toml --steps 3", "Remove --steps"),
        ("train --config run.toml", "no batch norm"),
        ("train text --encoding latin-99", "no encoding 'latin-99'"),
        ("train --encoding gbk", "remove --encoding"),
        ("train --out text", "File exists"),
        ("formats int44", "from 2 to 16"),
        ("formats math:pi", "math:pi gives no format"),
    ],
)
def test_bad_input_is_one_line(roundel, tmp_path, line, message):
    (tmp_path / "run.toml").write_text("n_epochs = 1\ninit_lr = 1\nreset_bn = true")
    (printed,) = roundel(line, 2).splitlines()
    assert message in printed


def test_every_preset_is_an_arm():
    assert [Arm.parse(name.upper()).name for name in PRESETS] == list(PRESETS)


def test_formats_gives_size_and_error(roundel):
    rows = {
        row[0]: row for row in map(str.split, roundel("formats fixed8.4 mxfp4").splitlines()) if row
    }
    # Rounding to steps of 1/16 errs by (1/16) / sqrt(12) = 1.80%.
    assert float(rows["fixed8.4"][4].rstrip("%")) == pytest.approx(1.80, abs=0.02)
    assert rows["mxfp4"][1:5] == ["0.5", "6", "yes", "4.25"]


def test_formats_takes_one_from_the_users_module(roundel, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "signs.py").write_text("import roundel\nSIGN = roundel.Codebook([-1, 1])")
    (row,) = (row for row in roundel("formats signs:SIGN").splitlines() if "signs:SIGN" in row)
    # The mean of (|x| - 1)² is 2 - 2·sqrt(2/π), and its root is 63.6%.
    assert float(row.split()[4].rstrip("%")) == pytest.approx(63.6, abs=0.3)


IMPORTS = """
import importlib.util, sys
sys.modules["pydantic"] = None
import roundel.cli, roundel.llm.settings
assert not {"torch", "transformers"} & set(sys.modules)
if importlib.util.find_spec("torch"):
    import torch_bridge.parity.suite
"""


def test_imports_need_no_pydantic_and_the_library_loads_no_torch():
    """Stock CUDA images have the other dependencies, so a checkout runs there as it is."""
    subprocess.run([sys.executable, "-c", IMPORTS], check=True)


def test_default_settings_need_no_pydantic(roundel, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    monkeypatch.setattr(results, "write_plot", lambda *_: None)
    train_command.train(
        Path("text"), ["fp32"], steps=1, statistics=False
    )  # A new typer has pydantic itself.
    assert runs(tmp_path / "roundel-train")["float32"]["steps"] == 1
    assert Settings().on_these_devices().precision != "auto"

    def learn(x, key):
        return rd.learn_rounding(lambda p, x: x @ p["w"], {"w": x}, x, x, "int4", key=key)[0]

    learned = jax.eval_shape(learn, jnp.eye(8), jax.random.key(0))
    assert learned["w"].format == rd.Int(4)
