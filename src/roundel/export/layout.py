"""Where a checkpoint stores a model otherwise than transformers holds it."""

from collections.abc import Mapping
from typing import NamedTuple


class Cut(NamedTuple):
    """The matrix `stack[expert, rows]` of a stack of experts, [experts, outputs, inputs]."""

    expert: int
    rows: slice


class Layout(NamedTuple):
    """How a checkpoint's tensors differ from the model's parameters. By default they do not.

    Attributes:
      experts: for each stack of experts, its matrices under the names that they have when stored
        one by one. There are none if transformers only reads that stack whole.
      stored_apart: the stacks that the source stores one matrix at a time.
      module_names: the model's name for each layer that is stored under another.
      transposed: the stacks that the source stores with each matrix transposed.
    """

    experts: Mapping[str, Mapping[str, Cut]] = {}
    stored_apart: frozenset[str] = frozenset()
    module_names: Mapping[str, str] = {}
    transposed: frozenset[str] = frozenset()
