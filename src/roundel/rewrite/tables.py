"""Figures as plain text."""

import math


def table(header: list[str], lines: list[list[str]], words: int) -> str:
    """The first `words` columns are set to the left, and the numbers to the right."""
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]

    def set_out(cells: list[str]) -> str:
        padded = [
            cell.ljust(width) if index < words else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
        ]
        return "  ".join(padded).rstrip()

    top = set_out(header)
    return "\n".join([top, "-" * len(top), *map(set_out, lines)])


def decibels(snr_db: float) -> str:
    if math.isnan(snr_db):
        return "-"
    return "exact" if snr_db == math.inf else f"{snr_db:.1f}"


def percent(share: float | None) -> str:
    if share is None or math.isnan(share):
        return ""
    return "<0.01%" if 0 < share < 1e-4 else f"{share:.2%}"
