"""Serving schemes: a format for a layer's weight, and how a server rounds that layer's input."""

import math
import re
from collections.abc import Collection, Mapping
from glob import escape
from typing import NamedTuple

from roundel.arrays.quantize import Quantizer
from roundel.formats.base import Format
from roundel.formats.elements import FixedPoint
from roundel.formats.names import parse_format
from roundel.formats.scaled import MX, BlockScaled, Scaled
from roundel.formats.scalings.served import BinaryTwoLevelScaling, RoundedExponentScaling
from roundel.ops.recipe import Pass, Recipe
from roundel.spelling import did_you_mean


class Operand(NamedTuple):
    """How a server rounds one kind of activation.

    Attributes:
      format: the same arithmetic in roundel. A static scale is a power of two, which only shifts
        exponents. So the format takes it from each batch, and all blocks share compiled code.
      arguments: the same, as compressed-tensors describes it.
      largest: the largest magnitude under a static scale of 1, or None if it has no such scale.
    """

    format: Format
    arguments: Mapping[str, object]
    largest: float | None = None

    def static_scale(self, amax: float) -> float:
        """The least power of two under which `amax` is not clipped.

        >>> KV_CACHE.static_scale(448.0), KV_CACHE.static_scale(449.0)
        (1.0, 2.0)
        """
        assert self.largest is not None
        return 2.0 ** math.ceil(math.log2(amax / self.largest)) if amax else 1.0


_INT8 = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": True}
_FP8 = _INT8 | {"type": "float"}
_FP4 = _FP8 | {"num_bits": 4}
MX_SCALES = {"scale_dtype": "torch.uint8", "zp_dtype": "torch.uint8"}
NV_SCALES = {"scale_dtype": "torch.float8_e4m3fn", "zp_dtype": "torch.float8_e4m3fn"}
_LOCAL = {"dynamic": "local", "observer": "static_minmax"}

INPUTS = {
    "int8-token": Operand(
        Scaled(FixedPoint(8, 0), "channel", target=127.5), _INT8 | {"strategy": "token"}
    ),
    "fp8-token": Operand(Scaled("fp8_e4m3", "channel"), _FP8 | {"strategy": "token"}),
    "fp8-g128": Operand(Scaled("fp8_e4m3", 128), _FP8 | {"strategy": "group", "group_size": 128}),
    "mxfp4": Operand(
        BlockScaled("fp4_e2m1", 32, RoundedExponentScaling("floor")),
        _FP4 | {"strategy": "group", "group_size": 32} | MX_SCALES,
    ),
    "nvfp4": Operand(
        BlockScaled("fp4_e2m1", 16, BinaryTwoLevelScaling(subnormals=True)),
        _FP4 | {"strategy": "tensor_group", "group_size": 16} | NV_SCALES | _LOCAL,
        largest=6 * 448,
    ),
}
"""The ways to round a layer's input, by the names that reports give them."""
KV_CACHE = Operand(
    MX("fp8_e4m3", None, "ceil"), _FP8 | {"strategy": "tensor", "dynamic": False}, largest=448
)


class Scheme(NamedTuple):
    """What a scheme's name stands for.

    Attributes:
      weights: the name of the weights' format.
      inputs: a key of `INPUTS`, or None if the inputs stay in floats.
    """

    weights: str
    inputs: str | None = None


# Kernels for integer inputs are reported to misread negative scales, hence "absmax".
SCHEMES = {
    **{f"w{bits}a16": Scheme(f"int{bits}-g128") for bits in (2, 3, 4, 8)},
    "w4a16-asym": Scheme("int4-g128-asym"),
    "w4a8": Scheme("int4-g128-absmax", "int8-token"),
    "w8a8": Scheme("int8-channel-absmax", "int8-token"),
    "fp8": Scheme("fp8_e4m3-scaled-channel", "fp8-token"),
    "fp8-block": Scheme("fp8_e4m3-scaled-t128x128", "fp8-g128"),
    "nvfp4": Scheme("nvfp4-pow2", "nvfp4"),
    "nvfp4a16": Scheme("nvfp4-pow2"),
    "mxfp4": Scheme("mxfp4", "mxfp4"),
    "mxfp4a16": Scheme("mxfp4"),
}
_ALIASES = {"int8": "w8a8", "fp8-dynamic": "fp8", "nvfp4a4": "nvfp4", "mxfp4a4": "mxfp4"}


class Activations(NamedTuple):
    """What a checkpoint tells a server to round, by the checkpoint's names. By default, nothing.

    Attributes:
      inputs: a key of `INPUTS` for each weight whose layer's input is rounded.
      kv_cache: the attention modules, if their keys and values are cached in FP8.
      scales: the static scales, once they are measured. That of an input is under its weight's
        name, and those of the cache are under "MODULE.k_scale" and "MODULE.v_scale".
    """

    inputs: Mapping[str, str] = {}
    kv_cache: tuple[str, ...] = ()
    scales: Mapping[str, float] = {}

    @property
    def cache_scales(self) -> list[str]:
        """The names of the cache's scales."""
        return [f"{module}.{role}_scale" for module in self.kv_cache for role in "kv"]


def parse_scheme(name: str) -> Scheme:
    """The scheme with this name, in any letter case. Integer groups may be given another size.

    >>> parse_scheme("FP8_DYNAMIC").inputs, parse_scheme("w4a16-g64").weights
    ('fp8-token', 'int4-g64')
    """
    if not isinstance(name, str):
        raise TypeError(f'A scheme\'s name is a string, such as "w8a8", not {name!r}.')
    if scheme := _find(name):
        return scheme
    hint = did_you_mean(name.lower(), SCHEMES)
    raise ValueError(
        f"Unknown scheme {name!r}.{hint} They are {', '.join(SCHEMES)}. Those with integers in "
        "groups take another size, as in w4a16-g64."
    )


def scheme_in_rule(value: object) -> Scheme | None:
    """The scheme that a rule's value names. The name of a format, such as "nvfp4", names none."""
    if not isinstance(value, str) or (scheme := _find(value)) is None:
        return None
    try:
        parse_format(value)
    except ValueError:
        return scheme
    return None


def recipe_for(
    inputs: Mapping[str, str], cached: Collection[str]
) -> list[tuple[str, Recipe | Quantizer | None]] | None:
    """Rules that round activations as a server will, or None if it rounds none.

    Args:
      inputs: a key of `INPUTS` for each weight, by its path.
      cached: the blocks whose keys and values are cached in FP8.
    """
    rules: list[tuple[str, Recipe | Quantizer | None]] = [
        (f"/{escape(path)}", Recipe(Pass(INPUTS[kind].format, None), name=kind))
        for path, kind in inputs.items()
    ]
    cache = Quantizer(KV_CACHE.format)
    rules += [(f"/{block}/*attention/{role}", cache) for block in cached for role in "kv"]
    return [*rules, ("*", None)] if rules else None


def _find(name: str) -> Scheme | None:
    spelled = name.strip().lower().replace("_", "-")
    group = re.search(r"-g[1-9]\d{0,5}\b", spelled)
    plain = spelled.replace(group[0], "", 1) if group else spelled
    scheme = SCHEMES.get(_ALIASES.get(plain, plain))
    if scheme is None or group is None:
        return scheme
    if "-g128" not in scheme.weights:
        return None
    return scheme._replace(weights=scheme.weights.replace("-g128", group[0]))
