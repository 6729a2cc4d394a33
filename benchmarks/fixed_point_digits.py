"""A convolutional network on scikit-learn's digits, with everything in 8-bit fixed point.

Run as `python -m benchmarks.fixed_point_digits`. It prints the accuracy on held-out images.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from sklearn.datasets import load_digits

import roundel as rd

WEIGHTS, MOMENTUM = rd.FixedPoint(8, 4), rd.FixedPoint(8, 5)
ACTIVATIONS, GRADIENTS = rd.FixedPoint(8, 3), rd.FixedPoint(8, 7)
BATCH, TRAINING_IMAGES = 32, 1400
# The roundings of the backward pass and of the optimizer.
ROUNDINGS = {
    "float32": (None, None),
    "nearest": (rd.nearest, rd.nearest),
    "stochastic gradients": (rd.stochastic, rd.nearest),
    "stochastic": (rd.stochastic, rd.stochastic),
}


class Network(linen.Module):
    """`rounding` is that of the backward pass; None is flax's float layers."""

    rounding: Any

    @linen.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        layers: Any = linen
        formats = {}
        if self.rounding is not None:
            layers = rd.fixed_point
            output = rd.Quantizer(ACTIVATIONS, gradient=rd.Quantizer(GRADIENTS, self.rounding))
            formats = {"format": output, "param_format": WEIGHTS}
        for features, stride in [(8, 1), (16, 2)]:
            x = layers.Conv(features, (3, 3), stride, use_bias=False, **formats)(x)
            x = linen.relu(layers.BatchNorm(not train, momentum=0.9, **formats)(x))
        return layers.Dense(10, **formats)(x.reshape(len(x), -1))


def trainer(backward: Any, rounding: Any, steps: int) -> Callable[[float, int], jax.Array]:
    """A function from a learning rate and a seed to the accuracy after `steps` steps."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = np.float32(digits.images[order, ..., None] / 16), digits.target[order]
    model = Network(backward)

    def loss(params: Any, stats: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        draw, noise = jax.random.split(key)
        batch = jax.random.randint(draw, (BATCH,), 0, TRAINING_IMAGES)
        logits, stats = model.apply(
            {"params": params, **stats},
            jnp.asarray(images)[batch],
            train=True,
            rngs={"rounding": noise},
            mutable=["batch_stats"],
        )
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.asarray(labels)[batch])
        return losses.mean(), stats

    def step(tx: optax.GradientTransformation, carry: Any, key: jax.Array) -> tuple[Any, None]:
        params, stats, state = carry
        grads, stats = jax.grad(loss, has_aux=True)(params, stats, key)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), stats, state), None

    @jax.jit
    def accuracy(rate: float, seed: int) -> jax.Array:
        tx = rd.sgd(rate, 0.5)
        if rounding is not None:
            tx = rd.fixed_point_sgd(rate, WEIGHTS, 0.5, momentum_format=MOMENTUM, rounding=rounding)
        keys = jax.random.split(jax.random.key(seed), steps + 1)
        stats = dict(model.init(keys[0], images[:1], train=False))
        params = stats.pop("params")
        start = (params, stats, tx.init(params))
        (params, stats, _), _ = jax.lax.scan(functools.partial(step, tx), start, keys[1:])
        held_out = jax.lax.optimization_barrier(images[TRAINING_IMAGES:])
        variables = {"params": params, **stats}
        logits = model.apply(variables, held_out, train=False, rngs={"rounding": keys[0]})
        return jnp.mean(logits.argmax(-1) == labels[TRAINING_IMAGES:])

    return accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.01, 0.03, 0.1, 0.3])
    args = parser.parse_args()
    print(f"{'learning rate':22}" + "".join(f"{rate:>16}" for rate in args.rates))
    for name, roundings in ROUNDINGS.items():
        accuracy = trainer(*roundings, args.steps)
        runs = 100 * np.array([[accuracy(r, s) for s in range(args.seeds)] for r in args.rates])
        print(f"{name:22}" + "".join(f"{row.mean():9.1f} ± {row.std():4.1f}" for row in runs))


if __name__ == "__main__":
    main()
