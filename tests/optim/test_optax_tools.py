"""optax's own tools on our states, and input that optax takes and we must not get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import roundel as rd
from tests.meshes import on
from tests.optim.trajectories import assert_close, assert_same, normal

W = np.linalg.qr(normal(4, 4))[0]
G = normal(4, 4, seed=1)
SGD = optax.sgd(0.5)
FACTORIES = {
    rd.sgd: {"learning_rate": 0.1, "momentum": 0.9, "combined_steps": 1},
    rd.adam: {"learning_rate": 0.1},
    rd.adamw: {"learning_rate": 0.1},
    rd.lamb: {"learning_rate": 0.1},
    rd.rmsprop: {"learning_rate": 0.1},
    rd.sign_sgd: {"learning_rate": 0.1},
    rd.cayley_sgd: {"learning_rate": 0.1},
    rd.fixed_point_sgd: {"learning_rate": 0.25, "format": "fixed8.4", "momentum": 0.5},
    rd.clip_grad_norm: {"max_norm": 0.1},
    rd.accumulate_gradients: {"steps": 1, "optimizer": SGD},
    rd.static_loss_scale: {"loss_scale": 4.0, "optimizer": SGD},
    rd.dynamic_loss_scale: {"growth_factor": 3.0, "optimizer": SGD},
    rd.on_grid: {"seed": 1, "optimizer": SGD, "format": "fixed8.4"},
    rd.with_shadow: {"seed": 1, "optimizer": SGD, "narrow": "fixed8.4", "wide": "fixed8.4"},
    rd.quantize_gradients: {"seed": 1, "format": "fixed8.4"},
    rd.quantize_state: {"seed": 1, "optimizer": optax.trace(0.5), "format": "fixed8.4"},
}
each_factory = pytest.mark.parametrize("factory", FACTORIES, ids=lambda f: f.__name__)


@each_factory
def test_inject_hyperparams(factory):
    settings = FACTORIES[factory]
    name, value = next(iter(settings.items()))
    bare, injected = factory(**settings), optax.inject_hyperparams(factory)(**settings)

    @jax.jit
    def both(w, g):
        state = injected.init(w)
        found = optax.tree.get(state, name)
        return found, injected.update(g, state, w)[0], bare.update(g, bare.init(w), w)[0]

    found, update, expected = both(W, G)
    assert found == pytest.approx(value)
    assert_close(update, expected)


def test_an_injected_setting_can_be_set():
    tx = optax.inject_hyperparams(rd.adam)(0.1)
    state = optax.tree.set(tx.init(W), learning_rate=jnp.float32(2.0))
    assert_close(jax.jit(tx.update)(G, state, W)[0], -2 * np.sign(G), rtol=1e-4)

    tx = optax.inject_hyperparams(rd.static_loss_scale)(SGD, 4.0)
    state = optax.tree.set(tx.init(W), loss_scale=jnp.float32(8.0))
    updates, state = jax.jit(tx.update)(4 * G, state, W)
    assert_close((updates, rd.scale_loss(1.0, state)), (-0.5 * G, 8.0))


def test_a_width_cannot_be_injected():
    with pytest.raises(TypeError, match=r"static_args=\['mantissa_bits', 'wide_bits'\]"):
        optax.inject_hyperparams(rd.bfp_shadow)().init(W)
    tx = optax.inject_hyperparams(rd.bfp_shadow, ["mantissa_bits", "wide_bits"])()

    def step(w):
        state = tx.init(w)
        return tx.update(rd.narrow_params(w, state), state, w)[0]

    assert jax.jit(step).lower(W).out_info.shape == W.shape


@each_factory
def test_extra_arguments_are_taken(factory):
    tx = factory(**FACTORIES[factory])
    step = lambda w: tx.update(w, tx.init(w), w, value=1.0)[0]  # noqa: E731
    assert jax.eval_shape(step, W).shape == W.shape


RULES = [("bias", None), ("*", "nvfp4")]
PARAMS = {"bias": normal(6), "kernel": normal(8, 64), "odd": normal(8, 6)}


@pytest.mark.parametrize(
    "tx",
    [
        rd.quantize_state(rd.adam(), RULES, second_moments="nu"),
        rd.with_shadow(rd.adam(), RULES, [("kernel", "bfp16"), ("*", None)]),
        optax.chain(rd.quantize_gradients(RULES), rd.shadow(RULES, RULES), rd.adam()),
        rd.param_groups([("bias", None), ("*", rd.quantize_state(rd.adam()))]),
        rd.RunConfig(1, 0.1, 1, no_wd_keys="bias", ema_decay=0.5).optimizer(rd.quantize_state),
    ],
)
def test_map_params_takes_named_rules_and_a_tree_of_shardings(tx):
    mesh = on("auto", (2, 2), W, "rows", "columns").sharding.mesh
    whole, cut = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("rows", "columns")))
    state = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(tx.init, PARAMS))
    zeroed = optax.tree.map_params(tx, np.zeros_like, state)
    assert not any(x.any() for x in jax.tree.leaves(zeroed) if x.shape[:1] == (8,))

    shardings = optax.tree.map_params(
        tx,
        rd.buffer_sharding,
        state,
        {"bias": whole, "kernel": cut, "odd": cut},
        is_leaf=rd.is_buffer,
        transform_non_params=lambda _: whole,
    )
    placed = jax.tree.leaves(jax.device_put(state, shardings))
    large = [x for x in placed if x.size >= 8 * 32]
    assert {x.size // x.addressable_shards[0].data.size for x in large} == {4}


COMPLEX = np.complex64([3 + 4j])


@pytest.mark.parametrize(
    "tx",
    [
        *(factory(**FACTORIES[factory]) for factory in FACTORIES if "format" in FACTORIES[factory]),
        *(factory() for factory in (rd.adam, rd.adamw, rd.lamb, rd.rmsprop, rd.sign_sgd)),
        rd.cayley_sgd(),
        rd.bfp_shadow(),
        rd.with_shadow(SGD, "bfp8", "bfp16"),
        rd.sgd(0.1, 0.9, accumulator_dtype="float16"),
        rd.accumulate_gradients(SGD, 2, dtype="float32"),
    ],
)
def test_complex_weights_are_refused_where_they_would_go_wrong(tx):
    with pytest.raises((TypeError, ValueError), match="complex"):
        jax.eval_shape(tx.init, {"w": COMPLEX[None]})


def test_complex_weights_step_as_in_torch():
    def first_step(tx):
        return jax.jit(lambda w: tx.update(w, tx.init(w), w))(COMPLEX)

    split = optax.contrib.split_real_and_imaginary(rd.quantize_state(rd.adam(1.0)))
    assert_close(first_step(split)[0], -1 - 1j)
    linear = optax.chain(rd.clip_grad_norm(1.0), rd.sgd(1.0, 0.9))
    scaled = rd.accumulate_gradients(rd.static_loss_scale(linear, 2.0), 1)
    assert_close(first_step(scaled)[0], -0.6 - 0.8j)
    config = rd.RunConfig(1, 0.1, 1, ema_decay=0.75, ema_warmup_steps=0)
    assert_same(config.update_ema(COMPLEX, 0 * COMPLEX, 1), 0.75 * COMPLEX)


class Shifted(rd.Quantizer):
    def __init__(self, shift):
        super().__init__("fixed8.0")
        self.shift = shift

    def __call__(self, x, key=None):
        return super().__call__(x, key) + self.shift


@pytest.mark.parametrize(
    "call",
    [
        lambda q: rd.Pass(q, None),
        lambda q: rd.on_grid(SGD, q),
        lambda q: rd.with_shadow(SGD, q, "bfp16"),
        lambda q: rd.with_shadow(SGD, "bfp8", [("*", q)]),
        lambda q: rd.quantize_state(SGD, q),
        lambda q: rd.fixed_point_sgd(0.1, "fixed8.4", 0.5, momentum_format=q).init(W),
        lambda q: rd.learn_rounding(lambda w, x: x @ w, W, G, G, q, key=jax.random.key(0)),
    ],
)
def test_a_quantizer_with_its_own_call_is_refused_where_it_would_not_run(call):
    with pytest.raises(TypeError, match="Shifted has its own __call__"):
        call(Shifted(0.25))


@pytest.mark.parametrize("shift", [0.25, 0.5])
def test_a_quantizer_with_its_own_call_runs_everywhere_else(shift):
    q = Shifted(shift)

    @jax.jit
    def results(w):
        gradients, shadow = rd.quantize_gradients(q), rd.shadow(q, q)
        state = shadow.init(w)
        return [
            gradients.update(w, gradients.init(w))[0],
            rd.narrow_params(w, state),
            rd.wide_params(w, shadow.update(w, state, w)[1]),
            rd.fixed_point.add(w, 0.0, q),
            jax.vjp(rd.Quantizer("fixed8.0", gradient=q), w)[1](w)[0],
        ]

    assert_close(results(G), [np.round(G) + shift] * 5)
