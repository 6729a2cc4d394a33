"""How long a model takes to write its own calibration text.

python -m benchmarks.writing HuggingFaceTB/SmolLM2-135M
"""

import argparse
import time

from roundel.runs.report import peak_memory_gib
from torch_bridge.pretrained.source import Source
from torch_bridge.pretrained.writing import write_windows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--windows", type=int, default=136)
    parser.add_argument("--seq-len", type=int, default=256)
    options = parser.parse_args()
    source, labels = Source(options.model), set()
    start = time.perf_counter()
    windows = write_windows(
        source, options.windows, options.seq_len, 0, {}, lambda label, *_: labels.add(label)
    )
    print(f"{labels.pop()}: {time.perf_counter() - start:.1f} s, {peak_memory_gib():.2f} GiB")
    if tokenizer := source.files.tokenizer:
        print(repr(tokenizer.decode(windows[0, :64])))


if __name__ == "__main__":
    main()
