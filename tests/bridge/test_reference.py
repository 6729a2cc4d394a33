"""The torch references against outputs recorded from the original systems."""

import functools

import ml_dtypes
import numpy as np
import pytest
import torch

import roundel as rd
from tests import golden
from torch_bridge import reference


def tensor(values):
    return torch.from_numpy(golden.array(values))


@pytest.mark.parametrize("case", golden.cases("hbfp", "quantize/"))
def test_hbfp_equals_the_emulator(case):
    got = reference.hbfp(tensor(case["inputs"]["x"]), **case["settings"])
    assert torch.equal(got, tensor(case["expected"]["y"]))


def test_stochastic_hbfp_is_unbiased_and_picks_a_neighbour():
    torch.manual_seed(0)
    got = reference.hbfp(torch.full((128, 128), 0.65), 3, rounding=reference.stochastic)
    assert got.unique().tolist() == [0.625, 0.75]
    assert got.mean().item() == pytest.approx(0.65, abs=2e-3)


@pytest.mark.parametrize("case", golden.cases("hbfp", "layer/"))
def test_layers_equal_the_emulator(case):
    x, w, cotangent = (tensor(case["inputs"][name]) for name in ("x", "w", "cotangent"))
    if w.dim() == 2:
        layer = reference.HBFPLinear(7, 5, bias=False, **case["settings"])
    else:
        layer = reference.HBFPConv2d(2, 3, 3, padding=1, bias=False, **case["settings"])
    layer.load_state_dict({"weight": w})
    y = layer(x.requires_grad_())
    y.backward(cotangent)
    for name, got in {"y": y.detach(), "dx": x.grad, "dw": layer.weight.grad}.items():
        np.testing.assert_allclose(got, golden.array(case["expected"][name]), rtol=1e-6)


@pytest.mark.parametrize("case", golden.cases("hbfp", "shadow/"))
def test_shadow_optimizer_equals_the_emulator(case):
    settings = dict(case["settings"])
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    make, tile = kind[settings.pop("optimizer")], settings.pop("tile")
    narrow, wide = (
        functools.partial(reference.hbfp, mantissa_bits=settings.pop(name), tile=tile)
        for name in ("mantissa_bits", "wide_bits")
    )
    weight = torch.nn.Parameter(tensor(case["inputs"]["w0"]))
    frozen = torch.nn.Parameter(torch.tensor(0.123))
    optimizer = reference.ShadowOptimizer(make([weight, frozen], **settings), narrow, wide)
    for step, gradient in enumerate(tensor(case["inputs"]["grads"])):
        weight.grad = gradient
        optimizer.step()
        assert torch.equal(weight, tensor(case["expected"]["narrow"][step]))
        assert torch.equal(optimizer.wide_weights[weight], tensor(case["expected"]["wide"][step]))
    assert torch.equal(frozen, torch.tensor(0.123))


@pytest.mark.parametrize("case", golden.cases("microscaling"))
def test_microscaling_equals_its_sources(case):
    name = case["settings"]["format"] + ("-ceil" if "no_clip" in case["name"] else "")
    got = reference.quantize(tensor(case["inputs"]["x"]), name)
    rtol = 0 if case["tolerance"] == "exact" else 1e-6
    np.testing.assert_allclose(got, golden.array(case["expected"]["y"]), rtol=rtol, atol=0)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16), ("e4m3", ml_dtypes.float8_e4m3)],
)
def test_floats_equal_a_cast(name, dtype):
    x = torch.randint(-(2**19), 2**19, (20_000,), generator=torch.manual_seed(0)).int() << 12
    x = x.view(torch.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        expected = x.numpy().astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(reference.quantize(x, name), expected)


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("fixed8.0", [np.inf, -np.inf, 2.5, np.nan], [127, -128, 2, np.nan]),
        ("bfp4", [7.75, 2.5], [7, 2]),
        ("int4", [8.0, -7.6, 2.5], [8, -7, 2]),
        ("int4-absmax", [7.0, -6.6, 2.5], [7, -7, 2]),
        ("int2-asym", [-1.0, 0.6, 2.0], [-1, 1, 2]),
        ("fp4-scaled", [12.0, 5.0, 1.4], [12, 4, 1]),
        ("mxfp4-g2", [1.0, np.inf, 1.0], [np.nan, np.nan, 1]),
    ],
)
def test_worked_examples(name, x, expected):
    np.testing.assert_array_equal(reference.quantize(torch.tensor(x), name), expected)


def test_a_scales_settings_are_followed_and_other_formats_refused():
    x = (
        torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
        * torch.logspace(-4, 1, 8)[:, None]
    )
    for name in "nvfp4-target5.647-ceiling255.99", "fp4_e2m1-scaled-g16-least0.01-target4.1":
        np.testing.assert_array_equal(reference.quantize(x, name), rd.quantize(x.numpy(), name))
    for name in "nf4", "ternary", "mx4", "posit8", "int4-by-e5m2", "nvfp4-4over6":
        with pytest.raises(ValueError, match=f"no torch reference for {rd.parse_format(name)}"):
            reference.quantize(x, name)
