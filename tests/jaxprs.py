"""Reading a program's loops and products from its jaxpr."""

from jax.extend import core


def equations(jaxpr):
    """Every equation, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def sequential_steps(jaxpr):
    """How often the innermost loops' bodies run."""
    steps = 0
    for eqn in jaxpr.eqns:
        assert eqn.primitive.name != "while", "a loop of unknown length"
        inside = sum(map(sequential_steps, core.jaxprs_in_params(eqn.params)))
        steps += eqn.params["length"] * max(inside, 1) if eqn.primitive.name == "scan" else inside
    return steps
