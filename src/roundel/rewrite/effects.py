"""What each pass of each layer does to a loss and its gradient, when it alone is quantized.

Every site computes both its float and its quantized product, and a gate for each pass chooses
between them. The gates are arguments, so one compiled program serves every trial.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from roundel.ops.product import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from roundel.ops.recipe import Recipe
from roundel.ops.slots import Slot
from roundel.rewrite.floating import FloatRun, compiled, is_float
from roundel.rewrite.interpreter import Product
from roundel.rewrite.matmuls import under
from roundel.rewrite.sites import Site


class Trials:
    """Runs a loss in float, and again with one pass of one layer under its site's recipe.

    `slots` has the state of any quantizers that need one.
    """

    def __init__(
        self, run: FloatRun, recipes: Mapping[int, Recipe], slots: Mapping[int, Slot]
    ) -> None:
        self._sites = [site for site in run.plan.sites if (site.origin or site).number in recipes]
        given = run, dict(slots)
        program = compiled(functools.partial(_loss_and_gradient, recipes), *given, self._closed())
        self._run = functools.partial(program, *given)
        loss, self._gradient = self._run(self._closed())
        self.loss = float(loss)

    def effects(self, site: Site, layer: tuple[int, ...], stage: int) -> tuple[float, float]:
        """How far the loss rises, and the gradient's relative squared error."""
        loss, gradient = self._run(self._open(site, layer, stage, 1))
        error = float(_relative_error(gradient, self._gradient))
        if stage != FORWARD:
            return 0.0, error
        # The first-order change is as likely to help as to harm, and drowns the rest. It changes
        # sign with the rounding error e, so the mean over e and −e leaves ½ eᵀ H e.
        mirrored, _ = self._run(self._open(site, layer, stage, -1))
        return (float(loss) + float(mirrored)) / 2 - self.loss, error

    def _closed(self) -> dict[int, np.ndarray]:
        return {site.number: np.zeros((*site.loops, 3), np.float32) for site in self._sites}

    def _open(
        self, site: Site, layer: tuple[int, ...], stage: int, gain: float
    ) -> dict[int, np.ndarray]:
        gates = self._closed()
        for each in self._sites:
            # A backward product that the function holds itself follows its forward one.
            if (each.origin or each).number == site.number and each.layers == site.layers:
                by_layer = np.moveaxis(gates[each.number], each.layer_loops, range(len(layer)))
                by_layer[layer][..., stage] = gain
        return gates


def _loss_and_gradient(
    recipes: Mapping[int, Recipe],
    run: FloatRun,
    slots: Mapping[int, Slot],
    gates: Mapping[int, Array],
) -> tuple[Array, dict[int, Array]]:
    gated = {n: Slot(slots.get(n, Slot()).memories, probe=own) for n, own in gates.items()}

    def choose(site: Site) -> Product | None:
        recipe = recipes.get((site.origin or site).number)
        return None if recipe is None else functools.partial(_gated, site, recipe)

    def loss(weights: dict[int, Array]) -> Array:
        results, _ = run.first_result(choose, gated, weights)
        if not results or results[0].shape:
            found = f"has the shape {results[0].shape}" if results else "is missing"
            raise TypeError(
                f"The function's first float result must be a scalar loss, but {found}."
            )
        return results[0].astype(jnp.float32)

    return jax.value_and_grad(loss)(run.weights)


def _gated(
    site: Site, recipe: Recipe, lhs: Array, rhs: Array, key: Array, slot: Slot | None = None
) -> Array:
    if slot is None or slot.probe is None:
        return site.plain(lhs, rhs)
    gates, sides = slot.probe, zip((lhs, rhs), site.ordered((INPUT_GRAD, WEIGHT_GRAD)), strict=True)
    forks = [_fork(gates[stage], x) if is_float(x) else (x, x) for x, stage in sides]
    for_float, (lhs, rhs) = zip(*forks, strict=True)
    rounded = under(recipe, site, lhs, rhs, key, Slot(slot.memories))
    return _blend(gates[site.stage], site.plain(*for_float), rounded)


@jax.custom_vjp
def _fork(gate: Array, x: Array) -> tuple[Array, Array]:
    """`x` for the float product and for the quantized one. The gate picks whose gradient counts."""
    return x, x


_fork.defvjp(
    lambda gate, x: ((x, x), gate),
    lambda gate, cotangents: (None, jnp.where(gate == 0, *cotangents)),
)


@jax.custom_vjp
def _blend(gain: Array, exact: Array, rounded: Array) -> Array:
    """The float result, plus `gain` times the rounding error. Both products get the cotangent."""
    return jnp.where(gain == 0, exact, exact + gain.astype(exact.dtype) * (rounded - exact))


_blend.defvjp(lambda *args: (_blend(*args), None), lambda _, cotangent: (None, *[cotangent] * 2))


@jax.jit
def _relative_error(got: dict[int, Array], want: dict[int, Array]) -> Array:
    """The mean over weights of their leaf's ‖got − want‖² / mean(‖got‖², ‖want‖²).

    Adam scales each leaf's gradient to one size, so a small one matters as much as a large one.
    Both norms divide, so that a gradient that should be zero cannot outweigh the rest.
    """

    def of_leaf(got: Array, want: Array) -> Array:
        pair = jnp.stack([got, want]).astype(jnp.float32)
        pair /= jnp.max(jnp.abs(pair), initial=2.0**-100)  # Or small squares would underflow.
        error = jnp.sum(jnp.square(pair[0] - pair[1]))
        return got.size * jnp.where(error == 0, 0, 2 * error / jnp.sum(jnp.square(pair)))

    errors = jax.tree.leaves(jax.tree.map(of_leaf, got, want))
    return jnp.sum(jnp.array(errors)) / max(1, sum(x.size for x in want.values()))
