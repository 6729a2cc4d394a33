"""Our transformations inside other people's wrappers, and in checkpoints."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from flax import nnx, serialization

import roundel as rd
from tests.optim.trajectories import assert_close, assert_same, normal, run

PARAMS = {"bias": normal(8), "kernel": normal(4, 8, seed=1)}
GRADS = {"bias": normal(4, 8, seed=2), "kernel": normal(4, 4, 8, seed=3)}
RUN = rd.RunConfig(2, 0.1, 2, weight_decay=0.1, no_wd_keys="bias", ema_decay=0.9)
GROUPS = [("bias", rd.rmsprop(momentum=0.5, centered=True)), ("*", rd.lamb(rd.variable(0.1)))]
OPTIMIZERS = {
    "sgd": rd.sgd(0.1, 0.9, True, "float16", weight_decay=0.1, combined_steps=2),
    "groups": rd.accumulate_gradients(
        rd.dynamic_loss_scale(optax.chain(rd.clip_grad_norm(1), rd.param_groups(GROUPS)), 1), 2
    ),
    "run": RUN.optimizer(rd.quantize_state),
}
each = pytest.mark.parametrize("name", OPTIMIZERS)


@functools.cache
def step_of(name):
    def step(params, state, index):
        grads = jax.tree.map(lambda g: jnp.asarray(g)[index], GRADS)
        updates, state = OPTIMIZERS[name].update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step)


def advance(name, indices, carry=None):
    carry = carry or (PARAMS, jax.jit(OPTIMIZERS[name].init)(PARAMS))
    return functools.reduce(lambda carry, i: step_of(name)(*carry, i), indices, carry)


def through_flax(saved, target, folder):
    return serialization.from_bytes(target, serialization.to_bytes(saved))


def through_orbax(saved, target, folder):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", target)


@each
@pytest.mark.parametrize("through", [through_flax, through_orbax])
@pytest.mark.optimized
def test_a_checkpoint_resumes_bit_for_bit(name, through, tmp_path):
    restored = through(advance(name, [0, 1, 2]), advance(name, [0]), tmp_path)
    assert_same(advance(name, [3], restored), advance(name, [0, 1, 2, 3]))


@pytest.mark.parametrize("through", [through_flax, through_orbax])
def test_a_checkpoint_of_another_version_is_refused(through, tmp_path):
    state = rd.adam().init(PARAMS)
    with pytest.raises(ValueError, match="v1"):
        through(state._replace(version={"v2": None}), state, tmp_path)


@each
def test_under_nnx_optimizer(name):
    model = nnx.Linear(4, 8, rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(jnp.asarray, PARAMS))
    optimizer = nnx.Optimizer(model, OPTIMIZERS[name], wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, g):
        loss = lambda m: jnp.vdot(m.bias[...], g["bias"]) + jnp.vdot(m.kernel[...], g["kernel"])  # noqa: E731
        optimizer.update(model, nnx.grad(loss)(model))

    for index in range(4):
        step(model, optimizer, {key: g[index] for key, g in GRADS.items()})
    assert_close(nnx.to_pure_dict(nnx.state(model)), advance(name, range(4))[0])


def test_nnx_state_takes_new_hyperparams_and_gives_its_loss_scale_and_ema():
    model = nnx.Linear(4, 8, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, rd.static_loss_scale(rd.sgd(rd.variable(1)), 4), wrt=nnx.Param)
    optimizer.opt_state = rd.set_hyperparams(optimizer.opt_state, learning_rate=0.5)
    optimizer.update(
        model, nnx.grad(lambda m: rd.scale_loss(m.bias.sum(), optimizer.opt_state))(model)
    )
    assert_close(model.bias[...], -0.5)
    params = nnx.state(model, nnx.Param)
    state = nnx.Optimizer(model, RUN.optimizer(), wrt=nnx.Param).opt_state
    assert_same(RUN.evaluation_params(params, state), params)


@each
def test_bfloat16_weights_under_a_shadow_multisteps_and_apply_if_finite(name):
    tx = rd.with_shadow(OPTIMIZERS[name], "bfloat16", [("*", None)], rd.nearest)
    tx = optax.apply_if_finite(optax.MultiSteps(tx, 2), 3)
    params = optax.tree.cast(PARAMS, jnp.bfloat16)
    path, _ = run(tx, params, jax.tree.map(lambda g: np.repeat(g, 2, 0), GRADS))
    last = jax.tree.map(lambda x: np.float32(x[-1]), path)
    assert_close(last, advance(name, range(4))[0], rtol=0.01, atol=0.01)


def test_a_quantized_gradient_is_unscaled_after_it_is_rounded():
    scaled = rd.static_loss_scale(rd.sgd(1.0), 2.0**10)
    tx = optax.chain(rd.quantize_gradients("fp8_e5m2", rd.nearest), scaled)
    assert run(tx, 0.0, np.float32([2.0**-14]))[0] == -(2.0**-24)


@pytest.mark.optimized
def test_sharded_state_gives_the_same_bits():
    tx, w, grads = rd.quantize_state(rd.adam()), normal(4, 64), normal(3, 4, 64, seed=1)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
    sharded = jax.device_put(w, jax.NamedSharding(mesh, jax.P("rows")))
    assert_same(run(tx, sharded, grads), run(tx, w, grads))
