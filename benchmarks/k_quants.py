"""The error of each layer's output in K-quants: roundel's solver beside llama.cpp's own encoder.

    python -m benchmarks.k_quants WIKITEXT_FOLDER

Both calibrate on valid.txt: roundel gets the inputs' Hessian, and llama.cpp its diagonal, which is
the importance matrix. Errors are measured on test.txt. llama.cpp must be on the PATH.
"""

import argparse
import collections
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from transformers.pytorch_utils import Conv1D

from benchmarks import ggml
from benchmarks.speed_page import table
from roundel.export.gguf_blocks import FORMATS, to_blocks
from roundel.learned import solver
from roundel.learned.layers import Layer
from roundel.learned.weights import Weight
from roundel.llm.calibration import read_windows

TYPES = ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K")
LENGTH, BATCH = 256, 4


class Matrix(NamedTuple):
    name: str
    values: np.ndarray
    """[outputs, inputs]."""
    hessian: np.ndarray
    test_inputs: np.ndarray
    """[tokens, inputs]."""

    def error(self, blocks: np.ndarray, kind: Type) -> float:
        """The output's squared error as a share of its energy, when llama.cpp decodes `blocks`."""
        change = self.test_inputs @ (ggml.decode(blocks, kind) - self.values).T
        return float(np.square(change).sum() / np.square(self.test_inputs @ self.values.T).sum())

    def theirs(self, kind: Type) -> float:
        return self.error(ggml.encode(self.values, kind, np.diag(self.hessian)), kind)

    def ours(self, kind: Type) -> float:
        weight = Weight(self.name, self.values.shape, self.values.dtype, FORMATS[kind], -1, (1,))
        layer, problem = Layer(weight, inputs=(1,)), solver.Problem(self.hessian)
        stored = solver.solve(layer, self.values, problem).stored
        return self.error(to_blocks(self.name, stored), kind)


@torch.no_grad()
def matrices(
    model: transformers.PreTrainedModel, calibration: np.ndarray, test: np.ndarray, rows: int
) -> Iterator[Matrix]:
    """Each linear layer and the head, cut down to `rows` evenly spaced outputs."""
    layers = {n: x for n, x in model.named_modules() if isinstance(x, torch.nn.Linear | Conv1D)}

    def watch(tokens: np.ndarray, visit: Callable[[str, torch.Tensor], None]) -> None:
        hooks = [
            layer.register_forward_pre_hook(lambda _, x, name=name: visit(name, x[0].flatten(0, 1)))
            for name, layer in layers.items()
        ]
        for batch in torch.tensor(tokens, dtype=torch.int64).split(BATCH):
            model(batch, use_cache=False)
        for each in hooks:
            each.remove()

    sums, inputs = collections.defaultdict(float), collections.defaultdict(list)
    watch(calibration, lambda name, x: sums.update({name: sums[name] + x.T @ x}))
    watch(test, lambda name, x: inputs[name].append(x))
    for name, layer in layers.items():
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        chosen = np.linspace(0, len(weight) - 1, min(rows, len(weight))).astype(int)
        parts = weight[chosen], sums.pop(name) / calibration.size, torch.cat(inputs.pop(name))
        yield Matrix(name, *(x.numpy() for x in parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="a folder with valid.txt and test.txt")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--types", nargs="+", type=str.upper, choices=TYPES, default=TYPES)
    parser.add_argument("--samples", type=int, default=32, help=f"windows of {LENGTH} tokens")
    parser.add_argument("--test-windows", type=int, default=8)
    parser.add_argument("--rows", type=int, default=256, help="of each matrix; each is coded alone")
    args = parser.parse_args()
    if ggml.library() is None:
        parser.error("llama.cpp is not on the PATH. docs/gguf.md says how to get it.")

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    calibration = read_windows(args.wikitext / "valid.txt", tokenizer, args.samples, LENGTH)
    test = read_windows(args.wikitext / "test.txt", tokenizer, args.test_windows, LENGTH)

    print("Our error over llama.cpp's:", *args.types, sep="\t")
    errors = []
    for matrix in matrices(model, calibration, test, args.rows):
        errors.append([(matrix.theirs(Type[name]), matrix.ours(Type[name])) for name in args.types])
        ratios = (f"{ours / theirs:.2f}" for theirs, ours in errors[-1])
        print(f"{matrix.name:28}", *ratios, sep="\t", flush=True)

    rows = []
    for name, (theirs, ours) in zip(args.types, np.transpose(errors, (1, 2, 0)), strict=True):
        medians = (f"{np.median(x):.2e}" for x in (theirs, ours))
        ratios = (f"{x:.2f}" for x in np.quantile(ours / theirs, [0, 0.5, 1]))
        rows.append([name, *medians, *ratios, f"{(ours < theirs).sum()} of {len(ours)}"])
    headings = ["type", "llama.cpp's median error", "roundel's"]
    headings += ["least ratio", "median ratio", "largest ratio", "roundel is lower in"]
    print(table(headings, rows))


if __name__ == "__main__":
    main()
