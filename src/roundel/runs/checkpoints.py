"""The latest state of each arm, so that an interrupted comparison can go on."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from flax import serialization
from jax.experimental.multihost_utils import process_allgather

from roundel.arrays.files import write_whole
from roundel.runs.files import is_own, require_own
from roundel.runs.processes import on_first
from roundel.runs.resuming import WAY_OUT, require_same_run

VERSION = 1
_SUFFIX = ".checkpoint"


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """One msgpack file an arm in `folder`, each marked with the `settings` that made it.

    A file holds whole arrays, so it fits any mesh. Every process calls `save` and `restore`, but
    only process 0 needs the folder.
    """

    folder: Path
    settings: dict[str, Any]

    def save(self, arm: str, state: Any, history: dict[str, Any]) -> None:
        content = {
            "version": VERSION,
            "settings": json.dumps(self.settings),
            "history": json.dumps(history),
            "state": serialization.to_state_dict(process_allgather(state, tiled=True)),
        }

        def write() -> None:
            self.require_free([arm])
            checked = content | {"sha256": _checksum(content)}
            write_whole(self._path(arm), serialization.msgpack_serialize(checked))

        on_first(write)

    def restore(
        self, arm: str, like: Any, source_sha256: str | None = None
    ) -> tuple[Any, dict[str, Any]] | None:
        path = self._path(arm)
        data = on_first(lambda: path.read_bytes() if path.exists() else None)
        if not data:
            return None
        content = self._parse(path, data)
        history = json.loads(content["history"])
        if history.get("source_sha256") != source_sha256:
            raise ValueError(f"The module of {arm} has changed since {path} was made. {WAY_OUT}")
        return serialization.from_state_dict(like, content["state"]), history

    def check(self) -> None:
        """Refuse, before any training, checkpoints that these settings cannot continue."""
        for path in self._written():
            self._parse(path, path.read_bytes())

    def require_free(self, arms: list[str]) -> None:
        """Refuse other programs' files where these arms' checkpoints go."""
        for arm in arms:
            require_own(self._path(arm), _is_checkpoint)

    def discard(self, arms: list[str] | None = None) -> None:
        """Remove these arms' checkpoints, or all."""
        for path in self._written():
            if arms is None or path in map(self._path, arms):
                path.unlink()

    def _written(self) -> list[Path]:
        return [path for path in self.folder.glob(f"*{_SUFFIX}") if is_own(path, _is_checkpoint)]

    def _path(self, arm: str) -> Path:
        return self.folder / (quote(arm, safe="+") + _SUFFIX)

    def _parse(self, path: Path, data: bytes) -> dict[str, Any]:
        try:
            content = serialization.msgpack_restore(data)
            version, settings = content["version"], json.loads(content["settings"])
            # The first release wrote the same four entries with no checksum.
            if version == VERSION and content.keys() != {"version", "settings", "history", "state"}:
                checksum = content.pop("sha256")
                if checksum != _checksum(content):
                    raise ValueError("its checksum is wrong")
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error}). {WAY_OUT}") from None
        if version != VERSION:
            raise ValueError(f"{path} has format version {version}. Upgrade roundel. {WAY_OUT}")
        before = {name: settings.get(name) for name in self.settings}
        require_same_run(self.folder, before, self.settings)
        return dict(content)


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(serialization.msgpack_serialize(content)).hexdigest()


def _is_checkpoint(path: Path) -> bool:
    """One opens with the history of the arm that it is named for, whatever is damaged after it."""
    with path.open("rb") as file:
        start = file.read(512)
    history = json.dumps({"name": unquote(path.stem), "state_bytes_per_weight": 0})
    return start[1:].startswith(b"\xa7history") and history.removesuffix("0}").encode() in start
