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
            f"{path} is in the way: roundel train did not write it, or it is damaged beyond "
            "recognition. Move it, or choose another --out."
        )
