"""Turns a time as users write it into milliseconds since the epoch, and refuses one that is ambiguous.

The functions differ in what they make of a part that is left out, such as the day in `14:00`.
docs/reference/values.md lists the spellings.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date, datetime, time, timedelta, tzinfo

from dibs.model import limits
from dibs.model.errors import InvalidError
from dibs.model.text import time_parts
from dibs.model.text.escaping import quote_short
from dibs.model.text.time_parts import WEEKDAYS, NotATimeError, TimeParts
from dibs.model.text.timestamps import zone_named
from dibs.model.text.units import DAY, SECOND, parse_duration

_EXAMPLES = "times look like 2027-03-01 14:00, 14:00, tomorrow 9am, thu 20:00 or +2h"
_PAST_EXAMPLES = "times look like 2026-11-01, 2026-11, 2026-11-01 14:00, yesterday, or 7d for seven days ago"
_RELATIVE = re.compile(
    r"(?:(?:now ?)?\+|in )(?P<ahead>.+)|(?P<later>.+) from now|-?(?P<ago>[^/:]+)ago|(?:now ?)?-(?P<back>.+)"
)
_DAYS_THEN_CLOCK = re.compile(r"in [0-9]+ ?(?:d|days?|w|weeks?),? (?:at |noon|[0-9]+:[0-9]+$|[0-9:.]+ ?[ap])")
_MONTHS = re.compile(r"([0-9]{1,4}|a) ?(?:mo|months?)", re.IGNORECASE)
_FORWARDS, _BACKWARDS = 1, -1


def parse_moment(given: str, now: int, zone: tzinfo) -> int:
    """Parses a time. A time of day, a weekday or a date without a year means the next to come."""
    return parse_end(given, now, zone, now + 1)


def parse_end(given: str, now: int, zone: tzinfo, start: int, *, whole_day: bool = False) -> int:
    """Parses the end of a period. A time of day, a weekday or a date without a year counts from `start`.

    With `whole_day`, a day that has no time of day means that day's last moment, and not its first.
    """
    with _explained(given, _EXAMPLES):
        if (moment := _from_now(given, now, zone)) is not None:
            return moment
        if _is_duration(given):
            raise InvalidError(
                f"{quote_short(given)} is a duration, and not a time",
                f"write +{given.strip()} for that long from now, or a time of day such as 14:30",
            )
        parts = time_parts.split(given)
        if parts.is_month:
            raise InvalidError(f"{quote_short(given)} names a month, but no day", _EXAMPLES)
        if whole_day and parts.clock is None:
            day = _day(given, parts._replace(clock=timedelta(1)), now, zone, start, _FORWARDS)
            return _first_moment(day + timedelta(1), zone) - 1
        return _resolve(given, parts, now, zone, start, _FORWARDS)


def parse_past_moment(given: str, now: int, zone: tzinfo) -> int:
    """Parses a bound of a report. A duration means that long ago, and a day or a month means its start.

    A time of day, a weekday or a date without a year means the last one that has come.
    """
    with _explained(given, _PAST_EXAMPLES):
        moment = _from_now(f"-{given}" if _is_duration(given) else given, now, zone)
        if moment is None:
            moment = _resolve(given, time_parts.split(given), now, zone, now, _BACKWARDS)
    if not DAY <= moment <= now + limits.DURATION_MS:
        raise InvalidError(f"{quote_short(given)} is before 1970-01-02, or over 100 years ahead")
    return moment


@contextmanager
def _explained(given: str, examples: str) -> Iterator[None]:
    if len(given) > limits.NAME_CHARS:
        raise InvalidError(f"{quote_short(given)} is too long for a time", examples)
    try:
        yield
    except NotATimeError as error:
        raise InvalidError(error.message, examples) from None
    except (ValueError, OverflowError) as error:
        raise InvalidError(f"{quote_short(given)} does not exist: {error}", examples) from None


def _from_now(given: str, now: int, zone: tzinfo) -> int | None:
    """Parses `now`, `+2h`, `in 2 hours`, `3 months ago` and `@SECONDS`. Returns None for any other form."""
    text = " ".join(given.lower().split())
    if text == "now":
        return now
    if re.fullmatch(r"@[0-9]{9,11}", text):
        return int(text[1:]) * SECOND
    if _DAYS_THEN_CLOCK.match(text) or not (relative := _RELATIVE.fullmatch(text)):
        return None
    sign = 1 if relative["ahead"] or relative["later"] else -1
    length = next(filter(None, relative.groups())).strip()
    if unclear := re.fullmatch(r"([0-9]+) ?(?:d|days?),? ([0-9]{1,2}):([0-9]{2})", length):
        days, hours, minutes = unclear.groups()
        day, mark = (f"in {days} days", "+") if sign > 0 else (f"{days} days ago", "-")
        raise InvalidError(
            f"{quote_short(given)} is ambiguous: {hours}:{minutes} could be a time of day or a duration",
            f"write '{day} at {hours}:{minutes}' or {mark}{days}d{hours}h{minutes}m",
        )
    if months := _MONTHS.fullmatch(length):
        from dateutil.relativedelta import relativedelta

        step = relativedelta(months=sign * int(months[1].replace("a", "1")))
        moment: datetime = datetime.fromtimestamp(now / SECOND, zone) + step
        return round(moment.timestamp() * SECOND)
    return now + sign * parse_duration(length)


def _is_duration(given: str) -> bool:
    """Whether the text is a duration with a unit and no sign. Without a unit, `1:30:00` is a time of day."""
    if "+" in given or not re.search("[a-z]", given, re.IGNORECASE):
        return False
    with suppress(InvalidError):
        return bool(_MONTHS.fullmatch(given.strip())) or parse_duration(given) >= 0
    return False


def _resolve(given: str, parts: TimeParts, now: int, zone: tzinfo, origin: int, direction: int) -> int:
    abbreviation = None
    if parts.zone and parts.zone.isalpha() and parts.zone not in ("z", "utc", "gmt"):
        abbreviation = parts.zone.upper()
    elif parts.zone:
        zone = zone_named(parts.zone)
    day = _day(given, parts, now, zone, origin, direction)
    if parts.clock is None:
        return _first_moment(day, zone)
    first = datetime.combine(day, time(), zone) + parts.clock
    second = first.replace(fold=1)
    if first.timestamp() > second.timestamp():
        raise InvalidError(f"{quote_short(given)} does not exist in {zone}: the clocks skip it")
    readings = {one.timestamp() for one in (first, second) if abbreviation in (None, one.tzname())}
    if not readings:
        raise InvalidError(
            f"{quote_short(given)} is in {abbreviation}, but {zone} is on {first.tzname()} then, "
            "and other zones' abbreviations are ambiguous",
            "name the zone, as in 9:00 America/New_York, or give its offset, as in 9:00 UTC-5",
        )
    if len(readings) > 1:
        raise InvalidError(
            f"{quote_short(given)} is ambiguous: it comes twice in {zone}, as the clocks go back",
            f"write {first.isoformat()} or {second.isoformat()}",
        )
    return round(readings.pop() * SECOND)


def _first_moment(day: date, zone: tzinfo) -> int:
    """Returns the start of the day, also where the clocks skip or repeat midnight."""
    return round(datetime.combine(day, time(), zone).timestamp() * SECOND)


def _day(given: str, parts: TimeParts, now: int, zone: tzinfo, origin: int, direction: int) -> date:
    """Finds the day that is meant. If several fit, that is the nearest to `origin` in the direction."""
    today = datetime.fromtimestamp(now // SECOND, zone).date()
    if parts.days_ahead is not None:
        return today + timedelta(parts.days_ahead)
    local = datetime.fromtimestamp(origin / SECOND, zone).replace(tzinfo=None)
    if parts.day:
        day = parts.day if parts.has_year else _in_nearest_year(parts.day, local.date(), direction)
        if parts.weekday not in (None, day.weekday()):
            raise InvalidError(
                f"{quote_short(given)} contradicts itself: {day} is a {WEEKDAYS[day.weekday()].title()}"
            )
        return day
    if parts.which == "this" and parts.weekday == today.weekday():
        return today
    if parts.weekday is not None and parts.which in ("next", "last"):
        return _next_or_last(given, parts.weekday, today, _FORWARDS if parts.which == "next" else _BACKWARDS)
    days = (local.date() + timedelta(count * direction) for count in range(9))
    return next(
        day
        for day in days
        if parts.weekday in (None, day.weekday())
        if (datetime.combine(day, time()) + (parts.clock or timedelta()) - local) * direction >= timedelta()
    )


def _in_nearest_year(day: date, origin: date, direction: int) -> date:
    passed = (day.month, day.day) < (origin.month, origin.day)
    to_come = (day.month, day.day) > (origin.month, origin.day)
    return day.replace(year=origin.year + (passed if direction == _FORWARDS else -to_come))


def _next_or_last(given: str, weekday: int, today: date, direction: int) -> date:
    """To some people `next friday` is the first to come, and to others it is the Friday of next week."""
    nearest = today + timedelta(direction * ((weekday - today.weekday()) * direction % 7 or 7))
    in_that_week = today + timedelta(weekday - today.weekday() + 7 * direction)
    if nearest != in_that_week:
        raise InvalidError(
            f"{quote_short(given)} is ambiguous: it could be on {nearest} or on {in_that_week}",
            "write the date",
        )
    return nearest
