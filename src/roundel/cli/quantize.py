"""`roundel quantize`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from roundel.budget.files import SKIP, with_rules_file
from roundel.cli.pretrained import TEXT_HELP, TrustRemoteCode, bridge_module
from roundel.cli.quantize_summary import show
from roundel.spelling import plain_name

# The panels of --help.
FORMATS, TEXT, METHOD, OUTPUT = "Formats", "Calibration text", "Method", "Output"


def _option(panel: str, help: str, *flags: str, default: str | bool = True, **limits: Any) -> Any:
    """`default` is what --help says of it, where the value itself would not tell."""
    return typer.Option(*flags, help=help, rich_help_panel=panel, show_default=default, **limits)


_FORMAT = _option(
    FORMATS,
    "Such as int3-g64, mxfp4 or nvfp4; or llama.cpp's name for a file, such as q4_k_m or bf16.",
    "--format",
    "-f",
    default="int4-g64, or int4-g32 with GGUF",
)
_RULE = _option(
    FORMATS,
    "PATTERN=FORMAT or PATTERN=skip, such as down_proj=int4-g64 or layers.0=skip. Repeat it: the "
    "first match wins, and the other layers get --format.",
)
_RULES = _option(FORMATS, "A file of such rules, as a budget saves. --rule comes first.", "--rules")
_SIZE = _option(
    FORMATS,
    "Choose each tensor's format, for the best file of at most this size, such as 92MB or 4.5GiB. "
    "--format may then list the formats to choose from, with commas.",
)
_BITS = _option(FORMATS, "Likewise, for at most this many bits a quantized weight, such as 3.5.")
_EMBEDDING = _option(FORMATS, "The embedding's format, or skip.", default="floats, or llama.cpp's")
_HEAD = _option(FORMATS, "Likewise. If the two are tied, either option is for both.")
_SCHEME = _option(
    FORMATS,
    "In place of --format, weights and activations as servers run them: w4a16, w8a8, fp8, "
    "fp8-block, nvfp4 or mxfp4.",
)
_KV_CACHE = _option(FORMATS, "fp8 stores scales for a quantized cache of keys and values.")
_CALIBRATION = _option(TEXT, TEXT_HELP, default="the model writes its own")
_COLUMN = _option(TEXT, "The field of the records that holds the text.")
_ENCODING = _option(TEXT, "The text file's encoding, such as cp1251.", default="detected")
_SAMPLES = _option(TEXT, "The text's first windows to use.", min=1)
_SEQ_LEN = _option(TEXT, "Tokens a window.", min=2)
_PRESET = _option(METHOD, "fast, default, best or nearest.", default="default")
_CONFIG = _option(METHOD, "Settings in TOML, YAML or JSON, in place of --preset.")
_SET = _option(METHOD, "KEY=VALUE, such as seed=1. May be repeated.", "--set")
_OUT = _option(OUTPUT, "The folder to make.")
_EXPORT = _option(
    OUTPUT,
    "compressed-tensors, gguf or dequantized. Repeat it, or separate with commas.",
    default="compressed-tensors, or gguf with llama.cpp's names",
)
_OVERWRITE = _option(OUTPUT, "Replace an earlier output.", "--overwrite")
_RESTART = _option(OUTPUT, "Discard an unfinished run.", "--restart")


def quantize(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(help="A hub name, a model's folder, or a result to export again.")
    ],
    out: Annotated[Path, _OUT],
    format: Annotated[str, _FORMAT] = "int4-g64",
    rule: Annotated[list[str] | None, _RULE] = None,
    rules_file: Annotated[Path | None, _RULES] = None,
    size: Annotated[str | None, _SIZE] = None,
    bits: Annotated[float | None, _BITS] = None,
    embedding: Annotated[str | None, _EMBEDDING] = None,
    head: Annotated[str | None, _HEAD] = None,
    scheme: Annotated[str | None, _SCHEME] = None,
    kv_cache: Annotated[str | None, _KV_CACHE] = None,
    calibration: Annotated[str | None, _CALIBRATION] = None,
    column: Annotated[str | None, _COLUMN] = None,
    encoding: Annotated[str | None, _ENCODING] = None,
    samples: Annotated[int, _SAMPLES] = 128,
    seq_len: Annotated[int, _SEQ_LEN] = 256,
    preset: Annotated[str | None, _PRESET] = None,
    config: Annotated[Path | None, _CONFIG] = None,
    overrides: Annotated[list[str] | None, _SET] = None,
    export: Annotated[list[str] | None, _EXPORT] = None,
    overwrite: Annotated[bool, _OVERWRITE] = False,
    restart: Annotated[bool, _RESTART] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Quantize a Hugging Face language model's weights, and write a checkpoint.

    If it is interrupted, the same command resumes it.
    """
    from roundel.llm.settings import Settings
    from roundel.runs.workspace import Workspace

    if config and preset:
        raise ValueError("The config takes the place of a preset. Remove --preset, or --config.")
    if rules_file or config:
        Workspace(out, overwrite).check_inputs(rules_file, config)
    pairs = _pairs(rule, "--rule", "down_proj=int4-g64 or layers.0=skip")
    rules: list[tuple[str, Any]] = [(p, None if x.lower() in SKIP else x) for p, x in pairs]
    if rules_file:
        rules = with_rules_file(rules, rules_file)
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
            export=export or bridge_module("exports").DEFAULT_EXPORT,
            embedding=embedding,
            head=head,
            scheme=scheme,
            kv_cache=kv_cache,
            size=size,
            bits=bits,
            overwrite=overwrite,
            restart=restart,
            trust_remote_code=trust_remote_code,
        )
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command resumes the run.", err=True)
        raise typer.Exit(130) from None
    show(report, out)


def _pairs(options: Sequence[str] | None, flag: str, example: str) -> list[tuple[str, str]]:
    pairs = []
    for option in options or ():
        key, _, value = (part.strip() for part in option.partition("="))
        if not key or not value:
            raise ValueError(f"{flag} takes a pair such as {example}, not {option!r}.")
        pairs.append((key, value))
    return pairs
