"""The pretrained blocks and real inputs that the benchmarks of learned rounding share."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from sklearn.datasets import load_sample_images

import roundel as rd
import torch_bridge

LANGUAGE_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M", "microsoft/resnet-50"
BATCH, SAMPLES, HELD_OUT, TOKENS = 4, 128, 32, 256


@dataclasses.dataclass(frozen=True)
class Problem:
    """A block, with its inputs and float outputs for tuning and for scoring."""

    apply: Callable[..., jax.Array]
    params: dict[str, jax.Array]
    inputs: jax.Array
    targets: jax.Array
    held_out_inputs: jax.Array
    held_out_targets: jax.Array

    @classmethod
    def of(cls, apply: Callable[..., jax.Array], params: Any, inputs: torch.Tensor) -> "Problem":
        apply, x = jax.jit(apply), torch_bridge.to_jax(inputs)
        y = _in_batches(apply, params, x)
        return cls(apply, params, x[:SAMPLES], y[:SAMPLES], x[SAMPLES:], y[SAMPLES:])

    def learn(self, format: Any, config: rd.RoundingConfig, seed: int = 0) -> Any:
        data = (self.inputs, self.targets)
        key = jax.random.key(seed)
        return rd.learn_rounding(self.apply, self.params, *data, format, key=key, config=config)[0]

    def error(self, params: Any) -> float:
        """The held-out squared error, as a share of the float outputs' energy."""
        outputs = _in_batches(self.apply, rd.decode(params), self.held_out_inputs)
        truth = self.held_out_targets
        return float(jnp.square(outputs - truth).sum() / jnp.square(truth).sum())


def language_model(depth: int) -> Any:
    """The language model, cut after `depth` blocks."""
    transformers.logging.set_verbosity_error()
    return transformers.AutoModelForCausalLM.from_pretrained(
        LANGUAGE_MODEL, num_hidden_layers=depth, dtype=torch.float32, use_cache=False
    ).eval()


def windows(text: Path) -> torch.Tensor:
    """The text's first windows: those for tuning, then those held out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    tokens = tokenizer(text.read_text("utf-8"), add_special_tokens=False)["input_ids"]
    return torch.tensor(tokens[: (SAMPLES + HELD_OUT) * TOKENS]).reshape(-1, TOKENS)


def language_block(text: Path, index: int = 0) -> Problem:
    model = language_model(index + 1).model
    return _problem(model, model.layers[index], windows(text))


def vision_block() -> Problem:
    """The second bottleneck of ResNet-50's second stage, on crops of two photographs.

    Tuning sees the photographs' upper halves, and scoring their lower halves.
    """
    model = transformers.AutoModel.from_pretrained(VISION_MODEL).eval()
    del model.encoder.stages[2:]
    photos, random, side = np.stack(load_sample_images().images), np.random.default_rng(0), 112
    half, crops = photos.shape[1] // 2, []
    for index in range(SAMPLES + HELD_OUT):
        top = random.integers(half - side) + half * (index >= SAMPLES)
        left = random.integers(photos.shape[2] - side)
        crops.append(photos[index % 2, top : top + side, left : left + side])
    pixels = (np.stack(crops) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    images = torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2)
    return _problem(model, model.encoder.stages[1].layers[1], images)


def _problem(model: torch.nn.Module, block: torch.nn.Module, samples: torch.Tensor) -> Problem:
    calls = []

    def record(_: Any, args: Any, kwargs: Any) -> None:
        calls.append((args[0].clone(), kwargs))

    with block.register_forward_pre_hook(record, with_kwargs=True), torch.no_grad():
        for batch in samples.split(BATCH):
            model(batch)
    example, kwargs = calls[0]
    apply, params = torch_bridge.module_to_jax(block, (example,), kwargs)
    side = torch_bridge.to_jax(kwargs)
    inputs = torch.cat([x for x, _ in calls])
    return Problem.of(lambda params, x: apply(params, x, **side), params, inputs)


def _in_batches(apply: Callable[..., jax.Array], params: Any, x: jax.Array) -> jax.Array:
    return jnp.concatenate([apply(params, x[i : i + BATCH]) for i in range(0, len(x), BATCH)])
