"""Relaxations, losses and schedules against Brevitas's recorded outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import roundel as rd
from roundel.learned.losses import SquaredError, TokenError, total_loss
from roundel.learned.weights import Weight
from tests.golden import array, cases


def relaxation_of(settings):
    name = settings["parametrisation"]
    own = {"identity": (), "sigmoid": ("temperature",), "hard_sigmoid": ("zeta", "gamma")}[name]
    return rd.RoundingConfig(relaxation={"name": name, **{k: settings[k] for k in own}}).relaxed()


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", cases("learned-round", "round/"))
def test_relaxations(case):
    relaxation, expected = relaxation_of(case["settings"]), case["expected"]

    @jax.jit
    def results(x, v):
        slopes = jax.grad(lambda x, v: relaxation.soft(x, v).sum(), (0, 1))(x, v)
        return relaxation.soft(x, v), relaxation.hard(x, v), *slopes

    actual = results(array(case["inputs"]["x"]), array(case["inputs"]["v"]))
    for value, name in zip(actual, ("soft", "hard", "dsoft_dx", "dsoft_dv"), strict=True):
        close(value, expected[name])


@pytest.mark.parametrize("case", cases("learned-round", "layer_init/"))
def test_a_layer_at_its_start(case):
    relaxation, expected = relaxation_of(case["settings"]), case["expected"]
    values = array(case["inputs"]["weight"])
    weight = Weight("w", values.shape, jnp.float32, rd.FixedPoint(4, 2), -1, None)

    @jax.jit
    def results(values):
        start = weight.plain_start(values)
        v = weight.initial("offsets", start, relaxation)

        def soft(v):
            return weight.soft(start, lambda x: relaxation.soft(x, v), masked=False)

        hard = rd.decode(weight.encode(start, lambda x: relaxation.hard(x, v)))
        return v, soft(v), hard, jax.grad(lambda v: soft(v).sum())(v)

    v, soft, hard, slope = results(values)
    ties = [] if "identity" in case["name"] else case["settings"]["tie_indices"]
    close(np.delete(hard, ties), np.delete(expected["hard_weight"], ties))
    if "known_bug" in case:  # Brevitas's sigmoid does not start from the float weights; ours does.
        np.testing.assert_allclose(soft, np.clip(values, -2, 1.75), atol=1e-4)
    else:
        close(v, expected["v_init"])
        close(soft, expected["soft_weight"])
        close(slope, expected["grad_v_of_sum_soft_weight"])


@pytest.mark.parametrize("case", cases("learned-round", "loss/mse"))
def test_squared_error(case):
    pair = array(case["inputs"]["pred"]), array(case["inputs"]["target"])
    close(SquaredError()(*pair), case["expected"]["mean_all"])
    close(SquaredError(axis=1)(*pair), case["expected"]["sum_axis1_then_mean"])


@pytest.mark.parametrize("case", cases("learned-round", "loss/regularised"))
def test_the_annealed_regulariser(case):
    settings, inputs = case["settings"], {k: array(v) for k, v in case["inputs"].items()}
    options = {name: settings[name] for name in ("weight", "warmup", "decay_start")}
    options |= dict(zip(("beta_start", "beta_end"), settings["b_range"], strict=True))
    config = rd.RoundingConfig(
        relaxation="hard_sigmoid", loss={"name": "regularised_mse", **options}
    )

    @jax.jit
    @jax.value_and_grad
    def loss(v, step):
        # Two layers, to show that they add up.
        fractions = jnp.split(config.relaxed().fraction(v), 2)
        context = {"fractions": fractions, "step": step, "steps": settings["max_count"]}
        return total_loss(config.losses(), inputs["pred"], inputs["target"], None, **context)

    for row in case["expected"]:
        total, gradient = loss(inputs["v"], row["t"])
        close(total, row["total"])
        close(gradient, row["grad_v"])


@pytest.mark.parametrize("case", cases("learned-round", "linear_lr/"))
def test_the_linear_schedule(case):
    options = dict(case["settings"])
    tuning = rd.Tuning("sgd", options.pop("lr"), {"name": "LinearLR", **options})
    optimizers = [tuning.at_step(step, 999) for step in case["inputs"]["steps"]]
    close([tx.update(-1.0, tx.init(0.0))[0] for tx in optimizers], case["expected"]["lr"])


def test_token_error_weighs_tokens_alike_and_leaves_out_padding():
    target = np.array([[[3.0, 4.0], [300.0, 400.0], [np.nan, 1.0]]], np.float32)
    loss = total_loss([TokenError()], target * 1.1, target, np.array([[1, 1, 0]]))
    close(loss, 0.01)
    assert np.isfinite(TokenError()(jnp.ones((2, 2)), jnp.zeros((2, 2))))
