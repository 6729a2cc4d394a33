"""`roundel parity`: the JAX code against torch, on the devices that are present."""

import contextlib
import importlib.metadata
import json
import platform
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from roundel.rules import as_rules

_JSON_VERSION = 1


def parity(
    device: Annotated[
        list[str] | None,
        typer.Option(help="cpu, cuda or tpu; may be repeated. By default, every one present."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run the checks that match, such as hbfp or 'mx*'; may be repeated."),
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Also write every tensor's errors to this file.")
    ] = None,
) -> None:
    """Check quantizers, layers, modules and training against torch. Exits with 1 on a mismatch."""
    try:
        from torch_bridge.parity import devices, suite
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ValueError(str(error)) from None
    chosen = [devices.pick_devices(name.lower()) for name in dict.fromkeys(device or [])]
    chosen = chosen or devices.devices_present()
    checks = suite.checks()
    if only:
        rules = as_rules([*((pattern, True) for pattern in only), ("*", False)])
        wanted = rules.resolve(list(checks))
        checks = {name: checks[name] for name, keep in zip(checks, wanted, strict=True) if keep}
    if json_path is not None and (json_path.is_dir() or not json_path.parent.is_dir()):
        raise ValueError(f"--json needs a file in a folder that exists, not {json_path}.")

    console, versions = Console(highlight=False, markup=False), _versions()
    console.print(", ".join(f"{name} {version}" for name, version in versions.items()))
    results: list[dict[str, Any]] = []
    total = len(chosen) * len(checks)
    for pair in chosen:
        table = Table("check", "absolute", "relative", "ulps", "allowed", "result", box=None)
        for name, check in checks.items():
            with console.status(f"{name} on {pair.name}"):
                cells, result = _outcome(check, pair)
            table.add_row(name, *cells)
            results.append({"check": name, **result})
            agreed = sum(result["ok"] for result in results)
            if json_path is not None:  # Each time, so that a run that is stopped leaves its work.
                summary = {"version": _JSON_VERSION, "ok": agreed == total, "versions": versions}
                json_path.write_text(json.dumps({**summary, "checks": results}, indent=1) + "\n")
        console.print(f"\n{pair}", table)
    console.print(f"\n{agreed} of {total} checks agree.")
    if agreed < total:
        raise typer.Exit(1)


def _outcome(check: Callable[[str], Any], pair: Any) -> tuple[list[str], dict[str, Any]]:
    """A check's cells in the table, and its entry in the file."""
    try:
        report = check(pair.name)
    except Exception as error:  # noqa: BLE001  What a device cannot run must not hide the rest.
        traceback.print_exc()
        result = {"ok": False, "error": repr(error), "device": str(pair), "differences": []}
        return ["", "", "", "", f"FAILED with {type(error).__name__}"], result
    errors = [report.largest(kind) for kind in ("absolute", "relative", "ulps")]
    verdict = "ok" if report else f"DIFFERS at {report.first_divergence}"
    return [*(f"{number:.2g}" for number in [*errors, report.tolerance]), verdict], report.to_dict()


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("roundel", "jax", "jaxlib", "flax", "optax", "torch"):
        # A checkout that is run in place has no version.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
