"""Each program of examples/ runs at a tiny size, and learns."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import roundel as rd

EXAMPLES = Path(__file__).parent.parent / "examples"


def main_of(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


def test_nnx_experts(capsys):
    losses = main_of("nnx_experts")(steps=30, width=16, depth=2)
    assert losses[-1] < 0.75 * losses[0]
    experts = [line for line in capsys.readouterr().out.splitlines() if "experts/up" in line]
    assert len(experts) == 1 and "hbfp8" in experts[0]


def test_equinox_mlp(tmp_path):
    out = tmp_path / "spirals.safetensors"
    assert main_of("equinox_mlp")(steps=150, out=out) > 0.95
    assert isinstance(rd.load(out)["layers/1/weight"], rd.QArray)


def test_hugging_face_4bit(tmp_path):
    pytest.importorskip("transformers")
    from tests.bridge.pretrained import tiny

    source = tiny.save(tmp_path / "source", num_hidden_layers=1, intermediate_size=32)
    text, out = tmp_path / "text.txt", tmp_path / "tuned"
    text.write_text(tiny.TEXT)
    scores = main_of("hugging_face_4bit")(str(source), text, out, steps=40, length=16, rate=1e-2)
    assert scores["rounded"] != scores["float32"]
    assert scores["tuned"] < scores["float32"] / 4
    weight = tiny.load(out).model.layers[0].mlp.up_proj.weight.detach().numpy()
    assert max(len(np.unique(group)) for group in weight.reshape(-1, 32)) <= 16
