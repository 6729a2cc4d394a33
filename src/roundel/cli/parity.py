"""`roundel parity`: the JAX code against torch, on the devices that are present."""

import contextlib
import importlib.metadata
import json
import platform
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
    for pair in chosen:
        table = Table("check", "absolute", "relative", "ulps", "allowed", "result", box=None)
        for name, check in checks.items():
            with console.status(f"{name} on {pair.name}"):
                report = check(pair.name)
            errors = [report.largest(kind) for kind in ("absolute", "relative", "ulps")]
            verdict = "ok" if report else f"DIFFERS at {report.first_divergence}"
            table.add_row(
                name, *(f"{number:.2g}" for number in [*errors, report.tolerance]), verdict
            )
            results.append({"check": name, **report.to_dict()})
        console.print(f"\n{pair}", table)
    failed = sum(not result["ok"] for result in results)
    console.print(f"\n{len(results) - failed} of {len(results)} checks agree.")
    if json_path is not None:
        summary = {"version": _JSON_VERSION, "ok": not failed, "versions": versions}
        json_path.write_text(json.dumps({**summary, "checks": results}, indent=1) + "\n")
    if failed:
        raise typer.Exit(1)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("roundel", "jax", "jaxlib", "flax", "optax", "torch"):
        # A checkout that is run in place has no version.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
