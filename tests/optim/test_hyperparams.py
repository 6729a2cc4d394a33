import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import roundel as rd
from tests.optim.trajectories import assert_close, normal, run

W, G = normal(5), normal(6, 5, seed=1)


def test_variables_change_without_a_new_trace():
    tx, traces = rd.sgd(rd.variable(1), weight_decay=rd.variable(0)), []

    @jax.jit
    def step(state):
        traces.append(None)
        return tx.update(G[0], state, W)

    state = tx.init(W)
    for rate, decay in [(1, 0), (0.5, np.float64(0.25)), (jnp.array(0.125), 1)]:
        state = rd.set_hyperparams(state, learning_rate=rate, weight_decay=decay)
        updates, state = step(state)
        assert_close(updates, -rate * (G[0] + decay * W))
    assert len(traces) == 1


def test_constants_are_folded_away():
    def work(tx):
        state = tx.init(W)
        return len(jax.tree.leaves(state)), len(jax.make_jaxpr(tx.update)(W, state, W).eqns)

    constant, varying = work(rd.sgd(0.1, 0.0)), work(rd.sgd(0.1, rd.variable(0.0)))
    assert constant[0] == 1 < varying[0]
    assert constant[1] < varying[1] / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b1": 0.5}, r"b1 is a constant.*b1=roundel.variable"),
        ({"eps": 0.5}, "eps is a constant or a schedule"),
        ({"learningrate": 0.5}, "Did you mean 'learning_rate'"),
        ({"learning_rate": -1}, "learning_rate must be"),
        ({"learning_rate": 1, "group": 0}, "group=0"),
    ],
)
def test_refused_changes_are_named(change, message):
    state = rd.adam(rd.variable(0.1), eps=optax.constant_schedule(1e-8)).init(W)
    with pytest.raises(ValueError, match=message):
        rd.set_hyperparams(state, **change)


def test_a_constant_set_through_optax_is_not_ignored():
    tx = rd.sgd(0.1)
    with pytest.raises(ValueError, match="learning_rate is a constant"):
        tx.update(W, optax.tree.set(tx.init(W), learning_rate=0.5))


def test_groups_change_together_or_apart():
    first, rest = rd.sgd(rd.variable(1), weight_decay=rd.variable(0)), rd.sgd(rd.variable(1))
    tx = optax.chain(rd.clip_grad_norm(100), rd.param_groups([("a", first), ("*", rest)]))
    ones = {"a": 1.0, "b": 1.0}
    state = rd.set_hyperparams(tx.init(ones), learning_rate=2)
    state = rd.set_hyperparams(state, group=0, weight_decay=0.5)
    assert jax.jit(tx.update)(ones, state, ones)[0] == {"a": -3, "b": -2}
    with pytest.raises(ValueError, match=r"weight_decay is a constant.*group="):
        rd.set_hyperparams(state, weight_decay=0.5)


def test_rates_can_be_mapped_over_and_injected():
    def last(rate):
        return run(rd.adamw(rate), W, G)[0][-1]

    injected = optax.inject_hyperparams(rd.adamw)(0.2)
    assert_close(jax.vmap(last)(jnp.array([0.1, 0.2]))[1], last(0.2))
    assert_close(run(injected, W, G)[0][-1], last(0.2), atol=1e-4)
