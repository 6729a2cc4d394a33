"""Finding the products of a jaxpr, through every level of calls, loops and branches."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend import core
from jax.extend.core.primitives import conv_general_dilated_p

from roundel.ops.bilinear import WEIGHT_GRAD
from roundel.rewrite import attention, backward, experts
from roundel.rewrite.equations import CUSTOM_CALLS as CUSTOM_CALLS
from roundel.rewrite.equations import derivative, holds_product, is_container
from roundel.rewrite.equations import is_quantized_already as is_quantized_already
from roundel.rewrite.equations import scan_counts as scan_counts
from roundel.rewrite.origins import (
    Flow,
    Origin,
    View,
    follow,
    is_weight,
    join,
    rearranged,
    shape_of,
    views_of,
)
from roundel.rewrite.outline import Container as Container
from roundel.rewrite.outline import Context as Context
from roundel.rewrite.outline import Plan as Plan
from roundel.rewrite.patterns import ACTIVATIONS
from roundel.rewrite.sites import Site, is_mark, is_readable_product, scopes_in
from roundel.rewrite.tracing import Traced

_FIRST_MARK = 2**29


def plan_of(traced: Traced) -> Plan:
    """The plan of a whole function."""
    origins: list[Origin] = [
        Flow.ACTIVATION if x.name is None else (View.whole(x.name, x.value.shape, x.stored),)
        for x in traced.inputs
    ]
    context = Context(stacked=traced.stacked)
    plan = Planner().plan(traced.jaxpr, origins, context)
    # Only a later product shows that an earlier one gave attention's scores.
    if found := attention.sites_in(plan):
        context = Context(stacked=traced.stacked, attention=found)
        plan = Planner().plan(traced.jaxpr, origins, context)
    context.directory.enter(plan.sites, plan.marks)
    return plan


def closure_sites(traced: Traced) -> list[Site]:
    """The same sites as in `plan_of`, if the weights were the arrays that `fn` closes over."""
    origins: list[Origin] = [Flow.ACTIVATION] * len(traced.inputs)
    return Planner(closures_are_weights=True).plan(traced.jaxpr, origins, Context()).sites


class Planner:
    """Walks jaxprs in order, and numbers their sites: first with `numbers`, then from `spare`."""

    def __init__(
        self,
        numbers: Sequence[int] = (),
        spare: int = 0,
        closures_are_weights: bool = False,
        known_marks: Sequence[Site] = (),
    ) -> None:
        self.numbers, self.spare = numbers, spare
        self.closures_are_weights = closures_are_weights
        self.known_marks = known_marks
        self.sites: list[Site] = []
        self.marks: list[Site] = []
        self.picks_matrix = False
        """Whether the present scan's body takes a weight from a stack by its counter."""

    def plan(self, jaxpr: Any, origins: Sequence[Origin], context: Context) -> Plan:
        consts = jaxpr.consts if isinstance(jaxpr, core.ClosedJaxpr) else ()
        jaxpr = jaxpr.jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else jaxpr
        known: dict[Any, Origin] = dict.fromkeys(jaxpr.constvars, Flow.ACTIVATION)
        if self.closures_are_weights:
            known = {var: (View.whole("closure", shape_of(var), None),) for var in known}
        known.update(zip(jaxpr.invars, origins, strict=True))

        def read(atoms: Sequence[Any]) -> list[Origin]:
            return [Flow.CONSTANT if isinstance(x, core.Literal) else known[x] for x in atoms]

        steps: dict[int, Site | Container] = {}
        start, elsewhere = len(self.sites), set[str]()
        first_mark, slices = len(self.marks), list[experts.Slice]()
        for index, eqn in enumerate(jaxpr.eqns):
            inputs, name = read(eqn.invars), eqn.primitive.name
            stack = (*context.stack, *eqn.source_info.name_stack.stack)
            here = dataclasses.replace(context, stack=stack)
            if is_container(eqn):
                number = self._next_number()
                plans, results = self._container(eqn, inputs, here)
                later = functools.partial(_sites_in_derivative, eqn, inputs, here)
                steps[index] = Container(eqn, plans, inputs, here, number, later)
                elsewhere.update(*(plan.read_elsewhere for plan in plans))
                slices += [each for plan in plans for each in plan.slices]
                if name == "scan":
                    slices += experts.scanned(eqn, inputs[sum(scan_counts(eqn.params)) :])
            elif holds_product(eqn):
                steps[index] = site = self._site(eqn, inputs, here)
                results = [_product_origin(site, inputs)] * len(eqn.outvars)
            else:
                results = follow(eqn, inputs)
                taken = experts.indexed(eqn, inputs, results)
                self.picks_matrix |= any(each.is_step and each.view.is_matrix for each in taken)
                slices += taken
                if is_mark(eqn):
                    steps[index] = self._mark(eqn, here)
                if results and not any(map(is_weight, results)):
                    elsewhere.update(view.name for each in inputs for view in views_of(each))
            known.update(zip(eqn.outvars, results, strict=True))
        sites, marks, results = self.sites[start:], self.marks[first_mark:], read(jaxpr.outvars)
        return Plan(jaxpr, consts, steps, sites, results, frozenset(elsewhere), marks, slices)

    def _next_number(self) -> int:
        count = len(self.sites)
        return self.numbers[count] if count < len(self.numbers) else (self.spare + count) % 2**32

    def _site(self, eqn: core.JaxprEqn, origins: list[Origin], context: Context) -> Site:
        number = self._next_number()
        roles = attention.roles_of(eqn, context.attention.get(number))
        side = _weight_side(eqn, origins, roles)
        if is_readable_product(eqn):
            weight = views_of(origins[side])
        else:
            weight = views_of(join([o for o in origins if is_weight(o)]))
        names = tuple(dict.fromkeys(view.name for view in weight)) or (self._scope(context),)
        site = dataclasses.replace(
            context.site(eqn, number, names),
            weight=weight,
            weight_side=side,
            roles=roles,
            has_two_weights=all(map(is_weight, origins[:2])),
        )
        if is_readable_product(eqn):
            site = backward.recognise(site, origins, context.stack, self.sites, context.earlier)
            site = dataclasses.replace(
                site, split=experts.split_of(site, self.sites, context.stacked)
            )
        self.sites.append(site)
        return site

    def _mark(self, eqn: core.JaxprEqn, context: Context) -> Site:
        """Marks are numbered apart, so that adding one changes no product's noise."""
        names = ("/".join([*scopes_in(context.stack), eqn.params["name"]]),)
        used = {mark.number for mark in self.marks}
        known = (m.number for m in self.known_marks if m.names == names and m.number not in used)
        number = next(known, (_FIRST_MARK + self.spare + len(self.marks)) % 2**32)
        is_in_grad = any(entry.name == "jvp" for entry in context.stack)
        mark = context.site(eqn, number, names)
        self.marks.append(
            dataclasses.replace(mark, has_own_gradient=is_in_grad or context.in_custom_function)
        )
        return self.marks[-1]

    def _scope(self, context: Context) -> str:
        """Linen names its scopes. Elsewhere, the module of the latest weight stands in."""
        scopes = scopes_in(context.stack)
        latest = next((s for s in [*context.earlier, *self.sites][::-1] if s.weight), None)
        if not scopes and latest is not None:
            layer = re.sub(r"[/.](kernel|weight|embedding)$", "", latest.names[0])
            scopes = re.findall(r"^(.+)[/.]", layer)
        return "/".join([*scopes, ACTIVATIONS])

    def _container(
        self, eqn: core.JaxprEqn, origins: list[Origin], context: Context
    ) -> tuple[list[Plan], list[Origin]]:
        name, params = eqn.primitive.name, eqn.params
        if name == "cond":
            plans = [self.plan(branch, origins[1:], context) for branch in params["branches"]]
            return plans, [join(each) for each in zip(*(p.results for p in plans), strict=True)]
        if name == "scan":
            return self._scan(params, origins, context)
        if name == "while":
            fixed, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            body, carry = self._loop(
                params["body_jaxpr"], origins[fixed:end], origins[end:], [], context
            )
            return [body, self.plan(params["cond_jaxpr"], origins[:fixed] + carry, context)], carry
        if name == "shard_map":
            shards = math.prod(params["mesh"].shape[a] for a in params["newly_manual_axes"])
            context = dataclasses.replace(context, repeats=context.repeats * shards)
        if name in CUSTOM_CALLS:
            context = dataclasses.replace(context, in_custom_function=True)
        plan = self.plan(params.get("jaxpr") or params["call_jaxpr"], origins, context)
        return [plan], plan.results

    def _scan(
        self, params: Mapping[str, Any], origins: list[Origin], context: Context
    ) -> tuple[list[Plan], list[Origin]]:
        fixed, carried = scan_counts(params)
        end, start, first_mark = fixed + carried, len(self.sites), len(self.marks)
        sliced = [rearranged(origin, lambda axes: axes[1:]) for origin in origins[end:]]

        def walk(over_layers: bool) -> tuple[Plan, list[Origin]]:
            del self.sites[start:], self.marks[first_mark:]
            inner = context.in_scan(params["length"], over_layers, params["reverse"])
            return self._loop(params["jaxpr"], origins[:fixed], origins[fixed:end], sliced, inner)

        outer_picks, self.picks_matrix = self.picks_matrix, False
        slices_weight = any(map(is_weight, sliced))
        body, carry = walk(slices_weight)
        if self.picks_matrix and not slices_weight:
            body, carry = walk(True)
        self.picks_matrix = outer_picks
        stacked = [rearranged(y, lambda axes: [None, *axes]) for y in body.results[carried:]]
        return [body], [*carry, *stacked]

    def _loop(
        self,
        body: Any,
        fixed: list[Origin],
        carry: list[Origin],
        sliced: list[Origin],
        context: Context,
    ) -> tuple[Plan, list[Origin]]:
        """A carry that starts as a weight, such as a learned first state, may not stay one."""
        start, first_mark = len(self.sites), len(self.marks)
        while True:
            plan = self.plan(body, [*fixed, *carry, *sliced], context)
            joined = [join(pair) for pair in zip(carry, plan.results, strict=False)]
            # Only a change of kind counts: the views of a weight could go on changing for ever.
            settled = [
                old if is_weight(old) and is_weight(new) else new
                for old, new in zip(carry, joined, strict=True)
            ]
            if settled == carry:
                return plan, carry
            carry = settled
            del self.sites[start:], self.marks[first_mark:]


def _sites_in_derivative(
    eqn: core.JaxprEqn, origins: list[Origin], context: Context
) -> list[Site] | None:
    try:
        jaxpr = derivative(eqn)
    except Exception:  # noqa: BLE001
        # A rule may raise anything, and will again if a gradient is asked for.
        return None
    return Planner(spare=2**30).plan(jaxpr, origins, context).sites


def _weight_side(eqn: core.JaxprEqn, origins: Sequence[Origin], roles: Sequence[str]) -> int:
    """Of two operands from `params`, the weight is the one nearer to being a whole matrix."""
    if eqn.primitive is conv_general_dilated_p or not is_readable_product(eqn):
        return 1
    if roles and is_weight(origins[0]) == is_weight(origins[1]):
        return int(roles[1] in ("k", "v"))

    def merit(origin: Origin) -> int:
        return max((1 + min(2, sum(map(bool, v.axes))) for v in views_of(origin)), default=0)

    return int(merit(origins[1]) >= merit(origins[0]))


def _product_origin(site: Site, origins: Sequence[Origin]) -> Origin:
    """A product of weights alone is no activation: `w + a @ b` is still the weight `w`."""
    if site.stage == WEIGHT_GRAD and site.weight:
        return join([*origins, Flow.UPDATE])
    return Flow.CONSTANT if all(map(is_weight, origins)) else join([*origins, Flow.ACTIVATION])
