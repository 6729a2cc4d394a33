"""Layers that vLLM joins into one, and what their parts must then share."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from roundel.arrays.qarray import QArray
from roundel.export.layers import Layer
from roundel.formats.base import Format
from roundel.formats.scalings.served import BinaryTwoLevelScaling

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
    """Whether NVFP4 weights share their tensor scale, or will once they are rounded."""
    scales = [part.tensor_scale for part in parts if isinstance(part, QArray)]
    if len(scales) == len(parts):
        return len(np.unique(scales)) == 1
    return all(_can_share_scale(part.format) for part in parts)


def with_shared_scales(weights: Mapping[str, QArray]) -> dict[str, QArray]:
    """The parts of fused NVFP4 layers, each under the largest tensor scale of its set.

    The scales are powers of two, so values stay as they are. The exception is a block whose scale
    becomes subnormal, at 1/28672 of the largest or less: that scale is rounded.
    """
    shared = {}
    for names in fused_sets(weights):
        parts = {name: weights[name] for name in names}
        if all(_can_share_scale(part.format) for part in parts.values()):
            largest = max(float(np.asarray(part.tensor_scale)) for part in parts.values())
            shared |= {name: _under(part, largest) for name, part in parts.items()}
    return shared


def _can_share_scale(format: Format) -> bool:
    return isinstance(getattr(format, "scaling", None), BinaryTwoLevelScaling)


def _under(weight: QArray, tensor_scale: float) -> QArray:
    scales = np.asarray(weight.scale).view(jnp.float8_e4m3fn).astype(np.float32)
    shifted = scales * (np.asarray(weight.tensor_scale) / tensor_scale)
    codes = shifted.astype(jnp.float8_e4m3fn).view(np.uint8)
    return dataclasses.replace(
        weight, scale=jnp.asarray(codes), tensor_scale=jnp.float32(tensor_scale)
    )
