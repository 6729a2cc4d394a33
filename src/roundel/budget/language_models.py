"""What each format would cost each weight of a language model, in KL divergence."""

from collections.abc import Callable, Collection, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from roundel.budget.costs import Costs, format_costs
from roundel.budget.curvature import Curvature, measured, of_block
from roundel.budget.menu import Option
from roundel.learned.layers import Layer
from roundel.learned.probe import Probed, Store, probed_samples
from roundel.learned.taps import Sums, add_to
from roundel.llm.ends import Tables
from roundel.llm.model import LanguageModel
from roundel.llm.planned import Planned
from roundel.llm.settings import Settings

_EVEN_SHARE = 0.5
"""Other text uses other tokens, so this much of a table's cost is spread evenly over its rows."""


def model_costs(
    model: LanguageModel,
    tokens: np.ndarray,
    options: Mapping[str, Collection[Option]],
    settings: Settings,
    store: Store | None = None,
    progress: Callable[[str, float, float], None] = lambda label, done, total: None,
) -> Costs:
    """The estimated nats a token that each option adds, once `quantize_model` has solved for it.

    Args:
      model: the float model.
      tokens: the calibration windows, of which as many are run as the probe takes.
      options: the formats to weigh, by a weight's name with dots, such as "layers.0.up". The
        embedding and the head may be among them.
      settings: those of the solve.
      store: where the blocks' inputs wait for the backward pass.
      progress: as for `quantize_model`.
    """
    progress("Weighing formats", 0, len(options))
    rules = [(f"/{name}", next(filter(None, own))) for name, own in options.items()]
    planned = Planned.of(model, tokens.shape[1], [*rules, ("*", None)], settings)
    costs = Costs()
    for path, curvature in _curvatures(planned, tokens, settings, {} if store is None else store):
        name = path.replace("/", ".")
        costs[name] = format_costs(name, curvature, options[name], settings.needs_data)
        progress("Weighing formats", len(costs), len(options))
    if unknown := sorted(set(options) - set(costs)):
        raise ValueError(f"The cost of an error in {unknown[0]} cannot be told. Skip it by a rule.")
    return costs


def _curvatures(
    planned: Planned, tokens: np.ndarray, settings: Settings, store: Store
) -> Iterator[tuple[str, Curvature]]:
    tables = planned.tables
    model = tables.model if tables else planned.model
    tokens = tokens[probed_samples(model, len(tokens))]
    steps = measured(model, planned.embedded(tokens), jax.random.key(settings.seed), store)
    head = next(steps)
    for step in steps:
        yield from of_block(model, step, len(tokens))
    if tables is None:
        return
    for name, sums in _table_sums(tables, tokens, head, step).items():
        layer = Layer(tables.weights[name], inputs=(1,), outputs=(0,))
        curvature = Curvature.of(layer, tables.values(name), sums, len(tokens))
        seen = curvature.output_costs
        yield name, curvature._replace(output_costs=seen + _EVEN_SHARE * (seen.mean() - seen))


def _table_sums(tables: Tables, tokens: np.ndarray, head: Probed, first: Probed) -> Sums:
    """From the two ends of a backward pass. A tied table has the sum of both."""
    ends, sums = tables.ends, Sums()
    if ends.embedding in tables.weights:
        table = tables.values(ends.embedding)
        for rows, g in tables.row_gradients(table, tokens, first):
            by_row = np.bincount(rows, np.square(g).sum(1), len(table)).astype(np.float32)
            terms = {"weighted": jnp.asarray(g.T @ g), "by_output": jnp.asarray(by_row)}
            add_to(sums, {ends.embedding: terms})
    if head.sums and ends.tied:
        add_to(sums, {ends.embedding: head.sums[ends.head_leaf]})
    elif head.sums:
        sums[ends.head] = head.sums[ends.head_leaf]
    return sums
