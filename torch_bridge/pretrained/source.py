"""A decoder whose weights stay in their files until they are needed."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import accelerate
import jax
import torch
import transformers
from transformers.models.auto import modeling_auto

from torch_bridge.pretrained.checkpoint import Checkpoint
from torch_bridge.pretrained.files import ModelFiles, why_not_causal
from torch_bridge.tensors import to_numpy

_PREDICT_TOKENS = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
}


def reads_images(config: transformers.PreTrainedConfig) -> bool:
    """Whether a config is that of a vision-language model, with a decoder for text inside."""
    is_known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_known and config.get_text_config() is not config


def auto_class(config: transformers.PreTrainedConfig) -> Any:
    """The class of transformers that builds or loads the whole of such a model."""
    if reads_images(config):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


class Source:
    """The model to be quantized. Building one refuses any model of a kind that is not supported.

    Attributes:
      model: the float32 torch model, with its parameters on the meta device but for `holding`.
      stack: the name of its list of blocks.
      blocks: that list, by each block's full name.
      saved_names: the name to write each tensor under. Experts are one stack here.
      unused: the checkpoint's tensors that the output leaves out.
      layout: how the exports cut those stacks up, and name the layers.
    """

    def __init__(
        self, name_or_folder: str | os.PathLike[str] | ModelFiles, trust_remote_code: bool = False
    ) -> None:
        if not isinstance(name_or_folder, ModelFiles):
            name_or_folder = ModelFiles(name_or_folder, trust_remote_code)
        self.files = name_or_folder
        self.model = self._skeleton()
        self._text_parts = self._find_text_parts()
        lists = [
            (name, module)
            for name, module in self.model.named_modules()
            if type(module) is torch.nn.ModuleList and self._is_for_text(name)
        ]
        self.stack: str
        stack: Any
        self.stack, stack = max(lists, key=lambda pair: _size(pair[1]), default=("", []))
        self.blocks = {f"{self.stack}.{index}": block for index, block in enumerate(stack)}
        if not self.blocks:
            raise self.unsupported("it has no list of blocks")
        self._checkpoint = checkpoint = self._find_tensors()
        self.saved_names, self.unused = checkpoint.saved_names, checkpoint.unused
        self.layout = checkpoint.layout

    def unsupported(self, reason: str) -> ValueError:
        return ValueError(
            f"{self.files.name} is not supported: {reason}. Give a causal float decoder, such as "
            "Llama, Qwen, Mistral, Mixtral, Gemma, Phi, LFM2, GPT-2, OPT or NeoX."
        )

    def tensor(self, name: str) -> torch.Tensor:
        """A parameter or a buffer as it is stored, by the model's name for it."""
        return self._checkpoint.tensor(name)

    def parameters(self, prefix: str = "") -> list[str]:
        """The names of the parameters that text meets, in a submodule or in all of the model.

        A tied one has several.
        """
        named = self.model.get_submodule(prefix).named_parameters(prefix, remove_duplicate=False)
        return [name for name, _ in named if self._is_for_text(name)]

    @functools.cached_property
    def saved_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and the dtype of each tensor, by the name that it is written under."""
        shapes = {}
        for name, saved in self.saved_names.items():
            dtype = to_numpy(torch.empty(1, dtype=self._checkpoint.dtype(name))).dtype
            shapes[saved] = jax.ShapeDtypeStruct(self._checkpoint.shape(name), dtype)
        return shapes

    @property
    def dtype(self) -> torch.dtype:
        """What transformers loads the model in."""
        stated = self.files.raw_config.get("dtype") or self.files.raw_config.get("torch_dtype")
        dtype = getattr(torch, str(stated), None)
        return dtype if isinstance(dtype, torch.dtype) else self.tensor(self.parameters()[0]).dtype

    @property
    def config(self) -> dict[str, Any]:
        """For the exports: every setting, and the source's older names for them too."""
        config = self.files.raw_config | self.model.config.to_dict()
        config["dtype"] = str(self.dtype).removeprefix("torch.")
        for part in self.model.config.sub_configs:
            # A part loads in the whole's dtype, which an export may change.
            if isinstance(config.get(part), dict):
                config[part].pop("dtype", None)
        if self._checkpoint.untied:
            for each in config, config.get("text_config", {}):
                each["tie_word_embeddings"] = False
        return config

    @property
    def vocabulary(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    @property
    def size(self) -> int:
        return _size(self.model)

    @contextlib.contextmanager
    def holding(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Give the model these parameters and buffers for a while."""
        before = {name: getattr(*self._place(name)) for name in tensors}
        try:
            for name, tensor in tensors.items():
                is_parameter = isinstance(before[name], torch.nn.Parameter)
                value = torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
                setattr(*self._place(name), value)
            yield
        finally:
            for name, value in before.items():
                setattr(*self._place(name), value)

    def _place(self, name: str) -> tuple[torch.nn.Module, str]:
        owner, _, attribute = name.rpartition(".")
        return self.model.get_submodule(owner), attribute

    def _skeleton(self) -> Any:
        if quantization := self.files.raw_config.get("quantization_config"):
            raise self._quantized_already(quantization)
        config = self.files.config
        if reason := why_not_causal(config):
            raise self.unsupported(reason)
        trusted = self.files.trust_remote_code
        own_code = trusted and "AutoModelForCausalLM" in self.files.raw_config.get("auto_map", ())
        if not reads_images(config):
            if config.get_text_config() is not config:
                raise self.unsupported("it has parts for other inputs than text and images")
            if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not own_code:
                raise self.unsupported(f"{config.model_type} is not a causal language model")
        # With None, transformers chooses, and the config cannot name a kernel for it to download.
        options = {"attn_implementation": None, "experts_implementation": None}
        with accelerate.init_empty_weights(include_buffers=False):
            model = auto_class(config).from_config(
                config, trust_remote_code=trusted, dtype=torch.float32, **options
            )
        model.tie_weights()
        return model.eval()

    def _quantized_already(self, quantization: object) -> ValueError:
        if isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4":
            return ValueError(
                f"{self.files.name} is quantized already: its experts are MXFP4. To quantize it "
                "further, load it with from_pretrained(..., quantization_config=transformers."
                "Mxfp4Config(dequantize=True)), write it with save_pretrained, and give that copy."
            )
        return self.unsupported("it is quantized already")

    def _find_text_parts(self) -> tuple[str, ...]:
        """The prefixes of all that text passes through."""
        if not reads_images(self.model.config):
            return ("",)
        parts = self.model.get_decoder(), self.model.get_output_embeddings()
        return tuple(f"{name}." for name, module in self.model.named_modules() if module in parts)

    def _is_for_text(self, name: str) -> bool:
        return name.startswith(self._text_parts)

    def _find_tensors(self) -> Checkpoint:
        """Match the model's tensors with the checkpoint's, and read the buffers among them."""
        whole = self.model.state_dict(keep_vars=True)
        state = {name: x for name, x in whole.items() if self._is_for_text(name)}
        checkpoint = Checkpoint(self.files, self.model, state, reads_images(self.model.config))
        if checkpoint.unused or checkpoint.missing:
            self._check_task()
        checkpoint.check_shapes()
        for name, x in state.items():
            if not isinstance(x, torch.nn.Parameter):
                setattr(*self._place(name), checkpoint.tensor(name).to(x.dtype, copy=True))
            elif (dtype := checkpoint.dtype(name)).itemsize < 2 or not dtype.is_floating_point:
                raise self.unsupported(f"it is quantized already ({name} is {dtype})")
        return checkpoint

    def _check_task(self) -> None:
        """Refuse a decoder that was saved with another head than a language model's, or none."""
        for name in self.files.raw_config.get("architectures") or ():
            if name not in _PREDICT_TOKENS and hasattr(transformers, name):
                raise self.unsupported(f"it was saved as {name}, which does not predict tokens")


def _size(module: torch.nn.Module) -> int:
    return sum(x.numel() for x in module.parameters())
