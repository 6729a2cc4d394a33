"""A traced model as a chain of segments, so that one segment's statistics are held at a time.

An *activation* is a value that depends on both the inputs and the parameters. The chain is cut
wherever only one activation is still needed, as between residual blocks. Other values, such as an
attention mask or a transposed weight, are computed again by each segment that reads them.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

Arrays = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Function:
    """A segment's arithmetic. That of repeated layers is equal, and so is compiled once."""

    text: str
    program: core.ClosedJaxpr = dataclasses.field(compare=False)

    def __call__(self, params: Arrays, activations: Arrays, inputs: Arrays) -> list[jax.Array]:
        return list(core.jaxpr_as_fun(self.program)(*params, *activations, *inputs))


class Segment(NamedTuple):
    """`function` takes the segment before's activation, if there is one, and these others."""

    function: Function
    params: list[str]
    """Names of the model's parameters and constants."""
    inputs: list[int]
    """Positions among the model's inputs."""


def cut(
    model: Callable[[Mapping[str, jax.Array], Arrays], Arrays],
    params: Mapping[str, jax.ShapeDtypeStruct],
    inputs: Sequence[jax.ShapeDtypeStruct],
    weights: Collection[str],
) -> tuple[list[Segment], dict[str, jax.Array]]:
    """The segments of `model(params, inputs)`, and the constants that they read, by name.

    Each of `weights` is read by one segment. The last segment has none, and gives the outputs.
    """
    closed = jax.make_jaxpr(lambda values, x: model(dict(zip(params, values, strict=True)), x))(
        list(params.values()), list(inputs)
    )
    jaxpr = closed.jaxpr
    constants = {f"constant {number}": x for number, x in enumerate(closed.consts)}
    parameters, arguments = jaxpr.invars[: len(params)], jaxpr.invars[len(params) :]
    names = dict(zip([*jaxpr.constvars, *parameters], [*constants, *params], strict=True))
    positions = {var: position for position, var in enumerate(arguments)}
    equations = _needed(jaxpr.eqns, jaxpr.outvars, [])[0]
    quantized = {var for var in parameters if names[var] in weights}
    ends = _ends(equations, jaxpr.outvars, set(parameters), set(arguments), quantized)

    segments: list[Segment] = []
    carried: list[core.Var] = []
    for results in [*ends, jaxpr.outvars]:
        own, read = _needed(equations, results, carried)
        held, given = ([var for var in read if var in known] for known in (names, positions))
        function = _function(own, [*held, *carried, *given], results)
        segments.append(Segment(function, [names[v] for v in held], [positions[v] for v in given]))
        carried = _variables(results)
    return segments, constants


def _ends(
    equations: Sequence[core.JaxprEqn],
    outputs: Sequence[core.Var | core.Literal],
    parameters: set[core.Var],
    arguments: set[core.Var],
    weights: set[core.Var],
) -> list[list[core.Var]]:
    """The activations at which each segment that has weights ends."""
    of_params, of_inputs = set(parameters), set(arguments)
    made_of = {weight: {weight} for weight in weights}  # For views of weights, as a transpose is.
    meets: list[set[core.Var]] = []
    for equation in equations:
        operands = _variables(equation.invars)
        for dependent in of_params, of_inputs:
            if not dependent.isdisjoint(operands):
                dependent.update(equation.outvars)
        sources = {weight for var in operands for weight in made_of.get(var, ())}
        if of_inputs.isdisjoint(operands):
            made_of |= dict.fromkeys(equation.outvars, sources)
            sources = set()
        meets.append(sources)

    last_read = {var: at for at, each in enumerate(equations) for var in _variables(each.invars)}
    last_read |= dict.fromkeys(_variables(outputs), len(equations))
    last_met = {weight: at for at, met in enumerate(meets) for weight in met}
    ends: list[list[core.Var]] = []
    live: list[core.Var] = []
    open_weights: set[core.Var] = set()
    for at, equation in enumerate(equations):
        live += [var for var in equation.outvars if var in of_params and var in of_inputs]
        live = [var for var in live if last_read.get(var, at) > at]
        open_weights |= meets[at]
        is_narrow = len(live) == 1 and _is_float(live[0])
        if open_weights and all(last_met[weight] <= at for weight in open_weights) and is_narrow:
            ends.append(list(live))
            open_weights = set()
    return [*ends, live] if open_weights else ends


def _is_float(var: core.Var) -> bool:
    aval = var.aval
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.floating)


def _needed(
    equations: Sequence[core.JaxprEqn],
    results: Iterable[core.Var | core.Literal],
    given: Collection[core.Var],
) -> tuple[list[core.JaxprEqn], list[core.Var]]:
    """The equations that lead from `given` to `results`, and what they read, in order."""
    wanted, kept = set(_variables(results)).difference(given), []
    for equation in reversed(equations):
        if not wanted.isdisjoint(equation.outvars):
            kept.append(equation)
            wanted.update(var for var in _variables(equation.invars) if var not in given)
    kept.reverse()
    read = [atom for equation in kept for atom in equation.invars]
    return kept, list(dict.fromkeys(_variables([*read, *results])))


def _function(
    equations: Sequence[core.JaxprEqn],
    arguments: Sequence[core.Var],
    results: Sequence[core.Var | core.Literal],
) -> Function:
    def run(*given: jax.Array) -> list[jax.Array]:
        values = dict(zip(arguments, given, strict=True))

        def value_of(atom: core.Var | core.Literal) -> jax.Array:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for equation in equations:
            primitive = equation.primitive
            with equation.ctx.manager:
                settings = primitive.get_bind_params(equation.params)
                found = primitive.bind(*map(value_of, equation.invars), **settings)
            values.update(
                zip(equation.outvars, found if primitive.multiple_results else [found], strict=True)
            )
        return [value_of(atom) for atom in results]

    program = jax.make_jaxpr(run)(*(var.aval for var in arguments))
    # A printed jaxpr leaves out its arrays' values, so one that has any is like no other.
    text = str(program.jaxpr)
    return Function(
        f"{id(program)}" if _hides_arrays(program) or "[...]" in text else text, program
    )


def _hides_arrays(program: core.ClosedJaxpr) -> bool:
    def has_constants(jaxpr: core.Jaxpr) -> bool:
        inner = (each for eqn in jaxpr.eqns for each in core.jaxprs_in_params(eqn.params))
        return bool(jaxpr.constvars) or any(map(has_constants, inner))

    return has_constants(program.jaxpr)


def _variables(atoms: Iterable[core.Var | core.Literal]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]
