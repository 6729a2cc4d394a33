"""What all arms of a comparison have in common."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import jax

from roundel.optim.run_config import RunConfig
from roundel.train.model import CONTEXT, Transformer
from roundel.train.text import Corpus

DEFAULT_STEPS = 800


@dataclasses.dataclass(frozen=True)
class Experiment:
    """The data, the run recipe and the seed, which fixes the start and the order of batches."""

    corpus: Corpus
    config: RunConfig
    seed: int = 0
    batch_size: int = 16
    model: Transformer = dataclasses.field(default_factory=Transformer)

    @functools.cached_property
    def start(self) -> Any:
        """The first parameters, on the host: a step takes over the device's copy."""
        tokens = self.corpus.validation[:1, :-1].astype("int32")
        return jax.device_get(jax.jit(self.model.init)(jax.random.key(self.seed), tokens)["params"])

    def describe(self) -> dict[str, Any]:
        """Everything that decides the results, as JSON gives it back."""
        settings = {
            "text_sha256": self.corpus.digest,
            "seed": self.seed,
            "batch_size": self.batch_size,
            "context": CONTEXT,
            "model": {name: getattr(self.model, name) for name in ("width", "depth", "heads")},
            "config": self.config.to_dict(),
        }
        return dict(json.loads(json.dumps(settings)))


def default_config(steps: int) -> RunConfig:
    """AdamW, with a twentieth of the steps to warm up and a cosine after. An epoch is one step."""
    return RunConfig(
        n_epochs=steps - steps // 20,
        warmup_epochs=steps // 20,
        batch_per_epoch=1,
        init_lr=5e-3,
        weight_decay=0.1,
        no_wd_keys=("norm", "bias"),
    )


def read_config(path: Path, corpus: Corpus, batch_size: int) -> RunConfig:
    """A user's recipe. Unless it says otherwise, an epoch is as many bytes as the text has."""
    config = RunConfig.from_file(path)
    if config.reset_bn or config.eval_image_size:
        raise ValueError(
            f"{path}: this model has no batch norm and no images. "
            "Remove reset_bn and eval_image_size."
        )
    one_pass = max(1, len(corpus.train) // (batch_size * CONTEXT))
    return dataclasses.replace(config, batch_per_epoch=config.batch_per_epoch or one_pass)
