"""Which site a diverged run blames."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np

import roundel as rd
from roundel.train.loop import History


def loss(p, x, gains):
    return jnp.sum((gains[1] * ((gains[0] * x) @ p["first"])) @ p["second"])


STEP = jax.jit(rd.watch_matmuls(loss, None))


def culprit(*gains, unwatched_steps=0):
    """Of a run with these gains in its steps, which is saved and restored after each."""
    history, params = History("arm", 0), dict.fromkeys(["first", "second"], np.eye(2, dtype="f"))
    for step, pair in enumerate(gains, 1):
        found = STEP(params, np.ones((1, 2), "f"), np.float32(pair))[2]
        history.layers.see(step, len(gains), bool(found.finite), lambda found=found: found)
        history = History.restored(json.loads(json.dumps(dataclasses.asdict(history))))
    assert history.culprit is None
    return dataclasses.replace(history, diverged_at=len(gains) + unwatched_steps).culprit


def test_the_fault_that_began_the_last_bad_stretch_is_blamed():
    site, why = culprit((np.inf, 1), (1, 1), (1, np.nan), (np.nan, 1))
    assert site == "second" and why.endswith("second (input), in step 3.")


def test_without_a_fault_the_range_that_grew_most_is_blamed():
    site, why = culprit((1, 1), (1, np.inf), (50, 1 / 50))
    assert site == "first" and why.endswith("first (forward): 50 times.")
    assert culprit((1, 1), (1, 1)) is None


def test_steps_that_were_not_watched_blame_no_site():
    assert culprit((1, 1), (50, 1 / 50), unwatched_steps=1) is None
