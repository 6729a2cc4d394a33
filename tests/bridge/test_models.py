"""Hugging Face models against torch: tiny ones always, and pretrained ones with -m pretrained."""

import jax
import pytest
import torch
import transformers as hf

from torch_bridge import compare

SMALL = {
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "microsoft/resnet-50": (
        "ResNetForImageClassification",
        {
            "embedding_size": 4,
            "hidden_sizes": [8],
            "depths": [1],
            "downsample_in_first_stage": True,
        },
    ),
    "google/vit-base-patch16-224": ("ViTForImageClassification", {**SMALL, "image_size": 32}),
    "distilbert/distilbert-base-uncased": (
        "DistilBertForMaskedLM",
        {"vocab_size": 50, "dim": 8, "hidden_dim": 16, "n_layers": 1, "n_heads": 2},
    ),
    "distilbert/distilgpt2": ("GPT2LMHeadModel", {**TEXT, "n_embd": 8, "n_layer": 1, "n_head": 2}),
    "HuggingFaceTB/SmolLM2-135M": (
        "LlamaForCausalLM",
        {**SMALL, **TEXT, "num_key_value_heads": 1, "tie_word_embeddings": True},
    ),
}


def check(model):
    torch.manual_seed(0)
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 224 if model.name_or_path else 32)
        inputs = {"pixel_values": torch.randn(1, 3, size, size).to(model.dtype)}
    else:
        mask = (torch.arange(16) < torch.tensor([[16], [11]])).long()
        ids = torch.randint(model.config.vocab_size, mask.shape) * mask
        inputs = {"input_ids": ids, "attention_mask": mask}
    report = compare(model.eval(), None, (), inputs, tolerance=1e-4)
    gradients = [d for d in report.differences if d.stage == "gradient"]
    largest = max(d.absolute / d.relative for d in gradients if d.relative)
    errors = {stage: report.largest(stage=stage) for stage in ("output", "layer", "gradient")}
    errors["whole gradient"] = report.largest("absolute", "gradient") / largest
    print(model.name_or_path, model.dtype, {name: f"{x:.1e}" for name, x in errors.items()})
    assert all(d.ok for d in report.differences if d.stage != "gradient"), str(report)
    assert {d.name for d in gradients} >= dict(model.named_parameters()).keys()
    return errors


@pytest.mark.parametrize("name", MODELS)
def test_tiny(name):
    kind, settings = getattr(hf, MODELS[name][0]), MODELS[name][1]
    torch.manual_seed(0)
    assert check(kind(kind.config_class(**settings)))["gradient"] <= 1e-4


@pytest.mark.pretrained
@pytest.mark.parametrize("name", MODELS)
def test_pretrained(name):
    model = getattr(hf, MODELS[name][0]).from_pretrained(name, dtype=torch.float32)
    errors = check(model)
    assert max(errors["output"], errors["whole gradient"]) <= 1e-4
    if errors["gradient"] > 1e-4:
        # If that is rounding and no fault, it goes away in float64.
        with jax.enable_x64():
            assert check(model.double())["gradient"] <= 1e-4
