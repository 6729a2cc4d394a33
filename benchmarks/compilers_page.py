"""Write the table of docs/accelerators.md from the two files of one `make bench-compilers`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from benchmarks.speed_page import filled


def table(tpu: Mapping[str, Any], cuda: Mapping[str, Any]) -> str:
    lines = [
        f"With jax {tpu['jax']}:",
        "",
        "| work | TPU v5e traffic | target | H100 traffic | H100 kernels | target |",
        "|---|---|---|---|---|---|",
    ]
    for name, on_tpu in tpu["work"].items():
        on_cuda = cuda["work"][name]
        kernels = "" if on_cuda["ratio"] is None else str(on_cuda["kernels"])
        cells = (
            name,
            _traffic(on_tpu),
            _target(on_tpu),
            _traffic(on_cuda),
            kernels,
            _target(on_cuda),
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _traffic(row: Mapping[str, Any]) -> str:
    if row["ratio"] is None:
        return "compiles"
    return f"{row['ratio']:.2f}" + (", and loops" if row["loops"] else "")


def _target(row: Mapping[str, Any]) -> str:
    if row["target"] is None:
        return ""
    kernels = f" in {row['most_kernels']}" if row["most_kernels"] else ""
    return f"{row['target']}{kernels}: {'met' if row['met'] else '**missed**'}"


def main(tpu: Path, cuda: Path, page: Path = Path("docs/accelerators.md")) -> None:
    text = table(*(json.loads(path.read_text()) for path in (tpu, cuda)))
    page.write_text(filled(page.read_text(encoding="utf-8"), {"accounts": text}), encoding="utf-8")
    print(text)


if __name__ == "__main__":
    typer.run(main)
