"""Text as bytes, split and cut in windows."""

import dataclasses
import hashlib
import unicodedata
from pathlib import Path

import numpy as np

from roundel.decoding import decode_text

VALIDATION_SHARE = 10
"""One stretch of text in this many is held out."""
_STRETCH = 4096
_MOST_VALIDATION_WINDOWS = 512


def builtin_text() -> str:
    """The English of Python's own language reference."""
    from pydoc_data.topics import topics

    # Some topics repeat others' paragraphs, which would put validation text in the training set.
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(path: Path) -> str:
    """A file's text, the same whatever its encoding and line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(
            f"Cannot read {path}: {error.strerror}. Give a text file, or none for built-in text."
        ) from None
    try:
        text = decode_text(data)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(
            f"{path} is not plain text: it has zero bytes, or an unknown encoding. "
            "Unpack or export it, and save it as UTF-8."
        )
    lines = unicodedata.normalize("NFC", text.replace("\ufeff", "")).rstrip("\x1a").splitlines()
    text = "\n".join(line.rstrip() for line in lines).strip("\n")
    if not text:
        raise ValueError(f"{path} is empty. Give a file with text, or none for the built-in text.")
    return text


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Training bytes and held-out windows. A window is one byte longer than the context."""

    train: np.ndarray
    validation: np.ndarray
    digest: str

    @classmethod
    def of(cls, text: str, context: int) -> "Corpus":
        data, window = np.frombuffer(text.encode(), np.uint8), context + 1
        if len(data) < VALIDATION_SHARE * window:
            raise ValueError(
                f"The text has {len(data)} bytes, too few to hold some out. "
                f"Give at least {VALIDATION_SHARE * window}."
            )
        # Stretches from all over the text, so that validation is of the same kind as training.
        stretch = window * (min(_STRETCH, len(data) // VALIDATION_SHARE) // window)
        whole = len(data) // stretch * stretch
        index = np.arange(len(data))
        held = (index // stretch % VALIDATION_SHARE == VALIDATION_SHARE - 1) & (index < whole)
        windows = data[held].reshape(-1, window)
        every = -(-len(windows) // _MOST_VALIDATION_WINDOWS)
        return cls(data[~held], windows[::every], hashlib.sha256(data.tobytes()).hexdigest())

    def batch(self, seed: int, step: int, size: int) -> np.ndarray:
        """Random windows that depend on nothing but the arguments, so that a run can resume."""
        window = self.validation.shape[1]
        starts = np.random.default_rng([seed, step]).integers(
            len(self.train) - window + 1, size=size
        )
        return self.train[starts[:, None] + np.arange(window)]
