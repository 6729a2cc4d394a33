"""Random models of each family, saved as transformers saves them."""

import copy

import tokenizers
import torch
import transformers as hf

LENGTH, VOCABULARY = 16, 260
TEXT = " ".join(f"line {n} of the text has {n * n % 97} in it." for n in range(40))

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_MLP = {"intermediate_size": 64}
_GROUPED = {**_MLP, "num_key_value_heads": 1, "head_dim": 16}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": ("llama", {**_GROUPED, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {**_GROUPED, **_MIXED, "use_sliding_window": True}),
    "qwen3": ("qwen3", _GROUPED),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 5}),
    "gemma": ("gemma", _GROUPED),
    "gemma2": ("gemma2", {**_GROUPED, **_MIXED, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", {**_GROUPED, **_MIXED, "query_pre_attn_scalar": 16}),
    "phi": ("phi", _MLP),
    "phi3": ("phi3", _MLP),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "opt": ("opt", {"ffn_dim": 64}),
    "opt-projected": (
        "opt",
        {"ffn_dim": 64, "word_embed_proj_dim": 16, "do_layer_norm_before": False},
    ),
    "neox": ("gpt_neox", _MLP),
}
_ONE = {**_GROUPED, "num_hidden_layers": 1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
MIXTURES_AND_HYBRIDS = {
    "qwen3-moe": ("qwen3_moe", {**_ONE, **_EXPERTS}),
    "mixtral": ("mixtral", {**_ONE, **_LOCAL_EXPERTS}),
    "gpt-oss": (
        "gpt_oss",
        {**_ONE, **_LOCAL_EXPERTS, "sliding_window": 5, "max_position_embeddings": 131072},
    ),
    "lfm2": ("lfm2", {**_GROUPED, "full_attn_idxs": [1], "block_auto_adjust_ff_dim": False}),
    "qwen3-next": (
        "qwen3_next",
        {
            **_GROUPED,
            **_EXPERTS,
            "layer_types": ["linear_attention", "full_attention"],
            "shared_expert_intermediate_size": 32,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
        },
    ),
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_PATCHES = {"image_size": 8, "patch_size": 4, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION_LANGUAGE = {
    "gemma3-vision": (
        "gemma3",
        {**_ONE, "sliding_window": 5, "query_pre_attn_scalar": 16},
        {"vision_config": {**_TOWER, **_PATCHES}, "mm_tokens_per_image": 4},
    ),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        {**_ONE, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        {"vision_config": {**_TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": 32}},
    ),
    "llava": ("llava", _ONE, {"vision_config": {**_TOWER, **_PATCHES}}),
}


def build(family, **changes):
    """Its weights are large enough for masks and positions to matter, and no bias is zero."""
    if family in VISION_LANGUAGE:
        kind, text, others = copy.deepcopy(VISION_LANGUAGE[family])
        config = hf.AutoConfig.for_model(kind, text_config=_COMMON | text | changes, **others)
    else:
        kind, settings = (FAMILIES | MIXTURES_AND_HYBRIDS).get(family, (family, {}))
        config = hf.AutoConfig.for_model(kind, **_COMMON | settings | changes)
    model = _auto_class(config).from_config(config)
    generator = torch.Generator().manual_seed(0)
    for x in model.parameters():
        x.data = (x.ndim == 1) * x.data + 0.2 * torch.randn(x.shape, generator=generator)
    return model.eval()


def tokenizer():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: index for index, token in enumerate(["<|endoftext|>", *letters, "in", "qz"])}
    # Transformers 5.17 cannot read a GGUF file that has only one merge.
    return hf.GPT2Tokenizer(vocab=vocab, merges=[("i", "n"), ("q", "z")])


def save(folder, family="llama", dtype=torch.bfloat16, **changes):
    build(family, **changes).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def load(folder, **options):
    auto_class = _auto_class(hf.AutoConfig.from_pretrained(folder))
    return auto_class.from_pretrained(folder, **{"dtype": torch.float32} | options)


def _auto_class(config):
    has_tower = hasattr(config, "vision_config")
    return hf.AutoModelForImageTextToText if has_tower else hf.AutoModelForCausalLM


@torch.no_grad()
def logits(model, tokens):
    return model(torch.tensor(tokens, dtype=torch.int64)).logits.numpy()
