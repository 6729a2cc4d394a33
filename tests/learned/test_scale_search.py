"""What the solver and whole-model tuning ask of a format with nested scales or a free minimum."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import roundel as rd
from roundel.formats.elements.protocol import nearest_element
from roundel.formats.scalings.search import expected_errors
from roundel.learned import distillation, scaling
from roundel.learned.scale_search import with_best_scales
from roundel.learned.weights import Weight
from tests.learned.toys import normal

IQ4 = rd.parse_format("iq4_nl").element


@pytest.mark.parametrize("format", ["q4_0", "iq4_nl", "q4_1", "q3_k", "q4_k"])
def test_scales_serve_the_costly_values_and_the_solver_sees_what_is_stored(format):
    values, cost = normal(0, 16, 256), np.float32(np.arange(256) % 8 == 0) + np.float32(1e-3)
    values[0, :32] = 0  # A run whose scale is zero.
    weight = Weight("w", values.shape, jnp.float32, rd.parse_format(format), -1, (1,))
    factor = np.linspace(0.9, 1.1, 16, dtype=np.float32)[:, None] * np.ones(weight.blocking.counts)

    @jax.jit
    def run(values, cost):
        start = with_best_scales(weight, weight.plain_start(values), cost)
        _, zero, scale = weight.soft_scales(start)
        tuned = start._replace(factor=jnp.float32(factor))
        stored = [rd.decode(weight.encode(each, jnp.round)) for each in (start, tuned)]
        return stored, weight.rounded(values, scale, zero), weight.soft(tuned, jnp.round, True)

    (stored, tuned), rounded, soft = jax.device_get(run(values, np.tile(cost, (16, 1))))
    (even, _), _, _ = jax.device_get(run(values, np.ones_like(values)))
    assert np.sum(cost * (stored - values) ** 2) < 0.6 * np.sum(cost * (even - values) ** 2)
    np.testing.assert_allclose(rounded, stored, atol=1e-6)
    np.testing.assert_allclose(soft, tuned, atol=1e-6)
    np.testing.assert_allclose(tuned, stored * factor[:, :1], atol=5e-3)


def test_the_search_finds_either_sign_of_a_codebooks_scale():
    # Without the lowest element, a block's extreme is the highest one.
    elements = np.float32(IQ4.values)[np.random.default_rng(0).integers(1, 16, (4, 32))]
    values = elements * np.float32([[0.5], [-0.5], [2**-10], [-3]])
    np.testing.assert_array_equal(rd.quantize(values, "iq4_nl"), values)


def test_a_codebooks_quick_rounding_agrees_at_every_tie():
    for element in IQ4, rd.Codebook([-3, -1, 1, 2, 4]):
        values = np.float32(element.values)
        x = np.concatenate([values, (values[1:] + values[:-1]) / 2, [np.nan, -999, np.inf]])
        x = np.float32(x + np.float32([[0], [1e-4], [-1e-4]]))
        np.testing.assert_array_equal(
            jax.jit(nearest_element, static_argnums=0)(element, x), rd.quantize(x, element)
        )


def test_expected_errors_are_the_means_under_noise():
    x, noise = np.linspace(-3, 3, 25, dtype=np.float32), 0.3 * normal(0, 20_000, 1)
    errors = np.mean(np.square(np.round(x + noise) - (x + noise)), 0)
    luck = np.exp(-2 * np.pi**2 * 0.3**2)
    expected = jax.jit(expected_errors, static_argnums=0)(rd.FixedPoint(4, 0), 2 * x, 2.0, luck)
    np.testing.assert_allclose(expected / 4, errors, atol=0.012)


@pytest.mark.parametrize("format", ["q4_k", "q5_1"])
def test_a_blocks_minimum_is_tuned_with_its_scale(format):
    values, pull = normal(0, 2, 3, 256), normal(1, 2, 3, 256)

    @jax.jit
    def run(values):
        array = jax.vmap(lambda x: rd.encode(x, format))(values)
        ones, codes = jnp.ones(scaling.factor_shape(array)), distillation._unpacked(array)
        elements = array.format.element.from_codes(codes.astype(jnp.uint32))

        def total(factor):
            soft = scaling.soft_values(array, elements, factor)
            return (soft * pull).sum(), soft

        gradient, soft = jax.grad(total, has_aux=True)(1.1 * ones)
        return gradient, soft, rd.decode(scaling.rescaled(array, 1.1 * ones)), rd.decode(array)

    gradient, soft, moved, before = jax.device_get(run(values))
    np.testing.assert_array_equal(soft, moved)
    # Values are in proportion to the factor, so those at 1 are the derivative.
    expected = (before * pull).reshape(*gradient.shape, -1).sum(-1)
    np.testing.assert_allclose(gradient, expected, atol=0.05)


@pytest.mark.parametrize("format", ["q4_k", "q5_1"])
def test_a_minimum_can_be_multiplied_alone(format):
    array = rd.encode(normal(0, 3, 256), format)
    twice = jnp.full(scaling.factor_shape(array), 2.0)
    stored = array.format.scaling.offsets_multiplied(array.scale, twice)
    before, after = (rd.decode(x) for x in (array, dataclasses.replace(array, scale=stored)))
    # Each run of 32 moves down by its minimum, which code 0 stands for.
    moves, lowest = np.reshape(after - before, (-1, 32)), np.reshape(before, (-1, 32)).min(1)
    np.testing.assert_allclose(moves, np.broadcast_to(lowest[:, None], moves.shape), atol=0.35)
    np.testing.assert_allclose(np.ptp(moves, axis=1), 0, atol=1e-5)
