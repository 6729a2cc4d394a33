"""Held-out error of learned rounding on a pretrained block, beside nearest rounding's.

python -m benchmarks.learned_errors --text VALID.TXT   # SmolLM2-135M's first block
python -m benchmarks.learned_errors                    # a ResNet-50 bottleneck
"""

import argparse
from pathlib import Path

import roundel as rd
from benchmarks import learned_blocks as blocks

FORMATS = ("int4-g64", "int3-g64", "int2-g64", "mxfp4", "bfp4")


def print_table(problem: blocks.Problem, formats: list[str], steps: int) -> None:
    configs = {
        "nearest": rd.RoundingConfig(steps=0, start="nearest", batch_size=blocks.BATCH),
        "learned": rd.RoundingConfig(steps=steps, batch_size=blocks.BATCH),
    }
    print(f"| format | {' | '.join(configs)} |")
    for format in formats:
        errors = [problem.error(problem.learn(format, config)) for config in configs.values()]
        print(f"| {format} | {' | '.join(f'{100 * e:.3g}%' for e in errors)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="WikiText-2's valid.txt")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--steps", type=int, default=rd.RoundingConfig().steps)
    arguments = parser.parse_args()
    problem = blocks.language_block(arguments.text) if arguments.text else blocks.vision_block()
    print_table(problem, arguments.formats, arguments.steps)
