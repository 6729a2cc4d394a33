"""Each product rounds halves to 0 or 1 and multiplies by the identity, so it shows its noise."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import roundel as rd

COIN = rd.Quantizer(rd.FixedPoint(8, 0), rd.stochastic)
RECIPE = rd.Recipe(rd.Pass(COIN, None), rd.Pass(COIN, None))
EYE, HALVES = np.eye(16, dtype=np.float32), np.full((16, 16), 0.5, np.float32)
MESH = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
KEY = jax.random.key(0)


def assert_independent(patterns):
    patterns = np.concatenate([np.reshape(each, (-1, 256)) for each in jax.tree.leaves(patterns)])
    assert set(np.unique(patterns)) == {0, 1}
    for a, b in itertools.combinations(patterns, 2):
        assert abs(np.mean(a == b) - 0.5) < 0.15  # 4.8 standard deviations


def over_shards(f, **settings):
    return jax.shard_map(f, mesh=MESH, in_specs=(P(), P("data")), out_specs=P("data"), **settings)


def test_noise_differs_by_site_loop_step_shard_and_key():
    shared = jax.jit(lambda w, x: x @ w)

    def everywhere(w, x):
        def twice(body):
            return lax.scan(lambda _, __: (None, body()), None, length=2)[1]

        def step(state):
            return state[0] + 1, state[1].at[state[0]].set(x @ w)

        both = jnp.stack([x, x])
        return [
            twice(lambda: x @ w),
            over_shards(shared)(w, both),
            over_shards(shared, check_vma=False)(w, both),
            shared(w, x),
            shared(w, x),
            twice(lambda: twice(lambda: x @ w)),
            lax.while_loop(lambda state: state[0] < 2, step, (0, both))[1],
            jax.vmap(shared, (None, 0))(w, both),
        ]

    quantized = jax.jit(rd.quantize_matmuls(everywhere, RECIPE))
    first, again, other = (
        quantized(EYE, HALVES, rounding_key=jax.random.key(seed)) for seed in (0, 0, 1)
    )
    np.testing.assert_equal(jax.device_get(first), jax.device_get(again))
    assert_independent([first, other])


def test_backward_noise_differs_too():
    def steps(w, xs):
        return lax.map(lambda x: x @ w, xs)

    def both(xs):
        quantized = rd.quantize_matmuls(steps, RECIPE)
        y, pull = jax.vjp(lambda xs: quantized(EYE, xs, rounding_key=KEY), xs)
        return y, pull(xs)

    assert_independent(jax.jit(both)(np.stack([HALVES] * 2)))


def test_a_shard_map_outside_gives_each_shard_its_own_noise():
    quantized = rd.quantize_matmuls(lambda w, x: x @ w, RECIPE)
    mapped = over_shards(lambda w, x: quantized(w, x, rounding_key=KEY))
    assert_independent(jax.jit(mapped)(EYE, np.stack([HALVES] * 2)))


def test_a_product_that_all_shards_repeat_stays_the_same_on_each():
    def model(w, x):
        return over_shards(lambda w, x: x + HALVES @ w)(w, x)

    quantized = jax.jit(rd.quantize_matmuls(model, RECIPE))
    first, second = quantized(EYE, jnp.zeros((2, 16, 16)), rounding_key=KEY)
    np.testing.assert_array_equal(first, second)
    assert 0 < first.mean() < 1


def with_rule(f):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda w, x: (f(w, x), None), lambda _, c: (None, c))
    return wrapped


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, with_rule])
def test_wrappers_and_differentiation_leave_the_noise_as_it_is(wrap):
    def model(wrap):
        def two(w, x):
            return x @ w + 2 * wrap(lambda w, x: x @ w)(w, x)

        return lambda x: rd.quantize_matmuls(two, RECIPE)(EYE, x, rounding_key=KEY)

    got = jax.jit(lambda x: (model(wrap)(x), jax.vjp(model(wrap), x)[0]))(HALVES)
    np.testing.assert_array_equal(got, [model(lambda f: f)(HALVES)] * 2)


def test_a_function_that_takes_a_rounding_key_itself_still_gets_it():
    inner = rd.quantize_matmuls(lambda w, x: x @ w, RECIPE)
    outer = rd.quantize_matmuls(inner, "fp8")
    np.testing.assert_array_equal(outer(EYE, HALVES, rounding_key=KEY), inner(EYE, HALVES, KEY))


def test_a_missing_or_wrong_key_is_refused():
    quantized = rd.quantize_matmuls(lambda w, x: x @ w, "hbfp8")
    with pytest.raises(ValueError, match=r"hbfp8 rounds at random.*rounding_key="):
        quantized(EYE, HALVES)
    with pytest.raises(TypeError, match="one JAX random key"):
        quantized(EYE, HALVES, rounding_key=0)
