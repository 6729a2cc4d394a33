"""Mixtures of experts, hybrids, vision-language models, and the embedding and the head."""

import jax
import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import roundel as rd
from roundel.export.experts import as_stored
from roundel.rules import as_rules
from tests.bridge.pretrained import tiny
from tests.bridge.pretrained.test_commands import first_windows, report_in
from tests.bridge.pretrained.test_models import TOKENS, edit_weights, nearest
from torch_bridge import quantize_pretrained
from torch_bridge.pretrained.source import Source
from torch_bridge.pretrained.sparing import spare_small_layers
from torch_bridge.tensors import to_numpy

BOTH = ["compressed-tensors", "dequantized"]
FAMILIES = [*tiny.MIXTURES_AND_HYBRIDS, *tiny.VISION_LANGUAGE]
SMALL = {
    "qwen3-moe": ["mlp.gate"],
    "mixtral": ["mlp.gate"],
    "gpt-oss": ["mlp.router"],
    "lfm2": ["conv.conv"],
    "qwen3-next": ["mlp.gate", "shared_expert_gate", "conv1d", "in_proj_ba"],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each family's folder, so that tests share its conversion."""
    root = tmp_path_factory.mktemp("decoders")
    return lambda family: (
        root / family if (root / family).exists() else tiny.save(root / family, family, torch.float)
    )


def stored(folder):
    return load_file(folder / "model.safetensors")


def round_in_place(model, formats):
    for name, format in formats.items():
        x = model.get_parameter(name)
        is_transposed = x.ndim == 3 and model.config.model_type == "gpt_oss"
        rounded = rd.quantize(to_numpy(x), format, axis=-2 if is_transposed else -1)
        x.data = torch.tensor(np.asarray(rounded))


def assert_loads_as(folder, model):
    reloaded, found = tiny.load(folder, output_loading_info=True)
    assert not any(found.values())
    np.testing.assert_allclose(tiny.logits(reloaded, TOKENS), tiny.logits(model, TOKENS), atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, saved, tmp_path):
    source, is_packed = saved(family), family != "gpt-oss"
    # A recurrence is unrolled, so two chunks of two tokens convert soonest.
    length = 4 if family == "qwen3-next" else tiny.LENGTH
    export = BOTH if is_packed else "dequantized"
    report = nearest(source, tmp_path / "out", seq_len=length, export=export)
    original, small = tiny.load(source), tuple(f"{x}.weight" for x in SMALL.get(family, ()))
    of_blocks = set(original.get_decoder().layers.parameters())
    matrices = [
        name
        for name, x in original.named_parameters()
        if x in of_blocks and x.ndim > 1 and not name.endswith((*small, "bias"))
    ]
    assert report["layers"] == dict.fromkeys(matrices, "int4-g16")
    assert any("stay in floats" in note for note in report["notes"]) == bool(small)

    round_in_place(original, report["layers"])
    plain = tmp_path / "out" / report["exports"]["dequantized"]["path"]
    for folder in {tmp_path / "out", plain}:
        assert_loads_as(folder, original)
    before, after, packed = stored(source), stored(plain), stored(tmp_path / "out")
    assert {k: x.shape for k, x in after.items()} == {k: x.shape for k, x in before.items()}
    kept = {key for key, x in before.items() if after[key].dtype == x.dtype and after[key].equal(x)}
    changed = sum(x.numel() for key, x in before.items() if key not in kept)
    assert changed == sum(original.get_parameter(name).numel() for name in matrices)
    assert all(packed[key].equal(before[key]) for key in kept)
    assert not is_packed or all(f"{key}_packed" in packed for key in before.keys() - kept)


def test_jax_runs_a_mixture_as_transformers_does_in_batches(saved, tmp_path, conversions):
    source = saved("gpt-oss")
    with pytest.raises(ValueError, match=r"experts\.(down|gate_up)_proj only as one.*experts=skip"):
        nearest(source, tmp_path / "out")
    (model,) = (model for key, model in conversions.items() if key[0] == str(source))
    (block,), head = model.blocks.values(), model.head()

    @jax.jit
    def forward(table):
        hidden = block.apply(block.params, model.ends.embed_with(table, TOKENS))
        return head.apply(head.params, hidden)

    expected = tiny.logits(tiny.load(source), TOKENS)
    np.testing.assert_allclose(forward(model.ends.table()), expected, atol=2e-4)


@pytest.mark.parametrize(
    "rule", [("experts", None), ("down_proj", None), ("self_attn", "int8-g16")]
)
def test_experts_load_beside_floats_and_other_formats(rule, saved, tmp_path):
    report = nearest(saved("mixtral"), tmp_path / "out", [rule, ("*", "int3-g16")])
    original = tiny.load(saved("mixtral"))
    round_in_place(original, report["layers"])
    assert_loads_as(tmp_path / "out", original)


def test_experts_that_transformers_cannot_unpack_are_refused_or_warned_of(saved, tmp_path):
    source = saved("mixtral")
    with pytest.raises(ValueError, match="unpacks all experts alike"):
        nearest(source, tmp_path / "out", [("down_proj", "int8-g16"), ("*", "int4-g16")])
    with pytest.warns(UserWarning, match="will not load these experts"):
        nearest(source, tmp_path / "out", "int4-g16-asym")


def test_experts_are_read_whole_or_apart_and_a_lost_one_is_named(tmp_path):
    model, name = tiny.build("mixtral"), "model.layers.0.mlp.experts.gate_up_proj"
    for layout in "apart", "whole":
        model.save_pretrained(tmp_path / layout, save_original_format=layout == "apart")
        source = Source(tmp_path / layout)
        assert source.tensor(name).equal(model.get_parameter(name)) and not source.unused
        assert (name in source.layout.stored_apart) == (layout == "apart")
    lost = "model.layers.0.block_sparse_moe.experts.2.w3.weight"
    edit_weights(tmp_path / "apart", lambda own: {k: x for k, x in own.items() if k != lost})
    with pytest.raises(ValueError, match=f"missing: {lost}"):
        Source(tmp_path / "apart")


def test_stacks_that_are_stored_transposed_are_read_and_written_so(tmp_path):
    text = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "deepstack_visual_indexes": []}
    config = hf.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    name = "model.language_model.layers.0.mlp.experts.down_proj"
    values = torch.randn(2, 8, 32, generator=torch.Generator().manual_seed(0))
    edit_weights(tmp_path, lambda own: own | {name: values})
    source = Source(tmp_path)
    assert source.tensor(name).equal(tiny.load(tmp_path).get_parameter(name))
    written = as_stored(name, source.tensor(name).numpy(), source.layout)
    np.testing.assert_array_equal(written[name], values)


@pytest.mark.parametrize(
    ("pattern", "is_named"),
    [("mlp.gate", True), ("gate.weight", True), ("mlp", False), ("*.weight", False), ("*", False)],
)
def test_a_rule_reaches_a_router_only_by_naming_it(pattern, is_named, saved):
    rules, notes = spare_small_layers(Source(saved("mixtral")), as_rules([(pattern, "int8")]))
    _, choice = rules.pairs[rules.first_match("model.layers.0.mlp.gate.weight")]
    assert (choice == "int8") == is_named == (not notes)


def test_tuned_experts_beat_nearest_rounding_and_an_idle_one_stays_sound(tmp_path):
    model = tiny.build("qwen3-moe", num_experts=5)
    router, experts = model.model.layers[0].mlp.gate.weight.data, model.model.layers[0].mlp.experts
    # One of each opposite pair has a positive score, so the last expert's zero is never in the top.
    router[1], router[3], router[4] = -router[0], -router[2], 0
    model.save_pretrained(tmp_path / "source")
    tokens = np.random.default_rng(0).integers(1, tiny.VOCABULARY, size=(72, tiny.LENGTH))
    report = quantize_pretrained(
        tmp_path / "source",
        [("experts", "int3-g16"), ("*", None)],
        out=tmp_path / "out",
        calibration=tokens,
        samples=64,
        seq_len=tiny.LENGTH,
        settings={"model_steps": 2},
        quiet=True,
    )
    (block,) = report["blocks"].values()
    assert block["error"] < 0.85 * block["nearest_error"]

    # Were the idle expert sent tokens after all, it would do better on them than nearest rounding.
    tuned, seen = tiny.load(tmp_path / "out").model.layers[0].mlp.experts, []
    experts.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    tiny.logits(model, tokens[64:])
    idle, ours = (to_numpy(x.gate_up_proj[4]) for x in (experts, tuned))
    plain = rd.quantize(idle, "int3-g16")
    errors = [np.square(to_numpy(seen[0]) @ (x - idle).T).sum() for x in (ours, plain)]
    assert 0 < errors[0] < errors[1]
    idle, ours = (to_numpy(x.down_proj[4]) for x in (experts, tuned))
    assert (
        0 < np.square(ours - idle).sum() < 2 * np.square(rd.quantize(idle, "int3-g16") - idle).sum()
    )


@pytest.mark.parametrize("tied", [True, False])
def test_a_tuned_embedding_and_head_beat_nearest_rounding(tied, command, text, tmp_path):
    source = tiny.save(
        tmp_path / "source", "llama", torch.float, tie_word_embeddings=tied, num_hidden_layers=1
    )
    command(
        f"quantize {source} --out out --rule *=skip --embedding int3-g16 --head int3-g16 "
        f"--calibration {text} --samples 32 --seq-len {tiny.LENGTH} --preset fast"
    )
    original, plain, tokens = tiny.load(source), tiny.load(source), first_windows(64)[32:]
    layers = report_in(tmp_path / "out")["layers"]
    assert len(layers) == 2 - tied
    round_in_place(plain, layers)
    truth, *others = (
        torch.tensor(tiny.logits(x, tokens)).log_softmax(-1)
        for x in (original, tiny.load(tmp_path / "out"), plain)
    )
    ours, nearest_kl = ((truth.exp() * (truth - x)).sum() for x in others)
    assert 0 < ours < 0.9 * nearest_kl


@pytest.mark.parametrize(
    ("family", "ends", "formats"),
    [
        ("lfm2", {"head": "int8-channel"}, {"model.embed_tokens.weight": "int8-channel"}),
        ("mixtral", {"head": "int8-g16"}, {"lm_head.weight": "int8-g16"}),
        (
            "llava",
            {"embedding": "int8-channel", "head": "int3-g16"},
            {
                "model.language_model.embed_tokens.weight": "int8-channel",
                "lm_head.weight": "int3-g16",
            },
        ),
        (
            "gemma3-vision",
            {"embedding": "int4-g16"},
            {"model.language_model.embed_tokens.weight": "int4-g16"},
        ),
    ],
)
def test_the_embedding_and_the_head_load_again_tied_or_not(family, ends, formats, saved, tmp_path):
    report = nearest(saved(family), tmp_path / "out", export=BOTH, **ends)
    assert {name: x for name, x in report["layers"].items() if ".layers." not in name} == formats
    original = tiny.load(saved(family))
    round_in_place(original, report["layers"])
    for folder in tmp_path / "out", tmp_path / "out" / "dequantized":
        assert_loads_as(folder, original)
