"""A step's statistics, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P, lax

import roundel as rd
from roundel.rewrite.statistics import Figures
from roundel.rewrite.tallies import pooled, tally
from tests.rewrite.reference import FRACTION_BITS, RECIPE, assert_close, normal

W, X, C = normal(0, 8, 8), normal(1, 4, 8), normal(2, 4, 8)
ROWS = {"in_specs": (P("data"), P()), "out_specs": P("data")}
AUTO, EXPLICIT = (
    jax.make_mesh((2,), ("data",), axis_types=(kind,))
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit)
)


def figures(x, q, saturated=0.0):
    x, q = np.asarray(x, float), np.asarray(q, float)
    rms = np.sqrt(np.mean(x**2))
    return {
        "amax": np.abs(x).max(),
        "rms": rms,
        "snr_db": 10 * np.log10(np.sum(x**2) / np.sum((q - x) ** 2)),
        "bias": np.mean(q - x) / rms,
        "slope": np.sum(q * x) / np.sum(x**2),
        "saturated": saturated,
        "flushed": np.mean((x != 0) & (q == 0)),
    }


def expected(passes=3):
    """The flat statistics of `sum(X @ W * C)` under RECIPE."""
    exact = dict(zip(FRACTION_BITS, (X, W, C, W, C, X), strict=True))
    q = {n: np.round(exact[n].astype(float) * 2**b) / 2**b for n, b in FRACTION_BITS.items()}
    names = {"input": "x", "weight": "w", "input_grad/cotangent": "c_dx"}
    names |= {"input_grad/weight": "w_dx", "weight_grad/cotangent": "c_dw"}
    names |= {"weight_grad/input": "x_dw"}
    results = {"output": q["x"] @ q["w"], "input_grad": q["c_dx"] @ q["w_dx"].T}
    results |= {"weight_grad": q["x_dw"].T @ q["c_dw"]}
    found = {"finite": 1.0}
    for array, n in list(names.items())[: 2 * passes]:
        found |= {f"w/{array}/{name}": v for name, v in figures(exact[n], q[n]).items()}
    return found | {f"w/{a}/amax": np.abs(x).max() for a, x in list(results.items())[:passes]}


def watch(fn, recipe, *args, **kwargs):
    return jax.jit(rd.watch_matmuls(fn, recipe))(*args, **kwargs)


def with_rule(x, w):
    dot = jax.custom_vjp(lambda x, w: x @ w)
    dot.defvjp(lambda x, w: (dot(x, w), (x, w)), lambda r, c: (c @ r[1].T, r[0].T @ c))
    return dot(x, w)


def in_halves(x, w):
    return lax.map(lambda rows: rows @ w, x.reshape(2, 2, 8)).reshape(4, 8)


WHOLE = {
    "checkpoint in cond": lambda x, w: lax.cond(
        x[0, 0] < 9, jax.checkpoint(jnp.matmul), lambda x, w: x, x, w
    ),
    "custom rule": with_rule,
}
IN_PARTS = {
    "scan": in_halves,
    "shards": jax.shard_map(jnp.matmul, mesh=AUTO, **ROWS),
    "rule in unchecked shards": jax.shard_map(with_rule, mesh=AUTO, check_vma=False, **ROWS),
}


@pytest.mark.parametrize("name", [*WHOLE, *IN_PARTS])
def test_every_figure_of_every_array(name):
    def loss(p, x):
        return jnp.sum((WHOLE | IN_PARTS)[name](x, p["w"]) * C)

    def both(p, x):
        return jax.value_and_grad(rd.quantize_matmuls(loss, RECIPE))(p, x), watch(
            loss, RECIPE, p, x
        )

    unwatched, (value, gradient, statistics) = jax.jit(both)({"w": W}, X)
    assert_close((value, gradient), unwatched)
    found, want = statistics.flat(), expected()
    if name in IN_PARTS:  # Each part has a weight gradient of its own.
        assert found.pop("w/weight_grad/amax") != want.pop("w/weight_grad/amax")
    assert found == pytest.approx(want, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("product", "recipe"),
    [(jnp.matmul, RECIPE), (jax.shard_map(jnp.matmul, mesh=EXPLICIT, **ROWS), None)],
)
def test_explicit_axes(product, recipe):
    with jax.set_mesh(EXPLICIT):
        x = jax.device_put(X, P("data"))
        found = watch(lambda p, x: jnp.sum(product(x, p["w"]) * C), recipe, {"w": W}, x)[2]
    assert found["w", "input_grad/cotangent"].amax == np.abs(C).max()
    assert found["w", "input"].amax == np.abs(X).max()


def test_inside_the_callers_shard_map_each_shard_has_its_own():
    step = rd.watch_matmuls(lambda p, x: jnp.sum((x @ p["w"]) ** 2), RECIPE)

    def shard(x, w):
        return jax.tree.map(lambda x: x[None], step({"w": w}, x)[2])

    found = jax.jit(jax.shard_map(shard, mesh=AUTO, **ROWS))(X, W)
    np.testing.assert_array_equal(found["w", "input"].amax, np.abs(X).reshape(2, -1).max(1))
    for each, x in zip(found.steps(), X.reshape(2, 2, 8), strict=True):
        assert each["w", "weight_grad/input"].amax == np.abs(x).max()
    with pytest.raises(ValueError, match="2 steps' statistics"):
        found.flat()


def in_a_while_loop(x, w):
    def step(state):
        rows = lax.dynamic_slice_in_dim(x, 2 * state[0], 2)
        return state[0] + 1, state[1] + jnp.sum(rows @ lax.stop_gradient(w))

    return lax.stop_gradient(lax.while_loop(lambda state: state[0] < 2, step, (0, 0.0))[1])


@pytest.mark.parametrize("product", [in_a_while_loop, lambda x, w: jnp.argmax(x @ w)])
def test_a_product_without_a_gradient_has_its_forward_pass(product):
    found = watch(lambda p, x: jnp.sum(p["w"]) * product(x, p["w"]), RECIPE, {"w": W}, X)[2]
    assert np.isnan(found.by_pass("amax")[0, 1:]).all()
    assert found.flat() == pytest.approx(expected(passes=1), rel=1e-4, abs=1e-6)


def test_a_float_product_has_its_ranges():
    found = watch(lambda p, x: jnp.sum(x @ p["w"] * C), None, {"w": W}, X)[2]
    arrays = {"input": X, "weight": W, "output": X @ W, "input_grad/cotangent": C}
    arrays |= {"input_grad": C @ W.T, "weight_grad": X.T @ C}
    want = {f"w/{name}/amax": np.abs(x).max() for name, x in arrays.items()}
    assert found.flat() == pytest.approx(want | {"finite": 1})
    assert found.worst("snr_db") is None


@pytest.mark.parametrize("shape", [(64, 96), (8, 1031)])
def test_tallies_hold_at_any_scale_and_pool_exactly(shape):
    @jax.jit
    def of_parts(x, q):
        return pooled(jax.vmap(tally)(x, q, jnp.abs(q) < jnp.abs(x) / 2), (0,)), tally(x[0], q[0])

    rng = np.random.default_rng(0)
    for exponent in (-100, -70, 0, 70, 110):
        scales = 2.0 ** (exponent + rng.integers(-3, 4, (2, 1, 1)))
        x = rng.standard_normal((2, *shape))
        x, q = (np.float32(each * scales) for each in (x, np.floor(x * 2).clip(-2, 2) / 2))
        whole, first = (Figures.of(np.asarray(each))._asdict() for each in of_parts(x, q))
        want = figures(x, q, np.mean(np.abs(q) < np.abs(x) / 2))
        assert whole == pytest.approx(want, rel=1e-4, abs=0)
        assert first["snr_db"] == pytest.approx(figures(x[0], q[0])["snr_db"], rel=1e-4)


LAYERS = 4
STACK = {"up": normal(3, LAYERS, 8, 8) / 4, "down": normal(4, LAYERS, 8, 8) / 4}
GAINS = np.ones((2, LAYERS), np.float32)


@jax.custom_vjp
def spoil_gradient(gain, x):
    return x


spoil_gradient.defvjp(lambda gain, x: (x, gain), lambda gain, c: (None, gain * c))


@functools.cache
def scanned_step(reverse):
    def loss(p, x, gains):
        def layer(x, sliced):
            w, forward, backward = sliced
            hidden = spoil_gradient(backward, x @ w["up"])
            return x + jnp.tanh((forward * hidden) @ w["down"]), None

        def microbatch(x):
            return jnp.sum(lax.scan(layer, x, (p, *gains), reverse=reverse)[0] ** 2)

        return lax.map(microbatch, x.reshape(2, 2, 8)).sum()

    return jax.jit(rd.watch_matmuls(loss, rd.Recipe.uniform(rd.Float(5, 2, overflow="inf"))))


def planted(direction, gain, reverse=False):
    gains = GAINS.copy()
    gains[direction, 2] = gain
    return scanned_step(reverse)(STACK, X, gains)[2]


@pytest.mark.parametrize("reverse", [False, True])
def test_the_first_array_that_is_not_finite_is_named(reverse):
    healthy = planted(0, 1, reverse)
    assert healthy.finite and healthy.first_not_finite() is None
    forward = planted(0, np.nan, reverse)
    assert forward.first_not_finite() == ("down@2", "input")
    assert "First not finite: down@2 (input)" in str(forward)
    assert forward.flat()["finite"] == 0
    # Finite in float32, and infinite once it is rounded.
    assert planted(1, 1e9, reverse).first_not_finite() == ("up@2", "input_grad/cotangent")


def test_a_backward_pass_has_the_range_of_its_gradients():
    found = planted(1, 1e-3)
    largest = max(found["up@2", name].amax for name in ("input_grad/cotangent", "input_grad"))
    assert found.by_pass("amax")[found.layers.index("up@2"), 1] == largest
    assert largest < found["up@2", "input_grad/weight"].amax


def test_a_layer_that_underflows_is_named():
    found = planted(0, 1e-7)
    assert {found.worst(figure).site[-2:] for figure in ("snr_db", "flushed", "slope")} == {"@2"}
    flushed = found["down", "input"].flushed
    assert flushed.shape == (LAYERS,) and list(flushed > 0.5) == [False, False, True, False]
    assert found["down@2", "input"].snr_db == found.flat()["down@2/input/snr_db"] == 0


def test_an_nnx_model_gets_nnx_gradients_and_its_updates():
    def loss(model, x):
        y = model(x)
        return jnp.mean(y**3), y

    def build():
        return nnx.Sequential(
            nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.BatchNorm(8, rngs=nnx.Rngs(0))
        )

    watched, plain = build(), build()
    *got, found = nnx.jit(rd.watch_matmuls(loss, RECIPE, has_aux=True))(watched, X)
    want = nnx.jit(nnx.value_and_grad(rd.quantize_matmuls(loss, RECIPE), has_aux=True))(plain, X)
    assert_close((tuple(got), nnx.state(watched)), (want, nnx.state(plain)))
    assert found.sites == ["layers/0/kernel"]


def test_state_and_phases():
    def loss(p, x):
        return jnp.sum(x @ p["w"] * C)

    phases, params = rd.Phases({0: None, 1: "fp8-delayed"}), {"w": W}
    state = rd.init_quantizers(loss, phases)(params, X)
    step = jax.jit(rd.watch_matmuls(loss, phases))
    saturated = []
    for x in X, X, 4 * X:
        _, (_, seen), found = step(params, x, quantizer_state=state)
        state = state.update(seen)
        saturated.append(float(found["w", "input"].saturated))
    # The third step has the second's scale.
    np.testing.assert_equal(saturated, [np.nan, 0, np.mean(4 * abs(X) > abs(X).max())])


def test_mistakes_are_named():
    found = planted(0, 1)
    with pytest.raises(KeyError, match="Did you mean 'down'"):
        found["dwon", "input"]
    with pytest.raises(KeyError, match="no array 'x'"):
        found["down", "x"]
    with pytest.raises(ValueError, match="Did you mean 'snr_db'"):
        found.worst("snr")
    with pytest.raises(TypeError, match="on the host"):
        jax.jit(lambda found: found.flat())(found)
    with pytest.raises(TypeError, match="must return a scalar loss"):
        watch(lambda p, x: x @ p["w"], RECIPE, {"w": W}, X)
    with pytest.raises(ValueError, match="no matmul"):
        watch(lambda p, x: jnp.sum(p["w"]), None, {"w": W}, X)


def test_the_plot_has_layers_against_steps(tmp_path):
    history = {10: planted(0, 1), 20: planted(0, 1e-7), 30: planted(1, 1e9)}
    figure = rd.plot_statistics(history, tmp_path / "layers.png", figures=["flushed"])
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")
    forward, input_grad = figure.axes[:2]
    layers = [label.get_text() for label in forward.get_yticklabels()]
    assert layers == [f"{site}@{layer}" for site in ("up", "down") for layer in range(LAYERS)]
    flushed, faults = (mesh.get_array() for mesh in forward.collections)
    assert np.argwhere(flushed > 0.5).tolist() == [[layers.index("down@2"), 1]]
    assert not faults.count()
    red = np.argwhere(input_grad.collections[1].get_array()).tolist()
    assert [layers.index("up@2"), 2] in red and [layers.index("up@3"), 2] not in red
    with pytest.raises(TypeError, match="not its flat dict"):
        rd.plot_statistics([history[10].flat()])


def test_a_result_that_overflows_its_own_dtype_is_named():
    def loss(p, x):
        return 3e4 * jnp.sum((x @ p["w"]).astype("float32"))

    _, gradient, found = watch(loss, "bfloat16", {"w": np.float16(W / 99)}, np.ones((4, 8), "f2"))
    assert np.isinf(gradient["w"]).all()
    assert found.first_not_finite() == ("w", "weight_grad")


def test_a_float16_operand_reaches_a_unit_as_float16():
    recipe, ones = rd.Recipe(rd.Pass(None, "float16", accumulator="v100")), np.ones((2, 2), "f2")
    found = watch(lambda p, x: jnp.sum(x @ p["w"]), recipe, {"w": ones}, ones)[2]
    assert found["w", "output"].amax == 2
