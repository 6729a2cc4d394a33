"""Hugging Face models against torch: tiny ones always, and pretrained ones with -m pretrained."""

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
        inputs = {"pixel_values": torch.randn(1, 3, size, size)}
    else:
        mask = (torch.arange(16) < torch.tensor([[16], [11]])).long()
        ids = torch.randint(model.config.vocab_size, mask.shape) * mask
        inputs = {"input_ids": ids, "attention_mask": mask}
    report = compare(model.eval(), None, (), inputs, tolerance=1e-4)
    stages = ("layer", "output", "gradient")
    print(model.name_or_path, {stage: f"{report.largest(stage=stage):.1e}" for stage in stages})
    report.check()
    compared = {d.name for d in report.differences if d.stage == "gradient"}
    assert compared >= dict(model.named_parameters()).keys()


@pytest.mark.parametrize("name", MODELS)
def test_tiny(name):
    kind, settings = getattr(hf, MODELS[name][0]), MODELS[name][1]
    torch.manual_seed(0)
    check(kind(kind.config_class(**settings)))


@pytest.mark.pretrained
@pytest.mark.parametrize("name", MODELS)
def test_pretrained(name):
    check(getattr(hf, MODELS[name][0]).from_pretrained(name, dtype=torch.float32))
