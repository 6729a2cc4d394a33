"""A very small decoder in plain JAX, and its KL divergence computed end to end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import roundel as rd
from roundel.llm.model import LanguageModel

WIDTH, LENGTH, VOCABULARY = 16, 8, 24


def norm(x):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def mixing(params, x):
    """Each token takes the mean of those up to it."""
    means = jnp.cumsum(norm(x) @ params["v"].T, 1) / jnp.arange(1, x.shape[1] + 1)[:, None]
    return means @ params["o"].T


def mlp(params, x):
    x = norm(x)
    return (jax.nn.silu(x @ params["gate"].T) * (x @ params["up"].T)) @ params["down"].T


def sequential(params, x):
    x = x + mixing(params, x)
    return x + mlp(params, x)


def head(params, x):
    return norm(x) @ params["out"].T


def build(apply=sequential, depth=2):
    random = np.random.default_rng(0)

    def matrix(rows, size):
        return (size * random.normal(size=(rows, WIDTH))).astype(np.float32)

    table, out = matrix(VOCABULARY, 1), matrix(VOCABULARY, 0.5)
    blocks = {
        f"layers.{n}": rd.Block(
            apply, {k: matrix(WIDTH, 0.2) for k in ("v", "o", "gate", "up", "down")}
        )
        for n in range(depth)
    }
    return LanguageModel(table.__getitem__, blocks, lambda: rd.Block(head, {"out": out}))


def windows(count, seed=1):
    return np.random.default_rng(seed).integers(VOCABULARY, size=(count, LENGTH), dtype=np.int32)


def divergence(model, weights, tokens):
    """The mean KL divergence from the float model, with `weights` by "block/leaf" in place."""
    plain = {f"{n}/{k}": w for n, block in model.blocks.items() for k, w in block.params.items()}
    return _divergence(
        plain,
        plain | rd.decode(weights),
        model.head().params,
        model.embed(tokens),
        len(model.blocks),
    )


@functools.partial(jax.jit, static_argnums=4)
def _divergence(plain, changed, head_params, x, depth):
    def log_probabilities(params):
        hidden = x
        for n in range(depth):
            own = {k.split("/")[1]: w for k, w in params.items() if k.startswith(f"layers.{n}/")}
            hidden = sequential(own, hidden)
        return jax.nn.log_softmax(head(head_params, hidden))

    wanted, got = log_probabilities(plain), log_probabilities(changed)
    return (jnp.exp(wanted) * (wanted - got)).sum(-1).mean()
