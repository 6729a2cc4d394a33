"""Recognising attention by its shape, however it is spelled.

One product gives scores, which pass through an exponential and become an operand of a second.
The scores' axis that the second product sums over is the keys'.
"""

import dataclasses
import math
from collections.abc import Sequence

from jax.extend import core
from jax.extend.core.primitives import dot_general_p

from roundel.ops.bilinear import FORWARD
from roundel.rewrite.origins import Flow, Origin, View, follow, join, shape_of, views_of
from roundel.rewrite.outline import Container, Plan
from roundel.rewrite.sites import Site

_EXPONENTIATED = "exp "
_MOST_TERMS = 4
"""Scores may be a sum of a few products. A residual stream is one of all, and is not followed."""


def sites_in(plan: Plan) -> dict[int, Site]:
    """Attention's sites by number, each with its `roles`."""
    search = _Search()
    search.walk(plan, [Flow.CONSTANT] * len(plan.jaxpr.invars))
    return search.found


def roles_of(eqn: core.JaxprEqn, known: Site | None) -> tuple[str, ...]:
    """The roles of a known site, if `eqn` is its product. A custom rule may hold another."""
    if known is None or eqn.primitive is not dot_general_p:
        return ()
    shapes = [list(map(shape_of, each.invars)) for each in (eqn, known.eqn)]
    return known.roles if shapes[0] == shapes[1] else ()


class _Search:
    """Follows each product's result as the planner follows a weight: by a view of its axes."""

    def __init__(self) -> None:
        self.found: dict[int, Site] = {}
        self.candidates: dict[str, Site] = {}

    def walk(self, plan: Plan, origins: Sequence[Origin]) -> list[Origin]:
        known = dict(zip(plan.jaxpr.invars, origins, strict=True))

        def read(atoms: Sequence[object]) -> list[Origin]:
            return [
                known.get(x, Flow.CONSTANT) if isinstance(x, core.Var) else Flow.CONSTANT
                for x in atoms
            ]

        for index, eqn in enumerate(plan.jaxpr.eqns):
            step, inputs = plan.steps.get(index), read(eqn.invars)
            if step is None or (isinstance(step, Site) and step.is_mark):
                results = _through(eqn, inputs)
            elif isinstance(step, Site):
                results = [self._product(step, inputs)] * len(eqn.outvars)
            else:
                results = self._container(step, inputs)
            known.update(zip(eqn.outvars, results, strict=False))
        return read(plan.jaxpr.outvars)

    def _container(self, container: Container, origins: list[Origin]) -> list[Origin]:
        name = container.eqn.primitive.name
        if name in ("scan", "while", "shard_map"):
            for plan in container.plans:
                self.walk(plan, [Flow.CONSTANT] * len(plan.jaxpr.invars))
            return []
        operands = origins[1:] if name == "cond" else origins
        results = [self.walk(plan, operands) for plan in container.plans]
        return [join(each) for each in zip(*results, strict=True)]

    def _product(self, site: Site, origins: list[Origin]) -> Origin:
        if site.eqn.primitive is not dot_general_p or site.stage != FORWARD:
            return Flow.CONSTANT
        weighted = [
            (side, view, self.candidates[view.name.removeprefix(_EXPONENTIATED)])
            for side, origin in enumerate(origins)
            for view in views_of(origin)
            if view.name.startswith(_EXPONENTIATED)
        ]
        is_mix = False
        for side, view, scores in weighted:
            queries = _queries_side(scores, view, site, side)
            if _fit(scores, queries, site, side):
                self._name(scores, queries, "q", "k")
                self._name(site, side, "p", "v")
                is_mix = True
        if is_mix:
            return Flow.CONSTANT
        name = f"{site.number:010}"
        self.candidates[name] = site
        return (View.whole(name, shape_of(site.eqn.outvars[0]), None),)

    def _name(self, site: Site, side: int, role: str, other: str) -> None:
        roles = (other, role) if side else (role, other)
        self.found[site.number] = dataclasses.replace(site, roles=roles)


def _through(eqn: core.JaxprEqn, origins: list[Origin]) -> list[Origin]:
    """A row's maximum and its sum are no longer scores, so reductions end the trail."""
    name = eqn.primitive.name
    if not any(map(views_of, origins)) or (name.startswith("reduce_") and "axes" in eqn.params):
        return []
    results: list[Origin] = []
    for origin in follow(eqn, origins):
        views = sorted(views_of(origin), key=lambda view: view.name)[-_MOST_TERMS:]
        if name in ("exp", "exp2"):
            fresh = (view for view in views if not view.name.startswith(_EXPONENTIATED))
            views = [dataclasses.replace(v, name=_EXPONENTIATED + v.name) for v in fresh]
        results.append(tuple(views) or Flow.CONSTANT)
    return results


def _fit(scores: Site, queries: int, mix: Site, side: int) -> bool:
    """Weights around an exponential are a router's or an MLP's, unless the queries are among them.

    Queries come from `params` where they are learned, or are the function's first argument.
    """
    if not scores.weight:
        return not mix.weight
    has_same_size = math.prod(scores.shapes[2]) == math.prod(shape_of(mix.eqn.invars[side]))
    is_alike = has_same_size and _batch_size(scores) == _batch_size(mix)
    return is_alike and (scores.weight_side == queries or scores.has_two_weights)


def _batch_size(site: Site) -> int:
    return math.prod(shape_of(site.eqn.invars[0])[axis] for axis in _batch_axes(site, 0))


def _batch_axes(site: Site, side: int) -> tuple[int, ...]:
    return tuple(site.eqn.params["dimension_numbers"][1][side])


def _queries_side(scores: Site, view: View, mix: Site, side: int) -> int:
    """Which operand of `scores` holds the queries, given how `mix` reads the result."""
    # A dot's result has its batch axes, then the free axes of lhs, then those of rhs.
    end_of_lhs = len(shape_of(scores.eqn.invars[0])) - len(scores.contracted(0))
    of_lhs = set(range(len(_batch_axes(scores, 0)), end_of_lhs))
    of_rhs = set(range(end_of_lhs, len(view.shape)))
    summed = mix.contracted(side)
    if keys := view.touched(summed):
        return int(bool(keys & of_lhs))
    # The keys' axis was cut, joined or of length one, so go by the axes that are kept.
    return int(bool(view.touched(set(range(len(view.axes))) - set(summed)) & of_rhs))
