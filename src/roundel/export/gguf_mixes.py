"""llama.cpp's names for whole files, such as q4_k_m, and the type that each gives a tensor."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gguf
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType as FileType

from roundel.export.gguf_architecture import Architecture, architecture_of
from roundel.export.gguf_blocks import FORMATS
from roundel.export.gguf_layout import is_layer_weight
from roundel.formats import registry
from roundel.rules import Pattern, Rules, matches

FLOAT_FILES = {"bf16": Type.BF16, "f16": Type.F16, "f32": Type.F32}
_MAIN_TYPES = {
    **dict.fromkeys(["q2_k_s", "q2_k"], Type.Q2_K),
    **dict.fromkeys(["q3_k_s", "q3_k_m", "q3_k_l"], Type.Q3_K),
    **dict.fromkeys(["q4_k_s", "q4_k_m"], Type.Q4_K),
    **dict.fromkeys(["q5_k_s", "q5_k_m"], Type.Q5_K),
    **{name: Type[name.upper()] for name in ("q6_k", "iq4_xs", "iq4_nl")},
    **{name: Type[name.upper()] for name in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0")},
    "mxfp4_moe": Type.MXFP4,
    **FLOAT_FILES,
}
MIXES = tuple(_MAIN_TYPES)
_ALIASES = {
    **{f"q{bits}_k": f"q{bits}_k_m" for bits in (3, 4, 5)},
    **{"bfloat16": "bf16", "float16": "f16", "fp16": "f16", "float32": "f32", "fp32": "f32"},
}
_FILE_TYPES = {kind.name.partition("_")[2].lower(): kind for kind in FileType if "_" in kind.name}
# For rows that blocks of 256 do not divide.
_FALLBACKS = {
    Type.Q2_K: Type.Q4_0,
    Type.Q3_K: Type.Q4_0,
    Type.Q4_K: Type.Q5_0,
    Type.Q5_K: Type.Q5_1,
    Type.Q6_K: Type.Q8_0,
    Type.IQ4_XS: Type.IQ4_NL,
}


class Mix(NamedTuple):
    """What one of llama.cpp's names means for one model.

    Attributes:
      name: one of `MIXES`.
      types: the type of each weight that the user's own rules leave to the mix.
      rules: one for each of those weights that is to be quantized, and the user's own.
      quantizes: whether the rules give any weight a format.
      notes: what the user should know.
    """

    name: str
    types: dict[str, Type]
    rules: Rules[Any]
    quantizes: bool
    notes: list[str]

    @classmethod
    def of(
        cls,
        name: str,
        config: Mapping[str, Any],
        shapes: Mapping[str, Sequence[int]],
        own: Sequence[tuple[Pattern, Any]] = (),
        calibrated: bool = True,
    ) -> "Mix":
        """Give each weight the type that `llama-quantize` does.

        Args:
          name: as `mix_name` returns it.
          config: the model's transformers config.
          shapes: its tensors' shapes, by transformers' names.
          own: rules that win. As everywhere, "*" leaves the embedding and the head alone.
          calibrated: whether to choose as `llama-quantize` does with an importance matrix.
        """
        model = architecture_of(config)
        places = {
            tensor: _Place.of(model.layout.file_names(tensor)[0])
            for tensor, shape in shapes.items()
            if is_layer_weight(tensor, shape)
        }
        if config.get("tie_word_embeddings") or _HEAD not in places.values():
            # The embedding serves as the head, and so takes its type.
            places = {t: _HEAD if p == _EMBEDDING else p for t, p in places.items() if p != _HEAD}
        wanted = {
            tensor: _wanted_type(name, places[tensor], model, calibrated)
            for tensor in _left_to_the_mix(places, [pattern for pattern, _ in own])
        }
        types = {tensor: _fitting(kind, shapes[tensor][-1]) for tensor, kind in wanted.items()}
        pairs = [*((f"/{t}", FORMATS[kind]) for t, kind in types.items() if kind in FORMATS), *own]
        quantizes = any(choice is not None for _, choice in pairs)
        notes = _about_fallbacks(name, wanted, types, shapes)
        return cls(name, types, Rules([*pairs, ("*", None)]), quantizes, notes)


def mix_name(given: object) -> str | None:
    """The one of `MIXES` that a string names in any letter case, or None for anything else.

    >>> mix_name("Q4_K"), mix_name("bfloat16"), mix_name("int4-g32")
    ('q4_k_m', 'bf16', None)
    """
    if not isinstance(given, str):
        return None
    name = given.strip().lower()
    name = _ALIASES.get(name, name)
    if name in MIXES:
        return name
    if name in _FILE_TYPES and name != "nvfp4" and name not in registry.FORMATS:
        raise ValueError(
            f"roundel does not write llama.cpp's {name.upper()}. It writes {', '.join(MIXES)}; "
            "or give --size, to have each tensor's type chosen for a size."
        )
    return None


def file_type(name: str) -> FileType:
    """The `general.file_type` of a mix, or of a file that is mostly in the type of that name."""
    name = name.lower()
    return _FILE_TYPES["mxfp4_moe" if name == "mxfp4" else _ALIASES.get(name, name)]


def divides(kind: Type, width: int) -> bool:
    """Whether rows of this width are whole blocks of a type."""
    block, _ = gguf.GGML_QUANT_SIZES[kind]
    return width % block == 0


class _Place(NamedTuple):
    role: str
    """Such as "attn_v". Experts have the roles of their dense namesakes."""
    layer: int | None = None
    has_experts: bool = False

    @classmethod
    def of(cls, file_name: str) -> "_Place":
        *block, role, _ = file_name.split(".")
        layer = int(block[1]) if block else None
        return cls(role.removesuffix("_exps"), layer, role.endswith("_exps"))


_EMBEDDING, _HEAD = _Place("token_embd"), _Place("output")


def _left_to_the_mix(places: Mapping[str, _Place], patterns: Sequence[Pattern]) -> list[str]:
    """The weights that no pattern decides. One that matches within a block is for blocks alone."""
    in_blocks = [tensor for tensor, place in places.items() if place.layer is not None]
    for_ends = [p for p in patterns if not any(matches(p, tensor) for tensor in in_blocks)]

    def is_decided(tensor: str, place: _Place) -> bool:
        # A tied embedding goes by the head's name too.
        names = [tensor, "lm_head.weight"] if place == _HEAD else [tensor]
        tried = for_ends if place.layer is None else patterns
        return any(matches(pattern, name) for pattern in tried for name in names)

    return [tensor for tensor, place in places.items() if not is_decided(tensor, place)]


def _wanted_type(mix: str, place: _Place, model: Architecture, calibrated: bool) -> Type:
    """A weight's type if its rows are whole blocks of it."""
    main = _MAIN_TYPES[mix]
    if mix in FLOAT_FILES or mix == "q8_0":
        raised = None
    elif mix == "mxfp4_moe":
        raised = None if place.has_experts else Type.Q8_0
    elif place.layer is None:
        raised = Type.Q6_K if place == _HEAD else None
    elif place.role == "attn_v":
        raised = _for_values(mix, place.layer, model)
    elif place.role == "attn_k":
        raised = Type.Q8_0 if model.experts == 8 else None
    elif place.role == "attn_output":
        raised = _for_attention_output(mix, model)
    elif place.role == "ffn_down":
        raised = _for_down(mix, place.layer, model.layers, calibrated)
    else:
        raised = None
    return main if raised is None else raised


def _for_values(mix: str, layer: int, model: Architecture) -> Type:
    if model.experts == 8:
        return Type.Q8_0
    # Values that many heads share are few, so more bits for them cost little.
    is_shared = model.heads // model.key_heads >= 4
    kind = _MAIN_TYPES[mix]
    match mix:
        case "q2_k" | "q2_k_s" if is_shared:
            kind = Type.Q4_K
        case "q2_k":
            kind = Type.Q3_K
        case "q3_k_m":
            kind = Type.Q5_K if layer < 2 else Type.Q4_K
        case "q3_k_l":
            kind = Type.Q5_K
        case "q4_k_s" if layer < 4:
            kind = Type.Q5_K
        case "iq4_nl" | "iq4_xs" if is_shared:
            kind = Type.Q5_K
        case "q4_k_m" | "q5_k_m" if _is_favoured(layer, model.layers):
            kind = Type.Q6_K
    is_grouped_llama = model.name == "llama" and model.heads != model.key_heads
    is_70b = model.layers == 80 and (is_grouped_llama or model.name == "qwen2")
    return Type.Q5_K if is_70b and kind in (Type.Q3_K, Type.Q4_K) else kind


def _for_attention_output(mix: str, model: Architecture) -> Type | None:
    if model.experts == 8:
        raised = "q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "iq4_nl", "iq4_xs"
        return Type.Q5_K if mix in raised else None
    return {"q2_k": Type.Q3_K, "q3_k_m": Type.Q4_K, "q3_k_l": Type.Q5_K}.get(mix)


def _for_down(mix: str, layer: int, layers: int, calibrated: bool) -> Type | None:
    is_early = layer < layers // 8
    match mix:
        case "q2_k":
            return Type.Q3_K
        case "q2_k_s" if is_early:
            return Type.Q4_K
        case "q3_k_m":
            return Type.Q5_K if layer < layers // 16 else Type.Q4_K
        case "q3_k_l":
            return Type.Q5_K
        case "q4_k_s" if is_early:
            return Type.Q5_K
        case "q4_k_m" | "q5_k_m" if _is_favoured(layer, layers):
            return Type.Q6_K
        case "iq4_nl" | "iq4_xs" if is_early and not calibrated:
            return Type.Q5_K
        case "q4_0" | "q5_0" if is_early and calibrated:
            return Type.Q4_1 if mix == "q4_0" else Type.Q5_1
    return None


def _is_favoured(layer: int, layers: int) -> bool:
    """The first and the last eighth of the layers, and every third one between them."""
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def _fitting(kind: Type, width: int) -> Type:
    choices = kind, _FALLBACKS.get(kind, kind), Type.F16
    return next(choice for choice in choices if divides(choice, width))


def _about_fallbacks(
    mix: str,
    wanted: Mapping[str, Type],
    types: Mapping[str, Type],
    shapes: Mapping[str, Sequence[int]],
) -> list[str]:
    changed = [tensor for tensor in types if types[tensor] != wanted[tensor]]
    if not changed:
        return []
    widths = " and ".join(map(str, sorted({shapes[tensor][-1] for tensor in changed})))
    counts = Counter(f"{wanted[tensor].name} to {types[tensor].name}" for tensor in changed)
    changes = ", ".join(f"{count} from {change}" for change, count in counts.most_common())
    return [
        f"Rows of {widths} weights are not whole blocks of {mix}'s types, so {len(changed)} of "
        f"{len(types)} tensors fall back, as in llama-quantize: {changes}."
    ]
