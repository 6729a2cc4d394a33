"""A transformers config as llama.cpp wants it, with one class for each kind of model."""

from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np

from roundel.export.gguf_layout import Layout, refusal

# The settings of each kind of rotary scaling that are carried over.
_ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}
# Settings that may be present, as long as they have the value that llama.cpp assumes.
_ROPE_ASSUMED = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_SLIDING, _FULL = "sliding_attention", "full_attention"


class Architecture:
    """Llama, and what the others share with it.

    Making one raises for what llama.cpp would compute otherwise than transformers.
    """

    name = "llama"
    experts = 0

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.layers = config["num_hidden_layers"]
        self.heads = config["num_attention_heads"]
        self.key_heads = config.get("num_key_value_heads") or self.heads
        self.head_size = config.get("head_dim") or config["hidden_size"] // self.heads
        self.layout = Layout(self.name, self.head_size)
        for key, allowed in self._assumed().items():
            if key in config and config[key] not in allowed:
                raise refusal(f"a {config['model_type']} model with {key}={config[key]!r}")
        self._read_rope()
        self.longest = config["max_position_embeddings"]
        # Up to the length of a window that llama.cpp does not slide, none is needed.
        self.context = min(self._ignored_window() or self.longest, self.longest)

    def describe(self, writer: gguf.GGUFWriter) -> list[str]:
        """Record the sizes and settings. Returns a note if the context is cut."""
        config = self.config
        writer.add_context_length(self.context)
        writer.add_vocab_size(config["vocab_size"])
        writer.add_block_count(self.layers)
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.key_heads)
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

    def _assumed(self) -> dict[str, list[object]]:
        """Settings that the file has no key for, with the values that llama.cpp assumes."""
        return {"hidden_act": ["silu", "swish"]}

    def _ignored_window(self) -> int | None:
        """The attention window, if any layer uses one. Configs often name one that none does."""
        has_sliding_layer = _SLIDING in (self.config.get("layer_types") or ())
        return self.config.get("sliding_window") if has_sliding_layer else None

    def _given_rope(self) -> Mapping[str, Any]:
        return self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}

    def _read_rope(self) -> None:
        config = self.config
        rope = {key: value for key, value in self._given_rope().items() if value is not None}
        self.base = float(rope.pop("rope_theta", None) or config.get("rope_theta") or 10000)
        self.scaling = rope.pop("rope_type", rope.pop("type", "default"))
        if self.scaling not in _ROPE_SETTINGS or (
            self.scaling == "llama3" and self.name != "llama"
        ):
            raise refusal(f"rotary scaling of type {self.scaling!r} in a {self.name} model")
        for key, value in rope.items():
            if key not in _ROPE_SETTINGS[self.scaling] and _ROPE_ASSUMED.get(key) != value:
                raise refusal(f"the rotary setting {key}={value}")
        self.rope = {"original_max_position_embeddings": config["max_position_embeddings"], **rope}
        if missing := [key for key in _ROPE_SETTINGS[self.scaling] if key not in self.rope]:
            raise refusal(f"{self.scaling} rotary scaling without its {missing[0]}")


class _Mistral(Architecture):
    def _ignored_window(self) -> int | None:
        return self.config.get("sliding_window")


class _SmolLM3(Architecture):
    name = "smollm3"

    def _assumed(self) -> dict[str, list[object]]:
        # Despite its name, this lists the layers that do rotate: all but every fourth.
        rotates = [int(layer % 4 != 3) for layer in range(self.layers)]
        biases: dict[str, list[object]] = {"attention_bias": [False], "mlp_bias": [False]}
        return {**super()._assumed(), "no_rope_layers": [rotates], **biases}


class _Qwen2(Architecture):
    name = "qwen2"

    def _assumed(self) -> dict[str, list[object]]:
        return super()._assumed() | {"head_dim": [None, self.config["hidden_size"] / self.heads]}


class _Qwen3(Architecture):
    name = "qwen3"

    def _assumed(self) -> dict[str, list[object]]:
        return super()._assumed() | {"attention_bias": [False]}


class _Qwen3Moe(_Qwen3):
    name = "qwen3moe"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.experts = config.get("num_local_experts") or config["num_experts"]

    def describe(self, writer: gguf.GGUFWriter) -> list[str]:
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(self.config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(self.config["moe_intermediate_size"])
        return super().describe(writer)

    def _assumed(self) -> dict[str, list[object]]:
        sparse: dict[str, list[object]] = {
            "decoder_sparse_step": [1],
            "mlp_only_layers": [None, []],
        }
        return {**super()._assumed(), "norm_topk_prob": [True], **sparse}

    def _ignored_window(self) -> int | None:
        return self.config.get("sliding_window") if self.config.get("use_sliding_window") else None


class _Gemma3(Architecture):
    name = "gemma3"

    def __init__(self, config: Mapping[str, Any]) -> None:
        # Runs of sliding layers each end in one that sees the whole context.
        self.period = [*config["layer_types"], _FULL].index(_FULL) + 1
        # With no such layer, llama.cpp aborts. All layers are then written as full ones.
        self.only_slides = _FULL not in config["layer_types"]
        self.sliding_rope = config["rope_parameters"].get(_SLIDING) or {}
        super().__init__(config)
        if self.sliding_rope.get("rope_type", "default") != "default":
            raise refusal("rotary scaling in a gemma3 model's sliding layers")

    def describe(self, writer: gguf.GGUFWriter) -> list[str]:
        if self.period > 1 and not self.only_slides:
            writer.add_sliding_window(self.config["sliding_window"])
            writer.add_sliding_window_pattern(self.period)
            writer.add_rope_freq_base_swa(self.sliding_rope["rope_theta"])
        if cap := self.config.get("final_logit_softcapping"):
            writer.add_final_logit_softcapping(cap)
        return super().describe(writer)

    def _assumed(self) -> dict[str, list[object]]:
        kinds = [_SLIDING if (layer + 1) % self.period else _FULL for layer in range(self.layers)]
        # llama.cpp knows the 27B model by its depth, and scales its attention scores otherwise.
        is_27b = self.layers == 62
        scalar = self.config["hidden_size"] // self.heads if is_27b else self.head_size
        return {
            "hidden_activation": ["gelu_pytorch_tanh", "gelu_new"],
            "layer_types": [kinds],
            "query_pre_attn_scalar": [scalar],
            "attn_logit_softcapping": [None],
            "attention_bias": [False],
            "use_bidirectional_attention": [None, False],
        }

    def _ignored_window(self) -> int | None:
        return self.config["sliding_window"] if self.only_slides else None

    def _given_rope(self) -> Mapping[str, Any]:
        return self.config["rope_parameters"].get(_SLIDING if self.only_slides else _FULL) or {}


FAMILIES: dict[str, type[Architecture]] = {
    "llama": Architecture,
    "mistral": _Mistral,
    "smollm3": _SmolLM3,
    "qwen2": _Qwen2,
    "qwen3": _Qwen3,
    "qwen3_moe": _Qwen3Moe,
    "gemma3_text": _Gemma3,
}
"""By transformers' `model_type`."""


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    """The architecture of a decoder, or of the text part of Gemma 3."""
    if config.get("model_type") == "gemma3":
        stated = {key: value for key, value in config.items() if value is not None}
        config = {**config["text_config"], **stated, "model_type": "gemma3_text"}
    family = config.get("model_type")
    if family not in FAMILIES:
        raise refusal(f"a {family} model; it is for {', '.join(FAMILIES)}")
    return FAMILIES[family](config)
