"""Windows of tokens, from whatever holds a user's text."""

import itertools
import os
import unicodedata
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jinja2
import numpy as np

from roundel.llm.calibration_rows import Chat, Sample, Tally, samples_of
from roundel.llm.calibration_sources import Prose, opened
from roundel.nesting import limited_nesting
from roundel.spelling import first_words

MOST_TOKENS = 2**26
# Cutting a text changes only the tokens next to the cut, so those this far before it are final.
_MARGIN = 1024
_CHARACTERS_A_TOKEN = 6
# Some chat templates write today's date, and a run could then not be resumed tomorrow.
_FIXED_DATE = "{% macro strftime_now(_) %}01 Jan 2025{% endmacro %}"


class _Read(NamedTuple):
    tokens: np.ndarray
    is_text: bool
    samples: int
    start: str
    """The first sample, as its owner would recognise it."""


def read_windows(
    source: Any,
    tokenizer: Any,
    count: int | None,
    length: int,
    *,
    at_least: int | None = None,
    column: str | None = None,
    vocabulary: int | None = None,
    encoding: str | None = None,
    notify: Callable[[str], None] | None = None,
) -> np.ndarray:
    """The first windows of a source's tokens, as int32 [windows, length].

    Plain text is one sequence, and samples are packed end to end. If the tokenizer starts each
    text with a token, that takes the first place in each window of text.

    Args:
      source: a file, a data set's folder, a hub data set as "owner/name[:config][:split]", an
        array of token ids, or an iterable of texts, chats, lists of ids, or rows that hold them.
      tokenizer: a transformers tokenizer. Token ids need none.
      count: the most windows to read, or None for all.
      length: the tokens in a window.
      at_least: fewer windows than this are an error. By default `count`, or 1.
      column: the column to read, or several with commas between them.
      vocabulary: the number of ids that the model takes. By default, the tokenizer's size.
      encoding: that of a text file. By default it is detected.
      notify: is told what was read. Without it, leaving most of the text out gives a warning.

    >>> read_windows([[5, 6, 7], [8, 9]], None, None, 2).tolist()
    [[5, 6], [7, 8]]
    """
    at_least = (count or 1) if at_least is None else at_least
    if length < 1 or (count is not None and count < max(1, at_least)):
        raise ValueError(
            f"Cannot read from {at_least} to {count} windows of {length} tokens. "
            "Ask for at least one window of at least one token."
        )
    check_size(count or 1, length)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The calibration data"
    wanted = None if count is None else count * length
    tally = Tally()
    with limited_nesting(name), opened(source, name, column, encoding) as (content, used):
        if encoding is not None and used is None:
            raise ValueError(f"{name} is no text file, so it has no encoding. Leave that out.")
        if not isinstance(content, Prose):
            read = _packed(samples_of(content, column, name, tally), tokenizer, wanted, name)
        elif column is None:
            read = _continuous(content, _needed(tokenizer, name), wanted, name)
        else:
            raise ValueError(f"{name} is plain text, with no column {column!r}. Leave it out.")

    tokens, account = read.tokens, _account(name, used, read, tally)
    found = len(tokens[:wanted]) // length
    if found < at_least:
        raise ValueError(
            f"{name} has {len(tokens)} tokens, which make {found} windows of {length}, and "
            f"{at_least} are needed. Give more text, or ask for fewer or shorter windows. {account}"
        )
    if notify is not None:
        notify(account)
    elif tally.left_out.total() > tally.read.total():
        warnings.warn(account, stacklevel=2)
    tokens = tokens[: found * length]
    size = vocabulary or (len(tokenizer) if hasattr(tokenizer, "__len__") else 2**31 - 1)
    if (outside := tokens[(tokens < 0) | (tokens >= size)]).size:
        raise ValueError(
            f"{name} has the token id {outside[0]}, but the model's are from 0 to {size - 1}. "
            "Give text, or ids from the model's own tokenizer."
        )
    windows = tokens.astype(np.int32).reshape(found, length)
    if read.is_text and length > 1 and adds_start_token(tokenizer):
        windows[:, 0] = tokenizer.bos_token_id
    return windows


def adds_start_token(tokenizer: Any) -> bool:
    """If so, the model has seen no text without that token, and its attention rests on it."""
    start = getattr(tokenizer, "bos_token_id", None)
    return start is not None and _encode(tokenizer, "a", framed=True)[:1] == [start]


def check_size(count: int, length: int) -> None:
    """Refuse more calibration data than one run can hold."""
    if count * length > MOST_TOKENS:
        raise ValueError(
            f"{count:,} windows of {length:,} tokens are over the limit of {MOST_TOKENS:,} tokens. "
            "Ask for fewer or shorter windows."
        )


def _account(name: str, encoding: str | None, read: _Read, tally: Tally) -> str:
    """What was read, so that the user can see if it is the wrong column or is garbled."""
    account = f"Read {read.samples} sample{'s' * (read.samples != 1)} of {name}"
    if encoding:
        account += f" as {encoding}"
    if tally.read:
        account += f", from the column{'s' * (len(tally.read) > 1)} {', '.join(tally.read)}"
    account += f", starting {first_words(read.start)}." if read.start else "."
    if tally.left_out:
        account += f" The text in {', '.join(tally.left_out)} is left out: --column chooses."
    return account


def _continuous(prose: Prose, tokenizer: Any, wanted: int | None, name: str) -> _Read:
    if wanted is None:
        _check_whole(len(prose.start(MOST_TOKENS + 1)), name)
    tokens = _first_tokens(prose.start, tokenizer, wanted, framed=False)
    return _Read(np.array(tokens, np.int64), True, 1, prose.text)


def _packed(samples: Iterable[Sample], tokenizer: Any, wanted: int | None, name: str) -> _Read:
    if wanted is None:  # Measured before any is tokenized, so that a refusal comes quickly.
        samples, measured = itertools.tee(samples)
        for size in itertools.accumulate(len(_plain(sample)) for sample in measured):
            _check_whole(size, name)
    pieces, total, is_text, start = [np.zeros(0, np.int64)], 0, False, ""
    for sample in samples:
        is_ids = isinstance(sample, np.ndarray)
        is_text |= not is_ids
        start = start or (f"ids {sample[:8]}" if is_ids else _plain(sample))
        pieces.append(np.asarray(_tokens_of(sample, tokenizer, wanted, name)[:wanted], np.int64))
        total += len(pieces[-1])
        if wanted is not None and total >= wanted:
            break
    return _Read(np.concatenate(pieces), is_text, len(pieces) - 1, start)


def _check_whole(size: int, name: str) -> None:
    if size > MOST_TOKENS:
        raise ValueError(
            f"{name} has over {MOST_TOKENS:,} characters or ids, too many to read whole. "
            "Ask for a number of windows, with --windows."
        )


def _plain(sample: Sample) -> Any:
    """A chat's contents as one text. Other samples stay as they are."""
    if isinstance(sample, Chat):
        return "\n\n".join(message["content"] for message in sample.messages)
    return sample


def _tokens_of(sample: Sample, tokenizer: Any, wanted: int | None, name: str) -> Any:
    """A sample's tokens. Of a long one, only the first `wanted` are right."""
    if isinstance(sample, np.ndarray):
        return _without_padding(sample, tokenizer)
    tokenizer = _needed(tokenizer, name)
    if isinstance(sample, Chat) and getattr(tokenizer, "chat_template", None):
        rendered = _rendered(sample, tokenizer, name)
        return _first_tokens(lambda size: rendered[:size], tokenizer, wanted, framed=False)
    text, end = _plain(sample), getattr(tokenizer, "eos_token_id", None)
    tokens = _first_tokens(lambda size: text[:size], tokenizer, wanted, framed=True)
    return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]


def _first_tokens(
    start: Callable[[int], str], tokenizer: Any, wanted: int | None, framed: bool
) -> list[int]:
    """What tokenizing a whole text would begin with. `start` gives its first characters."""
    enough = (MOST_TOKENS if wanted is None else wanted) + _MARGIN
    size = enough * _CHARACTERS_A_TOKEN
    while True:
        text = start(size)
        tokens = _encode(tokenizer, text, framed)
        if len(text) < size or len(tokens) >= enough:
            return tokens
        size *= 2


def _rendered(chat: Chat, tokenizer: Any, name: str) -> str:
    try:
        options = {"tokenize": False, "chat_template": _FIXED_DATE + tokenizer.get_chat_template()}
        return str(tokenizer.apply_chat_template(chat.messages, **options))
    except jinja2.TemplateError as error:
        roles = ", ".join(message["role"] for message in chat.messages)
        raise ValueError(
            f"{name} has a chat ({roles}) that the model's chat template refuses: {error}. "
            "Mend or remove such chats."
        ) from None


def _without_padding(ids: np.ndarray, tokenizer: Any) -> np.ndarray:
    """Drop a run of the padding token from either end. A lone one may be real, so it stays."""
    pad, end = (getattr(tokenizer, f"{kind}_token_id", None) for kind in ("pad", "eos"))
    pad = end if pad is None else pad  # As people choose for a tokenizer that has none.
    if pad is None or len(ids) < 2 or not ((ids[:2] == pad).all() or (ids[-2:] == pad).all()):
        return ids
    real = np.flatnonzero(ids != pad)
    if not real.size:
        return ids[:0]
    start, stop = real[0], real[-1] + 1
    keeps_one = pad == end or stop == len(ids) - 1
    return ids[start if start > 1 else 0 : stop + keeps_one]


def _encode(tokenizer: Any, text: str, framed: bool) -> list[int]:
    # JSON can hold half of a surrogate pair, which tokenizers refuse.
    text = text.encode(errors="ignore").decode()
    # Some systems save an accent apart from its letter; models have learned them as one.
    text = unicodedata.normalize("NFC", text)
    return list(tokenizer(text, add_special_tokens=framed, verbose=False)["input_ids"])


def _needed(tokenizer: Any, name: str) -> Any:
    if tokenizer is None:
        raise ValueError(f"{name} holds text, but there is no tokenizer. Give token ids.")
    return tokenizer
