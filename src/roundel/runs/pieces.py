"""The pieces of work that an unfinished run keeps, each checked against its checksum."""

import hashlib
import re
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from typing import Any

from roundel.arrays.files import load, save

_SUFFIX = ".safetensors"
_PIECE = re.compile(
    r"((text|written)/text-\d+|tuning/((probe|sensitivity|block)-\d+|scales|ends|costs))\.safetensors"
)

Checksums = dict[str, str]
"""The SHA-256 of each piece's file, by its path in the run's folder."""


def is_piece(name: str) -> bool:
    """Whether a path in a run's folder is one that a run writes its work to."""
    return _PIECE.fullmatch(name) is not None


def checksum(path: Path) -> str | None:
    """None if there is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sound(folder: Path, checksums: Checksums) -> Checksums:
    """The checksums of the pieces that are as they were written."""
    return {name: known for name, known in checksums.items() if checksum(folder / name) == known}


def adopted(folder: Path, names: list[str]) -> Checksums:
    """Checksums for pieces that were stored with none. One that does not load gets none."""
    checksums = {}
    for name in names:
        try:
            load(folder / name)
        except ValueError:
            continue
        checksums[name] = str(checksum(folder / name))
    return checksums


class Store(MutableMapping[str, dict[str, Any]]):
    """One stage's dicts of arrays, each in a file. A piece exists once its checksum is recorded.

    Args:
      folder: the run's folder.
      stage: the subfolder.
      checksums: those of all stages. They are changed in place.
      record: puts the checksums on the disk.
    """

    def __init__(
        self, folder: Path, stage: str, checksums: Checksums, record: Callable[[], None]
    ) -> None:
        self.folder, self.stage, self.checksums, self.record = folder, stage, checksums, record

    def __getitem__(self, key: str) -> dict[str, Any]:
        if key not in self:
            raise KeyError(key)
        path = self.folder / self._name(key)
        if checksum(path) != self.checksums[self._name(key)]:
            raise ValueError(
                f"{path} was changed or removed during the run. Repeat the command, which does "
                "that piece again."
            )
        return load(path)

    def __setitem__(self, key: str, value: dict[str, Any]) -> None:
        name = self._name(key)
        assert is_piece(name), f"{name} would never be cleared away"
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        save(path, value)
        self.checksums[name] = str(checksum(path))
        self.record()

    def __delitem__(self, key: str) -> None:
        del self.checksums[self._name(key)]
        self.record()
        (self.folder / self._name(key)).unlink(missing_ok=True)

    def __contains__(self, key: object) -> bool:
        return self._name(str(key)) in self.checksums

    def __iter__(self) -> Iterator[str]:
        paths = map(Path, sorted(self.checksums))
        return (path.stem for path in paths if path.parent.name == self.stage)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _name(self, key: str) -> str:
        return f"{self.stage}/{key}{_SUFFIX}"
