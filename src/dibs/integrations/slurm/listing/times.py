"""Parses the times that sacct and scontrol take."""

import re
from contextlib import suppress
from datetime import datetime, timedelta

from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short

_UNITS_S = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_HOURS = {"midnight": 0, "noon": 12, "fika": 15, "teatime": 16}
_DATE = (
    r"(?P<year>\d{4})-(?P<month>\d\d?)-(?P<day>\d\d?)",
    r"(?P<month>\d\d)(?P<day>\d\d)(?P<year>\d\d)?",
    r"(?P<month>\d\d?)[./](?P<day>\d\d?)(?:[./](?P<year>\d\d))?",
)
_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d))? ?([ap]m)?"


def parse(text: str, now: float, past: bool) -> float:
    """Returns a time in seconds since 1970. With `past`, a time without a date or a year is the last such."""
    with suppress(ValueError, OverflowError):
        if (found := _parse(text.strip().lower(), datetime.fromtimestamp(now), past)) is not None:
            return found.timestamp()
    raise InvalidError(
        f"Invalid time specification: {quote_short(text)}", "write 2027-03-01T09:00, 09:00 or now-2hours"
    )


def _parse(text: str, now: datetime, past: bool) -> datetime | None:
    today = now.replace(hour=0, minute=0, second=0, microsecond=0)
    if match := re.fullmatch(r"now(?:([-+]\d{1,9}) ?([a-z]*))?", text):
        unit_s = next((s for name, s in _UNITS_S.items() if name.startswith(match[2] or "s")), None)
        return datetime.fromtimestamp(now.timestamp() + int(match[1] or 0) * unit_s) if unit_s else None
    if text in ("today", "tomorrow"):
        return today + timedelta(days=text == "tomorrow")
    if clock := re.fullmatch(_CLOCK, f"{_HOURS[text]}:00" if text in _HOURS else text):
        found = _at(today, clock)
        return found + timedelta(days=-(found > now) if past else found < now)
    day, _, rest = re.sub(r"[t ]|-(?=\d\d?:)", " ", text, count=1).partition(" ")
    date = next(filter(None, (re.fullmatch(pattern, day) for pattern in _DATE)), None)
    if not date or not (clock := re.fullmatch(_CLOCK, rest or "0:00")):
        return None
    year = int(date["year"] or now.year)
    found = _at(datetime(year + 2000 * (year < 100), int(date["month"]), int(date["day"])), clock)
    return found if date["year"] else found.replace(year=year + (-(found > now) if past else found < today))


def _at(day: datetime, clock: re.Match[str]) -> datetime:
    hour = int(clock[1])
    if clock[4]:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + 12 * (clock[4] == "pm")
    return day.replace(hour=hour, minute=int(clock[2]), second=int(clock[3] or 0))
