"""Any name gives a format or a recipe, or an error that says what is wrong with it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import roundel as rd
from roundel.ops.names import parse_recipe

NUMBERS = st.sampled_from([0, 1, 2, 3, 4, 5, 8, 16, 32, 127, -1, 2**63, "٤", "9" * 5000]).map(str)
HEADS = ["bfp{}", "hbfp{}", "int{}", "fixed{}.{}", "e{}m{}", "mxfp4", "nvfp4", "fp8_e4m3", "bf16"]
OPTIONS = [
    *("g{}", "t{}", "t{}x{}", "bias{}", "tensor", "channel", "sym", "asym", "absmax", "floor"),
    *("ceil", "nosub", "fn", "finite", "saturate", "nan", "mx", "scaled", "bf16", "fp32", ""),
]


def parts(patterns):
    return st.builds(str.format, st.sampled_from(patterns), NUMBERS, NUMBERS)


NAMES = st.builds(
    lambda head, options: "-".join([head, *options]),
    parts(HEADS),
    st.lists(parts(OPTIONS), max_size=3),
)


@settings(max_examples=500)
@given(NAMES | st.text(max_size=8))
def test_any_name_is_read_or_refused(name):
    try:
        format = rd.parse_format(name)
    except ValueError as error:
        assert repr(name[:20])[:-1] in str(error)
    else:
        assert rd.parse_format(str(format)) == format


@settings(max_examples=150)
@given(st.sampled_from(["", "weights:"]), NAMES)
def test_any_recipe_is_read_or_refused(prefix, name):
    try:
        assert isinstance(parse_recipe(prefix + name), rd.Recipe)
    except ValueError as error:
        assert name[:20] in str(error) or "mantissa_bits must be" in str(error)


def test_a_name_of_any_length_is_refused_in_a_line():
    with pytest.raises(ValueError, match="at most 200 characters") as caught:
        rd.parse_format("int4" + "-sym" * 10**6)
    assert len(str(caught.value)) < 200
