"""Against torch.optim, run live, with handovers in both directions."""

import copy

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import optax
import pytest
import torch

import roundel as rd
from tests.bridge.poptorch_stand_ins import poptorch
from tests.optim.trajectories import assert_close, normal, run
from torch_bridge import optimizer_from_optax, optimizer_to_optax, to_jax

KINDS = ["SGD", "Adam", "AdamW", "RMSprop"]


def linear(dtype=np.float32):
    layer = torch.nn.Linear(4, 3)
    layer.weight.data = torch.tensor(normal(3, 4, dtype=dtype))
    layer.bias.data = torch.tensor(normal(3, seed=1, dtype=dtype))
    return layer


def gradients(steps, dtype=np.float32):
    shapes = {"weight": (3, 4), "bias": (3,)}
    return {name: normal(steps, *s, seed=len(s) + 1, dtype=dtype) for name, s in shapes.items()}


def params_of(module):
    return to_jax(dict(module.named_parameters()))


def in_torch(optimizer, module, grads, steps):
    for step in steps:
        for name, parameter in module.named_parameters():
            used = parameter.requires_grad and name in grads
            parameter.grad = torch.tensor(grads[name][step]) if used else None
        optimizer.step()


def in_optax(tx, state, params, grads, steps):
    path, state = run(tx, params, {name: g[steps] for name, g in grads.items()}, state)
    return {name: np.asarray(values)[-1] for name, values in path.items()}, state


def gap_after_handovers(optimizer, module, grads, there, back, **options):
    """The largest difference from an unbroken run, over the size of the weights."""
    steps = range(len(grads["bias"]))
    twin_optimizer, twin = copy.deepcopy((optimizer, module))
    in_torch(twin_optimizer, twin, grads, steps)
    in_torch(optimizer, module, grads, steps[:there])
    tx, state = optimizer_to_optax(optimizer, module, **options)
    params, state = in_optax(tx, state, params_of(module), grads, slice(there, back))
    optimizer_from_optax(optimizer, module, state, params)
    in_torch(optimizer, module, grads, steps[back:])
    pairs = zip(module.parameters(), twin.parameters(), strict=True)
    gaps = [(((a - b).abs().max()) / b.abs().max().clamp(max=1)).item() for a, b in pairs]
    return np.max(gaps)


def number(low, high):
    return st.integers(0, 100).map(lambda percent: low + (high - low) * percent / 100)


def zero_or(strategy):
    return st.one_of(strategy, st.just(0.0))


COMMON = {"lr": number(1e-4, 0.05), "weight_decay": zero_or(number(0.01, 0.3))}
COMMON["maximize"] = st.booleans()
EPS, MOMENTUM = st.sampled_from([1e-8, 1e-5, 1e-2]), number(0.1, 0.95)
ADAM = {"betas": st.tuples(number(0.0, 0.95), number(0.5, 0.9999)), "eps": EPS}
ADAM["amsgrad"] = st.booleans()
SETTINGS = {
    "SGD": st.fixed_dictionaries(
        COMMON | {"momentum": zero_or(MOMENTUM), "dampening": zero_or(number(0.1, 1))}
    )
    | st.fixed_dictionaries(COMMON | {"momentum": MOMENTUM, "nesterov": st.just(True)}),
    "Adam": st.fixed_dictionaries(COMMON | ADAM | {"decoupled_weight_decay": st.booleans()}),
    "AdamW": st.fixed_dictionaries(COMMON | ADAM),
    "RMSprop": st.fixed_dictionaries(
        COMMON
        | {"alpha": number(0.5, 0.999), "eps": EPS}
        | {"momentum": zero_or(MOMENTUM), "centered": st.booleans()}
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@hypothesis.settings(max_examples=6)
@hypothesis.given(
    data=st.data(), there=st.sampled_from([0, 1, 37]), back=st.sampled_from([80, 100])
)
def test_100_steps_agree_in_float64(kind, data, there, back):
    module = linear(np.float64)
    groups = [{"params": [p], **data.draw(SETTINGS[kind])} for p in module.parameters()]
    optimizer = getattr(torch.optim, kind)(groups)
    with jax.enable_x64():
        assert gap_after_handovers(optimizer, module, gradients(100, float), there, back) < 1e-9


@pytest.mark.parametrize("kind", KINDS)
def test_100_steps_agree_in_float32_at_the_defaults(kind):
    module, grads = linear(), gradients(100)
    start = params_of(module)
    optimizer = getattr(torch.optim, kind)(module.parameters())
    assert gap_after_handovers(optimizer, module, grads, 30, 100) < 1e-5
    plain, _ = in_optax(getattr(rd, kind.lower())(), None, start, grads, slice(None))
    assert_close(plain, params_of(module))


def test_variables_follow_torch_even_through_a_momentum_of_zero():
    module, grads = linear(), gradients(6)
    optimizer = torch.optim.SGD(module.parameters(), 0.1, dampening=0.5)
    tx, state = optimizer_to_optax(optimizer, module, variable=["momentum"])
    momenta = [0, 0.9, 0.9, 0, 0.5, 0.5]
    path, state = run(tx, params_of(module), grads, state, momentum=momenta)
    for step, optimizer.param_groups[0]["momentum"] in enumerate(momenta):
        in_torch(optimizer, module, grads, [step])
    assert_close(jax.tree.map(lambda x: x[-1], path), params_of(module))
    with pytest.raises(ValueError, match="weight_decay is a constant"):
        rd.set_hyperparams(state, weight_decay=0.1)


def test_changed_variables_go_back_to_their_group():
    module = linear()
    optimizer = torch.optim.Adam([{"params": [p]} for p in module.parameters()], lr=0.1)
    _, state = optimizer_to_optax(optimizer, module, variable=["betas"])
    optimizer_from_optax(
        optimizer, module, rd.set_hyperparams(state, group=1, learning_rate=2, b1=0)
    )
    found = [(group["lr"], group["betas"]) for group in optimizer.param_groups]
    assert found == [(0.1, (0.9, 0.999)), (2, (0, 0.999))]


@pytest.mark.parametrize("listed", [True, False])
def test_frozen_parameters_stay(listed):
    module = linear()
    module.bias.requires_grad_(not listed)
    optimizer = torch.optim.AdamW(module.parameters() if listed else [module.weight], 0.1)
    assert gap_after_handovers(optimizer, module, gradients(6), 2, 4) < 1e-5
    assert torch.equal(module.bias, linear().bias)


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_a_parameter_that_joins_late_keeps_its_own_step_count(kind):
    module, grads = linear(), gradients(6)
    settings = {"momentum": 0.9, "dampening": 0.5} if kind == "SGD" else {}
    optimizer = getattr(torch.optim, kind)(module.parameters(), 0.1, **settings)
    in_torch(optimizer, module, {"weight": grads["weight"]}, range(3))
    with pytest.warns(UserWarning, match="bias had no gradient"):
        assert gap_after_handovers(optimizer, module, grads, 0, 4) < 1e-5


def test_state_can_be_lowered_after_the_handover_and_still_go_back():
    module, grads = linear(), gradients(6)
    optimizer = torch.optim.AdamW(module.parameters())
    in_torch(optimizer, module, grads, range(6))
    before = copy.deepcopy(optimizer.state_dict())
    tx, state = optimizer_to_optax(optimizer, module)
    low = rd.quantize_state(tx._replace(init=lambda _: state))
    optimizer.state.clear()
    optimizer_from_optax(optimizer, module, jax.jit(low.init)(params_of(module)))
    torch.testing.assert_close(
        optimizer.state_dict()["state"], before["state"], rtol=0.1, atol=0.01
    )


SGD = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "loss_scaling": 128.0}
OUR_SGD = {"learning_rate": 0.1, "momentum": 0.9, "dampening": 0.5, "dampen_first_step": True}


@pytest.mark.parametrize(
    ("kind", "arguments", "expected"),
    [
        (
            "SGD",
            SGD | {"use_combined_accum": True, "velocity_scaling": 64},
            rd.sgd(**OUR_SGD, combined_steps=2),
        ),
        (
            "SGD",
            SGD | {"velocity_accum_type": "float16", "accum_type": "float16"},
            rd.accumulate_gradients(
                rd.sgd(**OUR_SGD, accumulator_dtype="float16"), 2, "running_mean", "float16"
            ),
        ),
        (
            "AdamW",
            {"bias_correction": False, "max_grad_norm": 0.1, "eps": 0.01},
            rd.accumulate_gradients(
                optax.chain(rd.clip_grad_norm(0.1), rd.adamw(eps=0.01, bias_correction=False)), 2
            ),
        ),
        (
            "RMSprop",
            {"use_tf_variant": True, "momentum": 0.9},
            rd.accumulate_gradients(rd.rmsprop(tf_variant=True, momentum=0.9), 2),
        ),
        (
            "LAMB",
            {"max_weight_norm": 0.5},
            rd.accumulate_gradients(rd.lamb(max_weight_norm=0.5), 2),
        ),
    ],
)
def test_poptorchs_attributes_are_honoured(kind, arguments, expected):
    module, grads = linear(), gradients(8)
    optimizer = poptorch(kind, module.parameters(), **arguments)
    wanted, _ = in_optax(expected, None, params_of(module), grads, slice(None))
    scaled = {name: arguments.get("loss_scaling", 1) * g for name, g in grads.items()}
    # Half of the run takes true gradients; then, after a trip through torch, scaled ones.
    for mode, given, steps in [("internal", grads, slice(4)), ("static", scaled, slice(4, 8))]:
        tx, state = optimizer_to_optax(optimizer, module, accumulate=2, loss_scale=mode)
        params, state = in_optax(tx, state, params_of(module), given, steps)
        optimizer_from_optax(optimizer, module, state, params)
    assert_close(params_of(module), wanted)


def test_an_unscaled_float16_backward_pass_is_warned_of():
    module = linear(np.float16)
    with pytest.warns(UserWarning, match="scale_loss"):
        optimizer_to_optax(poptorch("Adam", module.parameters(), loss_scaling=8), module)


def test_what_cannot_be_honoured_is_an_error():
    module = linear()
    with pytest.raises(ValueError, match="not a parameter of the module"):
        optimizer_to_optax(torch.optim.SGD(linear().parameters()), module)
    combined = poptorch("SGD", module.parameters(), use_combined_accum=True, max_grad_norm=1)
    with pytest.raises(ValueError, match="max_grad_norm cannot be honoured"):
        optimizer_to_optax(combined, module, accumulate=2)


def test_a_refused_way_back_changes_nothing():
    module = linear()
    adam, rmsprop = torch.optim.Adam(module.parameters()), torch.optim.RMSprop(module.parameters())
    tx, start = optimizer_to_optax(adam, module, accumulate=2)
    params, state = in_optax(tx, start, params_of(module), gradients(3), slice(None))
    with pytest.raises(ValueError, match="accumulated gradients"):
        optimizer_from_optax(adam, module, state, params)
    with pytest.raises(ValueError, match=r"needs the buffers \['square_avg'\]"):
        optimizer_from_optax(rmsprop, module, start, params)
    assert not adam.state and not rmsprop.state
    assert torch.equal(module.weight, linear().weight)
