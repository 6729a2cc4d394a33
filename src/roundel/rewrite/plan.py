"""Finding the products of a jaxpr, through every level of calls, loops and branches."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core.primitives import conv_general_dilated_p

from roundel.ops import product
from roundel.rewrite import attention, backward, experts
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
from roundel.rewrite.patterns import ACTIVATIONS, Directory
from roundel.rewrite.sites import Site, is_mark, is_product, is_readable_product, scopes_in
from roundel.rewrite.tracing import Traced

CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
_CALLS = ("jit", "closed_call", "call", "remat2", "shard_map", *CUSTOM_CALLS)
_FIRST_MARK = 2**29


@dataclasses.dataclass(frozen=True)
class Context:
    """What surrounds a jaxpr."""

    stack: tuple[Any, ...] = ()
    """JAX's name stack: scopes and transformations."""
    repeats: int = 1
    earlier: tuple[Site, ...] = ()
    """In a custom backward rule, the sites of the forward rule."""
    loops: tuple[int, ...] = ()
    """The lengths of the enclosing scans, outermost first."""
    layer_loops: tuple[int, ...] = ()
    first_layer: tuple[int, ...] = ()
    stacked: Mapping[str, Sequence[int]] | None = None
    """Each leaf's axes of layers and experts. With None, the products show them."""
    attention: Mapping[int, Site] = dataclasses.field(default_factory=dict)
    """Attention's sites by number, with their roles, from an earlier walk."""
    directory: Directory = dataclasses.field(default_factory=Directory)

    def site(self, eqn: core.JaxprEqn, number: int, names: tuple[str, ...]) -> Site:
        """A site here, as yet with no weight."""
        return Site(
            eqn,
            number,
            names,
            weight=(),
            weight_side=1,
            repeats=self.repeats,
            loops=self.loops,
            layer_loops=self.layer_loops,
            first_layer=self.first_layer,
            directory=self.directory,
        )

    def in_scan(self, length: int, over_layers: bool, reverse: bool) -> "Context":
        inner = dataclasses.replace(
            self, repeats=self.repeats * length, loops=(*self.loops, length)
        )
        if not over_layers:
            return inner
        return dataclasses.replace(
            inner,
            layer_loops=(*self.layer_loops, len(self.loops)),
            first_layer=(*self.first_layer, length - 1 if reverse else 0),
        )


@dataclasses.dataclass(frozen=True)
class Container:
    """An equation that holds jaxprs, with a plan for each."""

    eqn: core.JaxprEqn
    plans: list["Plan"]
    origins: list[Origin]
    context: Context
    first_number: int

    @property
    def sites(self) -> list[Site]:
        return [site for plan in self.plans for site in plan.sites]

    @property
    def sites_and_marks(self) -> list[Site]:
        return [site for plan in self.plans for site in plan.sites_and_marks]

    @functools.cached_property
    def rule_sites(self) -> list[Site] | None:
        """The products in the derivative of a custom function that holds none itself.

        None if the derivative cannot be traced here, and so may hold anything.
        """
        if self.eqn.primitive.name not in CUSTOM_CALLS or self.sites:
            return []
        try:
            jaxpr = _derivative(self.eqn)
        except Exception:  # noqa: BLE001
            # A rule may raise anything, and will again if a gradient is asked for.
            return None
        return Planner(spare=2**30).plan(jaxpr, self.origins, self.context).sites


@dataclasses.dataclass(frozen=True)
class Plan:
    """A jaxpr, with a step for each equation that is a product or holds a jaxpr."""

    jaxpr: core.Jaxpr
    consts: Sequence[Any]
    steps: dict[int, Site | Container]
    sites: list[Site]
    results: list[Origin]
    read_elsewhere: frozenset[str]
    """The leaves that reach an activation by other ways than a product, as by a lookup."""
    marks: list[Site]
    """The values that the function names with `checkpoint_name`. They are not among `sites`."""
    slices: list[experts.Slice]
    """The layers that it takes from stacked leaves."""

    @property
    def rule_sites(self) -> list[Site]:
        """The products that only custom rules hold."""
        return [site for each in self.containers() for site in each.rule_sites or ()]

    @property
    def all_sites(self) -> list[Site]:
        return self.sites_and_marks + self.rule_sites

    @functools.cached_property
    def sites_and_marks(self) -> list[Site]:
        """In the function's order."""
        steps = self.steps.values()
        return [x for s in steps for x in ([s] if isinstance(s, Site) else s.sites_and_marks)]

    def containers(self) -> Iterator[Container]:
        """At every depth."""
        for step in self.steps.values():
            if isinstance(step, Container):
                yield step
                for plan in step.plans:
                    yield from plan.containers()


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


def is_quantized_already(eqn: core.JaxprEqn) -> bool:
    """Whether this is a call of `roundel.dot_general` or `roundel.conv_general_dilated`."""
    return eqn.primitive.name == "jit" and (
        eqn.params["jaxpr"].jaxpr.debug_info.func_filename == product.__file__
    )


def scan_counts(params: Any) -> tuple[int, int]:
    """How many of a scan's operands are fixed, and how many are carried."""
    if "ft_in" not in params:  # As in JAX 0.10.
        return params["num_consts"], params["num_carry"]
    fixed, carried, _ = params["ft_in"].unpack()
    return len(fixed), len(carried)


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
            if name in (*_CALLS, "scan", "while", "cond") and not is_quantized_already(eqn):
                number = self._next_number()
                plans, results = self._container(eqn, inputs, here)
                steps[index] = Container(eqn, plans, inputs, here, number)
                elsewhere.update(*(plan.read_elsewhere for plan in plans))
                slices += [each for plan in plans for each in plan.slices]
                if name == "scan":
                    slices += experts.scanned(eqn, inputs[sum(scan_counts(eqn.params)) :])
            elif _holds_product(eqn):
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
        self.marks.append(context.site(eqn, number, names))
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


def _derivative(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
    """The equation and its backward pass, for every float argument but those it closes over."""

    def there_and_back(*args: Any) -> Any:
        moved = {i: x for i, x in enumerate(args) if i >= eqn.params["num_consts"] and _inexact(x)}

        def of_moved(moved: dict[int, Any]) -> list[Any]:
            merged = (moved.get(i, x) for i, x in enumerate(args))
            settings = eqn.primitive.get_bind_params(eqn.params)
            return list(filter(_inexact, eqn.primitive.bind(*merged, **settings)))

        results, pull = jax.vjp(of_moved, moved)
        return pull(results)

    with eqn.ctx.manager:
        return jax.make_jaxpr(there_and_back)(*(var.aval for var in eqn.invars))


def _inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _holds_product(eqn: core.JaxprEqn) -> bool:
    return is_product(eqn) or any(map(_holds_product, _inner_equations(eqn)))


def _inner_equations(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    for jaxpr in core.jaxprs_in_params(eqn.params):
        yield from jaxpr.eqns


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
    if site.stage == product.WEIGHT_GRAD and site.weight:
        return join([*origins, Flow.UPDATE])
    return Flow.CONSTANT if all(map(is_weight, origins)) else join([*origins, Flow.ACTIVATION])
