"""Names, and what is refused."""

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import roundel as rd

ROUNDINGS = st.sampled_from([rd.nearest, rd.nearest_away, rd.toward_zero, rd.down, rd.stochastic])
RESULTS = st.none() | st.builds(
    rd.Quantizer, st.sampled_from(["bfloat16", "mxfp8-ceil", "int8-g32-asym"]), ROUNDINGS
)
PROMOTIONS = st.sampled_from([None, 32, 128])
SHARED = {
    "rounding": ROUNDINGS,
    "terms": st.sampled_from([1, 2, 32]),
    "alignment_bits": st.none() | st.integers(1, 100),
    "promote": PROMOTIONS,
    "result": RESULTS,
}
ACCUMULATORS = st.one_of(
    st.builds(
        rd.Accumulator,
        st.sampled_from(["float32", "e8m13", "e5m6-bias9-nosub", "fp8_e4m3"]),
        overflow=st.sampled_from([None, "saturate"]),
        products=st.sampled_from(["float16", "e6m4-saturate", "fixed16.-2"]),
        product_rounding=ROUNDINGS,
        **SHARED,
    ),
    st.builds(
        rd.Accumulator,
        st.sampled_from(["int32", "fixed48.-3", rd.FixedPoint(16, 8)]),
        overflow=st.sampled_from([None, "saturate", "wrap"]),
        **SHARED,
    ),
    st.builds(
        rd.Accumulator,
        st.sampled_from(["float32", "float16"]),
        unit=st.sampled_from(["v100", "H200", "b200-sync", "cdna3"]),
        inputs=st.sampled_from([None, "float16", "tf32", "int8"]),
        promote=PROMOTIONS,
        result=RESULTS,
    ),
)


@given(ACCUMULATORS)
def test_a_name_gives_the_accumulator_back(accumulator):
    again = rd.parse_accumulator(str(accumulator).upper())
    assert again == accumulator and hash(again) == hash(accumulator)


def test_only_units_with_records_count_as_checked():
    names = ["v100", "a100", "ada", "h100", "b200", "t4", "mi100", "mi250", "mi300", "e8m13"]
    assert [name for name in names if rd.parse_accumulator(name).checked] == names[:5]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fp8@h101", "Did you mean 'h100'"),
        ("fp8@", "not a unit"),
        ("fp8@h100-promote128-promote64", "each option once"),
        ("fp8@h100-terms4", "h100 has its own terms"),
        ("fp8@h100-bfloat16", "float32 or float16"),
        ("fp8@h100-promote48", "multiple of that"),
        ("fp8@e8m7-terms4-promote6", "multiple of 4"),
        ("fp8@e8m7-terms0", "from 1 to"),
        ("fp8@float16-wrap", "Only fixed point wraps"),
        ("fp8@int64", "from 2 to 48 bits"),
        ("fp8@mxfp8", "kept as a float"),
        ("fp8@int32-products=float16", "float16-saturate"),
        ("fp8@e8m7-inputs=float16", "Name a unit"),
        ("fp8@a100", "use 'a100-inputs=float16'"),
        ("fp8@mi300", "it takes e4m3-bias8-finite"),
        ("bfloat16@v100", "no instruction for bfloat16"),
        ("bfloat16@a100-inputs=float16", "does not hold"),
        ("bfloat16@a100-float16", "no float16 sum"),
        ("nf4@h100", "no instruction"),
        (rd.Recipe.shared("mxfp8").with_accumulator("h100"), "change from each term"),
    ],
)
def test_mistakes_are_named(name, message):
    x = jax.ShapeDtypeStruct((64, 64), "float32")
    square = jax.grad(lambda x: rd.dot_general(x, x, (((1,), (0,)), ((), ())), recipe=name).sum())
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(square, x)
