"""Products quantized by hand, with arithmetic that shares nothing with the library's."""

import jax
import jax.numpy as jnp
import numpy as np

import roundel as rd

# A different grid for each of the six operands, so that a mix-up of any two shows.
FRACTION_BITS = {"x": 2, "w": 3, "c_dx": 4, "w_dx": 1, "c_dw": 5, "x_dw": 6}
_GRIDS = [rd.FixedPoint(16, bits) for bits in FRACTION_BITS.values()]
RECIPE = rd.Recipe(*(rd.Pass(*_GRIDS[i : i + 2]) for i in (0, 2, 4)), name="six grids")


def snap(x, operand):
    return jnp.round(x * 2.0 ** FRACTION_BITS[operand]) / 2.0 ** FRACTION_BITS[operand]


def by_hand(product):
    """`product(x, w)` as RECIPE describes it."""

    @jax.custom_vjp
    def quantized(x, w):
        return product(snap(x, "x"), snap(w, "w"))

    def backward(saved, c):
        x, w = saved
        (dx,) = jax.vjp(lambda x: product(x, snap(w, "w_dx")), x)[1](snap(c, "c_dx"))
        (dw,) = jax.vjp(lambda w: product(snap(x, "x_dw"), w), w)[1](snap(c, "c_dw"))
        return dx, dw

    quantized.defvjp(lambda x, w: (quantized(x, w), (x, w)), backward)
    return quantized


matmul = by_hand(jnp.matmul)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def value_and_grads(fn, *args, **kwargs):
    """The result, and the gradients of a fixed random projection of it."""

    def both(*args):
        result, pull = jax.vjp(lambda *args: fn(*args, **kwargs), *args)
        return result, pull(jnp.asarray(normal(99, *result.shape), result.dtype))

    return jax.jit(both)(*args)


def assert_close(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5, strict=True)
