"""A whole compressed-tensors checkpoint before it is written: its config groups, and its config."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from roundel.export import experts
from roundel.export.compressed_layers import MXFP4, NVFP4, Storage, block_shape, storage_of
from roundel.export.layers import (
    USE_DEQUANTIZED,
    Layer,
    Origin,
    dtype_of,
    is_embedding,
    is_head,
    is_in_block,
)
from roundel.export.schemes import INPUTS, KV_CACHE, MX_SCALES, NV_SCALES

T = TypeVar("T")

_TIED_HEAD = "lm_head.weight"
# A tied head has no tensor to take its name from, but it is always a child of the model itself.
_ANY_HEAD = ["lm_head", r"re:[^.]+$"]
_FP4_SCALES = {MXFP4: MX_SCALES, NVFP4: NV_SCALES}


@dataclasses.dataclass(frozen=True)
class Plan:
    """How each layer is stored, and what follows from that for the checkpoint.

    Attributes:
      layers: the quantized matrices, by the checkpoint's names. Each expert has its own.
      storages: how each is stored.
      stacks: for each expert's matrix, the name of the stack that it is cut from.
      model_dtype: the source's dtype.
      is_tied: whether the embedding serves as the head too.
      origin: the source, and the activations that are to be rounded.
      notes: what the user should know of the experts.
    """

    layers: Mapping[str, Layer]
    storages: Mapping[str, Storage]
    stacks: Mapping[str, str]
    model_dtype: str
    is_tied: bool
    origin: Origin
    notes: list[str]

    @classmethod
    def of(
        cls,
        layers: Mapping[str, Layer],
        names: Collection[str],
        config: Mapping[str, Any],
        origin: Origin,
    ) -> "Plan":
        """Refuses what would not load. `names` are all tensors' but for a tied head's."""
        matrices, notes = experts.layers_to_pack(layers, origin.layout)
        if not matrices:
            raise ValueError("No layer is quantized. Give at least one a format.")
        stacks = {key: stack for stack in layers for key in origin.layout.experts.get(stack, ())}
        inputs = origin.activations.inputs
        storages = {
            name: storage_of(name, layer, inputs.get(name) or inputs.get(stacks.get(name, name)))
            for name, layer in matrices.items()
        }
        has_head = any(map(is_head, [*names, *layers]))
        is_tied = bool(config.get("tie_word_embeddings", True)) and not has_head
        plan = cls(matrices, storages, stacks, dtype_of(config), is_tied, origin, notes)
        plan._check_unpacking()
        return plan

    @functools.cached_property
    def groups(self) -> dict[Storage, list[str]]:
        """The layers that are stored in each way, the commonest way first."""
        groups: dict[Storage, list[str]] = {}
        for name, storage in self.storages.items():
            groups.setdefault(storage, []).append(name)
        return dict(sorted(groups.items(), key=lambda item: -len(item[1])))

    @functools.cached_property
    def unpacked_early(self) -> str | None:
        """A layer that transformers cannot keep compressed, so that it unpacks all as it loads."""
        for name, storage in self.storages.items():
            if storage.transposed or (is_embedding(name) and storage.bits < 8):
                return name
        return None

    def widens_scales(self, name: str) -> bool:
        """Unpacking at load time, as experts always are, multiplies in the scales' dtype."""
        is_early = self.unpacked_early is not None or name in self.stacks
        return is_early and self.model_dtype == "float32"

    @property
    def loaded_dtype(self) -> str:
        """A packed FP4 layer unpacks to bfloat16, so a model in another dtype would not run."""
        has_fp4 = any(storage.is_fp4 for storage in self.groups)
        return "bfloat16" if has_fp4 and not self.unpacked_early else self.model_dtype

    def for_head(self, name: str, tensors: Mapping[str, T]) -> dict[str, T]:
        """What a tied head needs of a layer's tensors: transformers ties codes, but not scales."""
        if not self._lends_to_head(name):
            return {}
        return {key.replace(name, _TIED_HEAD): x for key, x in tensors.items() if key != name}

    def input_scale_name(self, name: str) -> str | None:
        """That of the static scale of a layer's input, if it has one."""
        inputs = self.storages[name].inputs
        if inputs is None or INPUTS[inputs].largest is None:
            return None
        return name.removesuffix("weight") + "input_global_scale"

    def description(self, floats: Collection[str]) -> dict[str, Any]:
        """The `quantization_config`, where `floats` names the matrices that are not quantized.

        Each group lists its layers by name, unless one group takes every layer in the blocks and
        the head is left. vLLM matches a fused layer by its class before it tries the names of its
        parts, so a class would take layers from the other groups.
        """
        in_blocks = {storage for name, storage in self.storages.items() if is_in_block(name)}
        has_head = any(is_head(name) or self._lends_to_head(name) for name in self.layers)
        by_class = len(in_blocks) == 1 and not has_head and not any(map(is_in_block, floats))
        groups = [self._group(storage, by_class) for storage in self.groups]
        packings = {storage.packing for storage in self.groups}
        ignored = [name.removesuffix(".weight") for name in floats] + _ANY_HEAD * (not has_head)
        description: dict[str, Any] = {
            "quant_method": "compressed-tensors",
            "format": min(packings) if len(packings) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": list(dict.fromkeys(ignored)),
        }
        if self.origin.activations.kv_cache:
            description["kv_cache_scheme"] = dict(KV_CACHE.arguments)
        if self.unpacked_early:
            description["dequantize"] = True
        return experts.retargeted(description, self.origin.layout)

    def _lends_to_head(self, name: str) -> bool:
        return self.is_tied and is_embedding(name) and not self.unpacked_early

    def _group(self, storage: Storage, by_class: bool) -> dict[str, Any]:
        names = self.groups[storage]
        targets = []
        for name in names + [_TIED_HEAD] * any(map(self._lends_to_head, names)):
            if by_class and is_in_block(name):
                targets.append("Conv1D" if storage.transposed else "Linear")
            else:
                targets.append(name.removesuffix(".weight"))
        return {
            "targets": list(dict.fromkeys(targets)),
            "format": storage.packing,
            "weights": self._weight_arguments(storage),
            "input_activations": dict(INPUTS[storage.inputs].arguments) if storage.inputs else None,
        }

    def _weight_arguments(self, storage: Storage) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            "num_bits": storage.bits,
            "type": storage.kind,
            "symmetric": storage.symmetric,
            "dynamic": False,
        }
        if storage.transposed or isinstance(storage.block, tuple):
            # Groups can only run along rows, but a block one column wide is the same thing.
            blocks = [block_shape(storage, self.layers[name]) for name in self.groups[storage]]
            arguments |= {"strategy": "block", "block_structure": np.max(blocks, 0).tolist()}
        else:
            grouped = "tensor_group" if storage.packing == NVFP4 else "group"
            strategy = grouped if storage.block else "channel"
            arguments |= {"strategy": strategy, "group_size": storage.block}
        return arguments | _FP4_SCALES.get(storage.packing, {})

    def _check_unpacking(self) -> None:
        """Where transformers unpacks as it loads, it knows one format, and no activations."""
        if (first := self.unpacked_early) is None:
            return
        format, activations = self.layers[first].format, self.origin.activations
        others = (name for name, own in self.storages.items() if own != self.storages[first])
        other = next(others, None)
        if self.storages[first].transposed:
            if other:
                raise ValueError(
                    f"{first} is {format} and {other} is {self.layers[other].format}, but "
                    "transformers loads compressed Conv1D layers only if all have one format, and "
                    "the embedding and the head have none. Use one (layers may be skipped), "
                    f"{USE_DEQUANTIZED}"
                )
        elif activations.inputs or activations.kv_cache:
            raise ValueError(
                f"{first} is {format}, but beside quantized activations transformers loads only an "
                "embedding of 8 bits. Give --embedding int8-channel."
            )
        elif other:
            raise ValueError(
                f"{first} is {format} and {other} is {self.layers[other].format}, but transformers "
                "loads an embedding of under 8 bits only if all layers have its format. Give "
                f"--embedding int8-channel or one format for all, export GGUF, {USE_DEQUANTIZED}"
            )
