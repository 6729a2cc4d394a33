"""Plain rounding to llama.cpp's types. tests/export has their bytes and their decoders."""

import jax
import numpy as np
import pytest

import roundel as rd

# Each name's bits a value, and the RMS error of llama.cpp's own encoder on standard normal data.
FORMATS = {
    "q2_k": (2.625, 0.297),
    "q3_k": (3.4375, 0.151),
    "q4_k": (4.5, 0.0714),
    "q5_k": (5.5, 0.0360),
    "q6_k": (6.5625, 0.0177),
    "q5_1": (6, 0.0381),
    "iq4_nl": (4.5, 0.0763),
    "iq4_xs": (4.25, 0.0769),
}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", FORMATS)
def test_the_error_is_below_llama_cpps_and_no_block_spoils_another(name):
    (bits, error), x = FORMATS[name], normal(200, 256)
    x[0], x[1, 7], x[2, 7], x[3, 32:] = 0, np.nan, -np.inf, 0
    x[4:6] *= np.float32([[1e30], [1e-3]])
    stored = rd.encode(x, name.upper())
    y = np.asarray(rd.decode(stored))
    assert str(stored.format) == name and 8 * stored.nbytes == bits * x.size
    assert np.sqrt(np.mean(np.square(y[6:] - x[6:]))) < error
    assert np.sqrt(np.mean(np.square(y[5] - x[5]))) < 2e-3 * error
    assert not y[0].any() and not y[3, 32:].any()
    assert np.isnan(y[1:3, :32]).all() and np.isfinite(y[3:]).all()


@pytest.mark.parametrize("name", ["q2_k", "q4_1"])
def test_short_blocks_on_any_axis_under_vmap_and_in_a_file(name, tmp_path):
    x = normal(2, 300, 3) + 1
    stored = jax.vmap(lambda x: rd.encode(x, name, axis=0))(x)
    rd.save(tmp_path / "x", {"x": stored})
    y = rd.decode(rd.load(tmp_path / "x")["x"])
    np.testing.assert_array_equal(y.mT, rd.quantize(x.mT, name))
    # The last block has 44 values in one format, and 12 in the other.
    assert np.std((y - x)[:, 288:]) < {"q2_k": 0.35, "q4_1": 0.07}[name]


def test_arrays_of_no_size_or_one_value_keep_their_shape():
    for shape in (), (0, 3), (3, 0):
        back = jax.eval_shape(lambda x: rd.decode(rd.encode(x, "q4_k")), np.ones(shape, np.float32))
        assert back.shape == shape


def test_three_of_the_types_are_plain_integers():
    assert [str(rd.parse_format(f"Q{n}_0")) for n in "458"] == ["int4-g32", "int5-g32", "int8-g32"]


def test_a_k_quant_takes_no_other_block():
    with pytest.raises(ValueError, match="runs of 256"):
        rd.parse_format("q4_k-g128")
