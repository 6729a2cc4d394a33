"""CSV and TSV files, as programs and spreadsheets write them.

pandas takes a title for the header and gives no line for an unclosed quote, and `csv.Sniffer`
often finds no delimiter in prose. So `csv` parses, and the layout is chosen here.
"""

import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from roundel.llm.calibration_rows import column_key, leading_columns

MOST_IN_A_ROW = 2**26
_DELIMITERS = ",;\t|"
_SNIFFED_LINES = 200
_MOST_TITLE_ROWS = 20
_MOST_WORDS_IN_A_NAME = 4


def table_rows(file: TextIO, usual: str, column: str | None, name: str) -> Iterator[dict[str, str]]:
    """Each row by its header's names, or by numbers from 1 if there is no header.

    `usual` is the delimiter that the file's suffix stands for.
    """
    csv.field_size_limit(max(MOST_IN_A_ROW, csv.field_size_limit()))  # A cell may hold a book.
    lines = _lines(file, name)
    head = list(itertools.islice(lines, _SNIFFED_LINES))
    delimiters = usual + _DELIMITERS
    if head and head[0].lower().startswith("sep=") and len(head[0]) > 5:  # Excel's own hint.
        delimiters, head[0] = head[0][4], "\n"
    known = {key for key in leading_columns(column) if not key.isdigit()}
    dialect = max((_dialect(each, head) for each in delimiters), key=lambda d: _fit(head, d, known))
    titles, header = _header(_filled(csv.reader(head, **dialect)), known)

    rows = _numbered_rows(itertools.chain(head, lines), dialect, name)
    for line, row in itertools.islice(rows, titles, None):
        if len(header) == 1:  # A list of texts, in which a delimiter is only punctuation.
            row = [dialect["delimiter"].join(_trimmed(row))]
        if len(_trimmed(row)) > len(header):
            raise ValueError(
                f"{name} has {len(row)} cells in line {line}, and {len(header)} "
                f"columns. Put quotes around text that holds {dialect['delimiter']!r}."
            )
        cells = [cell.strip() for cell in row]
        if cells[: len(header)] != header:  # Files that were joined repeat it.
            yield dict(zip(header, cells, strict=False))


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for line in iter(lambda: file.readline(MOST_IN_A_ROW), ""):
        if len(line) == MOST_IN_A_ROW:
            raise ValueError(
                f"{name} has a line of {MOST_IN_A_ROW:,} characters or more. Split it."
            )
        yield line.replace("\ufeff", "").replace("\x1a", "")


def _numbered_rows(
    lines: Iterator[str], dialect: dict[str, Any], name: str
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, after the number of the line where it starts."""
    lines, copies = itertools.tee(lines)
    reader, first = csv.reader(lines, **dialect), 1
    try:
        for row in reader:
            written = list(itertools.islice(copies, reader.line_num + 1 - first))
            # A stray quote is harmless within a line, but across lines it swallows other rows.
            if any("\n" in cell for cell in row):
                unpadded = (re.sub('" +', '"', line) for line in written)
                next(csv.reader(unpadded, strict=True, **dialect))
            if any(map(str.strip, row)):
                yield first, row
            first = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{name} has a quote in line {first} that is not closed ({error}). Close it, and "
            "double the quotes inside a text."
        ) from None


def _dialect(delimiter: str, head: list[str]) -> dict[str, Any]:
    # Spaces after a delimiter are layout if the first line has them, and else part of a text.
    spaced = any(f'{delimiter} "' in line for line in head[:2]) and delimiter in head[0]
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
    if delimiter == "\t":  # Many such files quote nothing, and then a quote is only a character.
        try:
            list(csv.reader((line.rstrip(" \n") + "\n" for line in head), strict=True, **dialect))
        except csv.Error as error:
            if len(head) < _SNIFFED_LINES or "end of data" not in str(error):
                dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _fit(head: list[str], dialect: dict[str, Any], known: set[str]) -> tuple[bool, int]:
    """Whether a delimiter shows a known column, and how many rows it cuts like the header."""
    rows = _filled(csv.reader(head, **dialect))
    _, header = _header(rows, known)
    alike = sum(len(row) == len(header) for row in rows) if len(header) > 1 else 0
    return not known.isdisjoint(map(column_key, header)), alike


def _header(rows: list[list[str]], known: set[str]) -> tuple[int, list[str]]:
    """How many rows come before the data, and the columns' names."""
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if _is_known_header(rows, index, known):
            return index + 1, [cell.strip() for cell in _trimmed(row)]
    # A table's rows agree in width, below any titles. Lines of prose cut at commas do not.
    widths = [len(row) for row in rows] or [1]
    width = statistics.mode(widths)
    if widths.count(width) < max(2, 0.75 * (len(widths) - widths.index(width))):
        width = 1 if len(widths) > 1 else width
    # A spreadsheet pads a title to that width, but it fills one cell.
    is_list = width == 1 or all(len(_trimmed(row)) == 1 for row in rows)
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        if len(row) == width and (is_list or len(_trimmed(row)) > 1):
            if any(len(cell.split()) > _MOST_WORDS_IN_A_NAME for cell in row):
                break
            return index + 1, [cell.strip() for cell in row]
    return 0, [str(number + 1) for number in range(width)]


def _is_known_header(rows: list[list[str]], index: int, known: set[str]) -> bool:
    """A known name may be data too, as `text` is in a column of types."""
    row = _trimmed(rows[index])
    places = [place for place, cell in enumerate(row) if column_key(cell) in known]
    if not places or all(len(_trimmed(title)) < len(row) for title in rows[:index]):
        return bool(places)
    # Below rows as wide as itself, a header has no numbers, and the name is over the most text.
    columns = itertools.zip_longest(*rows[index:], fillvalue="")
    sizes = [sum(map(len, cells)) for cells in columns]
    return sizes.index(max(sizes)) in places and not any(cell.strip().isdigit() for cell in row)


def _filled(rows: Iterable[list[str]]) -> list[list[str]]:
    return [row for row in rows if any(map(str.strip, row))]


def _trimmed(row: list[str]) -> list[str]:
    """Without the empty cells that spreadsheets add on the right."""
    return row[: max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)]
