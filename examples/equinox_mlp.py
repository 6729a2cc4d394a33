"""An equinox network learns two spirals in 4-bit products, and is saved in 8 bits.

python examples/equinox_mlp.py --recipe nvfp4 --out spirals.safetensors
"""

from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import typer

import roundel as rd

STORED = "mxfp8"


def spirals(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    labels, radius = rng.integers(2, size=count), rng.uniform(0.2, 2, count)
    angle = 3 * radius + np.pi * labels
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1, dtype="float32"), labels


def loss(model: eqx.nn.MLP, points: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(points), labels).mean()


def main(recipe: str = "nvfp4", steps: int = 300, out: Path = Path("spirals.safetensors")) -> float:
    model = eqx.filter_jit(eqx.nn.MLP)(2, 2, width_size=64, depth=2, key=jax.random.key(0))
    # The first and last layers are too thin for blocks, and stay in float.
    quantized = rd.quantize_matmuls(loss, [("layers.1", recipe), ("*", None)])
    tx = rd.adam(1e-2)

    @eqx.filter_jit
    def step(
        model: eqx.nn.MLP, state: optax.OptState, batch: tuple[jax.Array, ...], key: jax.Array
    ) -> tuple[eqx.nn.MLP, optax.OptState, jax.Array]:
        value, grads = eqx.filter_value_and_grad(quantized)(model, *batch, rounding_key=key)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, value

    state = jax.jit(tx.init)(eqx.filter(model, eqx.is_array))
    for number in range(steps):
        model, state, value = step(model, state, spirals(128, number), jax.random.key(number))
        if number % 50 == 0 or number == steps - 1:
            print(f"step {number:4}  loss {value:.3f}")

    # Store the hidden layer as codes, and score what comes back from the file.
    weights, rest = eqx.partition(model, eqx.is_array)
    rd.save(out, eqx.tree_at(lambda m: m.layers[1].weight, weights, replace_fn=encoded))
    loaded = eqx.combine(rd.decode(rd.load(out, like=weights)), rest)
    points, labels = spirals(1000, seed=steps)
    accuracy = float(np.mean(np.argmax(jax.jit(jax.vmap(loaded))(points), 1) == labels))
    print(f"{out} has {out.stat().st_size:,} bytes, and is right on {accuracy:.1%} of new points.")
    return accuracy


def encoded(weight: jax.Array) -> rd.QArray:
    return rd.encode(weight, STORED)


if __name__ == "__main__":
    typer.run(main)
