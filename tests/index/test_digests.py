"""The quick encoder under `digest` against rfc8785's."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from index.made_up import sha
from ridgeline.index.digests import digest

TEXT = st.text(max_size=4) | st.text(st.characters(codec="ascii"), max_size=4)
NUMBERS = st.integers(1 - 2**53, 2**53 - 1) | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(VALUES)
@example(1.0)
@example([-0.0])
@example({"a": 1.5e-5})
@example([0, 1e16])
@example([0.0001, 1.05, 123456789012345.6])
@example({"\uffff": 0, "\U00010000": 1})
@example("".join(map(chr, range(128))))
def test_a_digest_is_that_of_the_rfc_8785_form(value):
    assert digest(value) == sha(value)


@pytest.mark.parametrize("value", [[2**53], [float("nan")], {"a": b"bytes"}, ["\ud800"]])
def test_what_has_no_such_form_is_refused(value):
    with pytest.raises(ValueError):  # noqa: PT011
        digest(value)
