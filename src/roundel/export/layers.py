"""What every export asks of a model's tensors."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.arrays import packing
from roundel.arrays.blocking import Axis
from roundel.arrays.qarray import QArray
from roundel.arrays.scales import scale_values
from roundel.export.layout import Layout
from roundel.export.schemes import Activations
from roundel.formats.base import Format
from roundel.formats.elements import NAMED_FLOATS
from roundel.formats.scaled import MX, ScaledFormat

Tensors: TypeAlias = Mapping[str, np.ndarray | QArray]
"""A whole model by transformers' parameter names. The mapping may load each when it is asked."""

WARNING = "Warning: "
"""Opens a note that says that the result may not serve."""
USE_DEQUANTIZED = "or choose the dequantized export, which holds any format."
_HEADS = ("lm_head.weight", "embed_out.weight")
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "embed_in.weight", "word_embeddings.weight")
_IN_BLOCK = re.compile(r"\.\d+\..+\.weight$")


class Layer(Protocol):
    """A weight that is quantized, or is to be, in the model's own layout."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def format(self) -> Any: ...
    @property
    def axis(self) -> Axis: ...


class LayerShape(NamedTuple):
    """A `Layer` that holds no values."""

    shape: tuple[int, ...]
    format: Format
    axis: Axis


class Origin(NamedTuple):
    """What an export knows of the source and the run, beside the config and the tokenizer."""

    name: str | None = None
    tensor_names: Collection[str] = ()
    tokenizer_file: Path | None = None
    """Its `tokenizer.json`."""
    generation: Mapping[str, Any] = {}
    """What its `generation_config.json` holds."""
    layout: Layout = Layout()
    activations: Activations = Activations()


UNKNOWN = Origin()


class Parts(NamedTuple):
    """A quantized matrix with one byte for each code."""

    codes: np.ndarray
    """Two's complement for integers; the sign and then the magnitude for floats."""
    scale: np.ndarray
    zero_point: np.ndarray | None
    tensor_scale: np.ndarray | None


def parts_of(name: str, array: QArray) -> Parts:
    codes, is_finite = _unpack(array)
    if not is_finite:
        raise ValueError(f"{name} holds a NaN or an infinity. Check the source model's weights.")
    scales = (array.scale, array.zero_point, array.tensor_scale)
    return Parts(*jax.tree.map(np.asarray, (codes, *scales)))


def is_mxfp4(format: Format) -> bool:
    return isinstance(format, MX) and (format.element, format.block) == (
        NAMED_FLOATS["fp4_e2m1"],
        32,
    )


def is_embedding(name: str) -> bool:
    return name.endswith(_EMBEDDINGS)


def is_head(name: str) -> bool:
    return name.endswith(_HEADS)


def is_in_block(name: str) -> bool:
    """Whether it is the weight of a layer in a numbered block."""
    return _IN_BLOCK.search(name) is not None


def input_groups(layer: Layer) -> tuple[int, int]:
    """The axis along which a layer's groups or the rows of its tiles lie, and their length."""
    axis: int = jax.tree.leaves(layer.axis)[-1] % len(layer.shape)
    block = jax.tree.leaves(layer.format.block)[-1]
    return axis, layer.shape[axis] if block == "channel" else block


def grouped_axis(name: str, layer: Layer) -> int:
    """The axis of a matrix along which its groups lie. They must divide it."""
    most_axes = 2 if isinstance(layer.format.block, tuple) else 1
    if len(layer.shape) != 2 or not 1 <= len(jax.tree.leaves(layer.axis)) <= most_axes:
        raise ValueError(
            f"{name} has shape {layer.shape} and axis={layer.axis}, so it is not a matrix with "
            f"groups along one axis. Skip it with a rule, {USE_DEQUANTIZED}"
        )
    axis, group = input_groups(layer)
    if layer.shape[axis] % group:
        raise ValueError(
            f"{name} has {layer.shape[axis]} inputs, which groups of {group} ({layer.format}) do "
            f"not divide. Use a group that does, skip the layer with a rule, {USE_DEQUANTIZED}"
        )
    return axis


def untied(config: Mapping[str, Any], tensors: Tensors) -> Iterator[str]:
    """The tensors' names, without a head that only repeats the embedding."""
    embedding = next(filter(is_embedding, tensors), None)
    for name in tensors:
        may_repeat = name in _HEADS and config.get("tie_word_embeddings", True)
        if not (may_repeat and embedding and _same(tensors[name], tensors[embedding])):
            yield name


def dtype_of(config: Mapping[str, Any]) -> str:
    """The name of the dtype that a model loads in."""
    dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
    return str(dtype).removeprefix("torch.")


def _same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, np.ndarray) and np.array_equal(first, second))


@jax.jit
def _unpack(array: QArray) -> tuple[Array, Array]:
    assert isinstance(array.format, ScaledFormat) and array.scales is not None
    codes = packing.unpack(array.codes, array.format.bits, array.item_shape).astype(jnp.uint8)
    return codes, ~jnp.isnan(scale_values(array.format, array.scales)).any()


@functools.partial(jax.jit, static_argnums=1)
def pack_rows(codes: np.ndarray, bits: int) -> Array:
    """Each row of codes as a little-endian bit stream in uint8, padded to 32 codes with zeros."""
    padded = jnp.pad(codes, [(0, 0), (0, -codes.shape[1] % 32)])
    return packing.pack(padded.astype(jnp.uint32), bits)
