"""Text from the bytes of a file, in whichever encoding it was saved."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import charset_normalizer

SAMPLE_BYTES = 2**22
_CANDIDATES = [
    *("utf_16", "utf_16_le", "utf_16_be", "utf_32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1255", "cp1256", "koi8_r"),
    *("gb18030", "big5", "cp932", "euc_jp", "cp949"),
]
_CUT_LETTER = ("unexpected end of data", "incomplete multibyte sequence", "truncated data")
_WAY_OUT = "Save it as UTF-8 text, or name a text's encoding with --encoding."


class Text(NamedTuple):
    """An open text file with plain line ends, and a look at its start."""

    file: io.TextIOWrapper
    start: str


@contextlib.contextmanager
def open_text(binary: Any, name: str, encoding: str | None = None) -> Iterator[Text]:
    """A stream of bytes as text. A byte that does not fit the encoding is an error."""
    with io.BufferedReader(binary, SAMPLE_BYTES) as buffered:
        sample = buffered.peek()
        encoding = encoding or detect_encoding(sample)
        try:
            file = io.TextIOWrapper(buffered, encoding or "utf-8", "roundel.cut")
        except LookupError:
            raise ValueError(
                f"There is no encoding {encoding!r}. Names look like utf-8, cp1251 or gbk."
            ) from None
        start = sample.decode(file.encoding, "replace").removeprefix("\ufeff")
        if encoding is None or "\0" in start:
            raise ValueError(
                f"{name} is not text: it is packed, has zero bytes, or is in an unknown encoding. "
                + _WAY_OUT
            )
        try:
            yield Text(file, start)
        except UnicodeError as error:
            raise ValueError(f"{name} is not all {encoding} text: {error}. {_WAY_OUT}") from None


def decode_text(data: bytes) -> str:
    """A small file's text, without a byte-order mark."""
    with open_text(io.BytesIO(data), "The file") as text:
        return text.file.read().removeprefix("\ufeff")


def detect_encoding(sample: bytes) -> str | None:
    """The encoding of a file that starts with `sample`, or None if it looks like no text."""
    # charset-normalizer takes UTF-8 with one cut letter, and some that is whole, for a code page.
    text = sample.decode("utf-8", "replace")
    accented = len(text) - len(text.encode("ascii", "ignore"))
    if "\0" not in text and 3 * text.count("\ufffd") <= 2 * accented:
        return "utf-8"
    # It needs whole letters, and in each candidate an aligned byte below "0" ends one.
    ends = (end for end in range(len(sample) // 4 * 4, 4096, -4) if sample[end - 1] < ord("0"))
    matches = charset_normalizer.from_bytes(
        sample[: next(ends, None)], steps=20, threshold=0.4, cp_isolation=_CANDIDATES
    )
    # It scores the Latin code pages alike, so the commonest wins wherever it is plausible.
    if any("cp1252" in match.could_be_from_charset for match in matches):
        return "cp1252"
    best = matches.best()
    return None if best is None else codecs.lookup(best.encoding).name


def _drop_cut_letter(error: Any) -> tuple[str, int]:
    """A file may end inside a letter, as after `head -c`. Nothing else is passed over."""
    if error.reason not in _CUT_LETTER:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise UnicodeError(f"it has {repr(near)[1:]}")
    return "", error.end


codecs.register_error("roundel.cut", _drop_cut_letter)
