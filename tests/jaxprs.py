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


def float32_precisions(jaxpr):
    """Those of all products with a float32 operand. None leaves the choice to the device."""
    return {
        eqn.params["precision"]
        for eqn in equations(jaxpr)
        if eqn.primitive.name in ("dot_general", "conv_general_dilated")
        if any(operand.aval.dtype == "float32" for operand in eqn.invars)
    }
