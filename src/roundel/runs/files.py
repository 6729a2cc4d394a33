"""Telling roundel's files from others in an output folder. A name alone proves nothing."""

import os
from collections.abc import Callable
from pathlib import Path


def is_own(path: Path, has_own_content: Callable[[Path], bool]) -> bool:
    return path.is_file() and not path.is_symlink() and has_own_content(path)


def require_own(path: Path, has_own_content: Callable[[Path], bool]) -> None:
    """Refuse to replace anything at `path` that roundel did not write."""
    if os.path.lexists(path) and not is_own(path, has_own_content):
        raise ValueError(
            f"{path} is in the way: roundel did not write it, or it is damaged beyond "
            "recognition. Move it, or choose another --out."
        )


def files_in(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if not p.is_dir())


def unlisted(folder: Path, names: list[str]) -> list[str]:
    """The files, folders and links in `folder` that are not `names` or on the way to one."""
    listed = {place for name in map(Path, names) for place in (name, *name.parents)}
    found = sorted(path.relative_to(folder) for path in folder.rglob("*"))
    return [p.as_posix() for p in found if p not in listed or (folder / p).is_symlink()]
