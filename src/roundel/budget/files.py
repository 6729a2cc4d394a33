"""Formats by weight, in a file."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from roundel.arrays.files import write_whole
from roundel.configs import Config
from roundel.formats.base import Format, name_of
from roundel.formats.names import as_format, require_name
from roundel.rules import matches

T = TypeVar("T")

SKIP = ("skip", "none")
"""The words for a weight that stays in float."""


@dataclasses.dataclass(frozen=True)
class _RulesFile(Config):
    rules: dict[str, str | None]


def load_rules(path: str | os.PathLike[str]) -> list[tuple[str, Format | None]]:
    """The rules in a JSON, TOML or YAML file, in their order.

    The file has a `version`, which is 1, and a table `rules`, from a pattern to a format or "skip".

    Args:
      path: such a file, as `Allocation.save` or `roundel quantize` with a budget writes it.
    """
    rules = []
    for pattern, name in _RulesFile.from_file(Path(path).expanduser()).rules.items():
        try:
            is_skipped = name is None or name.strip().lower() in SKIP
            rules.append((pattern, None if is_skipped else as_format(str(name))))
        except ValueError as error:
            raise ValueError(f"{path}, in the rule for {pattern!r}: {error}") from None
    if not rules:
        raise ValueError(f"{path} has no rules. Give each pattern a format, or skip.")
    return rules


def with_rules_file(
    rules: Sequence[tuple[str, T]], path: str | os.PathLike[str]
) -> list[tuple[str, T | Format | None]]:
    """`rules`, and then the file's, but for those whose weight `rules` have decided."""
    saved = load_rules(path)
    return [*rules, *(rule for rule in saved if not any(matches(p, rule[0]) for p, _ in rules))]


def save_rules(path: str | os.PathLike[str], rules: Mapping[str, Format | None]) -> None:
    """Write what `load_rules` reads."""
    file = Path(path).expanduser()
    if file.suffix.lower() != ".json":
        raise ValueError(f"Rules are saved as JSON, so {file.name} must end in .json.")
    for pattern, format in rules.items():
        if format is not None:
            require_name(format, pattern)
    names = {pattern: SKIP[0] if x is None else name_of(x) for pattern, x in rules.items()}
    write_whole(file, (json.dumps(_RulesFile(dict(names)).to_dict(), indent=1) + "\n").encode())
