"""Names as people type them, and hints at what to type."""

import difflib
from collections.abc import Iterable
from typing import Any


def plain_name(name: Any) -> str:
    """A name in lower case, with underscores for hyphens."""
    return str(name).strip().lower().replace("-", "_")


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the nearest choice, or nothing if none is near.

    >>> did_you_mean("adma", ["adam", "sgd"]), did_you_mean("lion", ["adam", "sgd"])
    (" Did you mean 'adam'?", '')
    """
    close = difflib.get_close_matches(name, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {close[0]!r}?" if close else ""


def first_words(text: str) -> str:
    """The start of a text on one line and in quotes, for its owner to recognise."""
    words = " ".join(text[:1000].split())
    return repr(words[:60] + "..." * (len(words) > 60))


def extra_hint(need: str, extra: str) -> str:
    """One line for a missing package. Roundel may have come from a folder, a wheel or a URL."""
    return f'{need}: install roundel again with its extra, as in pip install ".[{extra}]".'
