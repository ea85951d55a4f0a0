import math
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from setpoint_operator.spec.units import Duration, seconds
from setpoint_tuner.slo import format_seconds

DURATION = TypeAdapter(Duration)
UNITS = {"ms": "milliseconds", "s": "seconds", "m": "minutes", "h": "hours"}


@given(
    st.lists(st.tuples(st.decimals(1, 999, places=2), st.sampled_from(list(UNITS))), min_size=1, max_size=4)
)
def test_a_duration_is_the_sum_of_its_parts(parts):
    text = "".join(f"{number}{unit}" for number, unit in parts)
    expected = sum(timedelta(**{UNITS[unit]: float(number)}).total_seconds() for number, unit in parts)
    assert seconds(DURATION.validate_python(text)) == pytest.approx(expected)


@settings(max_examples=500)
@given(
    st.from_regex(r"([-+ ]?\d{0,12}\.?\d{0,3}(e9)?(ms|s|m|h|d|S)?\n?){1,3}", fullmatch=True)
    | st.text()
    | st.floats()
    | st.none()
    | st.lists(st.just("1s"))
)
def test_anything_is_either_refused_in_words_or_a_time_above_zero(value):
    try:
        text = DURATION.validate_python(value)
    except ValidationError as error:
        assert "must be a duration above zero" in str(error)
    else:
        assert text == value and set(text) <= set("0123456789.msh") and 0 < seconds(text) < math.inf


@given(st.floats(1e-6, 1e9))
def test_a_time_in_status_reads_back_as_it_was_measured(time):
    """The operator's metrics are parsed from the status."""
    assert seconds(format_seconds(time)) == pytest.approx(time, rel=0.01, abs=1e-4)
