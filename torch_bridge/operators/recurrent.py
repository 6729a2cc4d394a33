"""LSTM, GRU and plain recurrent layers, as scans. Torch's own rewrite would unroll them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import sigmoid

from torch_bridge.operators.layers import dropout
from torch_bridge.operators.products import linear
from torch_bridge.operators.table import Rule, Table

table = Table()


def _lstm(from_input: Array, from_hidden: Array, state: list[Array]) -> list[Array]:
    admit, forget, candidate, emit = jnp.split(from_input + from_hidden, 4, -1)
    cell = sigmoid(forget) * state[1] + sigmoid(admit) * jnp.tanh(candidate)
    return [sigmoid(emit) * jnp.tanh(cell), cell]


def _gru(from_input: Array, from_hidden: Array, state: list[Array]) -> list[Array]:
    reset, keep, _ = jnp.split(sigmoid(from_input + from_hidden), 3, -1)
    candidate = jnp.tanh(jnp.split(from_input, 3, -1)[2] + reset * jnp.split(from_hidden, 3, -1)[2])
    return [(1 - keep) * candidate + keep * state[0]]


def _one_direction(
    cell: Rule, x: Array, state: list[Array], weights: Sequence[Array], biased: bool, reverse: bool
) -> tuple[list[Array], Array]:
    input_weight, hidden_weight, *rest = weights
    input_bias, hidden_bias, *projection = rest if biased else [None, None, *rest]

    def step(state: list[Array], from_input: Array) -> tuple[list[Array], Array]:
        new = cell(from_input, linear(state[0], hidden_weight, hidden_bias), state)
        state = [part.astype(x.dtype) for part in new]
        for weight in projection:
            state[0] = linear(state[0], weight).astype(x.dtype)
        return state, state[0]

    return lax.scan(step, state, linear(x, input_weight, input_bias), reverse=reverse)


def _layers(cell: Rule) -> Rule:
    def rule(
        x: Array,
        initial: Any,
        weights: Sequence[Array],
        biased: bool,
        depth: int,
        dropout_rate: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
        *,
        key: Array | None,
    ) -> list[Array]:
        x = x.swapaxes(0, 1) if batch_first else x
        initial = initial if isinstance(initial, list) else [initial]
        directions = 1 + bidirectional
        each = len(weights) // (depth * directions)
        finals = []
        for layer in range(depth):
            if layer:
                key = None if key is None else jax.random.fold_in(key, layer)
                x = dropout(x, dropout_rate, train, key=key)
            outputs = []
            for reverse in range(directions):
                index = layer * directions + reverse
                state = [part[index] for part in initial]
                own = weights[index * each : (index + 1) * each]
                final, output = _one_direction(cell, x, state, own, biased, bool(reverse))
                finals.append(final)
                outputs.append(output)
            x = jnp.concatenate(outputs, -1)
        return [x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*finals, strict=True))]

    return rule


table.rule("lstm.input")(_layers(_lstm))
table.rule("gru.input")(_layers(_gru))
table.rule("rnn_tanh.input")(_layers(lambda a, b, state: [jnp.tanh(a + b)]))
table.rule("rnn_relu.input")(_layers(lambda a, b, state: [jax.nn.relu(a + b)]))
