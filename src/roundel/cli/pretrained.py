"""What the commands for pretrained language models share."""

import importlib
from types import ModuleType
from typing import Annotated

import typer

from roundel.spelling import extra_hint

Column = Annotated[str | None, typer.Option(help="The field of the records that holds the text.")]
Encoding = Annotated[
    str | None,
    typer.Option(help="The text file's encoding, such as cp1251.", show_default="detected"),
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")
]
TEXT_HELP = "A file of text, JSON Lines, JSON, CSV or tokens, or a hub data set."


def bridge_module(name: str) -> ModuleType:
    """A module of `torch_bridge.pretrained`, or an error that names the extra to install."""
    try:
        return importlib.import_module(f"torch_bridge.pretrained.{name}")
    except ModuleNotFoundError as error:
        if str(error.name).startswith(("roundel", "torch_bridge")):
            raise
        raise ValueError(extra_hint(f"This command needs {error.name}", "llm")) from None
