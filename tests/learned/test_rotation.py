import jax
import numpy as np
import pytest

import roundel as rd
from tests.learned.toys import KEY, PARAMS, PLAIN, layer, normal

W4A4 = rd.Recipe.uniform(rd.Int(4, "channel", full_range=False))
# Two channels are twenty times the size of the others.
INPUTS, HELD_OUT = normal(0, 2, 32, 8, 32) * np.float32([20, 20, *[1] * 30])


def rotate(apply=layer, params=PARAMS, **options):
    return rd.learn_rotation(apply, params, INPUTS, apply(params, INPUTS), W4A4, key=KEY, **options)


def error(params, rotations):
    deployed = jax.jit(rd.quantize_matmuls(rd.rotate_inputs(layer, rotations), W4A4))
    return np.mean(np.square(deployed(params, HELD_OUT) - layer(PARAMS, HELD_OUT)))


def test_a_learned_rotation_beats_hadamards_which_beats_none():
    params, rotations = rotate()
    np.testing.assert_allclose(rotations["w"].T @ rotations["w"], np.eye(32), atol=1e-5)
    exact = rd.rotate_inputs(layer, rotations)(params, HELD_OUT)
    np.testing.assert_allclose(exact, layer(PARAMS, HELD_OUT), atol=1e-4)
    learned, hadamard = error(params, rotations), error(*rotate(steps=0))
    assert learned < 0.8 * hadamard < 0.8 * error(PARAMS, {})

    apply, format = rd.rotate_inputs(layer, rotations), W4A4.forward.right.format
    options = {"key": KEY, "config": PLAIN, "recipe": W4A4}
    rounded, _ = rd.learn_rounding(apply, params, INPUTS, layer(PARAMS, INPUTS), format, **options)
    assert error(rounded, rotations) < learned


def test_a_weight_that_has_another_use_is_refused():
    with pytest.raises(ValueError, match="changes the float output"):
        rotate(lambda params, x: layer(params, x) + 20 * params["w"][0], steps=0)


def test_a_block_with_nothing_to_rotate_is_refused():
    with pytest.raises(ValueError, match="nothing to rotate"):
        rotate(lambda params, x: x[..., :3] @ params["w"], {"w": normal(0, 3, 4)})
