"""The folders that are written, as transformers and compressed-tensors read them."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from hypothesis import given, settings
from hypothesis import strategies as st

import roundel as rd
from roundel.export import compressed_tensors, dequantized, shards
from roundel.export.layers import Origin
from tests.export.models import decoder, layer, logits, quantized, with_decoded

UP = "model.layers.0.mlp.up_proj.weight"


def load(folder, **options):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(found.values()), found
    return model


def assert_loads_the_decoded_values(folder, model, format_of, **options):
    config, tensors = quantized(model, format_of)
    layers = {name: each for name, each in tensors.items() if isinstance(each, rd.QArray)}
    compressed_tensors.check(layers, config)
    compressed_tensors.write(folder, config, tensors)
    assert torch.equal(logits(load(folder, **options)), logits(with_decoded(model, tensors)))


@pytest.mark.parametrize("format", ["int2-g32", "int3-g32-asym", "int4-g32", "int8-channel-asym"])
def test_integers_load_exactly(tmp_path, format):
    assert_loads_the_decoded_values(tmp_path, decoder(), format)


@pytest.mark.parametrize("format", ["int4-g32", "mxfp4"])
def test_a_bfloat16_model_loads_with_the_scales_that_were_tuned(tmp_path, format):
    format = compressed_tensors.adapt(rd.parse_format(format), "bfloat16")
    assert_loads_the_decoded_values(tmp_path, decoder(dtype=torch.bfloat16), format)


@pytest.mark.parametrize("format", ["nvfp4", "nvfp4-4over6"])
def test_nvfp4_loads_within_the_rounding_to_bfloat16(tmp_path, format):
    config, tensors = quantized(decoder(), format)
    compressed_tensors.write(tmp_path, config, tensors)
    loaded = load(tmp_path)
    assert logits(loaded).dtype == torch.bfloat16
    weight = loaded.state_dict()[UP].float().numpy()
    np.testing.assert_allclose(weight, rd.decode(tensors[UP]), rtol=2**-8)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    product = stored[f"{UP}_global_scale"].item() * float(tensors[UP].tensor_scale)
    assert abs(product - 1) <= 2**-24


def test_mixed_formats_skipped_layers_and_shards(tmp_path, monkeypatch):
    def format_of(name):
        special = {
            "0.mlp.up_proj": None,
            "1.mlp.up_proj": "mxfp4",
            "q_proj": "int8-channel-absmax-bf16",
        }
        return next((special[key] for key in special if key in name), "int4-g32-bf16")

    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    model = decoder("qwen2", torch.bfloat16, tie_word_embeddings=True)
    assert_loads_the_decoded_values(tmp_path, model, format_of)

    config = json.loads((tmp_path / "config.json").read_text())
    groups = config["quantization_config"]["config_groups"].values()
    layers = [name for name, x in model.named_modules() if "_proj" in name and format_of(name)]
    assert sorted(name for group in groups for name in group["targets"]) == sorted(layers)

    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    files = {path.name for path in tmp_path.glob("*.safetensors")}
    assert set(index["weight_map"].values()) == files and len(files) > 2
    assert "lm_head.weight" not in index["weight_map"]
    stored = safetensors.torch.load_file(tmp_path / index["weight_map"][UP])[UP]
    assert stored.dtype == torch.bfloat16 and torch.equal(stored, model.state_dict()[UP])


@pytest.mark.parametrize("format", ["int3-g32-asym", "int4-channel", "mxfp4"])
def test_conv1d_layers_are_packed_and_load_exactly(tmp_path, format):
    def format_of(name):
        return None if "attn" in name else format

    # With one scale a channel, layers of two heights share a block structure.
    model = decoder("gpt2", n_inner=96 if "channel" in format else 64)
    assert_loads_the_decoded_values(tmp_path, model, format_of)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert "transformer.h.0.mlp.c_fc.weight" not in stored


@pytest.mark.parametrize(
    ("formats", "message"),
    [
        ({"q_proj": "int4", "k_proj": "int4", "v_proj": None}, "v_proj is skipped"),
        ({"q_proj": "int8-g32", "k_proj": "int4-g32", "v_proj": "int4-g32"}, "q_proj is int8-g32"),
        ({"gate_proj": "int4-asym", "up_proj": "int4"}, "gate_proj is int4-g64-asym"),
        ({"gate_proj": "int4-absmax", "up_proj": "int4", "down_proj": "int8"}, None),
        ({"q_proj": None, "k_proj": None, "v_proj": None, "up_proj": "int4"}, None),
    ],
)
def test_layers_that_vllm_fuses_must_be_alike(formats, message):
    names = {f"model.layers.0.x.{part}.weight": format for part, format in formats.items()}
    layers = {name: layer(format) for name, format in names.items() if format}
    notes = compressed_tensors.check(layers, {}, None, Origin(tensor_names=names))
    assert [message in note and "Warning: vLLM" in note for note in notes] == [True] * bool(message)


def test_scales_that_loading_would_round_are_noted():
    (note,) = compressed_tensors.check({UP: layer("int4")}, {"dtype": "bfloat16"})
    assert "rounds float16 scales to bfloat16" in note
    assert not compressed_tensors.check({UP: layer("int4-bf16")}, {"dtype": "float16"})


def test_a_head_that_differs_is_kept_though_the_config_ties_it(tmp_path):
    config, tensors = quantized(decoder(tie_word_embeddings=True), "int4-g32")
    tensors["lm_head.weight"] = tensors["lm_head.weight"] + 1
    compressed_tensors.write(tmp_path, config, tensors)
    assert "lm_head.weight" in safetensors.torch.load_file(tmp_path / "model.safetensors")


@settings(max_examples=4)
@given(st.integers(2, 8), st.integers(1, 40), st.integers(1, 70))
def test_rows_and_zero_points_that_end_inside_a_word(tmp_path_factory, bits, rows, columns):
    weight = np.random.default_rng(0).normal(size=(rows, columns)).astype(np.float32)
    array = rd.encode(weight, rd.Int(bits, "channel", symmetric=False))
    folder = tmp_path_factory.mktemp("words")
    size = compressed_tensors.write(folder, {}, {UP: array})
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    codes = unpack_from_int32(stored[f"{UP}_packed"], bits, (rows, columns))
    zeros = unpack_from_int32(stored[f"{UP}_zero_point"], bits, (rows, 1), packed_dim=0)
    values = (codes.float() - zeros) * stored[f"{UP}_scale"].float()
    np.testing.assert_array_equal(values, rd.decode(array))
    assert size == rows * (4 * -(-columns * bits // 32) + 2) + 4 * -(-rows * bits // 32)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({UP: layer("bfp8")}, "up_proj.weight in bfp8.*dequantized"),
        ({UP: layer("int12-g32")}, "up_proj.weight in int12"),
        ({UP: layer("int4-t8x8")}, "up_proj.weight in int4-t8x8"),
        ({UP: layer("mxfp4-g16")}, "up_proj.weight in mxfp4-g16"),
        ({UP: layer("int4-g32", (64, 33))}, "up_proj.weight has 33 inputs"),
        ({UP: layer("int4-g128")}, "up_proj.weight has 64 inputs"),
        ({UP: layer("int4-g32", (4, 64, 64))}, "up_proj.weight has shape"),
        ({"project_in.weight": layer("int4-g32")}, "project_in.weight is not"),
        (
            {"a.0.b.weight": layer("int4", axis=0), "a.0.c.weight": layer("int8", axis=0)},
            "b.weight is int4-g64 and a.0.c.weight is int8-g64.*dequantized",
        ),
        ({}, "No layer"),
    ],
)
def test_what_cannot_be_held_is_refused_by_name(layers, message):
    with pytest.raises(ValueError, match=message):
        compressed_tensors.check(layers, {})


@pytest.mark.parametrize("format", ["int4-g32", "mxfp4", "nvfp4"])
def test_a_weight_that_is_not_finite_is_refused(tmp_path, format):
    weight = np.ones((64, 64), np.float32)
    weight[3, 3] = np.inf
    with pytest.raises(ValueError, match=r"up_proj\.weight holds a NaN"):
        compressed_tensors.write(tmp_path, {}, {UP: rd.encode(weight, format)})


@pytest.mark.parametrize(
    ("format", "dtype"), [("int4-g32", torch.float32), ("mxfp4", torch.bfloat16)]
)
def test_dequantized_weights_load_unrounded(tmp_path, format, dtype):
    config, tensors = quantized(decoder(dtype=torch.bfloat16, tie_word_embeddings=True), format)
    dequantized.write(tmp_path, config, tensors)
    loaded = load(tmp_path)
    assert loaded.dtype == dtype
    for name, values in rd.decode(tensors).items():
        np.testing.assert_array_equal(loaded.state_dict()[name].float(), np.float32(values))
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert stored["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert "lm_head.weight" not in stored
