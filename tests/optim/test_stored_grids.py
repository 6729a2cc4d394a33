"""Training from stored codes and scales, and storing what it ends with."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import roundel as rd
from roundel.arrays import packing

SHAPE = (16, 32)


def bits(x):
    return np.asarray(x, np.float32).view(np.uint32)


def with_other_codes(format, highest=None, shape=SHAPE):
    """Random codes under fitted scales. Many blocks lack the extreme that would give that scale."""
    random = np.random.default_rng(0)

    @jax.jit
    def made(x, codes):
        array = rd.encode(x, format)
        return dataclasses.replace(array, codes=packing.pack(codes, array.format.bits))

    count = highest or 2 ** rd.parse_format(format).bits
    codes = random.integers(count, size=shape) // random.integers(1, 4, (shape[0], 1))
    return made(random.normal(size=shape).astype(np.float32), codes.astype(np.uint32))


@pytest.fixture(scope="module")
def stored():
    layers = np.random.default_rng(1).normal(size=(2, *SHAPE)).astype(np.float32)
    return {
        "int": with_other_codes("int3-g16-asym"),
        "stack": jax.vmap(lambda x: rd.encode(x, "nvfp4"))(layers),
        "bias": jnp.full(4, 0.3),
    }


@pytest.mark.parametrize("rounding", [rd.nearest, rd.stochastic])
def test_a_shadow_starts_at_the_stored_values(stored, rounding):
    params = rd.decode(stored)
    assert not np.array_equal(rd.quantize(params["int"], stored["int"].format), params["int"])
    tx = optax.chain(rd.shadow(rd.grids_of(stored, rounding), [("*", None)]), optax.sgd(1.0))
    narrow = jax.jit(lambda params: rd.narrow_params(params, tx.init(params)))(params)
    for name in params:
        np.testing.assert_array_equal(bits(narrow[name]), bits(params[name]))


def test_training_moves_codes_keeps_scales_and_is_stored_unchanged(stored):
    grids, params = rd.grids_of(stored), rd.decode(stored)
    tx = rd.with_shadow(optax.sgd(0.05), grids, [("*", None)])

    @jax.jit
    def step(params, state):
        updates, state = tx.update(params, state, params)  # The gradient of half the squared norm.
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(5):
        params, state = step(params, state)
    trained = rd.encode_exactly(params, grids)
    for name in "int", "stack":
        np.testing.assert_array_equal(trained[name].scale, stored[name].scale)
        assert (trained[name].codes != stored[name].codes).mean() > 0.05
        np.testing.assert_allclose(rd.decode(trained[name]), params[name], rtol=2e-7, atol=0)
    assert trained["bias"] is params["bias"] and float(params["bias"][0]) < 0.3

    # By hand: each weight is the multiple of its group's scale that is nearest to the wide one.
    wide, array = np.asarray(rd.wide_params(params, state)["int"]), stored["int"]
    scale, zero = (np.repeat(np.float32(x), 16, 1) for x in (array.scale, array.zero_point))
    expected = (np.clip(np.round(wide / scale) + zero, -4, 3) - zero) * scale
    np.testing.assert_array_equal(rd.decode(trained["int"]), expected)


@pytest.mark.parametrize(
    ("format", "highest"),
    [
        ("int4-g16", None),
        ("int3-g16-asym", None),
        ("mxfp8_e4m3", 120),
        ("fp8_e4m3-scaled-channel", 120),
        ("nvfp4-t16x16", 7),
    ],
)
def test_values_on_a_grid_are_stored_exactly_whatever_their_scales(format, highest):
    values = rd.decode(with_other_codes(format, highest))
    array = rd.encode_exactly(values, format)
    assert array.format == rd.parse_format(format)
    np.testing.assert_array_equal(rd.decode(array), values)


def test_what_would_move_or_be_misplaced_is_refused(stored):
    off = {"w": np.random.default_rng(2).normal(size=SHAPE).astype(np.float32)}
    with pytest.raises(ValueError, match=r"w is not on the grid of int4-g16.*narrow_params"):
        rd.encode_exactly(off, "int4-g16")
    grids = rd.grids_of({"w": stored["int"]})
    with pytest.raises(ValueError, match="w is not on the grid of int3-g16-asym"):
        rd.encode_exactly(off, grids)
    quantizer = grids.over(off)["w"]
    with pytest.raises(ValueError, match=r"for the shape \(16, 32\), not \(32, 16\)"):
        quantizer(off["w"].T)
    with pytest.raises(TypeError, match="a recipe cannot place it"):
        rd.dot_general(
            off["w"], off["w"], (((1,), (1,)), ((), ())), recipe=rd.Recipe(rd.Pass(None, quantizer))
        )
    with pytest.raises(ValueError, match="not decoded"):
        rd.grids_of(off)


def test_grids_are_equal_if_their_scales_are(stored):
    other = dataclasses.replace(stored["int"], scale=stored["int"].scale * 2)
    assert rd.grids_of(stored) == rd.grids_of(jax.tree.map(jnp.copy, stored))
    assert rd.grids_of(stored) != rd.grids_of(stored | {"int": other})
