"""A dense decoder whose weights stay in their files until they are needed."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import accelerate
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from torch_bridge.mismatches import raise_mismatches
from torch_bridge.pretrained.files import ModelFiles, why_not_causal

_CAUSAL_MASKS = r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$"
"""Constants that older versions of transformers saved among the weights."""


class Source:
    """The model to be quantized. Building one refuses any model of a kind that is not supported.

    Attributes:
      model: the float32 torch model, with its parameters on the meta device but for `holding`.
      stack: the name of its list of blocks.
      blocks: that list, by each block's full name.
    """

    def __init__(
        self, name_or_folder: str | os.PathLike[str], trust_remote_code: bool = False
    ) -> None:
        self.files = ModelFiles(name_or_folder, trust_remote_code)
        self.model = self._skeleton()
        lists = [
            pair for pair in self.model.named_modules() if type(pair[1]) is torch.nn.ModuleList
        ]
        self.stack: str
        stack: Any
        self.stack, stack = max(lists, key=lambda pair: _size(pair[1]), default=("", []))
        self.blocks = {f"{self.stack}.{index}": block for index, block in enumerate(stack)}
        if not self.blocks:
            raise self.unsupported("it has no list of blocks")
        for name, x in stack.named_parameters(self.stack):
            if "expert" in name:
                raise self.unsupported(f"it is a mixture of experts ({name})")
            if x.ndim > 2:
                raise self.unsupported(f"{name} has the shape {tuple(x.shape)}, and is no matrix")
        self._find_tensors()

    def unsupported(self, reason: str) -> ValueError:
        return ValueError(
            f"{self.files.name} is not supported: {reason}. Give a dense, causal float decoder, "
            "such as Llama, Qwen, Mistral, Gemma, Phi, GPT-2, OPT or NeoX."
        )

    def tensor(self, name: str) -> torch.Tensor:
        """A parameter or a buffer as it is stored, by the model's name for it."""
        return self.files.tensor(self._keys[name])

    def parameters(self, prefix: str = "") -> list[str]:
        """The names of the parameters in a submodule, or of all. A tied one has several."""
        named = self.model.get_submodule(prefix).named_parameters(prefix, remove_duplicate=False)
        return [name for name, _ in named]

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
        if self._untied:
            config["tie_word_embeddings"] = False
        return config

    @property
    def vocabulary(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    @property
    def size(self) -> int:
        return _size(self.model)

    @contextlib.contextmanager
    def holding(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Give the model these parameters for a while."""
        before = {name: self.model.get_parameter(name) for name in tensors}
        try:
            for name, tensor in tensors.items():
                self._set(name, torch.nn.Parameter(tensor, requires_grad=False))
            yield
        finally:
            for name, parameter in before.items():
                self._set(name, parameter)

    def _set(self, name: str, value: torch.Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self.model.get_submodule(owner), attribute, value)

    def _skeleton(self) -> Any:
        if self.files.raw_config.get("quantization_config"):
            raise self.unsupported("it is quantized already")
        config = self.files.config
        if reason := why_not_causal(config):
            raise self.unsupported(reason)
        if config.get_text_config() is not config:
            raise self.unsupported("it has parts for other inputs than text")
        trusted = self.files.trust_remote_code
        own_code = trusted and "AutoModelForCausalLM" in self.files.raw_config.get("auto_map", ())
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not own_code:
            raise self.unsupported(f"{config.model_type} is not a causal language model")
        # With None, transformers chooses, and the config cannot name a kernel for it to download.
        options = {"dtype": torch.float32, "attn_implementation": None}
        with accelerate.init_empty_weights(include_buffers=False):
            model = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=trusted, **options
            )
        model.tie_weights()
        return model.eval()

    def _find_tensors(self) -> None:
        """Match the model's tensors with the checkpoint's, which may lack a prefix or a tied one.

        `saved_names` then has the name to write each under, and `unused` the checkpoint's others.
        """
        state, stored = self.model.state_dict(keep_vars=True), self.files.shards
        marks = {name: torch.empty(0) for name in state}
        renamed = {id(x): key for key, x in revert_weight_conversion(self.model, marks).items()}
        self.saved_names: dict[str, str] = {}
        self._keys: dict[str, str] = {}
        self._untied = False
        first: dict[int, str] = {}
        for name, x in state.items():
            saved = renamed.get(id(marks[name]), name)
            spellings = saved, name, saved.removeprefix(f"{self.model.base_model_prefix}.")
            if key := next((key for key in spellings if key in stored), None):
                self._keys[name] = key
            partner = first.setdefault(id(x), name)
            if partner != name and (known := self._keys.get(partner) or key):
                self._keys = {name: known, partner: known} | self._keys
                # Transformers unties tensors that the checkpoint gives different values.
                if self._keys[name] == known or self.tensor(name).equal(self.tensor(partner)):
                    continue
                self._untied = True
            self.saved_names[name] = saved
        rest = stored.keys() - self._keys.values()
        self.unused = sorted(key for key in rest if not re.search(_CAUSAL_MASKS, key))
        if self.unused or state.keys() - self._keys.keys():
            self._check_task()
        raise_mismatches(
            f"The weights of {self.files.name} do not fit its config.json",
            {name: x.shape for name, x in state.items()},
            {name: self.tensor(name).shape for name in self._keys},
        )
        for name, x in state.items():
            if not isinstance(x, torch.nn.Parameter):
                self._set(name, self.tensor(name).to(x.dtype, copy=True))
            elif (dtype := self.tensor(name).dtype).itemsize < 2 or not dtype.is_floating_point:
                raise self.unsupported(f"it is quantized already ({name} is {dtype})")

    def _check_task(self) -> None:
        """Refuse a decoder that was saved with another head than a language model's, or none."""
        causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        for name in self.files.raw_config.get("architectures") or ():
            if name not in causal and hasattr(transformers, name):
                raise self.unsupported(f"it was saved as {name}, which does not predict tokens")


def _size(module: torch.nn.Module) -> int:
    return sum(x.numel() for x in module.parameters())
