"""Following a leaf of `params` to the product that reads it."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax

import roundel as rd
from roundel.rewrite.matmuls import replace_matmuls
from roundel.rewrite.plan import plan_of
from roundel.rewrite.tracing import trace

W, X = np.ones((2, 4, 6), np.float32), np.ones((5, 4), np.float32)


def summed_axes(fn, params, x):
    """For each use of a leaf as a weight, its name and the leaf's own axes that are summed."""
    sites = plan_of(trace(fn, params, (x,), {})).sites
    return [(v.name, v.leaf_axes(s.contracted(s.weight_side))) for s in sites for v in s.weight]


def scan(step, first, xs):
    return lax.scan(lambda carry, x: (step(carry, x), None), first, xs)[0]


USES = {
    "indexed": (lambda w, x: x @ w[1], (1,)),
    "cast and transposed": (lambda w, x: w.astype("bfloat16").T[..., 0] @ x.T, (1,)),
    "merged": (lambda w, x: jnp.tile(x, 2) @ w.reshape(8, 6), (0, 1)),
    "merged backwards": (lambda w, x: jnp.tile(x, 2) @ w.swapaxes(0, 1).reshape(8, 6), (1, 0)),
    "split": (lambda w, x: jnp.tensordot(x.reshape(5, 2, 2), w[0].reshape(2, 2, 6)), (1,)),
    "free axis split": (lambda w, x: jnp.tensordot(x, w[0].reshape(4, 2, 3), 1), (1,)),
    "part of the free axis": (lambda w, x: x @ jnp.split(w[0], 2, -1)[0], (1,)),
    "part of the summed axis": (lambda w, x: x @ w[0].T[:4], None),
    "half an axis": (lambda w, x: x[:, :2] @ w[0].reshape(2, 12), None),
    "scanned": (lambda w, x: scan(lambda y, w: y + x @ w, jnp.zeros((5, 6)), w), (1,)),
    "experts": (lambda w, x: jnp.einsum("bi,bio->bo", x, w[(x[:, 0] > 0).astype(int)]), (1,)),
    "masked": (lambda w, x: x @ jnp.where(x[0, :, None] > 0, w[0], 0), (1,)),
    "normalised": (lambda w, x: x @ (w[0] / jnp.linalg.norm(w[0], axis=0)), (1,)),
    "in a call": (lambda w, x: x @ jax.jit(lambda w: w[0])(w), (1,)),
    "HIO kernel": (
        lambda w, x: lax.conv_general_dilated(
            x[None], w, (1,), "SAME", dimension_numbers=("NHC", "HIO", "NHC")
        ),
        (0, 1),
    ),
    "OIH kernel": (lambda w, x: lax.conv(x.T[None], w, (1,), "SAME"), (2, 1)),
}


@pytest.mark.parametrize(("use", "axes"), USES.values(), ids=USES)
def test_contracted_axes_are_given_in_the_layout_of_the_leaf(use, axes):
    assert summed_axes(lambda p, x: use(p["w"], x), {"w": W, "unused": W}, X) == [("w", axes)]


@hypothesis.given(st.permutations(range(4)), st.permutations(range(4)), st.integers(1, 3))
def test_the_axes_found_give_the_same_product_on_the_leaf_itself(first, second, count):
    leaf = np.random.default_rng(0).integers(9, size=(2, 3, 4, 2))

    def matrix(w):
        w = w.transpose(first)
        w = w.reshape(-1).reshape(w.shape).transpose(second)
        return w.reshape(np.prod(w.shape[:count]), -1)

    x = np.arange(len(matrix(leaf)))
    ((_, axes),) = summed_axes(lambda w, x: x @ matrix(w), leaf, x)
    direct = np.tensordot(x.reshape([leaf.shape[a] for a in axes]), leaf, (range(count), axes))
    assert sorted(direct.ravel()) == sorted(x @ matrix(leaf))


def test_rows_of_a_table_biases_first_states_and_low_rank_updates_are_not_the_weight():
    def model(p, tokens):
        x = (p["table"][tokens] + p["position"]) * p["gain"]
        h = scan(lambda h, _: jnp.tanh(h @ h.T @ x), p["first"], tokens)
        return (p["w"] + p["a"] @ p["b"]) @ h

    params = dict.fromkeys(["table", "position", "first", "w", "a", "b"], np.ones((4, 4), "f"))
    params["gain"] = np.ones(4, "f")
    rows = rd.report_matmuls(model, "fp8")(params, jax.ShapeDtypeStruct((4,), jnp.int32)).rows
    assert [row.path for row in rows] == ["activations", "activations", "b", "w"]


def test_any_function_can_stand_in_for_a_product():
    def choose(site):
        if site.names == ("a",):
            return lambda lhs, rhs, key: site.plain(lhs, rhs) + 1

    def model(p, x):
        return jax.jit(lambda x: x @ p["a"])(x) @ p["b"]

    assert replace_matmuls(model, choose)({"a": W[0], "b": W[0].T}, X).tolist() == [[30] * 4] * 5
