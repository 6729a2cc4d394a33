"""`roundel quantize` and `roundel eval`, as they are typed."""

import csv
import json
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file

from roundel.export import gguf as gguf_export
from tests.bridge.pretrained import tiny
from tests.export.models import decoder, quantized
from torch_bridge.pretrained import quantize


@pytest.fixture
def line(llama):
    return f"quantize {llama} --out out --seq-len {tiny.LENGTH} "


def report_in(folder):
    return json.loads((folder / "roundel.json").read_text())


def first_windows(count):
    tokens = tiny.tokenizer()(tiny.TEXT, add_special_tokens=False).input_ids
    return np.reshape(tokens[: count * tiny.LENGTH], (count, -1))


def test_quantize_then_eval(command, line, llama, text, tmp_path):
    (tmp_path / "run.yaml").write_text("model_steps: 5\nprecision: float32")
    options = (
        "--samples 8 --config run.yaml --set Model-Steps=2 --export compressed-tensors,dequantized"
    )
    printed, out = command(f"{line} -f int3-g16 --calibration {text} {options}"), tmp_path / "out"
    assert "int3-g16 becomes int3-g16-bf16" in command.errors
    report = report_in(out)
    assert report["settings"]["model_steps"] == 2 and report["held_out_windows"] == 8
    assert report["bits_per_weight"] == 3 + 16 / 16 and "4.00 bits a quantized weight" in printed
    assert report["seconds"]["quantizing"] > 0 and report["peak_memory_gib"] > 0.1
    assert (out / "roundel-errors.png").read_bytes().startswith(b"\x89PNG")
    for name in "tokenizer.json", "tokenizer_config.json", "generation_config.json":
        assert (out / name).read_bytes() == (llama / name).read_bytes()

    # The table is about the model that transformers loads, on the windows after the samples.
    original, loaded = tiny.load(llama), tiny.load(out)
    with torch.no_grad():
        tokens = torch.tensor(first_windows(16)[8:])
        truth, got = (
            m(tokens, output_hidden_states=True).hidden_states[1] for m in (original, loaded)
        )
    error = ((got - truth).square().sum(-1) / truth.square().sum(-1)).mean()
    rows = list(csv.DictReader((out / "roundel-errors.csv").read_text().splitlines()))
    assert [row["block"] for row in rows] == ["model.layers.0", "model.layers.1"]
    assert float(rows[0]["error"]) == pytest.approx(float(error), rel=1e-3)

    scoring = f"--text {text} --seq-len {tiny.LENGTH} --windows 3 --dtype float32"
    with torch.no_grad():
        tokens = torch.tensor(first_windows(3))
        before, after = (model(tokens, labels=tokens) for model in (original, loaded))
    p, q = (x.logits[:, :-1].log_softmax(-1) for x in (before, after))
    for checkpoint in "out", "out/dequantized":
        result = json.loads(command(f"eval {checkpoint} {scoring} --json"))
        assert result["perplexity"] == pytest.approx(float(after.loss.exp()), rel=1e-4)
        assert result["reference_perplexity"] == pytest.approx(float(before.loss.exp()), rel=1e-4)
        assert result["kl"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-3)
    assert "KL divergence" in command(f"eval out {scoring}")
    assert "KL" not in command(f"eval out {scoring} --no-kl") + command(f"eval {llama} {scoring}")
    assert "--original" in command.errors


@pytest.mark.parametrize(
    "format, export, bits", [("mxfp4", "compressed-tensors", 4.25), ("int4-g32", "gguf", 4.5)]
)
def test_eval_scores_each_export_like_its_decoded_values(
    command, line, text, tmp_path, format, export, bits
):
    command(f"{line} --preset nearest -f {format} --export {export} --export dequantized")
    report = report_in(tmp_path / "out")
    written = report["exports"]
    assert written[export]["bits_per_weight"] == report["bits_per_weight"] == bits
    packed, plain = (
        json.loads(
            command(f"eval out/{each['path']} --text {text} --windows 2 --dtype float32 --json")
        )
        for each in written.values()
    )
    assert packed["seq_len"] == 64 and plain["kl"] > 1e-3
    for measure in "perplexity", "kl":
        assert packed[measure] == pytest.approx(plain[measure], rel=1e-4)


def test_eval_scores_what_loads_and_a_change_of_dtype_is_warned_of(command, text, tmp_path):
    model = tiny.save(tmp_path / "half", dtype=torch.float16, num_hidden_layers=1)
    command(f"quantize {model} --out out --seq-len 4 --preset nearest -f nvfp4")
    assert "Warning: The model is float16, but" in command.errors
    result = json.loads(command(f"eval out --text {text} --seq-len 16 --windows 1 --json"))
    tokens = torch.tensor(first_windows(1))
    for folder, prefix, dtype in (
        (tmp_path / "out", "", "bfloat16"),
        (model, "reference_", "float16"),
    ):
        with torch.no_grad():
            loss = hf.AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss
        assert result[f"{prefix}perplexity"] == pytest.approx(float(loss.exp()), rel=1e-5)
        assert result[f"{prefix}dtype"] == dtype
    assert "Did you mean 'float32'" in command(f"eval out --text {text} --dtype flaot32", 2)


def test_eval_refuses_models_whose_tokens_see_later_ones(command, text, tmp_path):
    tiny.save(tmp_path / "bert", "bert", intermediate_size=8)
    assert "it is an encoder (bert)" in command(f"eval bert --text {text}", 2)
    tiny.save(tmp_path / "gemma", "gemma3", use_bidirectional_attention=True)
    assert "see later ones" in command(f"eval gemma --text {text} --windows 1", 2)


def test_eval_refuses_weights_that_would_not_be_loaded(command, llama, text, tmp_path):
    config = shutil.copytree(llama, tmp_path / "wider") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 48}))
    assert "scored at random" in command(f"eval wider --text {text} --windows 1", 2)

    gguf_export.write(tmp_path, *quantized(decoder(attention_bias=True), None), tiny.tokenizer())
    assert "does not read all" in command(f"eval model.gguf --text {text} --windows 1", 2)


def test_gguf_has_a_default_format_and_what_the_models_files_say(command, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "Tiny-Chat")
    (model / "generation_config.json").write_text('{"eos_token_id": [0, 258], "num_beams": 2}')
    words = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    steps = [tokenizers.pre_tokenizers.Digits(True), words.pre_tokenizer]
    words.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    words.save(str(model / "tokenizer.json"))
    command("quantize Tiny-Chat --out out --seq-len 4 --preset nearest --export gguf")
    assert "no place for num_beams=2 of" in command.errors
    assert set(report_in(tmp_path / "out")["layers"].values()) == {"int4-g32"}
    fields = gguf.GGUFReader(tmp_path / "out/model.gguf").fields
    keys = "general.name", "tokenizer.ggml.pre", "tokenizer.ggml.eot_token_id"
    assert [fields[key].contents() for key in keys] == ["Tiny-Chat", "smollm", 258]


def test_a_format_that_an_export_lacks_is_refused_before_converting(command, line, monkeypatch):
    monkeypatch.delattr(quantize, "language_model")
    assert "GGUF cannot hold model.layers.0." in command(f"{line} -f int4-g64 --export gguf", 2)


def test_eval_refuses_an_original_that_has_changed(command, llama, text, tmp_path):
    copy = shutil.copytree(llama, tmp_path / "copy")
    report = {"model": str(llama), "model_sha256": "0", "exports": {}}
    (copy / "roundel.json").write_text(json.dumps(report))
    assert "has changed" in command(f"eval copy --text {text} --windows 1", 2)
    result = command(f"eval copy --text {text} --windows 1 --original {llama} --json")
    assert json.loads(result)["kl"] == 0
    assert "at most 64 tokens" in command(f"eval {llama} --text {text} --seq-len 65", 2)


def test_rules_give_layers_their_own_formats_or_skip_them(command, line, llama, tmp_path):
    rules = "--rule layers.0=skip --rule up_proj=int8-channel"
    command(f"{line} --preset nearest -f int3-g16 {rules}")
    assert "gate_proj is int3-g16-bf16, up_proj is int8-channel-bf16" in command.errors
    layers = report_in(tmp_path / "out")["layers"]
    assert layers.pop("model.layers.1.mlp.up_proj.weight") == "int8-channel-bf16"
    assert len(layers) == 6 and set(layers.values()) == {"int3-g16-bf16"}
    before, after = (load_file(f / "model.safetensors") for f in (llama, tmp_path / "out"))
    assert all(after[name].equal(x) for name, x in before.items() if ".layers.0." in name)
    assert "lm_head.weight" not in after
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out")("in").input_ids == [257]


def test_a_text_with_nothing_to_hold_out_is_still_measured(command, line, tmp_path):
    np.save(tmp_path / "tokens.npy", first_windows(8))
    printed = command(f"{line} --preset nearest -f int3-g16 --calibration tokens.npy --samples 8")
    assert "none is held out" in command.errors and "held-out" not in printed
    assert len(report_in(tmp_path / "out")["blocks"]) == 2


def test_both_commands_take_an_encoding_and_say_what_they_read(command, line, llama, tmp_path):
    (tmp_path / "a.txt").write_bytes(("Řeka " + tiny.TEXT[:2000]).encode("cp1250", "ignore"))
    read = "Read 1 sample of a.txt as cp1250, starting 'Řeka"
    command(
        f"{line} --preset nearest -f int3-g16 --calibration a.txt --samples 8 --encoding cp1250"
    )
    assert read in command.errors and "Řeka" not in str(report_in(tmp_path / "out"))
    command(f"eval {llama} --text a.txt --seq-len {tiny.LENGTH} --windows 1 --encoding cp1250")
    assert read in command.errors


@pytest.mark.parametrize(
    "options, message",
    [
        ("-f int4-g64", "model.layers.0.mlp.down_proj.weight"),
        ("-f bfp8", "cannot hold model.layers.0."),
        ("-f int3-g32 --export gguf", "model.layers.0."),
        ("-f int4-g16 --rule dwn_proj=skip", "Did you mean 'down_proj'"),
        ("-f int4-g16 --rule layers=skip", "nothing to quantize"),
        ("--rule down_proj", "--rule takes a pair"),
        ("-f int44-gx", "Unknown option 'gx'"),
        ("--calibration {text} --samples 1000", "1000 are needed"),
        ("--column text", "Give --calibration"),
        ("--encoding gbk", "Give --calibration"),
        ("--samples 1000000000", "over the limit"),
        ("--set batch_size=1000000000", "at most 4096"),
        ("--preset fats", "Did you mean 'fast'"),
        ("--preset fast --config run.toml", "Remove --preset"),
        ("--set sed=1", "Did you mean 'seed'"),
        ("--export guff", "Did you mean 'gguf'"),
        ("--out .", "current folder"),
    ],
)
def test_mistakes_are_refused_before_any_work(
    command, line, text, tmp_path, monkeypatch, options, message
):
    monkeypatch.delattr(quantize, "write_windows")
    monkeypatch.delattr(quantize, "quantize_model")
    assert message in command(line + options.format(text=text), 2)
    assert not list(tmp_path.iterdir())


def test_ctrl_c_says_how_to_go_on(command, line, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(quantize, "plan", interrupt)
    assert "The same command resumes" in command(line, 130)


def test_without_the_extra_the_bridge_works_and_the_command_names_it():
    program = (
        "import sys; sys.modules['transformers'] = None; from torch_bridge import *; "
        "from roundel.cli import main; main(['quantize', 'model', '--out', 'out'])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.splitlines() == [
        "roundel: This command needs transformers: install roundel again with its extra, "
        'as in pip install ".[llm]".'
    ]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear"},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 16},
    ],
)
def test_eval_refuses_a_gguf_whose_rotary_scaling_would_be_lost(command, text, tmp_path, rope):
    model = tiny.save(
        tmp_path / "scaled", rope_parameters={"factor": 2.0, "rope_theta": 1e4} | rope
    )
    command(f"quantize {model} --out out --seq-len 4 --preset nearest -f int4-g32 --export gguf")
    assert "has rotary scaling" in command(f"eval out --text {text}", 2)
