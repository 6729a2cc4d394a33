"""llama.cpp's names for whole files, against llama-quantize's own choices."""

import re
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
import transformers

import roundel as rd
from roundel.export import gguf as export
from roundel.export.gguf_architecture import architecture_of
from roundel.export.gguf_mixes import FLOAT_FILES, MIXES, Mix, file_type, mix_name
from tests.export.llama_cpp import needs_llama_cpp, run
from tests.export.models import VOCABULARY, decoder, quantized, tokenizer

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
DOWN = "model.layers.0.mlp.down_proj.weight"
QUANTIZED = [name for name in MIXES if name not in FLOAT_FILES]
EXPERTS = {"num_experts": 8, "moe_intermediate_size": 32, "norm_topk_prob": True}


def outline(family="llama", **changes):
    """A model's config, and its tensors' shapes."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **sizes | changes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return config.to_dict(), {name: tuple(x.shape) for name, x in model.named_parameters()}


def llama_quantize_types(folder, name, calibrated):
    """The type that llama-quantize would give each tensor that it quantizes."""
    # An importance matrix in the older layout. Its one entry is for no tensor.
    (folder / "importance").write_bytes(struct.pack("<ii1siifii", 1, 1, b"x", 1, 1, 1.0, 1, 0))
    options = ["--imatrix", folder / "importance"] * calibrated
    log = run("llama-quantize", "--dry-run", *options, folder / "model.gguf", name).stderr.decode()
    return {t: kind.upper() for t, kind in re.findall(r"\] +(\S+) +- \[.*->.*\((\w+)\)", log)}


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes", "names", "calibrated"),
    [
        ("llama", {"num_hidden_layers": 17}, QUANTIZED, True),
        ("llama", {"num_hidden_layers": 8}, ["iq4_nl", "iq4_xs", "q4_0", "q5_0"], False),
        ("qwen3_moe", EXPERTS | {"num_experts_per_tok": 2}, QUANTIZED, True),
        (
            "qwen3",
            {"hidden_size": 96, "num_key_value_heads": 1, "tie_word_embeddings": True},
            QUANTIZED,
            True,
        ),
        (
            "llama",
            {"num_hidden_layers": 80, "num_key_value_heads": 1, "intermediate_size": 8},
            ["q2_k", "q2_k_s", "q3_k_s", "q4_k_m"],
            True,
        ),
    ],
    ids=["deep", "no importance matrix", "experts", "narrow and tied", "like a 70B model"],
)
def test_each_tensor_gets_llama_quantizes_type(tmp_path, family, changes, names, calibrated):
    config, shapes = outline(family, **changes)
    tensors = {name: np.zeros(shape, ml_dtypes.bfloat16) for name, shape in shapes.items()}
    export.write(tmp_path, config, tensors, tokenizer())
    layout = architecture_of(config).layout
    for name in names:
        types = Mix.of(name, config, shapes, calibrated=calibrated).types
        ours = {part: kind.name for t, kind in types.items() for part in layout.file_names(t)}
        assert ours == llama_quantize_types(tmp_path, name, calibrated), name


@needs_llama_cpp
def test_the_file_types_are_llama_quantizes():
    listed = run("sh", "-c", "llama-quantize --help; true").stdout.decode()
    numbers = {name.lower(): int(n) for n, name in re.findall(r"(\d+) +or +(\w+)", listed)}
    assert all(file_type(name) == numbers[name] for name in MIXES)
    aliases = re.findall(r"(\w+) +: alias for (\w+)", listed)
    assert aliases and all(mix_name(alias) == name.lower() for alias, name in aliases)


def test_only_llama_cpps_names_are_mixes():
    assert mix_name(" Q4_K_M") == "q4_k_m" and mix_name("FP16") == "f16"
    for other in "mxfp4", "nvfp4", "int8-g32", "q4_k_x", None, rd.parse_format("q4_k"):
        assert mix_name(other) is None
    with pytest.raises(ValueError, match=r"does not write llama\.cpp's IQ3_XXS.*q4_k_m"):
        mix_name("iq3_xxs")


def test_the_users_rules_win_and_the_rest_follow_the_mix():
    config, shapes = outline()
    own = [("layers.1", None), ("down_proj", "int8-g32"), ("lm_head", None)]
    rules = Mix.of("q2_k", config, shapes, own).rules
    chosen = dict(zip(shapes, map(str, rules.resolve(list(shapes))), strict=True))
    assert (chosen[DOWN], chosen[EMBEDDING], chosen[HEAD]) == ("int8-g32", "q2_k", "None")
    assert chosen["model.layers.0.self_attn.v_proj.weight"] == "q3_k"
    assert {chosen[name] for name in shapes if "layers.1" in name or "norm" in name} == {"None"}


def test_a_star_leaves_the_embedding_to_the_mix_and_a_rule_for_a_tied_head_does_not():
    config, shapes = outline(tie_word_embeddings=True)
    assert list(Mix.of("q4_0", config, shapes, [("*", "int8-g32")]).types) == [EMBEDDING]
    assert EMBEDDING not in Mix.of("q4_0", config, shapes, [("lm_head", "int8-g32")]).types


def test_fallbacks_are_noted():
    assert Mix.of("q4_k_m", *outline()).notes == []
    [note] = Mix.of("q4_k_s", *outline(hidden_size=96)).notes
    assert "Rows of 96 " in note and "12 of 16" in note and "9 from Q4_K to Q5_0" in note


@pytest.mark.parametrize(("name", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f16", np.float16)])
def test_a_float_file_has_its_matrices_in_that_type(tmp_path, name, dtype):
    config, tensors = quantized(decoder(), None)
    shapes = {key: x.shape for key, x in tensors.items()}
    mix = Mix.of(name, config, shapes, [("up_proj", None)])
    assert not mix.quantizes
    assert export.write(tmp_path, config, tensors, tokenizer(), mix=mix) == 0
    file = gguf.GGUFReader(tmp_path / "model.gguf")
    stored = {each.name: each for each in file.tensors}
    assert stored["blk.0.ffn_down.weight"].data.tobytes() == tensors[DOWN].astype(dtype).tobytes()
    for key, each in stored.items():
        assert each.tensor_type.name == ("F32" if "norm" in key or "up" in key else name.upper())
    assert file.fields["general.file_type"].contents() == {"bf16": 32, "f16": 1}[name]


def test_a_weight_that_float16_cannot_hold_is_refused(tmp_path):
    config, tensors = quantized(decoder(), None)
    mix = Mix.of("f16", config, {key: x.shape for key, x in tensors.items()})
    with pytest.raises(ValueError, match=r"down_proj\.weight has values beyond float16"):
        export.write(tmp_path, config, tensors | {DOWN: tensors[DOWN] * 1e6}, tokenizer(), mix=mix)
