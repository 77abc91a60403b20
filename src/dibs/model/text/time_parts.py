"""Splits a written time into its parts: a day, a time of day and a zone.

Every word must belong to one part, and each part may be given once. dateutil reads only the date, and only
in a form that is known to be safe. Given a whole time, it reads `9.30` as the 9th of this month, `UTC+2` as
two hours behind UTC, and `9:00 10:00` as 10:00.
"""

import re
from datetime import date, datetime, timedelta
from typing import NamedTuple

from dibs.model.errors import InvalidError
from dibs.model.text.escaping import quote_short

WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_WEEKDAY_NUMBERS = {
    name[:letters]: number for number, name in enumerate(WEEKDAYS) for letters in range(3, len(name) + 1)
}
_DAYS_AHEAD = {"yesterday": -1, "today": 0, "tonight": 0, "tomorrow": 1}
_LEAP_YEAR = 2000

# These rewrite other spellings as the ones that the patterns below know.
_REWRITES = (
    (r"^([0-9]{4})([0-9]{2})([0-9]{2})(?=t|$| )", r"\1-\2-\3"),
    (r"(?<=[0-9]t)([0-9]{2})([0-9]{2})([0-9]{2})?\b(?!:)", r"\1:\2:\3"),
    (r"(?<=[0-9]t)([0-9]{2})([0-9]{2})([0-9]{2})?z", r"\1:\2:\3z"),
    (r"(?<=:[0-9]{2}):(?![0-9])", ""),
    (r"^([0-9]{4}-[0-9]{2}-[0-9]{2})[-_]?(?=[0-9]{1,2}:)", r"\1 "),
    (r" ?: ?", ":"),
    (r"(?<=[0-9]) ?([ap])\.? ?m\b\.?", r"\1m"),
    (r"(^|at |day |tomorrow |[0-9]{4} |-[0-9]{2} )12 (?=noon|midnight)", r"\1"),
    (r"\b(?:12:00 )?(?:noon|midday)\b", "12:00pm"),
    (r"(?<![0-9.])([0-9]{1,2})\.([0-9]{2})(?=[ap]m)", r"\1:\2"),
    (r"\b(at|today|tomorrow|yesterday|[0-9]{4}|[0-9]{4}-[0-9-]{5}) ([0-9]{1,2})\.([0-9]{2})$", r"\1 \2:\3"),
    (r"(?<= )([0-9]{1,2})h([0-9]{2})\b", r"\1:\2"),
    (r"(?<= )([0-9]{1,2})h\b|\bat ([0-9]{1,2})$|\b([0-9]{1,2}) o'?clock\b", r"\1\2\3:00"),
)
_CLOCK = re.compile(
    r"(?:(?P<iso>(?<=[0-9]) ?t ?)|(?<![0-9:]))"
    r"(?:(?P<hour>[0-9]{1,2})(?=:|[ap]m)(?::(?P<minute>[0-9]{2})"
    r"(?::(?P<second>[0-9]{2}(?:[.,][0-9]{1,9})?))?)?(?P<half>[ap]m)?(?![0-9:])|\bmidnight\b)"
    r"(?: ?(?P<zone>(?:utc|gmt)? ?[+-] ?[0-9]{1,2}(?::?[0-9]{2})?(?![0-9:a-z])|[a-z_]+/[a-z][a-z0-9_/+-]*"
    r"|(?!sat|oct|sept|next|last|at\b)(?:z|utc|[a-z]{1,4}t|msk)\b))?"
)
_DAY_WORD = re.compile(r"\b(?:(?P<which>this|next|last) )?(?P<word>[a-z]+)\b\.?")
_DAYS_AWAY = re.compile(r"in ([0-9]{1,5}) ?(d|days?|w|weeks?)|([0-9]{1,5}) ?(d|days?|w|weeks?) ago")


class NotATimeError(InvalidError):
    """The text has none of the known forms. The caller adds examples of the forms that it expects."""


class TimeParts(NamedTuple):
    """What a written time says. A part that it leaves out is None."""

    clock: timedelta | None = None
    """The time of day, as the clock shows it. `24:00` is a whole day."""
    zone: str | None = None
    days_ahead: int | None = None
    weekday: int | None = None
    which: str | None = None
    """The word before the weekday: `this`, `next` or `last`."""
    day: date | None = None
    has_year: bool = True
    """If false, the year of `day` is only a leap year that stands in for the one that is meant."""
    is_month: bool = False
    """Whether only a month was named. `day` is then its first."""


def split(given: str) -> TimeParts:
    """Raises ValueError for a day or a time that does not exist, and InvalidError for any other fault."""
    text = " ".join(given.lower().split())
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    if not (clock := _CLOCK.search(text)):
        _refuse_bare_hour(text, given)
        parts = _day_parts(text, given)
    else:
        rest = f"{text[: clock.start()]} {text[clock.end() :]}"
        if _CLOCK.search(rest) or _ends_a_period(clock):
            raise InvalidError(
                f"{quote_short(given)} looks like a period, and not one time",
                "give the start and the end separately; write an offset as UTC-05:00",
            )
        parts = _day_parts(rest, given)
        if not clock["hour"] and parts != TimeParts() and "tonight" not in text:
            raise InvalidError(
                f"{quote_short(given)} is ambiguous: midnight could start that day or end it",
                "write 0:00 for its start, or 24:00 for its end",
            )
        parts = parts._replace(clock=_time_of_day(clock), zone=clock["zone"])
    if "tonight" in text:
        if clock and not clock["hour"]:
            return parts._replace(clock=timedelta(1))
        if parts.clock is None or parts.clock < timedelta(hours=13):
            raise InvalidError(f"{quote_short(given)} names no hour of the evening", "write tonight 21:00")
    if parts.is_month and (clock or parts.weekday is not None):
        raise NotATimeError(f"{quote_short(given)} names a month, but no day")
    if parts == TimeParts():
        raise NotATimeError(f"{quote_short(given)} is not a time")
    return parts


def _refuse_bare_hour(text: str, given: str) -> None:
    """In `thu 20`, the number could be an hour or a day of the month."""
    hour = re.fullmatch(r"([a-z]+|[0-9]{4}-[0-9-]{5})[ t]([0-9]{1,2})", text)
    if hour and (hour[1] in _DAYS_AHEAD or hour[1] in _WEEKDAY_NUMBERS or not hour[1].isalpha()):
        raise InvalidError(
            f"{quote_short(given)} does not show that {hour[2]} is an hour", f"write {hour[2]}:00"
        )


def _ends_a_period(clock: re.Match[str]) -> bool:
    """Whether what looks like an offset is more likely an end, as in `9:00-11:00` or `9:00-11`."""
    end = re.fullmatch(r" ?- ?([0-9]{1,2})(:[0-9]{2})?", clock["zone"] or "")
    if not end or clock["iso"] or clock["second"] or re.search(" -(?:0[0-9]|1[0-2]):00", clock[0]):
        return False
    later = timedelta(hours=int(end[1]), minutes=int((end[2] or ":0")[1:])) > _time_of_day(clock)
    return later or not end[2] or len(end[1]) == 1


def _time_of_day(clock: re.Match[str]) -> timedelta:
    hour, minute = int(clock["hour"] or 0), int(clock["minute"] or 0)
    second = float((clock["second"] or "0").replace(",", "."))
    if clock["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("with am or pm the hour must be in 1..12")
        hour = hour % 12 + 12 * (clock["half"] == "pm")
    if minute >= 60 or second >= 60:
        raise ValueError("minutes and seconds must be in 0..59")
    if (since_midnight := timedelta(hours=hour, minutes=minute, seconds=second)) > timedelta(1):
        raise ValueError("a day ends at 24:00")
    return since_midnight


def _day_parts(text: str, given: str) -> TimeParts:
    text = " ".join(re.sub(r"\b(?:at|on|the|of)\b|[,@]|(?<=[0-9])(?:st|nd|rd|th)\b", " ", text).split())
    if text == "day after tomorrow":
        return TimeParts(days_ahead=2)
    if text in _DAYS_AHEAD:
        return TimeParts(days_ahead=_DAYS_AHEAD[text])
    if away := _DAYS_AWAY.fullmatch(text):
        days = int(away[1] or away[3]) * (7 if (away[2] or away[4])[0] == "w" else 1)
        return TimeParts(days_ahead=days if away[1] else -days)
    weekday = next((one for one in _DAY_WORD.finditer(text) if one["word"] in _WEEKDAY_NUMBERS), None)
    if not weekday:
        return _date_parts(text, given)
    parts = _date_parts(f"{text[: weekday.start()]} {text[weekday.end() :]}".strip(), given)
    return parts._replace(weekday=_WEEKDAY_NUMBERS[weekday["word"]], which=weekday["which"])


def _date_parts(text: str, given: str) -> TimeParts:
    if not text:
        return TimeParts()
    if re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
        return TimeParts(day=date.fromisoformat(text))
    from dateutil.parser import parserinfo

    words = re.findall(r"[a-z]+|[0-9]+|[^ ./-]", text)
    unknown = [word for word in words if not re.fullmatch("[0-9]+", word) and not parserinfo().month(word)]
    if unknown or text[0] in "./-":
        odd = [word for word in unknown if word not in (*_DAYS_AHEAD, *_WEEKDAY_NUMBERS, "next", "last")]
        cause = f": dibs cannot place {quote_short((odd or unknown)[0])}" if unknown and " " in given else ""
        raise NotATimeError(f"{quote_short(given)} is not a time{cause}")
    # In the form, y is a year, m is the name of a month, and n is a number that may be a day or a month.
    form = "".join("m" if word.isalpha() else {1: "n", 2: "n", 4: "y"}.get(len(word), "?") for word in words)
    if form in ("ynn", "ymn", "nmy", "mny", "nm", "mn"):
        return TimeParts(day=_calendar_date(words, form), has_year="y" in form)
    if form in ("yn", "my", "ny"):
        return TimeParts(day=_calendar_date(words, form), is_month=True)
    if form == "nny" or re.fullmatch(r"[0-9]{1,2}(?:/[0-9]{1,2}|\.[0-9]{1,2}\.)", text):
        if words[0].lstrip("0") != words[1].lstrip("0") and max(map(int, words[:2])) <= 12:
            raise InvalidError(
                f"{quote_short(given)} is ambiguous: the day or the month could come first",
                "put the year first, as in 2027-03-01, or name the month, as in 1 Mar 2027",
            )
        return TimeParts(day=_calendar_date(words, form), has_year="y" in form)
    if form in ("nnn", "nmn", "mnn"):
        raise InvalidError(
            f"{quote_short(given)} is ambiguous: it does not show which number is what",
            "write a year with four digits, and an hour as 9:00 or 9am",
        )
    if form == "nn":
        raise NotATimeError(f"{quote_short(given)} is ambiguous: it could be a date or a time of day")
    raise NotATimeError(f"{quote_short(given)} is not a time")


def _calendar_date(words: list[str], form: str) -> date:
    from dateutil import parser

    # The library would take a number that is no valid day or month for a year, and 0027 for 2027.
    numbers = [int(word) for word, kind in zip(words, form, strict=True) if kind == "n"]
    if not all(1 <= number <= 31 for number in numbers):
        raise ValueError("days are in 1..31, and months in 1..12")
    if (form in ("ynn", "yn", "ny") and numbers[0] > 12) or (len(numbers) == 2 and min(numbers) > 12):
        raise ValueError("month must be in 1..12")
    if "y" in form and int(words[form.index("y")]) < 1000:
        raise ValueError("the year is too early")
    dated = words if "y" in form else [*words, str(_LEAP_YEAR)]
    try:
        parsed: datetime = parser.parse("-".join(dated), default=datetime(_LEAP_YEAR, 1, 1))
    except parser.ParserError:
        raise ValueError("day is out of range for month") from None
    return parsed.date()
