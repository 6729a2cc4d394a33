"""What a run needs of memory and of the disk, and whether this machine has that."""

import shutil
from pathlib import Path


def size_in_words(count: float) -> str:
    """A number of bytes, to about two digits.

    >>> size_in_words(3.21 * 2**30), size_in_words(2e8), size_in_words(10)
    ('3.2 GiB', '191 MiB', '1 MiB')
    """
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{max(count / 2**20, 1):.0f} MiB"


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def require_disk(folder: Path, needed: int) -> None:
    """Refuse a run whose `folder` could not grow to `needed` bytes. What it holds counts."""
    room = shutil.disk_usage(folder).free + bytes_in(folder)
    if needed > room:
        raise ValueError(
            f"The run needs about {size_in_words(needed)} on the disk of {folder.parent}, which "
            f"has room for {size_in_words(room)}. Make room, or choose another --out."
        )
