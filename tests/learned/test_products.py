from functools import partial

import chex
import jax
import jax.numpy as jnp
import pytest

from roundel.learned.products import in_precision, with_fast_convolutions
from roundel.rewrite.matmuls import replace_matmuls
from tests.learned.toys import normal


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("bti,oi->bto", [(2, 3, 4), (5, 4)]),
        ("bi,io->bo", [(3, 4), (4, 4)]),
        ("bi,io->bo", [(3, 5), (5, 2)]),
        ("ib,io->bo", [(4, 4), (4, 4)]),
        ("eb,eo->ebo", [(2, 3), (2, 4)]),
        ("bi,i->b", [(3, 4), (4,)]),
    ],
)
def test_a_steps_products_have_the_plain_gradients(spec, shapes):
    def apply(w, x):
        return jnp.einsum(spec, x, w)

    x, w = (normal(seed, *shape) for seed, shape in enumerate(shapes))
    replaced = replace_matmuls(apply, lambda site: partial(in_precision, site, "float32"))

    @jax.jit
    def gradients(w, x):
        return [
            jax.grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1))(w, x) for f in (apply, replaced)
        ]

    chex.assert_trees_all_close(*gradients(w, x), atol=1e-5)


@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions_in_the_fast_layout_have_the_plain_gradients(groups):
    def loss(w, x):
        y = jax.lax.conv_general_dilated(x, w, (2, 1), "SAME", feature_group_count=groups)
        return jnp.sin(y).sum()

    @jax.jit
    def both(w, x):
        plain = partial(jax.value_and_grad(loss, (0, 1)), w, x)
        return plain(), with_fast_convolutions(plain)

    chex.assert_trees_all_close(
        *both(normal(0, 6, 4 // groups, 3, 2), normal(1, 2, 4, 7, 5)), atol=1e-4
    )
