"""The CPU's schedule gives the bits of the plain path, with less compiling and copying."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import roundel as rd
from tests import meshes

SGD = optax.sgd(2.0**-4, momentum=0.5)  # Powers of two: no fused multiply-add can move a bit.
CHAIN = optax.chain(rd.bfp_shadow(), SGD)


def stepping(optimizer):
    def step(params, state):
        narrow = rd.narrow_params(params, state) if optimizer is CHAIN else params
        updates, state = optimizer.update(narrow, state, params)
        return optax.apply_updates(params, updates), state

    return step


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


@pytest.mark.parametrize(
    "optimizer", [CHAIN, rd.with_shadow(SGD, "bfp4", "bfp12"), rd.quantize_state(SGD, "mxfp8")]
)
def test_like_leaves_are_rounded_by_one_loop(optimizer):
    def roundings(count):
        params = [normal(0, 3, 40)] * count
        lowered = jax.jit(step).lower(params, jax.eval_shape(optimizer.init, params))
        return lowered.compiler_ir("hlo").as_hlo_text().count(" while(")

    step, params = stepping(optimizer), [normal(0, 7), *(normal(n, 3, 40) for n in range(6))]
    state = jax.jit(optimizer.init)(params)
    with rd.schedule("plain"):
        expected = jax.jit(step)(params, state)
    assert meshes.bits(jax.jit(step)(params, state)) == meshes.bits(expected)
    assert 0 < roundings(6) == roundings(12)


@pytest.mark.optimized
def test_a_chain_stores_no_sum_and_copies_no_parameter():
    def step(params, state, gradient):
        updates, state = CHAIN.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
        return params, state, rd.narrow_params(params, state)

    params, gradient = normal(0, 512, 512), normal(1, 512, 512)
    arguments = params, CHAIN.init(params), gradient
    with rd.schedule("plain"):
        expected = jax.jit(step)(*arguments)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert "f32[512,512]{1,0} copy(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < params.nbytes
    assert meshes.bits(compiled(*arguments)) == meshes.bits(expected)


def test_a_chain_traces_on_an_explicit_mesh_of_one_device():
    params = [meshes.on("explicit", (1, 1), normal(0, 256, 256), "rows", "columns")]
    with jax.set_mesh(params[0].sharding.mesh):
        stepped, _ = jax.eval_shape(stepping(CHAIN), params, CHAIN.init(params))
    assert stepped[0].sharding.spec == params[0].sharding.spec
