"""The limit on how deeply lists and tables may nest in a user's file."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

MOST_LEVELS = 64


@contextlib.contextmanager
def limited_nesting(name: str) -> Iterator[None]:
    """Parsers recurse, so they and `check_nesting` meet deep input with a RecursionError."""
    try:
        yield
    except RecursionError:
        raise ValueError(
            f"{name} nests lists and tables more than {MOST_LEVELS} deep. Flatten it."
        ) from None


def check_nesting(value: Any, most_values: float = math.inf) -> None:
    """Walk a parsed value level by level. One that YAML's aliases repeat counts each time."""
    level, count = [value], 0
    for _ in range(MOST_LEVELS + 1):
        holders = [each for each in level if isinstance(each, dict | list | tuple)]
        if not holders:
            return
        count += sum(map(len, holders))
        if count > most_values:
            raise ValueError(f"There are more than {most_values:,} values. Remove some.")
        level = [x for each in holders for x in (each.values() if isinstance(each, dict) else each)]
    raise RecursionError
