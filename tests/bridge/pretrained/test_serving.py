"""`--scheme` and `--kv-cache`, from the command to the model that transformers runs."""

import json

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import roundel as rd
from roundel.export.schemes import recipe_for
from tests.bridge.pretrained import tiny
from tests.bridge.pretrained.test_commands import first_windows, report_in
from torch_bridge.pretrained import evaluate

RULES = {
    "layers.0.self_attn.[qkv]_proj": "NVFP4A4",
    "layers.0.self_attn.o_proj": "w8a8",
    "layers.0.mlp.down_proj": "mxfp4a4",
    "layers.0.mlp": "fp8_block",
    "layers.1.mlp.down_proj": "skip",
}


def as_scored(folder):
    return evaluate._Checkpoint(folder, False).load("float32")


def emulated(model, weights, recipe, tokens):
    """The logits of the model that roundel tunes."""

    def forward(params, hidden):
        for name, block in model.blocks.items():
            with jax.named_scope(name):
                hidden = block.apply(params[name], hidden)
        return hidden

    params = {
        name: {leaf: weights[f"{name}.{leaf}"].float().numpy() for leaf in block.params}
        for name, block in model.blocks.items()
    }
    hidden = jax.jit(rd.quantize_matmuls(forward, recipe))(params, model.embed(tokens))
    return model.head().apply(model.head().params, hidden)


def test_transformers_computes_what_roundel_emulates(command, conversions, text, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "num_key_value_heads": 2}
    source = tiny.save(tmp_path / "wide", **sizes)
    rules = " ".join(f"--rule {pattern}={name}" for pattern, name in RULES.items())
    command(
        f"quantize {source} --out out --scheme FP8 --kv-cache fp8 {rules} --preset nearest "
        f"--calibration {text} --samples 4 --seq-len 16 --export compressed-tensors,dequantized"
    )
    assert "dequantized export holds the weights alone" in command.errors
    report, stored = report_in(tmp_path / "out"), load_file(tmp_path / "out/model.safetensors")
    assert len(report["activations"]) == 13 and report["kv_cache"] == "fp8"
    for kind in "weight", "input":
        scales = [stored[f"model.layers.0.self_attn.{x}_proj.{kind}_global_scale"] for x in "qkv"]
        assert len(torch.cat(scales).unique()) == 1

    # A static scale is the least power of two that clips nothing on the calibration text.
    tokens, plain = first_windows(4), tiny.load(tmp_path / "out/dequantized")
    with torch.no_grad():
        output = plain(torch.tensor(tokens), use_cache=True, output_hidden_states=True)
        first_input = plain.model.layers[0].input_layernorm(output.hidden_states[0])
    cache, attention = output.past_key_values.layers[1], "model.layers.1.self_attn"
    for x, limit in (
        (cache.keys, 448 * stored[f"{attention}.k_scale"]),
        (cache.values, 448 * stored[f"{attention}.v_scale"]),
        (first_input, 6 * 448 / scales[0]),
    ):
        assert limit / 2 < x.abs().max() <= limit

    (model,) = (model for (name, *_), model in conversions.items() if name == str(source))
    recipe = recipe_for(report["activations"], model.blocks)
    ours = emulated(model, plain.state_dict(), recipe, tokens)
    theirs = tiny.logits(as_scored(tmp_path / "out"), tokens)
    # Sums differ in their last bits, so now and then a value rounds the other way.
    misses, effects = (np.linalg.norm(x - theirs, axis=-1) for x in (ours, output.logits.numpy()))
    assert np.median(misses / effects) < 1e-3

    said = command(f"eval out --text {text} --windows 1 --no-kl")
    assert "fp4 in groups of 16 in 3 layers, int8 per token in 1 layer," in said
    assert "KV cache        quantized to fp8 per tensor" in said
    result = json.loads(command(f"eval out/dequantized --text {text} --windows 1 --no-kl --json"))
    assert (result["activations"], result["kv_cache"]) == ({}, None)


def test_weights_are_tuned_and_measured_with_the_activations_quantized(
    command, llama, text, tmp_path
):
    command(
        f"quantize {llama} --out out --scheme nvfp4 --kv-cache fp8 --calibration {text} "
        "--samples 8 --seq-len 16 --preset fast --set precision=float32"
    )
    with torch.no_grad():
        tokens = torch.tensor(first_windows(16)[8:])
        truth, got = (
            model(tokens, output_hidden_states=True).hidden_states[1]
            for model in (tiny.load(llama), as_scored(tmp_path / "out"))
        )
    error = ((got - truth).square().sum(-1) / truth.square().sum(-1)).mean()
    reported = report_in(tmp_path / "out")["blocks"]["model.layers.0"]["error"]
    assert reported == pytest.approx(float(error), rel=0.02)
    stored = load_file(tmp_path / "out/model.safetensors")
    fused = [stored[f"model.layers.1.self_attn.{x}_proj.weight_global_scale"] for x in "qkv"]
    assert len(torch.cat(fused).unique()) == 1 and "tensor scale" not in command.errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--scheme w8a9", "Did you mean"),
        ("--scheme w8a8 --format int4-g32", "Remove --format, or --scheme"),
        ("--kv-cache int4", "can be quantized to fp8"),
        ("--format w8a8 --export dequantized", "Only compressed-tensors holds"),
        ("--format w4a16", "as in w4a16-g32"),
        ("--scheme fp8-block", "Use the scheme fp8"),
        ("--scheme w8a8 --rule layers=int8-channel", "that earlier rules leave"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_fix(command, llama, options, message):
    assert message in command(f"quantize {llama} --out out --seq-len 16 {options}", 2)
