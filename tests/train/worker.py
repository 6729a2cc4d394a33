"""One process of a run: `python worker.py COMMAND...` runs each, and prints how it ended."""

import functools
import gc
import importlib
import signal
import sys
import time

import flax.linen as nn

from roundel.cli import main
from roundel.runs import processes
from roundel.train import results
from roundel.train.experiment import Experiment
from roundel.train.model import BYTE_VALUES, Transformer
from roundel.train.text import Corpus


class Bigram(Transformer):
    """One weight and one product, since each costs seconds to compile."""

    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(BYTE_VALUES, use_bias=False)(nn.one_hot(tokens % 32, 32))


SMALL = functools.partial(Experiment, model=Bigram())
INTERRUPTED_AT = 20


def interrupting(batch):
    def patched(self, seed, step, size):
        if step == INTERRUPTED_AT and not processes.is_first():
            signal.raise_signal(signal.SIGINT)
        if step >= INTERRUPTED_AT:
            time.sleep(1)  # JAX looks for the signal once a second.
        return batch(self, seed, step, size)

    return patched


if __name__ == "__main__":
    importlib.import_module("roundel.cli.train").Experiment = SMALL
    gc.disable()
    results.write_plot = lambda path, histories: path.touch()  # It takes seconds.
    processes.join = functools.cache(processes.join)  # A process can join only once.
    Corpus.batch = interrupting(Corpus.batch)
    for line in sys.argv[1:]:
        try:
            main(line.split())
        except SystemExit as exit:
            print("status", exit.code, flush=True)
