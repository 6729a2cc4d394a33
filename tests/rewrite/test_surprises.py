"""Where a rewritten model does what its author may not expect."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import roundel as rd
from tests.optim.trajectories import normal

X, W = normal(32, 32), normal(32, 32, seed=1)
WEIGHTS_ONLY = "weights:int2-g32"


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda x: x @ W, [X]),
        (jax.jit(lambda x: jnp.tanh(x @ W.T)), [X]),
        (lambda x: W @ x, [X[0]]),
        (lambda params, x: x @ params["w"] @ W, [{"w": W}, X]),
    ],
)
def test_a_closed_over_weight_is_warned_of(fn, args):
    with pytest.warns(UserWarning, match="Weights go in the first argument"):
        jax.eval_shape(rd.quantize_matmuls(fn, WEIGHTS_ONLY), *args)


@pytest.mark.parametrize(("fn", "params"), [(lambda w: X @ w, W), (lambda p: p["w"] @ X, {"w": W})])
def test_a_closed_over_batch_is_not(fn, params):
    assert jax.eval_shape(rd.quantize_matmuls(fn, WEIGHTS_ONLY), params).shape == X.shape


def attention(w, x):
    h = x @ w
    scores = jnp.where(jnp.tri(len(x), dtype=bool), h @ h.T / 1e6, -jnp.inf)
    return jax.nn.softmax(scores) @ h


@pytest.mark.parametrize(
    ("rules", "leaks"),
    [
        ("mxfp4", True),
        *(([("activations", None), ("*", name)], True) for name in ("hbfp8", "fp8", "nvfp4")),
        *(([("activations", None), ("*", name)], False) for name in ("mxfp4", "int8")),
        (WEIGHTS_ONLY, False),
        ("bfloat16", False),
    ],
)
def test_which_recipes_keep_a_model_causal(rules, leaks):
    model = jax.jit(rd.quantize_matmuls(attention, rules))
    changed = np.where(np.arange(32)[:, None] == 9, 1000, X)
    before, after = (model(W, x, rounding_key=jax.random.key(0))[:9] for x in (X, changed))
    assert (before != after).any() == leaks
