"""The TPU's kernels, in Pallas's interpreter, give the bits of the plain path."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import roundel as rd
from tests import meshes
from tests.arrays import oracle

KEY = jax.random.key(1)


def values(*shape, dtype="float32", seed=0):
    x = np.random.default_rng(seed).standard_cauchy(shape).astype(np.float32)
    return jnp.asarray(x, dtype)


def with_specials(x):
    specials = jnp.array([np.nan, np.inf, -0.0, 1e-40, 6e4], x.dtype)
    return x.ravel().at[np.array([5, 777, 4000, 9000, -1])].set(specials).reshape(x.shape)


@contextlib.contextmanager
def counting_kernels():
    from jax.experimental import pallas

    with mock.patch.object(pallas, "pallas_call", wraps=pallas.pallas_call) as call:
        yield call


def assert_same_bits(function, *args, kernels=None):
    """`kernels` is the number of distinct ones to expect; by default, any but none."""
    with rd.schedule("plain"):
        expected = jax.jit(function)(*args)
    with rd.schedule("interpret"), counting_kernels() as call:
        got = jax.jit(function)(*args)
    assert call.call_count > 0 if kernels is None else call.call_count == kernels
    assert meshes.bits(got) == meshes.bits(expected)
    return got


def there_and_back(format, rounding=rd.nearest, axis=-1):
    def function(x):
        codes = rd.encode(x, format, rounding=rounding, key=KEY, axis=axis)
        return codes, rd.decode(codes)

    return function


@pytest.mark.parametrize(
    ("format", "shape", "axis", "dtype", "rounding"),
    [
        ("bfp8", (300, 200), -1, "float32", rd.stochastic),
        ("bfp4-t32x32", (150, 1100), -1, "bfloat16", rd.nearest_away),
        ("hbfp8", (100, 3, 70), -1, "float32", rd.toward_zero),
        ("mxfp6_e2m3-ceil", (3, 100, 72), 1, "float32", rd.down),
        ("nvfp4", (130, 144), -1, "float32", rd.stochastic),
        ("int3-g64-asym", (150, 136), -1, "float16", rd.nearest),
        ("int4-g20-bf16", (40_001,), -1, "float32", rd.stochastic),
        ("int8-channel-absmax", (3, 100, 130), (0, 1), "float32", rd.nearest),
        ("fp8_e4m3-scaled", (200, 100), -1, "float32", rd.nearest),
        ("int12-t3x1", (130, 5, 130), (0, 2), "float32", rd.nearest),
    ],
)
def test_codes_and_values(format, shape, axis, dtype, rounding):
    x = with_specials(values(*shape, dtype=dtype))
    assert_same_bits(there_and_back(format, rounding, axis), x)


@settings(max_examples=4)
@given(st.integers(129, 300), st.integers(129, 300), st.sampled_from([(1, 24), (5, 1), (2, 48)]))
def test_ragged_edges_equal_numpy(rows, columns, block):
    x = np.asarray(values(rows, columns))
    with rd.schedule("interpret"), counting_kernels() as call:
        got = rd.quantize(x, rd.BFP(5, block))
    assert call.call_count == 1
    np.testing.assert_array_equal(got, oracle.bfp(x, 5, block))


def test_a_gpus_tiles_equal_numpy():
    x = np.asarray(values(3, 90, 70))
    with rd.schedule("plain"):
        np.testing.assert_array_equal(rd.quantize(x, "bfp6-t40x32"), oracle.bfp(x, 5, (1, 40, 32)))


def test_a_rounding_that_a_kernel_cannot_do_is_left_to_xla():
    def by_rows(position):
        return jnp.floor(position + jnp.cumsum(jnp.sign(position), 0) % 2)

    assert_same_bits(
        lambda x: rd.quantize(x, "bfp4", rounding=by_rows), values(130, 128), kernels=2
    )


def test_vmap_and_masked_gradients():
    def total(x, key):
        return rd.quantize(x, "mxfp4", rounding=rd.stochastic, key=key, gradient="masked").max()

    keys = jax.random.split(KEY, 2)
    assert_same_bits(jax.vmap(jax.value_and_grad(total), (1, 0)), values(130, 2, 128), keys)


def test_decoding_is_differentiable_in_its_scales():
    stored = rd.encode(jnp.round(values(128, 128)).clip(-7, 7), "int4-g32-f32")

    def values_and_slopes(scale):
        decode = lambda scale: rd.decode(jax.tree.unflatten(tree, [stored.codes, scale]))  # noqa: E731
        return decode(scale), jax.grad(lambda scale: decode(scale).sum())(scale)

    tree = jax.tree.structure(stored)
    assert_same_bits(values_and_slopes, stored.scale)


@pytest.mark.parametrize(
    ("kind", "rows", "kernels"), [("explicit", 256, 3), ("explicit", 272, 0), ("auto", 256, 0)]
)
def test_meshes(kind, rows, kernels):
    """Shards of whole blocks get kernels, where their types show the sharding."""
    x, function = values(rows, 256), there_and_back("nvfp4-t16x16", rd.stochastic)
    got = assert_same_bits(function, meshes.on(kind, (2, 2), x, "rows", "columns"), kernels=kernels)
    assert meshes.bits(got) == meshes.bits(jax.jit(function)(x))


def test_vmap_over_a_sharded_axis_is_left_to_xla():
    x = meshes.on("explicit", (2, 1), values(2, 128, 128), "rows")
    with jax.set_mesh(x.sharding.mesh):
        assert_same_bits(jax.vmap(rd.Quantizer("mxfp4")), x, kernels=0)


@pytest.mark.parametrize(
    ("block", "shape", "axis"),
    [((32, 1), (128, 2, 128), (0, (1, 2))), ((1, 32), (2, 64, 128), ((1, 0), 2))],
)
def test_scales_keep_their_order_where_a_piece_would_part_their_axes(block, shape, axis):
    assert_same_bits(there_and_back(rd.BFP(7, block), axis=axis), values(*shape), kernels=0)


def test_inside_shard_map():
    x = meshes.on("explicit", (2, 1), values(256, 128), "rows")
    rows = jax.P("rows")
    quantize = rd.Quantizer("int4-g32", rd.stochastic)
    mapped = jax.shard_map(quantize, mesh=x.sharding.mesh, in_specs=(rows, jax.P()), out_specs=rows)
    assert_same_bits(mapped, x, KEY, kernels=1)


# Powers of two, so that no fused multiply-add can move a bit.
SGD = optax.sgd(2.0**-4, momentum=0.5)
CLIPPED = optax.chain(optax.clip_by_global_norm(1e9), SGD)


@pytest.mark.parametrize(
    ("optimizer", "kernels"),
    [
        (rd.with_shadow(CLIPPED, "bfp8-t32x32", "bfp16-t32x32"), 1),
        (rd.on_grid(SGD, "mxfp8"), 1),
        (optax.chain(rd.bfp_shadow(), SGD), 1),
        (rd.quantize_state(SGD, "mxfp8"), 1),
        (
            rd.with_shadow(optax.MultiSteps(rd.quantize_state(SGD, "bfp8"), 1), "bfp4", "bfp12"),
            None,
        ),
    ],
)
def test_a_step_takes_one_kernel_for_like_leaves(optimizer, kernels):
    def step(params, state):
        narrow = rd.narrow_params(params, state) if type(state) is tuple else params
        updates, state = optimizer.update(narrow, state, params)
        return optax.apply_updates(params, updates), state

    params = [values(130, 128, seed=seed) for seed in (0, 1)]
    assert_same_bits(step, params, jax.jit(optimizer.init)(params), kernels=kernels)


@pytest.mark.parametrize("recipe", ["hbfp8", "mxfp4", "nvfp4"])
def test_products(recipe):
    def results(x, w):
        dot = lambda x, w: rd.dot_general(x, w, (((2,), (0,)), ((), ())), recipe=recipe, key=KEY)  # noqa: E731
        y, pull = jax.vjp(dot, x, w)
        return y, *pull(jnp.clip(x, -3, 3))

    # Whole numbers, which a rotation sums exactly in any order.
    x, w = (jnp.round(values(*shape)).clip(-99, 99) for shape in ((3, 48, 128), (128, 128)))
    assert_same_bits(results, x, w)


def test_each_back_end_gets_its_own_schedule():
    def lowered(backend, platform, schedule="auto"):
        jax.clear_caches()
        with mock.patch("jax.default_backend", lambda: backend), rd.schedule(schedule):
            traced = jax.jit(lambda x: rd.quantize(x, "mxfp4")).trace(x)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    x = jax.ShapeDtypeStruct((512, 512), jnp.float32)
    try:
        assert "optimization_barrier" in lowered("cpu", "cpu")
        assert "optimization_barrier" not in lowered("gpu", "cuda")
        assert "tpu_custom_call" in lowered("tpu", "tpu")
        assert "tpu_custom_call" not in lowered("tpu", "tpu", "plain")
        assert "tpu_custom_call" not in lowered("tpu", "cpu")  # An array on a TPU's host.
    finally:
        jax.clear_caches()


def test_an_unknown_schedule_is_refused():
    with pytest.raises(ValueError, match='"plain"'):
        rd.schedule("pallas")
