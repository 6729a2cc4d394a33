"""What a walk of a jaxpr finds: its sites, and the calls, loops and branches around them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend import core

from roundel.rewrite import experts
from roundel.rewrite.equations import CUSTOM_CALLS
from roundel.rewrite.origins import (
    Origin,
)
from roundel.rewrite.patterns import Directory
from roundel.rewrite.sites import Site


@dataclasses.dataclass(frozen=True)
class Context:
    """What surrounds a jaxpr."""

    stack: tuple[Any, ...] = ()
    """JAX's name stack: scopes and transformations."""
    repeats: int = 1
    earlier: tuple[Site, ...] = ()
    """In a custom backward rule, the sites of the forward rule."""
    in_custom_function: bool = False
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
    sites_in_derivative: Callable[[], list[Site] | None]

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
        is_custom = self.eqn.primitive.name in CUSTOM_CALLS
        return self.sites_in_derivative() if is_custom and not self.sites else []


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
