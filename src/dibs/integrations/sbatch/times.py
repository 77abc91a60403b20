"""Parses points in time as Slurm spells them, for options such as `--begin` and `--starttime`."""

import re
from datetime import date, datetime, time, timedelta

from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short

_UNITS_S = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}
_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_PART = re.compile(
    rf"""(?P<word>today|tomorrow|{"|".join(_HOURS)})
    | (?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d))?\s*(?P<half>[ap]m)?
    | (?P<iso>\d{{4}}-\d\d?-\d\d?)
    | (?P<month>\d\d?(?=[/.])|\d\d)[/.]?(?P<day>\d\d?)(?:[/.]?(?P<year>\d\d))?(?!\d)
    | (?P<gap>[\st-])""",
    re.VERBOSE | re.ASCII,
)


def parse(text: str, now: datetime, past: bool = False) -> datetime | timedelta:
    """Returns a local time, or how long from now. `now` is this machine's local time, with no zone.

    A time of day that has passed means tomorrow, and a date that has passed and has no year means next year.
    With `past`, a time of day is today's, and a date is last year's if its month is yet to come.
    """
    try:
        if relative := re.fullmatch(r"now(?:\s*([+-])\s*([0-9]{1,10})\s*([a-z]*))?", text.lower().strip()):
            unit_s = next(seconds for unit, seconds in _UNITS_S.items() if unit.startswith(relative[3] or ""))
            return timedelta(seconds=int(f"{relative[1] or ''}{relative[2] or 0}") * unit_s)
        return _absolute(text.lower(), now, past)
    except (ValueError, OverflowError, StopIteration):
        raise _not_a_time(text, past) from None


def in_seconds(text: str, now_s: float, past: bool) -> float:
    """Does what `parse` does, with times in seconds since 1970."""
    found = parse(text, datetime.fromtimestamp(now_s), past)
    try:
        if isinstance(found, timedelta):
            found = datetime.fromtimestamp(now_s + found.total_seconds())
        return found.timestamp()
    except (ValueError, OverflowError):
        raise _not_a_time(text, past) from None


def _not_a_time(text: str, past: bool) -> InvalidError:
    near = "today, now-2hours" if past else "tomorrow, now+1hour"
    return InvalidError(f"{quote_short(text)} is not a time", f"write 16:00, {near} or 2030-01-20T12:34:00")


def _absolute(text: str, now: datetime, past: bool) -> datetime:
    parts = list(_PART.finditer(text))
    if sum(len(part[0]) for part in parts) != len(text):
        raise ValueError
    clocks = [_clock(part) for part in parts if part["hour"] or part["word"] in _HOURS]
    days = [part for part in parts if not (part["gap"] or part["hour"] or part["word"] in _HOURS)]
    if len(clocks) > 1 or len(days) > 1 or not (clocks or days):
        raise ValueError
    moment = datetime.combine(_day(days[0], now) if days else now, clocks[0] if clocks else time())
    lacks_year = days and days[0]["month"] and not days[0]["year"]
    if past:
        return moment.replace(year=now.year - 1) if lacks_year and moment.month > now.month else moment
    if moment < now and not days:
        return moment + timedelta(days=1)
    if moment < now and lacks_year:
        return moment.replace(year=now.year + 1)
    return moment


def _clock(part: re.Match[str]) -> time:
    if part["word"]:
        return time(_HOURS[part["word"]])
    hour = int(part["hour"])
    if part["half"]:
        if hour > 12:
            raise ValueError
        hour = hour % 12 + 12 * (part["half"] == "pm")
    return time(hour, int(part["minute"]), int(part["second"] or 0))


def _day(part: re.Match[str], now: datetime) -> date:
    if part["word"]:
        return now.date() + timedelta(days=part["word"] == "tomorrow")
    if part["iso"]:
        return date(*map(int, part["iso"].split("-")))
    return date(2000 + int(part["year"]) if part["year"] else now.year, int(part["month"]), int(part["day"]))
