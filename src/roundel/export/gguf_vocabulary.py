"""A model's tokenizer as GGUF metadata, from which llama.cpp builds its own."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import gguf
from gguf import TokenType

from roundel.export.layers import WARNING, Origin


def _llama3_pattern(numbers: str) -> str:
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + numbers
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# llama.cpp knows ways to split text by name only. Each is given here by its steps, and by whether
# a word that is in the vocabulary skips the merges.
_SPLITTERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_llama3_pattern(r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_llama3_pattern(r"\p{N}"),), False): "qwen2",
}
_SPACE = "\u2581"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def add_vocabulary(
    writer: gguf.GGUFWriter, tokenizer: Any, config: Mapping[str, Any], origin: Origin
) -> list[str]:
    """Describe the tokenizer, or raise if llama.cpp has none that works the same way.

    Returns a warning if there are more stop tokens than GGUF has keys for.
    """
    description = _description(tokenizer, origin)
    model, size = description["model"], config["vocab_size"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        _refuse(f"it is {model['type']}, and neither byte-level BPE nor SentencePiece's BPE")
    if max(model["vocab"].values()) >= size:
        _refuse(f"it has more tokens than the model's {size}")

    # Embeddings are often padded beyond the tokenizer, and llama.cpp needs a token for each row.
    entries = {index: (f"[PAD{index}]", TokenType.UNUSED) for index in range(size)}
    for token, index in model["vocab"].items():
        is_byte = model["byte_fallback"] and _BYTE.fullmatch(token)
        entries[index] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in description["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        # Gemma lists runs of spaces as added tokens too. llama.cpp would print their marks.
        is_piece = _SPACE in added["content"] and added["content"] in model["vocab"]
        if added["special"] or not is_piece:
            entries[added["id"]] = added["content"], kind
    tokens, kinds = zip(*(entries[index] for index in range(size)), strict=True)
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in kinds])

    steps = _steps(description["normalizer"]) + _steps(description["pre_tokenizer"])
    if any(step["type"] == "ByteLevel" for step in steps):
        _add_byte_level(writer, model, steps)
    else:
        _add_sentencepiece(writer, model, steps, dict(zip(tokens, kinds, strict=True)))
    template = tokenizer.chat_template
    if isinstance(template, Mapping):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)
    if unmarked := _add_special_tokens(writer, tokenizer, config, origin.generation):
        names = ", ".join(f"{tokens[index]} ({index})" for index in unmarked)
        return [
            f"{WARNING}GGUF holds three stop tokens, so llama.cpp may not stop at {names}. "
            "Give it the rest as stop strings."
        ]
    return []


def _description(tokenizer: Any, origin: Origin) -> dict[str, Any]:
    """The tokenizer's steps and tokens, in the present layout of a `tokenizer.json`.

    Transformers rebuilds the steps from the tokenizer's class, and may so lose some that the
    model was trained with. The file's come first, then; transformers only adds tokens.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        _refuse("it has no tokenizer.json")
    backend = tokenizer.backend_tokenizer
    rebuilt = json.loads(backend.to_str())
    if origin.tokenizer_file is None:
        return rebuilt
    saved = json.loads(type(backend).from_file(str(origin.tokenizer_file)).to_str())
    return saved | {"added_tokens": saved["added_tokens"] + rebuilt["added_tokens"]}


def _steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    parts = step["normalizers" if "normalizers" in step else "pretokenizers"]
    return [each for part in parts for each in _steps(part)]


def _add_byte_level(
    writer: gguf.GGUFWriter, model: dict[str, Any], steps: list[dict[str, Any]]
) -> None:
    splits = []
    for step in steps:
        match step:
            case {"type": "NFC"}:  # Nearly all text is in this form already.
                pass
            case {"type": "ByteLevel", "add_prefix_space": False}:
                splits += ["words"] if step["use_regex"] else []
            case {"type": "Digits", "individual_digits": True}:
                splits.append("digits")
            case {"type": "Split", "behavior": "Isolated", "invert": False}:
                splits.append(step["pattern"].get("Regex"))
            case _:
                _refuse(f"it has the step {step}")
    name = _SPLITTERS.get((tuple(splits), model["ignore_merges"]))
    if name is None:
        _refuse(f"it splits text by {splits}, unlike GPT-2, SmolLM, Llama 3 and Qwen")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])


def _add_sentencepiece(
    writer: gguf.GGUFWriter,
    model: dict[str, Any],
    steps: list[dict[str, Any]],
    kinds: dict[str, TokenType],
) -> None:
    marks_spaces = adds_space = False
    for step in steps:
        match step:
            case {"type": "Metaspace", "replacement": "\u2581", "split": False}:
                marks_spaces, adds_space = True, adds_space or step["prepend_scheme"] != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                marks_spaces = True
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
                pass  # Gemma's, which finds no space left to split at.
            case {"type": "Prepend", "prepend": "\u2581"}:
                adds_space = True
            case _:
                _refuse(f"it has the step {step}")
    has_bytes = all(f"<0x{byte:02X}>" in kinds for byte in range(256))
    if not (marks_spaces and model["byte_fallback"] and has_bytes):
        _refuse(f"it is not byte-level, and lacks SentencePiece's {_SPACE} or its byte tokens")

    # llama.cpp has no list of merges here. It joins any two pieces that make a token, best first.
    merges = {tuple(pair) for pair in model["merges"]}
    pieces = {token for token, kind in kinds.items() if kind == TokenType.NORMAL}
    for piece in sorted(pieces):
        for pair in ((piece[:cut], piece[cut:]) for cut in range(1, len(piece))):
            if pair not in merges and pieces.issuperset(pair):
                _refuse(f"it does not merge {pair}, as SentencePiece would")
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(model["merges"]):
        ranks.setdefault("".join(pair), rank)
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in kinds])
    writer.add_add_space_prefix(adds_space)


def _add_special_tokens(
    writer: gguf.GGUFWriter,
    tokenizer: Any,
    config: Mapping[str, Any],
    generation: Mapping[str, Any],
) -> list[int]:
    """Returns the stop tokens that are left without a key."""

    def known(*ids: Any) -> list[int]:
        flat = [each for entry in ids for each in (entry if isinstance(entry, list) else [entry])]
        valid = (
            each for each in flat if isinstance(each, int) and 0 <= each < config["vocab_size"]
        )
        return list(dict.fromkeys(valid))

    def named(key: str) -> list[int]:
        return known(getattr(tokenizer, key), generation.get(key), config.get(key))

    ends = named("eos_token_id")
    # Left unset, the start would be a fixed id of llama.cpp's choosing.
    starts = known(named("bos_token_id"), ends)
    ids = {
        writer.add_bos_token_id: starts,
        writer.add_eos_token_id: ends,
        writer.add_eot_token_id: ends[1:],
        writer.add_eom_token_id: ends[2:],
        writer.add_unk_token_id: known(tokenizer.unk_token_id),
        writer.add_pad_token_id: named("pad_token_id"),
    }
    for add, choices in ids.items():
        if choices:
            add(choices[0])

    bare, framed = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    has_start, has_end = framed[:1] != bare[:1], framed[-1:] != bare[-1:]
    if framed != starts[:has_start] + bare + ends[:has_end]:
        _refuse("it frames a text with other tokens than its start and its end")
    writer.add_add_bos_token(has_start)
    writer.add_add_eos_token(has_end)
    return ends[3:]


def _refuse(why: str) -> NoReturn:
    raise ValueError(
        f"The GGUF export cannot describe this model's tokenizer to llama.cpp: {why}. "
        "Choose the compressed-tensors export."
    )
