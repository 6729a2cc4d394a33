import re

import pytest
from flax import nnx

import roundel as rd

TREE = {"Dense_1": {"bias": 0, "kernel": 0}, "Dense_10": {"kernel": 0}, "fc.weight": [0]}


def test_first_match_wins():
    rules = rd.Rules({"Dense_1": "a", re.compile(r"_\d\d/"): "b", "fc/weight/0": "c", "*": "d"})
    expected = {"Dense_1": {"bias": "a", "kernel": "a"}, "Dense_10": {"kernel": "b"}}
    assert rules.over(TREE) == {**expected, "fc.weight": ["c"]}


def test_nnx_paths_do_not_depend_on_boxes():
    state = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    rules = rd.Rules([(re.compile("^bias$"), 1), (re.compile("^kernel$"), 2)])
    assert nnx.as_pure(rules.over(state)) == rules.over(nnx.as_pure(state))


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([("kernal", 1), ("*", 2)], "matches nothing. Did you mean 'kernel'"),
        ([("*", 1), ("bias", 2)], "Move it up"),
        ([("kernel", 1)], "No rule covers 'Dense_1/bias', 'fc.weight/0'"),
        ([], "empty"),
        (["bias", None], r"\(pattern, value\) pair"),
    ],
)
def test_bad_rules(pairs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rd.Rules(pairs).over(TREE)
