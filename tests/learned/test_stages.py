"""Each stage's arithmetic, against a slow and plain way to the same answer."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import roundel as rd
from roundel.learned import distillation, probe, solver
from roundel.learned.aiming import Aim
from roundel.learned.distillation import Distillation, Ending, QuantizedBlock
from roundel.learned.layers import Layer
from roundel.learned.taps import gram
from roundel.learned.weights import Weight
from roundel.llm import memory
from roundel.llm.planned import Planned
from roundel.llm.settings import Settings
from tests.jaxprs import float32_precisions, sequential_steps
from tests.learned.toys import KEY
from tests.llm import toy_model as toy


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])


def planned(model, format="int3-g8"):
    return Planned.of(model, toy.LENGTH, format, Settings(precision="float32"))


def solved(weight, w, *statistics, **more):
    return solver.solve(Layer(weight, (0,)), w, solver.Problem(*statistics, **more)).stored


def correlated(random, size):
    x = random.normal(size=(4 * size, size)) + random.normal(size=(4 * size, 1))
    return (x.T @ x).astype(np.float32)


def damped(hessian, share):
    diagonal = np.diagonal(hessian)
    return hessian + np.diag(share * (diagonal + np.median(diagonal)) / 2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("inputs", "outputs"), [(6, 5), (6, 35), (129, 2)])
def test_each_value_is_rounded_from_its_best_place_given_those_before(seed, inputs, outputs):
    random = np.random.default_rng(seed)
    w = random.normal(size=(inputs, outputs)).astype(np.float32)
    h, g = correlated(random, inputs), correlated(random, outputs)
    weight = Weight("w", w.shape, w.dtype, rd.FixedPoint(8, 1), -1, (0,))
    stored = solved(weight, w, h, g, 0.1)

    sizes = np.sqrt(np.square(w).mean(0))
    g = g * np.outer(sizes, sizes)
    columns, rows = (np.argsort(-np.diagonal(x)) for x in (g, h))
    g = damped(g, 0.1) / np.outer(sizes, sizes)
    cost = np.kron(damped(h, 0.12), g).astype(np.float64)
    flat, free, run = w.ravel().astype(np.float64), np.ones(w.size, bool), -(-outputs // 16)
    expected = flat.copy()
    for first in range(0, outputs, run):
        for row in rows:
            pull = cost[free][:, ~free] @ (expected - flat)[~free]
            expected[free] = flat[free] - np.linalg.solve(cost[free][:, free], pull)
            now = row * outputs + columns[first : first + run]
            expected[now], free[now] = np.round(2 * expected[now]) / 2, False
    np.testing.assert_array_equal(rd.decode(stored), expected.reshape(w.shape))


@pytest.mark.parametrize("shape", [(576, 192), (14336, 4096)])
def test_the_solver_takes_little_more_than_a_step_for_each_input(shape):
    weight = Weight("w", shape, np.dtype("float32"), rd.Int(3, 64), 0, (0,))
    inputs, outputs = shape
    w, h, g = (jax.ShapeDtypeStruct(s, "float32") for s in (shape, [inputs] * 2, [outputs] * 2))
    solve = jax.make_jaxpr(lambda w, h, g: solved(weight, w, h, g))
    # The search for scales takes the same steps at any size.
    search = jax.make_jaxpr(lambda w: solver.solve(Layer(weight), w, solver.Problem(), "search"))
    steps = sequential_steps(solve(w, h, g).jaxpr) - sequential_steps(search(w).jaxpr)
    assert inputs <= steps <= 1.35 * inputs


@pytest.mark.parametrize("given", ["misses", "drift"])
def test_a_layer_undoes_most_of_a_linear_error_in_its_inputs(given):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(200, 6)), random.normal(size=(6, 5))
    seen = x @ (np.eye(6) + 0.1 * random.normal(size=(6, 6)))
    weight = Weight("w", w.shape, np.dtype("float32"), rd.FixedPoint(16, 12), -1, (0,))
    drift = seen.T @ (x - seen)
    stored = solved(weight, w, seen.T @ seen, **{given: drift if given == "drift" else drift @ w})
    before, after = (np.square(seen @ each - x @ w).sum() for each in (w, rd.decode(stored)))
    assert after < 0.35 * before


@pytest.mark.parametrize("width", [7, 1025, 1536])
def test_gram_matrices_are_whole_at_any_width(width):
    x = np.random.default_rng(0).normal(size=(6, width)).astype(np.float32)
    ours = jax.jit(gram, static_argnums=1)(x, "float32")
    np.testing.assert_allclose(ours, x.T @ x, atol=1e-5)


def parallel(params, x):
    return x + toy.mixing(params, x) + toy.mlp(params, x)


def normalised_last(params, x):
    return toy.norm(toy.sequential(params, x))


def probed(model, tokens):
    own = planned(model)
    ((_, sums),) = probe.probe(own.model, own.embedded(tokens), KEY, {}, lambda share: None)
    return probe.Sensitivity.of(sums)


@pytest.mark.parametrize(
    ("apply", "closing"),
    [(toy.sequential, ("down",)), (parallel, ("down", "o")), (normalised_last, ())],
)
def test_closing_layers_are_found(apply, closing):
    assert probed(toy.build(apply, depth=1), toy.windows(4)).closing == closing


def test_no_pass_through_a_block_leaves_its_precision_to_the_device():
    own = planned(toy.build(depth=1))
    fit, (objective, head, _) = own.model.fits["layers.0"], own.model.loaded_head()
    x = own.embedded(toy.windows(1)).x
    batch = own.embedded(toy.windows(1)).samples((), x)
    measure = jax.tree_util.Partial(probe.FisherSums("float32", 100))

    def passes(params, head):
        return (
            probe._through(objective, (), "float32", measure, head, batch, KEY),
            probe._through(fit.block, fit.layers, "float32", measure, params, batch, None),
            *(
                Aim(fit.block, layer, kind, "float32", True).of_batch(params, params, batch, 1, KEY)
                for layer, kind in [(fit.layers[0], "inner"), (fit.layers[-1], "closing")]
            ),
            distillation._cost(objective, "float32", head, head, batch),
        )

    traced = jax.make_jaxpr(passes)(own.model.loaded("layers.0")[0], head)
    assert float32_precisions(traced.jaxpr) == {(jax.lax.Precision.HIGHEST,) * 2}


def test_the_probe_estimates_the_divergences_curvature():
    model, tokens = toy.build(depth=1), toy.windows(400)
    hidden = jax.jit(toy.sequential)(model.blocks["layers.0"].params, model.embed(tokens))

    def curvature(state):
        def log_probabilities(x):
            return jax.nn.log_softmax(toy.head(model.head().params, x))

        return jax.hessian(lambda x: -jnp.exp(log_probabilities(state)) @ log_probabilities(x))(
            state
        )

    exact = jax.jit(jax.vmap(curvature))(hidden.reshape(-1, toy.WIDTH)).sum(0)
    ours = probed(model, tokens).fisher["down"]

    def distance(x):
        return np.linalg.norm(x / np.trace(x) - exact / np.trace(exact))

    assert distance(ours) < 0.25 * distance(np.diag(np.diagonal(exact)))


def test_tuning_sees_the_scales_within_a_block():
    stored = rd.encode(np.random.default_rng(0).standard_cauchy((4, 64)).astype("float32"), "hif4")
    codes, logs = distillation._unpacked(stored), distillation._zero_logs(stored)
    seen = jax.jit(distillation._in_float)({"w": stored}, {"w": codes}, {"w": logs})
    np.testing.assert_array_equal(seen["w"], rd.decode(stored))


def test_a_whole_model_step_moves_each_scale_against_the_true_gradient():
    format, model, tokens = "int3-g8-asym-f32", toy.build(), toy.windows(4)
    weights = {
        name: {leaf: rd.encode(w, format) for leaf, w in block.params.items()}
        for name, block in model.blocks.items()
    }
    own, hidden = planned(model, format), model.embed(tokens)
    for block in model.blocks.values():
        hidden = jax.jit(toy.sequential)(block.params, hidden)
    blocks = [QuantizedBlock.of(own.model.fits[name], weights[name], ()) for name in weights]
    objective, params, _ = own.model.loaded_head()
    head, inputs = Ending(objective, params, params, ()), own.embedded(tokens).take
    work = Distillation(blocks, head, inputs, np.asarray(hidden), KEY)

    def loss(factors):
        changed = {
            name: rd.decode(w) * jnp.repeat(factors[name], 8, axis=1) for name, w in flat.items()
        }
        return toy.divergence(model, changed, tokens)

    flat = {f"{name}/{leaf}": w for name in weights for leaf, w in weights[name].items()}
    ones = {name: np.ones(w.scale.shape, np.float32) for name, w in flat.items()}
    expected, gradients = jax.jit(jax.value_and_grad(loss))(ones)
    state, batch = work.first_state(), np.arange(4)
    assert work.loss(state, batch) == pytest.approx(float(expected), rel=1e-4)

    state = work.step(state, batch, 1.0)
    for name, (logs, _), after in zip(weights, state, work.weights(state), strict=True):
        for leaf, before in weights[name].items():
            np.testing.assert_array_equal(
                np.sign(logs[leaf][0]), -np.sign(gradients[f"{name}/{leaf}"])
            )
            unscaled = dataclasses.replace(after[leaf], scale=before.scale)
            np.testing.assert_array_equal(rd.decode(unscaled), rd.decode(before))


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_jobs_memory_limit_is_respected(tmp_path, monkeypatch, membership, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(f"2:cpu:/\n{membership}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.usable_bytes() == 800
