"""Text as bytes, split and cut in windows."""

import dataclasses
import hashlib
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from roundel.decoding import HEAD_BYTES, detect_encoding, open_text
from roundel.spelling import first_words

MOST_BYTES = 2**33
VALIDATION_SHARE = 10
"""One stretch of text in this many is held out."""
_STRETCH = 4096
_MOST_VALIDATION_WINDOWS = 512
_PIECE, _OVERLAP = 2**20, 256


def builtin_text() -> str:
    """The English of Python's own language reference."""
    from pydoc_data.topics import topics

    # Some topics repeat others' paragraphs, which would put validation text in the training set.
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(
    path: Path, encoding: str | None = None, notify: Callable[[str], None] = lambda note: None
) -> Iterator[str]:
    """A file's text in pieces, the same whatever its encoding and line ends."""
    try:
        binary = path.open("rb")
    except OSError as error:
        raise ValueError(
            f"Cannot read {path}: {error.strerror}. Give a text file, or none for built-in text."
        ) from None
    with binary:
        _check_size(os.fstat(binary.fileno()).st_size)
        if encoding is None and binary.seekable():
            # The first accent may come late, and ASCII tells nothing.
            heads = iter(lambda: binary.read(HEAD_BYTES), b"")
            telling = next((head for head in heads if b"\0" in head or not head.isascii()), b"")
            encoding = detect_encoding(telling + binary.read(HEAD_BYTES), str(path))
            binary.seek(0)
        with open_text(binary, str(path), encoding) as (file, _):
            pieces = _tidied(file, path)
            first = next(filter(None, (piece.lstrip("\n") for piece in pieces)), None)
            if first is None:
                raise ValueError(
                    f"{path} is empty. Give a file with text, or none for the built-in text."
                )
            yield first
            yield from pieces
            notify(f"Read {path} as {file.encoding}, starting {first_words(first)}.")


def _tidied(file: TextIO, path: Path) -> Iterator[str]:
    """In NFC, without byte-order marks, spaces at the ends of lines, or blank lines at the end."""

    def trimmed(text: str) -> str:
        return "\n".join(line.rstrip() for line in text.splitlines())

    rest = ""
    while more := file.read(_PIECE):
        if "\0" in more:
            raise ValueError(f"{path} is not text: it has zero bytes. Unpack or export it.")
        text = unicodedata.normalize("NFC", rest + more.replace("\ufeff", ""))
        # The end waits, since the next piece may have its accent, or end its line.
        ready = text[:-_OVERLAP].rstrip()
        rest = text[len(ready) :]
        yield trimmed(ready)
    yield trimmed(rest.rstrip("\x1a")).rstrip("\n")


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(
            f"The text is held in memory, and may have at most {MOST_BYTES >> 30} GiB. "
            "Give a part of it, as from head -c."
        )


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Training bytes and held-out windows. A window is one byte longer than the context."""

    train: np.ndarray
    validation: np.ndarray
    digest: str

    @classmethod
    def of(cls, text: str | Iterable[str], context: int) -> "Corpus":
        """Split a text, whole or in pieces, with one copy of it in memory."""
        stored = bytearray()
        for piece in [text] if isinstance(text, str) else text:
            stored += piece.encode()
            _check_size(len(stored))
        data, window = np.frombuffer(stored, np.uint8), context + 1
        if len(data) < VALIDATION_SHARE * window:
            raise ValueError(
                f"The text has {len(data)} bytes, too few to hold some out. "
                f"Give at least {VALIDATION_SHARE * window}."
            )
        # Stretches from all over the text, so that validation is of the same kind as training.
        stretch = window * (min(_STRETCH, len(data) // VALIDATION_SHARE) // window)
        digest, cycle = hashlib.sha256(stored).hexdigest(), VALIDATION_SHARE * stretch
        cycles = data[: len(data) // cycle * cycle].reshape(-1, cycle)
        windows = cycles[:, -stretch:].reshape(-1, window)
        validation = windows[:: -(-len(windows) // _MOST_VALIDATION_WINDOWS)].copy()
        # The training bytes move up, over the stretch that ends each cycle.
        size = 0
        for kept in *cycles[:, :-stretch], data[cycles.size :]:
            data[size : size + len(kept)] = kept
            size += len(kept)
        return cls(data[:size], validation, digest)

    def batch(self, seed: int, step: int, size: int) -> np.ndarray:
        """Random windows that depend on nothing but the arguments, so that a run can resume."""
        window = self.validation.shape[1]
        starts = np.random.default_rng([seed, step]).integers(
            len(self.train) - window + 1, size=size
        )
        return self.train[starts[:, None] + np.arange(window)]
