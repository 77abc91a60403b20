from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.model.errors import InvalidError
from dibs.model.text.parse_time import parse_moment

ZONE = ZoneInfo("Europe/Berlin")


def at(text):
    return round(datetime.fromisoformat(text).replace(tzinfo=ZONE).timestamp() * 1000)


THURSDAY_NOON = at("2027-02-25 12:00")


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("2027-03-01 14:00", "2027-03-01 14:00"),
        ("2027-03-01T13:00:00.5Z", "2027-03-01 14:00:00.5"),
        ("2027-03-01t08:00-05:00", "2027-03-01 14:00"),
        ("14:00", "2027-02-25 14:00"),
        ("9:00", "2027-02-26 09:00"),
        ("Tomorrow 9:00 pm", "2027-02-26 21:00"),
        ("thu 20:00", "2027-02-25 20:00"),
        ("THU 8:00", "2027-03-04 08:00"),
        ("sat 8:00", "2027-02-27 08:00"),
        ("+ 2h", "2027-02-25 14:00"),
    ],
)
def test_times(written, expected):
    assert parse_moment(written, THURSDAY_NOON, ZONE) == at(expected)


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("03/04", "ambiguous"),
        ("2027-10-31 02:30", "comes twice"),
        ("2027-03-28 02:30", "the clocks skip it"),
        ("2027-02-30 10:00", "does not exist"),
        ("25:00", "does not exist"),
        ("14", "not a time"),
    ],
)
def test_what_is_not_one_time_is_refused(written, words):
    with pytest.raises(InvalidError, match=words):
        parse_moment(written, THURSDAY_NOON, ZONE)


@given(
    st.from_regex(r"([0-9]{4}-[01][0-9]-[0-3][0-9]|mon)?[ T]?([0-9]{2}:[0-9]{2})?(z|[+-][0-9]{4})?")
    | st.text()
)
def test_no_text_breaks_it(written):
    with suppress(InvalidError):
        assert isinstance(parse_moment(written, THURSDAY_NOON, ZONE), int)
