"""Every quantizer, optimizer step and quantized product lowers for CUDA and TPU.

Lowering needs no device, and runs nothing. It catches operations and dtypes that a platform lacks.
"""

import jax
import jax.numpy as jnp
import optax
import pytest

import roundel as rd
from roundel.formats.elements import NAMED_FLOATS
from roundel.formats.scaled import MX_ELEMENTS
from roundel.ops.names import PRESETS

PLATFORMS = ("cuda", "tpu")
KEY = jax.eval_shape(jax.random.key, 0)


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def lower(function, *args):
    """The StableHLO of `function`, with one branch for each platform wherever they differ."""
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves))))
    leaves, tree = jax.tree.flatten(args)
    exported = jax.export.export(flat, platforms=PLATFORMS)(*leaves)
    assert exported.platforms == PLATFORMS
    return exported.mlir_module()


def test_lowering_refuses_what_a_platform_lacks():
    with pytest.raises(NotImplementedError, match=r"(?i)schur"):
        lower(jax.scipy.linalg.schur, shaped(4, 4))


FORMATS = [
    *NAMED_FLOATS,
    *MX_ELEMENTS,
    *("fixed8.4", "e4m3-nosub", "bfp8", "bfp4-t16x16", "hbfp8", "mxfp4-ceil", "nvfp4"),
    *("int4-g64", "int3-g32-asym", "int8-channel-absmax", "fp8_e4m3-scaled"),
    *("hif4", "nvfp4-4over6", "posit8-scaled-by-lns8.3", "q4_k"),
]


@pytest.mark.parametrize("format", FORMATS)
def test_quantizers(format):
    def use(x, key):
        def total(x):
            return rd.quantize(x, format, gradient="masked").sum()

        codes = rd.encode(x, format, rounding=rd.stochastic, key=key)
        return jax.value_and_grad(total)(x), codes, rd.decode(codes)

    lower(use, shaped(20, 70), KEY)


OPTIMIZERS = {
    "sgd": lambda: rd.sgd(0.1, 0.9, nesterov=True),
    "combined_sgd": lambda: rd.sgd(0.1, 0.9, combined_steps=2),
    "adam": lambda: rd.adam(amsgrad=True),
    "adamw": lambda: rd.adamw(mu_dtype="bfloat16", nu_dtype="float16"),
    "lamb": rd.lamb,
    "rmsprop": lambda: rd.rmsprop(centered=True, momentum=0.9),
    "sign_sgd": lambda: rd.sign_sgd(momentum=0.9),
    "cayley_sgd": lambda: rd.cayley_sgd(momentum=0.9),
    "fixed_point_sgd": lambda: rd.fixed_point_sgd(0.1, "fixed8.4", 0.9),
    "bfp_shadow": lambda: optax.chain(rd.bfp_shadow(), rd.adam()),
    "with_shadow": lambda: rd.with_shadow(rd.adam(), "bfp8", "bfp16"),
    "on_grid": lambda: rd.on_grid(rd.sgd(), "fixed8.4"),
    "quantize_state": lambda: rd.quantize_state(rd.adamw()),
    "quantize_gradients": lambda: optax.chain(rd.quantize_gradients("fp8_e5m2"), rd.sgd()),
    "clip_grad_norm": lambda: optax.chain(rd.clip_grad_norm(1.0), rd.sgd()),
    "accumulate_gradients": lambda: rd.accumulate_gradients(rd.sgd(), 2),
    "static_loss_scale": lambda: rd.static_loss_scale(rd.sgd(), 128.0),
    "dynamic_loss_scale": lambda: rd.dynamic_loss_scale(rd.sgd()),
    "run_config": lambda: rd.RunConfig(n_epochs=2, init_lr=0.1, batch_per_epoch=4).optimizer(),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_steps(name):
    optimizer = OPTIMIZERS[name]()

    def step(params, gradients, state):
        seen = rd.narrow_params(params, state) if name == "bfp_shadow" else params
        updates, state = optimizer.update(gradients, state, params)
        return seen, optax.apply_updates(params, updates), state, optimizer.init(params)

    params = {"kernel": shaped(128, 64)}
    lower(step, params, params, jax.eval_shape(optimizer.init, params))


@pytest.mark.parametrize("recipe", PRESETS)
def test_quantized_products(recipe):
    def model(params, x):
        y = jax.lax.conv(x, params["conv"], (1, 1), "SAME")
        return (y.reshape(2, -1) @ params["dense"]).sum()

    def gradients(params, x, key):
        state = rd.init_quantizers(model, recipe)(params, x)
        return jax.grad(rd.quantize_matmuls(model, recipe), (0, 1, 3))(params, x, key, state)

    params = {"conv": shaped(4, 3, 3, 3), "dense": shaped(64, 5)}
    lines = lower(gradients, params, shaped(2, 3, 4, 4), KEY).splitlines()
    products = [x for x in lines if "stablehlo.dot_general" in x or "stablehlo.convolution" in x]
    assert len(products) >= 5
    # Left to itself, an accelerator would round float32 operands again, to TF32 or bfloat16.
    for line in products:
        operands = line.rpartition(" : ")[2].partition("->")[0]
        assert "xf32>" not in operands or "HIGHEST" in line, line


@pytest.mark.parametrize("name", ["add", "multiply", "divide", "matmul"])
def test_fixed_point_arithmetic(name):
    operation = getattr(rd.fixed_point, name)
    lower(jax.grad(lambda a, b: operation(a, b, "fixed8.4").sum(), (0, 1)), *[shaped(4, 4)] * 2)
