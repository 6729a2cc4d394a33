"""JAX rules for torch's operators. Torch rewrites most other operators in terms of these."""

from torch_bridge.operators import (
    casts,
    fourier,
    indexing,
    layers,
    ordering,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    shapes,
)

RULES = {
    name: rule
    for family in (
        casts,
        fourier,
        indexing,
        layers,
        ordering,
        pointwise,
        pooling,
        products,
        recurrent,
        reductions,
        resampling,
        shapes,
    )
    for name, rule in family.table.items()
}
