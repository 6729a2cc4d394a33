"""Inputs for the property tests of readers."""

from hypothesis import strategies as st


def json_values(*words):
    """Anything that JSON can hold. `words` mean something to the reader, and so come often."""
    texts = st.sampled_from(words) | st.text(max_size=5)
    numbers = st.integers(-2, 9) | st.integers() | st.floats() | st.just(10**400)
    return st.recursive(
        st.none() | st.booleans() | numbers | texts,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
        max_leaves=5,
    )
