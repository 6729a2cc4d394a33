"""Stock flax models trained in HBFP8, beside the same runs in float32.

python -m benchmarks.stock_models resnet
python -m benchmarks.stock_models lstm --text FILE
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import roundel as rd

Batch = tuple[np.ndarray, np.ndarray]
WINDOW = 64


class ResNet(nn.Module):
    """A stem, a residual block at 8 x 8 and one at 4 x 4, with batch norm and dropout."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=0.9)
        conv = functools.partial(nn.Conv, use_bias=False)
        x = nn.relu(norm()(conv(16, (3, 3))(x)))
        for width, stride in [(16, 1), (32, 2)]:
            y = nn.relu(norm()(conv(width, (3, 3), stride)(x)))
            y = norm()(conv(width, (3, 3))(y))
            x = nn.relu(y + (x if stride == 1 else norm()(conv(width, (1, 1), stride)(x))))
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not train)(x.mean((1, 2))))


class LSTM(nn.Module):
    """Predicts the next byte."""

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        return nn.Dense(256)(nn.RNN(nn.OptimizedLSTMCell(128))(nn.Embed(256, 32)(tokens)))


@dataclasses.dataclass(frozen=True)
class Task:
    model: nn.Module
    batches: Callable[[np.random.Generator], Batch]
    held_out: Batch
    steps: int
    learning_rate: float

    def loss(self, params: Any, state: Any, batch: Batch, key: Any, train: bool) -> Any:
        logits, state = self.model.apply(
            {"params": params, **state}, batch[0], train, rngs=key, mutable=["batch_stats"]
        )
        errors = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
        return errors.mean(), (state, jnp.mean(logits.argmax(-1) == batch[1]))


class Run(NamedTuple):
    """A trained model, with its figures on the held-out data."""

    loss: float
    accuracy: float
    params: Any
    state: Any


def digits() -> Task:
    images, labels = load_digits(return_X_y=True)
    images = (images.reshape(-1, 8, 8, 1) / 8 - 1).astype(np.float32)
    x, test_x, y, test_y = train_test_split(
        images, labels, test_size=0.4, random_state=0, stratify=labels
    )

    def batch(rng: np.random.Generator) -> Batch:
        chosen = rng.choice(len(x), 64, replace=False)
        return x[chosen], y[chosen]

    return Task(ResNet(), batch, (test_x, test_y), steps=600, learning_rate=5e-3)


def text(path: Path) -> Task:
    data = np.frombuffer(path.read_bytes(), np.uint8).astype(np.int32)
    if len(data) < 20 * WINDOW:
        raise SystemExit(f"{path} has {len(data)} bytes. Give a text of {20 * WINDOW} or more.")
    cut = len(data) * 9 // 10

    def windows(starts: np.ndarray) -> Batch:
        spans = data[starts[:, None] + np.arange(WINDOW + 1)]
        return spans[:, :-1], spans[:, 1:]

    def batch(rng: np.random.Generator) -> Batch:
        return windows(rng.integers(cut - WINDOW, size=16))

    held_out = windows(np.arange(cut, len(data) - WINDOW, WINDOW)[:1024])
    return Task(LSTM(), batch, held_out, steps=1000, learning_rate=1e-2)


def runs(task: Task, recipe: str | None, seeds: int) -> Iterator[Run]:
    """One run for each seed, which fixes the start, the batches and dropout."""

    def objective(params: Any, state: Any, batch: Batch, key: Any, train: bool) -> Any:
        dropout_key, rounding_key = jax.random.split(key)
        if recipe is None:
            return task.loss(params, state, batch, dropout_key, train)
        quantized = rd.quantize_matmuls(task.loss, recipe)
        return quantized(params, state, batch, dropout_key, train, rounding_key=rounding_key)

    schedule = optax.warmup_cosine_decay_schedule(
        0, task.learning_rate, task.steps // 20, task.steps
    )
    optimizer = optax.adam(schedule)
    if recipe is not None:
        optimizer = rd.with_shadow(optimizer, rd.BFP(7, (32, 32)), rd.BFP(15, (32, 32)))

    @jax.jit
    def start(key: Any) -> Any:
        state = task.model.init(key, task.held_out[0][:1], False)
        params = state.pop("params")
        return params, state, optimizer.init(params), key

    @jax.jit
    def step(params: Any, state: Any, optimizer_state: Any, key: Any, batch: Batch) -> Any:
        key, now = jax.random.split(key)
        gradient = jax.grad(objective, has_aux=True)
        grads, (state, _) = gradient(params, state, batch, key=now, train=True)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return optax.apply_updates(params, updates), state, optimizer_state, key

    evaluate = jax.jit(functools.partial(objective, train=False))
    for seed in range(seeds):
        rng, carry = np.random.default_rng(seed), start(jax.random.key(seed))
        for _ in range(task.steps):
            carry = step(*carry, task.batches(rng))
        params, state, _, key = carry
        value, (_, accuracy) = evaluate(params, state, task.held_out, key=key)
        yield Run(float(value), float(accuracy), params, state)


def compare(task: Task, seeds: int) -> None:
    means = []
    for recipe in (None, "hbfp8"):
        results = np.array([(run.loss, run.accuracy) for run in runs(task, recipe, seeds)])
        means.append(results.mean(0))
        each = ", ".join(f"{loss:.4f} ({accuracy:.2%})" for loss, accuracy in results)
        print(
            f"{recipe or 'float32':8} loss {means[-1][0]:.4f}, accuracy {means[-1][1]:.2%}: {each}"
        )
    (plain_loss, plain_accuracy), (loss, accuracy) = means
    points = 100 * (accuracy - plain_accuracy)
    print(f"difference: {loss / plain_loss - 1:+.2%} of the loss, {points:+.2f} points of accuracy")


def report(task: Task, plot: Path) -> None:
    (run,) = runs(task, None, seeds=1)
    reporter = rd.report_matmuls(task.loss, "hbfp8", compare=["mxfp8", "fp8", "nvfp4", "mxfp4"])
    batch = task.batches(np.random.default_rng(1))
    found = reporter(run.params, run.state, batch, jax.random.key(0), True)
    print(found)
    found.plot(plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["resnet", "lstm"])
    parser.add_argument("--text", type=Path, help="the LSTM's text; the last tenth is held out")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="only train in float32, and plot its report")
    options = parser.parse_args()
    if (options.model == "lstm") != (options.text is not None):
        parser.error("--text goes with the LSTM, which needs it.")
    task = digits() if options.model == "resnet" else text(options.text)
    if options.plot is None:
        compare(task, options.seeds)
    else:
        report(task, options.plot)


if __name__ == "__main__":
    main()
