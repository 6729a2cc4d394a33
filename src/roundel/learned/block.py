"""A block's function over flat parameters, with activations quantized or products narrowed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from roundel.arrays.qarray import QArray, is_qarray
from roundel.learned.products import at_own_precision, in_precision, with_fast_convolutions
from roundel.learned.samples import Samples
from roundel.ops.recipe import Pass, Recipe
from roundel.rewrite import choices
from roundel.rewrite.interpreter import Product
from roundel.rewrite.matmuls import replace_matmuls
from roundel.rewrite.sites import Site
from roundel.rules import named_leaves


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

    def in_loop(self, function: Callable[[], Any]) -> Any:
        """`function()`, where that runs this block inside a compiled loop."""
        return with_fast_convolutions(function) if self.convolves else function()

    def __call__(
        self,
        flat: dict[str, Array],
        batch: Samples,
        key: Array | None,
        precision: str | None = None,
    ) -> Any:
        """The output under the recipes. Other products take operands in `precision`, if given."""
        recipes = dict(self.recipes)

        def choose(site: Site) -> Product:
            given = recipes.get(site.path) or (recipes.get(site.label) if recipes else None)
            recipe = choices.adapt(given, site, as_weight=True).recipe
            if recipe is not None:
                # Only the forward pass is the deployed model's; tuning wants exact gradients.
                used = recipe.forward
                right = None if self.stored.issuperset(site.names) else used.right
                if used.left or right:
                    own = _forward_only(dataclasses.replace(used, right=right))
                    return lambda lhs, rhs, key: site.quantized(lhs, rhs, own, key)
            if precision is None or site.is_integer or site.obstacle:
                return functools.partial(at_own_precision, site)
            return functools.partial(in_precision, site, precision)

        replaced = replace_matmuls(self.apply, choose)
        return replaced(self.unflatten(flat), *batch.arguments, rounding_key=key)


def _forward_only(forward: Pass) -> Recipe:
    # A rotated pass shares no copies, so its gradients read the original operands.
    plain = Pass(None, None)
    return Recipe(forward, plain, plain) if forward.hadamard else Recipe(forward)


def _named_leaves(params: Any) -> dict[str, Any]:
    return {name or "params": x for name, x in named_leaves(params, is_qarray).items()}


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | QArray)
