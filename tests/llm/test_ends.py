"""The embedding and the head."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import roundel as rd
from roundel.llm import ends
from roundel.llm.model import Ends
from roundel.llm.pipeline import quantize_model
from roundel.llm.settings import Settings
from tests.learned.toys import correlated, normal
from tests.llm import toy_model as toy

FORMAT, SOLVE = "int3-g8", Settings(model_steps=0, precision="float32")
PLAIN, TOKENS, HELD_OUT = toy.build(depth=1), toy.windows(64), toy.windows(64, seed=2)
SHAPE = toy.VOCABULARY, toy.WIDTH


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])


def look_up(table, tokens):
    return jnp.asarray(table)[tokens]


def tables(seed):
    """As in trained ones, features depend on each other. Else no error could offset another."""
    embedding = correlated(seed, 2, *SHAPE)[0] + 0.1 * normal(seed + 50, 2, *SHAPE)[0]
    return {"embedding": 4 * embedding, "head": correlated(seed + 9, *SHAPE)}


def build(tied, embedding, head):
    last = rd.Block(toy.head, {"out": embedding if tied else head})
    own = Ends("embedding", "head", "out", tied, lambda: embedding, look_up)
    return PLAIN._replace(embed=embedding.__getitem__, head=lambda: last, ends=own)


@jax.jit
def log_probabilities(embedding, head):
    hidden = toy.sequential(PLAIN.blocks["layers.0"].params, embedding[HELD_OUT])
    return jax.nn.log_softmax(toy.head({"out": head}, hidden))


@pytest.mark.parametrize(
    ("tied", "rule", "name"),
    [(True, "head", "embedding"), (False, "head", "head"), (False, "embedding", "embedding")],
)
def test_a_solved_table_is_nearer_the_float_model_than_a_rounded_one(tied, rule, name):
    def outputs(embedding, head):
        return np.asarray(log_probabilities(embedding, embedding if tied else head))

    def ratio(exact):
        weights = quantize_model(
            build(tied, **exact), TOKENS, None, [(rule, FORMAT)], SOLVE
        ).weights
        assert set(weights) == {name}
        wanted = outputs(**exact)
        ours, plain = (
            (np.exp(wanted) * (wanted - outputs(**exact | {name: x}))).sum()
            for x in (rd.decode(weights[name]), rd.quantize(exact[name], FORMAT))
        )
        return ours / plain

    # A few rows decide the divergence of so small a table, so one draw says little.
    assert np.median([ratio(tables(seed)) for seed in range(6)]) < 0.7


def test_the_blocks_make_up_for_a_quantized_embedding_and_resume_after_it():
    table = tables(0)["embedding"] / 4
    model, rules, store = build(True, table, None), [("embedding", "int2-g8"), ("*", "int8-g8")], {}
    result = quantize_model(model, TOKENS, None, rules, SOLVE, store=store)
    weights, params = dict(result.weights), PLAIN.blocks["layers.0"].params
    x = rd.decode(weights["embedding"])[HELD_OUT]
    learned = {k: weights[f"layers.0/{k}"] for k in params}
    wanted = toy.sequential(params, table[HELD_OUT])
    ours, unaware = (
        np.square(toy.sequential(p, x) - wanted).sum() for p in (rd.decode(learned), params)
    )
    assert ours < 0.9 * unaware
    resumed = quantize_model(model, TOKENS, None, rules, SOLVE, store={"ends": store["ends"]})
    chex.assert_trees_all_equal(dict(resumed.weights), weights)


def test_rows_that_are_solved_in_clusters_come_back_in_their_places(monkeypatch):
    monkeypatch.setattr(ends, "_FEWEST_ROWS", 4)
    table = tables(0)["embedding"][:23]  # Clusters of one size then hold a row twice.
    model = build(True, table, None)
    nearest = Settings.preset("nearest")
    result = quantize_model(model, None, None, [("embedding", FORMAT)], nearest, length=4)
    chex.assert_trees_all_equal(result.weights["embedding"], rd.encode(table, FORMAT, axis=1))


def test_a_table_with_no_hessian_is_named_in_a_warning():
    # With a head of zeros, no gradient reaches the embedding.
    model = build(False, tables(0)["embedding"], np.zeros(SHAPE, np.float32))
    notes = quantize_model(model, TOKENS, None, [("embedding", FORMAT)], SOLVE).notes
    assert any("rounds 'embedding' to nearest" in note for note in notes)
