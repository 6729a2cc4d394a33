"""Running llama.cpp's programs on a GGUF file."""

import shutil
import subprocess

import numpy as np
import pytest

from roundel.train.text import builtin_text
from tests.export.models import logits

PROGRAMS = ("llama-perplexity", "llama-tokenize", "llama-quantize")
needs_llama_cpp = pytest.mark.skipif(
    not all(map(shutil.which, PROGRAMS)), reason="llama.cpp is not on PATH; conda-forge has it"
)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done


def llama_cpp(program, folder, text, *options):
    (folder / "text").write_bytes(text.encode())
    return run(program, "-m", folder / "model.gguf", "-f", folder / "text", "--no-escape", *options)


def predictions(folder, length):
    """One window's tokens, and the log-probabilities at its second half, from llama.cpp."""
    options = ["-c", length, "-b", length, "--chunks", 1, "-t", 1, "--no-warmup"]
    # Larger batches would be decoded for BLAS, and miss the kernels for each type.
    options += ["-ub", 16, "--save-all-logits", folder / "logits"]
    llama_cpp("llama-perplexity", folder, builtin_text()[:1500], *options)
    data = (folder / "logits").read_bytes()
    _, vocabulary, _ = np.frombuffer(data, np.int32, 3, offset=8)
    tokens = np.frombuffer(data, np.int32, length, offset=20)
    row = np.dtype([("step", "f4"), ("least", "f4"), ("codes", "u2", vocabulary)])
    rows = np.frombuffer(data, row, offset=20 + 4 * length)
    return tokens, rows["least"][:, None] + rows["step"][:, None] * rows["codes"]


def disagreement(folder, model):
    """The distance of llama.cpp's log-probabilities from a torch model's, over their spread."""
    tokens, theirs = predictions(folder, 64)
    ours = logits(model, [tokens.tolist()])[0, 32:-1].log_softmax(-1).numpy()
    return np.std(theirs - ours) / np.std(ours)
