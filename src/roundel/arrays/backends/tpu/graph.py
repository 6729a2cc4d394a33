"""A traced function as a graph of values, with its `jit` calls opened."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core.primitives import jit_p

from roundel.arrays.backends.tpu import words
from roundel.arrays.backends.tpu.marks import Mark
from roundel.arrays.backends.tpu.pieces import Grain


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    node: "Node | None" = None
    array: Any = None
    """Given for inputs and constants, and filled in as the others are computed."""
    is_literal: bool = False
    home: tuple[tuple[int, ...], Grain] | None = None
    """For what elementwise steps make from a mark's result: the marked shape, and its own grain."""


@dataclasses.dataclass(eq=False)
class Node:
    order: int
    eqn: core.JaxprEqn
    operands: list[Value]
    results: list[Value] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        work = self.eqn.params.get("work")
        self.mark = work if isinstance(work, Mark) else None
        self.has_run = False
        self.is_elementwise = words.takes(self.eqn)
        self.results = [Value(var.aval, self) for var in self.eqn.outvars]
        if self.mark:
            self.results[0].home = self.mark.shape, self.mark.target
        elif self.is_elementwise:
            alike = (x for x in self.operands if x.aval.shape == self.results[0].aval.shape)
            self.results[0].home = next((x.home for x in alike if x.home), None)

    def run(self) -> None:
        """As an ordinary equation."""
        eqn, arrays = self.eqn, [x.array for x in self.operands]
        with eqn.ctx.manager:
            results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
        results = results if eqn.primitive.multiple_results else [results]
        self.has_run = True
        for value, array in zip(self.results, results, strict=True):
            value.array = array


def opened(traced: core.ClosedJaxpr, inputs: Sequence[Value]) -> tuple[list[Value], list[Node]]:
    """The results, and the nodes that must run for their effects."""
    orders, effects = itertools.count(), []

    def enter(closed: core.ClosedJaxpr, arguments: Iterable[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, const in zip(jaxpr.constvars, closed.consts, strict=True):
            values[var] = Value(var.aval, array=const)

        def read(x: Any) -> Value:
            literal = isinstance(x, core.Literal)
            return Value(x.aval, array=x.val, is_literal=True) if literal else values[x]

        for eqn in jaxpr.eqns:
            operands = [read(x) for x in eqn.invars]
            if _is_plain_call(eqn):
                results = enter(eqn.params["jaxpr"], operands)
            else:
                node = Node(next(orders), eqn, operands)
                results = node.results
                effects.extend([node] if eqn.effects else [])
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(x) for x in jaxpr.outvars]

    return enter(traced, inputs), effects


def _is_plain_call(eqn: core.JaxprEqn) -> bool:
    """A `jit` that names shardings does more than call its function."""
    if eqn.primitive is not jit_p:
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return not any(isinstance(each, jax.sharding.Sharding) for each in shardings)
