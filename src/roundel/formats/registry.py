"""The formats that have a name of their own, and are not spelled from their fields."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from roundel.formats.base import Format

FORMATS: dict[str, "Format"] = {}
"""What each name is read as."""
NAMES: dict["Format", str] = {}
"""What each format is written as. Of several names for one format, this has the first."""


def add(name: str, format: "Format") -> None:
    FORMATS[name] = format
    NAMES.setdefault(format, name)
