"""The output folder, which is complete or absent, and the folder beside it that a run works in."""

import contextlib
import errno
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from roundel.arrays.files import write_whole
from roundel.decoding import read_json
from roundel.runs import pieces
from roundel.runs.files import files_in, unlisted
from roundel.runs.report import REPORT, Stopwatch, read_report
from roundel.runs.resuming import WAY_OUT, require_same_run

VERSION = 2
"""Version 1 had no checksums."""
_LOCK, _RUN = "roundel.lock", "roundel-run.json"
_STAGES = ("text", "written", "tuning")
_NEW, _OLD = "output/new", "output/old"
_PARTIAL = re.compile(r"\.([^/]+)\.\d+\.partial$")
"""How `write_whole` names a file until it is complete."""


class Workspace:
    """`OUT.unfinished`: what a run has done so far, and the output until all of it is there."""

    def __init__(self, out: str | os.PathLike[str], overwrite: bool) -> None:
        self.out, self.overwrite = Path(out).expanduser().resolve(), overwrite
        if self.out == Path.cwd().resolve() or os.path.ismount(self.out):
            raise ValueError(
                f"The output is moved into place whole, which {self.out} does not allow: it is the "
                f"current folder or a mount point. Name one in it, such as {self.out / 'model'}."
            )
        self.folder = self.out.with_name(f"{self.out.name}.unfinished")
        self.watch = Stopwatch()
        self._recipe: dict[str, Any] = {}
        self._checksums: pieces.Checksums = {}
        self.check_out()

    def check_out(self) -> None:
        """Refuse to replace anything but an earlier output, and that unless it was asked for."""
        if not self.out.exists() or (self.out.is_dir() and not any(self.out.iterdir())):
            return
        if (report := read_report(self.out)) is None:
            raise FileExistsError(
                f"{self.out} exists and is not an output of roundel quantize, so it is never "
                "overwritten. Choose another --out."
            )
        if not self.overwrite:
            raise FileExistsError(f"{self.out} exists. Pass --overwrite, or choose another --out.")
        if added := unlisted(self.out, [REPORT, *report.get("files", ())]):
            raise FileExistsError(
                f"Overwriting {self.out} would delete {added[0]}, which roundel did not write. "
                "Move it away, or choose another --out."
            )

    def check_inputs(self, *inputs: object) -> None:
        """Refuse an output that would take the place of any of these, where they are paths."""
        for given in inputs:
            if isinstance(given, str | os.PathLike) and os.path.exists(os.path.expanduser(given)):
                path = Path(given).expanduser().resolve()
                if path.is_relative_to(self.out) or path.is_relative_to(self.folder):
                    raise ValueError(
                        f"The output would replace the input {path}. Choose another --out."
                    )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out. A folder with nothing to resume from is removed afterwards."""
        self.folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in self.folder.iterdir()}
        if names and not names & {_LOCK, _RUN} and not self._pieces():
            raise FileExistsError(f"{self.folder} is in the way. Move it, or choose another --out.")
        lock = filelock.FileLock(self.folder / _LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FileExistsError(
                f"Another run is writing {self.out}. Wait for it, or choose another --out."
            ) from None
        try:
            yield
        except OSError as error:
            # NumPy's writer, which GGUF uses, gives no error number.
            is_full = error.errno is None and shutil.disk_usage(self.folder).free < 2**20
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) and not is_full:
                raise
            advice = f"The disk of {self.folder} is full. Make room: the same command resumes."
            raise OSError(error.errno or errno.ENOSPC, advice) from error
        finally:
            if finished := not self.can_resume:
                self._clear()
            lock.release()
            if finished:
                with contextlib.suppress(OSError):  # Another run may have come in.
                    (self.folder / _LOCK).unlink(missing_ok=True)
                    self.folder.rmdir()

    @property
    def can_resume(self) -> bool:
        return (self.folder / _RUN).exists() and bool(self._pieces())

    def stored(self, key: str) -> object:
        """An entry of the unfinished run's recipe, or None. `begin` reports a damaged run."""
        with contextlib.suppress(ValueError):
            return self._read_run()["recipe"].get(key) if self.can_resume else None
        return None

    def begin(
        self,
        recipe: dict[str, Any],
        restart: bool,
        note: Callable[[str], None],
        unstored: dict[str, dict[str, Any]] | None = None,
    ) -> bool:
        """Go on with the run that `recipe` describes. Returns whether any of its work is kept.

        `unstored` fills the gaps that an earlier release left in the recipe's tables.
        """
        self._recipe = json.loads(json.dumps(recipe))
        if restart or not self.can_resume:
            self._clear()
        else:
            self._resume(note, unstored or {})
        self._record()
        return bool(self._checksums)

    def store(self, stage: str) -> pieces.Store:
        return pieces.Store(self.folder, stage, self._checksums, self._record)

    @contextlib.contextmanager
    def publishing(self) -> Iterator[Path]:
        """An empty folder, which becomes the output once it is filled and on the disk."""
        new, old = self.folder / _NEW, self.folder / _OLD
        self._clear_output()
        new.mkdir(parents=True)
        try:
            yield new
            for name in files_in(new):
                with (new / name).open("rb+") as file:
                    os.fsync(file.fileno())
            self.check_out()
            if self.out.exists():
                self.out.rename(old)
            new.rename(self.out)
            (self.folder / _RUN).unlink()
        finally:
            if old.exists() and not self.out.exists():
                old.rename(self.out)
            self._clear_output()

    def _resume(self, note: Callable[[str], None], unstored: dict[str, dict[str, Any]]) -> None:
        run = self._read_run()
        before = run["recipe"]
        if run["version"] == 1:
            before["versions"] = self._recipe.get("versions")  # Its pieces serve this version too.
        before |= {key: table | before.get(key, {}) for key, table in unstored.items()}
        require_same_run(self.folder, before, self._recipe)
        note(f"Resuming from {self.folder.name}.")
        self.watch.add(run["seconds"])
        if run["version"] == 1:
            expected = self._pieces()
            self._checksums = pieces.adopted(self.folder, expected)
            note("An earlier roundel stored that work with no checksums. --restart does it anew.")
        else:
            expected = list(run["checksums"])
            self._checksums = pieces.sound(self.folder, run["checksums"])
        if lost := [name for name in expected if name not in self._checksums]:
            note(f"Damaged or missing, and so done again: {', '.join(lost)}.")

    def _read_run(self) -> dict[str, Any]:
        try:
            run = read_json(self.folder / _RUN)
        except ValueError as error:
            raise ValueError(f"The unfinished run is damaged: {error}. {WAY_OUT}") from None
        match run:
            case {"version": 1, "recipe": dict(), "seconds": dict()}:
                return run
            case {"version": 2, "recipe": dict(), "seconds": dict(), "checksums": dict()}:
                return run
        raise ValueError(
            f"{self.folder / _RUN} is damaged, or from a later version of roundel. {WAY_OUT}"
        )

    def _record(self) -> None:
        run = {
            "version": VERSION,
            "recipe": self._recipe,
            "seconds": self.watch.read(),
            "checksums": self._checksums,
        }
        write_whole(self.folder / _RUN, json.dumps(run, indent=1).encode())

    def _files(self) -> list[str]:
        places = [self.folder, *(self.folder / stage for stage in _STAGES)]
        paths = [path for place in places for path in place.glob("*") if path.is_file()]
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    def _pieces(self) -> list[str]:
        return list(filter(pieces.is_piece, self._files()))

    def _clear(self) -> None:
        """Remove what runs have written, and leave whatever else has been put there."""
        # Without this file, whatever an interruption here leaves is never resumed from.
        (self.folder / _RUN).unlink(missing_ok=True)
        for name in self._files():
            complete = _PARTIAL.sub(r"\1", name)
            if complete == _RUN or pieces.is_piece(complete):
                (self.folder / name).unlink()
        for stage in _STAGES:
            _remove_if_empty(self.folder / stage)
        self._clear_output()

    def _clear_output(self) -> None:
        for name in _NEW, _OLD:
            shutil.rmtree(self.folder / name, ignore_errors=True)
        _remove_if_empty((self.folder / _NEW).parent)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
