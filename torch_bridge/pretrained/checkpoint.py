"""Which of a checkpoint's tensors hold each parameter, by transformers' own conversion mapping."""

import re
from collections.abc import Mapping

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from roundel.export.layout import Cut, Layout
from torch_bridge.mismatches import raise_mismatches
from torch_bridge.pretrained.files import ModelFiles
from torch_bridge.pretrained.mixtures import expert_stacks

_CAUSAL_MASKS = r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$"
"""Constants that older versions of transformers saved among the weights."""
_COLUMNS = 2
"""Of a stack's stand-in. Transformers 5.17 would squeeze a single column away."""


class Checkpoint:
    """A model's tensors in files that may lack a prefix or a tied one, or store experts apart.

    Args:
      files: the checkpoint.
      model: the model that it is for.
      state: the parameters and buffers to look for, by the model's names.
      keeps_others: whether the output copies the checkpoint's other tensors, such as a vision
        tower's. All then keep the names that they have there.

    Attributes:
      saved_names: the name to write each tensor under. One that repeats a tied one has none.
      unused: the checkpoint's tensors that are left out.
      missing: the model's tensors that it lacks.
      untied: whether it gives different values to tensors that the config ties.
      layout: what the exports must know of it.
    """

    def __init__(
        self,
        files: ModelFiles,
        model: transformers.PreTrainedModel,
        state: Mapping[str, torch.Tensor],
        keeps_others: bool,
    ) -> None:
        self._files, self._shapes = files, {name: x.shape for name, x in state.items()}
        stored, usual_names = files.shards, _usual_names(model, state)
        parts = {name: _saved_parts(model, name) for name in expert_stacks(model) if name in state}
        experts = {name: _cuts(parts[name], state[name].shape[1]) for name in parts}
        self._apart = {name: cuts for name, cuts in experts.items() if stored.keys() & cuts.keys()}
        self._keys: dict[str, str] = {}
        self.saved_names: dict[str, str] = {}
        self.untied = False
        self._transposed: set[str] = set()
        first: dict[int, str] = {}
        for name, x in state.items():
            saved = usual_names.get(name, name)
            spellings = saved, name, saved.removeprefix(f"{model.base_model_prefix}.")
            if key := next((key for key in spellings if key in stored), None):
                self._keys[name] = key
            if name in parts and self._is_transposed(name, parts[name]):
                self._transposed.add(name)
            partner = first.setdefault(id(x), name)
            if partner == name or not self._share(name, partner):
                self.saved_names[name] = key if key and keeps_others else saved

        self.missing = state.keys() - self._keys.keys() - self._apart.keys()
        matrices = {key for cuts in self._apart.values() for key in cuts}
        others = sorted(stored.keys() - self._keys.values() - matrices)
        self.unused = [key for key in others if not (keeps_others or re.search(_CAUSAL_MASKS, key))]
        self.layout = Layout(
            {self.saved_names[name]: cuts for name, cuts in experts.items()},
            frozenset(self.saved_names[name] for name in self._apart),
            {_layer(key): _layer(name) for name, key in self.saved_names.items() if key != name},
            frozenset(self.saved_names[name] for name in self._transposed),
        )
        if keeps_others:
            self._keys |= {key: key for key in others}
            self.saved_names |= {key: key for key in others}

    def tensor(self, name: str) -> torch.Tensor:
        """A parameter or a buffer in the dtype that it is stored in, by the model's name for it."""
        if name not in self._apart:
            stored = self._files.tensor(self._keys[name])
            return stored.mT.contiguous() if name in self._transposed else stored
        stack = torch.empty(self._shapes[name], dtype=self.dtype(name))
        for key, (expert, rows) in self._apart[name].items():
            stack[expert, rows] = self._files.tensor(key)
        return stack

    def dtype(self, name: str) -> torch.dtype:
        """That of `tensor(name)`, which is not read."""
        key = next(iter(self._apart[name])) if name in self._apart else self._keys[name]
        return self._files.tensor(key).dtype

    def shape(self, name: str) -> tuple[int, ...]:
        """Likewise."""
        return tuple(self._shapes[name] if name in self._apart else self.tensor(name).shape)

    def check_shapes(self) -> None:
        """Refuse tensors that are missing, or that have other shapes than the model's."""
        expected, keys = dict[str, tuple[int, ...]](), {}
        for name, shape in self._shapes.items():
            for key, (_, rows) in self._apart.get(name, {}).items():
                expected[key], keys[key] = (rows.stop - rows.start, shape[2]), key
            if name not in self._apart and name not in self._transposed:
                expected[name], keys[name] = tuple(shape), self._keys.get(name, name)
        stored = {name: key for name, key in keys.items() if key in self._files.shards}
        raise_mismatches(
            f"The weights of {self._files.name} do not fit its config.json",
            expected,
            {name: self._files.tensor(key).shape for name, key in stored.items()},
        )

    def _is_transposed(self, name: str, parts: Mapping[str, torch.Tensor]) -> bool:
        """Whether a stack is stored with its matrices transposed, which transformers undoes."""
        experts, rows, columns = self._shapes[name]
        may_be = [part.shape for part in parts.values()] == [(experts, _COLUMNS, rows)]
        if not may_be or rows == columns or name not in self._keys:
            return False
        return self._files.tensor(self._keys[name]).shape == (experts, columns, rows)

    def _share(self, name: str, partner: str) -> bool:
        """Let two tied tensors stand in for each other. Returns whether they have one value."""
        known = self._keys.get(partner) or self._keys.get(name)
        if known is None:
            return False
        self._keys = {name: known, partner: known} | self._keys
        if self._keys[name] == known or self.tensor(name).equal(self.tensor(partner)):
            return True
        # Transformers unties tensors that the checkpoint gives different values.
        self.untied = True
        return False


def _usual_names(
    model: transformers.PreTrainedModel, state: Mapping[str, torch.Tensor]
) -> dict[str, str]:
    """What `save_pretrained` calls each tensor that it only renames."""
    marks = {name: torch.empty_like(x, device="meta") for name, x in state.items()}
    names = {id(mark): name for name, mark in marks.items()}
    saved = revert_weight_conversion(model, marks)
    return {names[id(mark)]: key for key, mark in saved.items() if id(mark) in names}


def _saved_parts(model: transformers.PreTrainedModel, name: str) -> dict[str, torch.Tensor]:
    """What `save_pretrained` makes of a stack of experts whose rows hold their own numbers."""
    experts, rows, _ = model.get_parameter(name).shape
    numbers = torch.arange(experts * rows).reshape(experts, rows, 1).repeat(1, 1, _COLUMNS)
    return revert_weight_conversion(model, {name: numbers})


def _cuts(parts: Mapping[str, torch.Tensor], rows: int) -> dict[str, Cut]:
    """Where each part lies in the stack. None do, unless each is a run of one expert's rows."""
    cuts = {}
    for key, part in parts.items():
        if part.shape[1:] != (_COLUMNS,) or (part[:, 0].diff() != 1).any():
            return {}
        expert, start = divmod(int(part[0, 0]), rows)
        cuts[key] = Cut(expert, slice(start, start + len(part)))
    return cuts


def _layer(name: str) -> str:
    return name.removesuffix(".weight")
