"""A block's function over flat parameters, with activations quantized or products narrowed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Array

from roundel.arrays import noise
from roundel.arrays.qarray import QArray, decode, is_qarray
from roundel.learned.products import at_own_precision, in_precision, with_fast_convolutions
from roundel.learned.samples import Samples, spread
from roundel.ops.recipe import Pass, Recipe
from roundel.rewrite import choices
from roundel.rewrite.each_expert import each_expert
from roundel.rewrite.interpreter import Interpreter, Product
from roundel.rewrite.plan import plan_of
from roundel.rewrite.sites import Site, is_ragged, is_readable_product
from roundel.rewrite.tracing import trace
from roundel.rules import named_leaves

Flat: TypeAlias = dict[str, Any]
"""A block's arrays and `QArray`s, by their paths."""
SiteProduct: TypeAlias = Callable[[Site, Array, Array, Array | None], Array]
"""(site, lhs, rhs, key) -> result, for a site or for one of its experts."""


@dataclasses.dataclass(frozen=True)
class BlockFunction:
    """`apply`, and the static part of its parameters. Those of like blocks are equal."""

    apply: Callable[..., Any]
    structure: Any
    names: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]
    """The leaves that are not arrays."""
    recipes: tuple[tuple[str, Recipe], ...] = ()
    """The recipe for each site's path or label."""
    stored: frozenset[str] = frozenset()
    """The leaves that come rounded, and that no recipe rounds again."""
    convolves: bool = False
    spreads: bool = False
    """Whether a batch's samples are shared among the devices."""

    @classmethod
    def of(cls, apply: Callable[..., Any], params: Any) -> "BlockFunction":
        leaves = _named_leaves(params)
        constants = tuple((name, x) for name, x in leaves.items() if not _is_array(x))
        return cls(apply, jax.tree.structure(params, is_qarray), tuple(leaves), constants)

    def flatten(self, params: Any) -> dict[str, Any]:
        return {name: x for name, x in _named_leaves(params).items() if _is_array(x)}

    def unflatten(self, flat: dict[str, Any]) -> Any:
        leaves = dict(self.constants) | flat
        return self.structure.unflatten(leaves[name] for name in self.names)

    @property
    def in_float(self) -> "BlockFunction":
        return dataclasses.replace(self, recipes=())

    def in_loop(self, function: Callable[[], Any]) -> Any:
        """`function()`, where that runs this block inside a compiled loop."""
        return with_fast_convolutions(function) if self.convolves else function()

    @functools.partial(jax.jit, static_argnums=(0, 4))
    def output(self, flat: Flat, batch: Samples, key: Array | None, precision: str | None) -> Any:
        return self(decode(flat), batch, key, precision)

    def __call__(
        self,
        flat: Flat,
        batch: Samples,
        key: Array | None,
        precision: str | None = None,
        tap: Callable[[Site, SiteProduct], Product | None] = lambda site, product: None,
    ) -> Any:
        """The output under the recipes. Other products take operands in `precision`, if given.

        `tap` may give a function to run in place of a site's product.
        """

        def choose(site: Site) -> Product | None:
            if site.is_mark:
                return None
            product = self._product(site, precision)
            if tapped := tap(site, product):
                return tapped
            if is_ragged(site.eqn):
                return lambda lhs, rhs, key: each_expert(
                    lambda *own: product(*own[:4]), site, lhs, rhs, key, None
                )
            return functools.partial(product, site) if is_readable_product(site.eqn) else None

        inputs = jax.tree.map(spread, batch.inputs) if self.spreads else batch.inputs
        traced = trace(self.apply, self.unflatten(flat), (inputs, *batch.side_inputs), {})
        interpreter = Interpreter(choose, None if key is None else noise.key_words(key))
        return traced.finish(interpreter.run(plan_of(traced), *traced.values))

    def _product(self, site: Site, precision: str | None) -> SiteProduct:
        if not is_readable_product(site.eqn):
            return at_own_precision
        recipes = dict(self.recipes)
        given = recipes.get(site.path) or (recipes.get(site.label) if recipes else None)
        recipe = choices.adapt(given, site, as_weight=True).recipe
        if recipe is not None:
            # Only the forward pass is the deployed model's; tuning wants exact gradients.
            used = recipe.forward
            right = None if self.stored.issuperset(site.names) else used.right
            if used.left or right:
                own = _forward_only(dataclasses.replace(used, right=right))
                return lambda site, lhs, rhs, key: site.quantized(lhs, rhs, own, key)
        if precision is None or site.is_integer or site.obstacle:
            return at_own_precision
        return lambda site, lhs, rhs, key: in_precision(site, precision, lhs, rhs, key)


def _forward_only(forward: Pass) -> Recipe:
    # A rotated pass shares no copies, so its gradients read the original operands.
    plain = Pass(None, None)
    return Recipe(forward, plain, plain) if forward.hadamard else Recipe(forward)


def _named_leaves(params: Any) -> dict[str, Any]:
    return {name or "params": x for name, x in named_leaves(params, is_qarray).items()}


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | QArray)
