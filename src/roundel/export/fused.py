"""Layers that vLLM joins into one, and what their parts must then share."""

from collections.abc import Iterable, Sequence

import numpy as np

from roundel.arrays.qarray import QArray
from roundel.export.layers import Layer

FUSED_IN_VLLM = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def fused_sets(names: Iterable[str]) -> list[list[str]]:
    """The sets of two or more weights that are joined.

    >>> fused_sets(["a.q_proj.weight", "a.o_proj.weight", "a.v_proj.weight", "b.up_proj.weight"])
    [['a.q_proj.weight', 'a.v_proj.weight']]
    """
    sets: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name in names:
        parent, _, part = name.removesuffix(".weight").replace("/", ".").rpartition(".")
        for parts in FUSED_IN_VLLM:
            if part in parts:
                sets.setdefault((parent, parts), []).append(name)
    return [members for members in sets.values() if len(members) > 1]


def have_one_scale(parts: Sequence[Layer]) -> bool:
    """Whether NVFP4 weights share their tensor scale. The solver gives a block's weights one."""
    scales = [np.asarray(part.tensor_scale) for part in parts if isinstance(part, QArray)]
    return len(np.unique(scales)) <= 1
