"""A model's tensors as GGUF names and arranges them, and the way back."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import gguf
import numpy as np

_OUTER_MODULES = ("model.embed_tokens", "model.norm", "lm_head")
_BLOCK_MODULES = (
    *("input_layernorm", "post_attention_layernorm"),
    *("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    *(f"self_attn.{part}_proj" for part in "qkvo"),
    *("self_attn.q_norm", "self_attn.k_norm"),
    *("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "mlp.gate"),
)
# A layer's experts are two 3-D tensors in transformers, and three in GGUF.
_EXPERTS = {
    "mlp.experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
    "mlp.experts.down_proj": ("ffn_down_exps",),
}
_LAYER = re.compile(r"(?:(?<=^model\.layers\.)|(?<=^blk\.))\d+")
_VISION = re.compile(r"(^|\.)(vision_tower|multi_modal_projector)\.")
_ROTATING_NEIGHBOURS = ("llama", "smollm3")


class Layout(NamedTuple):
    """How one architecture's tensors lie in a file.

    Attributes:
      architecture: llama.cpp's name for it, such as "qwen3moe".
      head_size: the rows of one attention head.
    """

    architecture: str
    head_size: int

    def file_names(self, name: str) -> tuple[str, ...]:
        """The file's tensors that hold one of the model's. None does, if it is for images."""
        if is_for_images(name):
            return ()
        # A vision-language model has its decoder one level down.
        in_first_layer, layer = _in_first_layer(name.replace("language_model.", "", 1))
        names = _names(self.architecture).get(in_first_layer)
        if names is None:
            raise refusal(f"the tensor {name}")
        return tuple(_LAYER.sub(layer, each) for each in names)

    def model_name(self, file_name: str) -> str | None:
        """The model's tensor that one of the file's is, or is a part of."""
        in_first_layer, layer = _in_first_layer(file_name)
        for name, parts in _names(self.architecture).items():
            if in_first_layer in parts:
                return _LAYER.sub(layer, name)
        return None

    def file_shapes(self, name: str, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """The shape of each of `file_names`, in NumPy's order."""
        names = self.file_names(name)
        if len(names) > 1:
            experts, rows, width = shape
            shape = experts, rows // len(names), width
        return dict.fromkeys(names, tuple(shape))

    def to_file(self, name: str, rows: np.ndarray) -> list[np.ndarray]:
        """The data of each of `file_names`. Only whole rows move, so they may be packed."""
        if self._is_interleaved(name):
            rows = _transposed_within_heads(rows, 2, self.head_size // 2)
        if self._has_one_added(name):
            rows = rows + np.float32(1)
        count = len(self.file_names(name))
        return np.split(rows, count, axis=1) if count > 1 else [rows]

    def from_file(self, name: str, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The inverse of `to_file`."""
        rows = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        if self._has_one_added(name):
            rows = rows - np.float32(1)
        if self._is_interleaved(name):
            rows = _transposed_within_heads(rows, self.head_size // 2, 2)
        return rows

    def _is_interleaved(self, name: str) -> bool:
        """Whether llama.cpp rotates neighbours, where transformers rotates a head's halves."""
        is_rotated = ".q_proj." in name or ".k_proj." in name
        return is_rotated and self.architecture in _ROTATING_NEIGHBOURS

    def _has_one_added(self, name: str) -> bool:
        """Gemma's norms multiply by 1 + weight, and llama.cpp's by the weight alone."""
        return self.architecture == "gemma3" and name.endswith("norm.weight")


def is_for_images(name: str) -> bool:
    """Whether a tensor is of a vision-language model's other part, which the file leaves out."""
    return _VISION.search(name) is not None


def is_layer_weight(name: str, shape: Sequence[int]) -> bool:
    """Whether llama.cpp's own tools quantize a tensor. Norms, biases and routers are float32."""
    return len(shape) > 1 and not name.endswith(".mlp.gate.weight") and not is_for_images(name)


def refusal(what: str) -> ValueError:
    return ValueError(f"The GGUF export cannot hold {what}. Choose the compressed-tensors export.")


@functools.cache
def _names(architecture: str) -> dict[str, tuple[str, ...]]:
    """GGUF's names for the tensors of a model with one layer, by transformers' names."""
    [kind] = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    known = gguf.get_tensor_name_map(kind, 1)
    names: dict[str, tuple[str, ...]] = {}
    for module in *_OUTER_MODULES, *(f"model.layers.0.{each}" for each in _BLOCK_MODULES):
        if stem := known.get_name(module):
            names |= {f"{module}.{leaf}": (f"{stem}.{leaf}",) for leaf in ("weight", "bias")}
    for tensor, parts in _EXPERTS.items():
        if f"blk.0.{parts[0]}" in known:
            names[f"model.layers.0.{tensor}"] = tuple(f"blk.0.{part}.weight" for part in parts)
    return names


def _in_first_layer(name: str) -> tuple[str, str]:
    """The name of a tensor's like in layer 0, and the number of its own layer."""
    layer = _LAYER.search(name)
    return _LAYER.sub("0", name), layer[0] if layer else ""


def _transposed_within_heads(rows: np.ndarray, first: int, second: int) -> np.ndarray:
    return rows.reshape(-1, first, second, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
