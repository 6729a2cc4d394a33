"""Serving schemes and quantized ends, against the compressed-tensors package and transformers."""

import json

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationScheme,
    QuantizationStatus,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import forward_quantize

import roundel as rd
from roundel.export import compressed_tensors, dequantized, shards
from roundel.export.compressed_activations import read_activations
from roundel.export.layers import Origin
from roundel.export.schemes import INPUTS, KV_CACHE, Activations, parse_scheme, scheme_in_rule
from tests.export.models import decoder, layer, logits, quantized, with_decoded
from tests.export.test_checkpoints import UP, load

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PRESETS = {
    "w2a16": "W2A16",
    "w3a16": "W3A16",
    "W4A16": "W4A16",
    "w4a16_asym": "W4A16_ASYM",
    "w8a16": "W8A16",
    "w4a8": "W4A8",
    "w8a8": "W8A8",
    "int8": "INT8",
    "fp8": "FP8_DYNAMIC",
    "FP8_DYNAMIC": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "nvfp4": "NVFP4",
    "nvfp4a16": "NVFP4A16",
    "MXFP4": "MXFP4",
    "mxfp4a16": "MXFP4A16",
}


def description_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("name", PRESETS)
def test_a_scheme_is_the_packages_preset(name):
    scheme = parse_scheme(name)
    activations = Activations({UP: scheme.inputs} if scheme.inputs else {})
    layers = {UP: layer(scheme.weights, (128, 128), -1)}
    plan = compressed_tensors.Plan.of(layers, (), {}, Origin(activations=activations))
    (group,) = plan.description([])["config_groups"].values()
    preset = preset_name_to_scheme(PRESETS[name], ["Linear"])
    preset.format = infer_module_format(torch.nn.Linear, preset).value
    assert QuantizationScheme(**group).model_dump() == preset.model_dump()


def test_names():
    assert parse_scheme("W4A16-G32-asym").weights == "int4-g32-asym"
    assert [scheme_in_rule(x) for x in ("nvfp4", "MXFP4", "int8", "q4_k_m", None)] == [None] * 5
    assert scheme_in_rule("NVFP4A4") == parse_scheme("nvfp4") and scheme_in_rule("fp8").inputs
    for name in "w8a9", "fp8-g64", "w4a16-g0", "":
        with pytest.raises(ValueError, match=r"Unknown scheme.*w8a8"):
            parse_scheme(name)


@pytest.mark.parametrize("operand", [*INPUTS.values(), KV_CACHE], ids=[*INPUTS, "cache"])
def test_activations_are_rounded_as_the_package_rounds_them(operand):
    rng = np.random.default_rng(0)
    # Over this range, some of NVFP4's scales are subnormal and some are zero.
    x = rng.normal(size=(2, 48, 128)) * 2.0 ** rng.uniform(-16, 8, (2, 48, 1))
    x = x.astype(np.float32)
    x[0, 0], x[0, 1], x[0, 2] = 0, np.arange(128) / 16, np.arange(128) / -4
    module = torch.nn.Module()
    module.quantization_status = QuantizationStatus.FROZEN
    if operand.largest:
        scale = torch.tensor([operand.static_scale(float(np.abs(x).max()))])
        module.input_scale = scale
        module.input_global_scale = None if operand is KV_CACHE else 1 / scale
    theirs = forward_quantize(
        module, torch.tensor(x), "input", QuantizationArgs(**operand.arguments)
    )
    np.testing.assert_array_equal(rd.quantize(x, operand.format), theirs)


def assert_loads(folder, model, config, tensors):
    """The model has the decoded values, and the files have the size that was foretold."""
    layers = {name: x for name, x in tensors.items() if isinstance(x, rd.QArray)}
    compressed_tensors.write(folder, config, tensors)
    if model.config.tie_word_embeddings:
        twin = with_decoded(model, tensors | {HEAD: tensors[EMBEDDING]})
    else:
        twin = with_decoded(model, tensors)
    assert torch.equal(logits(load(folder)), logits(twin))
    files = list(folder.glob("*.safetensors"))
    count = sum(len(safetensors.torch.load_file(file)) for file in files)
    foretold = compressed_tensors.file_bytes(layers, tensors, config)
    assert 0 <= foretold - sum(file.stat().st_size for file in files) < 24 * count


@pytest.mark.parametrize(
    ("tied", "embedding", "head"),
    [
        (True, "int4-g32", None),
        (True, "int8-channel-asym", None),
        (False, "fp8_e4m3-scaled-channel", "int4-g32"),
        (False, None, "int8-channel-asym"),
    ],
)
def test_the_embedding_and_the_head_load(tmp_path, monkeypatch, tied, embedding, head):
    monkeypatch.setattr(shards, "SHARD_BYTES", 30_000)
    model = decoder(tie_word_embeddings=tied, vocab_size=320, num_hidden_layers=1)
    config, tensors = quantized(model, "int4-g32")
    for name, format in (EMBEDDING, embedding), (HEAD, head):
        tensors[name] = rd.encode(tensors[name], format) if format else tensors[name]
    if tied:
        del tensors[HEAD]
    assert_loads(tmp_path, model, config, tensors)

    (plain := tmp_path / "plain").mkdir()
    dequantized.write(plain, config, tensors)
    assert torch.equal(logits(load(plain)), logits(load(tmp_path)))


@pytest.mark.parametrize(
    ("formats", "inputs", "message"),
    [
        ({EMBEDDING: "int4-g32", UP: "int3-g32"}, {}, "under 8 bits.*--embedding int8-channel"),
        ({EMBEDDING: "mxfp4", UP: "mxfp4"}, {UP: "mxfp4"}, "beside quantized activations"),
        ({UP: "fp8_e4m3-scaled"}, {}, "cannot hold"),
        ({UP: "nvfp4-t16x8"}, {}, "cannot hold"),
    ],
)
def test_what_transformers_could_not_load_is_refused(formats, inputs, message):
    layers = {name: layer(format) for name, format in formats.items()}
    with pytest.raises(ValueError, match=message):
        compressed_tensors.check(layers, {}, None, Origin(activations=Activations(inputs)))


@pytest.mark.parametrize(("family", "format"), [("llama", "t48x32"), ("gpt2", "channel")])
def test_fp8_weights_load_exactly(tmp_path, family, format):
    model = decoder(family, num_hidden_layers=1, tie_word_embeddings=False)
    assert_loads(tmp_path, model, *quantized(model, f"fp8_e4m3-scaled-{format}"))


@pytest.mark.parametrize("axis", [-1, ((0,), (1,))])
def test_tiles_of_nvfp4_are_exported_unchanged(tmp_path, axis):
    weight = np.random.default_rng(0).normal(size=(40, 32)).astype(np.float32)
    array = rd.encode(weight, rd.Recipe.nvfp4().forward.right.format, axis=axis)
    compressed_tensors.write(tmp_path, {}, {UP: array})
    assert description_in(tmp_path)["config_groups"]["group_0"]["weights"]["group_size"] == 16
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    codes = torch.stack([stored[f"{UP}_packed"] & 15, stored[f"{UP}_packed"] >> 4], -1).flatten(1)
    elements = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() % 8] * (-1) ** (codes > 7)
    scales = stored[f"{UP}_scale"].float().repeat_interleave(16, 1) / stored[f"{UP}_global_scale"]
    np.testing.assert_allclose(elements * scales, rd.decode(array), rtol=2**-22)


def test_fused_nvfp4_layers_with_tensor_scales_of_their_own_are_noted():
    values = np.random.default_rng(0).normal(size=(40, 32)).astype(np.float32)

    def notes(*sizes):
        names = (f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkvo")
        weights = {n: rd.encode(x * values, "nvfp4") for n, x in zip(names, sizes, strict=True)}
        return compressed_tensors.check(weights, {"dtype": "bfloat16"})

    assert "one tensor scale" in notes(1, 9, 1, 1)[0]
    assert not notes(1, -1, 1, 9)


def test_activations_are_read_back(tmp_path):
    down, attention = UP.replace("up", "down"), "model.layers.0.self_attn"
    scales = {UP: 2.0**-7, f"{attention}.k_scale": 0.5, f"{attention}.v_scale": 4.0}
    written = Activations({UP: "nvfp4"}, (attention,), scales)
    weights = dict.fromkeys((UP, down), rd.encode(np.ones((40, 32), np.float32), "nvfp4-pow2"))
    compressed_tensors.write(tmp_path, {}, weights, None, Origin(activations=written))
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    tensors = weights | {name: x.numpy() for name, x in stored.items() if ".weight" not in name}
    description = description_in(tmp_path)
    assert read_activations(description, tensors) == (written, weights)
    with pytest.raises(ValueError, match="input_global_scale is missing"):
        read_activations(description, weights)
    static = preset_name_to_scheme("FP8", ["re:.*_proj"]).model_dump(mode="json")
    with pytest.raises(ValueError, match="No scheme here rounds inputs"):
        read_activations({"config_groups": {"a": static}}, weights)


def test_a_budgets_candidates_have_the_bytes_that_encoding_gives():
    shape = (96, 192)
    formats = compressed_tensors.candidates(UP, shape, "bfloat16")
    assert {format.block for format in formats} == {32, 64, "channel"}
    like = jax.ShapeDtypeStruct(shape, np.float32)
    for format in formats[::4]:
        array = jax.eval_shape(lambda x, format=format: rd.encode(x, format), like)
        # A QArray has a byte for each zero point, and the file packs them. It adds the shape.
        zeros = 0 if format.symmetric else array.zero_point.size * (8 - format.bits) // 8
        size = compressed_tensors.tensor_bytes(UP, shape, format, "bfloat16")
        assert size == array.nbytes - zeros + 16 and format.scale_dtype == "bfloat16"
    assert [x.bits for x in compressed_tensors.candidates(EMBEDDING, shape, "float16")] == [8]
    assert not compressed_tensors.candidates("model.norm.weight", (96,), "float16")
    gate, down = UP.replace("up", "gate"), UP.replace("up", "down")
    assert compressed_tensors.alike([gate, down, UP]) == [[gate, UP]]
