"""The options of `roundel quantize` that choose formats, and how they combine."""

import json

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

from tests.bridge.pretrained import tiny
from tests.export.llama_cpp import needs_llama_cpp, run
from torch_bridge.pretrained import quantize


@pytest.fixture
def line(llama):
    return f"quantize {llama} --out out --seq-len {tiny.LENGTH} "


def tensors_in(folder):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}


def layers_in(folder):
    return json.loads((folder / "roundel.json").read_text())["layers"]


def test_a_float_file_has_the_sources_bits_and_converts_nothing(
    command, llama, tmp_path, monkeypatch
):
    monkeypatch.delattr(quantize, "language_model")
    assert "model.gguf" in command(f"quantize {llama} --out out -f BF16")
    written = tensors_in(tmp_path / "out")["blk.1.ffn_up.weight"]
    source = load_file(llama / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    values = gguf.dequantize(written.data, written.tensor_type)
    np.testing.assert_array_equal(values, source.float())
    assert written.tensor_type.name == "BF16" and layers_in(tmp_path / "out") == {}


@needs_llama_cpp
def test_a_mix_has_the_types_that_llama_quantize_gives_our_float_file(
    command, line, llama, tmp_path
):
    command(f"quantize {llama} --out floats -f bf16")
    run("llama-quantize", tmp_path / "floats/model.gguf", tmp_path / "model.gguf", "Q4_K_M", 1)
    command(line + "-f Q4_k_M --preset nearest")
    ours, theirs = (
        {name: x.tensor_type.name for name, x in tensors_in(folder).items()}
        for folder in (tmp_path / "out", tmp_path)
    )
    assert ours == theirs and ours["token_embd.weight"] == "Q8_0"


@pytest.mark.parametrize(
    "options, message",
    [
        ("-f bf16 --preset fast", "nothing to solve for"),
        ("-f iq3_xxs", "does not write llama.cpp's IQ3_XXS"),
        ("-f int4-g32 --embedding int8-g32 --head int4-g32", "one tied matrix"),
        ("-f q4_k_m --scheme w8a8", "Remove --format, or --scheme"),
        ("-f bf16 --kv-cache fp8", "Only compressed-tensors holds"),
        ("--embedding int8-gx", "Unknown option 'gx'"),
    ],
)
def test_options_that_conflict_are_refused_before_converting(
    command, line, tmp_path, monkeypatch, options, message
):
    monkeypatch.delattr(quantize, "language_model")
    assert message in command(line + options, 2)
    assert not list(tmp_path.iterdir())
