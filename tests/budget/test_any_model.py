"""Choices and estimates for a model of any kind, against what rounding then really costs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import roundel as rd

KEY, WIDTH = jax.random.key(0), 32
FORMATS = [rd.parse_format(name) for name in ("int3-g32", "int5-g32")]
NEAREST = rd.RoundingConfig(start="nearest", steps=0, batch_size=64)
random = np.random.default_rng(0)
PARAMS = {
    name: {"kernel": random.normal(size=(WIDTH, WIDTH)).astype(np.float32) / 6}
    for name in ("loud", "quiet", "out")
} | {"bias": np.zeros(WIDTH, np.float32)}
# Inputs that are correlated, so that the solver has something to gain.
X = (random.normal(size=(512, WIDTH)) @ (np.eye(WIDTH) / 4 + 0.2)).astype(np.float32)


def apply(params, x):
    hidden = jnp.tanh(x @ params["loud"]["kernel"]) + 0.2 * x @ params["quiet"]["kernel"]
    return hidden @ params["out"]["kernel"] + params["bias"]


def loss(params):
    return float(np.square(apply(rd.decode(params), X) - apply(PARAMS, X)).mean())


def rounded(formats):
    kernels = {n.split("/")[0]: x for n, x in formats.items()}
    return PARAMS | {
        name: {"kernel": rd.encode(PARAMS[name]["kernel"], x, axis=0)}
        for name, x in kernels.items()
    }


def nbytes(params):
    return sum(x.nbytes for x in jax.tree.leaves(params))


def test_the_choice_is_the_best_of_all_that_fit():
    chosen = rd.choose_formats(apply, PARAMS, X, FORMATS, bits=6, key=KEY, config=NEAREST)
    every = [
        rounded(dict(zip(chosen.formats, x, strict=True)))
        for x in itertools.product(FORMATS, repeat=3)
    ]
    for size in {nbytes(params) for params in every}:
        allocation = chosen.with_budget(size=size)
        result = rounded(allocation.formats)
        assert allocation.nbytes == nbytes(result) <= size
        assert loss(result) == min(loss(x) for x in every if nbytes(x) <= size)
        assert allocation.cost == pytest.approx(loss(result), rel=0.25)


def test_the_estimate_knows_what_the_solver_gains():
    config = rd.RoundingConfig(start="yaqa", steps=0, batch_size=64)
    blocks = [rd.Block(apply, PARAMS)]
    offered = [("loud", FORMATS), ("*", None)]
    chosen = rd.choose_block_formats(blocks, X, offered, bits=4, key=KEY, config=config)
    assert chosen.formats == {"0/loud/kernel": FORMATS[0]}
    (solved,) = rd.learn_blocks(blocks, X, chosen.rules, key=KEY, config=config)
    assert chosen.cost == pytest.approx(loss(solved.params), rel=0.2)
    assert chosen.cost < 0.6 * loss(rounded({"loud": FORMATS[0]}))


def test_weights_that_are_alike_get_one_format():
    options = {"key": KEY, "config": NEAREST, "bits": 4.9}
    chosen = rd.choose_formats(apply, PARAMS, X, FORMATS, alike=[("loud", "quiet")], **options)
    assert chosen.formats["loud/kernel"] == chosen.formats["quiet/kernel"]
    with pytest.raises(ValueError, match="alike names 'quite'"):
        rd.choose_formats(apply, PARAMS, X, FORMATS, alike=[("loud", "quite")], **options)
    with pytest.raises(ValueError, match=r"the least is 3\.5 bits"):
        rd.choose_formats(apply, PARAMS, X, FORMATS, key=KEY, bits=3)
