"""ADMM, judged by a cost that is computed here in float64, and by exhaustive search."""

import itertools

import chex
import jax
import numpy as np
import pytest

import roundel as rd
from roundel.learned import solver
from roundel.learned.layers import Layer
from roundel.learned.weights import Weight
from tests.jaxprs import float32_precisions


def covariance(random, size, decay):
    """Its eigenvalues fall as 1 / k^decay."""
    basis = np.linalg.qr(random.normal(size=(size, size)))[0]
    return np.float32((basis * np.arange(1.0, size + 1) ** -decay) @ basis.T)


def layer_of(shape, format, **axes):
    inputs = len(shape) - 2
    weight = Weight("w", shape, np.dtype("float32"), format, inputs, (inputs,))
    return Layer(weight, (inputs,), (inputs + 1,), **axes)


def cost(values, w, h, g):
    error = np.float64(values) - w
    return (error * (h @ error @ g)).sum((-2, -1))


def before_and_after(layer, w, problem, steps=40, **options):
    return [solver.solve(layer, w, problem, steps=n, **options) for n in (0, steps)]


@pytest.mark.parametrize(
    ("format", "precision"),
    [
        (rd.Int(3, 32), "bfloat16"),
        (rd.parse_format("mxfp4"), "float32"),
        (rd.parse_format("q4_1"), "float32"),
    ],
)
def test_it_costs_less_than_error_feedback_alone(format, precision):
    layer = layer_of((64, 48), format)
    for seed in range(3):
        random = np.random.default_rng(seed)
        w = np.float32(random.standard_t(6, (64, 48)))
        h, g = covariance(random, 64, 1), covariance(random, 48, 0.5)
        solutions = before_and_after(layer, w, solver.Problem(h, g, 0.1), precision=precision)
        before, after = (cost(rd.decode(x.stored), w, h, g) for x in solutions)
        assert after < 0.93 * before


def test_it_comes_nearer_than_error_feedback_to_the_best_of_all_codes():
    random = np.random.default_rng(0)
    w, h = np.float32(random.normal(size=(7, 60)) - 0.5), covariance(random, 7, 1.5)
    layer = layer_of(w.shape, rd.FixedPoint(2, 0))
    # With no G, each output is a problem of its own, with 4^7 solutions.
    errors = np.array(list(itertools.product(range(-2, 2), repeat=7)))[:, None] - w.T
    best = np.einsum("coi,ij,coj->co", errors, h, errors, optimize=True).min(0).sum()
    solutions = before_and_after(layer, w, solver.Problem(h), steps=100)
    before, after = (cost(rd.decode(x.stored), w, h, np.eye(60)) for x in solutions)
    assert 0 <= after - best < 0.5 * (before - best)


def test_each_matrix_of_a_stack_is_refined_along_its_own_hessian():
    random = np.random.default_rng(0)
    w = np.float32(random.normal(size=(3, 64, 32)))
    h = np.stack([size * covariance(random, 64, 1) for size in (1e-6, 1, 1e6)])
    layer = layer_of(w.shape, rd.Int(2, 32), experts=(0,))
    solutions = before_and_after(layer, w, solver.Problem(h), precision="bfloat16")
    before, after = (cost(rd.decode(x.stored), w, h, np.eye(32)) for x in solutions)
    assert (after < 0.95 * before).all()


@pytest.mark.parametrize("case", ["nearly singular", "zero", "NaN"])
def test_where_it_cannot_gain_the_first_solution_stays(case):
    random = np.random.default_rng(0)
    w = np.float32(random.normal(size=(64, 48)))
    h, g = covariance(random, 64, 3), covariance(random, 48, 3)
    h *= {"zero": 0, "NaN": np.nan}.get(case, 1)
    layer = layer_of(w.shape, rd.Int(3, 32))
    before, after = before_and_after(layer, w, solver.Problem(h, g, 0.01), 4, precision="bfloat16")
    chex.assert_trees_all_equal(before.stored, after.stored)
    assert bool(after.failed) == (case != "nearly singular")


def test_pruned_outputs_do_not_decide_a_scale_that_they_share():
    random = np.random.default_rng(0)
    w = np.float32(random.normal(size=(32, 24))) * (np.arange(24) % 8 > 0)
    h, g = covariance(random, 32, 1), covariance(random, 24, 0.5)
    layer = layer_of(w.shape, rd.Scaled(rd.Codebook([-1, 1]), rule="absmean"))
    solutions = before_and_after(layer, w, solver.Problem(h, g, 0.1))
    before, after = (cost(rd.decode(x.stored), w, h, g) for x in solutions)
    assert after < before


def test_in_float32_no_product_is_left_to_a_devices_lower_precision():
    layer, h = layer_of((8, 8), rd.Int(3, 4)), np.eye(8, dtype=np.float32)
    traced = jax.make_jaxpr(lambda w: solver.solve(layer, w, solver.Problem(h, h, 0.1), steps=4))
    assert float32_precisions(traced(h).jaxpr) == {(jax.lax.Precision.HIGHEST,) * 2}


def test_solver_steps_lower_a_blocks_loss():
    random = np.random.default_rng(0)
    w = np.float32(random.normal(size=(32, 32)))
    x = np.float32(random.normal(size=(256, 32))) @ covariance(random, 32, 0.5)

    def loss(**settings):
        config = rd.RoundingConfig(start="yaqa", steps=0, batch_size=256, **settings)
        arguments = {"w": w}, x, x @ w, "int2-g16"
        params, _ = rd.learn_rounding(linear, *arguments, key=jax.random.key(0), config=config)
        return np.square(x @ rd.decode(params["w"]) - x @ w).mean()

    assert loss() < 0.95 * loss(solver_steps=0)
    with pytest.raises(ValueError, match='solver_steps needs start="yaqa"'):
        rd.RoundingConfig(solver_steps=8)


def linear(params, x):
    return x @ params["w"]
