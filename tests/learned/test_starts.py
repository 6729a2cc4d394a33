"""Hessians, the scale search and GPTQ, against plain NumPy and torch."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import roundel as rd
from roundel.learned.hessians import Hessians
from roundel.learned.layers import Layer
from roundel.learned.planning import Survey, plan
from roundel.learned.samples import Samples
from roundel.learned.solver import Problem, solve
from roundel.learned.weights import Weight
from tests.learned.toys import PLAIN, error, learn, nearest, normal


def hessians_of(apply, params, x, mask=None):
    samples = Samples.checked(x, (), np.zeros(jax.eval_shape(apply, params, x).shape), mask)
    fit = plan({"": Survey.of(apply, params, samples)}, "int4", None, PLAIN)[""]
    hessians = Hessians(fit.block, fit.layers)
    return jax.jit(hessians)(hessians.zeros(), params, samples, 0)


def test_hessians_pass_through_scan_and_leave_out_padding_in_any_layout():
    def apply(params, x):
        def step(_, tokens):
            return None, jnp.einsum("bhd,odh->bo", tokens, params["w"])

        return lax.scan(step, None, x.swapaxes(0, 1))[1].swapaxes(0, 1)

    x, mask = normal(0, 4, 5, 2, 3), normal(1, 4, 5) > 0
    rows = x[mask].reshape(-1, 6)
    found = hessians_of(apply, {"w": normal(2, 7, 3, 2)}, x, mask)["w"]
    # The einsum may list the two contracted axes in either order.
    swapped = x[mask].mT.reshape(-1, 6)
    assert any(np.allclose(found, each.T @ each, atol=1e-4) for each in (rows, swapped))


def test_hessians_of_a_convolution_give_its_outputs_energy():
    torch = pytest.importorskip("torch")
    x, kernel = normal(0, 2, 3, 7, 6), normal(1, 1, 3, 3, 2)

    def apply(params, x):
        return lax.conv_general_dilated(x, params["w"], (2, 1), [(1, 1), (0, 0)], None, (1, 2))

    output = torch.conv2d(torch.tensor(x), torch.tensor(kernel), None, (2, 1), (1, 0), (1, 2))
    column = kernel[0].transpose(1, 2, 0).ravel()
    found = hessians_of(apply, {"w": kernel}, x)["w"]
    np.testing.assert_allclose(column @ found @ column, output.square().sum(), rtol=1e-4)


def test_gptq_matches_optimal_brain_quantization_one_input_at_a_time():
    x, values = normal(0, 500, 80) @ normal(2, 80, 80), normal(1, 5, 80)
    weight = Weight("w", values.shape, jnp.float32, rd.Int(3, 16), 1, (1,))
    stored = solve(Layer(weight, (1,)), values, Problem(x.T @ x), "gptq", damping=0.01).stored

    scales = np.repeat(np.float64(stored.scale), 16, 1)
    hessian, left = np.float64(x.T @ x), np.float64(values)
    inverse = np.linalg.inv(hessian + 0.01 * hessian.diagonal().mean() * np.eye(80))
    for j in np.argsort(-hessian.diagonal()):
        rounded = np.clip(np.round(left[:, j] / scales[:, j]), -4, 3) * scales[:, j]
        left -= np.outer(left[:, j] - rounded, inverse[j] / inverse[j, j])
        inverse -= np.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    np.testing.assert_allclose(rd.decode(stored), left, atol=1e-5)


def test_the_search_serves_the_inputs_that_carry_energy():
    values, energy = np.float32([[-4.0, 0.7, 1.4, 2.1]]), np.float32([0, 1, 1, 1])
    weight = Weight("w", values.shape, jnp.float32, rd.Int(3, 4), 1, (1,))

    def searched(energy):
        return rd.decode(solve(Layer(weight, (1,)), values, Problem(energy), "search").stored)

    np.testing.assert_allclose(searched(energy)[0, 1:], values[0, 1:], rtol=0.02)
    np.testing.assert_allclose(searched(1 - energy)[0, 0], -4.0)


def test_each_start_improves_on_the_last():
    starts = [learn(config=replace(PLAIN, steps=0, start=s))[0] for s in ("search", "gptq")]
    assert error(nearest("int3-g16")) > error(starts[0]) > 1.5 * error(starts[1])


def test_gptq_on_inputs_that_are_all_zero_is_nearest_rounding():
    config = replace(PLAIN, steps=0, start="gptq")
    with pytest.warns(UserWarning, match="rounds 'w' to nearest.*inputs are all zero"):
        learned, _ = learn(config=config, inputs=np.zeros((32, 8, 32), "f"))
    assert error(learned) == error(nearest("int3-g16"))
