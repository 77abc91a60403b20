"""Parses dates and times as users write them, and refuses ambiguous ones."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short
from dibs.model.text.units import DAY, parse_duration

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_FORM = re.compile(
    r"(?P<day>[0-9]{4}-[0-9]{2}-[0-9]{2}|[a-z]+)?(?:(?<=[0-9])t)?"
    r"(?:(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2}(?:\.[0-9]{1,9})?))?(?P<half>am|pm)?"
    r"(?P<offset>z|[+-][0-9]{2}:?[0-9]{2})?)?"
)
_EXAMPLES = "times look like 2027-03-01 14:00, 14:00, tomorrow 9:00, thu 20:00 or +2h"
_PAST_EXAMPLES = "times look like 2026-11-01, 2026-11, 2026-11-01 14:00, yesterday, or 7d for seven days ago"
_SHORT_WEEKDAYS = tuple(name[:3] for name in _WEEKDAYS)


def parse_moment(given: str, now: int, zone: tzinfo) -> int:
    """Parses a time into milliseconds since the epoch. A time of day or a weekday means the next to come."""
    text = "".join(given.split()).lower()
    if text == "now":
        return now
    if text.startswith("+"):
        return now + parse_duration(text[1:])
    if re.match(r"[0-9]{1,2}[/.-][0-9]{1,2}", text):
        raise InvalidError(
            f"{quote_short(given)} is ambiguous: the day or the month could come first", _EXAMPLES
        )
    match = _FORM.fullmatch(text)
    if not match or not (match["day"] or match["hour"]):
        raise InvalidError(f"{quote_short(given)} is not a time", _EXAMPLES)
    try:
        if match["offset"]:
            zone = datetime.strptime(match["offset"].upper(), "%z").tzinfo or UTC
        current, clock = datetime.fromtimestamp(now / 1000, zone), _time_of_day(match)
        moment = datetime.combine(_day(match["day"], current, clock), clock, zone)
        first, second = moment.timestamp(), moment.replace(fold=1).timestamp()
    except (ValueError, OverflowError) as error:
        raise InvalidError(f"{quote_short(given)} does not exist: {error}", _EXAMPLES) from None
    if first > second:
        raise InvalidError(f"{quote_short(given)} does not exist in {zone}: the clocks skip it")
    if first < second:
        raise InvalidError(
            f"{quote_short(given)} is ambiguous: it comes twice in {zone}, as the clocks go back",
            f"write {moment.isoformat()} or {moment.replace(fold=1).isoformat()}",
        )
    return round(first * 1000)


def parse_past_moment(given: str, now: int, zone: tzinfo) -> int:
    """Parses a bound of a report. A duration means that long ago, and a day or a month means its start.

    A time of day or a weekday means the last one that has come.
    """
    text = "".join(given.split()).lower()
    today = datetime.fromtimestamp(now / 1000, zone).date()
    days_ago = {"today": 0, "yesterday": 1} | {
        name[:letters]: (today.weekday() - number) % 7
        for number, name in enumerate(_WEEKDAYS)
        for letters in range(3, len(name) + 1)
    }
    match = _FORM.fullmatch(text + "-01" if re.fullmatch(r"[0-9]{4}-[0-9]{2}", text) else text)
    if text == "now":
        moment = now
    elif ago := re.fullmatch(r"-?([0-9.]+[a-z][0-9a-z.]*)", text):
        moment = now - parse_duration(ago[1].removesuffix("ago"))
    elif not (text and match) or ((day := match["day"] or "today").isalpha() and day not in days_ago):
        raise InvalidError(f"{quote_short(given)} is not a time", _PAST_EXAMPLES)
    else:
        try:
            start = today - timedelta(days_ago[day]) if day in days_ago else date.fromisoformat(day)
            # Where the clocks skip or repeat midnight, this is still the first moment of the day.
            moment = round(datetime.combine(start, time(), zone).timestamp() * 1000)
        except (ValueError, OverflowError) as error:
            raise InvalidError(f"{quote_short(given)} does not exist: {error}", _PAST_EXAMPLES) from None
        if match["hour"]:
            clock = text[match.start("hour") :]
            moment = parse_moment(f"{start} {clock}", now, zone)
            if moment > now and (back := 1 if not match["day"] else 7 * day.startswith(_SHORT_WEEKDAYS)):
                moment = parse_moment(f"{start - timedelta(back)} {clock}", now, zone)
    if not DAY <= moment <= now + limits.DURATION_MS:
        raise InvalidError(f"{quote_short(given)} is before 1970-01-02, or over 100 years ahead")
    return moment


def _time_of_day(match: re.Match[str]) -> time:
    hour, second = int(match["hour"] or 0), float(match["second"] or 0)
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("with am or pm the hour must be in 1..12")
        hour = hour % 12 + 12 * (match["half"] == "pm")
    return time(hour, int(match["minute"] or 0), int(second), min(999_999, round(second % 1 * 1e6)))


def _day(word: str | None, current: datetime, clock: time) -> date:
    passed = clock <= current.time()
    if word is None:
        return current.date() + timedelta(passed)
    if word[0].isdigit():
        return date.fromisoformat(word)
    if word in ("today", "tomorrow"):
        return current.date() + timedelta(word == "tomorrow")
    for number, name in enumerate(_WEEKDAYS):
        if len(word) >= 3 and name.startswith(word):
            return current.date() + timedelta((number - current.weekday()) % 7 or 7 * passed)
    raise ValueError(f"there is no day {word}")
