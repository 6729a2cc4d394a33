"""`roundel quantize`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from roundel.cli.pretrained import TEXT_HELP, Column, Encoding, TrustRemoteCode, bridge_module
from roundel.export.layers import WARNING
from roundel.spelling import plain_name

_RULE_HELP = (
    "PATTERN=FORMAT or PATTERN=skip, such as down_proj=int4-g64 or layers.0=skip. Repeat it: the "
    "first match wins, and the other layers get --format."
)
_EXPORT_HELP = "compressed-tensors, gguf or dequantized. Repeat it, or separate with commas."


def quantize(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A hub name, or a model's folder.")],
    out: Annotated[Path, typer.Option(help="The folder to make.")],
    format: Annotated[
        str,
        typer.Option(
            "--format",
            "-f",
            help="Such as int3-g64, mxfp4 or nvfp4.",
            show_default="int4-g64, or int4-g32 with GGUF",
        ),
    ] = "int4-g64",
    rule: Annotated[list[str] | None, typer.Option(help=_RULE_HELP)] = None,
    calibration: Annotated[
        str | None, typer.Option(help=TEXT_HELP, show_default="the model writes its own")
    ] = None,
    column: Column = None,
    samples: Annotated[int, typer.Option(min=1, help="The text's first windows to use.")] = 128,
    seq_len: Annotated[int, typer.Option(min=2, help="Tokens a window.")] = 256,
    preset: Annotated[
        str | None, typer.Option(help="fast, default, best or nearest.", show_default="default")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="Settings in TOML, YAML or JSON, in place of --preset.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", help="KEY=VALUE, such as seed=1. May be repeated.")
    ] = None,
    export: Annotated[
        list[str] | None, typer.Option(help=_EXPORT_HELP, show_default="compressed-tensors")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier output.")
    ] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Discard an unfinished run.")] = False,
    trust_remote_code: TrustRemoteCode = False,
    encoding: Encoding = None,
) -> None:
    """Quantize a Hugging Face language model's weights, and write a checkpoint.

    If it is interrupted, the same command resumes it.
    """
    from roundel.llm.settings import Settings

    if config and preset:
        raise ValueError("The config takes the place of a preset. Remove --preset, or --config.")
    pairs = _pairs(rule, "--rule", "down_proj=int4-g64 or layers.0=skip")
    rules = [(p, None if value.lower() in ("skip", "none") else value) for p, value in pairs]
    settings: dict[str, Any] = {
        plain_name(key): value for key, value in _pairs(overrides, "--set", "seed=1")
    }
    if config:
        settings = Settings.from_file(config).to_dict() | settings
    source = context.get_parameter_source("format")
    if source is not None and source.name == "DEFAULT":
        format = bridge_module("exports").DEFAULT_FORMAT
    try:
        report = bridge_module("quantize").quantize_pretrained(
            model,
            [*rules, ("*", format)],
            out=out,
            calibration=calibration,
            column=column,
            encoding=encoding,
            samples=samples,
            seq_len=seq_len,
            preset=(preset or "default").lower(),
            settings=settings,
            export=export or "compressed-tensors",
            overwrite=overwrite,
            restart=restart,
            trust_remote_code=trust_remote_code,
        )
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command resumes the run.", err=True)
        raise typer.Exit(130) from None
    _show(report, out)


def _pairs(options: Sequence[str] | None, flag: str, example: str) -> list[tuple[str, str]]:
    pairs = []
    for option in options or ():
        key, _, value = (part.strip() for part in option.partition("="))
        if not key or not value:
            raise ValueError(f"{flag} takes a pair such as {example}, not {option!r}.")
        pairs.append((key, value))
    return pairs


def _show(report: dict[str, Any], out: Path) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    if report["blocks"]:
        table = Table("block", box=box.SIMPLE_HEAD)
        for heading in f"{'held-out ' * bool(report['held_out_windows'])}error", "nearest", "ratio":
            table.add_column(heading, justify="right")
        for name, block in report["blocks"].items():
            error, nearest = block["error"], block["nearest_error"]
            ratio = f"{error / nearest:.2f}" if nearest else ""
            table.add_row(name, f"{error:.3g}", f"{nearest:.3g}", ratio)
        console.print(table)
    counts = Counter(report["layers"].values())
    formats = ", ".join(f"{count} in {format}" for format, count in counts.items())
    memory = report["peak_memory_gib"]
    console.print(
        f"Layers: {formats}, at {report['bits_per_weight']:.2f} bits a weight. "
        f"Quantizing took {report['seconds']['quantizing']:.0f} s"
        + (f", and the run at most {memory:.1f} GiB." if memory else ".")
    )
    for name, export in report["exports"].items():
        console.print(
            f"Wrote {out / export['path']} ({name}, {export['bytes'] / 1e6:.1f} MB): "
            f"{export['bits_per_weight']:.2f} bits a quantized weight, "
            f"{export['whole_model_bits_per_weight']:.2f} over the whole model."
        )
    # By now, those from before the work have scrolled away.
    for note in report["notes"]:
        if note.startswith(WARNING):
            typer.echo(note, err=True)
