"""All that a budget does without data: the knapsack, limits, menus and files."""

import itertools
import json

import numpy as np
import pytest

import roundel as rd
from roundel.budget.allocation import Allocation
from roundel.budget.files import load_rules, with_rules_file
from roundel.budget.knapsack import Item, cheapest, frontier
from roundel.budget.limits import Limit, parse_size, size_name
from roundel.budget.menu import Menu

INT2, INT4, INT8 = FORMATS = [rd.parse_format(f"int{bits}-g32") for bits in (2, 4, 8)]


def totals(items, choice):
    return tuple(
        sum(part[i] for part, i in zip(parts, choice, strict=True))
        for parts in zip(*items, strict=True)
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_knapsack_finds_what_brute_force_finds(seed):
    random = np.random.default_rng(seed)
    for _ in range(15):
        lengths = random.integers(1, 5, random.integers(1, 6))
        # Few distinct values, so that there are ties, and options that nobody should take.
        items = [
            Item(
                random.integers(1, 9, n) * random.integers(1, 9),
                random.integers(9, size=n) ** 3 / 7,
            )
            for n in lengths
        ]
        every = np.array([totals(items, x) for x in itertools.product(*map(range, lengths))])
        for capacity in random.integers(every[:, 0].min(), every[:, 0].max() + 2, 4):
            size, cost = totals(items, cheapest(items, capacity))
            assert size <= capacity
            assert cost == pytest.approx(every[every[:, 0] <= capacity, 1].min())
        for size, cost in zip(*frontier(items), strict=True):
            assert cost == pytest.approx(every[every[:, 0] <= size, 1].min())


def test_a_model_sized_knapsack_agrees_with_a_table_over_all_sizes():
    random, bits = np.random.default_rng(0), np.array([9, 13, 17, 18, 22, 26, 34])
    counts = [60, *random.choice([1, 3, 8], 150)]
    items = [Item(n * bits, n * random.lognormal() * 2.0 ** (-bits / 2)) for n in counts]
    capacity, least = 19 * sum(counts), np.zeros(19 * sum(counts) + 1)
    for item in items:
        shifted = (np.pad(least, (size, 0), constant_values=np.inf) for size in item.sizes)
        least = np.min([x[: len(least)] + c for x, c in zip(shifted, item.costs, strict=True)], 0)
    size, cost = totals(items, cheapest(items, capacity))
    assert size <= capacity and cost == pytest.approx(least[-1], rel=1e-12)


def test_sizes_are_read_exactly_and_named_rounded_up():
    given = "92MB", "88.2 mb", " 1.1GB", "0.5GiB", "3KiB", ".5kB", "12 B", "4096", np.int64(7)
    expected = [92_000_000, 88_200_000, 1_100_000_000, 2**29, 3072, 500, 12, 4096, 7]
    assert list(map(parse_size, given)) == expected
    for size in map(int, 10 ** np.random.default_rng(0).uniform(0, 16, 200)):
        assert size <= parse_size(size_name(size)) <= size * 1.0001


@pytest.mark.parametrize("size", ["", "3.5", "-1MB", "0MB", "92M", "1,5GB", "nan", 0, 9.0, True])
def test_what_is_no_size_is_refused(size):
    with pytest.raises(ValueError, match=r"is not a size.*92MB"):
        Limit.of(size, None)


@pytest.mark.parametrize("bits", [0, -1, 65, float("nan"), "3", True])
def test_what_is_no_width_is_refused(bits):
    with pytest.raises(ValueError, match="mean width"):
        Limit.of(None, bits)


def menu(options, alike=()):
    """Each weight has 96 elements, and so 30, 54 or 102 bytes."""
    counts = dict.fromkeys(options, 96)
    return Menu.of(options, counts, lambda _, x: 384 if x is None else 12 * x.bits + 6, alike)


def allocation(harms, limit, alike=()):
    offered = menu(dict.fromkeys(harms, FORMATS), alike)
    costs = {name: {x: harm * 4.0**-x.bits for x in FORMATS} for name, harm in harms.items()}
    return Allocation(offered, costs, limit)


def test_a_refusal_names_a_least_budget_that_is_met():
    chosen = allocation({"a": 1, "b": 9}, Limit.of(84, None))
    assert chosen.formats == {"a": INT2, "b": INT4} and (chosen.nbytes, chosen.bits) == (84, 3.5)
    assert chosen.with_budget(bits=3.5).formats == chosen.formats
    assert chosen.with_budget(bits=3.499).nbytes == chosen.with_budget(size=60).nbytes == 60
    with pytest.raises(ValueError, match=r"59 B cannot be met: the least is 60 B"):
        chosen.with_budget(size=59)
    with pytest.raises(ValueError, match=r"the least is 2\.5 bits"):
        chosen.with_budget(bits=2.49)
    with pytest.raises(ValueError, match="Give one of the two"):
        chosen.with_budget(size=90, bits=4)


def test_weights_that_are_alike_share_a_format_and_follow_a_pin():
    harms, limit = {"q": 1, "k": 90, "up": 30}, Limit.of(138, None)
    assert list(allocation(harms, limit).formats.values()) == [INT2, INT4, INT4]
    assert list(allocation(harms, limit, [("q", "k")]).formats.values()) == [INT4, INT4, INT2]

    options = {"q": [INT8], "k": FORMATS, "v": FORMATS, "gate": [None], "up": FORMATS}
    offered = menu(options, [("q", "k"), ("k", "v"), ("gate", "up")])
    assert offered.smallest == dict.fromkeys("qkv", INT8) and offered.count == 3 * 96
    with pytest.raises(ValueError, match="k, q are to have one format"):
        menu({"q": [INT2, INT4], "k": [INT8, None]}, [("q", "k")])


def test_saved_rules_give_each_weight_its_own_format(tmp_path):
    harms = {"up": 1, "h.0/up": 30, "up/inner": 9e4, "h.1/up": 1}
    chosen = allocation(harms, Limit.of(216, None))
    chosen.save(tmp_path / "rules.json")
    rules = rd.Rules(load_rules(tmp_path / "rules.json"))
    assert rules.resolve([*harms, "bias"]) == [INT2, INT4, INT8, INT2, None]
    assert "h.0    int4-g32" in repr(chosen) and "up/inner: int8-g32" in repr(chosen)

    changed = rd.Rules(with_rules_file([("h.*", INT8)], tmp_path / "rules.json"))
    assert changed.resolve(list(harms)) == [INT2, INT8, INT8, INT8]
    with pytest.raises(ValueError, match=r"must end in \.json"):
        chosen.save(tmp_path / "rules.toml")


def test_rules_may_be_written_by_hand(tmp_path):
    (tmp_path / "a.toml").write_text('[rules]\n"Layers.0" = "Skip"\nup = "INT4-g32"')
    (tmp_path / "a.yaml").write_text("version: 1\nrules:\n  Layers.0:\n  up: int4-g32")
    for name in "a.toml", "a.yaml":
        assert load_rules(tmp_path / name) == [("Layers.0", None), ("up", INT4)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"version": 2, "rules": {"up": "int4"}}, "version 2"),
        ({"rules": {"up": "itn4"}}, "in the rule for 'up'"),
        ({"rules": {"up": 4}}, "rules must be"),
        ({"rules": {}}, "has no rules"),
        ({"seed": 1}, "Unknown key 'seed'"),
    ],
)
def test_a_bad_file_of_rules_is_refused(tmp_path, content, message):
    (tmp_path / "rules.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=rf"rules\.json.*{message}"):
        load_rules(tmp_path / "rules.json")
