"""All that quantization knows of a language model."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike

from roundel.learned.paths import Block


class Ends(NamedTuple):
    """The embedding and the head: two matrices of shape [vocabulary, width], or one if tied.

    Attributes:
      embedding: the name of the embedding's weight, such as "model.embed_tokens.weight".
      head: the name of the head's weight, such as "lm_head.weight", even if it is tied.
      head_leaf: the key of that weight in `head().params`.
      tied: whether both are one matrix. A checkpoint stores it under the embedding's name.
      table: loads the embedding's matrix, in float32.
      embed_with: `embed_with(table, tokens)` is the model's `embed` with another matrix. It is a
        JAX function, so it can be compiled, and differentiated with respect to the matrix.
    """

    embedding: str
    head: str
    head_leaf: str
    tied: bool
    table: Callable[[], np.ndarray]
    embed_with: Callable[[ArrayLike, ArrayLike], Array]


class LanguageModel(NamedTuple):
    """A causal decoder, for windows of one length and batches of any size.

    Attributes:
      embed: from tokens [batch, length] to the first block's float32 input [batch, length, width].
      blocks: in the order in which they run. Each maps float32 hidden states to the next ones, and
        has a flat dict of float32 parameters. The mapping may load a block each time it is asked.
      head: loads what maps the last hidden states to logits [batch, length, vocabulary].
      ends: the weights of the embedding and the head, or None if they cannot be quantized.
    """

    embed: Callable[[np.ndarray], np.ndarray]
    blocks: Mapping[str, Block]
    head: Callable[[], Block]
    ends: Ends | None = None
