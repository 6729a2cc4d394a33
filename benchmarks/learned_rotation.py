"""Error of an MLP with 4-bit weights and activations, on inputs with outlying channels.

python -m benchmarks.learned_rotation
"""

from typing import Any

import jax
import numpy as np

import roundel as rd

WIDTH, OUTLIERS, OUTLIER_SIZE = 128, 4, 20
FORMAT = rd.Int(4, "channel", full_range=False)


def mlp(params: dict[str, Any], x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ params["up"]) @ params["down"]


def main() -> None:
    random, key, recipe = np.random.default_rng(0), jax.random.key(0), rd.Recipe.uniform(FORMAT)
    up, down = random.standard_normal((2, WIDTH, WIDTH), np.float32) / WIDTH**0.5
    inputs, held_out = random.standard_normal((2, 64, 64, WIDTH), np.float32)
    for x in (inputs, held_out):
        x[..., :OUTLIERS] *= OUTLIER_SIZE
    params = {"up": up, "down": down}
    data, truth = (inputs, mlp(params, inputs)), mlp(params, held_out)

    def report(label: str, params: Any, rotations: Any) -> None:
        output = jax.jit(rd.quantize_matmuls(rd.rotate_inputs(mlp, rotations), recipe))(
            params, held_out
        )
        print(f"| {label} | {np.square(output - truth).sum() / np.square(truth).sum():.2%} |")

    report("none", params, {})
    report("Hadamard", *rd.learn_rotation(mlp, params, *data, recipe, key=key, steps=0))
    rotated, rotations = rd.learn_rotation(mlp, params, *data, recipe, key=key)
    report("learned", rotated, rotations)
    apply = rd.rotate_inputs(mlp, rotations)
    rounded, _ = rd.learn_rounding(apply, rotated, *data, FORMAT, key=key, recipe=recipe)
    report("learned, then learned rounding", rounded, rotations)


if __name__ == "__main__":
    main()
