import jax
import numpy as np
import optax
import pytest

import roundel as rd
from benchmarks.fixed_point_digits import trainer
from tests import golden
from tests.optim.trajectories import arrays, assert_close, assert_same, normal, run

CASES = golden.cases("optimizers", "fxp_sgd") + golden.cases("optimizers", "fxp_early_quantized")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.optimized
def test_vectors(case):
    settings, expected = dict(case["settings"]), arrays(case["expected"])
    rate, format = settings.pop("lr"), rd.FixedPoint(*settings.pop("param_format"))
    mode, buffer = settings.pop("param_mode", "early"), settings.pop("momentum_format", None)
    if mode == "master":
        tx = rd.sgd(rate, **settings)
    elif mode == "early":
        settings["round_momentum_first"] = True
    else:
        settings["momentum_format"] = rd.FixedPoint(*buffer) if buffer else "float32"
    if mode != "master":
        tx = rd.fixed_point_sgd(rate, format, rounding=rd.nearest, **settings)

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        w = carry[0] + updates
        return (w, state), (w, optax.tree.get(rd.dequantize_state(state), "trace"))

    w, grads = arrays(case["inputs"]).values()
    _, (weights, momenta) = jax.lax.scan(step, (w, tx.init(w)), grads)
    assert_same(weights, expected["w" if mode == "early" else "w_stored"])
    assert_same(rd.quantize(weights, format), expected["w" if mode == "early" else "w_used"])
    assert_close(momenta, expected["momentum"])


def test_stochastic_steps_are_on_the_grid_and_right_on_average():
    w, grads = np.zeros(4096, np.float32), np.tile(normal(10, 1), 4096)
    tx = rd.fixed_point_sgd(0.01, "fixed8.3", 0.5, nesterov=True, round_momentum_first=True)
    path, _ = run(tx, w, grads)
    assert not np.any(path % 0.125)
    assert_close(path.mean(1), run(optax.sgd(0.01, 0.5, True), w, grads)[0][:, 0], atol=0.005)


def test_momentum_options_need_a_momentum():
    with pytest.raises(ValueError, match="need a momentum"):
        rd.fixed_point_sgd(0.1, "fixed8.4", momentum_format="fixed8.2")


def test_on_digits_nearest_rounding_stalls_where_stochastic_rounding_learns():
    assert trainer(rd.nearest, rd.nearest, 60)(0.03, 0) < 0.3
    assert trainer(rd.stochastic, rd.stochastic, 60)(0.03, 0) > 0.8
