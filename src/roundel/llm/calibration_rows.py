"""Finding the texts, chats and token ids in rows of data."""

import ast
import contextlib
import dataclasses
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

_LISTS = ("messages", "conversations", "conversation", "input_ids", "token_ids")
KNOWN_COLUMNS = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("text",),
    ("content",),
    ("instruction", "input", "context", "output", "response"),
    ("prompt", "completion", "response", "output"),
    ("question", "context", "answer", "response"),
    ("input_ids",),
    ("token_ids",),
)
"""What is read unasked, the preferred first. A group needs its first column, and is joined."""
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}
_LOOKAHEAD = 100


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    """Each has a `role`, and its `content` as a string."""


Sample: TypeAlias = str | Chat | np.ndarray


@dataclasses.dataclass
class Tally:
    """The size of what was read from each column, and of the text that was left out of each."""

    read: Counter[str] = dataclasses.field(default_factory=Counter)
    left_out: Counter[str] = dataclasses.field(default_factory=Counter)


def samples_of(
    values: Iterable[Any], column: str | None, name: str, tally: Tally
) -> Iterator[Sample]:
    """The samples in a stream of rows, without the blank ones. `name` is the source's."""
    rows = (row for value in values for row in _rows(value, column))
    first = []
    for row in itertools.islice(rows, _LOOKAHEAD):
        first.append(row)
        if column is None and isinstance(row, Mapping) and leading_columns(None) & row.keys():
            break
    choices = _choose([row for row in first if isinstance(row, Mapping)], column, name)
    seen: set[str] = set()
    for row in itertools.chain(first, rows):
        if not isinstance(row, Mapping):
            yield from _read_cell(row, None, name)
            continue
        seen |= row.keys()
        cells = _chosen_cells(row, [group for group in choices if column or group[0] in seen])
        for key, cell in row.items():
            if key in cells:
                tally.read[key] += len(str(cell))
            elif column is None and (_is_prose(cell) or _is_chat(cell)):
                tally.left_out[key] += len(str(cell))
        yield from _read_cells(cells, row.get("attention_mask"), name)


def column_key(name: Any) -> str:
    """Columns are matched without regard to case, or to spaces around them."""
    return str(name).strip().lower()


def leading_columns(column: str | None) -> set[str]:
    """The names by which a row, or a table's header, is recognised."""
    if column is None:
        return {group[0] for group in KNOWN_COLUMNS}
    return {column_key(each) for each in (column, *column.split(","))}


def _rows(value: Any, column: str | None) -> Iterator[Any]:
    """Unwrap lists of rows, and objects such as {"version": 1, "data": [row, ...]}."""
    if isinstance(value, Mapping) and (records := _pandas_records(value)):
        yield from _rows(records, column)
    elif isinstance(value, Mapping):
        row = {column_key(key): cell for key, cell in value.items()}
        wrapped = [cell for cell in row.values() if _holds_rows(cell)]
        has_prose = any(_is_prose(cell) for cell in row.values())
        is_wrapper = len(wrapped) == 1 and (len(wrapped[0]) > _LOOKAHEAD or not has_prose)
        if is_wrapper and leading_columns(column).isdisjoint(row):
            yield from _rows(wrapped[0], column)
        else:
            yield row
    elif isinstance(value, list | tuple) and not _is_chat(value) and not _is_ids(value):
        for each in value:
            yield from _rows(each, column)
    elif not _is_blank(value):
        yield value


def _pandas_records(value: Mapping[str, Any]) -> list[Any]:
    """The rows of what `DataFrame.to_json` writes as "split", "columns" or "index", or none."""
    if value.keys() - {"index"} == {"columns", "data"}:
        with contextlib.suppress(TypeError, ValueError):
            return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    if not value or not all(isinstance(cell, dict) for cell in value.values()):
        return []
    labels = list(dict.fromkeys(label for cell in value.values() for label in cell))
    has_known_column = not leading_columns(None).isdisjoint(map(column_key, value))
    if has_known_column or all(str(label).isdigit() for label in labels):
        return [{key: cell.get(label) for key, cell in value.items()} for label in labels]
    return list(value.values()) if all(str(key).isdigit() for key in value) else []


def _choose(
    rows: Sequence[Mapping[str, Any]], column: str | None, name: str
) -> list[tuple[str, ...]]:
    """The groups of columns to read. Each row gives the first group that it has."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    if column is not None:
        whole = column_key(column)
        asked = (whole,) if whole in keys else tuple(map(column_key, column.split(",")))
        if missing := [key for key in asked if key not in keys]:
            has = f"Its columns are {', '.join(keys)}." if keys else "It has no columns."
            raise ValueError(f"{name} has no column {missing[0]!r}. {has}")
        return [asked]
    is_empty = all(_is_blank(cell) for row in rows for cell in row.values())
    if is_empty or not leading_columns(None).isdisjoint(keys):
        return list(KNOWN_COLUMNS)
    columns = {key: [row.get(key) for row in rows] for key in keys if key != "attention_mask"}
    likely = [key for key, cells in columns.items() if any(map(_is_sample, cells))]
    if len(likely) == 1 and any(map(_is_ids, columns[likely[0]])):
        # Beside a list of words, a list of numbers may well be their tags.
        likely = [key for key in columns if key in likely or any(map(_is_words, columns[key]))]
    if len(likely) != 1:
        why = "several columns that may hold its text" if likely else "no column of text or ids"
        raise ValueError(
            f"{name} has {why}: {', '.join(likely or keys[:20])}. Name the column to read, or "
            "several with commas between them."
        )
    return [(likely[0],), *KNOWN_COLUMNS]


def _chosen_cells(row: Mapping[str, Any], groups: list[tuple[str, ...]]) -> dict[str, Any]:
    """Those of the first group that has any. Groups share columns, so its own first one counts."""
    for group in sorted(groups, key=lambda group: _is_blank(row.get(group[0]))):
        if cells := {key: row[key] for key in group if not _is_blank(row.get(key))}:
            return cells
    return {}


def _read_cells(cells: Mapping[str, Any], mask: Any, name: str) -> Iterator[Sample]:
    if len(cells) > 1 and all(isinstance(cell, str) for cell in cells.values()):
        yield from _read_cell("\n\n".join(cells.values()), None, name)
    elif len(cells) > 1 and all(_is_chat(cell) for cell in cells.values()):
        yield _chat([message for cell in cells.values() for message in cell])
    else:
        for key, cell in cells.items():
            yield from _read_cell(_parsed(cell) if key in _LISTS else cell, _parsed(mask), name)


def _read_cell(cell: Any, mask: Any, name: str) -> Iterator[Sample]:
    if _is_blank(cell):
        return
    if isinstance(cell, str):
        yield re.sub(r"\r\n?", "\n", cell.replace("\ufeff", ""))
    elif _is_chat(cell):
        yield _chat(cell)
    elif _is_ids(cell):
        yield _ids(cell, mask, name)
    elif isinstance(cell, list | tuple) or np.ndim(cell) > 0:  # A whole column in one cell.
        masks = itertools.repeat(None) if mask is None else mask
        for each, its_mask in zip(cell, masks, strict=False):
            yield from _read_cell(each, its_mask, name)
    else:
        raise ValueError(
            f"{name} has {str(cell)[:60]} where a text, a chat or a list of token ids should be. "
            "Name the column that holds them."
        )


def _ids(cell: Any, mask: Any, name: str) -> np.ndarray:
    ids = np.asarray(cell)
    if ids.dtype.kind not in "iu":
        raise ValueError(f"{name} has token ids of type {ids.dtype}. Save them as integers.")
    if mask is None:
        return ids
    if np.shape(mask) != ids.shape:
        raise ValueError(
            f"{name} has {len(ids)} token ids with an attention_mask of shape {np.shape(mask)}. "
            "Give one entry for each id, or no mask."
        )
    return ids[np.asarray(mask, bool)]


def _chat(messages: Iterable[Mapping[str, Any]]) -> Chat:
    plain = []
    for message in messages:
        role, content = (
            message.get(a, message.get(b)) for a, b in (("role", "from"), ("content", "value"))
        )
        if isinstance(content, list):  # Parts, of which some may be pictures.
            content = "".join(p if isinstance(p, str) else p.get("text") or "" for p in content)
        others = {key: value for key, value in message.items() if value is not None}
        role = column_key(role)
        plain.append(others | {"role": _ROLES.get(role, role), "content": str(content or "")})
    return Chat(plain)


def _parsed(cell: Any) -> Any:
    """A list that a table holds as text, written by JSON, by Python or by NumPy."""
    if not (isinstance(cell, str) and cell.lstrip().startswith("[")):
        return None if _is_blank(cell) else cell
    if re.fullmatch(r"[\[\]\d\s,]*", cell) and cell.count("[") == 1:
        return [int(digits) for digits in re.findall(r"\d+", cell)]
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError):  # The last: too deep for Python.
            continue
    raise ValueError(f"Cannot read {cell[:60]!r} as a list. Save the data as JSON Lines.")


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    is_nan = isinstance(cell, float) and cell != cell
    return cell is None or is_nan or (isinstance(cell, list | tuple | dict) and not cell)


def _is_chat(cell: Any) -> bool:
    return (
        isinstance(cell, list | tuple)
        and len(cell) > 0
        and all(isinstance(each, Mapping) for each in cell)
        and ({"role", "content"} <= cell[0].keys() or {"from", "value"} <= cell[0].keys())
    )


def _is_ids(cell: Any) -> bool:
    if isinstance(cell, list | tuple):
        return (
            len(cell) > 0
            and isinstance(cell[0], int | float | np.number)
            and not _is_blank(cell[0])
        )
    return getattr(cell, "ndim", 0) == 1 and np.asarray(cell).dtype.kind in "iufb"


def _is_prose(cell: Any) -> bool:
    """More than a name or a number: several words, or a script that has no spaces."""
    if not isinstance(cell, str) or not any(map(str.isalpha, cell)):
        return False
    start = unicodedata.normalize("NFKD", cell[:1000])  # An accent makes no other script.
    return len(start.split()) > 1 or not "".join(filter(str.isalpha, start)).isascii()


def _is_words(cell: Any) -> bool:
    return isinstance(cell, list | tuple) and any(isinstance(each, str) for each in cell)


def _is_sample(cell: Any) -> bool:
    if isinstance(cell, list | tuple) and not _is_chat(cell) and not _is_ids(cell):
        return any(map(_is_sample, cell))
    return _is_prose(cell) or _is_chat(cell) or _is_ids(cell) or getattr(cell, "ndim", 0) > 0


def _holds_rows(cell: Any) -> bool:
    is_list = isinstance(cell, list) and len(cell) > 0
    return is_list and isinstance(cell[0], Mapping) and not _is_chat(cell)
