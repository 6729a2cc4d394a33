"""Each family against transformers: as JAX functions, and as a checkpoint that it loads again."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import roundel as rd
from tests.bridge.pretrained import tiny
from torch_bridge import quantize_pretrained
from torch_bridge.operators import RULES
from torch_bridge.pretrained.convert import language_model
from torch_bridge.pretrained.source import Source
from torch_bridge.tensors import to_numpy

TOKENS = np.random.default_rng(1).integers(tiny.VOCABULARY, size=(3, tiny.LENGTH), dtype=np.int32)
KINDS_OF_BLOCK = {"qwen2": 2, "gemma2": 2, "gemma3": 2, "gpt2": 2}


def nearest(folder, out, format="int4-g16", seq_len=tiny.LENGTH, **options):
    return quantize_pretrained(
        folder, format, out=out, preset="nearest", seq_len=seq_len, quiet=True, **options
    )


def edit_weights(folder, change):
    tensors = {k: x.clone() for k, x in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_family(family, tmp_path, conversions):
    # GPT-2's layers are unpacked as they are loaded, in the dtype of the source.
    dtype = torch.float32 if family == "gpt2" else torch.float16
    source = tiny.save(tmp_path / "source", family, dtype)
    report = nearest(source, tmp_path / "out")
    original = tiny.load(source)

    (model,) = (model for key, model in conversions.items() if key[0] == str(source))
    blocks = [*model.blocks.values(), model.head()]

    @jax.jit
    def forward(params, x):
        for block, own in zip(blocks, params, strict=True):
            x = block.apply(own, x)
        return x

    ours = forward([block.params for block in blocks], model.embed(TOKENS))
    np.testing.assert_allclose(ours, tiny.logits(original, TOKENS), atol=2e-4)
    assert len({block.apply for block in blocks[:-1]}) == KINDS_OF_BLOCK.get(family, 1)

    matrices = {
        name: x
        for name, x in original.named_parameters()
        if x.ndim == 2 and name.startswith(tuple(model.blocks))
    }
    assert report["layers"] == dict.fromkeys(matrices, "int4-g16")
    for x in matrices.values():
        rounded = rd.quantize(to_numpy(x), "int4-g16", axis=0 if family == "gpt2" else 1)
        x.data = torch.tensor(np.asarray(rounded))
    reloaded, found = tiny.load(tmp_path / "out", output_loading_info=True)
    assert not any(found.values())
    expected = tiny.logits(original, TOKENS)
    np.testing.assert_allclose(tiny.logits(reloaded, TOKENS), expected, atol=1e-5)

    before, after = (load_file(f / "model.safetensors") for f in (source, tmp_path / "out"))
    others = before.keys() - matrices.keys()
    assert {name for name in after if ".weight_" not in name} == others
    assert all(after[k].dtype == dtype and after[k].equal(before[k]) for k in others)


# Biases and Conv1D; flattened products and a norm after the sum; a capped head; parallel halves.
@pytest.mark.parametrize("family", ["gpt2", "opt-projected", "gemma2", "neox"])
def test_tuning_beats_nearest_rounding_in_each_kind_of_block(family, tmp_path):
    # Few shapes, since the solver is compiled for each.
    one_block = {"num_hidden_layers": 1} | {
        "gpt2": {"n_inner": 32},
        "opt-projected": {"ffn_dim": 32},
        "gemma2": {
            "layer_types": ["sliding_attention"],
            "num_key_value_heads": 2,
            "intermediate_size": 32,
        },
        "neox": {"intermediate_size": 32},
    }[family]
    source = tiny.save(tmp_path / "source", family, torch.float32, **one_block)
    tokens = np.random.default_rng(0).integers(1, tiny.VOCABULARY, size=(72, tiny.LENGTH))
    options = {"calibration": tokens, "samples": 64, "seq_len": tiny.LENGTH, "quiet": True}
    report = quantize_pretrained(
        source, "int3-g16", out=tmp_path / "out", settings={"model_steps": 2}, **options
    )
    (block,) = report["blocks"].values()
    assert block["error"] < 0.85 * block["nearest_error"]


def test_weights_meet_unbatched_products_and_plain_attention_has_no_mask(llama, monkeypatch):
    attend, calls = RULES["aten.scaled_dot_product_attention"], []

    def spy(*args, key, **options):
        calls.append(args[3:])
        return attend(*args, key=key, **options)

    monkeypatch.setitem(RULES, "aten.scaled_dot_product_attention", spy)
    block = language_model(Source(llama), 4).blocks["model.layers.1"]
    jaxpr = jax.make_jaxpr(block.apply)(block.params, np.zeros((5, 4, 32), np.float32))
    products = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "dot_general"]
    assert sum(eqn.params["dimension_numbers"][1] == ((), ()) for eqn in products) == 7
    assert set(calls) == {(None, 0.0, True)}


def test_a_block_that_differs_from_torch_is_refused(llama, monkeypatch):
    monkeypatch.setitem(RULES, "aten.silu", jax.nn.gelu)
    with pytest.raises(ValueError, match=r"model\.layers\.0 differs from torch"):
        language_model(Source(llama), 4)


def test_old_names_shards_and_mixed_dtypes_are_read_as_they_are(tmp_path):
    model = tiny.build("gpt2").half()
    model.transformer.ln_f.float().weight.data += 1e-5
    model.transformer.save_pretrained(tmp_path, max_shard_size="20KB")
    source = Source(tmp_path)
    assert len(set(source.files.shards.values())) > 1 and source.files.tokenizer is None
    assert source.saved_names.keys() == model.state_dict().keys() - {"lm_head.weight"}
    for name, x in model.state_dict().items():
        assert source.tensor(name).dtype == x.dtype and source.tensor(name).equal(x)
    assert all(x.is_meta for x in source.model.parameters())


@pytest.mark.parametrize("change", [0, 1])
def test_a_stored_copy_of_a_tied_head_is_kept_only_if_it_differs(tmp_path, change):
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2), "other": torch.ones(2)}
    edit_weights(
        tiny.save(tmp_path),
        lambda own: own | extra | {"lm_head.weight": own["model.embed_tokens.weight"] + change},
    )
    source = Source(tmp_path)
    assert ("lm_head.weight" in source.saved_names) == bool(change)
    assert source.config["tie_word_embeddings"] != bool(change)
    assert source.unused == ["other"]


def _pickled(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def _cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])


def _with_nan(own):
    own["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    return own


UNSUPPORTED = {
    "encoder-decoder": lambda f: hf.T5Config().save_pretrained(f),
    "it is an encoder": lambda f: hf.BertConfig().save_pretrained(f),
    "saved as LlamaForSequenceClassification": lambda f: hf.LlamaForSequenceClassification(
        hf.AutoConfig.from_pretrained(f)
    ).save_pretrained(f),
    "not a causal language model": lambda f: hf.ViTConfig().save_pretrained(f),
    "other inputs than text and images": lambda f: hf.CLIPConfig().save_pretrained(f),
    r"MXFP4.*dequantize=True": lambda f: edit_config(
        f, quantization_config={"quant_method": "mxfp4"}
    ),
    "not causal": lambda f: tiny.save(f, "gemma3", use_bidirectional_attention=True),
    "quantized already": lambda f: edit_config(f, quantization_config={"quant_method": "gptq"}),
    "does not know": lambda f: edit_config(f, model_type="unheard-of"),
    "missing: model.layers.2.": lambda f: edit_config(f, num_hidden_layers=3),
    "misshapen: model.layers.0.mlp": lambda f: edit_config(f, intermediate_size=96),
    "at most 8 tokens": lambda f: edit_config(f, max_position_embeddings=8),
    "model.layers.1 gives NaN": lambda f: edit_weights(f, _with_nan),
    "head gives NaN": lambda f: edit_weights(
        f, lambda own: own | {"model.norm.weight": own["model.norm.weight"] * torch.nan}
    ),
    "pickles": _pickled,
    "cut short": _cut_short,
    "no config.json": lambda f: (f / "config.json").unlink(),
}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_unsupported_models_are_refused_and_leave_nothing(reason, tmp_path):
    source = tiny.save(tmp_path / "source")
    UNSUPPORTED[reason](source)
    with pytest.raises(ValueError, match=reason):
        nearest(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    source, mark = tiny.save(tmp_path / "source"), tmp_path / "ran"
    (source / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    edit_config(source, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert type(Source(source).model) is hf.LlamaForCausalLM
    edit_config(source, model_type="own")
    with pytest.raises(ValueError, match="--trust-remote-code"):
        nearest(source, tmp_path / "out")
    assert not mark.exists()
    report = nearest(source, tmp_path / "out", trust_remote_code=True)
    assert mark.exists() and "own.py" in report["files"]
