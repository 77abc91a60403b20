from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dibs.model.errors import InvalidError
from dibs.model.text.parse_time import parse_end, parse_moment, parse_past_moment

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
        ("this thursday 9:00", "2027-02-25 09:00"),
        ("in 1 days at 9:00", "2027-02-26 09:00"),
        ("2 days ago at 9:00", "2027-02-23 09:00"),
        ("Tomorrow 9:00 pm", "2027-02-26 21:00"),
        ("thu 20:00", "2027-02-25 20:00"),
        ("THU 8:00", "2027-03-04 08:00"),
        ("sat 8:00", "2027-02-27 08:00"),
        ("+ 2h", "2027-02-25 14:00"),
        ("12:00", "2027-02-26 12:00"),
        ("thu", "2027-03-04 00:00"),
        ("thu20:00", "2027-02-25 20:00"),
        ("2027-03-0114:00", "2027-03-01 14:00"),
        ("9 : 00", "2027-02-26 09:00"),
        ("14:00-05:00", "2027-02-25 20:00"),
        ("9:00 UTC+2", "2027-02-26 08:00"),
        ("9:00 America/Chicago", "2027-02-25 16:00"),
        ("9.30pm", "2027-02-25 21:30"),
        ("12am", "2027-02-26 00:00"),
        ("12 noon", "2027-02-26 12:00"),
        ("March 12 noon", "2027-03-12 12:00"),
        ("2027-03-12 noon", "2027-03-12 12:00"),
        ("2027-03-12 12 noon", "2027-03-12 12:00"),
        ("9 o'clock", "2027-02-26 09:00"),
        ("9am sat", "2027-02-27 09:00"),
        ("9am Oct 5", "2027-10-05 09:00"),
        ("9:00 sept 5", "2027-09-05 09:00"),
        ("9:00 august 5", "2027-08-05 09:00"),
        ("9am next mon", "2027-03-01 09:00"),
        ("tues. 9am", "2027-03-02 09:00"),
        ("tonight 9pm", "2027-02-25 21:00"),
        ("tonight at midnight", "2027-02-26 00:00"),
        ("the day after tomorrow", "2027-02-27 00:00"),
        ("1st of March", "2027-03-01 00:00"),
        ("25 feb 9:00", "2027-02-25 09:00"),
        ("5/5", "2027-05-05 00:00"),
        ("20270301T130000Z", "2027-03-01 14:00"),
        ("20270301T1400", "2027-03-01 14:00"),
        ("2027-03-01T14:00:00,5+01", "2027-03-01 14:00:00.5"),
        ("2027-03-01 03:00 -05:00", "2027-03-01 09:00"),
        ("2027-03-01T03:00-05:00", "2027-03-01 09:00"),
        ("Mon, 01 Mar 2027 13:00:00 GMT", "2027-03-01 14:00"),
        ("Mon Mar 01 2027 14:00:00 GMT+0100", "2027-03-01 14:00"),
        ("2027-10-31 02:30 CEST", "2027-10-31 02:30"),
        ("+1 day, 2:00:00", "2027-02-26 14:00"),
        ("+01:30:00", "2027-02-25 13:30"),
        ("in 2 days 9am", "2027-02-27 09:00"),
        ("in 2 days 3 hours", "2027-02-27 15:00"),
        ("in a week", "2027-03-04 12:00"),
        ("in 2 months", "2027-04-25 12:00"),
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
        ("1 4:00", "not a time"),
        ("thu 1 9:00", "not a time"),
        ("1430", "not a time"),
        ("9.30", "a date or a time of day"),
        ("9-17", "a date or a time of day"),
        ("Jan 5 9", "which number is what"),
        ("Mar 1-3", "which number is what"),
        ("1-3 Mar", "not a time"),
        ("Jan 2028", "a month, but no day"),
        ("2027-03 14:00", "a month, but no day"),
        ("9:00 10:00", "a period"),
        ("9am - 5pm", "a period"),
        ("9:00-17", "a period"),
        ("+1d 9:00", "could be a time of day or a duration"),
        ("now + 2 days 14:30", "could be a time of day or a duration"),
        ("9:00-17:00", "a period"),
        ("14h30", "a duration"),
        ("tomorrow 9", "that 9 is an hour"),
        ("2027-03-01 14", "that 14 is an hour"),
        ("tomorrow morning", "cannot place 'morning'"),
        ("tomorrow 1 Mar", "cannot place 'tomorrow'"),
        ("tomorrow 9:00 +1d", "cannot place"),
        ("9:00 mon-fri", "cannot place 'fri'"),
        ("1 mar 2027 2028", "not a time"),
        ("9am tonight", "no hour of the evening"),
        ("2027-07-01 9:00 CET", "is on CEST then"),
        ("9:00 Mars/Base", "unknown time zone"),
        ("13 pm", "1..12"),
        ("9:60", "0..59"),
        ("24:01", "ends at 24:00"),
        ("31/04/2027", "day is out of range"),
        ("2027/25/03", "month must be"),
        ("13/13/2027", "month must be"),
        ("Mar 32", "days are in"),
        ("1 Mar 0027", "too early"),
        ("in 2", "has no unit"),
    ],
)
def test_what_is_not_one_time_is_refused(written, words):
    with pytest.raises(InvalidError, match=words):
        parse_moment(written, THURSDAY_NOON, ZONE)


DATE_FORMS = (
    "%Y-%m-%d|%Y/%m/%d|%Y.%-m.%-d|%d %b %Y|%d-%b-%Y|%-d. %B %Y|%B %-d, %Y|%a %d %b %Y|%A, %B %d %Y|%Y %b %d"
)
CLOCK_FORMS = "%H:%M|%-H:%M:%S|%-I:%M%p|%I:%M %p|at %-I.%M %p|%Hh%M|%H:%M %Z|%H:%M:%S %z|%H:%M Europe/Berlin"


@given(
    st.datetimes(datetime(2001, 1, 1, 0), datetime(2099, 1, 1)).filter(lambda moment: moment.hour != 2),
    st.sampled_from([*DATE_FORMS.split("|"), "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y"]),
    st.sampled_from(CLOCK_FORMS.split("|")),
)
def test_a_formatted_time_reads_back_unless_its_day_could_be_its_month(moment, day_form, clock_form):
    moment = moment.replace(second=0, microsecond=0, tzinfo=ZONE)
    written = moment.strftime(f"{day_form} {clock_form}")
    if day_form not in DATE_FORMS.split("|") and moment.month != moment.day <= 12:
        with pytest.raises(InvalidError, match="the day or the month"):
            parse_moment(written, THURSDAY_NOON, ZONE)
    else:
        assert parse_moment(written, THURSDAY_NOON, ZONE) == moment.timestamp() * 1000


@pytest.mark.parametrize(
    ("written", "whole_day", "expected"),
    [
        ("8:00", False, "2027-03-03 08:00"),
        ("8am", False, "2027-03-03 08:00"),
        ("18:00", False, "2027-03-02 18:00"),
        ("fri 8:00", False, "2027-03-05 08:00"),
        ("tomorrow 8:00", False, "2027-02-26 08:00"),
        ("+1h", False, "2027-02-25 13:00"),
        ("1 Mar", False, "2028-03-01 00:00"),
        ("2027-03-28", True, "2027-03-28 23:59:59.999"),
        ("tue", True, "2027-03-02 23:59:59.999"),
        ("2027-03-28 9:00", True, "2027-03-28 09:00"),
    ],
)
def test_an_end_counts_from_its_start(written, whole_day, expected):
    assert parse_end(written, THURSDAY_NOON, ZONE, at("2027-03-02 18:00"), whole_day=whole_day) == at(
        expected
    )


WORDS = "mon mar 9 12 31 2027 : - / . + am t z utc cet at in ago next noon midnight h d 00 tonight @ months"


@given(
    st.from_regex(r"([0-9]{4}-[01][0-9]-[0-3][0-9]|mon)?[ T]?([0-9]{2}:[0-9]{2})?(z|[+-][0-9]{4})?")
    | st.lists(st.sampled_from([*WORDS.split(), " ", " ", " "])).map("".join)
    | st.text()
)
def test_no_text_breaks_it(written):
    for parse in (parse_moment, parse_past_moment):
        with suppress(InvalidError):
            assert isinstance(parse(written, THURSDAY_NOON, ZONE), int)
