"""`roundel eval`."""

import json
from typing import Annotated

import typer

from roundel.cli.pretrained import TEXT_HELP, Column, Encoding, TrustRemoteCode, bridge_module

_JSON_VERSION = 1


def evaluate(
    checkpoint: Annotated[str, typer.Argument(help="A folder, a hub name, or a GGUF file.")],
    text: Annotated[str, typer.Option(help=TEXT_HELP)],
    column: Column = None,
    seq_len: Annotated[
        int | None, typer.Option(min=2, help="Tokens a window.", show_default="512, if it fits")
    ] = None,
    windows: Annotated[
        int | None, typer.Option(min=1, help="The text's first windows.", show_default="all")
    ] = None,
    original: Annotated[
        str | None,
        typer.Option(help="The float model.", show_default="the one that the report names"),
    ] = None,
    kl: Annotated[bool, typer.Option(help="Also run the original, and compare.")] = True,
    dtype: Annotated[
        str,
        typer.Option(help="float32, bfloat16 or float16. With auto, what each model loads in."),
    ] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    trust_remote_code: TrustRemoteCode = False,
    encoding: Encoding = None,
) -> None:
    """Give a checkpoint's perplexity on a text, and its KL divergence from the original."""
    result = bridge_module("evaluate").evaluate(
        checkpoint,
        text,
        column=column,
        encoding=encoding,
        seq_len=seq_len,
        windows=windows,
        original=original,
        kl=kl,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
    )
    if as_json:
        typer.echo(json.dumps({"version": _JSON_VERSION, **result}, indent=1))
        return
    scope = f"{result['windows']} windows of {result['seq_len']} tokens"
    typer.echo(f"perplexity      {result['perplexity']:.3f} in {result['dtype']}, on {scope}")
    if result["activations"]:
        counts = result["activations"].items()
        kinds = (f"{kind} in {count} layer{'s' * (count > 1)}" for kind, count in counts)
        typer.echo(f"activations     quantized to {', '.join(kinds)}")
    if result["kv_cache"]:
        typer.echo(f"KV cache        quantized to {result['kv_cache']}")
    if result["original"] is not None:
        theirs = f"{result['reference_perplexity']:.3f} in {result['reference_dtype']}"
        typer.echo(f"the original's  {theirs} ({result['original']})")
        typer.echo(f"KL divergence   {result['kl']:.4g} nats a token")
        typer.echo(f"same top token  {result['agreement']:.1%}")
