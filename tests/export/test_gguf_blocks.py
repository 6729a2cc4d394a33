"""GGUF's blocks, against the decoders of the gguf package and of llama.cpp."""

import gguf
import jax
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import roundel as rd
from benchmarks import ggml
from roundel.export import gguf_blocks

SHAPE = (2, 3, 512)


def random_blocks(kind):
    """Any bytes, but for blocks whose scales are not finite or overflow."""
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(int(kind)).integers(0, 256, (400, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    # XLA flushes subnormal values, which only MXFP4's least scales give.
    blocks = blocks[(largest < 1e30) & ((largest > 1e-30) | (largest == 0))]
    return blocks[: np.prod(SHAPE) // length].reshape(*SHAPE[:-1], -1)


@pytest.mark.parametrize("kind", gguf_blocks.FORMATS, ids=lambda kind: kind.name)
def test_any_bytes_decode_as_in_llama_cpp_and_come_back(kind):
    data = random_blocks(kind)
    array = gguf_blocks.from_blocks(data, kind)
    values = np.asarray(rd.decode(array))
    if kind == Type.MXFP4:
        values = values + np.float32(0)  # ggml has no negative zero among its elements.
    assert values.tobytes() == gguf.dequantize(data, kind).tobytes()
    if ggml.library():
        assert values.tobytes() == ggml.decode(data, kind).tobytes()
    np.testing.assert_array_equal(gguf_blocks.to_blocks("w", array), data)
    assert array.nbytes == data.nbytes
    assert gguf_blocks.type_of(rd.parse_format(kind.name)) == kind


def test_a_stack_by_vmap_with_a_zero_point_is_written_as_q4_1():
    values = np.random.default_rng(0).standard_normal((2, 3, 64), np.float32)
    array = jax.vmap(lambda x: rd.encode(x, "int4-g32-asym", axis=1))(values)
    written = gguf.dequantize(gguf_blocks.to_blocks("w", array), Type.Q4_1)
    np.testing.assert_allclose(written, rd.decode(array), atol=2e-3)  # m is rounded to float16.


@pytest.mark.parametrize(
    ("format", "shape", "axis", "message"),
    [
        ("int4-g64", (4, 64), -1, "GGUF cannot hold w in int4-g64"),
        ("iq4_nl-g64", (4, 64), -1, "GGUF cannot hold w in iq4_nl-g64"),
        ("q3_k", (4, 576), -1, "576 inputs, which groups of 256"),
        ("q4_0", (32, 32), 0, "groups along its outputs"),
        ("q4_0", (32,), -1, "not a matrix"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(format, shape, axis, message):
    layer = jax.eval_shape(lambda x: rd.encode(x, format, axis=axis), np.ones(shape, np.float32))
    with pytest.raises(ValueError, match=message):
        gguf_blocks.checked_type("w", layer)


def test_bytes_that_are_no_blocks_are_refused():
    data = random_blocks(Type.Q4_K)
    with pytest.raises(ValueError, match="whole blocks of 144 bytes"):
        gguf_blocks.from_blocks(data[..., :-1], Type.Q4_K)
    with pytest.raises(ValueError, match="no format for GGUF's type IQ2_XS"):
        gguf_blocks.from_blocks(data, Type.IQ2_XS)
    for start in 0, 2:  # d, and dmin.
        spoilt = data.copy()
        spoilt[1, 2, start : start + 2] = np.float16([np.inf]).view(np.uint8)
        with pytest.raises(ValueError, match="a NaN or an infinity"):
            gguf_blocks.from_blocks(spoilt, Type.Q4_K)
