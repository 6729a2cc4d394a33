"""Layers and experts that one leaf stacks are rounded as separate leaves are."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import roundel as rd
from tests.learned.toys import KEY, PLAIN, correlated, normal

SIZES = np.float32([1, 1e-6, 1e-2])
STACK = normal(0, 3, 16, 16) * SIZES[:, None, None]
X = correlated(1, 16, 16)


def scanned(params, x):
    outputs = jax.lax.map(lambda w: x @ w, params["w"])
    return outputs.swapaxes(0, 1) / SIZES[:, None]


def unrolled(params, x):
    return jnp.stack([x @ w for w in params["w"]], 1) / SIZES[:, None]


def experts(params, x):
    return jnp.einsum("td,edf->tef", x, params["w"]) / SIZES[:, None]


def learn(apply, w, format, config):
    targets = np.einsum("td,edf->tef", X, STACK) / SIZES[:, None]
    learned, history = rd.learn_rounding(
        apply, {"w": w}, X, targets, format, key=KEY, config=config
    )
    return learned["w"], history


@pytest.mark.parametrize(
    ("apply", "format", "axis"),
    [(scanned, "ternary", 0), (scanned, "hbfp4-t8", -1), (experts, "nvfp4", 0)],
)
def test_no_scale_is_shared_between_layers(apply, format, axis):
    stored, _ = learn(apply, STACK, format, replace(PLAIN, steps=0))
    expected = [rd.quantize(layer, format, axis=axis) for layer in STACK]
    np.testing.assert_allclose(rd.decode(stored), expected, rtol=1e-6)


def test_blocks_within_layers_are_stored_as_one_array():
    stored, _ = learn(scanned, STACK, "int4-g8", replace(PLAIN, steps=0))
    assert (stored.item_shape, stored.axis) == (STACK.shape, 1)


def test_tuning_a_stack_gives_the_weights_of_unrolled_layers():
    # These layers all read one input, so pooling their statistics changes nothing.
    config = replace(PLAIN, steps=6, start="gptq", relaxation="sigmoid", keep_best=False)
    together, history = learn(scanned, STACK, "nvfp4", config)
    apart, _ = learn(unrolled, list(STACK), "nvfp4", config)
    np.testing.assert_allclose(rd.decode(together), rd.decode(apart), rtol=1e-6)
    assert history.final_step == 6 and history.final_score < history.nearest_score
