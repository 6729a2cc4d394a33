"""Optimizer state on a mesh."""

import functools
import re

import jax
import optax
import pytest
from flax import serialization

import roundel as rd
from tests.meshes import KINDS, bits, on, shard_shapes
from tests.optim.trajectories import assert_close, normal, run

pytestmark = pytest.mark.optimized
TILES = rd.BFP(7, (32, 32))
OPTIMIZERS = {
    "chain": optax.chain(rd.bfp_shadow(), rd.quantize_state(optax.adam(0.01))),
    "wrapper": rd.with_shadow(optax.adam(0.01), TILES, rd.BFP(11, (32, 32))),
    "on_grid": rd.on_grid(rd.quantize_state(rd.sgd(0.25, 0.5), "mxfp4"), TILES),
}
# From 2**16 values on, one device runs other kernels than a mesh does.
ALIGNED, STRADDLING = (256, 256), (80, 160)
COLLECTIVE = re.compile(r"\b(all-gather|all-to-all|all-reduce|collective-permute)(?:-start)?\(")
each_kind = pytest.mark.parametrize("kind", KINDS)
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


def weights(shape, kind=None, seed=0, grid=(2, 2)):
    w = normal(*shape, seed=seed)
    return {"w": w if kind is None else on(kind, grid, w, "rows", "columns")}


@functools.partial(jax.jit, static_argnums=0)
def step(name, params, state, grads):
    narrow = rd.narrow_params(params, state)
    updates, state = OPTIMIZERS[name].update(grads, state, params)
    return optax.apply_updates(params, updates), state, narrow


@functools.cache
def two_steps(name, shape, kind=None):
    """What they give, and the collectives in the compiled step."""
    params, grads = weights(shape, kind), weights(shape, kind, seed=1)
    state = OPTIMIZERS[name].init(params)
    compiled = step.lower(name, params, state, grads).compile()
    params, state, _ = compiled(params, state, grads)
    return compiled(params, state, grads), set(COLLECTIVE.findall(compiled.as_text()))


def assert_in_quarters(tree):
    matrices = [x for x in jax.tree.leaves(tree) if x.ndim == 2]
    assert matrices
    assert shard_shapes(matrices) == [(x.shape[0] // 2, x.shape[1] // 2) for x in matrices]
    assert {x.sharding.spec for x in matrices} == {jax.P("rows", "columns")}


@each_kind
@each_optimizer
@pytest.mark.unoptimized
def test_state_starts_sharded_like_its_parameter(name, kind):
    params, init = weights(ALIGNED, kind), OPTIMIZERS[name].init
    assert_in_quarters(init(params))
    assert_in_quarters(jax.jit(init)(params))


@each_kind
@each_optimizer
def test_with_aligned_blocks_a_step_moves_nothing_between_devices(name, kind):
    results, collectives = two_steps(name, ALIGNED, kind)
    assert collectives == set()
    assert_in_quarters(results)
    assert bits(results) == bits(two_steps(name, ALIGNED)[0])


@pytest.mark.parametrize(
    ("name", "kind"), [("chain", "auto"), ("wrapper", "auto"), ("wrapper", "explicit")]
)
def test_with_straddling_blocks_the_bits_are_the_same(name, kind):
    results, collectives = two_steps(name, STRADDLING, kind)
    assert bits(results) == bits(two_steps(name, STRADDLING)[0])
    assert "all-gather" in collectives  # So the check for aligned blocks can fail.
    assert shard_shapes(results[0]) == [(40, 80)]


def test_state_saved_on_one_mesh_goes_on_on_another():
    (params, state, _), _ = two_steps("chain", ALIGNED, "auto")
    saved = serialization.to_bytes((params, state))
    moved = weights(ALIGNED, "explicit", grid=(1, 2))
    like = (moved, OPTIMIZERS["chain"].init(moved))
    shardings = jax.tree.map(lambda x: x.sharding if x.committed else None, like)
    restored = jax.device_put(serialization.from_bytes(like, saved), shardings)
    grads = weights(ALIGNED, seed=1)
    assert bits(step("chain", *restored, grads)) == bits(step("chain", params, state, grads))


@pytest.mark.unoptimized
def test_nested_wrappers_keep_their_types_in_a_scan():
    inner = rd.with_shadow(rd.quantize_state(rd.lamb(), "fixed8.4"), "fixed8.4", "fixed16.12")
    tx = rd.accumulate_gradients(rd.dynamic_loss_scale(inner, 1), 2)
    grads = {"w": normal(4, 4, 8, seed=1)}
    path, state = run(tx, weights((4, 8), "explicit"), grads)
    assert_close(path, run(tx, weights((4, 8)), grads)[0])
    assert_in_quarters(state)
