"""`roundel quantize` beside AutoRound, each scored by transformers on the folder that it wrote.

    python -m benchmarks.llm WIKITEXT_FOLDER float int3-g64:default int3-g64:autoround

A run is "float", or a format and then a preset or "autoround". "bits3.25" is a budget in place of a
format, and "default-unaided" has no calibration file. Each run has its own process, and one whose
folder is already in --out is not made again. AutoRound needs the packages in `peers.txt`.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

SCORED_TOKENS = 512
NOT_TIMED = ("loading", "exporting")
WIKITEXT_WINDOWS, MANUAL_WINDOWS = 64, 16


def quantize(model: str, run: str, calibration: Path, folder: Path) -> dict[str, float]:
    """Make the run's folder, and give what that cost."""
    format, method = run.split(":")
    if method == "autoround":
        command = ["benchmarks.llm_autoround", model, format, calibration, folder]
    else:
        preset = method.removesuffix("-unaided")
        choice = ["--bits", format[4:]] if format.startswith("bits") else ["--format", format]
        command = ["roundel", "quantize", model, *choice, "--preset", preset, "--out", folder]
        command += ["--samples", 128, "--seq-len", 256]
        command += ["--calibration", calibration] if preset == method else []
    if not folder.exists():
        subprocess.run([sys.executable, "-m", *map(str, command)], check=True)
    if method == "autoround":
        return json.loads((folder / "cost.json").read_text())
    report = json.loads((folder / "roundel.json").read_text())
    seconds = sum(x for step, x in report["seconds"].items() if step not in NOT_TIMED)
    return {"seconds": seconds, "peak_gib": report["peak_memory_gib"]}


def load(name: str | Path) -> Any:
    options = {}
    config = getattr(transformers.AutoConfig.from_pretrained(name), "quantization_config", {})
    if "fp4" in config.get("format", ""):  # A float32 model cannot run packed FP4 layers.
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


@torch.no_grad()
def perplexity(model: Any, tokens: list[int], count: int) -> float:
    windows = torch.tensor(tokens[: count * SCORED_TOKENS]).reshape(count, 1, SCORED_TOKENS)
    return math.exp(sum(model(x, labels=x, use_cache=False).loss.item() for x in windows) / count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="a folder with valid.txt and test.txt")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--out", type=Path, default=Path("build/llm"))
    args = parser.parse_args()

    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    test, manual = (
        tokenizer(text, add_special_tokens=False).input_ids
        for text in ((args.wikitext / "test.txt").read_text("utf-8"), "\n".join(topics.values()))
    )
    home = args.out / Path(args.model).name
    home.mkdir(parents=True, exist_ok=True)
    print("| run | WikiText-2 | Python's manual | seconds | peak GiB |\n|---|---|---|---|---|")
    for run in args.runs:
        folder = home / run.replace(":", "-")
        record = home / f"{folder.name}.json"
        if not record.exists():
            calibration = args.wikitext / "valid.txt"
            row = {} if run == "float" else quantize(args.model, run, calibration, folder)
            model = load(args.model if run == "float" else folder)
            row["wikitext"] = perplexity(model, test, WIKITEXT_WINDOWS)
            row["manual"] = perplexity(model, manual, MANUAL_WINDOWS)
            record.write_text(json.dumps(row))
        row = json.loads(record.read_text())
        cost = f"{row['seconds']:.0f} | {row['peak_gib']:.1f}" if "seconds" in row else " | "
        print(f"| {run} | {row['wikitext']:.2f} | {row['manual']:.2f} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
