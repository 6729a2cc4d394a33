"""Reading a result back, exporting it again, and exporting what training makes of it."""

import json
import shutil

import gguf
import jax
import numpy as np
import optax
import pytest
import safetensors.torch
import torch
import transformers

import roundel as rd
import torch_bridge as tb
from roundel.export.schemes import Activations
from tests.bridge.pretrained import tiny
from torch_bridge.pretrained.exports import Exports
from torch_bridge.pretrained.source import Source

UP, DOWN = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "down"))
SQUARE = {"hidden_size": 64, "head_dim": 32, "num_key_value_heads": 2, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """In bfloat16, with matrices of one shape."""
    return tiny.save(tmp_path_factory.mktemp("source"), **SQUARE)


def encoded(source, format, axis=-1):
    """The blocks' matrices, with scales that the format would not fit to their values again."""
    weights = {}
    for name, x in tiny.load(source).named_parameters():
        if x.ndim > 1 and (".layers." in name or ".h." in name) and "mlp.gate." not in name:
            values = x.detach().numpy()
            blunt = rd.encode(values / 2, format, axis=axis)
            weights[name] = rd.grids_of(blunt).over(values).encode(values / 3)
    return weights


def written(source, weights, out, export="compressed-tensors", format=None):
    tb.export_pretrained(source, weights, format, out=out, export=export, quiet=True)
    return out


@pytest.fixture(scope="module")
def weights(source):
    return encoded(source, "int4-g64-bf16")


@pytest.fixture(scope="module")
def result(source, weights, tmp_path_factory):
    return written(source, weights, tmp_path_factory.mktemp("result") / "out")


def assert_same_parts(found, expected):
    for name, array in expected.items():
        assert (found[name].format, found[name].shape) == (array.format, array.shape)
        for ours, theirs in zip(*map(jax.tree.leaves, (found[name], array)), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def assert_same_values(found, expected):
    for name, values in rd.decode(expected).items():
        np.testing.assert_array_equal(rd.decode(found[name]), values, err_msg=name)


def in_transformers(folder, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model(torch.tensor([[1]]))  # That unpacks the weights.
    return {name: x.detach().float().numpy() for name, x in model.state_dict().items()}


@pytest.mark.filterwarnings("ignore:.*FP4")
@pytest.mark.parametrize(
    "format", ["int3-g32-asym", "int8-channel-absmax", "mxfp4", "nvfp4"], ids=str
)
def test_codes_and_scales_load_again(source, format, tmp_path):
    weights = encoded(source, format)
    found = tb.read_quantized(written(source, weights, tmp_path / "out"))
    assert_same_parts(found, weights)
    floats = {n: x.detach().numpy() for n, x in tiny.load(source).named_parameters()}
    assert list(found) == list(floats)
    assert_same_values(found, floats | weights)


def test_gpt2s_transposed_weights_load_again(tmp_path):
    source = tiny.save(tmp_path / "source", "gpt2", n_inner=32, num_hidden_layers=1)
    weights = encoded(source, "int4-g16-asym-bf16", axis=0)
    for export in "compressed-tensors", "dequantized":
        out = written(source, weights, tmp_path / export, export)
        assert_same_values(tb.read_quantized(out), weights)
    name, weight = weights.popitem()
    with pytest.raises(ValueError, match=r"groups along its outputs.*axis=0"):
        written(source, {name: rd.encode(rd.decode(weight), "int4-g16")}, tmp_path / "across")


def test_experts_load_again_as_stacks(tmp_path):
    source = tiny.save(tmp_path / "source", "qwen3-moe", num_hidden_layers=1)
    weights = {n: x for n, x in encoded(source, "int4-g16-bf16").items() if "experts" in n}
    first = written(source, weights, tmp_path / "first")
    assert_same_values(tb.read_quantized(first), weights)
    second = written(first, None, tmp_path / "second")
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()


def test_a_scheme_and_a_tied_embedding_are_exported_again(source, tmp_path):
    embedding = "model.embed_tokens.weight"
    weights = encoded(source, "nvfp4")
    activations = Activations(
        dict.fromkeys(weights, "nvfp4"),
        ("model.layers.0.self_attn",),
        dict.fromkeys(weights, 0.25)
        | {f"model.layers.0.self_attn.{role}_scale": 0.5 for role in "kv"},
    )
    table = tiny.load(source).get_parameter(embedding).detach().numpy()
    weights[embedding] = rd.encode(table, "int8-channel-absmax-bf16")
    first = tmp_path / "first"
    first.mkdir()
    Exports("compressed-tensors").write(first, Source(source), weights, print, activations)

    second = written(first, None, tmp_path / "second")
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()
    configs = [json.loads((folder / "config.json").read_text()) for folder in (first, second)]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]
    report = tb.export_pretrained(first, out=tmp_path / "third", export="dequantized", quiet=True)
    assert "holds the weights alone" in report["notes"][0]


def test_the_command_passes_a_result_through_every_export(command, result, weights, tmp_path):
    command(f"quantize {result} --export gguf --out a")
    assert "int4-g64-bf16 is stored as int4-g32, with the same values" in command.errors
    # By llama.cpp's own decoder.
    (up,) = (x for x in gguf.GGUFReader("a/model.gguf").tensors if "ffn_up" in x.name)
    assert up.tensor_type == gguf.GGMLQuantizationType.Q4_0
    np.testing.assert_array_equal(gguf.dequantize(up.data, up.tensor_type), rd.decode(weights[UP]))

    command("quantize a --export dequantized --out b")
    command("quantize b --format int4-g32 --out c")
    expected, found = in_transformers(result), in_transformers("c")
    assert_same_values(found, {n: x for n, x in expected.items() if n.endswith("weight")})
    reports = [json.loads((f / "roundel.json").read_text()) for f in (result, tmp_path / "c")]
    assert len({(report["model"], report["model_sha256"]) for report in reports}) == 1


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--format int3-g64", "--format asks for int3-g64 where it has int4-g64"),
        ("--format q4_k_m", "--format asks for q4_k_m"),
        ("--rule up_proj=skip", "--rule chooses formats"),
        ("--preset best", "--preset is for a solve"),
        ("--set seed=1", "--set or --config is for a solve"),
    ],
)
def test_a_second_rounding_is_refused(command, source, result, option, cause, tmp_path):
    message = " ".join(command(f"quantize {result} {option} --out again", status=2).split())
    assert cause in message and f"or quantize {source} itself" in message
    assert not any(tmp_path.iterdir())


def test_gguf_takes_zero_points_off_and_rounds_no_scale(source, tmp_path):
    weights = encoded(source, "int3-g32-asym")
    assert_same_values(tb.read_quantized(written(source, weights, tmp_path / "a", "gguf")), weights)

    values = np.zeros((64, 64), np.float32)  # Their scale is far below float16's least.
    written(source, {UP: rd.encode(values, "int4-g64-bf16")}, tmp_path / "b", "gguf")
    values[0] = 1e-7
    with pytest.raises(ValueError, match=r"would round 2 of those of .*up_proj.*--export dequant"):
        written(source, {UP: rd.encode(values, "int4-g64-bf16")}, tmp_path / "c", "gguf")
    with pytest.raises(ValueError, match=r"GGUF cannot hold .* in nvfp4\. Quantized weights are"):
        written(source, {UP: rd.encode(values, "nvfp4")}, tmp_path / "c", "gguf")


def trained(params, narrow):
    """Steps that shrink every parameter."""
    tx = rd.with_shadow(optax.sgd(0.1), narrow, [("*", None)], rd.nearest)

    @jax.jit
    def run(params):
        def step(_, carry):
            updates, state = tx.update(carry[0], carry[1], carry[0], as_params=True)
            return updates, state

        return jax.lax.fori_loop(0, 4, step, (params, tx.init(params)))[0]

    return run(params)


def test_training_from_a_result_is_exported_unchanged(result, tmp_path):
    stored = {n: x for n, x in tb.read_quantized(result).items() if n in (UP, "model.norm.weight")}
    params = trained(rd.decode(stored), rd.grids_of(stored))
    assert (params[UP] != rd.decode(stored[UP])).mean() > 0.1
    report = tb.export_pretrained(result, params, out=tmp_path / "out", quiet=True)
    assert "The model becomes float32" in report["notes"][0]
    assert_same_values(in_transformers(tmp_path / "out"), params)
    with pytest.raises(ValueError, match=r"up_proj.weight is not on the grid"):
        written(result, {UP: params[UP] * 1.01}, tmp_path / "off")
    with pytest.raises(ValueError, match=r"extra: lm_head\.weight"):
        written(result, {"lm_head.weight": params[UP]}, tmp_path / "off")


def test_weights_trained_in_nvfp4s_tiles_are_exported_unchanged(source, weights, tmp_path):
    params = trained({DOWN: rd.decode(weights[DOWN])}, "nvfp4-t16x16")
    out = written(source, params, tmp_path / "out", format="nvfp4-t16x16")
    assert_same_values(tb.read_quantized(out), params)
    np.testing.assert_allclose(in_transformers(out, torch.bfloat16)[DOWN], params[DOWN], rtol=2**-8)


def test_what_cannot_be_read_is_named(source, result, tmp_path):
    with pytest.raises(ValueError, match="is not quantized"):
        tb.read_quantized(source)

    copy = shutil.copytree(result, tmp_path / "copy")
    tensors = safetensors.torch.load_file(copy / "model.safetensors")
    for changes, cause in (
        ({f"{UP}_scale": torch.ones(64, 3)}, r"up_proj.weight fits no group.*\[64, 3\]"),
        ({f"{UP}_g_idx": torch.zeros(64)}, "has its inputs reordered"),
    ):
        safetensors.torch.save_file(tensors | changes, tmp_path / "changed")
        (tmp_path / "changed").replace(copy / "model.safetensors")
        with pytest.raises(ValueError, match=cause):
            tb.read_quantized(copy)

    lone = written(result, None, tmp_path / "lone", "gguf")
    (lone / "roundel.json").unlink()
    with pytest.raises(ValueError, match=r"Copy the float model's config\.json"):
        tb.read_quantized(lone / "model.gguf")
    shutil.copy(source / "config.json", lone)
    assert isinstance(tb.read_quantized(lone / "model.gguf")[UP], rd.QArray)
