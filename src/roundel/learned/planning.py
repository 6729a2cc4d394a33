"""Deciding, before any tuning, which leaves get which format and what is tuned."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core.primitives import conv_general_dilated_p

from roundel.arrays import grid
from roundel.arrays.blocking import Axis, Blocking
from roundel.arrays.qarray import decode, encode, is_qarray
from roundel.arrays.quantize import Quantizer, require_plain
from roundel.formats.base import Format
from roundel.formats.names import as_format
from roundel.learned.block import BlockFunction
from roundel.learned.config import RoundingConfig
from roundel.learned.fit import Fit
from roundel.learned.layers import Layer, one_expert, opened
from roundel.learned.products import device_precision
from roundel.learned.samples import Samples, floats
from roundel.learned.weights import Weight
from roundel.ops.product import FORWARD
from roundel.ops.recipe import Recipe
from roundel.ops.stateful import StatefulQuantizer
from roundel.rewrite import choices
from roundel.rewrite.origins import View
from roundel.rewrite.plan import Plan, plan_of
from roundel.rewrite.sites import Site, is_plain_product, is_ragged
from roundel.rewrite.stacks import stacked_axes
from roundel.rewrite.tracing import trace
from roundel.rounding import nearest
from roundel.rules import Rules, as_rules, matches


@dataclasses.dataclass(frozen=True)
class Survey:
    """What tracing a block shows. It holds no parameter's values."""

    block: BlockFunction
    leaves: dict[str, jax.ShapeDtypeStruct]
    """The floating-point leaves that are not yet quantized."""
    encoded: frozenset[str]
    sites: list[Site]
    output: Any
    read_elsewhere: frozenset[str] = frozenset()
    """The leaves that the block also reads outside its products."""
    stacked_axes: Callable[[], dict[str, tuple[int, ...]]] = dict
    """Finds each leaf's axes of layers and experts, which takes a trace of its own."""
    samples: int = 1
    """How many it was traced on."""
    places: dict[int, tuple[int, bool]] = dataclasses.field(default_factory=dict)
    """For each site's number: which jaxpr it is in, and whether only `jit` lies around that."""

    @classmethod
    def of(cls, apply: Callable[..., Any], params: Any, example: Samples) -> "Survey":
        block = BlockFunction.of(apply, params)
        flat = block.flatten(params)
        encoded = frozenset(name for name, x in flat.items() if is_qarray(x))
        shapes = jax.eval_shape(decode, flat)

        def of_flat(flat: dict[str, Any], *args: Any) -> Any:
            return apply(block.unflatten(flat), *args)

        traced = trace(of_flat, shapes, example.arguments, {})
        arguments = jax.eval_shape(lambda *args: args, *example.arguments)
        stacked = functools.cache(lambda: stacked_axes(of_flat, shapes, *arguments))
        outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in traced.jaxpr.out_avals]
        leaves = {
            name: x
            for name, x in shapes.items()
            if name not in encoded and jnp.issubdtype(x.dtype, jnp.floating)
        }
        found = plan_of(traced)
        sites = found.sites
        convolves = any(site.eqn.primitive is conv_general_dilated_p for site in sites)
        block = dataclasses.replace(block, convolves=convolves)
        output = traced.rebuild(outputs)[0]
        rest = found.read_elsewhere, stacked, example.size, dict(_places(found))
        return cls(block, leaves, encoded, sites, output, *rest)

    def uses(self, name: str) -> list[tuple[Site, View]]:
        """The products in which a leaf is the weight."""
        sites = [opened(site) for site in self.sites if name in site.names]
        return [(site, view) for site in sites for view in site.weight if view.name == name]


def _places(plan: Plan, is_inline: bool = True) -> Iterator[tuple[int, tuple[int, bool]]]:
    for step in plan.steps.values():
        if isinstance(step, Site):
            yield step.number, (id(plan), is_inline)
        else:
            for inner in step.plans:
                yield from _places(inner, is_inline and step.eqn.primitive.name == "jit")


def plan(
    surveys: Mapping[str, Survey], format_or_rules: Any, recipe: Any, config: RoundingConfig | None
) -> dict[str, Fit]:
    """A fit for each block. Rules see a leaf's path after the key of its block."""
    config = checked_config(config)
    formats = _formats(surveys, as_rules(format_or_rules).map(_format))
    recipes = _recipes(surveys, recipe)
    fits = {}
    for prefix, survey in surveys.items():
        chosen = {name: formats.get(prefix + name) for name in survey.leaves}
        weights = tuple(_weight(survey, prefix, n, f) for n, f in chosen.items() if f is not None)
        stored = survey.encoded | {weight.name for weight in weights}
        block = dataclasses.replace(survey.block, recipes=recipes[prefix], stored=stored)
        tied = tuple(n for n in survey.leaves if n in survey.read_elsewhere and survey.uses(n))
        tied = tuple(name for name in tied if chosen[name] is not None)
        layers = _layers(survey, weights, apart=config.start == "yaqa")
        fits[prefix] = Fit(block, weights, _tuned(survey, weights, config), config, tied, layers)
    _check_tunings([fit for fit in fits.values() if fit.weights], config)
    return fits


def checked_config(config: RoundingConfig | None) -> RoundingConfig:
    config = RoundingConfig() if config is None else config
    if not isinstance(config, RoundingConfig):
        raise TypeError(
            f"config must be a roundel.RoundingConfig, not {config!r}. See its preset, from_dict, "
            "from_file and from_options."
        )
    if config.precision != "auto":
        return config
    return dataclasses.replace(config, precision=device_precision())  # type: ignore[arg-type]


def _format(value: Any) -> Format | Quantizer | None:
    if not isinstance(value, Quantizer):
        return None if value is None else as_format(value)
    require_plain(value, "learned rounding")
    if (value.rounding, value.gradient) != (nearest, "straight"):
        raise ValueError("The rounding is learned. Give a Quantizer only its format and its axis.")
    return value


def _formats(surveys: Mapping[str, Survey], rules: Rules[Any]) -> dict[str, Format | Quantizer]:
    """A format applies to weights alone, and a `Quantizer` to any leaf that it matches."""
    is_weight = {p + n: bool(s.uses(n)) for p, s in surveys.items() for n in s.leaves}
    names = [n for n in is_weight if is_weight[n] or rules.first_match(n) is not None]
    chosen = {
        name: value
        for name, value in zip(names, rules.resolve(names), strict=True)
        if value is not None and (is_weight[name] or isinstance(value, Quantizer))
    }
    busy = {rules.first_match(name) for name in chosen}
    for index, (pattern, value) in enumerate(rules.pairs):
        if value is not None and index not in busy and (pattern != "*" or not index):
            raise ValueError(
                f"There is nothing to quantize: no float leaf of params that {pattern!r} matches "
                "is the weight of a matmul or a convolution. Pass the weights in params, not "
                "through a closure. To quantize other leaves, give them a Quantizer with an axis."
            )
    return chosen


def forward_rules(recipe_or_rules: choices.RecipeOrRules) -> Rules[Recipe | None]:
    """Rules for recipes whose forward pass can run while weights are tuned."""
    rules = choices.recipe_rules(recipe_or_rules)
    for recipe in (recipe for _, recipe in rules.pairs if recipe is not None):
        if recipe.forward.accumulator is not None:
            raise ValueError(
                f"The recipe {recipe} has an accumulator in its forward pass, but weights are "
                "tuned with float32 sums. Leave it out here, and use it to evaluate the result."
            )
        for operand in (recipe.forward.left, recipe.forward.right):
            if isinstance(operand, StatefulQuantizer):
                raise ValueError(
                    f"The recipe {recipe} has a {type(operand).__name__}, whose state comes from "
                    "training. Here, give a recipe whose scales come from each batch, such as fp8."
                )
    return rules


def _recipes(surveys: Mapping[str, Survey], recipe: Any) -> dict[str, tuple[Any, ...]]:
    rules = forward_rules(recipe)
    sites = {
        prefix: [
            dataclasses.replace(s, names=tuple(prefix + n for n in s.names)) for s in own.sites
        ]
        for prefix, own in surveys.items()
    }
    choices.check(rules, [site for own in sites.values() for site in own])
    return {
        prefix: _by_site(surveys[prefix].sites, [choices.decide(rules, s).recipe for s in own])
        for prefix, own in sites.items()
    }


def _by_site(sites: Sequence[Site], recipes: Sequence[Recipe | None]) -> tuple[Any, ...]:
    """Each recipe under its site's path, or under its label where a path has several."""
    pairs = list(zip(sites, recipes, strict=True))
    found = {}
    for site, recipe in pairs:
        if recipe is not None:
            is_shared = all(other == recipe for each, other in pairs if each.path == site.path)
            found[site.path if is_shared else site.label] = recipe
    return tuple(found.items())


def _weight(survey: Survey, prefix: str, name: str, choice: Format | Quantizer) -> Weight:
    leaf, uses = survey.leaves[name], survey.uses(name)
    contracted = _agreed(uses, lambda site, view: view.leaf_axes(site.contracted(site.weight_side)))
    if isinstance(choice, Quantizer):
        format, axis = choice.format, choice.axis
    else:
        format, axis = choice, _agreed(uses, lambda site, view: _axis(choice, site, view))
    try:
        if axis is None:
            raise ValueError(
                "Its products do not agree on whole axes to lay blocks along. Give it a rule with "
                "Quantizer(format, axis=...), or with None."
            )
        jax.eval_shape(grid.checked_array, leaf)
        Blocking.of(format, leaf.shape, axis)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot quantize {prefix + name!r}. {error}") from None
    weight = Weight(name, leaf.shape, leaf.dtype, format, axis, contracted)
    return dataclasses.replace(weight, stacked=_layer_axes(survey, weight))


def _layers(survey: Survey, weights: Sequence[Weight], apart: bool) -> tuple[Layer, ...]:
    """The weights that have a Hessian, in order of use. If `apart`, each matrix has its own."""
    outputs, layers = floats(survey.output), []
    tokens = math.prod(outputs[0].shape[1:-1]) if len(outputs) == 1 else 0
    first_with: dict[object, str] = {}

    def first_use(weight: Weight) -> int:
        return min((site.number for site, _ in survey.uses(weight.name)), default=0)

    for weight in sorted(weights, key=first_use):
        uses = survey.uses(weight.name)
        sites = [site for site, _ in uses]
        if weight.contracted is None or any(
            site.eqn.params.get("batch_group_count", 1) > 1 for site in sites
        ):
            continue
        layer = Layer.of(weight, uses) if apart else Layer(weight, weight.contracted)
        results = sum(site.repeats * math.prod(site.shapes[2]) for site in sites)
        rows = results / (survey.samples * math.prod(layer.stack) * layer.shape[1] or 1)
        layer = dataclasses.replace(layer, rows=rows)
        site, *others = sites
        if not others and site.repeats == 1 and not site.split and not layer.stack:
            jaxpr, is_inline = survey.places[site.number]
            layer = dataclasses.replace(layer, is_inline=is_inline)
            if layer.outputs is not None:
                # A convolution's settings are part of what it reads.
                input = site.ordered(site.eqn.invars)[0]
                reads = id(input), site.contracted(1 - site.weight_side), str(site.eqn.params)
                window = site.eqn.primitive is conv_general_dilated_p and site.shapes[1]
                first = first_with.setdefault((jaxpr, reads, window, rows), weight.name)
                is_per_token = rows == tokens and not (window and _has_channels_first(site))
                layer = dataclasses.replace(layer, shares_with=first, tokens=tokens * is_per_token)
        layers.append(layer)
    return tuple(layers)


def _has_channels_first(site: Site) -> bool:
    """Such a convolution's rows are not its output's last axis, even if they are as many."""
    _, channels, *places = site.eqn.params["dimension_numbers"].out_spec
    return bool(channels != len(places) + 1)


def _layer_axes(survey: Survey, weight: Weight) -> int:
    """How many leading axes count layers or experts that would otherwise share a scale."""
    if not weight.has_scales:
        return 0
    rank, blocking = len(weight.shape), weight.blocking
    named = [axis % rank for axis in jax.tree.leaves((weight.axis, weight.contracted)) if rank]
    free = range(min(named, default=0))  # A `QArray` is stacked only along axes that lead it.
    sides = zip(blocking.groups, blocking.sizes, strict=True)
    in_blocks = {axis for group, size in sides if size > 1 for axis in group}
    if not free or (in_blocks.isdisjoint(free) and not _has_tensor_scale(weight)):
        return 0
    stacked = survey.stacked_axes().get(weight.name, ())
    leading = list(itertools.takewhile(lambda a: a in stacked or weight.shape[a] == 1, free))
    return max((axis + 1 for axis in leading if axis in stacked), default=0)


def _has_tensor_scale(weight: Weight) -> bool:
    leaf = jax.ShapeDtypeStruct(weight.shape, weight.dtype)
    stored = jax.eval_shape(lambda x: encode(x, weight.format, axis=weight.axis), leaf)
    return stored.tensor_scale is not None


def _agreed(uses: Sequence[tuple[Site, View]], answer: Callable[[Site, View], Any]) -> Any:
    uses = [one_expert(*use) if is_ragged(use[0].eqn) else use for use in uses]
    answers = {answer(site, view) if is_plain_product(site.eqn) else None for site, view in uses}
    return answers.pop() if len(answers) == 1 else None


def _axis(format: Format, site: Site, view: View) -> Axis | None:
    """Where `quantize_matmuls` lays the blocks, in the leaf's own axes."""
    axis: Any = site.operation.axes(FORWARD, False)[1].axis_for(format)
    if isinstance(axis, int) or getattr(format, "block", None) is None:
        return -1
    if axis and isinstance(axis[0], tuple):
        sides: Any = tuple(map(view.leaf_axes, axis))
        return None if None in sides else sides
    axes = view.leaf_axes(axis)
    if axes == ():  # A depthwise kernel has one input channel, so its runs go over its window.
        axes = view.leaf_axes(site.contracted(site.weight_side))
    return axes[0] if axes and len(axes) == 1 else axes


def _tuned(survey: Survey, weights: Sequence[Weight], config: RoundingConfig) -> Any:
    """For each tuning, the leaves that it selects and no earlier one of its kind has."""
    free = {kind: [w.name for w in weights if w.has_scales] for kind, _ in config.tunings()}
    free |= {"offsets": [w.name for w in weights], "params": list(survey.leaves)}
    groups = []
    for kind, tuning in config.tunings():
        groups.append(tuple(name for name in free[kind] if tuning.selects(name)))
        free[kind] = [name for name in free[kind] if name not in groups[-1]]
    return tuple(groups)


def _check_tunings(fits: Sequence[Fit], config: RoundingConfig) -> None:
    if not fits:
        return
    for index, (kind, tuning) in enumerate(config.tunings()):
        names = [name for fit in fits for name in fit.tuned[index]]
        if callable(tuning.leaves):
            idle = [] if names else [tuning.leaves]
        else:
            idle = [p for p in tuning.leaves if p != "*" and not any(matches(p, n) for n in names)]
        if idle:
            raise ValueError(
                f"The tuning of {kind} selects nothing by {idle[0]!r}. The leaves are "
                f"{', '.join(fits[0].block.names)}, and only quantized ones have offsets or scales."
            )
    if config.steps and not any(any(fit.tuned) for fit in fits):
        raise ValueError("The config tunes nothing in these formats. Tune offsets, or set steps=0.")
