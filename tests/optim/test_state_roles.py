"""Which buffers `quantize_state` rounds, and how, for every optimizer of optax."""

import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import roundel as rd
from tests.optim.trajectories import normal

PARAMS = {"w": normal(16, 64)}
# From the papers: the second moments, and what is a copy of the weights or mirrors no parameter.
ROLES = {
    "adabelief adam adamax adamaxw adamw lamb nadam nadamw optimistic_adam optimistic_adam_v2 "
    "radam rmsprop yogi acprop ademamix adopt galore sophia": ("nu", ""),
    "fromage lars lion noisy_sgd novograd optimistic_gradient_descent polyak_sgd sgd sign_sgd "
    "signum dpsgd momo": ("", ""),
    "adadelta": ("e_g e_x", ""),
    "adafactor": ("v v_col v_row", ""),
    "adagrad": ("sum_of_squares", ""),
    "adan simplified_ademamix": ("n", ""),
    "amsgrad": ("nu nu_max", ""),
    "lbfgs": ("", "diff_params_memory params weights_memory"),
    "rprop": ("step_sizes", ""),
    "sm3": ("mu", ""),
    "cocob": ("scale subgradients", "init_particles"),
    "dadapt_adamw momo_adam": ("exp_avg_sq", ""),
    "dog dowg": ("", "init_params"),
    "madgrad": ("grad_sum_sq", "x0"),
    "mechanize": ("", "m r s v x0"),
    "muon": ("", "ns_coeffs"),
    "prodigy": ("exp_avg_sq", "params0"),
    "sam": ("", "cache"),
    "schedule_free schedule_free_sgd": ("", "z"),
    "schedule_free_adamw": ("nu", "z"),
}
EXPECTED = {name: roles for names, roles in ROLES.items() for name in names.split()}
MOMENTUM = optax.sgd(0.1, 0.9)
ARGUMENTS = {
    "learning_rate": 0.1,
    "base_optimizer": MOMENTUM,
    "optimizer": MOMENTUM,
    "adv_optimizer": MOMENTUM,
    "l2_norm_clip": 1.0,
    "noise_multiplier": 1.0,
}
OPTIONS = {"noisy_sgd": {"key": 0}, "dpsgd": {"key": 0, "momentum": 0.9}}


def factory_of(name):
    return getattr(optax, name, None) or getattr(contrib, name)


def build(name):
    parameters = inspect.signature(factory_of(name)).parameters.values()
    needed = {p.name: ARGUMENTS[p.name] for p in parameters if p.default is p.empty}
    return factory_of(name)(**needed, **OPTIONS.get(name, {}))


def fields_by_kind(tx, params=PARAMS, **options):
    """The names of the fields that are stored as roots, and of those that are not rounded."""
    state = jax.eval_shape(rd.quantize_state(tx, **options).init, params)
    found = {"Codes": set(), "RootCodes": set(), "Exact": set()}
    for path, node in jax.tree.leaves_with_path(state, rd.is_buffer):
        if type(node).__name__ in found:
            found[type(node).__name__].add([key.name for key in path if hasattr(key, "name")][-1])
    return " ".join(sorted(found["RootCodes"])), " ".join(sorted(found["Exact"]))


def test_no_optimizer_of_optax_is_left_out():
    def is_optimizer(name, value):
        is_link = name.startswith(("scale_by", "_"))
        has_rate = inspect.isfunction(value) and any(
            "learning_rate" in parameter for parameter in inspect.signature(value).parameters
        )
        return has_rate and not is_link

    members = {**vars(optax), **vars(contrib)}
    assert {name for name, value in members.items() if is_optimizer(name, value)} <= set(EXPECTED)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", EXPECTED)
def test_each_buffer_is_stored_as_what_it_is(name):
    assert fields_by_kind(build(name)) == EXPECTED[name]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.MultiSteps(tx, 100),
        lambda tx: optax.apply_if_finite(tx, 3),
        lambda tx: optax.chain(optax.clip(1.0), optax.add_decayed_weights(0.1), tx),
        lambda tx: optax.chain(tx, contrib.reduce_on_plateau()),
        lambda tx: optax.chain(rd.quantize_gradients("mxfp8"), tx),
        lambda tx: optax.chain(rd.quantize_gradients("int8-g32"), rd.bfp_shadow(), tx),
        lambda tx: rd.accumulate_gradients(rd.dynamic_loss_scale(tx), 2),
        optax.flatten,
    ],
)
def test_wrappers_do_not_hide_what_a_buffer_is(wrap):
    assert fields_by_kind(wrap(optax.adam(0.1))) == ("nu", "")


class Misnamed(NamedTuple):
    nu: jax.Array
    mu: jax.Array
    coefficients: jax.Array


def misnamed(square):
    def update(g, state, params=None):
        state = state._replace(nu=0.9 * state.nu + g, mu=0.9 * state.mu + square(g, state.nu))
        return state.coefficients[0] * state.nu / jnp.sqrt(state.mu), state

    return optax.GradientTransformation(lambda w: Misnamed(*[jnp.zeros_like(w)] * 2, C), update)


C = np.float32([3.4445, -4.775, 2.0315])


@pytest.mark.parametrize(
    "square",
    [
        lambda g, m: 0.1 * g * g,
        lambda g, m: (g - m) * (g - m),
        lambda g, m: g**2.0,
        lambda g, m: jnp.where(g != 0, jnp.abs(g), 1),
        lambda g, m: jax.lax.map(jnp.square, g),
    ],
)
def test_names_do_not_matter(square):
    assert fields_by_kind(misnamed(square), normal(4, 3)) == ("mu", "coefficients")


def test_a_rule_for_a_copy_of_the_weights_alone_is_obeyed():
    rules = [("z", "bfloat16"), ("*", "mxfp8")]
    assert fields_by_kind(build("schedule_free_adamw"), format=rules) == ("nu", "")


def test_a_buffer_that_was_set_to_plain_values_is_stored_as_before():
    tx = rd.quantize_state(optax.scale_by_adam())
    state = jax.eval_shape(tx.init, PARAMS)
    after = jax.eval_shape(tx.update, PARAMS, optax.tree.set(state, nu=PARAMS))[1]
    assert jax.tree.structure(after) == jax.tree.structure(state)


def test_an_update_that_cannot_be_traced_is_warned_of():
    adam = optax.scale_by_adam()
    tx = optax.GradientTransformationExtraArgs(adam.init, lambda *a, mine: adam.update(*a))
    with pytest.warns(UserWarning, match="second_moments="):
        assert fields_by_kind(tx) == ("nu", "")
    assert fields_by_kind(tx, second_moments="nu") == ("nu", "")


@pytest.mark.parametrize("name", ["cocob", "madgrad"])
def test_weights_that_are_computed_from_the_buffers_are_refused(name):
    tx = rd.quantize_state(build(name))
    with pytest.raises(ValueError, match=name):
        tx.update(PARAMS, jax.eval_shape(tx.init, PARAMS), PARAMS)


def test_lookahead_is_refused():
    tx = rd.quantize_state(optax.lookahead(MOMENTUM, 2, 0.5))
    with pytest.raises(TypeError, match="lookahead"):
        tx.init(optax.LookaheadParams.init_synced(PARAMS))


@pytest.mark.parametrize("tx", [contrib.muon(0.03), contrib.prodigy()], ids=["muon", "prodigy"])
def test_converges_near_its_float_result(tx):
    curvature, target = np.exp(-np.abs(normal(16, 64, seed=1))), normal(16, 64, seed=2)

    def loss(params):
        return jnp.sum(curvature * (params["w"] - target) ** 2)

    def final_loss(tx):
        def step(_, carry):
            updates, state = tx.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        return jax.jit(lambda p: loss(jax.lax.fori_loop(0, 300, step, (p, tx.init(p)))[0]))(PARAMS)

    assert final_loss(rd.quantize_state(tx)) < 2 * final_loss(tx) + 1e-5 * loss(PARAMS)
