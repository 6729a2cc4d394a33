"""The memory and disk that `roundel quantize` says it needs, beside the peaks that it reaches.

    python -m benchmarks.llm_needs 256 1024 --samples 32 --set model_steps=4

Each width is a random Llama, quantized in a process of its own. Other options go to the command.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from roundel.runs.needs import bytes_in


def save_llama(folder: Path, width: int, blocks: int, vocabulary: int) -> None:
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=blocks,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256 or 1,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)


def measure(model: Path, folder: Path, options: list[str]) -> list[float]:
    """The stated memory and its peak in GiB, and then the stated disk and its peak in MiB."""
    command = [sys.executable, "-m", "roundel", "quantize", model, "--out", folder / "out"]
    most = 0
    with subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(FileNotFoundError):  # The run removes files meanwhile.
                most = max(most, bytes_in(folder))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    report = json.loads((folder / "out/roundel.json").read_text())
    needs = report["needs"]
    return [needs["memory"] / 2**30, report["peak_memory_gib"], needs["disk"] / 2**20, most / 2**20]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("widths", type=int, nargs="+")
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--vocabulary", type=int, default=8192)
    arguments, options = parser.parse_known_args()
    print("| width | memory stated, GiB | peak | disk stated, MiB | peak |\n|---|---|---|---|---|")
    for width in arguments.widths:
        with tempfile.TemporaryDirectory() as name:
            model, text, folder = (Path(name, part) for part in ("model", "tokens.npy", "run"))
            save_llama(model, width, arguments.blocks, arguments.vocabulary)
            np.save(text, np.random.default_rng(0).integers(arguments.vocabulary, size=2**20))
            figures = measure(model, folder, ["--calibration", str(text), *options])
        print("| {} | {:.2f} | {:.2f} | {:.0f} | {:.0f} |".format(width, *figures), flush=True)


if __name__ == "__main__":
    main()
