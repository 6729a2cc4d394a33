"""Choosing each weight's format, so that a model fits a budget and loses least."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jaxtyping import Array, PyTree

from roundel.arrays import noise
from roundel.budget.allocation import Allocation
from roundel.budget.costs import Costs, format_costs
from roundel.budget.curvature import measured, of_block
from roundel.budget.limits import Limit
from roundel.budget.menu import Menu, Option, stored_bytes
from roundel.formats.base import Format
from roundel.formats.names import FormatLike, as_format
from roundel.learned.config import RoundingConfig
from roundel.learned.fit import Fit
from roundel.learned.heads import Head
from roundel.learned.paths import Block, Model
from roundel.learned.planning import checked_config, plan
from roundel.learned.probe import probed_samples
from roundel.learned.samples import Samples
from roundel.learned.streams import Stream
from roundel.learned.weights import Weight
from roundel.rules import Rules, RulesLike, as_rules

Candidates: TypeAlias = Sequence[FormatLike] | RulesLike[Sequence[FormatLike] | FormatLike | None]

_READ_BY_THE_PROBE = ("batch_size", "probe_size", "precision", "loss")


def choose_formats(
    apply: Callable[..., Any],
    params: PyTree,
    inputs: PyTree,
    formats: Candidates,
    *,
    key: Array,
    size: int | str | None = None,
    bits: float | None = None,
    alike: Sequence[Sequence[str]] = (),
    head: Head | None = None,
    config: RoundingConfig | None = None,
    side_inputs: Sequence[Any] = (),
    mask: PyTree = None,
) -> Allocation:
    """Give each weight the format that harms the output least, within a budget.

    It runs some samples forward and back once, and solves for no weight. Call it outside `jit`.

    Args:
      apply: as for `learn_rounding`.
      params: any pytree.
      inputs: a pytree of arrays with samples on axis 0.
      formats: a list to choose from. Or rules, which give a weight such a list, one format that it
        must have, or None to leave it in float.
      key: chooses the noise that is sent back.
      size: the most that all of `params` may take, in bytes or as a text such as "92MB".
      bits: in place of `size`, the most bits that a quantized weight may take on average.
      alike: sets of names, such as `[("query", "key", "value")]`. Weights whose paths differ only
        in which of a set's names they have get the same format.
      head: what follows `apply`, and stays in float. If it gives logits, a cost is a KL divergence.
        Without one, it is the config's loss on the output.
      config: the settings that the weights are then to be rounded with.
      side_inputs: as for `learn_rounding`.
      mask: as for `learn_rounding`.

    Returns:
      An `Allocation`, whose `rules` are for `learn_rounding`.

    >>> w, x = jax.random.normal(jax.random.key(0), (2, 32, 32))
    >>> apply = lambda params, x: x @ params["loud"] + 0.1 * x @ params["quiet"]
    >>> params, formats = {"loud": w, "quiet": w}, ["int2-g32", "int4-g32"]
    >>> print(choose_formats(apply, params, x, formats, bits=3.5, key=jax.random.key(1)))
    loud: int4-g32
    quiet: int2-g32
    ...
    """
    limit, samples = Limit.of(size, bits), Samples.checked(inputs, mask=mask)
    blocks = {"": Block(apply, params, tuple(side_inputs))}
    return _chosen(blocks, samples, formats, key, limit, alike, head, config)


def choose_block_formats(
    blocks: Mapping[str, Block] | Sequence[Block],
    inputs: PyTree,
    formats: Candidates,
    *,
    key: Array,
    size: int | str | None = None,
    bits: float | None = None,
    alike: Sequence[Sequence[str]] = (),
    head: Head | None = None,
    config: RoundingConfig | None = None,
    mask: PyTree = None,
) -> Allocation:
    """`choose_formats` for a chain of blocks, of which one is held at a time.

    Args:
      blocks: as for `learn_blocks`. Rules see `name/leaf`.
      inputs: those of the first block.
      formats: as for `choose_formats`.
      key: chooses the noise that is sent back.
      size: the most that the parameters of all blocks may take.
      bits: as for `choose_formats`.
      alike: as for `choose_formats`.
      head: what follows the last block.
      config: the settings that the weights are then to be rounded with.
      mask: as for `learn_blocks`.

    Returns:
      An `Allocation`, whose `rules` are for `learn_blocks`.
    """
    limit, samples = Limit.of(size, bits), Samples.checked(inputs, mask=mask)
    return _chosen(blocks, samples, formats, key, limit, alike, head, config)


def _chosen(
    blocks: Mapping[str, Block] | Sequence[Block],
    samples: Samples,
    formats: Candidates,
    key: Array,
    limit: Limit,
    alike: Sequence[Sequence[str]],
    head: Head | None,
    config: RoundingConfig | None,
) -> Allocation:
    given, rules = checked_config(config), _as_lists(formats)
    solved = given.steps > 0 or given.start in ("gptq", "yaqa")
    shared = {name: getattr(given, name) for name in _READ_BY_THE_PROBE}
    config = RoundingConfig(start="yaqa", steps=0, **shared)
    size = min(config.batch_size, samples.size)
    model, surveys = Model.planned(blocks, samples, size, None, None, config, head)

    # Plan n gives each weight the nth of its options, or the last. A lone function has no prefix.
    prefixed = {name and f"{name}/": survey for name, survey in surveys.items()}
    count = max(len(options) for _, options in rules.pairs)
    plans = [plan(prefixed, _nth_options(rules, n), None, config) for n in range(count)]
    model = dataclasses.replace(model, fits=dict(zip(surveys, plans[0].values(), strict=True)))
    menu = _menu(model, plans, alike)
    menu.room(limit)

    stream, costs = Stream.of(samples, size), Costs()
    probed = stream.take(probed_samples(model, stream.size))
    steps = measured(model, probed, noise.key_words(key), {})
    next(steps)  # The head stays in float.
    for path, curvature in (pair for step in steps for pair in of_block(model, step, probed.size)):
        if given.start != "yaqa":
            curvature = curvature._replace(solver_fisher=None)
        name = path.removeprefix("/")
        if name in menu.nbytes:
            costs[name] = format_costs(name, curvature, menu.nbytes[name], solved)
    return Allocation(menu, costs, limit)


def _as_lists(formats: Candidates) -> Rules[tuple[Option, ...]]:
    """Rules whose values are all tuples of options."""

    def options(given: Any) -> tuple[Option, ...]:
        if given is None:
            return (None,)
        listed = given if isinstance(given, list | tuple) else [given]
        if not listed:
            raise ValueError("A list of formats is empty. Give some, or None to stay in float.")
        return tuple(map(as_format, listed))

    is_list = isinstance(formats, list | tuple) and all(
        isinstance(x, str | Format) for x in formats
    )
    return (Rules([("*", formats)]) if is_list else as_rules(formats)).map(options)


def _nth_options(rules: Rules[tuple[Option, ...]], n: int) -> Rules[Option]:
    return rules.map(lambda options: options[min(n, len(options) - 1)])


def _menu(model: Model, plans: Sequence[Mapping[str, Fit]], alike: Sequence[Sequence[str]]) -> Menu:
    """Each weight may have any format that one of the plans gives it."""
    weights: dict[str, dict[Option, Weight]] = {}
    for prefix, fit in (pair for fits in plans for pair in fits.items()):
        for weight in fit.weights:
            if weight.name not in {layer.name for layer in fit.layers}:
                raise ValueError(
                    f"The products of {prefix + weight.name!r} do not agree on its inputs, so its "
                    "cost cannot be estimated. Give it a rule with None."
                )
            weights.setdefault(prefix + weight.name, {})[weight.format] = weight
    floats = {name: next(iter(own.values())) for name, own in weights.items()}
    counts = {name: math.prod(weight.shape) for name, weight in floats.items()}
    options = {name: list(own) for name, own in weights.items()}
    groups = [group for names in alike for group in _differing_in(names, weights)]
    menu = Menu.of(options, counts, lambda name, x: stored_bytes(weights[name][x]), groups)

    leaves = (x for name in model.fits for x in jax.tree.leaves(model.block_named(name).params))
    in_float = sum(getattr(leaf, "nbytes", 0) for leaf in leaves)
    replaced = sum(counts[name] * floats[name].dtype.itemsize for name in weights)
    return dataclasses.replace(menu, other_bytes=in_float - replaced)


def _differing_in(names: Sequence[str], paths: Iterable[str]) -> list[list[str]]:
    """The sets of paths that are the same, but for which of `names` is among their segments."""
    if isinstance(names, str):
        raise TypeError(f'alike is a list of sets of names, as in [("q", "k")], not of {names!r}.')
    groups: dict[tuple[str | None, ...], list[str]] = {}
    unmet = set(names)
    for path in paths:
        segments = re.split("[./]", path)
        groups.setdefault(tuple(None if x in names else x for x in segments), []).append(path)
        unmet -= set(segments)
    if unmet:
        raise ValueError(
            f"alike names {min(unmet)!r}, which is a segment of no quantized weight's path. "
            "Correct it, or remove it."
        )
    return list(groups.values())
