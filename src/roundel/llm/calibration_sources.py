"""Opening files and data sets. Each is read only as far as it is needed."""

import bz2
import contextlib
import csv
import dataclasses
import gzip
import io
import itertools
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import safetensors.numpy

from roundel.decoding import open_text
from roundel.llm.calibration_tables import table_rows
from roundel.nesting import check_nesting

MOST_AT_ONCE = 2**30
"""The characters of one JSON value, and the bytes of an unpacked .npz file."""


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


_COMPRESSIONS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}
_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_ARRAYS, _PICKLES = (".npy", ".npz", ".safetensors"), (".pt", ".pth", ".pkl", ".pickle")
_FILES = (*_COMPRESSIONS, *_JSON, *_TABLES, *_ARRAYS, *_PICKLES, ".parquet", ".txt", ".md", ".raw")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_PIECE = 2**20
_DAMAGE = (
    OSError,
    EOFError,
    csv.Error,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    safetensors.SafetensorError,
)


@dataclasses.dataclass
class Prose:
    """One long text, as against rows."""

    file: TextIO
    text: str = ""

    def start(self, size: int) -> str:
        """Its first characters."""
        pieces, count = [self.text], len(self.text)
        while count < size and (more := self.file.read(min(size - count, _PIECE))):
            # Files that were joined have marks in the middle, and DOS ends a file with Ctrl-Z.
            pieces.append(more.replace("\ufeff", "").replace("\x1a", ""))
            count += len(pieces[-1])
        self.text = "".join(pieces)
        return self.text[:size]


class Opened(NamedTuple):
    content: Prose | Iterable[Any]
    encoding: str | None = None
    """None unless the source is a text file."""


@contextlib.contextmanager
def opened(source: Any, name: str, column: str | None, encoding: str | None) -> Iterator[Opened]:
    """A source's text or rows. What goes wrong while they are read becomes a ValueError."""
    if not isinstance(source, str | os.PathLike):
        is_one_value = isinstance(source, list | tuple | dict) or hasattr(source, "ndim")
        yield Opened([source] if is_one_value or hasattr(source, "keys") else source)
        return
    path = Path(source).expanduser()
    try:
        with contextlib.ExitStack() as stack:
            yield (
                _file(path, column, encoding, stack) if path.is_file() else Opened(_data_set(name))
            )
    except _DAMAGE as error:
        raise ValueError(
            f"Cannot read {name}: {str(error).rstrip('.')}. Check the source."
        ) from None


def _file(
    path: Path, column: str | None, encoding: str | None, stack: contextlib.ExitStack
) -> Opened:
    suffix = path.suffix.lower()
    if suffix in _PICKLES:
        raise ValueError(
            f"{path} is a pickle, and reading one can run code. Save the token ids with "
            "numpy.save or as safetensors."
        )
    if suffix in _ARRAYS:
        return Opened([_arrays(path, suffix)])
    if suffix == ".parquet":
        import pyarrow.parquet

        table = stack.enter_context(pyarrow.parquet.ParquetFile(path))
        return Opened(row for batch in table.iter_batches(256) for row in batch.to_pylist())

    binary = stack.enter_context(_COMPRESSIONS.get(suffix, io.FileIO)(path))
    if suffix in _COMPRESSIONS:
        suffix = Path(path.stem).suffix.lower()
    file, start = stack.enter_context(open_text(binary, str(path), encoding))
    if suffix in _TABLES:
        rows = table_rows(file, "\t" if suffix == ".tsv" else ",", column, str(path))
        return Opened(rows, file.encoding)
    if suffix in _JSON or _is_json_lines(start):
        return Opened(_json_values(file, path), file.encoding)
    return Opened(Prose(file), file.encoding)


def _arrays(path: Path, suffix: str) -> Any:
    if suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            if sum(entry.file_size for entry in loaded.zip.infolist()) > MOST_AT_ONCE:
                raise OSError(
                    f"it unpacks to over {MOST_AT_ONCE:,} bytes, which only .npy may have"
                )
            return dict(loaded)
    except ValueError:
        raise ValueError(
            f"{path} is damaged, or holds pickled objects such as rows of different lengths. "
            "Save one array of integers, or lists of ids as JSON Lines."
        ) from None


def _is_json_lines(start: str) -> bool:
    try:
        lines = itertools.islice(re.finditer(r"\S[^\r\n]*", start), 2)
        return {type(json.loads(line[0])) for line in lines} == {dict}
    except (ValueError, RecursionError):
        return False


def _json_values(file: TextIO, path: Path) -> Iterator[Any]:
    """The values in a file, one a line or spread over many, whatever its name says."""
    decoder = json.JSONDecoder(strict=False)
    between = re.compile(r"[\s,\ufeff\x1a]*")
    text, place, lines_before, at_end = "", 0, 0, False
    while True:
        place = between.match(text, place).end()  # type: ignore[union-attr]
        try:
            value, place = decoder.raw_decode(text, place)
        except json.JSONDecodeError as error:
            is_cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
            if at_end and place == len(text):
                return
            if at_end or not is_cut:
                raise ValueError(
                    f"{path} is not valid JSON at line {lines_before + error.lineno}: "
                    f"{error.msg.removesuffix(' at').lower()}. Mend or remove it."
                ) from None
            # The value goes on. Reading as much again keeps the work in proportion to its size.
            lines_before += text.count("\n", 0, place)
            room = MOST_AT_ONCE + 1 - (len(text) - place)
            more = file.read(min(len(text) - place, room))
            more += file.readline(room - len(more))
            if len(more) == room:
                raise ValueError(
                    f"{path} has a JSON value of over {MOST_AT_ONCE:,} characters at line "
                    f"{lines_before + 1}. Save it as JSON Lines, with shorter rows."
                ) from None
            text, place, at_end = text[place:] + more, 0, not more
        else:
            check_nesting(value)
            yield value


def _data_set(source: str) -> Iterable[Any]:
    """The rows of a folder or of a hub data set, from "name[:config][:split]"."""
    name, *options = re.split(r":(?![/\\])", source)
    path = Path(name).expanduser()
    is_hub_name = _HUB_NAME.fullmatch(name) and path.suffix.lower() not in _FILES
    if not (path.is_dir() or is_hub_name) or not name or len(options) > 2:
        raise ValueError(
            f"There is no file {source}. Give a file, a data set's folder, or a hub data set as "
            "owner/name[:config][:split]."
        )
    import datasets

    name = str(path) if path.is_dir() else name
    try:
        if any((path / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name)
        else:
            # One option alone is a config if the data set has one of that name, and else a split.
            names_config = len(options) == 2 or (
                options and options[0] in datasets.get_dataset_config_names(name)
            )
            config = options.pop(0) if names_config else None
            loaded = datasets.load_dataset(name, config, streaming=True)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise ValueError(
            f"{source} is not a file, and did not load as a data set, which is named as "
            f"owner/name[:config][:split]. {error}"
        ) from None
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    split = ":".join(options) or ("train" if len(splits) > 1 else next(iter(splits)))
    if split not in splits:
        raise ValueError(
            f"{name} has no config or split {split!r}. Its splits are {', '.join(splits)}: "
            f"name one, as in {name}:{next(iter(splits))}."
        )
    return iter(splits[split])
