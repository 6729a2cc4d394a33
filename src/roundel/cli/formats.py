"""`roundel formats`."""

import math
import pkgutil
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from roundel.arrays.summary import GAUSSIAN_SHAPE, summarize
from roundel.formats.base import Format
from roundel.formats.catalog import CATALOG
from roundel.formats.elements import NAMED_FLOATS
from roundel.formats.names import as_format, parse_format
from roundel.formats.scaled import MX_ELEMENTS, ScaledFormat

_COMMON = [
    *(name for name in NAMED_FLOATS if name != "float32"),
    *MX_ELEMENTS,
    "nvfp4",
    *CATALOG,
    *("bfp8", "bfp6", "bfp4", "bfp8-t32x32", "hbfp8"),
    *("int8-channel", "int4-g64", "int4-g64-asym", "int3-g64", "int2-g64"),
    *("fixed16.10", "fixed8.4"),
    *("posit8", "lns8.3", "binary8p4se"),
]


def formats(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Formats' names, or MODULE:NAME for your own. Default: common ones."),
    ] = None,
) -> None:
    """List number formats with their range, size, and error on Gaussian data."""
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    table.add_column("format", no_wrap=True)
    for heading in "smallest", "largest", "scaled", "bits a value", "error", "dB":
        table.add_column(heading, justify="right")
    for label, format in [_labelled(name) for name in names or _COMMON]:
        summary = summarize(format)
        error = summary.relative_error
        table.add_row(
            label,
            f"{summary.smallest:.3g}",
            f"{summary.largest:.5g}",
            "yes" if isinstance(format, ScaledFormat) else "",
            f"{summary.bits_per_value:.2f}",
            f"{error:.2%}",
            f"{-20 * math.log10(error):.1f}" if error else "exact",
        )
    console = Console(markup=False, highlight=False)
    console.print(table)
    console.print(
        "A scaled format's range is that of its elements, times each block's scale. The error is "
        "nearest rounding's root mean square on a {} x {} standard normal array.".format(
            *GAUSSIAN_SHAPE
        )
    )


def _labelled(name: str) -> tuple[str, Format]:
    """A row's label, and its format."""
    if ":" not in name:
        format = parse_format(name)
        return str(format), format
    if str(Path.cwd()) not in sys.path:  # As `python -m` would have it.
        sys.path.append(str(Path.cwd()))
    try:
        return name, as_format(pkgutil.resolve_name(name))
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{name} gives no format: {str(error).rstrip('.')}. For one named FORMAT in "
            "./my_module.py, write my_module:FORMAT."
        ) from None
