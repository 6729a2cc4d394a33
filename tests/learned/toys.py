"""Small blocks and data that the tests share, so that they share compilations too."""

import jax
import numpy as np

import roundel as rd

KEY = jax.random.key(0)
WIDTH = 32


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def correlated(seed, *shape):
    """Features that depend on each other, without which nearest rounding is already the best."""
    strengths = np.geomspace(1, 1e-5, shape[-1], dtype=np.float32)[:, None]
    return (
        normal(
            seed,
            *shape,
        )
        @ (normal(99, shape[-1], shape[-1]) * strengths)
        / 2
    )


def layer(params, x):
    return x @ params["w"] + params["bias"]


def layer_params(seed=0):
    return {"w": normal(seed, WIDTH, WIDTH) / 6, "bias": normal(seed + 1, WIDTH)}


PARAMS = layer_params()
INPUTS, HELD_OUT = correlated(2, 2, 32, 8, WIDTH)
TARGETS = layer(PARAMS, INPUTS)
PLAIN = rd.RoundingConfig(steps=60, start="nearest", precision="float32")


def learn(format="int3-g16", config=PLAIN, params=PARAMS, inputs=INPUTS, key=KEY, **options):
    targets = options.pop("targets", None)
    targets = layer(params, inputs) if targets is None else targets
    return rd.learn_rounding(
        layer, params, inputs, targets, format, key=key, config=config, **options
    )


def error(params, x=HELD_OUT, truth=PARAMS):
    decoded = jax.tree.map(np.asarray, rd.decode(params))
    return np.mean(np.square(layer(decoded, x) - layer(truth, x)))


def nearest(format, params=PARAMS):
    return params | {"w": rd.encode(params["w"], format, axis=-1 if "hbfp" in format else 0)}


def same_bits(first, second):
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)


class Disk(dict):
    """A store that goes through files, and is full after `room` writes."""

    def __init__(self, folder, room):
        self.path, self.room = folder / "entry.safetensors", room

    def __setitem__(self, key, value):
        if not self.room:
            raise OSError("No space left on device")
        self.room -= 1
        rd.save(self.path, value)
        super().__setitem__(key, rd.load(self.path))
