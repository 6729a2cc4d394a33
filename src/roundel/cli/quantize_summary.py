"""What `roundel quantize` prints of its report."""

from collections import Counter
from pathlib import Path
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from roundel.budget.display import format_table
from roundel.export.layers import WARNING


def show(report: dict[str, Any], out: Path) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    if report["blocks"]:
        console.print(_errors(report))
    if "budget" in report:
        console.print(format_table(report["layers"]))
    if report["layers"]:
        console.print(_layers(report))
    for name, export in report["exports"].items():
        console.print(_export(out, name, export))
    # By now, those from before the work have scrolled away.
    for note in report["notes"]:
        if note.startswith(WARNING):
            typer.echo(note, err=True)


def _errors(report: dict[str, Any]) -> Table:
    table = Table("block", box=box.SIMPLE_HEAD)
    for heading in f"{'held-out ' * bool(report['held_out_windows'])}error", "nearest", "ratio":
        table.add_column(heading, justify="right")
    for name, block in report["blocks"].items():
        error, nearest = block["error"], block["nearest_error"]
        ratio = f"{error / nearest:.2f}" if nearest else ""
        table.add_row(name, f"{error:.3g}", f"{nearest:.3g}", ratio)
    return table


def _layers(report: dict[str, Any]) -> str:
    counts = Counter(report["layers"].values())
    formats = ", ".join(f"{count} in {format}" for format, count in counts.items())
    line = f"Layers: {formats}, at {report['bits_per_weight']:.2f} bits a weight."
    if "exported_from" in report:
        return line
    seconds, memory = report["seconds"]["quantizing"], report["peak_memory_gib"]
    ending = f", and the run at most {memory:.1f} GiB." if memory else "."
    return f"{line} Quantizing took {seconds:.0f} s{ending}"


def _export(out: Path, name: str, export: dict[str, Any]) -> str:
    written = f"Wrote {out / export['path']} ({name}, {export['bytes'] / 1e6:.1f} MB)"
    quantized, whole = export["bits_per_weight"], export["whole_model_bits_per_weight"]
    if quantized is None:
        return f"{written}: {whole:.2f} bits a weight."
    return f"{written}: {quantized:.2f} bits a quantized weight, {whole:.2f} over the whole model."
