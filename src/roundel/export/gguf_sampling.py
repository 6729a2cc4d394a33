"""A `generation_config.json` as GGUF metadata, which llama.cpp takes for its defaults."""

from collections.abc import Mapping
from typing import Any

import gguf

_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
"""These go with the vocabulary."""
_NOT_ABOUT_THE_TEXT = ("transformers_version", "use_cache", "cache_implementation")


def add_sampling(writer: gguf.GGUFWriter, generation: Mapping[str, Any], context: int) -> list[str]:
    """Record the settings that GGUF has keys for. Returns a note if there are others."""
    stated = {key: value for key, value in generation.items() if value is not None}
    if stated.pop("do_sample", True) is False:
        stated["temperature"] = 0  # How llama.cpp is told to take the likeliest token.
    if "repetition_penalty" in stated:
        # Transformers penalizes every earlier token, and llama.cpp by default the last 64.
        writer.add_sampling_penalty_last_n(context)
    keys = {
        "temperature": (writer.add_sampling_temp, float),
        "top_k": (writer.add_sampling_top_k, int),
        "top_p": (writer.add_sampling_top_p, float),
        "min_p": (writer.add_sampling_min_p, float),
        "repetition_penalty": (writer.add_sampling_penalty_repeat, float),
    }
    left_out = []
    for key, value in stated.items():
        if key in keys and isinstance(value, int | float):
            add, number = keys[key]
            add(number(value))
        elif key not in _TOKENS + _NOT_ABOUT_THE_TEXT and not key.startswith(("_", "output_")):
            left_out.append(f"{key}={value!r}")
    if not left_out:
        return []
    return [f"GGUF has no place for {', '.join(left_out)} of generation_config.json."]
