"""`narrow_params` on whole models, and the warning for a loop that forgets it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import roundel as rd
from tests.arrays import oracle
from tests.optim.trajectories import assert_same, normal

X, W = normal(8, 4), normal(4, 4, seed=1)
forgotten = lambda: pytest.warns(UserWarning, match="narrow_params")  # noqa: E731


def chain():
    return optax.chain(rd.shadow("fixed8.2", "fixed16.10"), optax.adamw(0.1))


def loss(w):
    return jnp.sum((X @ w) ** 2)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.first = self.tied = nnx.Param(jnp.array(W))

    def __call__(self, x):
        dropped = self.dropout(self.norm(x))
        return jnp.sum(dropped @ self.first[...] @ self.tied[...]), dropped == 0


def test_dropout_and_batch_norm_move_as_without_it():
    def run(view):
        model = Net()
        optimizer = nnx.Optimizer(model, chain() if view else optax.adam(0.1), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            seen = lambda m: (view(m, optimizer.opt_state) if view else m)(X)  # noqa: E731
            grads, mask = nnx.grad(seen, has_aux=True)(model)
            optimizer.update(model, grads)
            return mask

        return [step(model, optimizer) for _ in range(3)], model.norm.mean[...]

    masks, mean = run(rd.narrow_params)
    assert_same((masks, mean), run(None))
    assert (masks[0] != masks[1]).any()


def test_tied_weights_stay_tied_and_the_model_keeps_its_own():
    model = Net()
    narrow = rd.narrow_params(model, nnx.Optimizer(model, chain(), wrt=nnx.Param).opt_state)
    assert narrow.tied is narrow.first
    assert not np.any(narrow.first[...] % 0.25)
    assert_same(model.first[...], W)


@pytest.mark.parametrize("tx", [chain(), rd.with_shadow(rd.adam(), "fixed8.2", "fixed16.10")])
def test_an_equinox_module(tx):
    model = eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0))

    @eqx.filter_jit
    def step(model):
        arrays = eqx.filter(model, eqx.is_array)
        state = tx.init(arrays)
        grads = eqx.filter_grad(lambda m: rd.narrow_params(m, state)(X[0]).sum())(model)
        updates, state = tx.update(grads, state, arrays)
        model = eqx.apply_updates(model, updates)
        of_arrays = rd.narrow_params(eqx.filter(model, eqx.is_array), state)
        return rd.narrow_params(model, state), of_arrays, rd.wide_params(model, state)

    narrow, of_arrays, wide = step(model)
    assert narrow.activation is wide.activation is model.activation
    assert_same(eqx.filter(narrow, eqx.is_array), of_arrays)
    assert not np.any(narrow.layers[0].weight % 0.25)


def test_a_state_takes_the_formats_of_the_shadow_that_goes_on_with_it():
    state = rd.bfp_shadow(3, rounding=rd.nearest).init(W)

    @jax.jit
    def step(w, state):
        state = rd.bfp_shadow(5, 23, rounding=rd.nearest).update(w, state, w)[1]
        return rd.narrow_params(w, state)

    assert_same(step(W, state), oracle.bfp(W, 5, (32, 32)))


def stepper(tx, view=lambda w, state: w, compile=lambda f: f):
    def step(w, state):
        updates, state = tx.update(compile(jax.grad(loss))(view(w, state)), state, w)
        return optax.apply_updates(w, updates), state

    return step


@pytest.mark.parametrize("compile", [lambda f: f, jax.jit])
def test_evaluating_with_it_does_not_excuse_a_step_without_it(compile):
    tx = chain()
    state = tx.init(W)
    compile(rd.narrow_params)(W, state)
    with forgotten():
        jax.jit(stepper(tx, compile=compile)).trace(W, state)


def test_without_jit_each_step_needs_its_call():
    tx = chain()
    w, state = stepper(tx, rd.narrow_params)(W, tx.init(W))
    with forgotten():
        stepper(tx)(w, state)


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.MultiSteps(tx, 2)])
def test_an_update_that_is_compiled_alone(wrap):
    tx = wrap(chain())
    state = tx.init(W)
    with forgotten():
        jax.jit(tx.update).lower(W, state, W)
    jax.jit(lambda *args: rd.narrow_params(*args)).trace(W, state)
    jax.jit(lambda *args: tx.update(*args)).lower(W, state, W)


@pytest.mark.parametrize("order", [1, -1])
def test_a_call_after_the_update_in_a_scan_is_not_warned_of(order):
    tx = optax.chain(*[rd.shadow("fixed8.2", "fixed16.10"), optax.adamw(0.1)][::order])

    def body(carry, _):
        w, narrow, state = carry
        updates, state = tx.update(jax.grad(loss)(narrow), state, w)
        w = optax.apply_updates(w, updates)
        return (w, rd.narrow_params(w, state), state), None

    (_, narrow, _), _ = jax.lax.scan(body, (W, W, tx.init(W)), length=2)
    assert not np.any(narrow % 0.25)


def test_an_optimizer_is_not_judged_by_what_jit_compiled_for_an_equal_one():
    view = jax.jit(rd.narrow_params)
    for tx in (chain(), chain()):
        jax.jit(stepper(tx, view)).lower(W, tx.init(W))
    assert jax.tree.structure(chain().init(W)) == jax.tree.structure(chain().init(W))
