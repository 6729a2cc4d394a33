"""Reading the equations that hold jaxprs: calls, loops and custom rules."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from roundel.ops import product
from roundel.rewrite.sites import is_product

CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
_CALLS = ("jit", "closed_call", "call", "remat2", "shard_map", *CUSTOM_CALLS)


def is_container(eqn: core.JaxprEqn) -> bool:
    """Whether it is a call, a loop or a branch whose products can be replaced."""
    is_known = eqn.primitive.name in (*_CALLS, "scan", "while", "cond")
    return is_known and not is_quantized_already(eqn)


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


def derivative(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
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


def holds_product(eqn: core.JaxprEqn) -> bool:
    """Whether it is one, or has one at any depth."""
    return is_product(eqn) or any(map(holds_product, _inner_equations(eqn)))


def _inner_equations(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    for jaxpr in core.jaxprs_in_params(eqn.params):
        yield from jaxpr.eqns
