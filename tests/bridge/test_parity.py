"""Parity reports find planted faults, and `roundel parity` finds none."""

import copy
import json
import os
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import typer
from flax import linen, nnx
from torch import nn
from typer.testing import CliRunner

import roundel as rd
from roundel.arrays import exact
from roundel.cli.parity import parity
from torch_bridge import compare, compare_training, module_to_jax, weights_to_flax
from torch_bridge.parity import devices, schedules, suite
from torch_bridge.parity.devices import pick_devices
from torch_bridge.parity.report import difference


def marked(name):
    """Models and training runs are compared within a tolerance, and the rest bit for bit."""
    is_exact = not name.startswith(("module/", "weights/", "train/"))
    return pytest.param(name, marks=[pytest.mark.optimized] * is_exact)


@pytest.mark.parametrize("name", [marked(name) for name in suite.checks()])
def test_the_suite_agrees(name):
    suite.checks()[name](pick_devices().name).check()


def one_place_off(quotient):
    """As a GPU divides: a quarter of the quotients are a float too high or too low."""
    shift = np.random.default_rng(0).choice([-1, 0, 1], quotient.shape, p=[1 / 8, 3 / 4, 1 / 8])
    moved = exact.from_bits(exact.to_bits(quotient) + shift.astype(np.int32))
    return jnp.where(quotient == 0, quotient, moved)


def test_a_division_that_is_one_place_off_is_caught(monkeypatch):
    def is_caught(name, of_scales):
        def divide(a, b):
            # An element's divisor is its scale, and a scale's is a number.
            quotient = right(a, b)
            return one_place_off(quotient) if isinstance(b, int | float) == of_scales else quotient

        monkeypatch.setattr(exact, "divide", divide)
        jax.clear_caches()
        return not suite.checks()[f"quantize/{name}"]("cpu")

    right = exact.divide
    try:
        assert is_caught("nvfp4", of_scales=False)
        assert is_caught("int4-g64", of_scales=False)
        assert is_caught("int8-channel-absmax", of_scales=True)
    finally:
        jax.clear_caches()


def test_a_fixed_point_division_that_is_one_place_off_is_caught(monkeypatch):
    def divide(a, b, format):
        return rd.quantize(one_place_off(exact.divide(a, b)), format)

    monkeypatch.setattr(rd.fixed_point, "divide", divide)
    assert not suite.checks()["fixed_point/divide"]("cpu")


def test_schedules_that_differ_in_one_bit_are_caught():
    zeros = iter([0.0, -0.0])
    assert not schedules.check(lambda x: jnp.full(2, next(zeros)), "cpu")


@pytest.mark.parametrize(("given", "used"), [({}, "false"), ({"PREALLOCATE": "true"}, "true")])
def test_jax_leaves_gpu_memory_to_torch_unless_told_otherwise(monkeypatch, given, used):
    monkeypatch.setattr(os, "environ", {f"XLA_PYTHON_CLIENT_{k}": v for k, v in given.items()})
    runpy.run_path(devices.__file__)
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == used


@pytest.fixture
def net():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4, eps=1e-2), nn.Linear(4, 4))
    return module, torch.randn(3, 4)


def test_a_transposed_weight_is_found_at_its_layer(net):
    module, x = net
    apply, params = module_to_jax(module, x)
    report = compare(module, apply, x, params={**params, "2.weight": params["2.weight"].T})
    assert not report
    assert str(report.first_divergence) == "layer 2"
    with pytest.raises(AssertionError, match="First divergence: layer 2"):
        report.check()
    assert all(p.grad is None for p in module.parameters())


def test_a_wrong_epsilon_is_found_at_its_layer(net):
    module, x = net
    wrong = copy.deepcopy(module)
    wrong[1].eps = 1e-5
    apply, params = module_to_jax(wrong, x)
    assert str(compare(module, apply, x, params=params).first_divergence) == "layer 1"


@pytest.mark.parametrize(("epsilon", "first"), [(1e-2, "None"), (1e-6, "layer 1")])
def test_flax_models_are_compared_layer_by_layer(net, epsilon, first):
    module, x = net
    ours = linen.Sequential([linen.Dense(4), linen.LayerNorm(epsilon), linen.Dense(4)])
    params = weights_to_flax(module, jax.eval_shape(ours.init, jax.random.key(0), x.numpy()))
    assert str(compare(module, ours, x, params=params).first_divergence) == first

    def make():
        rngs = nnx.Rngs(0)
        norm = nnx.LayerNorm(4, epsilon=epsilon, rngs=rngs)
        return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), norm, nnx.Linear(4, 4, rngs=rngs))

    report = compare(module, weights_to_flax(module, nnx.eval_shape(make)), x)
    assert str(report.first_divergence) == first
    assert sum(d.stage == "gradient" for d in report.differences) == 7


def test_a_flax_model_that_scans():
    class Theirs(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    module = Theirs(2, 2, batch_first=True)
    like = nnx.RNN(nnx.OptimizedLSTMCell(2, 2, rngs=nnx.Rngs(0)))
    compare(module, weights_to_flax(module, like), torch.randn(1, 3, 2)).check()


def test_a_fault_in_the_gradient_alone_is_found():
    report = compare(torch.sin, lambda x: jnp.sin(jax.lax.stop_gradient(x)), torch.ones(2))
    assert [d.ok for d in report.differences] == [True, False]


@pytest.mark.parametrize(("scale", "relative"), [("own", 1e-3), ("whole", 1e-8)])
def test_the_tolerance_applies_to_the_chosen_measure_alone(scale, relative):
    theirs, ours = (lambda x, y, slope=slope: x + slope * y for slope in (1e-5, 1.001e-5))
    report = compare(theirs, ours, (torch.ones(1), torch.ones(1)), gradient_scale=scale)
    assert report.differences[-1].relative == pytest.approx(relative, rel=1e-2)
    assert bool(report) == (scale == "whole")
    assert ("as a whole" in str(report)) == (scale == "whole")
    with pytest.raises(ValueError, match='"own" or "whole"'):
        compare(theirs, ours, (), gradient_scale="all")


def test_a_module_in_a_closure_gets_no_gradients():
    layer = nn.PReLU()
    compare(lambda x: layer(x), lambda x: x, torch.ones(1)).check()
    assert layer.weight.grad is None


def test_the_first_step_that_diverges_is_named(net):
    module, x = net
    before = copy.deepcopy(module.state_dict())
    wrong = optax.sgd(lambda count: jnp.where(count < 2, 0.1, 0.2))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    report = compare_training(module, optimizer, nn.MSELoss(), [(x, -x)] * 4, transformation=wrong)
    assert str(report.first_divergence) == "step 3 0.weight"
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_the_three_errors():
    row = difference("", "", torch.tensor([-4, 1.0]), np.float32([-4, 1 + 3 * 2**-23]), 0)
    assert (row.absolute, row.relative, row.ulps, row.ok) == (3 * 2**-23, 3 * 2**-25, 3, False)
    tiny = torch.tensor([2.0**-133], dtype=torch.bfloat16)
    assert difference("", "", tiny, -tiny, 0).ulps == 2


@pytest.mark.parametrize(
    ("expected", "got", "ok"),
    [
        ([np.nan, np.inf, 0.0], [np.nan, np.inf, -0.0], True),
        ([1.0, 1.0], [1.0, np.nan], False),
        ([np.inf, 1.0], [np.inf, 2.0], False),
        ([0.0], [1e-30], False),
        ([10**6], [10**6 + 1], False),
        ([1.0, 1.0], [1.0], False),
    ],
)
def test_what_counts_as_agreement(expected, got, ok):
    assert difference("", "", np.array(expected), np.array(got), 1e-4).ok == ok


def test_an_output_on_one_side_only_is_a_divergence():
    report = compare(lambda x: (x, x), lambda x: (x,), torch.ones(1), gradients=False)
    assert report.first_divergence.note == "in torch only"
    json.dumps(report.to_dict(), allow_nan=False)


def test_precision_is_full_inside_and_restored_after():
    seen = []

    def look(x):
        backends = torch.backends.cuda.matmul, torch.backends.cudnn
        seen.append((jax.config.jax_default_matmul_precision, *(b.allow_tf32 for b in backends)))
        return x

    torch.set_float32_matmul_precision("high")
    try:
        compare(look, look, torch.ones(1))
        look(None)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == [("highest", False, False)] * 2 + [(None, True, True)]


def run(*arguments):
    app = typer.Typer()
    app.command()(parity)
    return CliRunner().invoke(app, arguments)


def test_the_command_prints_and_writes_its_results(tmp_path):
    result = run("--only", "bfp8", "--device", "cpu", "--json", str(tmp_path / "parity.json"))
    assert result.exit_code == 0
    for text in (f"torch {torch.__version__}", "JAX on cpu", "quantize/bfp8", "1 of 1"):
        assert text in " ".join(result.output.split())
    (check,) = json.loads((tmp_path / "parity.json").read_text())["checks"]
    assert (check["check"], check["ok"]) == ("quantize/bfp8", True)


def test_the_command_fails_on_a_mismatch(monkeypatch):
    monkeypatch.setattr(suite, "quantize", lambda x, format: x)
    result = run("--only", "bfp8")
    assert result.exit_code == 1
    assert "DIFFERS" in result.output


def test_a_check_that_raises_does_not_hide_the_next(monkeypatch, tmp_path):
    def lacking(device):
        raise NotImplementedError("no such kernel")

    agreeing = {"b": lambda device: compare(torch.neg, jnp.negative, torch.ones(1))}
    monkeypatch.setattr(suite, "checks", lambda: {"a": lacking} | agreeing)
    assert run("--json", str(tmp_path / "parity.json")).exit_code == 1
    first, second = json.loads((tmp_path / "parity.json").read_text())["checks"][:2]
    assert "no such kernel" in first["error"] and not first["ok"] and second["ok"]


def test_the_command_refuses_what_it_cannot_run():
    assert "Choose from: cpu" in str(run("--device", "ipu").exception)
    assert "matches nothing" in str(run("--only", "typo").exception)
