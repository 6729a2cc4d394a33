"""Quantizing the embedding and the head: tables with a row for each token.

A row of the head meets the last hidden state x, and its error counts where its token is likely: its
Hessian is Σ p (1 - p) x xᵀ over the text. A row of the embedding is itself a hidden state, so its
Hessian is the Fisher matrix at the first block's input. A tied row has the sum of both. Like rows
occur in like places, so each cluster of them shares a Hessian, and is solved as a layer of its own.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from roundel.arrays.qarray import PARTS, QArray
from roundel.learned import solver
from roundel.learned.config import RoundingConfig
from roundel.learned.descent import fallback_warning
from roundel.learned.layers import Layer
from roundel.learned.paths import Model
from roundel.learned.planning import Survey, plan
from roundel.learned.probe import Probed, Store, backward
from roundel.learned.samples import Samples
from roundel.learned.streams import Stream
from roundel.learned.taps import gram
from roundel.learned.weights import Weight
from roundel.llm.model import Ends
from roundel.rules import Rules, as_rules, matches

_HALVINGS, _FEWEST_ROWS = 4, 256
_POOLED = 0.5
"""The part in a cluster's Hessian of all clusters' sum, which rests on more tokens."""


def split_rules(
    ends: Ends | None, format_or_rules: Any, leaves: Iterable[str]
) -> tuple[Rules[Any], dict[str, Any]]:
    """The blocks' rules, and each end's format. A rule is an end's if it names none of `leaves`."""
    rules, leaves = as_rules(format_or_rules), list(leaves)
    if ends is None:
        return rules, {}
    kept, chosen = [], dict[str, Any]()
    for pattern, value in rules.pairs:
        named = [name for name in (ends.embedding, ends.head) if matches(pattern, name)]
        if not named or any(matches(pattern, leaf) for leaf in leaves):
            kept.append((pattern, value))
        else:
            chosen = dict.fromkeys(named, value) | chosen
    if ends.tied and ends.head in chosen:
        head = chosen.pop(ends.head)
        if str(chosen.setdefault(ends.embedding, head)) != str(head):
            raise ValueError(
                f"The embedding and the head are one tied matrix, so it cannot be both "
                f"{chosen[ends.embedding]} and {head}. Give it one format."
            )
    return Rules(kept or [("*", None)]), {n: x for n, x in chosen.items() if x is not None}


class Tables(NamedTuple):
    """The ends that are to be quantized, and the model whose backward pass measures them."""

    ends: Ends
    weights: dict[str, Weight]
    model: Model

    @classmethod
    def planned(cls, ends: Ends, formats: dict[str, Any], model: Model, head: Survey) -> "Tables":
        weights = {}
        for name, format in formats.items():
            shape = head.leaves[ends.head_leaf].shape if name == ends.head else ends.table().shape
            x = Samples(jax.ShapeDtypeStruct((1, shape[1]), np.float32))
            survey = Survey.of(_product, {name: np.broadcast_to(np.float32(0), shape)}, x)
            (weights[name],) = plan({"": survey}, format, None, RoundingConfig(steps=0))[""].weights
        layers: tuple[Layer, ...] = ()
        if weight := weights.get(ends.embedding if ends.tied else ends.head):
            layers = (Layer(dataclasses.replace(weight, name=ends.head_leaf), (1,), (0,)),)
        return cls(ends, weights, dataclasses.replace(model, head_layers=layers))

    def values(self, name: str) -> np.ndarray:
        if name == self.ends.embedding:
            return np.asarray(self.ends.table())
        return np.asarray(self.model.loaded_head()[1][self.ends.head_leaf])

    def nearest(self) -> dict[str, QArray]:
        def rounded(weight: Weight, table: np.ndarray) -> QArray:
            clusters, largest = _clusters(weight, table), float(np.abs(table).max())
            part = _part(weight, clusters.shape[1])
            solutions = (solver.nearest(part, table[rows], largest) for rows in clusters)
            return _joined(weight, clusters, [jax.device_get(x.stored) for x in solutions])

        return {name: rounded(x, self.values(name)) for name, x in self.weights.items()}

    def solved(
        self,
        tokens: np.ndarray,
        stream: Stream,
        key: Array,
        store: Store,
        warn: Callable[[str], None],
    ) -> dict[str, QArray]:
        """Each table, from a backward pass on `tokens`, whose embeddings are in `stream`."""
        ends, of_head = self.ends, self.ends.embedding if self.ends.tied else self.ends.head
        tables = {name: self.values(name) for name in self.weights}
        if ends.head in tables:
            tables[ends.head] = self._centred(tables[ends.head], stream)
        clusters = {name: _clusters(self.weights[name], x) for name, x in tables.items()}
        members = {name: _members(own, len(tables[name])) for name, own in clusters.items()}
        hessians = dict.fromkeys(tables, np.zeros((), np.float32))

        fits = {name: dataclasses.replace(x, layers=()) for name, x in self.model.fits.items()}
        measure = Partial(_ClusterSums(self.model.precision), members.get(of_head))
        passes = backward(dataclasses.replace(self.model, fits=fits), stream, key, measure, store)
        if at_head := next(passes).sums:
            hessians[of_head] = np.asarray(at_head[ends.head_leaf]["hessians"])
        if ends.embedding in tables:
            for step in passes:
                first = step
            for rows, g in self.row_gradients(tables[ends.embedding], tokens, first):
                own = members[ends.embedding][rows].T.astype(bool)
                sums = np.stack([g[each].T @ g[each] for each in own])
                hessians[ends.embedding] = hessians[ends.embedding] + sums
        return {
            n: self._by_cluster(n, x, clusters[n], hessians[n], warn) for n, x in tables.items()
        }

    def _by_cluster(
        self,
        name: str,
        table: np.ndarray,
        clusters: np.ndarray,
        hessians: np.ndarray,
        warn: Callable[[str], None],
    ) -> QArray:
        weight, config, parts, failed = self.weights[name], self.model.config, [], False
        solve = functools.partial(
            solver.solve,
            Layer(_part(weight, clusters.shape[1]), (1,)),
            largest=float(np.abs(table).max()),
            steps=config.solver_steps,
            precision=self.model.precision,
        )
        own, pooled = _unit_trace(hessians), _unit_trace(hessians.sum(0, keepdims=True))
        for rows, hessian in zip(clusters, own + _POOLED * (pooled - own), strict=True):
            solution = solve(table[rows], solver.Problem(hessian))
            parts.append(jax.device_get(solution.stored))
            failed |= bool(solution.failed)
        if failed:
            warn(fallback_warning([name], "its Hessian is zero, or not finite"))
        return _joined(weight, clusters, parts)

    def row_gradients(
        self, table: np.ndarray, tokens: np.ndarray, first: Probed
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each batch, the rows that it looks up, and the noise that reaches them."""
        size, on_device = self.model.config.batch_size, jnp.asarray(table)
        for start in range(0, len(tokens), size):
            ids, gradients = tokens[start : start + size], first.upstream[start : start + size]
            pulled = _pulled(self.ends.embed_with, on_device, ids, gradients)
            yield np.unique(ids), np.asarray(pulled)[np.unique(ids)]

    def _centred(self, table: np.ndarray, stream: Stream) -> np.ndarray:
        """Less its mean row, which adds the same to all logits. Not so, if the head caps them."""
        objective, params, side_inputs = self.model.loaded_head()
        batch, centred = stream.take(slice(1)).samples(side_inputs), table - table.mean(0)
        before, after = (
            jax.nn.log_softmax(objective.head.output(own, batch, None, None))
            for own in (params, params | {self.ends.head_leaf: centred})
        )
        return centred if np.allclose(before, after, atol=1e-3) else table


@dataclasses.dataclass(frozen=True)
class _ClusterSums:
    precision: str

    def __call__(
        self, members: Array, layer: Layer, x: Array, g: Array, sent: PyTree
    ) -> dict[str, Array]:
        # The square of the noise at a logit has the mean p (1 - p).
        weights = jnp.matmul(jnp.square(g), members, precision="highest")
        hessians = [gram(x * jnp.sqrt(own[:, None]), self.precision) for own in weights.T]
        return {"hessians": jnp.stack(hessians)}


def _product(params: dict[str, Array], x: Array) -> Array:
    (table,) = params.values()
    return x @ table.T


@functools.partial(jax.jit, static_argnums=0)
def _pulled(embed_with: Any, table: Array, tokens: Array, gradients: Array) -> Array:
    return jax.vjp(lambda table: embed_with(table, tokens), table)[1](gradients)[0]


def _clusters(weight: Weight, table: np.ndarray) -> np.ndarray:
    """Rows by cluster, [clusters, rows]: each is halved again, across its direction of most spread.

    There is only one if the format's blocks or bytes cross rows. A few rows may be there twice.
    """
    halvings = int(np.clip(np.log2(len(table) / _FEWEST_ROWS), 0, _HALVINGS))
    size = -(-len(table) // 2**halvings)
    shapes = jax.eval_shape(lambda x: solver.nearest(_part(weight, size), x).stored, table[:size])
    if any(x.shape[:1] not in ((), (size,)) for x in jax.tree.leaves(shapes)):
        return np.arange(len(table))[None]

    def halved(rows: np.ndarray) -> np.ndarray:
        some = table[rows[:: max(1, len(rows) // 4096)]]
        some = some - some.mean(0)
        direction = some[0]
        for _ in range(16):  # Power iteration.
            direction = some.T @ (some @ direction)
            direction /= np.linalg.norm(direction) or 1
        return rows[np.argsort((table @ direction)[rows], kind="stable")].reshape(2, -1)

    clusters = np.resize(np.arange(len(table)), (1, size << halvings))
    for _ in range(halvings):
        clusters = np.concatenate([halved(rows) for rows in clusters])
    return clusters


def _members(clusters: np.ndarray, count: int) -> np.ndarray:
    """[rows, clusters]: 1 where a row is in a cluster."""
    members = np.zeros((count, len(clusters)), np.float32)
    members[clusters, np.arange(len(clusters))[:, None]] = 1
    return members


def _part(weight: Weight, rows: int) -> Weight:
    return dataclasses.replace(weight, shape=(rows, weight.shape[1]))


def _unit_trace(hessians: np.ndarray) -> np.ndarray:
    return hessians / (np.einsum("kii->k", hessians)[:, None, None] + 1e-30)


def _joined(weight: Weight, clusters: np.ndarray, parts: list[QArray]) -> QArray:
    """The table, from each cluster's rows."""
    if len(parts) == 1:
        return parts[0]
    _, places = np.unique(clusters, return_index=True)
    fields: dict[str, Any] = {}
    for field in (field for field in PARTS if getattr(parts[0], field) is not None):
        arrays = [getattr(part, field) for part in parts]
        # A scalar is the tensor's scale, which they share, or says whether a value was NaN.
        fields[field] = np.concatenate(arrays)[places] if arrays[0].ndim else np.max(arrays)
    return dataclasses.replace(parts[0], item_shape=weight.shape, **fields)
