import contextlib

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import roundel as rd


@st.composite
def valid(draw, kind, *args, **kwargs):
    args, kwargs = [draw(a) for a in args], {name: draw(a) for name, a in kwargs.items()}
    with contextlib.suppress(ValueError, TypeError):
        return kind(*args, **kwargs)
    assume(False)


SIZES = st.sampled_from([1, 16, 24, 32, 64])
BLOCKS = st.one_of(st.none(), st.just("channel"), SIZES, st.tuples(SIZES, SIZES))
DTYPES = st.sampled_from(["float16", "bfloat16", "float32"])
ELEMENTS = st.one_of(
    valid(rd.FixedPoint, st.integers(1, 25), st.integers(-4, 8), st.booleans()),
    valid(
        rd.Float,
        st.integers(2, 8),
        st.integers(0, 10),
        bias=st.none() | st.integers(-3, 20),
        subnormals=st.booleans(),
        specials=st.sampled_from(["ieee", "nan", "none"]),
        overflow=st.sampled_from([None, "nan", "saturate"]),
    ),
)
FORMATS = st.one_of(
    ELEMENTS,
    valid(rd.BFP, st.integers(1, 24), BLOCKS),
    valid(rd.HBFP, st.integers(1, 24), st.just(0) | SIZES),
    valid(rd.MX, ELEMENTS, BLOCKS, st.sampled_from(["floor", "ceil"])),
    valid(rd.NVFP4, BLOCKS, st.booleans()),
    valid(rd.Scaled, ELEMENTS, BLOCKS, DTYPES),
    valid(
        rd.Int,
        st.integers(2, 16),
        BLOCKS,
        st.booleans(),
        full_range=st.booleans(),
        scale_dtype=DTYPES,
    ),
)


@settings(max_examples=300)
@given(FORMATS)
def test_every_format_is_parsed_from_its_name(format):
    parsed = rd.parse_format(str(format))
    assert parsed == format
    assert hash(parsed) == hash(format)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("hbfp8", rd.HBFP(7, 24)),
        (" INT4-G64 ", rd.Int(4, 64)),
        ("fixed4.-2", rd.FixedPoint(4, -2)),
        ("fp16", rd.Float(5, 10)),
        ("float16-fn", rd.Float(5, 10, specials="nan")),
        ("e1m2-finite-mx", rd.MX(rd.Float(1, 2, specials="none"))),
        ("bfp6-t16", rd.BFP(5, [16, 16])),
        ("mxfp8_e5m2", rd.MX(rd.Float(5, 2))),
    ],
)
def test_names(name, format):
    assert rd.parse_format(name) == format


@pytest.mark.parametrize(
    ("name", "largest"),
    [("fp8_e4m3", 448), ("fp8_e5m2", 57344), ("fp6_e2m3", 7.5), ("fp6_e3m2", 28), ("e4m3", 240)],
)
def test_ranges(name, largest):
    assert rd.parse_format(name).max == largest


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rd.BFP(0), "from 1 to 24"),
        (lambda: rd.BFP(7.0), "must be an integer"),
        (lambda: rd.BFP(True), "must be an integer"),
        (lambda: rd.BFP(7, 0), "positive run length"),
        (lambda: rd.BFP(7, (2, 2, 2)), "a pair for tiles"),
        (lambda: rd.HBFP(7, -1), "tile must be"),
        (lambda: rd.FixedPoint(26, 0), "float32"),
        (lambda: rd.Float(9, 2), "from 1 to 8"),
        (lambda: rd.Float(1, 2), "no normal value"),
        (lambda: rd.Float(8, 2, specials="none"), "does not fit in float32"),
        (lambda: rd.Float(5, 2, bias=200), "fit float32"),
        (lambda: rd.Float(2, 1, specials="none", overflow="inf"), "one of 'saturate'"),
        (lambda: rd.Int(1), "from 2 to 16"),
        (lambda: rd.Int(4, symmetric=False, full_range=False), "Drop full_range"),
        (lambda: rd.Int(4, scale_dtype="int8"), "'float16'"),
        (lambda: rd.MX(rd.BFP(7)), "element must be"),
        (lambda: rd.MX("fp4_e2m1", scale_rule="round"), "'floor', 'ceil'"),
        (lambda: rd.parse_format("mxpf4"), "Did you mean 'mxfp4'"),
        (lambda: rd.parse_format("fp8"), "Did you mean 'fp8_e4m3'"),
        (lambda: rd.parse_format("int4-x"), "Unknown option 'x'"),
        (lambda: rd.parse_format("int4-g32-g64"), "repeats"),
        (lambda: rd.parse_format("fixed8.4-g32"), "does not apply"),
        (lambda: rd.parse_format("hbfp8-g32"), "does not apply"),
        (lambda: rd.parse_format(None), "is a string"),
    ],
)
def test_impossible_formats_say_why(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize("name", ["int8-mx", "mxfp4-scaled", "fixed1.0-mx"])
def test_a_scale_on_what_is_no_element_is_a_bad_name(name):
    with pytest.raises(ValueError, match="no scale of its own"):
        rd.parse_format(name)
