"""Looking into products that already have a recipe, as `roundel.dot_general`'s do."""

import dataclasses
from collections.abc import Iterator

from jax.extend import core

from roundel.rewrite.plan import is_quantized_already
from roundel.rewrite.sites import Site, is_plain_product


def opened(site: Site) -> Site | None:
    """The plain product of (input, weight) that a site amounts to, if it amounts to one."""
    if is_plain_product(site.eqn):
        return site
    if not is_quantized_already(site.eqn):
        return None
    # Any earlier product is a Hadamard transform.
    *_, product = filter(is_plain_product, _equations(site.eqn))
    return dataclasses.replace(site, eqn=product, weight_side=1)


def _equations(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    yield eqn
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from _equations(inner)
