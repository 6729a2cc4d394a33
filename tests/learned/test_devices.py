"""Rounding's programs lower for CUDA and TPU, and leave no product's precision to the device."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import roundel as rd
from benchmarks.rounding_programs import programs
from roundel.learned.products import at_own_precision
from roundel.learned.rotation import learn_rotation
from roundel.rewrite.matmuls import replace_matmuls
from tests.jaxprs import equations, float32_precisions
from tests.learned.toys import KEY, normal

PROGRAMS = programs(width=64)
FULL = {(lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_lower_with_their_precision_named(name):
    function, arguments = PROGRAMS[name]
    traced = jax.jit(function).trace(*arguments)
    assert float32_precisions(traced.jaxpr.jaxpr) == FULL
    for platform in "cuda", "tpu":
        # LAPACK's routines are what a CPU would call.
        assert "lapack" not in traced.lower(lowering_platforms=(platform,)).as_text()


def convolutional(params, x):
    y = lax.conv(x, params["conv"], (1, 1), "SAME").reshape(2, -1)
    return y @ params["dense"] @ params["kept"]


@pytest.mark.parametrize("method", ["rounding", "rotation"])
def test_convolutions_and_layers_left_in_float_name_their_precision(method):
    params = {"conv": normal(0, 2, 2, 3, 3), "dense": normal(1, 32, 4), "kept": normal(2, 4, 4)}
    config = rd.RoundingConfig(start="gptq", precision="float32")

    def learn(*data):
        if method == "rotation":
            return learn_rotation(convolutional, *data, {"kept": None, "*": "int8"}, key=KEY)
        rules = {"kept": None, "*": "int4"}
        return rd.learn_rounding(convolutional, *data, rules, key=KEY, config=config)

    traced = jax.make_jaxpr(learn)(params, normal(3, 2, 2, 4, 4), normal(4, 2, 4))
    # To cut patches, JAX convolves with zeros and ones, which are exact at any precision.
    patches = lax.Precision.HIGHEST, lax.Precision.DEFAULT
    assert float32_precisions(traced.jaxpr) - {patches} == FULL


@pytest.mark.parametrize(("dtype", "precision"), [("bfloat16", None), ("float32", "high")])
def test_a_precision_that_the_block_chose_is_kept(dtype, precision):
    def block(w, x):
        return jnp.matmul(x, w, precision=precision)

    def precisions(function):
        x = jax.ShapeDtypeStruct((2, 2), dtype)
        found = equations(jax.make_jaxpr(function)(x, x).jaxpr)
        return [eqn.params["precision"] for eqn in found if "precision" in eqn.params]

    replaced = replace_matmuls(block, lambda site: lambda *xs: at_own_precision(site, *xs))
    assert precisions(replaced) == precisions(block) != []
