"""Whether stored work belongs to the run that was asked for."""

from collections.abc import Mapping
from pathlib import Path

WAY_OUT = "Pass --restart to discard the unfinished run, or choose another --out."


def require_same_run(folder: Path, before: Mapping[str, object], now: Mapping[str, object]) -> None:
    """Refuse to go on with work in `folder` that other settings made. Both are as JSON has them."""
    if changes := _changes(before, now):
        raise ValueError(
            f"{folder} holds an unfinished run that differs: {'; '.join(changes[:3])}. "
            f"Repeat its command to resume it. {WAY_OUT}"
        )


def _changes(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    changes = []
    for key in {**before, **now}:
        old, new = before.get(key), now.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            changes += _changes(old, new)
        elif old != new and key.endswith("sha256"):
            changes.append(f"the {key.removesuffix('_sha256')} is another")
        elif old != new:
            changes.append(f"{key} was {old}, and is now {new}")
    return changes
