"""GGUF files, as the gguf package and llama.cpp read them."""

import json
import re

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import roundel as rd
from roundel.export import gguf as export
from roundel.export.layers import Origin
from roundel.train.text import builtin_text
from tests.export.llama_cpp import disagreement, llama_cpp, needs_llama_cpp
from tests.export.models import AWKWARD, decoder, layer, quantized, tokenizer, with_decoded

UP = "model.layers.0.mlp.up_proj.weight"
TYPES = {"int4-g32": "Q4_0", "int4-g32-asym": "Q4_1", "int8-g32": "Q8_0", "mxfp4": "MXFP4"}
LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}


@pytest.mark.parametrize(("format", "kind"), TYPES.items())
def test_the_codes_and_scales_are_stored_unchanged(tmp_path, format, kind):
    config, tensors = quantized(decoder(dtype=torch.bfloat16, tie_word_embeddings=True), format)
    # Codes that use part of the range: rounding the decoded values anew would choose other scales.
    tensors[UP] = rd.QArray(**vars(tensors[UP]) | {"codes": tensors[UP].codes & 0x33})
    size = export.write(tmp_path, config, tensors, tokenizer())

    stored = {each.name: each for each in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    up, exact = stored["blk.0.ffn_up.weight"], np.asarray(rd.decode(tensors[UP]))
    assert up.tensor_type.name == kind
    error = np.abs(gguf.dequantize(up.data, up.tensor_type) - exact).reshape(64, 2, 32).max(-1)
    # Q4_1 stores the lowest value, up to 15 steps from zero, rounded to float16.
    assert (error <= (np.float32(tensors[UP].scale) * 2**-7 if kind == "Q4_1" else 0)).all()
    assert size == sum(each.n_bytes for each in stored.values() if each.tensor_type.name == kind)
    assert stored["token_embd.weight"].data.tobytes() == tensors["lm_head.weight"].tobytes()
    assert stored["output_norm.weight"].tensor_type.name == "F32"
    assert "output.weight" not in stored


def test_chat_templates_stop_tokens_and_a_sliding_window_are_recorded(tmp_path):
    model, words = decoder("mistral", sliding_window=128, eos_token_id=[2, 7]), tokenizer()
    words.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    export.write(tmp_path, *quantized(model, "int4-g32"), words)
    fields = gguf.GGUFReader(tmp_path / "model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == "{{ messages }}"
    assert fields["tokenizer.chat_template.tool_use"].contents() == "{{ tools }}"
    assert [fields[f"tokenizer.ggml.{k}_token_id"].contents() for k in ("eos", "eot")] == [2, 7]
    assert fields["llama.context_length"].contents() == 128


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"do_sample": True, "temperature": 0.5, "top_k": 20}, {"temp": 0.5, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.5, "top_p": None}, {"temp": 0}),
        ({"top_p": 1, "min_p": 0.25, "_from_model_config": True}, {"top_p": 1, "min_p": 0.25}),
        ({"repetition_penalty": 1.5}, {"penalty_repeat": 1.5, "penalty_last_n": 256}),
    ],
)
def test_sampling_settings_are_recorded(tmp_path, generation, expected):
    # A Llama ignores this window.
    config = decoder(max_position_embeddings=256).config.to_dict() | {"sliding_window": 64}
    origin = Origin(generation=generation)
    assert export.check({}, config, tokenizer(), origin) == []
    export.write(tmp_path, config, {}, tokenizer(), origin)
    fields, prefix = gguf.GGUFReader(tmp_path / "model.gguf").fields, "general.sampling."
    stored = {key.removeprefix(prefix): x.contents() for key, x in fields.items() if prefix in key}
    assert stored == expected and fields["llama.context_length"].contents() == 256


def test_what_the_file_cannot_say_is_noted():
    config = decoder("mistral", sliding_window=128).config.to_dict()
    origin = Origin(generation={"eos_token_id": [7, 8, 9], "typical_p": 0.5})
    context, stops, sampling = export.check({}, config, tokenizer(), origin)
    assert "context of 128 tokens" in context and "typical_p=0.5" in sampling
    assert stops.startswith("Warning") and "(9)" in stops and "(8)" not in stops


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "llama-bpe", "qwen2", "sentencepiece"])
def test_llama_cpp_gives_the_same_token_ids(tmp_path, kind):
    words, text = tokenizer(kind), AWKWARD + builtin_text()[20000:23000] + "</s>"
    export.write(tmp_path, *quantized(decoder(), None), words)
    ids = json.loads(llama_cpp("llama-tokenize", tmp_path, text, "--ids", "--log-disable").stdout)
    assert ids == words(text).input_ids


@needs_llama_cpp
def test_llama_cpp_follows_tokenizer_json_and_knows_each_stop_token(tmp_path):
    tokenizer("smollm").save_pretrained(tmp_path)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    rebuilt = transformers.GPT2Tokenizer.from_pretrained(tmp_path)
    expected = saved.encode(AWKWARD).ids
    assert rebuilt(AWKWARD).input_ids != expected, "transformers no longer drops the digits' step"

    origin = Origin(None, (), tmp_path / "tokenizer.json", {"eos_token_id": [2, 258, 7]})
    export.write(tmp_path, *quantized(decoder(), None), rebuilt, origin)
    run = llama_cpp("llama-tokenize", tmp_path, AWKWARD, "--ids")
    assert json.loads(run.stdout.splitlines()[-1]) == expected
    assert set(re.findall(rb"EOG token += (\d+)", run.stderr)) == {b"2", b"258", b"7"}


@needs_llama_cpp
@pytest.mark.parametrize(
    ("format", "family", "changes"),
    [
        ("int4-g32", "llama", {"attention_bias": True, "mlp_bias": True}),
        ("int4-g32-asym", "llama", {"rope_parameters": LLAMA3_ROPE | STRETCH}),
        ("int8-g32", "mistral", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("mxfp4", "qwen2", {"tie_word_embeddings": True}),
        ("int4-g32", "qwen3", {"rope_parameters": {"rope_type": "yarn"} | STRETCH}),
        (None, "llama", {"head_dim": 32, "num_key_value_heads": 2}),
    ],
)
def test_llama_cpp_predicts_as_transformers_does(tmp_path, format, family, changes):
    model = decoder(family, max_position_embeddings=256, **changes)
    config, tensors = quantized(model, format)
    export.write(tmp_path, config, tensors, tokenizer())
    # llama.cpp rounds a quantized layer's inputs to 8 bits, for 0.03. A wrong rotation gives 0.9.
    assert disagreement(tmp_path, with_decoded(model, tensors)) < (0.08 if format else 0.004)


@pytest.fixture(scope="module")
def config():
    return decoder().config.to_dict()


@pytest.mark.parametrize(
    "format", ["int4-g64", "int3-g32", "int8-g32-asym", "int4-g32-bf16", "nvfp4"]
)
def test_other_formats_are_refused_by_name(config, format):
    with pytest.raises(ValueError, match=rf"up_proj\.weight in {format}\. Use int4-g32"):
        export.check({UP: layer(format)}, config, tokenizer())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "a gpt2 model"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "mscale": 0.7}}, "mscale"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"vocab_size": 300}, "more tokens"),
    ],
)
def test_models_that_llama_cpp_would_get_wrong_are_refused(config, changes, message):
    with pytest.raises(ValueError, match=message):
        export.check({}, config | changes, tokenizer())


@pytest.mark.parametrize(
    ("kind", "part", "step"),
    [
        ("gpt-2", "normalizer", tokenizers.normalizers.Lowercase()),
        ("gpt-2", "pre_tokenizer", tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)),
        ("gpt-2", "pre_tokenizer", tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)),
        ("gpt-2", "model", tokenizers.models.WordLevel({"a": 0}, "a")),
        ("sentencepiece", "pre_tokenizer", tokenizers.pre_tokenizers.Metaspace(split=True)),
    ],
)
def test_tokenizers_that_llama_cpp_lacks_are_refused(config, kind, part, step):
    words = tokenizer(kind)
    setattr(words.backend_tokenizer, part, step)
    with pytest.raises(ValueError, match=r"tokenizer to llama\.cpp"):
        export.check({}, config, words)
