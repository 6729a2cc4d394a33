"""JAX rules for torch's operators. Torch rewrites most other operators in terms of these."""

from torch_bridge.operators import (
    indexing,
    layers,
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
        indexing,
        layers,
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
