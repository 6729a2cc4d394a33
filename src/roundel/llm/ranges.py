"""The largest activations of a quantized language model, from which static scales are set."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.arrays.qarray import QArray, decode
from roundel.llm.model import LanguageModel
from roundel.rewrite.interpreter import Product
from roundel.rewrite.matmuls import replace_matmuls
from roundel.rewrite.sites import Site

_BATCH_TOKENS = 2048


def largest_activations(
    model: LanguageModel,
    changed: Mapping[str, QArray],
    tokens: np.ndarray,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, float]:
    """The largest magnitude that each product meets, with one block in memory at a time.

    Args:
      model: the float model.
      changed: the leaves that take the place of its own, by "block/leaf" or the embedding's name.
      tokens: the calibration windows, [windows, length].
      progress: told the blocks that are done, and how many there are.

    Returns:
      That of a weight's input under "block/leaf", and those of attention's keys and values under
      "block/k" and "block/v".
    """
    size = max(1, _BATCH_TOKENS // tokens.shape[1])
    batches = [tokens[start : start + size] for start in range(0, len(tokens), size)]
    embed: Callable[[np.ndarray], Any] = model.embed
    if model.ends is not None and model.ends.embedding in changed:
        embed = functools.partial(model.ends.embed_with, decode(changed[model.ends.embedding]))
    hidden = [np.asarray(embed(batch)) for batch in batches]

    largest: dict[str, float] = {}
    for done, (name, block) in enumerate(model.blocks.items(), 1):
        params = {leaf: changed.get(f"{name}/{leaf}", x) for leaf, x in block.params.items()}
        params = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), decode(params))
        for index, x in enumerate(hidden):
            output, found = _watched(block.apply, params, x, *block.side_inputs)
            hidden[index] = np.asarray(output)
            for key, amax in jax.device_get(found).items():
                # Unlike max, this keeps a NaN.
                largest[f"{name}/{key}"] = float(np.maximum(amax, largest.get(f"{name}/{key}", 0)))
        progress(done, len(model.blocks))
    return largest


@functools.partial(jax.jit, static_argnums=0)
def _watched(
    apply: Callable[..., Array], params: Mapping[str, Array], *inputs: Any
) -> tuple[Array, dict[str, Array]]:
    """A block's output, and the largest magnitudes of its products' operands."""
    found: dict[str, Array] = {}

    def product(site: Site, lhs: Array, rhs: Array, key: Array | None) -> Array:
        if site.weight:
            watched = dict.fromkeys(site.names, site.ordered((lhs, rhs))[0])
        else:
            operands = zip(site.roles, (lhs, rhs), strict=True)
            watched = {role: x for role, x in operands if role in ("k", "v")}
        for name, x in watched.items():
            found[name] = jnp.maximum(jnp.abs(x).max(), found.get(name, 0))
        return site.plain(lhs, rhs)

    def choose(site: Site) -> Product | None:
        return functools.partial(product, site) if site.weight or site.roles else None

    return replace_matmuls(apply, choose)(params, *inputs), found
