"""`roundel train` on several devices, and in two processes."""

import importlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from roundel.cli import main
from roundel.runs.checkpoints import Checkpoints
from roundel.train import results
from roundel.train.arms import Arm
from roundel.train.experiment import Experiment, default_config
from roundel.train.layout import Layout, Parallel
from roundel.train.loop import train_arm
from roundel.train.model import CONTEXT, Transformer
from roundel.train.text import Corpus
from tests.meshes import shard_shapes
from tests.train import worker

FILES = {
    "text": "the quick brown fox jumps over the lazy dog\n" * 40,
    "run.toml": "n_epochs = 40\nbatch_per_epoch = 1\ninit_lr = 0.2",
}
RUN = "train text --config run.toml --batch-size 4 -f hbfp8 --no-statistics --out"
ONE_DEVICE = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}


@pytest.fixture(autouse=True)
def small_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(importlib.import_module("roundel.cli.train"), "Experiment", worker.SMALL)
    monkeypatch.setattr(results, "write_plot", lambda path, histories: None)
    write_files(tmp_path)


def write_files(folder):
    for name, content in FILES.items():
        (folder / name).write_text(content)


def status_of(line):
    with pytest.raises(SystemExit) as exit:
        main(line.split())
    return exit.value.code


def in_two_processes(folders, lines):
    """What each printed. Each has one device, and `{id}` in a line is its number."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    joined = f" --parallel full --coordinator {address} --processes 2 --process-id {{id}}"
    children = [
        subprocess.Popen(
            [sys.executable, worker.__file__, *((line + joined).format(id=id) for line in lines)],
            cwd=folder,
            env=os.environ | ONE_DEVICE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for id, folder in enumerate(folders)
    ]
    try:
        printed = [child.communicate(timeout=900)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0, 0], printed
    return printed


@pytest.mark.optimized
def test_a_run_moves_from_four_devices_to_two_processes_and_back(tmp_path, monkeypatch):
    assert status_of(f"{RUN} alone") == 0
    save, held = Checkpoints.save, {}

    def save_and_stop(self, arm, state, history):
        save(self, arm, state, history)
        steps = len(history["train_losses"])
        # The weight, its moments and, if there is one, its shadow.
        held[arm, steps] = shard_shapes([x for x in jax.tree.leaves(state) if x.shape == (32, 256)])
        if (arm, steps) == ("hbfp8", 10):
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", save_and_stop)
    assert status_of(f"{RUN} moved --parallel data") == 130
    assert held["hbfp8", 10] == [(32, 256)] * 4

    (tmp_path / "damaged").mkdir()
    cut = (tmp_path / "moved/float32.checkpoint").read_bytes()[:-2000]
    (tmp_path / "damaged/float32.checkpoint").write_bytes(cut)
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    write_files(elsewhere)
    (tmp_path / "short").mkdir()
    shutil.copy("moved/float32.checkpoint", "short")
    short = RUN.replace("hbfp8", "float32")
    lines = [f"{RUN} moved --seed {{id}}", f"{short} damaged", f"{short} short"]
    lines.append(f"{RUN} moved --statistics")
    first, second = in_two_processes([tmp_path, elsewhere], lines)
    for printed in first, second:
        assert re.findall(r"status (\d+)", printed) == ["2", "2", "0", "130"], printed
        assert "processes differ in seed" in printed and "is damaged" in printed
    assert "holds 50% of the weights" in first and "Wrote" in first and "Wrote" not in second
    assert {path.name for path in elsewhere.iterdir()} == set(FILES)
    assert json.loads((tmp_path / "short/results.json").read_text())["processes"] == 2

    assert status_of(f"{RUN} moved --parallel full") == 0
    assert ("hbfp8", worker.INTERRUPTED_AT) not in held  # The two processes took those steps.
    assert held["hbfp8", 40] == [(32, 64)] * 4
    alone, moved = (
        json.loads((tmp_path / f"{n}/results.json").read_text()) for n in ("alone", "moved")
    )
    assert (moved["devices"], moved["parallel"], alone["devices"]) == (4, "full", 1)
    # Sums over devices round differently, and a last bit can tip a stochastic rounding.
    for one, other, tolerance in zip(alone["runs"], moved["runs"], (1e-4, 2e-3), strict=True):
        for curve in "train_losses", "validation_curve":
            np.testing.assert_allclose(other[curve], one[curve], rtol=tolerance)


@pytest.mark.parametrize(
    ("shape", "shard"),
    [((128, 128), (32, 128)), ((64, 128), (64, 32)), ((6, 8), (6, 2)), ((7,), (7,))],
)
def test_a_weight_is_cut_between_tiles_where_it_can_be(shape, shard):
    assert Layout.of(Parallel.FULL, 4).weight(np.empty(shape)).shard_shape(shape) == shard


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--parallel data --batch-size 6", "--batch-size 8"),
        ("--process-id 0", "need all of"),
        ("--coordinator localhost:7000 --processes 2 --process-id 0", "need all of --parallel"),
        ("--parallel data --coordinator no-port --processes 2 --process-id 0", "a free port"),
        (
            "--parallel data --coordinator localhost:7000 --processes 2 --process-id 2",
            "from 0 to 1",
        ),
    ],
)
def test_bad_options_are_one_line(options, message, capsys, monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("It joined."))
    assert status_of(f"train text {options}") == 2
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed


def test_the_transformer_trains_fully_sharded_as_on_one_device():
    corpus, model = Corpus.of(FILES["text"], CONTEXT), Transformer(width=8, depth=1)
    experiment = Experiment(corpus, default_config(3), batch_size=4, model=model)
    alone, sharded = (
        train_arm(experiment, Arm.parse("float32+state8"), layout=Layout.of(parallel, 4))
        for parallel in (None, Parallel.FULL)
    )
    np.testing.assert_allclose(sharded.train_losses, alone.train_losses, rtol=1e-3)
