import jax
import numpy as np
import pytest

import roundel as rd
from tests.golden import array, cases


@pytest.mark.parametrize("case", cases("hbfp", "quantize/"))
def test_hbfp_equals_the_emulator(case):
    result = rd.quantize(array(case["inputs"]["x"]), rd.HBFP(**case["settings"]))
    np.testing.assert_array_equal(result, array(case["expected"]["y"]))


@pytest.mark.parametrize("case", cases("microscaling"))
def test_microscaling(case):
    name = case["settings"]["format"] + ("-ceil" if case["name"].endswith("no_clip") else "")
    result = rd.quantize(array(case["inputs"]["x"]), name)
    rtol = {"exact": 0, "rtol 1e-6": 1e-6}[case["tolerance"]]
    np.testing.assert_allclose(result, array(case["expected"]["y"]), rtol=rtol)


@pytest.mark.parametrize("case", cases("optimizers", "fxp_nearest_"))
def test_fixed_point(case):
    format, expected = rd.FixedPoint(**case["settings"]), case["expected"]
    assert (format.min, format.max) == (expected["min"], expected["max"])
    result = rd.quantize(array(case["inputs"]["x"]), format)
    np.testing.assert_array_equal(result, array(expected["y"]))


@pytest.mark.parametrize("case", cases("optimizers", "fxp_vjp_"))
def test_fixed_point_gradients(case):
    settings = case["settings"]
    gradient = "masked" if "master" in case["name"] else "straight"
    if "backward" in settings:
        gradient = rd.FixedPoint(*settings["backward"])
    quantizer = rd.Quantizer(rd.FixedPoint(*settings["forward"]), gradient=gradient)
    y, pull = jax.vjp(quantizer, array(case["inputs"]["x"]))
    np.testing.assert_array_equal(y, array(case["expected"]["y"]))
    (grad,) = pull(array(case["inputs"]["cotangent"]))
    np.testing.assert_array_equal(grad, array(case["expected"]["grad_x"]))


@pytest.mark.parametrize("case", cases("optimizers", "fxp_stochastic_given_uniforms"))
def test_stochastic_with_given_noise(case):
    noise = 1 - array(case["inputs"]["u"])
    result = rd.quantize(
        array(case["inputs"]["x"]),
        rd.FixedPoint(**case["settings"]),
        rounding=lambda position: rd.stochastic(position, noise),
    )
    np.testing.assert_array_equal(result, array(case["expected"]["y"]))


@pytest.mark.parametrize("case", cases("optimizers", "fxp_config_validity"))
def test_fixed_point_validity(case):
    for bits, valid in zip(case["inputs"]["total_frac"], case["expected"]["valid"], strict=True):
        if valid:
            assert rd.FixedPoint(*bits).bits == bits[0]
        else:
            with pytest.raises(ValueError, match="must be from"):
                rd.FixedPoint(*bits)
