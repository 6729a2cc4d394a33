"""Text from the bytes of a file, in whichever encoding it was saved."""

import codecs
import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

HEAD_BYTES, _SAMPLE_BYTES = 2**22, 2**14
# Given Shift JIS or a second Latin code page, it takes some Windows-1252 for those.
_CANDIDATES = [
    *("utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "big5"),
    *("cp1251", "cp1252", "cp1253", "cp1255", "cp1256", "koi8_r", "euc_jp", "cp949"),
]
_CUT_LETTER = ("unexpected end of data", "incomplete multibyte sequence", "truncated data")
_WAY_OUT = "Save it as UTF-8 text, or name a text's encoding with --encoding."


@contextlib.contextmanager
def open_text(
    binary: Any, name: str, encoding: str | None = None
) -> Iterator[tuple[io.TextIOWrapper, str]]:
    """A stream of bytes as text, and a look at its start. A byte that does not fit is an error."""
    with io.BufferedReader(binary, HEAD_BYTES) as buffered:
        encoding = encoding or detect_encoding(buffered.peek(), name)
        try:
            file = io.TextIOWrapper(buffered, encoding, "roundel.cut")
        except LookupError:
            raise ValueError(f"There is no encoding {encoding!r}. Try utf-8 or cp1251.") from None
        start = buffered.peek().decode(encoding, "replace").removeprefix("\ufeff")
        if "\0" in start:
            raise ValueError(f"{name} is not text: it has zero bytes. {_WAY_OUT}")
        try:
            yield file, start
        except UnicodeError as error:
            raise ValueError(f"{name} is not all {encoding} text: {error}. {_WAY_OUT}") from None


def decode_text(data: bytes) -> str:
    """A small file's text, without a byte-order mark."""
    with open_text(io.BytesIO(data), "The file") as (file, _):
        return file.read().removeprefix("\ufeff")


def read_json(path: Path) -> dict[str, Any]:
    """The object that a JSON file holds."""
    try:
        content = json.loads(decode_text(path.read_bytes()))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold keys with their values.")
    return content


def detect_encoding(head: bytes, name: str) -> str:
    """The encoding of a file that starts with `head`."""
    sample = _sample(head)
    # The detector would take UTF-8 that is dense in symbols for something else.
    if b"\0" not in sample and sample.decode(errors="ignore").encode() == sample:
        return "utf-8"
    matches = charset_normalizer.from_bytes(
        sample, 32, threshold=0.4, cp_isolation=_CANDIDATES, preemptive_behaviour=False
    )
    if (best := matches.best()) is None:
        raise ValueError(f"{name} is not text in an encoding that is detected. {_WAY_OUT}")
    # Left to choose, it takes GBK for "don’t", and Windows-1251 for "café était".
    is_western = any("cp1252" in match.could_be_from_charset for match in matches)
    return "cp1252" if is_western else codecs.lookup(best.encoding).name


def _sample(head: bytes) -> bytes:
    """Whole words from around the first byte that is not ASCII, since ASCII tells nothing."""
    if not (first := re.search(rb"[\0\x80-\xff]", head)):
        return b""
    rest = head[max(0, first.start() // 4 * 4 - 1024) :]
    # In each candidate, a byte below "0" that ends a group of four also ends a letter.
    ends = itertools.chain(range(_SAMPLE_BYTES, len(rest), 4), range(len(rest) // 4 * 4, 0, -4))
    words = next((rest[:end] for end in ends if rest[end - 1] < ord("0")), b"")
    return rest if words.isascii() else words


def _drop_cut_letter(error: Any) -> tuple[str, int]:
    """A file may end inside a letter, as after `head -c`. Nothing else is passed over."""
    if error.reason not in _CUT_LETTER:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise UnicodeError(f"it has {repr(near)[1:]}")
    return "", error.end


codecs.register_error("roundel.cut", _drop_cut_letter)
