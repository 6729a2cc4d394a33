"""Running a transformation over recorded gradients, in one compilation."""

import jax
import numpy as np
import optax

import roundel as rd
from tests import golden


def run(tx, params, grads, state=None, **per_step):
    """The parameters after each step, and the last state. `per_step` sets variables."""

    def step(carry, inputs):
        params, state = carry
        grads, settings = inputs
        updates, state = tx.update(grads, rd.set_hyperparams(state, **settings), params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    def whole(params, grads, state, per_step):
        state = tx.init(params) if state is None else state
        (_, state), path = jax.lax.scan(step, (params, state), (grads, per_step))
        return path, state

    return jax.jit(whole)(params, grads, state, {k: np.array(v) for k, v in per_step.items()})


def arrays(named_values):
    return {name: golden.array(values) for name, values in named_values.items()}


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, rtol, atol), actual, expected)


def assert_same(actual, expected):
    jax.tree.map(lambda a, e: np.testing.assert_array_equal(a, e, strict=True), actual, expected)
