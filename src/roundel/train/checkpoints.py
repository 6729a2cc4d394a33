"""The latest state of each arm, so that an interrupted comparison can go on."""

import dataclasses
import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

from flax import serialization

from roundel.arrays.files import write_whole

VERSION = 1
_SUFFIX = ".checkpoint"
_WAY_OUT = "Pass --restart to discard the checkpoints, or choose another --out."


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """One msgpack file an arm in `folder`, each marked with the `settings` that made it."""

    folder: Path
    settings: dict[str, Any]

    def save(self, arm: str, state: Any, history: dict[str, Any]) -> None:
        content = {
            "version": VERSION,
            "settings": json.dumps(self.settings),
            "history": json.dumps(history),
            "state": serialization.to_state_dict(state),
        }
        write_whole(self._path(arm), serialization.msgpack_serialize(content))

    def restore(self, arm: str, like: Any) -> tuple[Any, dict[str, Any]] | None:
        if not self._path(arm).exists():
            return None
        content = self._read(self._path(arm))
        return serialization.from_state_dict(like, content["state"]), json.loads(content["history"])

    def check(self) -> None:
        """Refuse, before any training, checkpoints that these settings cannot continue."""
        for path in self.folder.glob(f"*{_SUFFIX}"):
            self._read(path)

    def discard(self, arms: list[str] | None = None) -> None:
        """Remove these arms' checkpoints, or all."""
        for path in self.folder.glob(f"*{_SUFFIX}") if arms is None else map(self._path, arms):
            path.unlink(missing_ok=True)

    def _path(self, arm: str) -> Path:
        return self.folder / (quote(arm, safe="+") + _SUFFIX)

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            content = serialization.msgpack_restore(path.read_bytes())
            version, settings = content["version"], json.loads(content["settings"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error}). {_WAY_OUT}") from None
        if version != VERSION:
            raise ValueError(f"{path} has format version {version}. Upgrade roundel. {_WAY_OUT}")
        if changed := [name for name in self.settings if settings.get(name) != self.settings[name]]:
            raise ValueError(
                f"{self.folder} holds an unfinished run with another {' and '.join(changed)}. "
                f"Repeat its command to resume it. {_WAY_OUT}"
            )
        return dict(content)
