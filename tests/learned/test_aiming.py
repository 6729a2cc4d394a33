"""What each kind of layer is aimed at, against the toy decoder's activations in NumPy."""

import jax
import numpy as np
import pytest

from roundel.learned.aiming import Aim, residual_layer
from roundel.llm.planned import Planned
from roundel.llm.settings import Settings
from tests.learned.toys import KEY
from tests.llm import toy_model as toy


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])


def block_of(apply):
    own = Planned.of(toy.build(apply, 1), toy.LENGTH, "int3-g8", Settings(precision="float32"))
    params, batch = own.model.loaded("layers.0")[0], own.embedded(toy.windows(4)).samples(())
    return own.model.fits["layers.0"], jax.device_get(params), batch


def sandwiched(params, x):
    x = x + toy.norm(toy.mixing(params, x))
    return x + toy.mlp(params, x)


def halved(params, x):
    x = x / 2 + toy.mixing(params, x)
    return x + toy.mlp(params, x)


def normalised_after(params, x):
    x = toy.norm(x + toy.mixing(params, x))
    return toy.norm(x + toy.mlp(params, x))


@pytest.mark.parametrize(
    ("apply", "name"),
    [(toy.sequential, "o"), (normalised_after, "o"), (sandwiched, None), (halved, None)],
)
def test_only_a_layer_that_is_added_to_the_blocks_input_is_residual(apply, name):
    fit, params, batch = block_of(apply)
    assert [layer.name for layer in fit.layers] == ["v", "o", "gate", "up", "down"]
    assert residual_layer(fit.block, fit.layers[:-1], params, batch) == name


def activations(params, x):
    """By layer: what it reads, and the state that it is to get right."""

    def norm(x):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6)

    means = np.cumsum(norm(x) @ params["v"].T, 1) / np.arange(1, toy.LENGTH + 1)[:, None]
    middle = x + means @ params["o"].T
    gate, up = (norm(middle) @ params[name].T for name in ("gate", "up"))
    hidden = gate / (1 + np.exp(-gate)) * up
    output = middle + hidden @ params["down"].T
    return {"o": (means, middle), "up": (norm(middle), up), "down": (hidden, output)}


@pytest.mark.parametrize(
    ("name", "kind"), [("up", "inner"), ("o", "residual"), ("down", "closing")]
)
def test_the_sums_are_those_of_least_squares_toward_the_float_model(name, kind):
    fit, params, batch = block_of(toy.sequential)
    random, exact = np.random.default_rng(0), batch.inputs.copy()
    exact[:, 0] *= 30  # As an attention sink's state is.
    inputs = exact + np.float32(0.1) * random.standard_normal(exact.shape, np.float32)
    so_far = params | {"v": np.round(params["v"], 1)}
    mask, by_place = random.random(exact.shape[:2]) < 0.8, np.float32([5] + [1] * 7)
    layer = next(layer for layer in fit.layers if layer.name == name)
    targets = toy.sequential(params, exact) if kind == "closing" else exact
    batch = batch._replace(inputs=inputs, targets=targets, mask=mask)
    aim = Aim(fit.block, layer, kind, "float32", True)
    sums = aim.of_batch(params, so_far, batch, by_place, KEY)[name]

    (x, got), (_, wanted) = activations(so_far, inputs)[name], activations(params, exact)[name]
    weights = mask * by_place
    if kind != "inner":
        inverses = 1 / np.square(exact if kind == "residual" else wanted).mean(-1)
        inverses[:, 0] = inverses[:, 1:].mean(1, where=mask[:, 1:])
        weights = weights * inverses
    misses = sums.get("misses", 0) + (sums["drift"] @ params[name].T if "drift" in sums else 0)
    for ours, right in (sums["hessian"], x), (misses, wanted - got):
        expected = np.einsum("st,sti,stj->ij", weights, x, right)
        np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())
