"""Quantizers with state, and phases, against the formulas in NumPy."""

import flax.serialization
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import roundel as rd


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def weighted(params, x, cotangent):
    return (x @ params["w"] * cotangent).sum()


def stepper(fn, recipe):
    quantized = rd.quantize_matmuls(fn, recipe)

    def loss(params, state, *args):
        return quantized(params, *args, quantizer_state=state)

    return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))


class DelayedInNumPy:
    def __init__(self, dtype, length, margin):
        self.dtype, self.history, self.margin = dtype, [0.0] * length, margin
        self.largest, self.multiplier = np.float32(ml_dtypes.finfo(dtype).max), np.float32(1)

    def __call__(self, x):
        codes = np.clip(x * self.multiplier, -self.largest, self.largest).astype(self.dtype)
        value = codes.astype(float) / self.multiplier
        self.history = [np.abs(x).max(), *self.history[:-1]]
        if 0 < max(self.history) < np.inf:
            self.multiplier = self.largest / np.float32(2**self.margin * max(self.history))
        return value


def test_delayed_scaling_follows_transformer_engine():
    recipe, params = rd.Recipe.fp8_delayed(history=2, margin=1), {"w": normal(0, 8, 3)}
    types = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
    oracles = [DelayedInNumPy(dtype, 2, 1) for dtype in types]
    state = rd.init_quantizers(weighted, recipe)(params, normal(0, 4, 8), normal(0, 4, 3))
    step = stepper(weighted, recipe)
    # A jump that clips, zeros that must leave the scale alone, and an old maximum that expires.
    for seed, size in enumerate([1, 30, 0, 0, 1e-3, 1e-3, 1e-3]):
        x, g = size * normal(seed, 4, 8), np.float32(1e-5 * size) * normal(seed + 9, 4, 3)
        loss, (grads, seen, dx) = step(params, state, x, g)
        qx, qw, qg = (f(a) for f, a in zip(oracles, (x, params["w"], g), strict=True))
        np.testing.assert_allclose(loss, (qx @ qw * g).sum(), 1e-4)
        np.testing.assert_allclose(grads["w"], qx.T @ qg, 1e-5, 1e-11 * size**2)
        np.testing.assert_allclose(dx, qg @ qw.T, 1e-5, 1e-11 * size)
        # As a loss scale or a mean over microbatches would.
        state = state.update(jax.tree.map(lambda x: x / 8, seen))
    assert state.step == 7


def lsq_in_numpy(w, step, bits):
    """ParetoQ's value, its derivative by the weight, and that by the step."""
    u, n = w / step, 2 ** (bits - 1)
    if bits == 2:
        q, inside = (np.round(2 * np.clip(u, -0.99, 0.99) - 0.5) + 0.5) / 2, np.abs(u) <= 0.99
    else:
        q, inside = np.clip(np.round(u), -n, n - 1), (-n <= u) & (u <= n - 1)
    return step * q, inside, (q - u * inside) / np.sqrt(w.size * (n - 1))


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_learned_steps_follow_paretoq(bits):
    w, x, g = normal(0, 16, 3), normal(1, 4, 16), normal(2, 4, 3)
    state = rd.init_quantizers(weighted, f"lsq{bits}")({"w": w}, x, g)
    step, alpha = stepper(weighted, f"lsq{bits}"), np.abs(w).max(0) / (2 ** (bits - 1) - 1)
    for _ in range(3):
        _, (grads, seen, dx) = step({"w": w}, state, x, g)
        value, inside, slope = lsq_in_numpy(w, alpha, bits)
        (learned,) = jax.tree.leaves(seen.learned)
        np.testing.assert_allclose(dx, g @ value.T, 1e-5, 1e-6)
        np.testing.assert_allclose(grads["w"], x.T @ g * inside, 1e-5, 1e-6)
        np.testing.assert_allclose(learned[0], (x.T @ g * slope).sum(0), 1e-4, 1e-6)
        change = -0.3 * alpha
        state = state.update(seen, jax.tree.map(lambda _, d=change: d[None], seen.learned))
        alpha = alpha + change
    assert not inside.all()


def test_a_learned_step_stays_positive():
    w, x, g = normal(0, 16, 3), normal(1, 4, 16), normal(2, 4, 3)
    state = rd.init_quantizers(weighted, "lsq4")({"w": w}, x, g)
    seen = stepper(weighted, "lsq4")({"w": w}, state, x, g)[1][1]
    state = state.update(seen, jax.tree.map(lambda x: x * 0 - 100, seen.learned))
    np.testing.assert_array_equal(jax.tree.leaves(state.learned)[0], np.float32(1e-5))
    with pytest.raises(ValueError, match="has learned steps"):
        state.update(seen)


MIXED = rd.Recipe(
    rd.Pass(rd.Delayed("fp8_e4m3", history=3), rd.LearnedStep(3)),
    rd.Pass(rd.Delayed("fp8_e5m2", history=3), "reuse"),
)


def scanned(params, x):
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
    return jax.lax.scan(layer, x, params["w"])[0].sum()


def unrolled(params, x):
    for w in params["w"]:
        x = jnp.tanh(x @ w)
    return x.sum()


def train(fn, params, x, steps=2):
    state, step = rd.init_quantizers(fn, MIXED)(params, x), stepper(fn, MIXED)
    for _ in range(steps):
        loss, (grads, seen, _) = step(params, state, x)
        state = state.update(seen, optax.tree.scale(-1e-3, seen.learned))
    return loss, grads, state


@pytest.fixture(scope="module")
def trained():
    w = normal(0, 2, 8, 8) * np.float32([1, 1e-2])[:, None, None]
    return w, train(scanned, {"w": w}, normal(1, 4, 8))


def test_each_layer_of_a_scan_has_its_own_state(trained):
    w, (loss, grads, state) = trained
    want_loss, want_grads, want = train(unrolled, {"w": list(w)}, normal(1, 4, 8))
    np.testing.assert_allclose(loss, want_loss, 1e-6)
    np.testing.assert_allclose(grads["w"], want_grads["w"], 1e-5)
    stacked = jax.tree.map(lambda *layers: np.stack(layers), *want.sites.values())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), state.sites["w"], stacked)


def test_the_steps_of_a_scan_over_microbatches_share_one_state(trained):
    def in_pieces(params, x):
        return jax.lax.map(lambda piece: scanned(params, piece), x.reshape(2, 2, 8)).sum()

    w, (_, _, want) = trained
    state = train(in_pieces, {"w": w}, normal(1, 4, 8))[2]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), state, want)


def test_the_state_is_checkpointed_whole(trained, tmp_path):
    w, (_, _, state) = trained
    fresh = rd.init_quantizers(scanned, MIXED)({"w": w}, normal(1, 4, 8))
    state, fresh = (s._replace(sites={"block/w#2": s.sites["w"]}) for s in (state, fresh))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "state", fresh)
    by_flax = flax.serialization.from_bytes(fresh, flax.serialization.to_bytes(state))
    for restored in by_orbax, by_flax:
        jax.tree.map(np.testing.assert_array_equal, restored, state)


@pytest.mark.parametrize("manual", [None, "checked", "unchecked"])
def test_the_amax_is_that_of_all_devices(manual):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))

    def layer(params, x):
        if not manual:
            return (x @ params["w"]).sum()
        specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
        product = jax.shard_map(jnp.dot, **specs, check_vma=manual == "checked")
        return product(x, params["w"]).sum()

    params, x = {"w": normal(0, 8, 3)}, normal(1, 4, 8) * np.float32([[1], [1], [50], [50]])
    with jax.set_mesh(mesh):
        spread = jax.device_put(x, jax.P("data"))
        state = rd.init_quantizers(layer, "fp8-delayed")(params, spread)
        state = state.update(stepper(layer, "fp8-delayed")(params, state, spread)[1][1])
    assert state.sites["w"]["input:amax1024"].scale == np.abs(x).max()


def test_shard_map_around_the_step_gives_the_state_of_one_device():
    params, x = {"w": normal(0, 8, 3)}, normal(1, 4, 8) * np.float32([[1], [1], [50], [50]])
    args = params, rd.init_quantizers(weighted, MIXED)(params, x, x[:, :3]), x, x[:, :3]
    step = stepper(weighted, MIXED)

    def advanced(params, state, *batch):
        seen = step(params, state, *batch)[1][1]
        return state.update(seen, optax.tree.scale(-1e-4, seen.learned))

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = jax.P(), jax.P(), jax.P("data"), jax.P("data")
    got = jax.jit(jax.shard_map(advanced, mesh=mesh, in_specs=specs, out_specs=jax.P()))(*args)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), got, jax.jit(advanced)(*args))


def test_steps_that_a_later_phase_learns_start_from_the_weights_of_that_time():
    phases, w = rd.Phases({0: None, 1: "lsq4"}), normal(0, 8, 3)
    batch = normal(1, 4, 8), normal(2, 4, 3)
    state, step = rd.init_quantizers(weighted, phases)({"w": w}, *batch), stepper(weighted, phases)
    for size in 1, 3:
        seen = step({"w": size * w}, state, *batch)[1][1]
        state = state.update(seen, optax.tree.zeros_like(seen.learned))
    np.testing.assert_allclose(state.learned["w"]["weight:lsq4"][0], 3 * abs(w).max(0) / 7, 1e-6)


def test_phases_change_the_recipe_at_their_steps_in_one_program():
    phases, traces = rd.Phases({0: "fixed8.0", 2: None, 0.75: [("w", "fixed8.1")]}), []

    def layer(params, x):
        traces.append(x)
        return (x @ params["w"]).sum()

    params, x = {"w": np.float32([[1.4]])}, np.float32([[1.0]])
    state, step = (
        rd.init_quantizers(layer, phases, total_steps=4)(params, x),
        stepper(layer, phases),
    )
    seen = []
    for _ in range(5):
        loss, (_, gradient, dx) = step(params, state, x)
        state = state.update(gradient)
        seen.append((float(loss), float(dx[0, 0])))
    np.testing.assert_allclose(seen, np.c_[[1, 1, 1.4, 1.5, 1.5], [1, 1, 1.4, 1.5, 1.5]], 1e-6)
    assert len(traces) == 2


def test_nnx_takes_the_state_by_position():
    model, x = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), normal(0, 2, 4)

    def loss(model, x):
        return model(x).sum()

    state = rd.init_quantizers(loss, "fp8-delayed")(model, x)
    quantized = rd.quantize_matmuls(loss, "fp8-delayed")
    _, seen = nnx.jit(nnx.grad(quantized, argnums=(0, 3)))(model, x, None, state)
    assert state.update(seen).sites["kernel"]["input:amax1024"].scale == np.abs(x).max()


def test_a_missing_or_foreign_state_is_refused():
    args = {"w": normal(0, 8, 3)}, normal(0, 4, 8), normal(0, 4, 3)
    other = rd.init_quantizers(weighted, "lsq4")(*args)
    for recipe, state, message in [
        ("fp8-delayed", None, "Delayed has state"),
        ("fp8-delayed", other, "does not fit the product at w"),
        (rd.Phases({0: "fp8", 5: None}), None, "Pass quantizer_state"),
        (rd.Phases({0: "lsq4", 5: None}), other, "for the same recipe"),
    ]:
        with pytest.raises(ValueError, match=message):
            rd.quantize_matmuls(weighted, recipe)(*args, quantizer_state=state)
    with pytest.raises(TypeError, match="not by the weights"):
        other.update(args[0])


def test_activations_have_no_channels_to_learn_steps_for():
    with pytest.raises(ValueError, match="neither operand is a weight"):
        rd.init_quantizers(lambda w, x: x @ w @ x.T, MIXED)(normal(0, 4, 4), normal(1, 3, 4))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rd.Phases({5: "fp8", 9: None}), "begins at step 0"),
        (lambda: rd.Phases({0: "fp8", 9: None, 3: "int8"}), "after the one before"),
        (lambda: rd.Phases({0: "fp8", 1.5: None}), "below 1.0"),
        (lambda: rd.Phases({0: "fp8", 9: None, 0.5: "int8"}).first_steps(10), "after the one"),
        (lambda: rd.Phases.boosted(last=0), "above 0"),
        (lambda: rd.init_quantizers(weighted, "hbfp4-boosted"), "total_steps"),
        (lambda: rd.quantize_matmuls(weighted, [("*", "hbfp4-boosted")]), "no single recipe"),
        (lambda: rd.Delayed("mxfp8"), "bare element"),
        (lambda: rd.Delayed("fp8_e4m3")(jnp.ones(3)), "has state"),
        (lambda: rd.LearnedStep(4)(jnp.ones(3)), "has state"),
        (lambda: rd.Recipe(rd.Pass(rd.LearnedStep(4), None)), "per_channel=False"),
        (lambda: rd.Recipe(rd.Pass(None, "int8"), rd.Pass(None, rd.LearnedStep(4))), "Only the"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
