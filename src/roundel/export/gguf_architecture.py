"""A transformers config and its tensors' names, as llama.cpp wants them."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

import gguf
import numpy as np

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_OUTER_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_BLOCK_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
# The settings of each kind of rotary scaling that are carried over.
_ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}
# Settings that may be present, as long as they have the value that llama.cpp assumes.
_ROPE_ASSUMED = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


class Architecture:
    """A model of the Llama family. Making one raises for what llama.cpp would compute otherwise."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        family = config.get("model_type")
        if family not in _ARCHITECTURES:
            _refuse(f"a {family} model; it is for {', '.join(_ARCHITECTURES)}")
        self.config, self.name = config, _ARCHITECTURES[family]
        self.heads = config["num_attention_heads"]
        self.head_size = config.get("head_dim") or config["hidden_size"] // self.heads
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            _refuse(f"hidden_act={config['hidden_act']!r}")
        if self.name == "qwen2" and self.head_size * self.heads != config["hidden_size"]:
            _refuse(f"a qwen2 model with head_dim={self.head_size}")
        if self.name == "qwen3" and config.get("attention_bias"):
            _refuse("a qwen3 model with attention_bias")
        self._read_rope()
        self.longest = config["max_position_embeddings"]
        # llama.cpp slides no window in these models. Up to the window's length, none is needed.
        self.context = min(self._window() or self.longest, self.longest)

    def describe(self, writer: gguf.GGUFWriter) -> list[str]:
        """Record the sizes and settings. Returns a note if the context is cut."""
        config = self.config
        writer.add_context_length(self.context)
        writer.add_vocab_size(config["vocab_size"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(config.get("num_key_value_heads") or self.heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.base)
        if self.scaling in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self.scaling))
            writer.add_rope_scaling_factor(self.rope["factor"])
        if self.scaling == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self.rope["original_max_position_embeddings"])
        if self.context == self.longest:
            return []
        return [
            f"The GGUF declares a context of {self.context} tokens, not {self.longest}: that is "
            "the model's attention window, which llama.cpp does not slide."
        ]

    def extra_tensors(self) -> dict[str, np.ndarray]:
        """Llama 3's scaling, which llama.cpp takes as a divisor for each rotary frequency."""
        if self.scaling != "llama3":
            return {}
        rope = self.rope
        frequencies = self.base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        ends = [rope["low_freq_factor"], rope["high_freq_factor"]]
        divisors = 1 / np.interp(turns, ends, [1 / rope["factor"], 1])
        return {"rope_freqs.weight": divisors.astype(np.float32)}

    def name_of(self, name: str) -> str:
        module, _, kind = name.rpartition(".")
        inner = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module)
        if inner and inner[2] in _BLOCK_NAMES:
            return f"blk.{inner[1]}.{_BLOCK_NAMES[inner[2]]}.{kind}"
        if module not in _OUTER_NAMES:
            _refuse(f"the tensor {name}")
        return f"{_OUTER_NAMES[module]}.{kind}"

    def reordered(self, name: str, rows: np.ndarray) -> np.ndarray:
        """For Llama, llama.cpp rotates neighbours, where transformers rotates a head's halves."""
        if self.name != "llama" or not re.search(r"\.[qk]_proj\.", name):
            return rows
        return rows.reshape(-1, 2, self.head_size // 2, *rows.shape[1:]).swapaxes(1, 2).ravel()

    def _window(self) -> int | None:
        """The attention window, if any layer uses one. Configs often name one that none does."""
        config = self.config
        has_sliding_layer = "sliding_attention" in (config.get("layer_types") or ())
        slides = has_sliding_layer or config["model_type"] == "mistral"
        return config.get("sliding_window") if slides else None

    def _read_rope(self) -> None:
        config = self.config
        given = config.get("rope_parameters") or config.get("rope_scaling") or {}
        rope = {key: value for key, value in given.items() if value is not None}
        self.base = float(rope.pop("rope_theta", None) or config.get("rope_theta") or 10000)
        self.scaling = rope.pop("rope_type", rope.pop("type", "default"))
        if self.scaling not in _ROPE_SETTINGS or (
            self.scaling == "llama3" and self.name != "llama"
        ):
            _refuse(f"rotary scaling of type {self.scaling!r} in a {self.name} model")
        for key, value in rope.items():
            if key not in _ROPE_SETTINGS[self.scaling] and _ROPE_ASSUMED.get(key) != value:
                _refuse(f"the rotary setting {key}={value}")
        self.rope = {"original_max_position_embeddings": config["max_position_embeddings"], **rope}
        if missing := [key for key in _ROPE_SETTINGS[self.scaling] if key not in self.rope]:
            _refuse(f"{self.scaling} rotary scaling without its {missing[0]}")


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"The GGUF export cannot hold {what}. Choose the compressed-tensors export.")
