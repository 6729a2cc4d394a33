"""Each family and each type in the real llama.cpp, and read back from the file."""

import itertools
import json

import gguf
import jax
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import roundel as rd
from roundel.export import gguf as export
from roundel.export import gguf_blocks
from roundel.export.gguf_reading import read
from roundel.export.layers import Origin
from roundel.train.text import builtin_text
from tests.export.llama_cpp import disagreement, llama_cpp, needs_llama_cpp, run
from tests.export.models import AWKWARD, decoder, quantized, tokenizer, with_decoded

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING],
    "sliding_window": 8,
    "query_pre_attn_scalar": 16,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
        FULL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
    },
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
FAMILIES = {
    "gemma3_text": GEMMA,
    "smollm3": {"num_hidden_layers": 4, "pad_token_id": 0, "num_key_value_heads": 2},
    "qwen3_moe": EXPERTS,
    "llama": {"attention_bias": True, "head_dim": 32},
}


def member(family, **changes):
    model = decoder(family, max_position_embeddings=256, **FAMILIES[family] | changes)
    if family == "gemma3_text":  # Its norms multiply by 1 + weight.
        for name, parameter in model.named_parameters():
            parameter.data -= name.endswith("norm.weight") * 1.0
    return model


def stored(path):
    return {x.name: (x.tensor_type, x.data.tobytes()) for x in gguf.GGUFReader(path).tensors}


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {}),
        ("gemma3_text", {"layer_types": [SLIDING] * 4, "sliding_window": 64}),
        ("gemma3_text", {"layer_types": [FULL] * 4}),
        ("smollm3", {}),
        ("qwen3_moe", {}),
    ],
)
def test_llama_cpp_runs_each_family_as_transformers_does(tmp_path, family, changes):
    model = member(family, **changes)
    export.write(tmp_path, *quantized(model, None), tokenizer())
    # Without the sliding window, Gemma's is 0.9.
    assert disagreement(tmp_path, model) < 0.008


@needs_llama_cpp
def test_llama_cpp_runs_quantized_experts_and_a_quantized_embedding_and_head(tmp_path):
    # With every expert chosen, no rounding can change the choice.
    model = member("qwen3_moe", num_experts_per_tok=4, num_hidden_layers=1)
    config, tensors = quantized(model, None)
    for name, tensor in tensors.items():
        if tensor.ndim == 3 or "embed" in name or "lm_head" in name:
            tensors[name] = rd.encode(tensor, "int4-g32")
    export.write(tmp_path, config, tensors, tokenizer())
    kinds = [kind.name for kind, _ in stored(tmp_path / "model.gguf").values()]
    assert kinds.count("Q4_0") == 5
    assert disagreement(tmp_path, with_decoded(model, tensors)) < 0.03


@needs_llama_cpp
def test_llama_cpp_runs_each_type(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "vocab_size": 640}
    model = decoder(**sizes, max_position_embeddings=256)
    config, tensors = quantized(model, None)
    names = [name for name, tensor in tensors.items() if tensor.shape == (256, 256)]
    for name, format in zip(names, itertools.cycle(gguf_blocks.FORMATS.values())):
        tensors[name] = rd.encode(tensors[name] / 2.5, format)
    export.write(tmp_path, config, tensors, tokenizer())
    kinds = {kind for kind, _ in stored(tmp_path / "model.gguf").values()}
    assert len(kinds - {gguf.GGMLQuantizationType.F32}) == 13
    # llama.cpp's 8-bit activations give about half of this.
    assert disagreement(tmp_path, with_decoded(model, tensors)) < 0.05


@needs_llama_cpp
def test_llama_cpp_splits_text_as_gemmas_tokenizer_does(tmp_path):
    pieces = json.loads(tokenizer("sentencepiece").backend_tokenizer.to_str())["model"]
    vocabulary = pieces["vocab"] | {"▁▁": len(pieces["vocab"])}
    merges = [*map(tuple, pieces["merges"]), ("▁", "▁")]
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": None}
    words = transformers.GemmaTokenizer(vocabulary, merges, add_bos_token=True, **specials)
    words.add_tokens([tokenizers.AddedToken("▁▁", normalized=False)])
    export.write(tmp_path, *quantized(member("gemma3_text"), None), words)
    text = AWKWARD + builtin_text()[20000:22000]
    ids = json.loads(llama_cpp("llama-tokenize", tmp_path, text, "--ids", "--log-disable").stdout)
    assert ids == words(text).input_ids and vocabulary["▁▁"] in ids
    assert b"-> '  '" in llama_cpp("llama-tokenize", tmp_path, "a  ", "--log-disable").stdout


def test_a_vision_language_model_gives_the_file_of_its_text_part(tmp_path):
    config, tensors = quantized(member("gemma3_text"), None)
    export.write(tmp_path, config, tensors, tokenizer())
    expected = (tmp_path / "model.gguf").read_bytes()

    whole = {"model_type": "gemma3", "text_config": config}
    tensors = {f"language_model.{name}": x for name, x in tensors.items() if "lm_head" not in name}
    tensors["vision_tower.head.weight"] = np.ones((2, 2), np.float32)
    export.write(tmp_path, whole, tensors, tokenizer())
    assert (tmp_path / "model.gguf").read_bytes() == expected
    [note] = export.check({}, whole, tokenizer(), Origin(tensor_names=tensors))
    assert "text part alone" in note


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {"query_pre_attn_scalar": 256}),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}),
        ("gemma3_text", {"layer_types": [SLIDING, FULL, FULL, SLIDING]}),
        ("gemma3_text", {"hidden_activation": "silu"}),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}),
        ("smollm3", {"mlp_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe", {"mlp_only_layers": [0]}),
    ],
)
def test_settings_that_llama_cpp_would_ignore_are_refused(family, changes):
    with pytest.raises(ValueError, match=f"{family} model with {next(iter(changes))}="):
        export.check({}, member(family).config.to_dict() | changes, tokenizer())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_has_the_predicted_size_and_reads_back_as_it_was_given(tmp_path, family):
    config, tensors = quantized(member(family, dtype=torch.bfloat16), None)
    if config["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in tensors.items()}
    layers = {
        name: rd.encode(x.astype(np.float32), "int4-g32")
        for name, x in tensors.items()
        if x.ndim == 3 or x.shape == (64, 64)
    }
    export.write(tmp_path, config, tensors | layers, tokenizer())
    size = (tmp_path / "model.gguf").stat().st_size
    assert export.file_bytes(layers, shapes, config, tokenizer()) == size

    back = read(tmp_path / "model.gguf")
    assert back.keys() == tensors.keys()
    for name, given in (tensors | layers).items():
        for old, new in zip(jax.tree.leaves(given), jax.tree.leaves(back[name]), strict=True):
            np.testing.assert_array_equal(np.float32(new), np.float32(old), name)


@needs_llama_cpp
def test_a_file_of_llama_quantize_is_written_again_with_the_same_bits(tmp_path):
    export.write(tmp_path, *quantized(member("qwen3_moe"), None), tokenizer())
    run("llama-quantize", tmp_path / "model.gguf", tmp_path / "theirs.gguf", "Q4_0", 1)
    tensors = read(tmp_path / "theirs.gguf")
    export.write(tmp_path, member("qwen3_moe").config.to_dict(), tensors, tokenizer())
    assert stored(tmp_path / "model.gguf") == stored(tmp_path / "theirs.gguf")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"{}" * 100, "not a GGUF file"),
        (lambda data: data[:3000], "cut short"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: data.replace(b"llama", b"mamba", 1), "architecture 'mamba'"),
        (lambda data: data.replace(b"ffn_up", b"ffn_xx", 1), "blk.0.ffn_xx"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(tmp_path, damage, message):
    export.write(tmp_path, *quantized(decoder(), None), tokenizer())
    (tmp_path / "bad.gguf").write_bytes(damage((tmp_path / "model.gguf").read_bytes()))
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "bad.gguf")


def test_the_candidates_are_the_types_that_divide_the_rows():
    def sizes(name, shape):
        formats = export.candidates(name, shape, "bfloat16")
        return [
            8 * export.tensor_bytes(name, shape, f, "bfloat16") / 32 / shape[1] for f in formats
        ]

    assert sizes("lm_head.weight", (32, 96)) == [4.25, 4.5, 4.5, 5, 5.5, 6, 8.5]
    assert sizes("lm_head.weight", (32, 256))[:3] == [2.625, 3.4375, 4.25]
    assert (
        sizes("lm_head.weight", (32, 48))
        == sizes("model.layers.0.mlp.gate.weight", (32, 256))
        == []
    )
