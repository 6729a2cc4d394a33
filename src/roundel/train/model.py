"""A small transformer over bytes, in stock flax layers. It knows nothing of number formats."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import optax
from jaxtyping import Array

CONTEXT = 64
BYTE_VALUES = 256


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, length, width = x.shape
        # Dense layers keep every kernel a matrix, so that the optimizer's tiles are the products'.
        qkv = nn.Dense(3 * width, name="qkv")(nn.LayerNorm(name="attention_norm")(x))
        query, key, value = jnp.split(qkv.reshape(batch, length, 3 * self.heads, -1), 3, axis=2)
        mixed = nn.dot_product_attention(query, key, value, mask=nn.make_causal_mask(x[..., 0]))
        x += nn.Dense(width, name="out")(mixed.reshape(x.shape))
        hidden = nn.Dense(4 * width, name="up")(nn.LayerNorm(name="mlp_norm")(x))
        return x + nn.Dense(width, name="down")(nn.gelu(hidden))


class Transformer(nn.Module):
    width: int = 128
    depth: int = 2
    heads: int = 4

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(BYTE_VALUES, self.width, name="bytes")(tokens)
        x += nn.Embed(CONTEXT, self.width, name="positions")(jnp.arange(tokens.shape[1]))
        for index in range(self.depth):
            x = Block(self.heads, name=f"block{index}")(x)
        return nn.Dense(BYTE_VALUES, name="head")(nn.LayerNorm(name="final_norm")(x))

    @nn.nowrap
    def losses(self, params: Any, windows: Array) -> Array:
        """Each window's mean cross-entropy of the next byte, in nats."""
        tokens = windows.astype(jnp.int32)
        logits: Any = self.apply({"params": params}, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(1)
