"""Learning orthogonal rotations that make weights and their inputs easier to quantize."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from roundel.arrays import noise
from roundel.arrays.blocking import Blocking
from roundel.arrays.quantize import Quantizer
from roundel.formats.scaled import ScaledFormat
from roundel.learned.block import BlockFunction
from roundel.learned.descent import is_known
from roundel.learned.losses import SquaredError, total_loss
from roundel.learned.one_block import check_targets
from roundel.learned.planning import Survey, forward_rules
from roundel.learned.products import at_own_precision
from roundel.learned.samples import Samples, at_random, in_order
from roundel.learned.straight import straight_through
from roundel.ops.dot import dot_general
from roundel.ops.hadamard import hadamard_matrix
from roundel.ops.product import FORWARD, prepare
from roundel.ops.recipe import Pass, Recipe
from roundel.optim.sign_and_cayley import cayley_sgd
from roundel.rewrite import choices
from roundel.rewrite.interpreter import Product
from roundel.rewrite.matmuls import replace_matmuls
from roundel.rewrite.sites import Site, is_ragged
from roundel.rules import Rules

# A product that has a recipe of its own is one that `quantize_matmuls` leaves alone.
_EXACT = Recipe(Pass(None, "float32"), name="rotation")
_SCORED_BATCHES = 4


def rotate_inputs(apply: Callable[..., Any], rotations: Mapping[str, Array]) -> Callable[..., Any]:
    """`apply` for the parameters of `learn_rotation`: each weight's input is rotated to match.

    Args:
      apply: the block's function, as `learn_rotation` was given it.
      rotations: the matrices that it gave, by weight.
    """

    def choose(site: Site) -> Product | None:
        if not site.weight or site.names[0] not in rotations:
            return None

        def product(lhs: Array, rhs: Array, _: Any) -> Array:
            input, weight = site.ordered((lhs, rhs))
            axis = site.contracted(1 - site.weight_side)[-1]
            input = _rotated(input, axis, rotations[site.names[0]])
            return site.plain(*site.ordered((input, weight)))

        return product

    return replace_matmuls(apply, choose)


def learn_rotation(
    apply: Callable[..., Any],
    params: Any,
    inputs: Any,
    targets: Any,
    recipe: Any,
    *,
    key: Array,
    size: int = 128,
    steps: int = 100,
    batch_size: int = 8,
    learning_rate: float = 1.5,
    side_inputs: Sequence[Any] = (),
    mask: Any = None,
) -> tuple[Any, dict[str, Array]]:
    """Rotate each weight, and so its input, to lower the block's squared error under `recipe`.

    Each weight that has a recipe gets one orthogonal matrix, for every run of its input features.
    The matrices start from Hadamard's and follow `cayley_sgd` on a cosine schedule; the start is
    kept if it scores better on the first batches.

    Args:
      apply, params, inputs, targets, key, side_inputs, mask: as for `learn_rounding`.
      recipe: a recipe or rules, as for `quantize_matmuls`.
      size: a run is the largest power of two that divides both this and the number of features.
      steps, batch_size: the steps of descent, and the samples in each.
      learning_rate: the first step's, for a loss in units of its first value.

    Returns:
      The rotated float parameters, and the matrices by weight. In float,
      `rotate_inputs(apply, rotations)(rotated, x)` is `apply(params, x)`.
    """
    if size < 2 or size & (size - 1) or steps < 0 or batch_size < 1 or not learning_rate > 0:
        raise ValueError(
            "size must be a power of two above 1, batch_size and learning_rate positive, and "
            "steps not negative."
        )
    samples, key = Samples.checked(inputs, side_inputs, targets, mask), noise.key_words(key)
    batch_size = min(batch_size, samples.size)
    example = samples.example(batch_size)
    survey, rules = Survey.of(apply, params, example), forward_rules(recipe)
    check_targets(survey.output, example.targets)
    choices.check(rules, survey.sites)
    for site in survey.sites:
        if is_ragged(site.eqn) and choices.decide(rules, site).recipe is not None:
            raise ValueError(
                f"The product at {site.path} is a ragged dot, whose inputs cannot be rotated. "
                f"To leave it as it is, put the rule ({site.label!r}, None) first in the recipe."
            )
    axes, flat = _axes(survey, rules), survey.block.flatten(params)
    start = {n: hadamard_matrix(math.gcd(flat[n].shape[a], size)) for n, a in axes.items()}
    search = _Search(survey.block, tuple(axes.items()), rules, learning_rate)
    drift = jax.jit(search.drift)(flat, start, samples.take(slice(batch_size)))
    if is_known(~(drift < 1e-3)):
        raise ValueError(
            f"Rotating {', '.join(axes)} changes the float output (relative error {drift:.2g}). "
            "A weight that is also looked up, rescaled or joined to another needs the rule None; "
            "else look for NaN in the inputs."
        )
    order = at_random(key, samples.size, batch_size, steps, False)
    rotations = jax.jit(search.descend)(flat, start, samples, order, key) if steps else start
    return jax.jit(search.rotated)(flat, rotations), jax.tree.map(jnp.asarray, rotations)


@dataclasses.dataclass(frozen=True)
class _Search:
    block: BlockFunction
    axes: tuple[tuple[str, int], ...]
    rules: Rules[Recipe | None]
    learning_rate: float

    def rotated(self, flat: dict[str, Any], rotations: Any) -> Any:
        moved = {name: _rotated(flat[name], axis, rotations[name]) for name, axis in self.axes}
        return self.block.unflatten(flat | moved)

    def drift(self, flat: dict[str, Any], rotations: Any, batch: Samples) -> Array:
        """How far rotating moves the float output, as a share of its energy."""
        before = self.block(flat, batch, None)
        rotated = dataclasses.replace(self.block, apply=rotate_inputs(self.block.apply, rotations))
        after = rotated(self.block.flatten(self.rotated(flat, rotations)), batch, None)
        error, energy = (
            total_loss([SquaredError()], x, before, batch.mask)
            for x in (after, jax.tree.map(jnp.zeros_like, before))
        )
        return error / jnp.where(energy > 0, energy, 1)

    def descend(self, flat: Any, start: Any, samples: Samples, order: Array, key: Array) -> Any:
        def loss(rotations: Any, index: Array, key: Array) -> Array:
            apply = replace_matmuls(rotate_inputs(self.block.apply, rotations), self._choose)
            batch = samples.take(index)
            output = apply(self.rotated(flat, rotations), *batch.arguments, rounding_key=key)
            return total_loss([SquaredError()], output, batch.targets, batch.mask)

        def score(rotations: Any) -> Array:
            batches = in_order(samples.size, order.shape[1])[:_SCORED_BATCHES]
            return lax.map(lambda index: loss(rotations, index, key), batches).mean()

        def step(carry: Any, entry: tuple[Array, Array]) -> tuple[Any, None]:
            (rotations, state), (number, index) = carry, entry
            gradients = jax.grad(loss)(rotations, index, noise.fold(key, number))
            # In units of the first score, so that the rate does not depend on the outputs' size.
            updates, state = tx.update(optax.tree.scale(1 / first, gradients), state, rotations)
            return (optax.apply_updates(rotations, updates), state), None

        tx = cayley_sgd(optax.cosine_decay_schedule(self.learning_rate, len(order)))
        first = score(start)
        (last, _), _ = lax.scan(step, (start, tx.init(start)), (jnp.arange(len(order)), order))
        return optax.tree.where(score(last) < first, last, start)

    def _choose(self, site: Site) -> Product:
        recipe = choices.decide(self.rules, site).recipe
        if recipe is None:
            return functools.partial(at_own_precision, site)

        def product(lhs: Array, rhs: Array, key: Any) -> Array:
            operands = site.ordered((lhs, rhs))
            rounded = prepare(site.operation, FORWARD, recipe.forward, operands, key, _quantized)
            result = site.operation.compute(FORWARD, *(x.astype(jnp.float32) for x in rounded))
            return result.astype(site.eqn.outvars[0].aval.dtype)  # type: ignore[attr-defined]

        return product


def _quantized(quantizer: Quantizer, x: Array, key: Array | None) -> Array:
    """The derivative says that a block's error grows with its largest magnitude. That is what a
    rotation can change, and a straight-through derivative does not show it."""
    rounded = quantizer(x, key)
    if not isinstance(quantizer.grid_format, ScaledFormat):
        return rounded
    blocking = Blocking.of(quantizer.grid_format, x.shape, quantizer.axis)
    largest = jnp.abs(blocking.split(x)).max(blocking.inner_axes)
    growth = blocking.expand(largest / lax.stop_gradient(jnp.where(largest > 0, largest, 1)))
    return straight_through(rounded, x + lax.stop_gradient(rounded - x) * growth)


def _axes(survey: Survey, rules: Rules[Recipe | None]) -> dict[str, int]:
    """For each weight that can be rotated, the axis of its input features."""
    found = {}
    for name, leaf in survey.leaves.items():
        answers = {
            view.leaf_axes(site.contracted(site.weight_side)[-1:])
            if choices.decide(rules, site).recipe
            and site.eqn.params.get("feature_group_count", 1) == 1
            else None
            for site, view in survey.uses(name)
        }
        axes = answers.pop() if len(answers) == 1 else None
        if axes and len(axes) == 1 and leaf.shape[axes[0]] % 2 == 0:
            found[name] = axes[0]
    if not found:
        raise ValueError(
            "There is nothing to rotate: no float weight of a matmul or an ungrouped convolution "
            "has both a recipe and an even number of input features."
        )
    return found


def _rotated(x: Array, axis: int, rotation: Array) -> Array:
    moved = jnp.moveaxis(x, axis, -1)
    runs = moved.reshape(-1, len(rotation))
    turned = dot_general(runs, rotation, (((1,), (0,)), ((), ())), recipe=_EXACT)
    return jnp.moveaxis(turned.reshape(moved.shape), -1, axis).astype(x.dtype)
