"""Random models of each family, saved as transformers saves them."""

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


def build(family, **changes):
    """Its weights are large enough for masks and positions to matter, and no bias is zero."""
    kind, settings = FAMILIES.get(family, (family, {}))
    config = hf.AutoConfig.for_model(kind, **_COMMON | settings | changes)
    model = hf.AutoModelForCausalLM.from_config(config)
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
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


@torch.no_grad()
def logits(model, tokens):
    return model(torch.tensor(tokens, dtype=torch.int64)).logits.numpy()
