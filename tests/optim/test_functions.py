"""A function `f(x, *, key, axis)` in the place of a format."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import roundel as rd
from tests.optim.trajectories import assert_close, normal

SGD = optax.sgd(0.5)
W, G = normal(2, 8), normal(2, 8, seed=1)


def signs(x, *, key, axis):
    return jnp.sign(x) * jnp.abs(x).mean(axis, keepdims=True)


def dithered(x, *, key, axis):
    return jnp.floor(x + jax.random.uniform(key, x.shape))


def expected(x):
    return np.sign(x) * np.abs(x).mean(-1, keepdims=True)


def first_update(tx, w=W):
    return jax.jit(lambda w: tx.update(G, tx.init(w), w)[0])(w)


@pytest.mark.parametrize(
    "tx",
    [
        rd.on_grid(SGD, signs),
        rd.with_shadow(SGD, [("*", signs)], [("*", None)], stacked={"*": 0}),
        rd.fixed_point_sgd(0.5, signs),
    ],
)
def test_the_weights_land_on_what_it_returns(tx):
    assert_close(W + first_update(tx), expected(W - 0.5 * G))


def test_it_rounds_gradients_and_both_widths_of_a_shadow():
    assert_close(first_update(rd.quantize_gradients(signs)), expected(G))
    tx = rd.shadow(signs, signs)

    @jax.jit
    def results(w):
        state = tx.init(w)
        narrow, pull = jax.vjp(lambda w: rd.narrow_params(w, state), w)
        return narrow, rd.wide_params(w, tx.update(narrow, state, w)[1]), *pull(G)

    assert_close(results(W), (expected(W), expected(W), G))


def test_it_gets_a_new_key_for_each_leaf_and_step():
    tx, halves = rd.quantize_gradients(dithered), [np.full(64, 0.5, np.float32)] * 2
    steps = jax.lax.scan(lambda state, _: tx.update(halves, state)[::-1], tx.init(halves), length=2)
    assert len(np.unique(np.concatenate(steps[1]), axis=0)) == 4


@pytest.mark.parametrize(
    "build",
    [
        lambda: rd.with_shadow(SGD, "bfp8", signs),
        lambda: rd.quantize_state(SGD, [("*", signs)]),
        lambda: rd.fixed_point_sgd(0.5, signs, 0.9).init(W),
    ],
)
def test_it_is_refused_by_name_where_codes_are_stored(build):
    with pytest.raises(TypeError, match=r"The function signs .* codes"):
        build()
