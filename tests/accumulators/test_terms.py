"""Dots and convolutions as lists of terms: the right ones, and how long their scales last."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import roundel as rd
from roundel.arrays.blocking import Blocking
from roundel.ops.conv import Convolution
from roundel.ops.dot import Dot
from roundel.ops.product import FORWARD, INPUT_GRAD, WEIGHT_GRAD

SEEDS = range(int(os.environ.get("GEOMETRIES", 2)))


def convolution(function, *shapes):
    (eqn,) = jax.make_jaxpr(function)(*map(np.ones, shapes)).eqns
    return Convolution.of(*shapes, eqn.params), function, shapes


def random_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, (features, batches) = 2 - seed % 3 // 2, [(2, 1), (1, 2), (1, 1)][(seed + seed // 3) % 3]
    numbers = lax.ConvDimensionNumbers(*(tuple(rng.permutation(rank + 2).tolist()) for _ in "iwo"))

    def draw(low, high):
        return rng.integers(low, high + 1, rank).tolist()

    padding = list(zip(draw(-1, 2), draw(0, 2), strict=True))
    settings = draw(1, 2), padding, draw(1, 2), draw(1, 2), numbers, features, batches
    shapes = [2 * batches, 3 * features, *draw(6, 7)], [4, 3, *draw(1, 3)]
    shapes = [np.take(x, np.argsort(spec)) for x, spec in zip(shapes, numbers, strict=False)]
    shapes = [tuple(shape.tolist()) for shape in shapes]
    return convolution(lambda x, w: lax.conv_general_dilated(x, w, *settings), *shapes)


def random_dot(seed):
    """Two contracted axes, a batch axis and free axes, in any order."""
    rng, lengths = np.random.default_rng(seed), dict(zip("jkbmno", (4, 6, 2, 3, 2, 2), strict=True))
    left, right = rng.permutation(list("jkbm")).tolist(), rng.permutation(list("jkbno")).tolist()
    numbers = tuple(tuple(tuple(map(x.index, g)) for x in (left, right)) for g in ("jk", "b"))
    shapes = [tuple(map(lengths.get, labels)) for labels in (left, right)]
    return Dot.of(4, 5, numbers), lambda x, w: lax.dot_general(x, w, numbers), shapes


def all_terms(terms, side, x):
    factors, exists = terms.take(side, terms.arrange(side, x), jnp.arange(terms.length))
    return factors, jnp.broadcast_to(exists, factors.shape)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("draw", [random_dot, random_convolution])
def test_the_terms_add_up_to_each_pass_and_runs_stay_in_one_block(draw, seed):
    operation, function, shapes = draw(seed)
    rng = np.random.default_rng(seed)
    x, w = (rng.integers(-8, 9, shape).astype(np.float32) for shape in shapes)
    cotangent = rng.integers(-8, 9, jax.eval_shape(function, x, w).shape).astype(np.float32)
    operands = [(x, w), (cotangent, w), (cotangent, x)]
    runs = []

    @jax.jit
    def passes(operands):
        sums, blocks = [], []
        for stage, pair in enumerate(operands):
            terms = operation.terms(stage, pair[0].shape, pair[1].shape)
            factors = [jnp.multiply(*all_terms(terms, side, x)) for side, x in enumerate(pair)]
            sums.append(terms.finish(jnp.einsum("kbm,kbn->bmn", *factors)))
            for side, x in enumerate(pair):
                # Blocks as this pass would cut them, or as another would.
                format = rd.BFP(3, [2, 3, 4, 12, (2, 2), "channel"][rng.integers(6)])
                axes = operation.axes(stage, False)[side].axis_for(format)
                blocking = Blocking.of(format, x.shape, axes if rng.random() < 0.7 else -1)
                numbers = blocking.expand(
                    jnp.arange(np.prod(blocking.counts)).reshape(blocking.counts)
                )
                blocks.append(all_terms(terms, side, numbers))
                runs.append(terms.run(side, blocking) or terms.length)
        result, pull = jax.vjp(function, *operands[0])
        return sums, [result, *pull(operands[1][0])], blocks

    sums, expected, blocks = jax.device_get(passes(operands))
    jax.tree.map(np.testing.assert_array_equal, sums, expected)
    for run, (numbers, exists) in zip(runs, blocks, strict=True):
        first_of_run = numbers[np.arange(len(numbers)) // run * run]
        assert (numbers == first_of_run)[exists].all()


def test_runs_are_as_long_as_the_blocks_allow():
    def runs(operation, stage, format, *shapes):
        terms, axes = operation.terms(stage, *shapes), operation.axes(stage, False)
        blockings = [
            Blocking.of(format, s, a.axis_for(format)) for s, a in zip(shapes, axes, strict=True)
        ]
        return [terms.run(side, blocking) for side, blocking in enumerate(blockings)]

    dense = Dot.of(3, 2, (((2,), (0,)), ((), ())))
    assert runs(dense, FORWARD, rd.BFP(3), (4, 20, 100), (100, 8)) == [32, 32]
    assert runs(dense, FORWARD, rd.BFP(3, 128), (4, 20, 100), (100, 8)) == [0, 0]
    assert runs(dense, WEIGHT_GRAD, rd.BFP(3, (16, 16)), (4, 20, 8), (4, 20, 100)) == [16, 16]
    x, w = (2, 64, 8, 8), (96, 64, 3, 3)
    conv, *_ = convolution(lambda x, w: lax.conv(x, w, (1, 1), "SAME"), x, w)
    assert runs(conv, FORWARD, rd.BFP(3), x, w) == [32, 32]
    assert runs(conv, INPUT_GRAD, rd.BFP(3, 64), (2, 96, 8, 8), w) == [32, 32]
    assert runs(conv, WEIGHT_GRAD, rd.BFP(3), (2, 96, 8, 8), x) == [32, 1]
