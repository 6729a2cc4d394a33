"""A scanned nnx transformer with experts learns English bytes, with 8-bit products and weights.

python examples/nnx_experts.py --recipe hbfp8 --steps 300
"""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer
from flax import nnx

import roundel as rd

BYTES, CONTEXT, BATCH, HEADS, EXPERTS = 256, 32, 16, 2, 4


class Experts(nnx.Module):
    """Each token goes through the one feed-forward network that the router likes best."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        init = nnx.initializers.lecun_normal(batch_axis=0)
        self.router = nnx.Linear(width, EXPERTS, rngs=rngs)
        self.up = nnx.Param(init(rngs.params(), (EXPERTS, width, 2 * width)))
        self.down = nnx.Param(init(rngs.params(), (EXPERTS, 2 * width, width)))

    def __call__(self, x: jax.Array) -> jax.Array:
        tokens = x.reshape(-1, x.shape[-1])
        gates = nnx.softmax(self.router(tokens))
        choice = gates.argmax(-1)
        order, sizes = jnp.argsort(choice), jnp.bincount(choice, length=EXPERTS)
        hidden = nnx.gelu(jax.lax.ragged_dot(tokens[order], self.up[...], sizes))
        outputs = jax.lax.ragged_dot(hidden, self.down[...], sizes)[jnp.argsort(order)]
        return (outputs * gates.max(-1, keepdims=True)).reshape(x.shape)


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.experts_norm = nnx.RMSNorm(width, rngs=rngs)
        self.experts = Experts(width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3 * HEADS, -1)
        mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += self.out(mixed.reshape(x.shape))
        return x + self.experts(self.experts_norm(x))


class Transformer(nnx.Module):
    def __init__(self, width: int, depth: int, key: jax.Array) -> None:
        rngs = nnx.Rngs(key)
        self.bytes = nnx.Embed(BYTES, width, rngs=rngs)
        self.positions = nnx.Embed(CONTEXT, width, rngs=rngs)
        keys = jax.random.split(rngs.params(), depth)
        self.blocks = nnx.vmap(lambda key: Block(width, nnx.Rngs(key)))(keys)
        self.head = nnx.Linear(width, BYTES, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.bytes(tokens) + self.positions(jnp.arange(CONTEXT))
        layers = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(layers(x, self.blocks))


def main(recipe: str = "hbfp8", steps: int = 300, width: int = 64, depth: int = 4) -> list[float]:
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
    batches = windows[np.random.default_rng(0).integers(len(windows), size=(steps, BATCH))]
    model = nnx.jit(lambda key: Transformer(width, depth, key))(jax.random.key(0))
    graph, params = nnx.split(model)

    def loss(params: nnx.State, batch: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, params)(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    # The model knows nothing of roundel. Attention stays in float, so that it cannot see ahead.
    rules = [("router", None), ("activations", None), ("*", recipe)]
    quantized = rd.quantize_matmuls(loss, rules)
    # Each layer and each expert gets its own tiles, as if it were a leaf of its own.
    stacked = rd.stacked_axes(loss, params, batches[0])
    tx = optax.chain(rd.bfp_shadow(mantissa_bits=7, stacked=stacked), rd.adam(3e-3))

    @jax.jit
    def step(
        params: nnx.State, state: optax.OptState, batch: jax.Array, number: int
    ) -> tuple[nnx.State, optax.OptState, jax.Array]:
        narrow, key = rd.narrow_params(params, state), jax.random.key(number)
        value, grads = jax.value_and_grad(quantized)(narrow, batch, rounding_key=key)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    print(rd.report_matmuls(loss, rules)(params, jax.ShapeDtypeStruct(batches.shape[1:], "int32")))
    state, losses = jax.jit(tx.init)(params), []
    for number, batch in enumerate(batches):
        params, state, value = step(params, state, batch, number)
        losses.append(float(value))
        if number % 50 == 0 or number == steps - 1:
            print(f"step {number:4}  loss {value:.3f}")
    return losses


if __name__ == "__main__":
    typer.run(main)
