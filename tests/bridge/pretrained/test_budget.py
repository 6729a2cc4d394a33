"""`--size`, `--bits` and `--rules`, against the files that come out."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import roundel as rd
from roundel.budget.language_models import model_costs
from roundel.budget.limits import Limit
from roundel.llm.settings import Settings
from roundel.rules import Rules
from tests.bridge.pretrained import tiny
from torch_bridge.pretrained import budget, quantize
from torch_bridge.pretrained.budget_menu import Open, Tensors
from torch_bridge.pretrained.exports import Exports
from torch_bridge.pretrained.source import Source

EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def line(llama, text):
    options = f"--seq-len {tiny.LENGTH} --samples 8 --calibration {text} --preset nearest"
    return f"quantize {llama} {options} "


def report_in(folder):
    return json.loads((folder / "roundel.json").read_text())


def least_size(command, line):
    return int(re.search(r"\((\d+) bytes\)", command(f"{line} --size 1kB", 2))[1])


def test_a_gguf_file_fills_its_size_resumes_and_is_made_again_by_its_rules(
    command, line, tmp_path, monkeypatch
):
    line += "--export gguf -f q4_0,q8_0 --embedding q4_0,q8_0"
    # Q8_0 takes 16 bytes more for 32 weights: there is room for five and a half layers in it.
    size = least_size(command, f"{line} --out out") + 512 * 5 + 256
    with monkeypatch.context() as patch:
        patch.setattr(quantize, "quantize_model", interrupt)
        command(f"{line} --out out --size {size}", 130)
    assert "size was" in command(f"{line} --out out --size {size + 1}", 2)
    monkeypatch.delattr(budget, "model_costs")
    printed = command(f"{line} --out out --size {size}")

    file = tmp_path / "out/model.gguf"
    types = {x.name: x.tensor_type.name for x in gguf.GGUFReader(file).tensors}
    assert file.stat().st_size == size - 256 and list(types.values()).count("Q8_0") == 5
    assert types["token_embd.weight"] == "Q4_0"
    assert re.search(r"model\.layers\.1( +\S+){7} *\n", printed) and EMBEDDING in printed
    assert (tmp_path / "out/roundel-budget.png").read_bytes().startswith(b"\x89PNG")

    command(f"{line.partition(' -f ')[0]} --out again --rules out/roundel-rules.json")
    assert (tmp_path / "again/model.gguf").read_bytes() == file.read_bytes()
    over_them = f"{line} --out out --overwrite --rules out/roundel-rules.json"
    assert "would replace the input" in command(over_them, 2)


def interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.parametrize("more", [0, 2000])
def test_a_checkpoint_fits_its_size_keeps_fused_layers_alike_and_loads(
    command, line, tmp_path, more
):
    line += "--out out -f int4-g32,int8-g32 --kv-cache fp8 --rule layers.0.mlp.up_proj=int8-g32"
    size = least_size(command, line)
    # The cache's scales are counted once the model is converted.
    size = int(re.search(r"\((\d+) bytes\)", command(f"{line} --size {size}", 2))[1]) + more
    command(f"{line} --size {size}")

    file, layers = tmp_path / "out/model.safetensors", report_in(tmp_path / "out")["layers"]
    assert size - 1024 < file.stat().st_size <= size
    assert load_file(file)[EMBEDDING].dtype == torch.int8
    assert layers["model.layers.0.mlp.gate_proj.weight"].startswith("int8")
    for block in 0, 1:
        for fused in r"[qkv]_proj", r"(gate|up)_proj":
            own = {x for name, x in layers.items() if re.search(rf"{block}\.\w+\.{fused}", name)}
            assert len(own) == 1
    assert np.isfinite(tiny.logits(tiny.load(tmp_path / "out"), [[1, 2, 3]])).all()


@pytest.mark.parametrize(("family", "block"), [("gpt2", "h.0"), ("mixtral", "layers.0")])
def test_a_skipped_block_leaves_the_others_to_the_budget(family, block, tmp_path):
    source = Source(tiny.save(tmp_path / "model", family, num_hidden_layers=2))
    tensors = Tensors(source, Exports("compressed-tensors"), Limit.of(None, 6))
    menu, _ = tensors.menu(Rules([(block, None), ("*", Open())]))
    assert set(menu.nbytes) == {name for name in tensors.shapes if ".1." in name}


def test_bits_are_those_of_the_stored_codes_and_scales(command, line, tmp_path):
    command(f"{line} --out out -f int4-g32,int8-g32 --bits 6.3")
    tensors = load_file(tmp_path / "out/model.safetensors")
    stored = sum(x.nbytes for name, x in tensors.items() if name.endswith(("packed", "scale")))
    # Six of the 14 layers have room for 8 bits.
    assert 8 * stored / (14 * 32 * 32) == pytest.approx(4.5 + 4 * 6 / 14)
    assert tensors[EMBEDDING].dtype == torch.bfloat16 and "--embedding auto" in command.errors


def test_the_estimated_costs_of_a_tied_table_and_of_layers_are_their_kl_divergences(llama):
    tokens = np.random.default_rng(0).integers(tiny.VOCABULARY, size=(28, tiny.LENGTH))
    names = [
        EMBEDDING,
        "model.layers.0.mlp.up_proj.weight",
        "model.layers.1.self_attn.v_proj.weight",
    ]
    format, reference = rd.parse_format("int4-g32"), tiny.load(llama)
    model = quantize.language_model(Source(llama), tiny.LENGTH)
    costs = model_costs(model, tokens, dict.fromkeys(names, (format,)), Settings.preset("nearest"))

    def log_probabilities():
        return torch.tensor(tiny.logits(reference, tokens)).double().log_softmax(-1)

    exact = log_probabilities()
    for name in names:
        weight = reference.get_parameter(name)
        before = weight.data
        weight.data = torch.tensor(np.asarray(rd.quantize(before.numpy(), format)))
        divergence = (exact.exp() * (exact - log_probabilities())).sum(-1).mean()
        weight.data = before
        assert costs[name][format] == pytest.approx(float(divergence), rel=0.2)


@pytest.mark.parametrize(
    "options, message",
    [
        ("--size 9kB", "cannot be met: the least is"),
        ("--bits 4.2 --export gguf", "the least is 4.25 bits"),
        ("--size 1MB --bits 3", "Give one of the two"),
        ("--size 3.5", "is not a size"),
        ("--size 1MB -f q4_k_m", "Keep one of the two"),
        ("--size 1MB --scheme w8a8", "Keep one of the two"),
        ("--size 1MB -f int4-g32", "nothing to choose"),
        ("--size 1MB --export dequantized", "size of the float model"),
        ("--size 1MB --export gguf -f int3-g32,q8_0", "int3-g32"),
        ("--size 1MB --rule dwon_proj=skip", "Did you mean"),
        ("--rules none.json", "none.json"),
    ],
)
def test_a_bad_budget_is_refused_before_converting(
    command, line, tmp_path, monkeypatch, options, message
):
    monkeypatch.delattr(quantize, "language_model")
    assert message in command(f"{line} --out out {options}", 2)
    assert not list(tmp_path.iterdir())
